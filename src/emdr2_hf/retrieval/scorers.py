"""A passage's score is a weighted sum of named terms, and each term comes from a scorer.

Search adds the terms up for the scorers' candidates. Training adds them up again, with gradients, for the hits.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from emdr2_hf.index.store import IndexStore
from emdr2_hf.interfaces import Retriever
from emdr2_hf.settings import RetrieverSettings

Scores = TypeVar("Scores", Tensor, np.ndarray)


def total_score(terms: Mapping[str, Scores | None], weights: Mapping[str, Any]) -> Scores:
    """The sum of each scorer's term times its weight. A term that is None counts as 0."""
    first, *others = (weight * term for name, weight in weights.items() if (term := terms[name]) is not None)
    return sum(others, first)


def scorer_weights(retriever: Retriever) -> dict[str, Any]:
    """The scorers that a retriever uses, with their weights. A learned weight is a tensor."""
    if not retriever.config.lexical:
        return {"dense": 1.0}
    return dict(zip(("dense", retriever.config.lexical), retriever.score_weights, strict=True))


def temperature(config: RetrieverSettings) -> float:
    """What a total score is divided by to give the softmax's logit. Learned weights set that scale themselves."""
    return 1.0 if config.lexical else float(config.retriever_temperature)


@dataclass(frozen=True)
class Request:
    """A search for `counts[n]` candidates for each question, among the `allowed` rows or else all."""

    retriever: Retriever
    index: IndexStore
    questions: list[str]
    counts: list[int]
    allowed: np.ndarray | None


@dataclass(frozen=True)
class Candidates:
    """The rows that a scorer proposes for one question, their scores, and a way to score those of other scorers."""

    rows: np.ndarray
    scores: np.ndarray
    score: Callable[[np.ndarray], np.ndarray]


def dense(request: Request) -> Iterator[Candidates]:
    """The inner product of the question's vector and the passage's."""
    index, vectors = request.index, request.retriever.embed_questions(request.questions)
    hits = index.search_rows(vectors, max(request.counts), request.allowed)
    for vector, count, (rows, scores) in zip(vectors.cpu().double().numpy(), request.counts, hits, strict=True):

        def score(rows: np.ndarray, vector: np.ndarray = vector) -> np.ndarray:
            return np.asarray((index.vectors_of(rows) * vector).sum(1))

        yield Candidates(np.array(rows[:count], np.int64), np.array(scores[:count]), score)


def bm25(request: Request) -> Iterator[Candidates]:
    """Keywords. A passage that has none of the question's is no candidate."""
    search, allowed = request.index.corpus.bm25(request.retriever.config.lexical_language), request.allowed
    for scores, count in zip(map(search.scores, request.questions), request.counts, strict=True):
        rows = np.flatnonzero(scores) if allowed is None else allowed[scores[allowed] > 0]
        if len(rows) > count:
            rows = rows[np.argpartition(-scores[rows], count)[:count]]
        yield Candidates(rows, scores[rows], scores.take)


SCORERS: dict[str, Callable[[Request], Iterator[Candidates]]] = {"dense": dense, "bm25": bm25}
