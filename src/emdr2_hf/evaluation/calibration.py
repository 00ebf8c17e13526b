"""Fitting a model's confidence to held-out questions."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np
from datasets import Dataset

from emdr2_hf.core.errors import InputError, warn
from emdr2_hf.core.outputs import Answer, candidates_of
from emdr2_hf.core.settings import MIN_F1
from emdr2_hf.core.validation import require_share
from emdr2_hf.core.words import counted
from emdr2_hf.data.questions import read_questions
from emdr2_hf.data.records import Source
from emdr2_hf.evaluation.display import confidence_text
from emdr2_hf.evaluation.grading import (
    Row,
    as_scored,
    deciding_phrases,
    generated_note,
    is_sound,
    kind_of,
    outcome,
    plain_rows,
    with_judges,
    yes_or_no,
)
from emdr2_hf.evaluation.predictions import Evaluator, Prediction
from emdr2_hf.evaluation.statistics import (
    accuracy_by_coverage,
    chance_of_at_least,
    confidence_findings,
    logistic_regression,
)
from emdr2_hf.metrics.text import f1
from emdr2_hf.modeling.answering import AnyReader, as_reader, reader_digest, starting_scores
from emdr2_hf.modeling.configuration import EMDR2Config
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.modeling.parts import (
    Calibration,
    current_calibration,
    has_offloaded_weights,
    question_mark,
    retrieval_of,
    state_of,
)
from emdr2_hf.processing.lengths import require_readable
from emdr2_hf.readers.base import Reader
from emdr2_hf.readers.choosing import (
    DECIDING_SENTENCE,
    PHRASE,
    UNSUPPORTED,
    VERDICT,
    Candidate,
    Score,
    Scores,
    Thresholds,
    choose,
    cite,
    short_answer,
)

# Counting right and wrong answers, to tell whether a new model is no worse than the present one.


_RIGHT_KEPT = 0.9  # reviews are rich in mistakes, so a model that declines everything would seem to gain


@dataclass(frozen=True)
class Tally:
    """How many answers were right, wrong and declined. `f1` is of the answerable ones' phrases, with declining off."""

    right: int
    wrong: int
    declined: int
    f1: float

    @classmethod
    def of(cls, answers: Sequence[Answer], rows: Sequence[Row], thresholds: Thresholds) -> "Tally":
        pairs = list(zip(answers, rows, strict=True))
        counts = Counter(outcome(None if thresholds.declines(answer) else answer.text, row) for answer, row in pairs)
        overlaps = [f1(*as_scored(short_answer(answer) or "", row)) for answer, row in pairs if row.get("answers")]
        return cls(counts["right"], counts["wrong"], counts["declined"], sum(overlaps) / max(len(overlaps), 1))

    def objection(self, present: "Tally") -> str | None:
        """In what it is worse, if in anything."""
        if self.wrong > present.wrong:
            return "it gives more wrong answers"
        if self.right - self.wrong < present.right - present.wrong or self.right < _RIGHT_KEPT * present.right:
            return "it loses too many right answers"
        return "its F1 is lower" if self.f1 < present.f1 else None


# Fitting the scores that choose among candidates, from questions whose right answers are known.


Grader = Callable[[Answer, Row], bool]
_FOLDS = 5
_AGAINST_THE_UNSUPPORTED = -1.0
_RUNNER_UP = 0.2  # how much a candidate counts that does not lead
_LUCK = 0.05  # the chance at which a reader's yes and no count as better than always giving the commoner of the two


@dataclass(frozen=True)
class Case:
    """A question with its answer. Cases of one `group` stay together in cross-validation."""

    row: Row
    answer: Answer
    group: int
    weight: float = 1.0


def fit_scores(cases: Sequence[Case], is_right: Grader, start: Scores) -> Scores:
    """The `start`, refined; and a new score for each further role that the candidates have."""
    by_role = defaultdict[str, list[tuple[Candidate, Case]]](list)
    for case in cases:
        for candidate in candidates_of(case.answer):
            if _can_grade(candidate, case.row):
                by_role[candidate.role].append((candidate, case))
    scores = dict(start)
    for role, pairs in by_role.items():
        right = [is_right(candidate.answer, case.row) for candidate, case in pairs]
        if role != VERDICT or _beats_a_constant(right, [case.row for _, case in pairs]):
            fit_to = partial(_fit_score, pairs, right, start.get(role), has_spans=bool(start) or PHRASE in by_role)
            rough = fit_to(np.array([case.weight for _, case in pairs]))
            scores[role] = fit_to(_counts(pairs, rough))
    return scores


def cross_validated(cases: Sequence[Case], is_right: Grader, start: Scores) -> list[Answer]:
    """Each case's answer, chosen by scores that were fitted without it."""
    folds = [fit_scores([c for c in cases if c.group % _FOLDS != fold], is_right, start) for fold in range(_FOLDS)]
    return [cite(choose(candidates_of(case.answer), folds[case.group % _FOLDS])) for case in cases]


