"""What a run on questions does to its model's confidence, and to the choice between its two readers."""

from datasets import Dataset

from emdr2_hf.configuration import neighbor_rule
from emdr2_hf.evaluation.calibration import NotCalibratedError, cautions, fit_calibration
from emdr2_hf.evaluation.relevance import SEARCHED_PASSAGES, answers_in, plain_rows, with_judges, yes_or_no
from emdr2_hf.index.corpus import Corpus
from emdr2_hf.index.store import IndexStore
from emdr2_hf.metrics.text import spaced_tokens
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.persistence.calibrations import current_calibration
from emdr2_hf.retrieval.search import Retrieval
from emdr2_hf.settings import MIN_F1
from emdr2_hf.training.holdout import too_few
from emdr2_hf.training.inputs import Inputs
from emdr2_hf.training.ranks import Ranks
from emdr2_hf.training.refresh import Refresher

_MOST = 1000  # questions; a handful of weights gains little from more
_PARAPHRASED = 0.1  # of the training answers; fewer may only be misspelt


class Calibrating:
    """Made by all the processes, before the first step. `notes` are what the run's results should say of it."""

    def __init__(self, inputs: Inputs, corpus: Corpus | None, refresher: Refresher | None, ranks: Ranks) -> None:
        model = inputs.model
        assert isinstance(model, EMDR2ForOpenQA)
        self._inputs, self._model, self._args = inputs, model, inputs.args
        self._corpus, self._refresher, self._ranks = corpus, refresher, ranks
        self._split = "train" if inputs.args.only_calibrates else "eval"  # which this run does not train on
        self.will_fit = inputs.args.calibrate and self._split in inputs.questions and refresher is not None
        earlier = current_calibration(model)  # which the first step ends
        self._min_f1 = earlier.min_f1 if earlier else MIN_F1  # so that a saved threshold keeps its meaning
        self.notes: list[str] = []

    def prepare(self) -> None:
        """A trained reader is asked about every question, and may use words of its own if it is taught to."""
        config, questions = self._model.config, self._inputs.questions["train"]
        if config.choice and self._args.trains("reader"):
            config.choice = {name: value for name, value in config.choice.items() if name != "close_calls"}
            config.reader.paraphrases |= _teaches_paraphrases(_at_most(questions), self._corpus)
        if self._args.only_calibrates:
            self.notes.append(too_few(len(questions)))
            self._ranks.warn(self.notes[0])

    def conclude(self, best_step: int) -> bool:
        """With the weights that the run keeps. Returns whether the model may now choose other answers."""
        config, index = self._model.config, self._refresher and self._refresher.index
        if best_step == 0 and self._has_a_calibration_to_keep():
            self.notes.append("The model keeps its calibration, which has more questions or another reader.")
        elif self.will_fit and index:
            has_a_confidence = bool(config.choice or config.calibration)
            self.notes += self._calibrate(index, only_if_no_worse=best_step == 0 and has_a_confidence)
        elif config.choice and best_step:
            self.notes.append("The confidence and the choice between the readers were not fitted to the trained model.")
        return bool(config.choice)

    def _has_a_calibration_to_keep(self) -> bool:
        own, offered = current_calibration(self._model), len(self._inputs.questions.get(self._split, ()))
        return own is not None and (own.reader is not None or len(own.questions.split()) > offered)

    def _calibrate(self, index: IndexStore, only_if_no_worse: bool) -> list[str]:
        model, ranks, split = self._model, self._ranks, self._split
        retrieval = Retrieval(model.retriever, index, neighbor_rule(model.config))
        questions = with_judges(_at_most(self._inputs.questions[split]), self._corpus)
        unanswerable = self._inputs.unanswerable[split][:_MOST]
        try:
            report = fit_calibration(
                model, retrieval, questions, unanswerable, self._min_f1, ranks.is_main, ranks.map, only_if_no_worse
            )
        except NotCalibratedError as error:
            return [f"The {split} questions could not calibrate the model. {error}"]
        return [f"The model is calibrated on the {split} questions.", str(report), *cautions(questions)]


def _at_most(questions: Dataset) -> Dataset:
    return questions.select(range(0, len(questions), -(-len(questions) // _MOST)))


def _teaches_paraphrases(questions: Dataset, corpus: Corpus | None) -> bool:
    """Whether many of the answers are in no passage. In a very large corpus they are not looked for."""
    if corpus is None or len(corpus) > SEARCHED_PASSAGES:
        return False
    rows = [row for row in plain_rows(questions) if not yes_or_no(row)]
    literal = answers_in(corpus, [answer for row in rows for answer in row["answers"]]) or set()
    own_words = [row for row in rows if not any(spaced_tokens(answer) in literal for answer in row["answers"])]
    return len(own_words) > _PARAPHRASED * len(rows)
