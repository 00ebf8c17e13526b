"""The statistics behind a report and a calibration. The tests compare them with scipy, which would add 140 MB."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

import numpy as np

# How much of a score, or of a difference between two, may be the luck of the questions.


def interval(values: Sequence[float], binary: bool) -> list[float]:
    """The 95% interval of the mean of scores from 0 to 1: Wilson's for right or wrong, else Student's."""
    return _wilson(round(sum(values)), len(values)) if binary else _student(np.array(values), 0.0)


def paired(ours: Sequence[float], theirs: Sequence[float], binary: bool) -> dict[str, float | list[float]]:
    """The mean difference on the same questions, its 95% interval, and a two-sided p: McNemar's exact, or Student's."""
    gaps = np.subtract(ours, theirs)
    if binary or not np.ptp(gaps):
        wins = int((gaps > 0).sum())
        losses = int((gaps < 0).sum())
        p = min(1.0, 2 * chance_of_at_least(max(wins, losses), wins + losses, 0.5))
    else:
        p = 1 - _student_within(abs(gaps.mean()) / _standard_error(gaps), len(gaps) - 1)
    return {"difference": float(gaps.mean()), "interval": _student(gaps, -1.0), "p": max(0.0, float(p))}


def chance_of_at_least(successes: int, trials: int, each: float) -> float:
    """The binomial distribution's upper tail."""
    if each == 1:
        return 1.0

    def log_chance(count: int) -> float:
        ways = math.lgamma(trials + 1) - math.lgamma(count + 1) - math.lgamma(trials - count + 1)
        return ways + count * math.log(each) + (trials - count) * math.log1p(-each)

    return math.fsum(math.exp(log_chance(count)) for count in range(successes, trials + 1))


def _wilson(right: int, count: int) -> list[float]:
    z = NormalDist().inv_cdf(0.975)
    centre = (right + z**2 / 2) / (count + z**2)
    reach = z * math.sqrt(right * (count - right) / count + z**2 / 4) / (count + z**2)
    return [0.0 if right == 0 else centre - reach, 1.0 if right == count else centre + reach]


def _student(values: np.ndarray, lowest: float) -> list[float]:
    if len(values) < 2:
        return [lowest, 1.0]
    below, above = 0.0, 13.0  # with one degree of freedom, the value sought is 12.7
    for _ in range(50):
        middle = (below + above) / 2
        if _student_within(middle, len(values) - 1) < 0.95:
            below = middle
        else:
            above = middle
    reach = above * _standard_error(values)
    return [float(max(lowest, values.mean() - reach)), float(min(1.0, values.mean() + reach))]


def _standard_error(values: np.ndarray) -> float:
    return float(values.std(ddof=1) / math.sqrt(len(values)))


def _student_within(t: float, freedom: int) -> float:
    """The chance that Student's t lies between -t and t, by Abramowitz and Stegun's 26.7.3 and 26.7.4."""
    angle = math.atan(t / math.sqrt(freedom))
    if freedom == 1:
        return 2 * angle / math.pi
    is_odd = freedom % 2 == 1
    numerators = np.arange(2 if is_odd else 1, freedom - 2, 2)
    series = 1 + float(np.cumprod(numerators / (numerators + 1) * math.cos(angle) ** 2).sum())
    if is_odd:
        return 2 * (angle + math.sin(angle) * math.cos(angle) * series) / math.pi
    return math.sin(angle) * series


# How good confidences are: whether they match the share of right answers, and what a threshold buys.


THRESHOLDS = (0.0, 0.3, 0.5, 0.7, 0.9)
_BINS, _POINTS = 5, 50


def calibration_error(confidences: Sequence[float], right: Sequence[bool]) -> float:
    """The mean gap between confidence and accuracy, in five bins with equal numbers of answers."""
    order = np.argsort(confidences, kind="stable")
    gaps = np.subtract(confidences, right, dtype=float)[order]
    return float(sum(abs(part.sum()) for part in np.array_split(gaps, _BINS)) / len(gaps))


