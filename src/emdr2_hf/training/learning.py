"""Learning from the reviewed questions, and replacing the model if the new one is no worse."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from emdr2_hf.core.errors import InputError
from emdr2_hf.core.outputs import Answer
from emdr2_hf.core.settings import MIN_F1
from emdr2_hf.core.words import counted
from emdr2_hf.data.feedback import FeedbackFile, Review, question_key
from emdr2_hf.data.questions import read_questions
from emdr2_hf.evaluation.calibration import (
    FEWEST_QUESTIONS,
    MOST_QUESTIONS,
    Case,
    Fit,
    NotCalibratedError,
    Rehearsal,
    Tally,
)
from emdr2_hf.evaluation.predictions import Evaluator
from emdr2_hf.modeling.answering import starting_scores
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.modeling.parts import current_calibration, question_mark, require_index, retrieval_of, state_of
from emdr2_hf.readers.choosing import Scores, Thresholds, read_scores
from emdr2_hf.readers.reviewed import reviewed_answer, still_uncovered
from emdr2_hf.storage.digests import brief_text_digest
from emdr2_hf.storage.files import StrPath, locked
from emdr2_hf.storage.folders import CONFIG_FILE, PREVIOUS_FOLDER, current
from emdr2_hf.training.arguments import EMDR2TrainingArguments
from emdr2_hf.training.trainer import EMDR2Trainer

# The reviews that still hold, and which of them may be trained on.


_ONE_IN = 3  # questions is held out


@dataclass(frozen=True)
class Reviews:
    """`trained` has the keys of the questions that the served model's networks may have trained on."""

    current: list[Review]
    lapsed: int
    trained: set[str]

    @classmethod
    def of(cls, file: FeedbackFile, model: EMDR2ForOpenQA) -> "Reviews":
        reviews = file.reviews()
        corpus = require_index(model).corpus

        def holds(review: Review) -> bool:
            if review.outcome == "uncovered":
                return still_uncovered(review, model.retrieve(review.question, 1))
            return reviewed_answer(review, corpus) is not None

        current = list(filter(holds, reviews))
        return cls(current, len(reviews) - len(current), file.trained())

    @property
    def teaching(self) -> list[Review]:
        """Those to train on. A whole section is no answer that a reader could learn to write."""
        return [review for review in self.current if review.kind != "section" and not is_held_out(review.question)]

    @property
    def unseen(self) -> list[Review]:
        """Those that can calibrate the networks."""
        return [review for review in self.current if question_key(review.question) not in self.trained]

    def after_training(self, taught: list[Review]) -> "Reviews":
        keys = {question_key(review.question) for review in taught}
        return Reviews(self.current, self.lapsed, self.trained | keys)


def is_held_out(question: str) -> bool:
    """By its own words, so that a question which judges today is never trained on tomorrow."""
    return int(brief_text_digest(question_key(question)), 16) % _ONE_IN == 0


# Whether a new model is no worse than the served one, on questions that it has not learned from.


@dataclass(frozen=True)
class Trial:
    """A new model beside the served one. `learned` says in words which of its parts are new."""

    learned: str
    served: Tally
    new: Tally

    @property
    def objection(self) -> str | None:
        return self.new.objection(self.served)

    def __str__(self) -> str:
        questions = counted(self.new.right + self.new.wrong + self.new.declined, "held-out question")
        lines = [f"| {questions} | Right | Wrong | Declined | F1 |", "|---|---:|---:|---:|---:|"]
        for label, tally in (("The model before", self.served), (f"Having learned {self.learned}", self.new)):
            lines.append(f"| {label} | {tally.right} | {tally.wrong} | {tally.declined} | {100 * tally.f1:.1f} |")
        return "\n".join([*lines, "", f"It is worse: {self.objection}." if self.objection else "It is no worse."])


@dataclass(frozen=True, repr=False)
class Lesson:
    """What `learn` found. It prints as tables, with the verdict.

    Attributes:
        questions: the number of reviewed questions that it used.
        lapsed: the number that it left out, because the documents have changed since their review.
        trials: each new model that was tried. It has `learned`, and the tallies `served` and `new`, with `right`,
            `wrong`, `declined` and `f1`.
        replaced: whether the last of them has replaced the model.
    """

    questions: int
    lapsed: int
    trials: list[Trial]
    replaced: bool

    def __repr__(self) -> str:
        used = f"Learned from {counted(self.questions, 'reviewed question')}."
        if self.lapsed:
            used += f" The documents have changed under {self.lapsed:,} more, which were left out."
        end = "The new model has replaced the one before." if self.replaced else "The model stays as it was."
        return "\n\n".join([used, *map(str, self.trials), end])


# Fitting a model's confidence to reviewed questions.


_FEWEST_RIGHT = 5