def _can_grade(candidate: Candidate, row: Row) -> bool:
    if not candidate.role or candidate.answer.text is None:
        return False
    if candidate.role == DECIDING_SENTENCE and kind_of(row) == "yesno":
        return bool(deciding_phrases(row))
    # A phrase is not meant to settle a yes/no question, nor to hold the steps of a task.
    return candidate.role != PHRASE or (kind_of(row) != "yesno" and row.get("kind") != "howto")


def _beats_a_constant(right: list[bool], rows: list[Row]) -> bool:
    truths = [yes_or_no(row) for row in rows]
    commoner = max(0.5, truths.count("yes") / len(rows), truths.count("no") / len(rows))
    return chance_of_at_least(sum(right), len(right), commoner) < _LUCK


def _counts(pairs: list[tuple[Candidate, Case]], rough: Score) -> np.ndarray:
    """A question's leading candidate counts most, since its confidence is the one that decides whether to answer."""
    logits = [rough.logit(candidate.signals) for candidate, _ in pairs]
    best: dict[int, float] = {}
    for (_, case), logit in zip(pairs, logits, strict=True):
        best[id(case)] = max(logit, best.get(id(case), logit))
    leads = [logit == best[id(case)] for (_, case), logit in zip(pairs, logits, strict=True)]
    return np.array([case.weight for _, case in pairs]) * np.where(leads, 1.0, _RUNNER_UP)


def _fit_score(
    pairs: list[tuple[Candidate, Case]], right: list[bool], start: Score | None, counts: np.ndarray, has_spans: bool
) -> Score:
    """With a span reader, a signal that some candidates lack counts with its mean, and no weight falls below 0.

    Its signals overlap, and weights of opposite signs would fit one folder's questions and fail on another's.
    """
    signals = [candidate.signals for candidate, _ in pairs]
    seen = dict.fromkeys(name for row in signals for name in row)
    # Its weight is not fitted, or a few lucky answers could teach that a made-up fact is a good sign.
    before = start or Score({UNSUPPORTED: _AGAINST_THE_UNSUPPORTED} if UNSUPPORTED in seen else {}, 0.0)
    names = [name for name in seen if name != UNSUPPORTED and (has_spans or all(name in row for row in signals))]
    means = {name: float(np.mean([row[name] for row in signals if name in row])) for name in names if has_spans}
    typical = means | before.typical
    table = np.array([[(typical | row)[name] for name in names] for row in signals])
    offsets = np.array([before.logit(row) for row in signals])
    lowest = np.array([-before.weights.get(name, 0.0) for name in names]) if has_spans else None
    labels = np.array(right, float)
    changes, bias = logistic_regression(table, labels, counts, offsets, lowest, refines=start is not None)
    weights = {name: before.weights.get(name, 0.0) + float(change) for name, change in zip(names, changes, strict=True)}
    return Score(before.weights | weights, before.bias + bias, typical)


# A calibration, from asking the questions to its report.


FEWEST_QUESTIONS, _ENOUGH = 20, 100
MOST_QUESTIONS = 1000  # that a run or a lesson fits to; a handful of weights gains little from more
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
        text = confidence_text(self._findings)
        if self._findings["unanswerable"]:
            return text
        return f"{text} No question could be made unanswerable, so mark some: the fit has seen none."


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
    if has_offloaded_weights(model):
        raise InputError("A calibration cannot be tied to weights that are offloaded. Load the model without that.")
    retrieval = retrieval_of(model)
    unanswerable: list[Row] = []
    questions = read_questions(dataset, columns, unanswerable)
    require_readable(model.retriever.processor, model.reader.processor, [questions], answers=False)
    other = None if reader is None else as_reader(reader, model.reader, max_answer_length)
    rehearsal = Rehearsal.of(Evaluator(model, retrieval, other), questions, unanswerable, min_f1)
    rehearsal.require_something_to_learn()
    fit = rehearsal.fit(starting_scores(model.config))
    model.config.calibration = fit.calibration
    if min_confidence is not None:
        model.config.min_confidence = min_confidence
    for caution in cautions(questions):
        warn(caution)
    return fit.report


def cautions(questions: Dataset) -> list[str]:
    found = [f"{note} The confidence will be too high for real ones." for note in generated_note(questions)]
    if len(questions) < _ENOUGH:
        found.insert(0, f"A calibration on {len(questions)} questions is rough. {_ENOUGH} or more give a better one.")
    return found


def has_a_confidence(config: EMDR2Config) -> bool:
    return bool(config.choice or config.calibration)