def accuracy_by_coverage(values: Sequence[float], right: Sequence[bool]) -> list[list[float]]:
    """Points of (share answered, share right of those), when the answers with the highest values are given."""
    counts = np.unique(np.ceil(np.linspace(0, len(right), _POINTS + 1)[1:]).astype(int))
    hits = np.cumsum(np.array(right)[np.argsort(np.negative(values), kind="stable")])
    return [[float(count / len(right)), float(hits[count - 1] / count)] for count in counts]


def confidence_findings(
    confidences: Sequence[float], right: Sequence[bool], min_f1: float, unanswerable: Sequence[float]
) -> dict[str, Any]:
    """`unanswerable` are the confidences of answers to questions that should be declined. Values are plain JSON."""
    given = np.array(confidences)
    correct = np.array(right)
    rows = [
        {
            "threshold": threshold,
            "answered": float((given >= threshold).mean()),
            "right": float(correct[given >= threshold].mean()) if (given >= threshold).any() else None,
            "unanswerable_declined": float(np.less(unanswerable, threshold).mean()) if len(unanswerable) else None,
        }
        for threshold in THRESHOLDS
    ]
    return {
        "questions": len(given),
        "unanswerable": len(unanswerable),
        "min_f1": min_f1,
        "calibration_error": calibration_error(confidences, right),
        "thresholds": rows,
        "curves": {"confidence": accuracy_by_coverage(confidences, right)},
    }


# The regression behind a confidence.

# Toward the starting weights, on standardised signals, beside the answers' summed log-likelihood.
_PULL, _PULL_TO_A_FITTED_START = 1.0, 10.0
_NEWTON_STEPS, _SMALLEST_STEP = 200, 1e-9


def logistic_regression(
    table: np.ndarray,
    labels: np.ndarray,
    counts: np.ndarray,
    offsets: np.ndarray | float = 0.0,
    lowest: np.ndarray | None = None,
    refines: bool = False,
) -> tuple[np.ndarray, float]:
    """Its weights and its bias. `counts` says how much a row counts, and `offsets` join its logit.

    No weight goes below its `lowest`. A fit that `refines` another is pulled harder toward no change.
    """
    signals = table.shape[1]
    mean = table.mean(0)
    spread = np.where(np.ptp(table, axis=0) > 1e-9, table.std(0), math.inf)
    inputs = np.c_[(table - mean) / spread, np.ones(len(table))]
    pull = np.full(signals + 1, _PULL_TO_A_FITTED_START) if refines else np.r_[np.full(signals, _PULL), 1e-3]
    floors = np.full(signals + 1, -math.inf)
    if lowest is not None:
        floors[:-1] = lowest * table.std(0)

    def loss(weights: np.ndarray) -> float:
        logits = inputs @ weights + offsets
        return float(counts @ (np.logaddexp(0, logits) - labels * logits) + (pull * weights**2).sum() / 2)

    # Newton's method, for the weights that no floor holds back.
    weights = np.maximum(0.0, floors)
    for _ in range(_NEWTON_STEPS):
        probabilities = 0.5 + 0.5 * np.tanh((inputs @ weights + offsets) / 2)
        gradient = inputs.T @ (counts * (probabilities - labels)) + pull * weights
        curvature = inputs.T * (counts * probabilities * (1 - probabilities)) @ inputs + np.diag(pull)
        free = (weights > floors + 1e-7) | (gradient < 0)
        step = np.where(free, 0.0, floors - weights)
        step[free] = -np.linalg.solve(curvature[free][:, free], gradient[free])
        while np.abs(step).max() > _SMALLEST_STEP and loss(np.maximum(weights + step, floors)) > loss(weights):
            step /= 2
        weights = np.maximum(weights + step, floors)
        if np.abs(step).max() <= _SMALLEST_STEP:
            break
    unscaled = weights[:-1] / spread
    return unscaled, float(weights[-1] - unscaled @ mean)