@dataclass(frozen=True)
class Start:
    """The scores to refine, the marks of the questions that they were fitted to, and what counts as right."""

    scores: Scores
    questions: set[str]
    min_f1: float

    @classmethod
    def of(cls, served: EMDR2ForOpenQA, reviews: list[Review]) -> "Start":
        """A calibration on mostly other questions is built on, and not lost."""
        scores = starting_scores(served.config)
        earlier = current_calibration(served)
        if earlier is None:
            return cls(scores, set(), MIN_F1)
        fitted_to = set(earlier.questions.split())
        others = fitted_to - {question_mark(review.question) for review in reviews}
        if 2 * len(others) < len(fitted_to):
            return cls(scores, set(), earlier.min_f1)
        return cls(scores | read_scores(served.config.calibration, "calibration"), others, earlier.min_f1)


def refit(model: EMDR2ForOpenQA, reviews: list[Review], start: Start) -> Fit:
    """The model stays as it is."""
    latest = reviews[-MOST_QUESTIONS:]
    answered = [review.as_question() for review in latest if review.outcome == "answered"]
    uncovered = [{"question": review.question} for review in latest if review.outcome == "uncovered"]
    _require_right_answers(len(answered))
    evaluator = Evaluator(model, retrieval_of(model))
    rehearsal = Rehearsal.of(evaluator, read_questions(answered, None), uncovered, start.min_f1, fewest=0)
    _require_right_answers(sum(rehearsal.right))
    balanced = replace(rehearsal, asked=_balanced(rehearsal.asked, rehearsal.right))
    return balanced.fit(start.scores, start.questions)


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


# Replacing a folder's model so that the one before can be brought back. The index is not part of that.


def restore_previous(folder: StrPath) -> None:
    """Bring back the model from before the last `learn`, with today's index. Doing so again undoes that.

    Args:
        folder: that of a saved model.

    Raises:
        InputError: learning has never replaced this model.

    Example:
        >>> restore_previous("handbook-qa")  # doctest: +SKIP
    """
    with learning_in(folder):
        if not Path(folder, PREVIOUS_FOLDER).is_dir():
            raise InputError(f"{folder} has no previous model, since learning has not replaced it.")
        previous = EMDR2ForOpenQA.from_pretrained(Path(folder, PREVIOUS_FOLDER))
        served = EMDR2ForOpenQA.from_pretrained(folder)
        _serve(previous, served, folder)  # first, so that a kill cannot lose the model that is wanted
        _keep(served, folder)


@contextmanager
def learning_in(folder: StrPath) -> Iterator[Path]:
    """Keep others from learning in a model's folder, and yield a scratch folder on the same disk."""
    if not current(Path(folder), CONFIG_FILE).is_file():
        raise InputError(f"{folder} is not the folder of a saved model. Save one there with `emdr2 index`.")
    scratch = Path(folder, ".lesson")
    with locked(Path(folder, ".learning"), f"Another process is learning in {folder}."):
        shutil.rmtree(scratch, ignore_errors=True)
        try:
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def identity_of(model: EMDR2ForOpenQA) -> list[Any]:
    """All that its answers depend on, but the passages."""
    return [state_of(model), model.config.calibration, model.config.min_confidence]


def replace_model(folder: StrPath, model: EMDR2ForOpenQA, expected: list[Any]) -> None:
    """`expected` is the identity of the model that was judged. An update of its index since then is kept."""
    served = EMDR2ForOpenQA.from_pretrained(folder)
    if identity_of(served) != expected:
        raise InputError(f"The model in {folder} was changed meanwhile, so it stays. Learn again.")
    _keep(served, folder)  # first, so that a kill cannot lose it
    _serve(model, served, folder)


def _keep(served: EMDR2ForOpenQA, folder: StrPath) -> None:
    served.save_pretrained(Path(folder, PREVIOUS_FOLDER), with_index=False, overwrite=True)


def _serve(model: EMDR2ForOpenQA, served: EMDR2ForOpenQA, folder: StrPath) -> None:
    model.attach_index(served)
    model.history.versions |= served.history.versions  # so that the save notices any later change
    model.save_pretrained(folder)


# Learning from the reviewed questions, as far as their number allows.


_ENOUGH_FOR_NETWORKS = 60  # questions to train on, of about 90 reviewed ones
_log = logging.getLogger("emdr2_hf.learning").info  # apart from the trainer's, which a lesson turns down


