"""What a run tells its user: the closing table, results.json and the model card."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from emdr2_hf._files import write_json
from emdr2_hf.evaluation.display import score_table
from emdr2_hf.hub.card import model_card
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.training.arguments import TrainingArguments


@dataclass(frozen=True, kw_only=True)
class Results:
    steps: int
    best_step: int
    refresh_steps: int
    seconds: int
    questions: dict[str, int]
    scores: dict[str, dict[str, dict[str, float]]]  # "eval" or "test", then "before" or "after", then the metric


def summary(results: Results, metric: str) -> str:
    """The before/after tables, and what may be concluded from them."""
    if not results.scores:
        return "No questions were scored, so it is unknown whether training helped: give --eval-questions or --holdout."
    parts = [
        score_table(f"{results.questions[name]:,} {name} questions", rows) for name, rows in results.scores.items()
    ]
    if results.best_step == 0:
        parts.append(
            f"Training did not raise {metric} on the eval questions, so the saved model is the one it began with."
        )
    elif "eval" in results.scores:
        parts.append(
            f"The saved model is that of step {results.best_step} of {results.steps}, the best by {metric} on the eval "
            "questions. Since they chose it, their gain is slightly optimistic."
        )
    for name, rows in results.scores.items():
        if rows["after"][metric] < rows["before"][metric]:
            parts.append(f"On the {name} questions, the saved model's {metric} is lower than before training.")
    return "\n\n".join(parts)


def write_report(
    folder: Path, results: Results, model: EMDR2ForOpenQA, args: TrainingArguments, processes: int
) -> None:
    settings = {name: getattr(model.config, name) for name in model.config.settings}
    write_json(folder / "results.json", asdict(results) | {"arguments": asdict(args), "config": settings})
    card = model_card(type(model).__name__, model._base_models(), _card_sections(results, model, args, processes))
    (folder / "README.md").write_text(card, encoding="utf-8")


def _card_sections(results: Results, model: EMDR2ForOpenQA, args: TrainingArguments, processes: int) -> str:
    config, device = model.config, model.device
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()
    sources = {"train": args.train_questions, "eval": args.eval_questions, "test": args.test_questions}
    facts: dict[str, Any] = {
        "Parameters": f"{model.num_parameters() / 1e6:.1f} million",
        "Passages": f"{len(model._require_index()):,}" + _origin(args.passages),
        **{
            f"{name.capitalize()} questions": f"{count:,}" + (_origin(sources[name]) or ", held out from training")
            for name, count in results.questions.items()
        },
        "Objective": f"`{config.objective}`, temperature {config.retriever_temperature:g}, "
        f"prior weight {config.prior_weight:g}",
        "Passages per question": config.top_k,
        "Steps": f"{results.steps:,} of {args.batch_size} questions; dropout {'on' if args.dropout else 'off'}; "
        f"seed {args.seed}",
        "Learning rates": ", ".join(f"{part} {args.peak_rate(part):g}" for part in ("retriever", "reader")),
        "Frozen": ", ".join(args.freeze or ["nothing"]),
        "Index refresh": f"every {results.refresh_steps} steps" if results.refresh_steps else "none during training",
        "Hardware": f"{processes} x {hardware}"
        + (f", {torch.get_num_threads()} threads" if device.type == "cpu" else ""),
    }
    rows = "\n".join(f"| {name} | {value} |" for name, value in facts.items())
    return f"""
`model.answer("your question")` gives the answer's `text`, its `score` and the `passages` that were read.

## Scores

Percentages, before and after training on questions and answers alone, from one run.

{summary(results, args.metric)}

## Training

| | |
|---|---|
{rows}

## Limits

The model always answers, even when no passage holds the answer, and its scores are not calibrated. The figures
above hold for these passages and this kind of question only.
"""


def _origin(path: str | None) -> str:
    return f" from `{Path(path).name}`" if path else ""
