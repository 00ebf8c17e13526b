"""Predictions as findings: scores with intervals, paired comparisons, and where the errors come from."""

from collections.abc import Mapping, Sequence
from typing import Any

from datasets import Dataset

from emdr2_hf import metrics
from emdr2_hf.evaluation.relevance import Row, counts_for_recall, is_relevant, notes, plain_rows
from emdr2_hf.evaluation.scoring import RIGHT, Prediction, first_stages, marked_rankings, score, scored_answers
from emdr2_hf.evaluation.uncertainty import interval, paired
from emdr2_hf.readers.choosing import short_answer

_EXAMPLES = 5


def analyse(
    runs: Mapping[str, list[Prediction]],
    sweep: Mapping[int, list[Prediction]],
    questions: Dataset,
    depths: Sequence[int],
) -> dict[str, Any]:
    """The first of `runs` is the one under study, and `sweep` holds its answers at other K. Values are plain JSON."""
    gold = plain_rows(questions)

    def summary(predictions: list[Prediction], depths: Sequence[int]) -> tuple[dict[str, Any], dict[str, list[float]]]:
        values = per_question(predictions, gold, depths)
        intervals = {name: interval(row, name != "f1") for name, row in values.items()}
        return {"scores": score(predictions, questions, depths), "intervals": intervals}, values

    (name, predictions), *others = runs.items()
    own, ours = summary(predictions, depths)
    compared = {}
    for other, found in others:
        row, theirs = summary(found, depths)
        compared[other] = row | {
            "paired": {key: paired(ours[key], theirs[key], key != "f1") for key in ours if key in theirs}
        }
    swept = {str(k): summary([Prediction(p.answer, None) for p in found], depths)[0] for k, found in sweep.items()}
    errors = (
        _errors(predictions, questions, ours["exact_match"], ours["f1"]) if predictions[0].ranked is not None else {}
    )
    first = first_stages(predictions)
    stages = {"the first stage": summary(first, depths)[0], "all the terms": own} if first else {}
    parts: dict[str, Any] = {"compared": compared, "errors": errors, "sweep": swept, "stages": stages}
    parts |= {"notes": notes(questions, predictions[0].ranked is not None)}
    return {"name": name, "questions": len(gold), **own, **parts}


def per_question(predictions: list[Prediction], rows: list[Row], depths: Sequence[int]) -> dict[str, list[float]]:
    """Recall has no value for a question that is left out of it."""
    values, (answers, gold) = {}, scored_answers(predictions, rows)
    if answers:
        values = {f.__name__: list(map(f, answers, gold)) for f in (metrics.exact_match, metrics.f1)}
    if rankings := marked_rankings(predictions, rows, max(depths)):
        values |= {f"recall@{k}": [float(RIGHT in hits[:k]) for hits in rankings] for k in depths}
    return values


def _errors(predictions: list[Prediction], questions: Dataset, right: list[float], f1: list[float]) -> dict[str, Any]:
    """The answers that are no exact match, by how far a right passage came."""
    kinds: dict[str, list[dict[str, Any]]] = {"not retrieved": [], "ranked out": [], "retrieved but misread": []}
    for row, prediction, correct, overlap in zip(questions, predictions, right, f1, strict=True):
        if correct or prediction.answer is None:
            continue
        read = prediction.answer.passages
        holding, lower = (
            [passage for passage in passages if is_relevant(passage, row)]
            for passages in (read, prediction.ranked or ())
        )
        shown = next(({"id": p.id, "title": p.title, "text": p.text} for p in holding or lower or read), None)
        example = {
            "question": row["question"],
            "answers": row["answers"],
            "prediction": short_answer(prediction.answer),
        }
        kind = "retrieved but misread" if holding else "ranked out" if lower else "not retrieved"
        kind = kind if counts_for_recall(row) else "right passage unknown"
        kinds.setdefault(kind, []).append(example | {"f1": overlap, "passage": shown})
    return {kind: {"count": len(rows), "examples": rows[:_EXAMPLES]} for kind, rows in kinds.items()}
