"""Answering a set of questions, and scoring the answers and the retrieval."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from datasets import Dataset
from tqdm.auto import tqdm

from emdr2_hf import metrics
from emdr2_hf.evaluation.contexts import context_passages
from emdr2_hf.metrics.text import RECALL_DEPTHS
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.outputs import NO_PASSAGE, Answer, Passage
from emdr2_hf.retrieval.scorers import temperature
from emdr2_hf.retrieval.search import Retrieval

Share = Callable[[Callable[[Any], Any], Any], Any]
_READ_AT_ONCE, _SEARCHED_AT_ONCE = 8, 256  # questions


@dataclass(frozen=True)
class Prediction:
    """`answer` is None without a reader, and `ranked` without retrieval."""

    answer: Answer | None
    ranked: list[Passage] | None


def predict(
    model: EMDR2ForOpenQA | None,
    retrieval: Retrieval | None,
    questions: Dataset,
    depth: int = max(RECALL_DEPTHS),
    *,
    progress: bool = True,
    share: Share = map,
) -> list[Prediction]:
    """Rank at least `depth` passages and answer. Without `retrieval`, the questions' `ctxs` are read, if any.

    `share` may spread the reading over processes, all of which then make this call.
    """
    texts, top_k = list(questions["question"]), model.config.top_k if model else 0
    ranked: list[Any] = [None] * len(texts)
    if retrieval is not None:
        parts = (texts[start : start + _SEARCHED_AT_ONCE] for start in range(0, len(texts), _SEARCHED_AT_ONCE))
        hits = (found for part in parts for found in retrieval.find(part, [max(top_k, depth)] * len(part)))
        ranked = [retrieval.passages(found) for found in hits]
    elif model and top_k:
        ranked = [
            context_passages(contexts or [], temperature(model.retriever.config)) for contexts in questions["ctxs"]
        ]
    if model is None:
        return [Prediction(None, passages) for passages in ranked]

    return read_ranked(model, questions, ranked, top_k, progress=progress, share=share)


def read_ranked(
    model: EMDR2ForOpenQA,
    questions: Dataset,
    ranked: list[Any],
    top_k: int,
    *,
    progress: bool = True,
    share: Share = map,
) -> list[Prediction]:
    """Answer each question from the first `top_k` of its passages."""
    texts = list(questions["question"])

    def read(start: int) -> list[Answer]:
        part = slice(start, start + _READ_AT_ONCE)
        groups = [passages or [NO_PASSAGE] for passages in ranked[part]]
        return model.answer(texts[part], top_k=top_k, passages=groups)

    answers: list[Answer] = []
    with tqdm(total=len(texts), desc="Evaluating", unit="question", leave=False, disable=not progress) as bar:
        for found in share(read, range(0, len(texts), _READ_AT_ONCE)):
            answers += found
            bar.update(len(found))
    return [Prediction(*pair) for pair in zip(answers, ranked, strict=True)]


def answer_texts(predictions: list[Prediction]) -> list[str]:
    """A declined answer is wrong, even against a gold answer that normalises to nothing."""
    return ["\0" if p.answer.text is None else p.answer.text for p in predictions if p.answer]


def score(predictions: list[Prediction], questions: Dataset, depths: Sequence[int] = RECALL_DEPTHS) -> dict[str, float]:
    """Exact match and F1 if there are answers, and recall@k if there is a ranking; from 0 to 1."""
    gold, scores = list(questions["answers"]), dict[str, float]()
    if answers := answer_texts(predictions):
        scores |= metrics.ExactMatch().compute(predictions=answers, references=gold)
        scores |= metrics.F1().compute(predictions=answers, references=gold)
    if rankings := [[hit.text for hit in p.ranked[: max(depths)]] for p in predictions if p.ranked is not None]:
        scores |= metrics.RecallAtK().compute(predictions=rankings, references=gold, k=depths)
    return scores
