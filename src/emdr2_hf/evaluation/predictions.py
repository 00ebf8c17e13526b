"""Answering a set of questions, and scoring the answers and the retrieval.

`Evaluator` does so for every caller: `evaluate_model`, a run's evaluations, calibrations and fits.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, TypeVar

from datasets import Dataset

from emdr2_hf import metrics
from emdr2_hf.core.errors import progress_bar
from emdr2_hf.core.outputs import NO_PASSAGE, Answer, Passage, neighbors
from emdr2_hf.evaluation.grading import Row, as_scored, counts_for_recall, is_relevant, plain_rows, yes_or_no
from emdr2_hf.metrics.text import RECALL_DEPTHS, has_answer
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.ranking.search import Hits, Retrieval
from emdr2_hf.ranking.terms import reranks, temperature
from emdr2_hf.readers.base import Reader
from emdr2_hf.readers.choosing import UNCHECKED, short_answer

T = TypeVar("T")
RIGHT = "right"
_READ_AT_ONCE, _SEARCHED_AT_ONCE = 8, 256  # questions
_NEAR_MISS_DEPTH, _SEARCHED_DEEPLY_AT_ONCE = 300, 64


@dataclass(frozen=True)
class Prediction:
    """`answer` is None without a reader, `ranked` without retrieval, and `first_stage` without a re-ranker."""

    answer: Answer | None
    ranked: list[Passage] | None
    first_stage: list[Passage] | None = None


@dataclass(frozen=True)
class Evaluator:
    """Puts questions to a model, whatever its thresholds.

    Attributes:
        model: None to score retrieval alone.
        retrieval: None to read the questions' own `ctxs`, if any.
        reader: one to answer in place of the model's own.
        share: `map`, or one that spreads the work over processes, all of which then make the same calls.
    """

    model: EMDR2ForOpenQA | None
    retrieval: Retrieval | None
    reader: Reader | None = None
    progress: bool = True
    share: Callable[[Callable[[Any], Any], Any], Any] = map

    def predict(self, questions: Dataset, depth: int = max(RECALL_DEPTHS), **options: Any) -> list[Prediction]:
        """Rank at least `depth` passages, and answer. The `options` are those of `answer`."""
        texts = list(questions["question"])
        top_k = self.model.config.top_k if self.model else 0
        if self.retrieval is not None:
            found = self._rank(self.retrieval, texts, max(top_k, depth))
        elif self.model and top_k:
            scale = temperature(self.model.retriever.config)
            found = [Prediction(None, context_passages(contexts or [], scale)) for contexts in questions["ctxs"]]
        else:
            found = [Prediction(None, None)] * len(texts)
        return self.read(texts, found, top_k, **options) if self.model else found

    def read(self, texts: list[str], found: list[Prediction], top_k: int, **options: Any) -> list[Prediction]:
        """Answer each question from the first `top_k` of its passages."""
        model = self.model
        assert model is not None

        def answer(part: slice) -> list[Answer]:
            passages = [prediction.ranked or [NO_PASSAGE] for prediction in found[part]]
            return model.answer(texts[part], top_k, passages=passages, reader=self.reader, **options, **UNCHECKED)

        answers = self.in_parts(answer, len(texts), "Evaluating")
        return [replace(prediction, answer=answer) for prediction, answer in zip(found, answers, strict=True)]

    def near_misses(self, questions: Dataset, top_k: int) -> dict[int, Prediction]:
        """What is retrieved for the questions without the documents that hold their answers, by the question's row.

        Those with no known source, or no other passage, are left out.
        """
        retrieval = self.retrieval
        assert retrieval is not None
        rows = plain_rows(questions)
        needed = retrieval.depth_to_rerank(top_k)
        known = [number for number, row in enumerate(rows) if counts_for_recall(row)]
        left: dict[int, Hits] = {}
        for start in range(0, len(known), _SEARCHED_DEEPLY_AT_ONCE):
            numbers = known[start : start + _SEARCHED_DEEPLY_AT_ONCE]
            depths = [_NEAR_MISS_DEPTH + needed] * len(numbers)
            found = retrieval.first_stage([rows[number]["question"] for number in numbers], depths)
            for number, hits in zip(numbers, found, strict=True):
                places = _elsewhere(retrieval.index.corpus.fetch(hits.rows, hits.scores), rows[number])
                if places:
                    left[number] = hits.take(places[:needed])
        texts = [rows[number]["question"] for number in left]
        ranked = self._rerank(retrieval, texts, list(left.values()), top_k)
        return {number: Prediction(None, retrieval.passages(hits)) for number, hits in zip(left, ranked, strict=True)}

    def in_parts(self, work: Callable[[slice], list[T]], count: int, label: str) -> list[T]:
        """`work` on a few of so many questions at a time, with a progress bar."""
        parts = [slice(start, start + _READ_AT_ONCE) for start in range(0, count, _READ_AT_ONCE)]
        results: list[T] = []
        with progress_bar(self.progress, total=count, desc=label, unit="question", leave=False) as bar:
            for found in self.share(work, parts):
                results += found
                bar.update(len(found))
        return results

    def _rank(self, retrieval: Retrieval, texts: list[str], depth: int) -> list[Prediction]:
        first: list[Hits] = []
        for start in range(0, len(texts), _SEARCHED_AT_ONCE):
            part = texts[start : start + _SEARCHED_AT_ONCE]
            first += retrieval.first_stage(part, [depth] * len(part))
        if not reranks(retrieval.retriever.config):
            return [Prediction(None, retrieval.passages(hits)) for hits in first]
        pairs = zip(self._rerank(retrieval, texts, first, retrieval.depth_to_rerank(depth)), first, strict=True)
        return [Prediction(None, retrieval.passages(after), retrieval.passages(before)) for after, before in pairs]

    def _rerank(self, retrieval: Retrieval, texts: list[str], found: list[Hits], depth: int) -> list[Hits]:
        def rerank(part: slice) -> list[Hits]:
            return retrieval.rerank(texts[part], found[part], [depth] * len(found[part]))

        return self.in_parts(rerank, len(texts), "Re-ranking")


def _elsewhere(passages: list[Passage], row: Row) -> list[int]:
    """The places of those from other documents than the question's source and any that holds its answer.

    Where that leaves none, as in a corpus of one file, only the passages that answer are hidden.
    """
    documents = [passage.metadata["doc_id"] or passage.id for passage in passages]
    answers = [is_relevant(p, row) or (not yes_or_no(row) and has_answer(p.text, row["answers"])) for p in passages]
    hidden = set(compress(documents, answers))
    others = [place for place, document in enumerate(documents) if document not in hidden]
    return others or [place for place, answering in enumerate(answers) if not answering]


# Scores.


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
        [RIGHT if is_relevant(hit, row) else "" for hit in prediction.ranked[:depth]]
        for prediction, row in zip(predictions, rows, strict=True)
        if prediction.ranked is not None and counts_for_recall(row)
    ]


def score(predictions: list[Prediction], questions: Dataset, depths: Sequence[int] = RECALL_DEPTHS) -> dict[str, float]:
    """Exact match and F1 if there are answers, and recall@k if there is a ranking to judge; from 0 to 1."""
    rows = plain_rows(questions)
    scores: dict[str, float] = {}
    answers, gold = scored_answers(predictions, rows)
    if answers:
        scores |= metrics.ExactMatch().compute(predictions=answers, references=gold)
        scores |= metrics.F1().compute(predictions=answers, references=gold)
    rankings = marked_rankings(predictions, rows, max(depths))
    if rankings:
        scores |= metrics.RecallAtK().compute(predictions=rankings, references=[[RIGHT]] * len(rankings), k=depths)
    return scores


def first_stages(predictions: list[Prediction]) -> list[Prediction]:
    """The rankings from before the re-ranker, if there was one."""
    return [Prediction(None, p.first_stage) for p in predictions if p.first_stage is not None]


def scores_by_stage(predictions: list[Prediction], questions: Dataset) -> dict[str, float]:
    """`score`, and with a re-ranker also the first stage's recall and the F1 where a right passage was read."""
    scores = score(predictions, questions)
    first = first_stages(predictions)
    if not first:
        return scores
    scores |= {f"first_stage_{name}": value for name, value in score(first, questions).items()}
    if predictions[0].answer:
        scores["f1_when_read"] = _f1_when_read(predictions, plain_rows(questions))
    return scores


