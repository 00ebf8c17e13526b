"""Fitting a model's confidence to reviewed questions."""

from dataclasses import dataclass, replace
from typing import Any

from emdr2_hf.configuration import neighbor_rule
from emdr2_hf.data.feedback.records import Review
from emdr2_hf.data.questions import read_questions
from emdr2_hf.evaluation.calibration import NotCalibratedError, calibration_cases, calibration_of, grader_of
from emdr2_hf.evaluation.fitting import Case, cross_validated
from emdr2_hf.evaluation.relevance import Row, with_judges
from emdr2_hf.modeling.confidence import starting_scores
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.outputs import Answer
from emdr2_hf.persistence.calibrations import current_calibration, question_mark
from emdr2_hf.persistence.indexes import require_index
from emdr2_hf.readers.scores import Scores, read_scores
from emdr2_hf.retrieval.search import Retrieval
from emdr2_hf.settings import MIN_F1

_FEWEST_RIGHT = 5
_MOST = 1000  # questions; a handful of weights gains little from more


@dataclass(frozen=True)
class Refit:
    """A calibration. Each row has the answer that the model gives now, and the one that a fit without it would."""

    calibration: dict[str, Any]
    rows: list[Row]
    present: list[Answer]
    fitted: list[Answer]


def refit(model: EMDR2ForOpenQA, reviews: list[Review]) -> Refit:
    """The model stays as it is."""
    answered = [review.as_question() for review in reviews[-_MOST:] if review.outcome == "answered"]
    uncovered = [{"question": review.question} for review in reviews[-_MOST:] if review.outcome == "uncovered"]
    _require_right_answers(len(answered))
    index, earlier = require_index(model), current_calibration(model)
    questions = with_judges(read_questions(answered, None), index.corpus)
    retrieval = Retrieval(model.retriever, index, neighbor_rule(model.config))
    cases = calibration_cases(model, retrieval, questions, uncovered)
    asked, near_misses = cases[: len(answered) + len(uncovered)], cases[len(answered) + len(uncovered) :]

    min_f1 = earlier.min_f1 if earlier else MIN_F1
    is_right = grader_of(model, min_f1)
    right = [is_right(case.answer, case.row) for case in asked]
    _require_right_answers(sum(right))
    cases = _balanced(asked, right) + near_misses
    start, also_fitted_to = _start(model, {question_mark(review.question) for review in reviews})
    return Refit(
        calibration=calibration_of(model, cases, min_f1, start, also_fitted_to),
        rows=[case.row for case in asked],
        present=[case.answer for case in asked],
        fitted=cross_validated(cases, is_right, start)[: len(asked)],
    )


def _require_right_answers(count: int) -> None:
    if count < _FEWEST_RIGHT:
        raise NotCalibratedError(
            f"The model must answer at least {_FEWEST_RIGHT} of the reviewed questions rightly, or it could only learn "
            "to decline. Ask some that it gets right on the review page, and accept its answers."
        )


def _balanced(cases: list[Case], right: list[bool]) -> list[Case]:
    """People report mistakes more often than successes, so the mistakes count for at most half."""
    weight = min(1.0, sum(right) / max(len(right) - sum(right), 1))
    return [case if is_right else replace(case, weight=weight) for case, is_right in zip(cases, right, strict=True)]


def _start(model: EMDR2ForOpenQA, marks: set[str]) -> tuple[Scores, set[str]]:
    """The scores to refine, and their questions. A calibration on mostly other questions is built on, and not lost."""
    start, earlier = starting_scores(model.config), current_calibration(model)
    others = set(earlier.questions.split()) - marks if earlier else set()
    if earlier is None or 2 * len(others) < len(earlier.questions.split()):
        return start, set()
    return start | read_scores(model.config.calibration, "calibration"), others
