"""What a run leaves beside its model: results.json and the model card."""

from dataclasses import asdict
from pathlib import Path

import torch
from huggingface_hub import EvalResult

from emdr2_hf._files import write_json
from emdr2_hf._words import counted
from emdr2_hf.configuration import settings_of
from emdr2_hf.devices import card_properties, has_own_memory, pick_precision
from emdr2_hf.hub.card import as_code
from emdr2_hf.modeling.retriever import EMDR2Retriever
from emdr2_hf.persistence.fingerprint import weights_digest
from emdr2_hf.persistence.saving import card_of
from emdr2_hf.retrieval.weights import is_weighted
from emdr2_hf.training.arguments import RunArguments
from emdr2_hf.training.results import TrainingResults, setbacks, summary
from emdr2_hf.training.tasks.base import Trainable, retriever_in
from emdr2_hf.training.teaching import Teacher
from emdr2_hf.training.workspace import RESULTS_FILE

_TASKS = {
    "qa": "questions and answers, with no passage labels",
    "mss": "masked salient spans",
    "ict": "inverse cloze",
    "dpr": "labelled passages, as DPR",
}


def write_report(
    folder: Path,
    name: str,
    results: TrainingResults,
    model: Trainable,
    args: RunArguments,
    processes: int,
    teacher: Teacher | None,
) -> None:
    """`name` is how the card's snippet finds the model."""
    record = {"arguments": args.values(), "config": settings_of(model.config), "weights": weights_digest(model)}
    write_json(folder / RESULTS_FILE, asdict(results) | record)
    sources = {"train": args.train_questions, "eval": args.eval_questions, "test": args.test_questions}
    measured = [
        EvalResult(
            task_type="question-answering" if args.reads else "text-retrieval",
            dataset_type="custom",
            dataset_name=Path(
                sources[split] or ("held-out training" if _held_out(args, split) else split) + " questions"
            ).name,
            dataset_split=split,
            metric_type=metric,
            metric_value=round(100 * value, 1),
        )
        for split, rows in results.scores.items()
        for metric, value in rows["after"].items()
    ]
    known = _facts(results, model, args, sources, processes)
    helpers = {"Teacher": teacher and (teacher.name or "a model"), "Generator": args.generator}
    known |= {role: as_code(Path(n).name if Path(n).exists() else n) for role, n in helpers.items() if n}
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


def _facts(
    results: TrainingResults, model: Trainable, args: RunArguments, sources: dict[str, str | None], processes: int
) -> dict[str, object]:
    config, device = model.config, model.device
    hardware = card_properties(device).name if has_own_memory(device) else device.type.upper()
    weights = sum(parameter.nbytes for parameter in model.parameters())
    facts: dict[str, object] = {
        "Size": f"{model.num_parameters() / 1e6:.1f} million parameters, {weights / 1e6:,.0f} MB",
        "Task": _TASKS[args.task],
        "Passages": f"{results.passages:,}{_origin(args.passages)}" if results.passages else "not indexed",
    }
    for name, count in results.questions.items():
        origin = _origin(sources[name]) or ", held out from training" * _held_out(args, name)
        origin = " from the passages" if name == "train" and args.task in ("ict", "mss") else origin
        facts[f"{name.capitalize()} examples"] = f"{count:,}{origin}"
    if args.reads:
        facts["Objective"] = f"`{config.objective}`, prior weight {config.prior_weight:g}"
        facts["Passages per question"] = config.top_k
        facts["Index refresh"] = (
            f"every {counted(results.refresh_steps, 'step')}" if results.refresh_steps else "none in training"
        )
    rated = ["retriever"] if args.trains("question_tower") or args.trains("passage_tower") else []
    rated += filter(args.trains, ("reranker", "reader", "span_reader"))
    dropout = "on" if args.dropout else "off"
    return facts | {
        "Retrieval": _ranking(retriever_in(model)),
        "Steps": f"{results.steps:,} of {counted(args.batch_size, 'example')}; dropout {dropout}; seed {args.seed}",
        "Learning rates": ", ".join(f"{p} {args.peak_rate(p):g}" for p in rated) or "none",
        "Frozen": "all but the terms' weights" if args.weights_only else ", ".join(args.freeze or ["nothing"]),
        "Starting weights mixed in": f"{results.kept_start:.0%}",
        "Precision": pick_precision(device, model.run_precision),
        "Hardware": f"{processes} x {hardware}" + (f", {torch.get_num_threads()} threads" if hardware == "CPU" else ""),
    }


def _ranking(retriever: EMDR2Retriever) -> str:
    if not is_weighted(retriever.config):
        return f"dense, temperature {retriever.config.retriever_temperature:g}"
    return " + ".join(f"{weight:.3g} x {as_code(name)}" for name, weight in retriever.term_weights.items())


def _held_out(args: RunArguments, name: str) -> bool:
    return name == "eval" and bool(args.holdout)


def _origin(path: str | None) -> str:
    return f" from {as_code(Path(path).name)}" if path else ""