def _f1_when_read(predictions: list[Prediction], rows: list[Row]) -> float:
    """Of the questions for which the reader had a right passage."""
    answers, gold = scored_answers(predictions, rows)
    overlaps = [
        metrics.f1(answers[number], gold[number])
        for number, prediction in enumerate(predictions)
        if prediction.answer and any(is_relevant(passage, rows[number]) for passage in prediction.answer.passages)
    ]
    return sum(overlaps) / max(1, len(overlaps))


# Pre-retrieved passages, in the `ctxs` layout of DPR and FiD.


def context_passages(contexts: list[dict[str, Any]], temperature: float) -> list[Passage]:
    """Another retriever's `score` has an unknown scale, so only a `logit`, which our own files have, sets the prior."""
    scored = all(context["logit"] is not None for context in contexts)
    return [
        Passage(
            id=context["id"],
            title=context["title"],
            text=context["text"],
            score=context["logit"] * temperature if scored else None,
            _neighbors=(context["before"], context["after"]),
        )
        for context in contexts
    ]


def as_context(passage: Passage, answers: list[str], temperature: float) -> dict[str, Any]:
    context: dict[str, Any] = {"id": passage.id, "title": passage.title, "text": passage.text, "score": passage.score}
    context["has_answer"] = has_answer(passage.text, answers)
    if passage.score is not None:
        context["logit"] = passage.score / temperature
    return context | {side: text for side, text in zip(("before", "after"), neighbors(passage), strict=True) if text}
