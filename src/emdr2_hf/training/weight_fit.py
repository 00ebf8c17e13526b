"""Fitting only the terms' weights. The terms are computed once, and the fit itself takes a second."""

import math
from dataclasses import replace

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from emdr2_hf.core.words import counted
from emdr2_hf.metrics.text import has_answer
from emdr2_hf.ranking.search import Retrieval
from emdr2_hf.ranking.terms import reranks, terms_of
from emdr2_hf.training.run import Run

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
