"""Predictions as findings, in plain JSON values."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from datasets import Dataset

from emdr2_hf import metrics
from emdr2_hf.core.outputs import NO_PASSAGE, Answer, Passage
from emdr2_hf.data.questions import UNANSWERABLE_KINDS
from emdr2_hf.evaluation.grading import (
    MISREAD,
    NOT_DECLINED,
    NOT_RETRIEVED,
    OUTCOMES,
    RANKED_OUT,
    Row,
    counts_for_recall,
    error_of,
    is_relevant,
    is_right,
    kind_of,
    notes,
    plain_rows,
)
from emdr2_hf.evaluation.predictions import RIGHT, Prediction, first_stages, marked_rankings, score, scored_answers
from emdr2_hf.evaluation.statistics import interval, paired
from emdr2_hf.readers.choosing import Thresholds, short_answer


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
    answers, gold = scored_answers(predictions, rows)
    values = {}
    if answers:
        values = {f.__name__: list(map(f, answers, gold)) for f in (metrics.exact_match, metrics.f1)}
    rankings = marked_rankings(predictions, rows, max(depths))
    if rankings:
        values |= {f"recall@{k}": [float(RIGHT in hits[:k]) for hits in rankings] for k in depths}
    return values


# Every question with its answer and its verdict, and the counts of those. Values are plain JSON.


Entry = dict[str, Any]
NOT_ASKED = "not asked"  # the outcome of an unanswerable question, when there is no index to search
_KINDS = ("factoid", "yesno", "howto", *UNANSWERABLE_KINDS)
_EXAMPLES = 5


def entry_of(row: Row, prediction: Prediction, thresholds: Thresholds) -> Entry:
    """The outcome is that of what a person gets. The error is that of the best answer, even one that is withheld."""
    answer = prediction.answer or Answer(text=None, score=0.0, passages=[])
    is_withheld = thresholds.declines(answer)
    is_good = is_right(answer.text, row)
    if prediction.answer is None:
        outcome = NOT_ASKED
    elif is_withheld or answer.text is None:
        outcome = "declined"
    else:
        outcome = "right" if is_good else "wrong"

    error = None
    if outcome == "wrong" and not row.get("answers"):
        error = NOT_DECLINED
    elif not is_good and row.get("answers") and prediction.ranked is not None:
        error = error_of(answer, prediction.ranked, row)

    return {
        "question": row["question"],
        "kind": kind_of(row),
        "answers": row.get("answers") or [],
        "outcome": outcome,
        "error": error,
        "answer": None if is_withheld else answer.text,
        "withheld": answer.text if is_withheld else None,
        "confidence": answer.confidence,
        "prediction": short_answer(answer),
        **_scores(row, prediction),
        "evidence": _evidence(answer),
        "passages": _passages_read(row, prediction),
        "passage": _passage_to_check(row, prediction) if error else None,
    }


def errors_by_kind(entries: Sequence[Entry]) -> dict[str, dict[str, Any]]:
    """Of the questions that have an answer: how many have each kind of error, and the first few."""
    kinds: dict[str, list[Entry]] = {NOT_RETRIEVED: [], RANKED_OUT: [], MISREAD: []}
    for entry in entries:
        if entry["error"] and entry["answers"]:
            kinds.setdefault(entry["error"], []).append(entry)
    return {kind: {"count": len(found), "examples": found[:_EXAMPLES]} for kind, found in kinds.items()}


def counts_by_kind(entries: Sequence[Entry]) -> dict[str, dict[str, int]]:
    """How many answers are right, wrong and declined: for each kind of question, and then in sum."""
    asked = [entry for entry in entries if entry["outcome"] != NOT_ASKED]
    groups = {kind: [entry for entry in asked if entry["kind"] == kind] for kind in _KINDS}
    groups = {kind: group for kind, group in groups.items() if group}
    answerable = [entry for entry in asked if entry["answers"]]
    unanswerable = [entry for entry in asked if not entry["answers"]]
    if answerable and unanswerable:
        groups |= {"all answerable": answerable, "all unanswerable": unanswerable}
    if len(groups) > 1:
        groups["all"] = asked
    return {kind: _outcome_counts(group) for kind, group in groups.items()}


def _outcome_counts(entries: Sequence[Entry]) -> dict[str, int]:
    counts = Counter(entry["outcome"] for entry in entries)
    return {outcome: counts[outcome] for outcome in OUTCOMES}


def _scores(row: Row, prediction: Prediction) -> dict[str, float | None]:
    if not row.get("answers"):
        return {"exact_match": None, "f1": None}
    (text,), (gold,) = scored_answers([prediction], [row])
    return {"exact_match": metrics.exact_match(text, gold), "f1": metrics.f1(text, gold)}


def _evidence(answer: Answer) -> list[dict[str, str]]:
    places = {passage.id: _location(passage) for passage in answer.passages}
    return [{"text": quote.text, "location": places.get(quote.passage_id, quote.location)} for quote in answer.evidence]


def _passages_read(row: Row, prediction: Prediction) -> list[dict[str, Any]]:
    """`right` is None where that cannot be told."""
    can_tell = bool(row.get("answers")) and counts_for_recall(row) and prediction.ranked is not None
    read = prediction.answer.passages if prediction.answer else []
    return [
        {"id": passage.id, "location": _location(passage), "right": is_relevant(passage, row) if can_tell else None}
        for passage in read
        if passage.id != NO_PASSAGE.id
    ]


def _passage_to_check(row: Row, prediction: Prediction) -> dict[str, Any] | None:
    """The best right passage, or else the best of all."""
    if not prediction.ranked:
        return None
    right = (passage for passage in prediction.ranked if counts_for_recall(row) and is_relevant(passage, row))
    found = next(right, None)
    passage = found or prediction.ranked[0]
    return {
        "id": passage.id,
        "title": passage.title,
        "text": passage.text,
        "location": _location(passage),
        "rank": prediction.ranked.index(passage) + 1,
        "right": found is not None,
    }


def _location(passage: Passage) -> str:
    """A passage from a table has no file, and is known by its title and its id."""
    return passage.location or (f"{passage.title} ({passage.id})" if passage.title else passage.id)
