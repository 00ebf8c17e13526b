"""How good confidences are: whether they match the share of right answers, and what a threshold buys."""

from collections.abc import Sequence
from typing import Any

import numpy as np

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
    given, correct = np.array(confidences), np.array(right)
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
