"""Where the first stage's terms come from."""

import functools
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from emdr2_hf.components.scorers import ScorerInput, scorers
from emdr2_hf.configuration import keywords
from emdr2_hf.errors import InputError
from emdr2_hf.index.store import IndexStore
from emdr2_hf.interfaces import Retriever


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
    search, allowed = request.index.corpus.bm25(keywords(request.retriever.config)), request.allowed
    for scores, count in zip(map(search.scores, request.questions), request.counts, strict=True):
        rows = np.flatnonzero(scores) if allowed is None else allowed[scores[allowed] > 0]
        if len(rows) > count:
            rows = rows[np.argpartition(-scores[rows], count)[:count]]
        yield Candidates(rows, scores[rows], scores.take)


def plug_in(name: str, request: Request) -> Iterator[Candidates]:
    """A registered scorer, which proposes no candidates of its own."""
    corpus, sentences = request.index.corpus, keywords(request.retriever.config, by_sentence=True)

    def score(question: str, rows: np.ndarray) -> np.ndarray:
        batch = ScorerInput(
            question=question,
            _passages=lambda: corpus.fetch(rows.tolist(), [None] * len(rows)),
            _sentence_scores=lambda: corpus.bm25(sentences).scores(question)[rows],
        )
        given = scorers.get(name).function(batch) if len(rows) else []
        with suppress(TypeError, ValueError):
            scores = np.array(list(given) if isinstance(given, Iterator) else given, np.float32)
            if scores.shape == rows.shape and np.isfinite(scores).all():
                return scores
        raise InputError(
            f"The scorer {name!r} must give a finite number for each of {len(rows)} passages: {given!r:.80}."
        )

    nothing = np.zeros(0, np.int64)
    return (Candidates(nothing, nothing, functools.partial(score, question)) for question in request.questions)


def propose(name: str, request: Request) -> Iterator[Candidates]:
    """One term's candidates, for each question."""
    return {"dense": dense, "bm25": bm25}.get(name, lambda request: plug_in(name, request))(request)
