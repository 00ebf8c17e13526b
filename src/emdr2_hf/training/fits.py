"""The fits that begin and end a run."""

import math
from dataclasses import replace

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from emdr2_hf.core.settings import MIN_F1
from emdr2_hf.core.words import counted
from emdr2_hf.evaluation.calibration import MOST_QUESTIONS, NotCalibratedError, Rehearsal, cautions, has_a_confidence
from emdr2_hf.evaluation.grading import SEARCHED_PASSAGES, answers_in, plain_rows, yes_or_no
from emdr2_hf.index.corpus import Corpus
from emdr2_hf.metrics.text import has_answer, spaced_tokens
from emdr2_hf.modeling.answering import starting_scores
from emdr2_hf.modeling.parts import current_calibration
from emdr2_hf.ranking.search import Retrieval
from emdr2_hf.ranking.terms import reranks, terms_of
from emdr2_hf.readers.choosing import Thresholds
from emdr2_hf.training.run import Run, too_few

# Fitting only the terms' weights. The terms are computed once, and the fit itself takes a second.


_POOL, _FOLDS = 20, 5
_NO_PASSAGE, _WRONG, _RIGHT = 0, 1, 2  # the marks of a pool's places
_PULL = 1.0  # on the squared logarithm of each weight's change, beside the questions' summed log-likelihood


class WeightFit:
    """A run's prelude: it makes the passages that hold an answer as likely as it can."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def __call__(self, retrieval: Retrieval) -> dict[str, float]:
        """Change the weights, and return what to log."""
        run, retriever = self._run, self._run.retriever
        questions = run.questions["train"]
        order = np.random.default_rng([run.args.seed, 4]).permutation(len(questions))
        asked = questions.select(order[: run.fitted_questions])
        terms, marks = self._telling_pools(retrieval, asked)
        changes = torch.zeros(len(retriever.term_weights))
        before = 0
        after = 0
        if len(terms) >= 2 * _FOLDS:
            padded = pad_sequence(terms, batch_first=True), pad_sequence(marks, batch_first=True)
            changes, before, after = run.ranks.on_main(lambda: fit(*padded))
        with torch.no_grad():
            for term, change in zip(terms_of(retriever.config), changes.tolist(), strict=True):
                term.log_factor(retriever).add_(change)
        listed = ", ".join(f"{name} {weight:.3g}" for name, weight in retriever.term_weights.items())
        run.ranks.log(
            f"Of {counted(len(asked), 'question')}, {len(terms):,} depend on the weights. In cross-validation, a fit "
            f"puts an answer first for {after:,} of them, against {before:,} now. "
            f"The weights {'become' if changes.any() else 'stay'}: {listed}."
        )
        return {"fit/questions": len(terms), "fit/right_before": before, "fit/right_after": after}

    def _telling_pools(self, retrieval: Retrieval, asked: Dataset) -> tuple[list[Tensor], list[Tensor]]:
        """What `fit` takes, for the questions that have both right and wrong hits. No weight matters to the others."""
        config, weights = retrieval.retriever.config, self._run.retriever.term_weights
        ranker = replace(self._run.evaluator(retrieval), model=None)
        found = ranker.predict(asked, config.rerank_top_k if reranks(config) else _POOL)
        terms, marks = [], []
        for prediction, gold in zip(found, asked["answers"], strict=True):
            # `rerank_margin` leaves some hits without the re-ranker's term.
            pool = [hit for hit in prediction.ranked or [] if hit.scores.keys() >= weights.keys()]
            own_marks = [_RIGHT if has_answer(hit.text, gold) else _WRONG for hit in pool]
            if len(set(own_marks)) > 1:
                weighted = [[weight * hit.scores[name] for name, weight in weights.items()] for hit in pool]
                terms.append(torch.tensor(weighted).double())
                marks.append(torch.tensor(own_marks))
        return terms, marks


def fit(terms: Tensor, marks: Tensor) -> tuple[Tensor, int, int]:
    """The logarithm of each weight's change, and how many questions are right before and, cross-validated, after.

    `terms` are weighted already, [questions, passages, terms]. Unless the fit gains on the questions that it did not
    see, there is no change.
    """
    folds = torch.arange(len(terms)) % _FOLDS
    unchanged = terms.new_zeros(terms.shape[2])
    right, likelihood = [0, 0], [0.0, 0.0]
    for aside in (folds == fold for fold in range(_FOLDS)):
        for n, changes in enumerate((unchanged, _solve(terms[~aside], marks[~aside]))):
            best = _log_probs(terms[aside], marks[aside], changes).argmax(1, keepdim=True)
            right[n] += int((marks[aside].gather(1, best) == _RIGHT).sum())
            likelihood[n] += float(_likelihood(terms[aside], marks[aside], changes))
    changes = _solve(terms, marks) if right[1] > right[0] and likelihood[1] > likelihood[0] else unchanged
    # Their common scale ranks nothing, and the reader is used to the present one.
    return changes - changes.mean(), right[0], right[1]


def _solve(terms: Tensor, marks: Tensor) -> Tensor:
    changes = terms.new_zeros(terms.shape[2], requires_grad=True)
    optimizer = torch.optim.LBFGS([changes], max_iter=40, line_search_fn="strong_wolfe")

    def loss() -> float:
        optimizer.zero_grad()
        # The common scale is held only weakly, against questions that any ranking gets right.
        pull = _PULL * ((changes - changes.mean()).square().sum() + 0.1 * changes.mean().square())
        value = pull - _likelihood(terms, marks, changes)
        value.backward()
        return value.item()

    optimizer.step(loss)
    return changes.detach()


def _log_probs(terms: Tensor, marks: Tensor, changes: Tensor) -> Tensor:
    return (terms @ changes.exp()).masked_fill(marks == _NO_PASSAGE, -math.inf).log_softmax(1)


def _likelihood(terms: Tensor, marks: Tensor, changes: Tensor) -> Tensor:
    return _log_probs(terms, marks, changes).masked_fill(marks != _RIGHT, -math.inf).logsumexp(1).sum()


# What a run on questions does to its model's confidence, and to the choice between its two readers.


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
