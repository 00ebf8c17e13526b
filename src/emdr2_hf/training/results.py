"""What a run found: its results, and the card that reports them."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from huggingface_hub import EvalResult

from emdr2_hf.core.devices import card_properties, has_own_memory, pick_precision
from emdr2_hf.core.words import counted
from emdr2_hf.evaluation.display import score_table
from emdr2_hf.metrics.text import METRICS
from emdr2_hf.modeling.configuration import settings_of
from emdr2_hf.modeling.retriever import EMDR2Retriever
from emdr2_hf.modeling.saving import card_of
from emdr2_hf.ranking.terms import is_weighted
from emdr2_hf.storage.digests import weights_digest
from emdr2_hf.storage.files import write_json
from emdr2_hf.storage.hub import as_code
from emdr2_hf.training.arguments import EMDR2TrainingArguments, peak_rate, recorded
from emdr2_hf.training.run import Run
from emdr2_hf.training.tasks import Teacher
from emdr2_hf.training.workspace import RESULTS_FILE

_STAGES = {
    "first stage: recall@5": "first_stage_recall@5",
    "all the terms: recall@1": "recall@1",
    "reader: F1 where it read an answer": "f1_when_read",
}


@dataclass(frozen=True, kw_only=True, repr=False)
class TrainingResults:
    """What `EMDR2Trainer.train` returns, and results.json holds. It prints as before/after tables.

    Attributes:
        steps: how many were taken.
        best_step: whose weights were kept. 0 means that training did not help.
        refresh_steps: the steps between index refreshes.
        seconds: the run's length, over all its restarts.
        passages: how many were indexed.
        questions: the number of "train", "eval" and "test" examples.
        scores: by "eval" or "test", then "before" or "after", then the metric; from 0 to 1.
        kept_start: the share of the starting weights that was mixed back in.
        notes: sentences on the questions, such as how many were generated.
    """

    steps: int
    best_step: int
    refresh_steps: int
    seconds: int
    passages: int
    questions: dict[str, int]
    scores: dict[str, dict[str, dict[str, float]]]
    kept_start: float = 0.0
    notes: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        tables = [table for name, rows in self.scores.items() for table in _tables(name, self.questions[name], rows)]
        unknown = "No questions were scored, so it is unknown whether training helped: give --eval-questions."
        return "\n\n".join([*(tables or [unknown]), *self.notes])


def _tables(name: str, count: int, rows: dict[str, dict[str, float]]) -> Iterator[str]:
    """The scores, and with a re-ranker what each stage gained."""
    main = {when: {key: value for key, value in scores.items() if key in METRICS} for when, scores in rows.items()}
    yield score_table(counted(count, f"{name} question"), main)
    if "first_stage_recall@1" in rows["after"]:
        pairs = {stage: [rows[when].get(key) for when in ("before", "after")] for stage, key in _STAGES.items()}
        cells = {
            k: {"before": a, "after": b, "gain": b - a}
            for k, (a, b) in pairs.items()
            if a is not None and b is not None
        }
        yield score_table("By stage", cells)


def summary(results: TrainingResults, metric: str) -> str:
    """The before/after tables, and how the model was chosen."""
    if "eval" not in results.scores or not results.best_step:
        return str(results)
    return (
        f"{results}\n\nThe saved model is that of step {results.best_step} of {results.steps}, the best by {metric} on "
        "the eval questions. Since they chose it, their gain is slightly optimistic."
    )


def setbacks(results: TrainingResults, metric: str) -> list[str]:
    if results.best_step == 0 and "eval" in results.scores:
        return [f"No step beat step 0 by {metric} on the eval questions, so the saved model is the one it began with."]
    return [
        f"On the {name} questions, the saved model's {metric} is lower than at step 0."
        for name, rows in results.scores.items()
        if rows["after"][metric] < rows["before"][metric]
    ]


# What a run leaves beside its model: results.json and the model card.


_TASKS = {
    "qa": "questions and answers, with no passage labels",
    "mss": "masked salient spans",
    "ict": "inverse cloze",
    "dpr": "labelled passages, as DPR",
}


def write_report(folder: Path, name: str, results: TrainingResults, run: Run, teacher: Teacher | None) -> None:
    """`name` is how the card's snippet finds the model."""
    args, model = run.args, run.model
    record = {"arguments": recorded(args), "config": settings_of(model.config), "weights": weights_digest(model)}
    write_json(folder / RESULTS_FILE, asdict(results) | record)
    measured = [
        EvalResult(
            task_type="question-answering" if args.reads else "text-retrieval",
            dataset_type="custom",
            dataset_name=_dataset_name(args, split),
            dataset_split=split,
            metric_type=metric,
            metric_value=round(100 * value, 1),
        )
        for split, rows in results.scores.items()
        for metric, value in rows["after"].items()
    ]
    known = _facts(results, run)
    helpers = {"Teacher": teacher and (teacher.name or "a model"), "Generator": args.generator}
    for role, helper in helpers.items():
        if helper:
            known[role] = as_code(Path(helper).name if Path(helper).exists() else helper)
    facts = "\n".join(f"| {key} | {value} |" for key, value in known.items())
    outcome = "\n\n".join([summary(results, args.metric), *setbacks(results, args.metric)])
    sections = f"""
## Scores

Percentages, before and after training, from one run.

{outcome}

## Training

| | |
|---|---|
{facts}
"""
    (folder / "README.md").write_text(card_of(model, name, sections, measured), encoding="utf-8")


