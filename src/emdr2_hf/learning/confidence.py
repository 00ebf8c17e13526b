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


@dataclass(frozen=True)
class Start:
    """The scores to refine, the marks of the questions that they were fitted to, and what counts as right."""

    scores: Scores
    questions: set[str]
    min_f1: float

    @classmethod
    def of(cls, served: EMDR2ForOpenQA, reviews: list[Review]) -> "Start":
        """A calibration on mostly other questions is built on, and not lost."""
        scores, earlier = starting_scores(served.config), current_calibration(served)
        if earlier is None:
            return cls(scores, set(), MIN_F1)
        fitted_to = set(earlier.questions.split())
        others = fitted_to - {question_mark(review.question) for review in reviews}
        if 2 * len(others) < len(fitted_to):
            return cls(scores, set(), earlier.min_f1)
        return cls(scores | read_scores(served.config.calibration, "calibration"), others, earlier.min_f1)


def refit(model: EMDR2ForOpenQA, reviews: list[Review], start: Start) -> Refit:
    """The model stays as it is."""
    answered = [review.as_question() for review in reviews[-_MOST:] if review.outcome == "answered"]
    uncovered = [{"question": review.question} for review in reviews[-_MOST:] if review.outcome == "uncovered"]
    _require_right_answers(len(answered))
    index = require_index(model)
    questions = with_judges(read_questions(answered, None), index.corpus)
    retrieval = Retrieval(model.retriever, index, neighbor_rule(model.config))
    cases = calibration_cases(model, retrieval, questions, uncovered)
    asked, near_misses = cases[: len(answered) + len(uncovered)], cases[len(answered) + len(uncovered) :]

    is_right = grader_of(model, start.min_f1)
    right = [is_right(case.answer, case.row) for case in asked]
    _require_right_answers(sum(right))
    cases = _balanced(asked, right) + near_misses
    return Refit(
        calibration=calibration_of(model, cases, start.min_f1, start.scores, start.questions),
        rows=[case.row for case in asked],
        present=[case.answer for case in asked],
        fitted=cross_validated(cases, is_right, start.scores)[: len(asked)],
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
