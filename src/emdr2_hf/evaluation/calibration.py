"""Fitting a model's confidence to held-out questions."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

from datasets import Dataset

from emdr2_hf._words import counted
from emdr2_hf.configuration import neighbor_rule
from emdr2_hf.data.questions import read_questions
from emdr2_hf.data.records import Source
from emdr2_hf.errors import InputError, warn
from emdr2_hf.evaluation.coverage import accuracy_by_coverage, confidence_findings
from emdr2_hf.evaluation.display import confidence_text
from emdr2_hf.evaluation.fitting import Case, Grader, cross_validated, fit_scores
from emdr2_hf.evaluation.grading import is_sound
from emdr2_hf.evaluation.near_misses import near_misses
from emdr2_hf.evaluation.relevance import Row, as_scored, generated_note, plain_rows, with_judges
from emdr2_hf.evaluation.scoring import Prediction, Share, predict, read_ranked
from emdr2_hf.evaluation.tallies import Tally
from emdr2_hf.metrics.text import f1
from emdr2_hf.modeling.confidence import Thresholds, reader_digest, starting_scores
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA, answering_with
from emdr2_hf.modeling.other_readers import AnyReader
from emdr2_hf.outputs import Answer
from emdr2_hf.persistence.calibrations import Calibration, current_calibration, question_mark, state_of
from emdr2_hf.persistence.indexes import require_index
from emdr2_hf.processing.lengths import require_readable
from emdr2_hf.readers.scores import Scores
from emdr2_hf.retrieval.search import Retrieval
from emdr2_hf.settings import MIN_F1, require_share

FEWEST_QUESTIONS, _ENOUGH = 20, 100
# More near misses, or heavier ones, would make the confidence too low for questions that have an answer.
_NEAR_MISS_EVERY, _NEAR_MISS_COUNTS = 4, 0.5


class NotCalibratedError(InputError):
    """The questions, or the model's answers to them, cannot give a calibration."""


