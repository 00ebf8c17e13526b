"""Answering a set of questions, and scoring the answers and the retrieval."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from datasets import Dataset
from tqdm.auto import tqdm

from emdr2_hf import metrics
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA

RECALL_DEPTHS = (1, 5, 20)
_QUESTIONS_AT_ONCE = 8


@dataclass(frozen=True)
class Prediction:
    answer: str
    ranked_texts: list[str]


def metric_names(depths: Sequence[int] = RECALL_DEPTHS) -> list[str]:
    return ["exact_match", "f1", *(f"recall@{k}" for k in depths)]


def evaluate_model(
    model: EMDR2ForOpenQA,
    questions: Dataset,
    depths: Sequence[int] = RECALL_DEPTHS,
    *,
    progress: bool = True,
    map_batches: Callable[[Callable[[Any], Any], Any], Any] = map,
) -> dict[str, float]:
    """Exact match, F1 and recall@k, from 0 to 1. `map_batches` may share the batches among processes."""
    texts, gold, top_k = list(questions["question"]), list(questions["answers"]), model.config.top_k

    def predict(batch: list[str]) -> list[Prediction]:
        ranked = model.retrieve(batch, top_k=max(top_k, *depths))
        answers = model.answer(batch, top_k=top_k, passages=ranked)
        return [Prediction(a.text, [p.text for p in hits]) for a, hits in zip(answers, ranked, strict=True)]

    batches = [texts[start : start + _QUESTIONS_AT_ONCE] for start in range(0, len(texts), _QUESTIONS_AT_ONCE)]
    predictions: list[Prediction] = []
    with tqdm(total=len(texts), desc="Evaluating", unit="question", leave=False, disable=not progress) as bar:
        for part in map_batches(predict, batches):
            predictions += part
            bar.update(len(part))
    answers = [prediction.answer for prediction in predictions]
    scores: dict[str, float] = metrics.ExactMatch().compute(predictions=answers, references=gold)
    scores |= metrics.F1().compute(predictions=answers, references=gold)
    scores |= metrics.RecallAtK().compute(predictions=[p.ranked_texts for p in predictions], references=gold, k=depths)
    return scores
