"""What a run tells its user: the closing table, results.json and the model card."""

from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Self

import torch
from huggingface_hub import EvalResult

from emdr2_hf._files import write_json
from emdr2_hf._words import counted
from emdr2_hf.evaluation.display import score_table
from emdr2_hf.hub.card import as_code, model_card
from emdr2_hf.modeling.devices import pick_precision
from emdr2_hf.training.arguments import TrainingArguments
from emdr2_hf.training.workspace import RESULTS_FILE

_TASKS = {
    "qa": "questions and answers, with no passage labels",
    "mss": "masked salient spans",
    "ict": "inverse cloze",
    "dpr": "labelled passages, as DPR",
}


@dataclass(frozen=True, kw_only=True)
class Results:
    steps: int
    best_step: int
    refresh_steps: int
    seconds: int
    passages: int
    questions: dict[str, int]
    scores: dict[str, dict[str, dict[str, float]]]  # "eval" or "test", then "before" or "after", then the metric

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        return cls(**{field.name: values[field.name] for field in fields(cls)})


def summary(results: Results, metric: str) -> str:
    """The before/after tables, and how the model was chosen."""
    if not results.scores:
        return "No questions were scored, so it is unknown whether training helped: give --eval-questions."
    parts = [
        score_table(counted(results.questions[name], f"{name} question"), rows) for name, rows in results.scores.items()
    ]
    if "eval" in results.scores and results.best_step:
        parts.append(
            f"The saved model is that of step {results.best_step} of {results.steps}, the best by {metric} on the eval "
            "questions. Since they chose it, their gain is slightly optimistic."
        )
    return "\n\n".join(parts)


def setbacks(results: Results, metric: str) -> list[str]:
    if results.best_step == 0:
        return [f"No step beat step 0 by {metric} on the eval questions, so the saved model is the one it began with."]
    return [
        f"On the {name} questions, the saved model's {metric} is lower than at step 0."
        for name, rows in results.scores.items()
        if rows["after"][metric] < rows["before"][metric]
    ]


def write_report(
    folder: Path, name: str, results: Results, model: Any, args: TrainingArguments, processes: int
) -> None:
    """`name` is how the card's snippet finds the model."""
    settings = {key: getattr(model.config, key) for key in model.config.settings}
    write_json(folder / RESULTS_FILE, asdict(results) | {"arguments": asdict(args), "config": settings})
    sources = {"train": args.train_questions, "eval": args.eval_questions, "test": args.test_questions}
    measured = [
        EvalResult(
            task_type="question-answering" if args.reads else "text-retrieval",
            dataset_type="custom",
            dataset_name=Path(sources[split] or "held-out training questions").name,
            dataset_split=split,
            metric_type=metric,
            metric_value=round(100 * value, 1),
        )
        for split, rows in results.scores.items()
        for metric, value in rows["after"].items()
    ]
    facts = "\n".join(f"| {key} | {value} |" for key, value in _facts(results, model, args, sources, processes).items())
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
    card = model_card(type(model).__name__, name, model._base_models(), sections, measured)
    (folder / "README.md").write_text(card, encoding="utf-8")


def _facts(
    results: Results, model: Any, args: TrainingArguments, sources: dict[str, str | None], processes: int
) -> dict[str, object]:
    config, device = model.config, model.device
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()
    weights = sum(parameter.nbytes for parameter in model.parameters())
    facts: dict[str, object] = {
        "Size": f"{model.num_parameters() / 1e6:.1f} million parameters, {weights / 1e6:,.0f} MB",
        "Task": _TASKS[args.task],
        "Passages": f"{results.passages:,}{_origin(args.passages)}" if results.passages else "not indexed",
    }
    for name, count in results.questions.items():
        origin = _origin(sources[name]) or (" from the passages" if name == "train" else ", held out from training")
        facts[f"{name.capitalize()} examples"] = f"{count:,}{origin}"
    if args.reads:
        facts["Objective"] = f"`{config.objective}`, prior weight {config.prior_weight:g}"
        facts["Passages per question"] = config.top_k
        facts["Index refresh"] = (
            f"every {counted(results.refresh_steps, 'step')}" if results.refresh_steps else "none in training"
        )
    dropout = "on" if args.dropout else "off"
    return facts | {
        "Retrieval": "dense and BM25" if config.lexical else f"dense, temperature {config.retriever_temperature:g}",
        "Steps": f"{results.steps:,} of {counted(args.batch_size, 'example')}; dropout {dropout}; seed {args.seed}",
        "Learning rates": ", ".join(f"{p} {args.peak_rate(p):g}" for p in ("retriever", "reader")[: 1 + args.reads]),
        "Frozen": ", ".join(args.freeze or ["nothing"]),
        "Precision": pick_precision(device, model._run_precision),
        "Hardware": f"{processes} x {hardware}" + (f", {torch.get_num_threads()} threads" if hardware == "CPU" else ""),
    }


def _origin(path: str | None) -> str:
    return f" from {as_code(Path(path).name)}" if path else ""
