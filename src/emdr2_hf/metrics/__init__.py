"""Exact match, F1 and recall@k, from 0 to 1: functions for one question, `evaluate.Metric` classes for many."""

from typing import TYPE_CHECKING, Any

from emdr2_hf.metrics.text import exact_match, f1, has_answer, recall_at_k

if TYPE_CHECKING:
    from emdr2_hf.metrics.wrappers import F1, ExactMatch, RecallAtK

__all__ = ["F1", "ExactMatch", "RecallAtK", "exact_match", "f1", "has_answer", "recall_at_k"]


def __getattr__(name: str) -> Any:
    # Importing `evaluate` takes seconds, which a process that only answers questions should not pay.
    if name in __all__:
        from emdr2_hf.metrics import wrappers

        return getattr(wrappers, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