@dataclass(frozen=True)
class Fit:
    """A calibration, as a config holds it. Each of the `rows` has its `present` answer, and an `unseen` one.

    That is the answer which a fit without that row would choose.
    """

    calibration: dict[str, Any]
    report: CalibrationReport
    rows: list[Row]
    present: list[Answer]
    unseen: list[Answer]

    def objection(self, thresholds: Thresholds) -> str | None:
        """In what it is worse than the present confidence, if in anything."""
        return Tally.of(self.unseen, self.rows, thresholds).objection(Tally.of(self.present, self.rows, thresholds))


@dataclass(frozen=True)
class Rehearsal:
    """A model's answers, to fit a calibration to. The `near_misses` are to questions that have lost their answer."""

    model: EMDR2ForOpenQA
    reader: Reader | None
    asked: list[Case]
    near_misses: list[Case]
    min_f1: float

    @classmethod
    def of(
        cls,
        evaluator: Evaluator,
        questions: Dataset,
        unanswerable: Sequence[Row],
        min_f1: float = MIN_F1,
        fewest: int = FEWEST_QUESTIONS,
    ) -> Self:
        model, retrieval = evaluator.model, evaluator.retrieval
        assert model is not None and retrieval is not None
        count = len(questions) + len(unanswerable)
        if count < fewest:
            raise NotCalibratedError(f"A calibration needs {fewest} questions or more, not {count}.")
        judged = with_judges(questions, retrieval.index.corpus)
        rows = [*plain_rows(judged), *unanswerable]
        top_k = model.config.top_k

        asking = Dataset.from_dict({"question": [row["question"] for row in rows]})
        answers = _answers(evaluator.predict(asking, top_k, min_score=-math.inf))
        asked = [Case(row, answer, number) for number, (row, answer) in enumerate(zip(rows, answers, strict=True))]

        missed = evaluator.near_misses(judged.select(range(0, len(judged), _NEAR_MISS_EVERY)), top_k)
        numbers = [place * _NEAR_MISS_EVERY for place in missed]
        texts = [rows[number]["question"] for number in numbers]
        answers = _answers(evaluator.read(texts, list(missed.values()), top_k, min_score=-math.inf))
        pairs = zip(numbers, answers, strict=True)
        near_misses = [Case(rows[number], answer, number, _NEAR_MISS_COUNTS) for number, answer in pairs]
        return cls(model, evaluator.reader, asked, near_misses, min_f1)

    @property
    def right(self) -> list[bool]:
        """Whether each of the `asked` is answered rightly now."""
        is_right = grader_of(self.model, self.min_f1)
        return [is_right(case.answer, case.row) for case in self.asked]

    def fit(self, start: Scores, earlier_marks: Iterable[str] = ()) -> Fit:
        """Refine `start`, which was fitted to the questions with those marks. The model stays as it is."""
        cases = self.asked + self.near_misses
        is_right = grader_of(self.model, self.min_f1)
        unseen = cross_validated(cases, is_right, start)
        marks = {*earlier_marks, *(question_mark(case.row["question"]) for case in cases)}
        calibration = Calibration(
            scores={role: asdict(score) for role, score in fit_scores(cases, is_right, start).items()},
            min_f1=self.min_f1,
            questions=" ".join(sorted(marks)),
            state=state_of(self.model),
            reader=reader_digest(self.reader),
            reader_name=(self.reader or self.model.reader).name,
        )
        rows = [case.row for case in self.asked]
        present = [case.answer for case in self.asked]
        return Fit(asdict(calibration), self._report(unseen), rows, present, unseen[: len(self.asked)])

    def require_something_to_learn(self) -> None:
        """A model that has no scores to start from must give both right and wrong answers."""
        right = self.right
        if not self.model.config.choice and min(sum(right), len(right) - sum(right)) < 2:
            raise NotCalibratedError(
                "A calibration needs at least two right answers and two wrong ones, but of "
                f"{counted(len(right), 'answer')}, {sum(right):,} have an F1 of {self.min_f1:g} or more. "
                "Give more questions, or another min_f1."
            )

    def _report(self, unseen: list[Answer]) -> CalibrationReport:
        """The answerable questions come first."""
        is_right = grader_of(self.model, self.min_f1)
        rows = [case.row for case in self.asked if case.row.get("answers")]
        right = [is_right(answer, row) for answer, row in zip(unseen, rows, strict=False)]
        confidences = [answer.confidence or 0.0 for answer in unseen]
        findings = confidence_findings(confidences[: len(rows)], right, self.min_f1, confidences[len(rows) :])
        return CalibrationReport(findings["calibration_error"], findings["thresholds"], findings)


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
    scores = [answer.score for answer in answers]
    if all(map(math.isfinite, scores)):
        findings["curves"]["the reader's own probability"] = accuracy_by_coverage(scores, right)
    return findings


def _answers(predictions: list[Prediction]) -> list[Answer]:
    return [prediction.answer for prediction in predictions if prediction.answer]
