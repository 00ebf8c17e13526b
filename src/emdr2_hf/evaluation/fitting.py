"""Fitting the scores that choose among candidates, from questions whose right answers are known."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from emdr2_hf.evaluation.grading import deciding_phrases, kind_of
from emdr2_hf.evaluation.relevance import Row, yes_or_no
from emdr2_hf.outputs import Answer, candidates
from emdr2_hf.readers.choosing import choose
from emdr2_hf.readers.scores import DECIDING_SENTENCE, PHRASE, UNSUPPORTED, VERDICT, Candidate, Score, Scores

Grader = Callable[[Answer, Row], bool]
_FOLDS = 5
# Toward the starting weights, on standardised signals, beside the answers' summed log-likelihood.
_PULL, _PULL_TO_A_FITTED_START = 1.0, 10.0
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
        for candidate in candidates(case.answer):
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
    return [choose(candidates(case.answer), folds[case.group % _FOLDS]) for case in cases]


def _can_grade(candidate: Candidate, row: Row) -> bool:
    if not candidate.role or candidate.answer.text is None:
        return False
    if candidate.role == DECIDING_SENTENCE and kind_of(row) == "yesno":
        return bool(deciding_phrases(row))
    # A phrase is not meant to settle a yes/no question, nor to hold the steps of a task.
    return candidate.role != PHRASE or (kind_of(row) != "yesno" and row.get("kind") != "howto")


def _beats_a_constant(right: list[bool], rows: list[Row]) -> bool:
    from scipy.stats import binomtest  # it takes a second to import

    truths = [yes_or_no(row) for row in rows]
    commoner = max(0.5, truths.count("yes") / len(rows), truths.count("no") / len(rows))
    return bool(binomtest(sum(right), len(right), commoner, alternative="greater").pvalue < _LUCK)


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
    changes, bias = fit(table, np.array(right, float), counts, offsets, lowest, refines=start is not None)
    weights = {name: before.weights.get(name, 0.0) + float(change) for name, change in zip(names, changes, strict=True)}
    return Score(before.weights | weights, before.bias + bias, typical)


def fit(
    table: np.ndarray,
    labels: np.ndarray,
    counts: np.ndarray,
    offsets: np.ndarray | float = 0.0,
    lowest: np.ndarray | None = None,
    refines: bool = False,
) -> tuple[np.ndarray, float]:
    """A logistic regression's weights and bias. `counts` says how much a row counts, and `offsets` join its logit.

    No weight goes below its `lowest`. A fit that `refines` another is pulled harder toward no change.
    """
    from scipy.optimize import minimize

    mean, spread = table.mean(0), np.where(np.ptp(table, axis=0) > 1e-9, table.std(0), math.inf)
    inputs = np.c_[(table - mean) / spread, np.ones(len(table))]
    pull = _PULL_TO_A_FITTED_START if refines else np.r_[np.full(table.shape[1], _PULL), 1e-3]

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = inputs @ weights + offsets
        value = counts @ (np.logaddexp(0, logits) - labels * logits) + (pull * weights**2).sum() / 2
        probabilities = 0.5 + 0.5 * np.tanh(logits / 2)
        return value, inputs.T @ (counts * (probabilities - labels)) + pull * weights

    floors = np.full(table.shape[1], -math.inf) if lowest is None else lowest * table.std(0)
    bounds = [(floor, math.inf) for floor in [*floors, -math.inf]]
    solved = minimize(loss, np.zeros(inputs.shape[1]), jac=True, method="L-BFGS-B", bounds=bounds).x
    return solved[:-1] / spread, float(solved[-1] - (solved[:-1] / spread) @ mean)