def learn(folder: StrPath, feedback: StrPath, *, device: str = "auto", precision: str | None = None) -> Lesson:
    """Learn from a feedback file's reviewed questions, and replace the model if the new one is no worse.

    From 20 questions it fits the confidence and the ranking's weights, and from about 90 it trains the networks too.
    A server that follows the folder takes up the new model. `restore_previous` brings back the one before.

    Args:
        folder: that of a saved model with its index.
        feedback: the file that `emdr2 review` has written to.
        device: as in `run_on`.
        precision: as in `run_on`.

    Returns:
        The verdict, from questions that the new model has not learned from.

    Raises:
        InputError: there are too few reviewed questions. The model stays as it was.

    Example:
        >>> print(learn("handbook-qa", "feedback.db"))  # doctest: +SKIP
    """
    file = FeedbackFile(feedback)
    _require_enough(len(file.reviews()))
    with learning_in(folder) as scratch:
        model = EMDR2ForOpenQA.from_pretrained(folder).run_on(device, precision)
        _require_own_reader(model)
        reviews = Reviews.of(file, model)
        served = identity_of(model)
        _require_enough(len(reviews.current))
        thresholds = Thresholds.of(model.config)
        start = Start.of(model, reviews.current)

        _log(f"Answering {counted(len(reviews.unseen), 'reviewed question')} with the present model.")
        before = refit(model, reviews.unseen, start)
        trials = []
        learned, taught = _train(model, reviews, scratch / "run", device, precision)
        after = _refit_trained(model, taught, start) if learned else None
        if after:
            trials.append(_trial(f"{learned} and the confidence", before, after, thresholds, only_held_out=True))
        if after and not trials[-1].objection:
            model.config.calibration = after.calibration
            file.note_trained(taught.trained)
        else:
            trials.append(_trial("the confidence", before, before, thresholds, only_held_out=False))
            model = EMDR2ForOpenQA.from_pretrained(folder)
            model.config.calibration = before.calibration
        is_no_worse = not trials[-1].objection
        if is_no_worse:
            replace_model(folder, model, served)
    return Lesson(len(reviews.current), reviews.lapsed, trials, is_no_worse)


def _require_enough(count: int) -> None:
    if count < FEWEST_QUESTIONS:
        raise InputError(
            f"Learning needs {FEWEST_QUESTIONS} reviewed questions that still hold, and there are {count}. "
            "Review more with `emdr2 review`."
        )


def _require_own_reader(model: EMDR2ForOpenQA) -> None:
    calibration = current_calibration(model)
    if calibration and calibration.reader:
        raise InputError(
            f"This model is calibrated for another reader ({calibration.reader_name}), which learning would undo. "
            "Give the feedback file to `emdr2 calibrate`, as --questions, with that reader."
        )


def _train(
    model: EMDR2ForOpenQA, reviews: Reviews, folder: Path, device: str, precision: str | None
) -> tuple[str | None, Reviews]:
    """Train in place. Returns what has changed, in words, and the reviews as the trained model has seen them."""
    weights = model.retriever.term_weights
    answered = [review for review in reviews.teaching if review.outcome == "answered"]
    trains_networks = len(answered) >= _ENOUGH_FOR_NETWORKS
    fits_weights = len(weights) > 1 and bool(answered)
    # Only a span reader learns from a question that has no answer.
    taught = reviews.teaching if trains_networks and model.span_reader else answered
    if not (trains_networks or fits_weights):
        return None, reviews
    parts = "the networks" if trains_networks else "the ranking's weights"
    _log(f"Learning {parts} from {counted(len(taught), 'question')}.")
    args = EMDR2TrainingArguments(
        str(folder),
        fit_weights=len(answered) if fits_weights else 0,
        weights_only=not trains_networks,
        holdout=0,  # the verdict is given on the reviews that were kept aside
        freeze=["passage_tower"],  # so that the index fits both models
        device=device,
        precision=precision,
    )
    model.config.calibration = None  # it is fitted again afterwards
    with _without_the_trainers_log():
        EMDR2Trainer(model, args, [review.as_question() for review in taught]).train()
    if trains_networks:
        return parts, reviews.after_training(taught)
    return None if model.retriever.term_weights == weights else parts, reviews


def _refit_trained(model: EMDR2ForOpenQA, reviews: Reviews, start: Start) -> Fit | None:
    _log(f"Answering {counted(len(reviews.unseen), 'question')} with the new model.")
    try:
        return refit(model, reviews.unseen, start)
    except NotCalibratedError:
        _log("The new model gets too few of them right to be judged.")
        return None


def _trial(learned: str, before: Fit, after: Fit, thresholds: Thresholds, only_held_out: bool) -> Trial:
    """A new confidence alone can be judged on all the rows, each by a fit that has not seen it."""
    served: dict[str, Answer] = {
        row["question"]: answer for row, answer in zip(before.rows, before.present, strict=True)
    }
    rows, answers = [], []
    for row, answer in zip(after.rows, after.unseen, strict=True):
        if row["question"] in served and (is_held_out(row["question"]) or not only_held_out):
            rows.append(row)
            answers.append(answer)
    earlier = [served[row["question"]] for row in rows]
    return Trial(learned, Tally.of(earlier, rows, thresholds), Tally.of(answers, rows, thresholds))


@contextmanager
def _without_the_trainers_log() -> Iterator[None]:
    """It would speak of a scratch folder, and say that nothing has judged the run."""
    logger = logging.getLogger("emdr2_hf.training")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)
