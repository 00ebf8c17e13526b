"""The training loop."""

import functools
import math
import time
import warnings
from collections.abc import Mapping
from pathlib import Path

from accelerate import Accelerator
from datasets import Dataset
from tqdm.auto import tqdm

from emdr2_hf.errors import InputError
from emdr2_hf.evaluation.scoring import evaluate_model
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.training.arguments import TrainingArguments
from emdr2_hf.training.plan import Plan, global_batch
from emdr2_hf.training.ranks import shared_encoder, shared_map
from emdr2_hf.training.report import Results
from emdr2_hf.training.step import Stepper

_NON_FINITE_STEPS = 3


class Trainer:
    """Trains a model that has an index, and leaves the best one, with a fresh index, in the output folder.

    `questions` holds "train", and may hold "eval", which chooses the best model, and "test", which chooses nothing.
    """

    def __init__(
        self, model: EMDR2ForOpenQA, questions: Mapping[str, Dataset], args: TrainingArguments, accelerator: Accelerator
    ) -> None:
        self._model, self._questions, self._args, self._accelerator = model, questions, args, accelerator
        self._folder = Path(str(args.output_dir))
        self._plan = Plan.make(args, len(questions["train"]), len(model._require_index()), model.config.top_k)
        self._stepper = Stepper(model, args, accelerator)
        self._best_step, self._best_scores = 0, dict[str, float]()

    def train(self) -> Results:
        started, scored = time.monotonic(), [name for name in ("eval", "test") if name in self._questions]
        self._announce()
        self._refresh(0)
        before = {name: self._evaluate(name, 0) for name in scored}
        if "eval" in before:
            self._keep(0, before["eval"])
        self._run_steps()

        if self._best_step != self._plan.steps:
            self._restore_best()
        after = {"eval": self._best_scores} if "eval" in before else {}
        if self._refresh(self._plan.steps):  # the best model was scored on an index that lagged behind it
            after = {}
            self._save()
        unchanged = self._best_step == 0
        after |= {n: before[n] if unchanged else self._evaluate(n, None) for n in scored if n not in after}
        self._accelerator.log({f"final/{n}/{k}": v for n in after for k, v in after[n].items()}, step=self._plan.steps)
        return Results(
            steps=self._plan.steps,
            best_step=self._best_step,
            refresh_steps=self._plan.refresh_steps,
            seconds=round(time.monotonic() - started),
            questions={name: len(rows) for name, rows in self._questions.items()},
            scores={name: {"before": before[name], "after": after[name]} for name in scored},
        )

    def _run_steps(self) -> None:
        args, plan, failures = self._args, self._plan, 0
        quiet = not self._accelerator.is_main_process
        # Without smoothing, the time remaining includes the refreshes and evaluations so far.
        with tqdm(range(1, plan.steps + 1), desc="Training", unit="step", smoothing=0, disable=quiet) as bar:
            for step in bar:
                batch = global_batch(self._questions["train"], step, args.batch_size, args.seed)
                logged = self._stepper(step, *batch, plan.rate_factor(step))
                self._accelerator.log({f"train/{name}": value for name, value in logged.items()}, step=step)
                bar.set_postfix(
                    {part: f"{logged[f'{part}_loss']:.3f}" for part in ("reader", "retriever")}, refresh=False
                )
                failures = 0 if math.isfinite(logged["loss"]) else failures + 1
                if failures == _NON_FINITE_STEPS:
                    raise InputError(
                        f"The loss was not finite {failures} times in a row, up to step {step}. "
                        "Lower the learning rate, or use --precision bf16 or fp32."
                    )
                if plan.refreshes_at(step):
                    self._refresh(step)
                if "eval" in self._questions and plan.evaluates_at(step):
                    scores = self._evaluate("eval", step)
                    if scores[args.metric] > self._best_scores[args.metric]:
                        self._keep(step, scores)
        if "eval" not in self._questions:
            self._keep(plan.steps, {})

    def _announce(self) -> None:
        plan, model, args = self._plan, self._model, self._args
        refreshes = sum(map(plan.refreshes_at, range(1, plan.steps + 1))) if args.trains("passage_tower") else 0
        self._accelerator.print(
            f"Training on {len(self._questions['train']):,} questions and {len(model._require_index()):,} passages: "
            f"{plan.steps:,} steps of {args.batch_size} questions, {model.config.top_k} passages each, "
            f"{refreshes} index refreshes, on {self._accelerator.num_processes} x {self._accelerator.device.type}."
        )

    def _refresh(self, step: int) -> bool:
        """Embed the passages again if the passage tower has moved, and say whether it had."""
        model, accelerator, started = self._model, self._accelerator, time.monotonic()
        if (step == 0 and self._args.accept_index_mismatch) or not model._index_is_stale():
            return False
        with accelerator.autocast():
            encoder = shared_encoder(accelerator, model.retriever._passage_encoder())
            model._refresh(encoder, progress=accelerator.is_main_process)
        accelerator.log({"index/refresh_seconds": time.monotonic() - started}, step=step)
        return True

    def _evaluate(self, name: str, step: int | None) -> dict[str, float]:
        accelerator = self._accelerator
        with accelerator.autocast():
            share = functools.partial(shared_map, accelerator)
            scores = evaluate_model(
                self._model, self._questions[name], progress=accelerator.is_main_process, map_batches=share
            )
        if step is not None:
            accelerator.log({f"{name}/{key}": value for key, value in scores.items()}, step=step)
            if accelerator.is_main_process:
                tqdm.write(f"Step {step}, {name}: " + ", ".join(f"{key} {100 * v:.1f}" for key, v in scores.items()))
        return scores

    def _keep(self, step: int, scores: dict[str, float]) -> None:
        self._best_step, self._best_scores = step, scores
        self._save()

    def _save(self) -> None:
        self._model._save(self._folder, self._accelerator.is_main_process, False, {}, {"warn_stale": False})
        self._accelerator.wait_for_everyone()

    def _restore_best(self) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The passage encoder has changed")  # a refresh follows
            best = EMDR2ForOpenQA.from_pretrained(self._folder)
        self._model.load_state_dict(best.state_dict())
        self._model._index = best.index
        self._accelerator.wait_for_everyone()
