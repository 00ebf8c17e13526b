"""The training loop, for every task."""

import copy
import math
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset

from emdr2_hf.core.devices import pick_device
from emdr2_hf.core.errors import InputError, progress_bar
from emdr2_hf.evaluation.calibration import as_if_calibrated
from emdr2_hf.evaluation.predictions import scores_by_stage
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.ranking.search import Retrieval
from emdr2_hf.ranking.terms import is_weighted
from emdr2_hf.storage.files import link
from emdr2_hf.storage.folders import INDEX_FOLDER
from emdr2_hf.training.calibrating import Calibrating
from emdr2_hf.training.callbacks import Callbacks
from emdr2_hf.training.optimizer import Optimizer, mix_with_start, trained_parts
from emdr2_hf.training.plan import Forecast, Plan, global_batch
from emdr2_hf.training.ranks import Stopped
from emdr2_hf.training.refresh import Refresher
from emdr2_hf.training.results import TrainingResults
from emdr2_hf.training.tasks import Task
from emdr2_hf.training.workspace import TRAINING_FOLDER, Checkpoints, State, Workspace, load_weights, saved_model

_NON_FINITE_STEPS = 3
_CHECKPOINT_SECONDS = 600
Scores = dict[str, dict[str, float]]  # by "eval" or "test", and then by metric