def _facts(results: TrainingResults, run: Run) -> dict[str, object]:
    args, model = run.args, run.model
    config, device = model.config, model.device
    hardware = card_properties(device).name if has_own_memory(device) else device.type.upper()
    weights = sum(parameter.nbytes for parameter in model.parameters())
    facts: dict[str, object] = {
        "Size": f"{model.num_parameters() / 1e6:.1f} million parameters, {weights / 1e6:,.0f} MB",
        "Task": _TASKS[args.task],
        "Passages": f"{results.passages:,}{_origin(args.passages)}" if results.passages else "not indexed",
    }
    for name, count in results.questions.items():
        facts[f"{name.capitalize()} examples"] = f"{count:,}{_origin_of_examples(args, name)}"
    if args.reads:
        facts["Objective"] = f"`{config.objective}`, prior weight {config.prior_weight:g}"
        facts["Passages per question"] = config.top_k
        facts["Index refresh"] = (
            f"every {counted(results.refresh_steps, 'step')}" if results.refresh_steps else "none in training"
        )
    rated = ["retriever"] if run.trains("question_tower") or run.trains("passage_tower") else []
    rated += filter(run.trains, ("reranker", "reader", "span_reader"))
    dropout = "on" if args.dropout else "off"
    return facts | {
        "Retrieval": _ranking(run.retriever),
        "Steps": f"{results.steps:,} of {counted(args.batch_size, 'example')}; dropout {dropout}; seed {args.seed}",
        "Learning rates": ", ".join(f"{p} {peak_rate(args, p):g}" for p in rated) or "none",
        "Frozen": "all but the terms' weights" if args.weights_only else ", ".join(args.freeze or ["nothing"]),
        "Starting weights mixed in": f"{results.kept_start:.0%}",
        "Precision": pick_precision(device, model.run_precision),
        "Hardware": f"{run.ranks.count} x {hardware}"
        + (f", {torch.get_num_threads()} threads" if hardware == "CPU" else ""),
    }


def _ranking(retriever: EMDR2Retriever) -> str:
    if not is_weighted(retriever.config):
        return f"dense, temperature {retriever.config.retriever_temperature:g}"
    return " + ".join(f"{weight:.3g} x {as_code(name)}" for name, weight in retriever.term_weights.items())


def _dataset_name(args: EMDR2TrainingArguments, split: str) -> str:
    path = getattr(args, f"{split}_questions")
    if path:
        return Path(path).name
    return "held-out training questions" if _held_out(args, split) else f"{split} questions"


def _origin_of_examples(args: EMDR2TrainingArguments, split: str) -> str:
    if split == "train" and args.task in ("ict", "mss"):
        return " from the passages"
    if _held_out(args, split):
        return ", held out from training"
    return _origin(getattr(args, f"{split}_questions"))


def _held_out(args: EMDR2TrainingArguments, name: str) -> bool:
    return name == "eval" and bool(args.holdout)


def _origin(path: str | None) -> str:
    return f" from {as_code(Path(path).name)}" if path else ""
