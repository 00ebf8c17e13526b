"""What a run on questions does to its model's confidence, and to the choice between its two readers."""

import math

from datasets import Dataset

from emdr2_hf.core.settings import MIN_F1
from emdr2_hf.evaluation.calibration import MOST_QUESTIONS, NotCalibratedError, Rehearsal, cautions, has_a_confidence
from emdr2_hf.evaluation.grading import SEARCHED_PASSAGES, answers_in, plain_rows, yes_or_no
from emdr2_hf.index.corpus import Corpus
from emdr2_hf.metrics.text import spaced_tokens
from emdr2_hf.modeling.answering import starting_scores
from emdr2_hf.modeling.parts import current_calibration
from emdr2_hf.ranking.search import Retrieval
from emdr2_hf.readers.choosing import Thresholds
from emdr2_hf.training.run import Run, too_few

_PARAPHRASED = 0.1  # of the training answers; fewer may only be misspelt


class Calibrating:
    """Made by all the processes, before the first step. `notes` are what the run's results should say of it."""

    def __init__(self, run: Run) -> None:
        assert run.reading_model is not None
        self._run = run
        self._model = run.reading_model
        self._split = "train" if run.only_calibrates else "eval"  # which this run does not train on
        self.will_fit = run.args.calibrate and self._split in run.questions and run.corpus is not None
        earlier = current_calibration(self._model)  # which the first step ends
        self._min_f1 = earlier.min_f1 if earlier else MIN_F1  # so that a saved threshold keeps its meaning
        self.notes: list[str] = []

    def prepare(self) -> None:
        """A trained reader is asked about every question, and may use words of its own if it is taught to."""
        run, config = self._run, self._model.config
        if config.choice and run.trains("reader"):
            config.choice = {name: value for name, value in config.choice.items() if name != "close_calls"}
            config.reader.paraphrases |= _teaches_paraphrases(_at_most(run.questions["train"]), run.corpus)
        if run.only_calibrates:
            self.notes.append(too_few(len(run.questions["train"])))
            run.ranks.warn(self.notes[0])

    def conclude(self, best_step: int, retrieval: Retrieval | None) -> bool:
        """With the weights that the run keeps. Returns whether the model may now choose other answers."""
        config = self._model.config
        if best_step == 0 and self._has_a_calibration_to_keep():
            self.notes.append("The model keeps its calibration, which has more questions or another reader.")
        elif self.will_fit and retrieval:
            try:
                self.notes += self._calibrate(retrieval, only_if_no_worse=best_step == 0 and has_a_confidence(config))
            except NotCalibratedError as error:
                self.notes.append(f"The {self._split} questions could not calibrate the model. {error}")
        elif config.choice and best_step:
            self.notes.append("The confidence and the choice between the readers were not fitted to the trained model.")
        return bool(config.choice)

    def _has_a_calibration_to_keep(self) -> bool:
        own = current_calibration(self._model)
        offered = len(self._run.questions.get(self._split, ()))
        return own is not None and (own.reader is not None or len(own.questions.split()) > offered)

    def _calibrate(self, retrieval: Retrieval, only_if_no_worse: bool) -> list[str]:
        run, config = self._run, self._model.config
        questions = _at_most(run.questions[self._split])
        unanswerable = run.unanswerable[self._split][:MOST_QUESTIONS]
        rehearsal = Rehearsal.of(run.evaluator(retrieval), questions, unanswerable, self._min_f1)
        rehearsal.require_something_to_learn()
        new = rehearsal.fit(starting_scores(config))
        objection = new.objection(Thresholds.of(config)) if only_if_no_worse else None
        if objection:
            raise NotCalibratedError(
                f"It keeps its confidence, since a new fit is worse in cross-validation: {objection}."
            )
        config.calibration = new.calibration
        return [f"The model is calibrated on the {self._split} questions.", str(new.report), *cautions(questions)]


def _at_most(questions: Dataset) -> Dataset:
    return questions.select(range(0, len(questions), math.ceil(len(questions) / MOST_QUESTIONS)))


def _teaches_paraphrases(questions: Dataset, corpus: Corpus | None) -> bool:
    """Whether many of the answers are in no passage. In a very large corpus they are not looked for."""
    if corpus is None or len(corpus) > SEARCHED_PASSAGES:
        return False
    rows = [row for row in plain_rows(questions) if not yes_or_no(row)]
    literal = answers_in(corpus, [answer for row in rows for answer in row["answers"]]) or set()
    own_words = [row for row in rows if not any(spaced_tokens(answer) in literal for answer in row["answers"])]
    return len(own_words) > _PARAPHRASED * len(rows)