class Loop:
    """Trains a task's model from its start or from the last checkpoint, and leaves the best weights in it.

    `scored` may hold "eval" questions, which choose the best model, and "test" questions, which choose nothing.
    Each of the `preludes` changes the model in a way of its own, and takes one of the first steps.
    `calibrating` is told when the starting model has been scored and kept, and when the best weights are back.
    """

    def __init__(
        self,
        task: Task,
        plan: Plan,
        optimizer: Optimizer,
        workspace: Workspace,
        callbacks: Callbacks,
        *,
        scored: Mapping[str, Dataset],
        refresher: Refresher | None,
        preludes: Sequence[Callable[[Retrieval], dict[str, float]]],
        calibrating: Calibrating | None,
    ) -> None:
        self._task = task
        self._plan = plan
        self._optimizer = optimizer
        self._workspace = workspace
        self._callbacks = callbacks
        self._scored = scored
        self._refresher = refresher
        self._preludes = preludes
        self._calibrating = calibrating

        run = self._run = task.run
        self._model = run.model
        self._retriever = run.retriever
        self._args = run.args
        self._ranks = run.ranks
        self._index_ages = run.args.reads and run.trains("passage_tower")
        self._keeps_index = refresher is not None and isinstance(run.model, EMDR2ForOpenQA)

        self._checkpoints = Checkpoints(workspace)
        self._forecast = Forecast()
        self._state = State()
        self._saved: State | None = None
        self._failures = 0  # steps in a row whose loss or gradient was not finite
        self._started = self._saved_at = time.monotonic()

    def train(self) -> TrainingResults:
        try:
            with self._ranks.deferring_signals():
                self._resume()
                try:
                    self._run_steps()
                except Stopped:
                    self._checkpoint()
                    self._ranks.log(f"Stopped after step {self._state.step}, with a checkpoint.")
                    raise
            return self._finish()
        finally:
            if self._refresher:
                self._refresher.cancel()

    def _run_steps(self) -> None:
        state, plan, ranks = self._state, self._plan, self._ranks
        self._send("on_train_begin")
        self._between_steps()
        if self._calibrating:
            self._calibrating.prepare()
        # Without smoothing, the time remaining includes the refreshes and evaluations so far.
        bar = progress_bar(
            ranks.is_main, total=plan.steps, initial=state.step, desc="Training", unit="step", smoothing=0
        )
        with bar:
            while state.step < plan.steps:
                if any(ranks.gather(self._callbacks.control.should_training_stop, may_stop=True)):
                    self._end_early()
                    return
                self._send("on_step_begin")
                losses = self._advance()
                forecast = self._forecast.after_step(state.step, plan, self._index_ages, set(self._scored))
                if forecast:
                    ranks.log(forecast)
                self._send("on_step_end")
                bar.set_postfix({name.removesuffix("_loss"): f"{v:.3f}" for name, v in losses.items()}, refresh=False)
                bar.update()
                if state.step > plan.preludes and self._callbacks.state.epoch.is_integer():
                    self._send("on_epoch_end")
                self._between_steps()

    def _advance(self) -> dict[str, float]:
        step = self._state.step + 1
        if step <= self._plan.preludes:
            with self._forecast.timing("prelude"):
                return self._prelude(step)
        with self._forecast.timing("step"):
            return self._step(step)

    def _end_early(self) -> None:
        """Make this step the last, and give it what the last one gets."""
        self._ranks.log(f"A callback ended the run after step {self._state.step} of {self._plan.steps}.")
        self._plan = replace(self._plan, steps=self._state.step)
        if self._state.evaluated_step < self._state.step:
            self._between_steps()

    def _send(self, event: str, **values: Any) -> None:
        self._show_state()
        self._callbacks.send(event, **values)

    def _log(self, values: dict[str, float], step: int) -> None:
        self._ranks.accelerator.log(values, step=step)
        self._show_state()
        self._callbacks.log(values, step)

    def _show_state(self) -> None:
        state, shown, accelerator = self._state, self._callbacks.state, self._ranks.accelerator
        shown.global_step = state.step
        shown.max_steps = self._plan.steps
        steps_of_an_epoch = math.ceil(len(self._task.examples) / self._args.batch_size)
        shown.epoch = max(0, state.step - self._plan.preludes) / steps_of_an_epoch
        shown.eval_steps = self._plan.eval_steps if "eval" in self._scored else 0
        shown.best_global_step = state.best_step
        shown.best_metric = state.best_scores.get(self._args.metric)
        shown.is_world_process_zero = self._ranks.is_main
        shown.is_local_process_zero = accelerator.is_local_main_process

    def _prelude(self, step: int) -> dict[str, float]:
        retrieval = self._retrieval()
        assert retrieval is not None
        logged = self._preludes[step - 1](retrieval)
        self._state.step = step
        self._log(logged | {f"train/{name}": value for name, value in self._weights().items()}, step)
        return {}

    def _weights(self) -> dict[str, float]:
        weights = self._retriever.term_weights if is_weighted(self._retriever.config) else {}
        return {f"{name}_weight": weight for name, weight in weights.items()}

    def _step(self, step: int) -> dict[str, float]:
        """One update from a global batch. Returns its losses."""
        args, ranks, state = self._args, self._ranks, self._state
        torch.manual_seed(int(np.random.default_rng([args.seed, 3, step, ranks.rank]).integers(2**62)))
        rows, random = global_batch(len(self._task.examples), step - self._plan.preludes, args.batch_size, args.seed)

        for part in trained_parts(self._run).values():
            part.train(args.dropout)
        own = self._task.backward(rows, random, self._retrieval())
        self._model.eval()
        if self._refresher:
            self._refresher.check()
        shares = ranks.gather(own)
        losses = {name: sum(share[name] for share in shares) for name in own}
        updated = self._optimizer.step(self._plan.rate_factor(step), last=step == self._plan.steps)

        logged = {"loss": sum(losses.values())} | losses | updated | self._weights()
        age = {"index/age": step - 1 - state.index_step} if self._index_ages else {}
        state.step = step
        self._log({f"train/{name}": value for name, value in logged.items()} | age, step)
        self._require_finite(logged["loss"], logged["grad_norm"])
        if not self._failures and self._saved and self._saved.step == step - 1:  # that checkpoint has proved sound
            rivals = (0, state.best_step) if "eval" in self._scored or args.keep_start else ()
            ranks.on_main(lambda: self._checkpoints.prune(args.keep_checkpoints, rivals))
        return losses

    def _require_finite(self, loss: float, gradient_norm: float) -> None:
        """A few steps may fail. In fp16 the scaler looks after the gradient."""
        is_finite = math.isfinite(loss) and (self._ranks.accelerator.scaler or math.isfinite(gradient_norm))
        self._failures = 0 if is_finite else self._failures + 1
        step = self._state.step
        if self._failures == _NON_FINITE_STEPS or (self._failures and step == self._plan.steps):
            raise InputError(
                f"The loss or its gradient was not finite in the {self._failures} steps up to step {step}. "
                "The checkpoints are untouched. Lower the learning rate, or use --precision bf16 or fp32."
            )

    def _between_steps(self) -> None:
        """What is due after a step. A resumed run comes here first, and skips what was done before it stopped."""
        args = self._args
        plan = self._plan
        state = self._state
        step = self._state.step
        if self._failures:
            return
        control = self._callbacks.control
        asked = self._ranks.gather((control.should_evaluate, control.should_save))
        control.should_evaluate = control.should_save = False
        evaluate, save = map(any, zip(*asked, strict=True))
        if step == 0:
            self._score_start()
        elif self._index_ages and plan.refreshes_at(step):
            if args.async_refresh and step < plan.steps:
                self._swap_and_snapshot(step)
            else:
                self._refresh_if_stale(step)
        if "eval" in self._scored and (evaluate or plan.evaluates_at(step)) and state.evaluated_step < step:
            self._compete(self._evaluate("eval", step))
        if args.checkpoint_steps is None:
            due = self._ranks.on_main(lambda: time.monotonic() - self._saved_at > _CHECKPOINT_SECONDS)
        else:
            due = args.checkpoint_steps > 0 and step % args.checkpoint_steps == 0
        if due or save or step in (state.best_step, plan.steps):
            self._checkpoint()

    def _score_start(self) -> None:
        if self._refresher and not (self._refresher.index and self._args.accept_index_mismatch):
            self._refresh_if_stale(0)
        for name in [name for name in self._scored if name not in self._state.before]:
            self._state.before[name] = scores = self._evaluate(name, 0)
            if name == "eval":
                self._compete(scores)

    def _compete(self, scores: dict[str, float]) -> None:
        state, metric = self._state, self._args.metric
        state.evaluated_step = state.step
        if scores[metric] > state.best_scores.get(metric, -math.inf):
            state.best_step, state.best_scores = state.step, scores
        self._send("on_evaluate", metrics={f"eval_{name}": value for name, value in scores.items()})

    def _retrieval(self) -> Retrieval | None:
        if self._refresher is None or self._refresher.index is None:
            return None
        return self._run.retrieval(self._refresher.index)

    def _refresh_if_stale(self, step: int) -> bool:
        if self._refresher is None or not self._refresher.is_stale(self._retriever):
            return False
        self._state.snapshot_step = None
        with self._forecast.timing("refresh"):
            self._refresher.start(self._retriever, progress=True)
            self._log(self._refresher.finish(), self._state.step)
        self._state.index_step = step
        return True

    def _swap_and_snapshot(self, step: int) -> None:
        """Take the index that was begun at the last refresh, waiting if need be, and begin the next."""
        state, snapshot = self._state, self._workspace.snapshot
        if self._refresher is None or state.snapshot_step == step:
            return
        previous = state.snapshot_step
        if previous is not None:
            self._log(self._refresher.finish(), step)
            state.index_step, state.snapshot_step = previous, None
            self._ranks.on_main(lambda: shutil.rmtree(snapshot(previous)))
        if step + self._plan.refresh_steps < self._plan.steps:  # the last refresh is never from a snapshot
            self._ranks.on_main(lambda: self._retriever.save_pretrained(snapshot(step)))
            self._start_worker(step)

    def _start_worker(self, step: int) -> None:
        assert self._refresher is not None
        accelerator, devices = self._ranks.accelerator, self._args.refresh_devices
        device = pick_device(devices[accelerator.local_process_index % len(devices)]) if devices else accelerator.device
        self._refresher.start_from(self._workspace.snapshot(step), device, self._model.run_precision)
        self._state.snapshot_step = step

    def _evaluate(self, name: str, step: int | None) -> dict[str, float]:
        ranks = self._ranks
        questions = self._scored[name]
        if not self._args.reads:  # such a task has an index only to be scored
            self._refresh_if_stale(self._state.step)
        model = self._run.reading_model
        with self._forecast.timing(name):
            predictions = self._run.evaluator(self._retrieval()).predict(questions)
        if model and name == "eval" and step != 0 and self._calibrating and self._calibrating.will_fit:
            predictions = as_if_calibrated(model, predictions, questions)
        scores = scores_by_stage(predictions, questions)
        if step is not None:
            self._log({f"{name}/{key}": value for key, value in scores.items()}, step)
            ranks.log(f"Step {step}, {name}: " + ", ".join(f"{key} {100 * v:.1f}" for key, v in scores.items()))
        return scores

    def _checkpoint(self) -> None:
        state, scaler, log = self._state, self._ranks.accelerator.scaler, self._workspace.log
        unready = self._keeps_index and self._refresher is not None and self._refresher.index is None
        if self._failures or unready or state == self._saved:
            return
        state.seconds = time.monotonic() - self._started
        state.scaler = scaler.state_dict() if scaler else None
        state.log_bytes = log.stat().st_size if log.exists() else 0

        def save() -> None:
            path = self._checkpoints.save(self._model, state, self._optimizer.save)
            if state.best_step == state.step > 0:
                self._checkpoints.publish(path)

        self._ranks.on_main(save)
        self._saved = copy.deepcopy(state)
        self._saved_at = time.monotonic()
        self._send("on_save")

    def _resume(self) -> None:
        checkpoint = self._ranks.on_main(self._checkpoints.find)
        if checkpoint is not None:
            self._state = state = self._checkpoints.state(checkpoint)
            self._saved = copy.deepcopy(state)
            self._started = self._started - state.seconds
            self._ranks.log(f"Resuming after step {state.step}.")
            self._restore(checkpoint)
            self._optimizer.load(checkpoint / TRAINING_FOLDER)
            if state.scaler and self._ranks.accelerator.scaler:
                self._ranks.accelerator.scaler.load_state_dict(state.scaler)

        def rewind() -> None:
            with self._workspace.log.open("ab") as log:
                log.truncate(min(self._state.log_bytes, log.tell()))
            for snapshot in self._workspace.work.glob("snapshot-*"):
                shutil.rmtree(snapshot)
            if checkpoint and self._state.snapshot_step is not None:
                link(checkpoint / TRAINING_FOLDER / "snapshot", self._workspace.snapshot(self._state.snapshot_step))

        self._ranks.on_main(rewind)
        self._callbacks.recall(self._workspace.log)
        if self._state.snapshot_step is not None:
            self._start_worker(self._state.snapshot_step)

    def _restore(self, checkpoint: Path) -> None:
        load_weights(self._model, checkpoint)
        if self._refresher and self._keeps_index:
            self._refresher.adopt(checkpoint / INDEX_FOLDER)

    def _restore_step(self, step: int) -> None:
        checkpoint = self._ranks.on_main(lambda: self._checkpoints.find(step))
        if checkpoint is None:
            raise InputError(f"The checkpoint of the best step, {step}, is missing from {self._workspace.checkpoints}.")
        self._restore(checkpoint)

    def _mixture_scores(self, best: int) -> Scores | None:
        """Mix the starting weights back in. If there is no gain left then, undo that and return None."""
        start = self._ranks.on_main(lambda: self._checkpoints.find(0))
        if start is None:
            self._ranks.warn("This run began without keep_start, and no longer has its starting weights to mix in.")
            return None
        mix_with_start(self._run, saved_model(self._model, start), self._args.keep_start or 0.0)
        after = self._settled_scores(best, {})
        if not self._is_worse(after):
            return after
        self._ranks.log("Mixed with the starting weights, the model is worse than it began, so it stays unmixed.")
        self._restore_step(best)
        return None

    def _settled_scores(self, best: int, known: Scores) -> Scores:
        """Make the index match the weights, and score them. Scores `known` from an index that lagged do not hold."""
        if self._keeps_index and self._run.trains("passage_tower") and self._refresh_if_stale(best):
            known = {}
        if "eval" in self._scored and "eval" not in known:
            return known | {"eval": self._evaluate("eval", None)}
        return known

    def _is_worse(self, after: Scores) -> bool:
        metric = self._args.metric
        return "eval" in after and after["eval"][metric] < self._state.before["eval"][metric]

    def _finish(self) -> TrainingResults:
        """Go back to the best weights, make the index match them, and score them."""
        state, plan = self._state, self._plan
        best = state.best_step if "eval" in self._scored else plan.steps
        if best != plan.steps:
            self._restore_step(best)
        known: Scores = {}
        if best == 0:
            known = dict(state.before)
        elif "eval" in self._scored:
            known = {"eval": state.best_scores}
        mixed = self._mixture_scores(best) if self._args.keep_start and best > plan.preludes else None
        after = self._settled_scores(best, known) if mixed is None else mixed
        start = self._ranks.on_main(lambda: self._checkpoints.find(0))
        if self._is_worse(after) and start:  # the gain was the old index's
            self._restore(start)
            best, after = 0, dict(state.before)
        if self._calibrating and self._calibrating.conclude(best, self._retrieval()):
            after.pop("test", None)
        after = {name: after.get(name) or self._evaluate(name, None) for name in self._scored}
        final = {f"final/{name}/{key}": value for name, scores in after.items() for key, value in scores.items()}
        self._log(final, plan.steps)
        return TrainingResults(
            steps=plan.steps,
            best_step=best,
            kept_start=0.0 if mixed is None else self._args.keep_start or 0.0,
            refresh_steps=plan.refresh_steps,
            seconds=round(time.monotonic() - self._started),
            passages=len(self._refresher.corpus) if self._refresher else 0,
            questions={"train": len(self._task.examples)} | {name: len(rows) for name, rows in self._scored.items()},
            scores={name: {"before": state.before[name], "after": after[name]} for name in self._scored},
        )
