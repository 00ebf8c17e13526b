"""Fitting only the terms' weights. The terms are computed once, and the fit itself takes a second."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from emdr2_hf._words import counted
from emdr2_hf.configuration import reranks
from emdr2_hf.evaluation.scoring import predict
from emdr2_hf.metrics.text import has_answer
from emdr2_hf.retrieval.search import Retrieval
from emdr2_hf.retrieval.weights import log_factors
from emdr2_hf.training.tasks.base import Task

_POOL, _FOLDS = 20, 5
_PULL = 1.0  # on the squared logarithm of each weight's change, beside the questions' summed log-likelihood


class WeightFit:
    """A run's prelude: it makes the passages that hold an answer as likely as it can."""

    def __init__(self, task: Task) -> None:
        self._questions, self._args, self._ranks = task.examples, task.args, task.ranks

    def __call__(self, retrieval: Retrieval) -> dict[str, float]:
        retriever, ranks, order = retrieval.retriever, self._ranks, np.random.default_rng([self._args.seed, 4])
        asked = self._questions.select(order.permutation(len(self._questions))[: self._args.fitted_questions])
        depth, weights = retriever.config.rerank_top_k if reranks(retriever.config) else _POOL, retriever.term_weights
        found = predict(None, retrieval, asked, depth, progress=ranks.is_main, share=ranks.map)
        # `rerank_margin` leaves some hits without the re-ranker's term.
        pools = [[hit for hit in p.ranked or [] if hit.scores.keys() >= weights.keys()] for p in found]
        terms = [torch.tensor([[w * p.scores[name] for name, w in weights.items()] for p in pool]) for pool in pools]
        marks = [
            [1 + has_answer(p.text, gold) for p in pool] for pool, gold in zip(pools, asked["answers"], strict=True)
        ]
        useful = [n for n, row in enumerate(marks) if len(set(row)) > 1]  # the others are right, or wrong, anyway
        changes, before, after = torch.zeros(len(weights)), 0, 0
        if len(useful) >= 2 * _FOLDS:
            columns = ([terms[n].double() for n in useful], [torch.tensor(marks[n]) for n in useful])
            changes, before, after = ranks.on_main(lambda: fit(*(pad_sequence(c, batch_first=True) for c in columns)))
        for factor, change in zip(log_factors(retriever).values(), changes.tolist(), strict=True):
            factor.data += change
        listed = ", ".join(f"{name} {weight:.3g}" for name, weight in retriever.term_weights.items())
        ranks.log(
            f"Of {counted(len(asked), 'question')}, {len(useful):,} depend on the weights. In cross-validation, a fit "
            f"puts an answer first for {after:,} of them, against {before:,} now. "
            f"The weights {'become' if changes.any() else 'stay'}: {listed}."
        )
        return {"fit/questions": len(useful), "fit/right_before": before, "fit/right_after": after}


def fit(terms: Tensor, marks: Tensor) -> tuple[Tensor, int, int]:
    """The logarithm of each weight's change, and how many questions are right before and, cross-validated, after.

    `terms` are weighted already, [questions, passages, terms]. A mark is 0 for no passage, 1 for one without an answer
    and 2 for one with. Unless the fit gains on the questions that it did not see, there is no change.
    """
    folds, unchanged = torch.arange(len(terms)) % _FOLDS, terms.new_zeros(terms.shape[2])
    right, likelihood = [0, 0], [0.0, 0.0]
    for aside in (folds == fold for fold in range(_FOLDS)):
        for n, changes in enumerate((unchanged, _solve(terms[~aside], marks[~aside]))):
            best = _log_probs(terms[aside], marks[aside], changes).argmax(1, keepdim=True)
            right[n] += int((marks[aside].gather(1, best) == 2).sum())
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
        (value := pull - _likelihood(terms, marks, changes)).backward()
        return value.item()

    optimizer.step(loss)
    return changes.detach()


def _log_probs(terms: Tensor, marks: Tensor, changes: Tensor) -> Tensor:
    return (terms @ changes.exp()).masked_fill(marks == 0, -math.inf).log_softmax(1)


def _likelihood(terms: Tensor, marks: Tensor, changes: Tensor) -> Tensor:
    return _log_probs(terms, marks, changes).masked_fill(marks != 2, -math.inf).logsumexp(1).sum()
