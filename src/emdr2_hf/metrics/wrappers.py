"""The scores as `evaluate.Metric` classes. Instantiate them directly: unlike `evaluate.load`, they need no network."""

import uuid
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import evaluate
from datasets import Features, List, Value

from emdr2_hf.core.errors import InputError
from emdr2_hf.metrics import text

_Gold = Sequence[Sequence[str]]


class _MeanScore(evaluate.Metric):
    _prediction_feature: Any = Value("string")

    def __init__(self, **kwargs: Any) -> None:
        if kwargs.get("num_process", 1) == 1 and "cache_dir" not in kwargs:
            kwargs.setdefault("keep_in_memory", True)
            kwargs.setdefault("experiment_id", uuid.uuid4().hex)
        super().__init__(**kwargs)

    def _info(self) -> evaluate.MetricInfo:
        features = Features(predictions=self._prediction_feature, references=List(Value("string")))
        return evaluate.MetricInfo(description=type(self).__doc__, citation="", features=features)

    def add(self, *, prediction: Any = None, reference: Any = None, **kwargs: Any) -> None:
        """Add one question's prediction and gold answers."""
        self.add_batch(predictions=[prediction], references=[reference], **kwargs)

    def add_batch(self, *, predictions: Any = None, references: Any = None, **kwargs: Any) -> None:
        """Add several questions' predictions and gold answers."""
        # evaluate checks the first row alone, and would cast or split a later row of the wrong type.
        wants_text = isinstance(self._prediction_feature, Value)
        for row, prediction in enumerate(predictions):
            if prediction is None or isinstance(prediction, str) != wants_text:
                kind = "a string" if wants_text else "a list of passage texts"
                raise InputError(f"Prediction {row} must be {kind}, not {prediction!r}.")
        gold = [text.gold_list(answers) for answers in references]
        super().add_batch(predictions=predictions, references=gold, **kwargs)


class ExactMatch(_MeanScore):
    """Mean exact match. Predictions are strings, and each reference is a list of gold answers."""

    def _compute(self, predictions: Sequence[str], references: _Gold) -> dict[str, float]:
        return {"exact_match": fmean(map(text.exact_match, predictions, references))}


class F1(_MeanScore):
    """Mean word-overlap F1. Predictions are strings, and each reference is a list of gold answers."""

    def _compute(self, predictions: Sequence[str], references: _Gold) -> dict[str, float]:
        return {"f1": fmean(map(text.f1, predictions, references))}


class RecallAtK(_MeanScore):
    """Mean recall@k, for each `k` given to `compute`. A prediction is a ranked list of passage texts."""

    _prediction_feature = List(Value("string"))

    def _compute(self, predictions: _Gold, references: _Gold, k: int | Sequence[int] = (1, 5, 20)) -> dict[str, float]:
        pairs = list(zip(predictions, references, strict=True))
        depths = [k] if isinstance(k, int) else k
        return {f"recall@{n}": fmean(text.recall_at_k(*pair, n) for pair in pairs) for n in depths}