@dataclass(frozen=True, repr=False)
class CalibrationReport:
    """What `calibrate` found by cross-validation, so for answers that the fit had not seen. It prints as a table.

    Attributes:
        calibration_error: the mean gap between confidence and accuracy on the answerable questions, from 0 to 1.
        thresholds: for each of several, the shares `answered`, `right` of those, and `unanswerable_declined`.
    """

    calibration_error: float
    thresholds: list[dict[str, Any]]
    _findings: dict[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        blind = " No question could be made unanswerable, so mark some: the fit has seen none."
        return confidence_text(self._findings) + blind * (not self._findings["unanswerable"])


def calibrate(
    model: EMDR2ForOpenQA,
    dataset: Source,
    *,
    min_f1: float = MIN_F1,
    min_confidence: float | None = None,
    columns: Mapping[str, str] | None = None,
    reader: AnyReader | None = None,
    max_answer_length: int | None = None,
) -> CalibrationReport:
    """Fit the probability that an answer is right. Answers then have a `confidence`, and a save keeps the fit.

    A model with a span reader has a confidence already. This refines it, and with it the choice among answers.

    Args:
        model: one that has an index.
        dataset: whatever `load_questions` takes: 20 or more questions that the model has not trained on. Some may be
            marked as unanswerable, and more of those are made by hiding the documents that hold an answer.
        min_f1: an answer counts as right if its F1 is at least this.
        min_confidence: also make this the model's threshold, below which it declines.
        columns: as in `load_questions`.
        reader: calibrate for this one, and not for the model's own. It must then be given to `answer` too.
        max_answer_length: for that `reader`. It too must then be given to `answer`.

    Returns:
        The calibration error, and what each threshold would do.

    Raises:
        InputError: there are too few questions, or next to all are answered rightly, or wrongly. The model stays as
            it was.

    Example:
        >>> print(calibrate(model, "dev.csv"))  # doctest: +SKIP
    """
    if not isinstance(model, EMDR2ForOpenQA):
        raise InputError(f"calibrate needs an EMDR2ForOpenQA, not a {type(model).__name__}.")
    require_share("min_f1", min_f1)
    require_share("min_confidence", 0 if min_confidence is None else min_confidence)
    if reader is None and max_answer_length not in (None, model.config.max_answer_length):
        raise InputError("max_answer_length is for another reader. For the model's own, set it in the model's config.")
    if not model.config.top_k:
        raise InputError("With top_k 0 nothing is retrieved, which a calibration needs.")
    if "weights" not in state_of(model):
        raise InputError("A calibration cannot be tied to weights that are offloaded. Load the model without that.")
    index, unanswerable = require_index(model), list[Row]()
    questions = read_questions(dataset, columns, unanswerable)
    require_readable(model.retriever.processor, model.reader.processor, [questions], answers=False)
    retrieval = Retrieval(model.retriever, index, neighbor_rule(model.config))
    judged = with_judges(questions, index.corpus)
    report = fit_calibration(answering_with(model, reader, max_answer_length), retrieval, judged, unanswerable, min_f1)
    if min_confidence is not None:
        model.config.min_confidence = min_confidence
    for caution in cautions(questions):
        warn(caution)
    return report


def cautions(questions: Dataset) -> list[str]:
    few = f"A calibration on {len(questions)} questions is rough. {_ENOUGH} or more give a better one."
    generated = [f"{note} The confidence will be too high for real ones." for note in generated_note(questions)]
    return [few] * (len(questions) < _ENOUGH) + generated


def fit_calibration(
    model: EMDR2ForOpenQA,
    retrieval: Retrieval,
    questions: Dataset,
    unanswerable: Sequence[Row] = (),
    min_f1: float = MIN_F1,
    progress: bool = True,
    share: Share = map,
    only_if_no_worse: bool = False,
) -> CalibrationReport:
    """`questions` have their judges. `share` is as in `predict`."""
    if (count := len(questions)) + len(unanswerable) < FEWEST_QUESTIONS:
        raise NotCalibratedError(
            f"A calibration needs {FEWEST_QUESTIONS} questions or more, not {count + len(unanswerable)}."
        )
    start, grader = starting_scores(model.config), grader_of(model, min_f1)
    cases = calibration_cases(model, retrieval, questions, unanswerable, progress, share)
    right = [grader(case.answer, case.row) for case in cases[: count + len(unanswerable)]]
    if not start and min(sum(right), len(right) - sum(right)) < 2:
        raise NotCalibratedError(
            f"A calibration needs at least two right answers and two wrong ones, but of {counted(len(right), 'answer')}"
            f", {sum(right):,} have an F1 of {min_f1:g} or more. Give more questions, or another min_f1."
        )
    unseen = cross_validated(cases, grader, start)
    if only_if_no_worse:
        _require_no_worse(model, cases[: len(right)], unseen[: len(right)])
    model.config.calibration = calibration_of(model, cases, min_f1, start)
    confidences = [answer.confidence or 0.0 for answer in unseen]
    right = [grader(answer, case.row) for answer, case in zip(unseen[:count], cases, strict=False)]
    findings = confidence_findings(confidences[:count], right, min_f1, confidences[count:])
    return CalibrationReport(findings["calibration_error"], findings["thresholds"], findings)


def _require_no_worse(model: EMDR2ForOpenQA, cases: list[Case], unseen: list[Answer]) -> None:
    thresholds, rows = Thresholds.of(model.config, None, None, None), [case.row for case in cases]
    present = Tally.of([case.answer for case in cases], rows, thresholds)
    if objection := Tally.of(unseen, rows, thresholds).objection(present):
        raise NotCalibratedError(f"It keeps its confidence, since a new fit is worse in cross-validation: {objection}.")


def calibration_cases(
    model: EMDR2ForOpenQA,
    retrieval: Retrieval,
    questions: Dataset,
    unanswerable: Sequence[Row],
    progress: bool = True,
    share: Share = map,
) -> list[Case]:
    """The model's answers to the questions, to the unanswerable ones, and then to some that have lost their answer."""
    top_k = model.config.top_k
    options: dict[str, Any] = {"progress": progress, "share": share, "min_score": -math.inf}
    rows = [*plain_rows(questions), *unanswerable]
    answers = _answers(predict(model, retrieval, _asking(rows), top_k, **options))
    cases = [Case(row, answer, number) for number, (row, answer) in enumerate(zip(rows, answers, strict=True))]

    again = questions.select(range(0, len(questions), _NEAR_MISS_EVERY))
    missed = {n * _NEAR_MISS_EVERY: p for n, p in near_misses(retrieval, again, top_k, progress, share).items()}
    second = _answers(read_ranked(model, _asking([rows[n] for n in missed]), list(missed.values()), top_k, **options))
    return cases + [Case(rows[n], answer, n, _NEAR_MISS_COUNTS) for n, answer in zip(missed, second, strict=True)]


def calibration_of(
    model: EMDR2ForOpenQA, cases: list[Case], min_f1: float, start: Scores, earlier_marks: Iterable[str] = ()
) -> dict[str, Any]:
    """As a config holds it. `earlier_marks` are those of the questions that `start` was fitted to."""
    scores = fit_scores(cases, grader_of(model, min_f1), start)
    marks = {*earlier_marks, *(question_mark(case.row["question"]) for case in cases)}
    calibration = Calibration(
        scores={role: asdict(score) for role, score in scores.items()},
        min_f1=min_f1,
        questions=" ".join(sorted(marks)),
        state=state_of(model),
        reader=reader_digest(model.stand_in),
        reader_name=(model.stand_in or model.reader).name,
    )
    return asdict(calibration)


def as_if_calibrated(model: EMDR2ForOpenQA, predictions: list[Prediction], questions: Dataset) -> list[Prediction]:
    """With the answers that a calibration would choose between two readers, each by a fit that has not seen it."""
    if not model.config.choice or len(questions) < FEWEST_QUESTIONS:
        return predictions
    pairs = enumerate(zip(plain_rows(questions), _answers(predictions), strict=True))
    cases = [Case(row, answer, number) for number, (row, answer) in pairs]
    unseen = cross_validated(cases, grader_of(model, MIN_F1), starting_scores(model.config))
    return [replace(prediction, answer=answer) for prediction, answer in zip(predictions, unseen, strict=True)]


def grader_of(model: EMDR2ForOpenQA, min_f1: float) -> Grader:
    """Only a model with a span reader answers in sentences and sections, which F1 alone would count as wrong."""
    return partial(is_sound if model.config.choice else _overlaps, min_f1=min_f1)


def _overlaps(answer: Answer, row: Row, min_f1: float) -> bool:
    return answer.text is not None and bool(row.get("answers")) and f1(*as_scored(answer.text, row)) >= min_f1


def judged_confidence(model: EMDR2ForOpenQA, answers: list[Answer], rows: list[Row]) -> dict[str, Any]:
    """The findings on answers that have a confidence, without the questions that it was fitted to. Else nothing."""
    if any(answer.confidence is None for answer in answers):
        return {}
    calibration = current_calibration(model)
    seen = set(calibration.questions.split()) if calibration else set()
    min_f1 = calibration.min_f1 if calibration else MIN_F1
    # One that min_score has declined may have been right.
    pairs = [(a, row) for a, row in zip(answers, rows, strict=True) if a.text is not None or not a.confidence]
    new = [(answer, row) for answer, row in pairs if question_mark(row["question"]) not in seen]
    lost = [answer.confidence or 0.0 for answer, row in new if not row.get("answers")]
    answers = [answer for answer, row in new if row.get("answers")]
    if not answers:
        warn("The model was calibrated on these very questions, so they cannot judge its confidence.")
        return {}
    is_right = grader_of(model, min_f1)
    right = [is_right(answer, row) for answer, row in new if row.get("answers")]
    findings = confidence_findings([answer.confidence or 0.0 for answer in answers], right, min_f1, lost)
    if all(map(math.isfinite, scores := [answer.score for answer in answers])):
        findings["curves"]["the reader's own probability"] = accuracy_by_coverage(scores, right)
    return findings


def _asking(rows: list[Row]) -> Dataset:
    return Dataset.from_dict({"question": [row["question"] for row in rows]})


def _answers(predictions: list[Prediction]) -> list[Answer]:
    return [prediction.answer for prediction in predictions if prediction.answer]
