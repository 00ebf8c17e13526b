"""Answering a set of questions, and scoring the answers and the retrieval."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from datasets import Dataset

from emdr2_hf import metrics
from emdr2_hf._progress import progress_bar
from emdr2_hf.configuration import reranks
from emdr2_hf.evaluation.contexts import context_passages
from emdr2_hf.evaluation.relevance import Row, as_scored, counts_for_recall, is_relevant, plain_rows
from emdr2_hf.metrics.text import RECALL_DEPTHS
from emdr2_hf.modeling.confidence import UNCHECKED
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.outputs import NO_PASSAGE, Answer, Passage
from emdr2_hf.readers.choosing import short_answer
from emdr2_hf.retrieval.search import Hits, Retrieval
from emdr2_hf.retrieval.weights import temperature

T = TypeVar("T")
RIGHT = "right"
Share = Callable[[Callable[[Any], Any], Any], Any]
_READ_AT_ONCE, _SEARCHED_AT_ONCE = 8, 256  # questions


@dataclass(frozen=True)
class Prediction:
    """`answer` is None without a reader, `ranked` without retrieval, and `first_stage` without a re-ranker."""

    answer: Answer | None
    ranked: list[Passage] | None
    first_stage: list[Passage] | None = None


def predict(
    model: EMDR2ForOpenQA | None,
    retrieval: Retrieval | None,
    questions: Dataset,
    depth: int = max(RECALL_DEPTHS),
    *,
    progress: bool = True,
    share: Share = map,
    **options: Any,
) -> list[Prediction]:
    """Rank at least `depth` passages and answer. Without `retrieval`, the questions' `ctxs` are read, if any.

    `share` may spread the reading over processes, all of which then make this call.
    """
    texts, top_k = list(questions["question"]), model.config.top_k if model else 0
    found = [Prediction(None, None)] * len(texts)
    if retrieval is not None:
        found = _rank(retrieval, texts, max(top_k, depth), progress, share)
    elif model and top_k:
        scale = temperature(model.retriever.config)
        found = [Prediction(None, context_passages(contexts or [], scale)) for contexts in questions["ctxs"]]
    if model is None:
        return found
    return read_ranked(model, questions, found, top_k, progress=progress, share=share, **options)


def _rank(retrieval: Retrieval, texts: list[str], depth: int, progress: bool, share: Share) -> list[Prediction]:
    parts = (texts[start : start + _SEARCHED_AT_ONCE] for start in range(0, len(texts), _SEARCHED_AT_ONCE))
    first = [hits for part in parts for hits in retrieval.first_stage(part, [depth] * len(part))]
    if not reranks(retrieval.retriever.config):
        return [Prediction(None, retrieval.passages(hits)) for hits in first]

    def rerank(part: slice) -> list[Hits]:
        return retrieval.rerank(texts[part], first[part], [len(hits.rows) for hits in first[part]])

    pairs = zip(in_parts(rerank, len(texts), "Re-ranking", progress, share), first, strict=True)
    return [Prediction(None, *map(retrieval.passages, pair)) for pair in pairs]


def in_parts(work: Callable[[slice], list[T]], count: int, label: str, progress: bool, share: Share = map) -> list[T]:
    """`work` on a few of so many questions at a time, with a progress bar."""
    results: list[T] = []
    with progress_bar(progress, total=count, desc=label, unit="question", leave=False) as bar:
        for found in share(work, [slice(start, start + _READ_AT_ONCE) for start in range(0, count, _READ_AT_ONCE)]):
            results += found
            bar.update(len(found))
    return results


def read_ranked(
    model: EMDR2ForOpenQA,
    questions: Dataset,
    found: list[Prediction],
    top_k: int,
    *,
    progress: bool = True,
    share: Share = map,
    **options: Any,
) -> list[Prediction]:
    """Answer each question from the first `top_k` of its passages, whatever the confidence and the relevance."""
    texts, options = list(questions["question"]), options | UNCHECKED

    def read(part: slice) -> list[Answer]:
        return model.answer(texts[part], top_k, passages=[p.ranked or [NO_PASSAGE] for p in found[part]], **options)

    answers = in_parts(read, len(texts), "Evaluating", progress, share)
    return [replace(prediction, answer=answer) for prediction, answer in zip(found, answers, strict=True)]


def answer_texts(predictions: list[Prediction]) -> list[str]:
    """A declined answer is wrong, even against a gold answer that normalises to nothing."""
    texts = [short_answer(p.answer) for p in predictions if p.answer]
    return ["\0" if text is None else text for text in texts]


def scored_answers(predictions: list[Prediction], rows: list[Row]) -> tuple[list[str], list[list[str]]]:
    """The answers and the gold answers, as the metrics get them."""
    pairs = list(map(as_scored, answer_texts(predictions), rows))
    return [text for text, _ in pairs], [gold for _, gold in pairs]


def marked_rankings(predictions: list[Prediction], rows: list[Row], depth: int) -> list[list[str]]:
    """For each question that counts for recall, its hits as `RIGHT` or as an empty text."""
    return [
        [RIGHT * is_relevant(hit, row) for hit in prediction.ranked[:depth]]
        for prediction, row in zip(predictions, rows, strict=True)
        if prediction.ranked is not None and counts_for_recall(row)
    ]


def score(predictions: list[Prediction], questions: Dataset, depths: Sequence[int] = RECALL_DEPTHS) -> dict[str, float]:
    """Exact match and F1 if there are answers, and recall@k if there is a ranking to judge; from 0 to 1."""
    rows, scores = plain_rows(questions), dict[str, float]()
    answers, gold = scored_answers(predictions, rows)
    if answers:
        scores |= metrics.ExactMatch().compute(predictions=answers, references=gold)
        scores |= metrics.F1().compute(predictions=answers, references=gold)
    if rankings := marked_rankings(predictions, rows, max(depths)):
        scores |= metrics.RecallAtK().compute(predictions=rankings, references=[[RIGHT]] * len(rankings), k=depths)
    return scores


def first_stages(predictions: list[Prediction]) -> list[Prediction]:
    """The rankings from before the re-ranker, if there was one."""
    return [Prediction(None, p.first_stage) for p in predictions if p.first_stage is not None]


def stage_scores(predictions: list[Prediction], questions: Dataset) -> dict[str, float]:
    """With a re-ranker, what tells the stages apart: the first one's recall, and F1 where the reader had an answer."""
    if not (first := first_stages(predictions)):
        return {}
    scores = {f"first_stage_{name}": value for name, value in score(first, questions).items()}
    rows = plain_rows(questions)
    read = [
        metrics.f1(text, gold)
        for text, gold, prediction, row in zip(*scored_answers(predictions, rows), predictions, rows, strict=False)
        if prediction.answer and any(is_relevant(passage, row) for passage in prediction.answer.passages)
    ]
    return scores | ({"f1_when_read": sum(read) / max(1, len(read))} if predictions[0].answer else {})
