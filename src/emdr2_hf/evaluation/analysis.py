"""Predictions as findings: scores with intervals, and paired comparisons."""

from collections.abc import Mapping, Sequence
from typing import Any

from datasets import Dataset

from emdr2_hf import metrics
from emdr2_hf.evaluation.relevance import Row, notes, plain_rows
from emdr2_hf.evaluation.scoring import RIGHT, Prediction, first_stages, marked_rankings, score, scored_answers
from emdr2_hf.evaluation.uncertainty import interval, paired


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
    first = first_stages(predictions)
    stages = {"the first stage": summary(first, depths)[0], "all the terms": own} if first else {}
    parts: dict[str, Any] = {"compared": compared, "sweep": swept, "stages": stages}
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
