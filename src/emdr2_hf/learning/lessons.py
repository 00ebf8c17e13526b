"""Learning from the reviewed questions, as far as their number allows."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from emdr2_hf._files import StrPath
from emdr2_hf._words import counted
from emdr2_hf.data.feedback.store import FeedbackFile
from emdr2_hf.errors import InputError
from emdr2_hf.evaluation.calibration import FEWEST_QUESTIONS, NotCalibratedError
from emdr2_hf.evaluation.tallies import Tally
from emdr2_hf.learning.confidence import Refit, Start, refit
from emdr2_hf.learning.replacing import identity_of, learning_in, replace_model
from emdr2_hf.learning.reviews import Reviews, is_held_out
from emdr2_hf.learning.verdict import Lesson, Trial
from emdr2_hf.modeling.confidence import Thresholds
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.outputs import Answer
from emdr2_hf.persistence.calibrations import current_calibration
from emdr2_hf.training.arguments import EMDR2TrainingArguments
from emdr2_hf.training.trainer import EMDR2Trainer

_ENOUGH_FOR_NETWORKS = 60  # questions to train on, of about 90 reviewed ones
_log = logging.getLogger(__name__).info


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
        reviews, served = Reviews.of(file, model), identity_of(model)
        _require_enough(len(reviews.current))
        thresholds, start = Thresholds.of(model.config, None, None, None), Start.of(model, reviews.current)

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


def _refit_trained(model: EMDR2ForOpenQA, reviews: Reviews, start: Start) -> Refit | None:
    _log(f"Answering {counted(len(reviews.unseen), 'question')} with the new model.")
    try:
        return refit(model, reviews.unseen, start)
    except NotCalibratedError:
        _log("The new model gets too few of them right to be judged.")
        return None


def _trial(learned: str, before: Refit, after: Refit, thresholds: Thresholds, only_held_out: bool) -> Trial:
    """A new confidence alone can be judged on all the rows, each by a fit that has not seen it."""
    served: dict[str, Answer] = {
        row["question"]: answer for row, answer in zip(before.rows, before.present, strict=True)
    }
    rows, answers = [], []
    for row, answer in zip(after.rows, after.fitted, strict=True):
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
