"""Ranking: a first stage over the candidates of all the scorers, and then the re-ranker over its best."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from emdr2_hf.configuration import reranks
from emdr2_hf.errors import InputError
from emdr2_hf.index.store import IndexStore
from emdr2_hf.interfaces import Retriever
from emdr2_hf.outputs import Passage
from emdr2_hf.retrieval.scorers import Candidates, Request, propose
from emdr2_hf.retrieval.weights import first_stage, total_score

_CANDIDATES = 100  # from each of several scorers; the same for any smaller K, so that rankings agree
_FEWEST_CONTENDERS = 3  # so that the passages which are read have scores that can be compared
_RERANKED_AT_ONCE = 16  # questions
_Proposed = dict[str, Candidates]


@dataclass(frozen=True)
class Hits:
    """One question's rows in the index, best first, with their total scores and each scorer's term."""

    rows: list[int] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    terms: dict[str, list[float]] = field(default_factory=dict)
    excluded: int | None = None
    reranked: int = 0  # how many of the first have a re-ranker's term of their own

    def contenders(self, margin: float | None) -> list[int]:
        """The first rows, and any others that are no further than that behind the best."""
        close = sum(margin is None or self.scores[0] - score <= margin for score in self.scores)
        return self.rows[: max(close, _FEWEST_CONTENDERS)]

    def take(self, places: Sequence[int]) -> "Hits":
        """Some of them. `reranked` holds only while the re-ranked ones come first."""
        terms = {name: [values[n] for n in places] for name, values in self.terms.items()}
        rows, scores = [self.rows[n] for n in places], [self.scores[n] for n in places]
        return Hits(rows, scores, terms, self.excluded, sum(n < self.reranked for n in places))


@dataclass(frozen=True)
class Retrieval:
    retriever: Retriever
    index: IndexStore
    neighbors: str | None = None  # the `neighbor_rule`, if hits are padded

    def find(self, questions: list[str], depths: Sequence[int], where: Mapping[str, Any] | None = None) -> list[Hits]:
        return self.rerank(questions, self.first_stage(questions, depths, where), depths)

    def first_stage(
        self,
        questions: list[str],
        depths: Sequence[int],
        where: Mapping[str, Any] | None = None,
        excluded: Sequence[int | None] | None = None,
    ) -> list[Hits]:
        """As many hits as `rerank` needs. `excluded` is a row for each question to see neither as hit nor neighbour."""
        allowed = None if where is None else self.index.corpus.matching(where)
        if not any(depths):
            return [Hits() for _ in questions]
        weights, config = first_stage(self.retriever.term_weights), self.retriever.config
        depths = [depth and max(depth, config.rerank_top_k * reranks(config)) for depth in depths]
        # A row more than is needed stands in for the excluded one.
        counts = [max(depth + (excluded is not None), _CANDIDATES * (len(weights) > 1)) for depth in depths]
        request = Request(self.retriever, self.index, questions, counts, allowed)
        asked = zip(questions, counts, _proposals(weights, request), strict=True)
        return [
            self._best(replace(request, questions=[question], counts=[count]), proposed, weights, depth, banned)
            for (question, count, proposed), depth, banned in zip(
                asked, depths, excluded or [None] * len(depths), strict=True
            )
        ]

    def _best(
        self, request: Request, proposed: _Proposed, weights: dict[str, float], depth: int, excluded: int | None
    ) -> Hits:
        """One question's hits. Where copies of a text leave too few, the search is repeated deeper."""
        rows, scores, terms = _summed(proposed, weights)
        order = np.argsort(-scores, kind="stable")
        order = order[rows[order] != excluded]
        if depth and self.retriever.config.distinct_passages:
            order = order[self.index.corpus.first_of_each_text(rows[order], depth)]
            if len(order) < depth and len(proposed["dense"].rows) == request.counts[0]:
                deeper = replace(request, index=self.index.unsharded or self.index, counts=[4 * request.counts[0]])
                return self._best(deeper, next(_proposals(weights, deeper)), weights, depth, excluded)
        kept = order[:depth]
        return Hits(
            rows[kept].tolist(), scores[kept].tolist(), {k: v[kept].tolist() for k, v in terms.items()}, excluded
        )

    def rerank(self, questions: list[str], found: list[Hits], depths: Sequence[int]) -> list[Hits]:
        """Add the re-ranker's term to the first stage's best. The rest get the lowest such term, and stay behind."""
        config, weights, found = self.retriever.config, self.retriever.term_weights, list(found)
        asked = [n for n, hits in enumerate(found) if hits.rows and reranks(config)]
        for part in (asked[start : start + _RERANKED_AT_ONCE] for start in range(0, len(asked), _RERANKED_AT_ONCE)):
            best = [found[n].contenders(config.rerank_margin)[: config.rerank_top_k] for n in part]
            groups = [self.index.corpus.fetch(rows, [None] * len(rows)) for rows in best]
            logits = self.retriever.rerank([questions[n] for n in part], groups).tolist()
            for n, rows, own in zip(part, best, logits, strict=True):
                found[n] = _with_reranker(found[n], own[: len(rows)], weights)
        return [hits.take(range(len(hits.rows))[:depth]) for hits, depth in zip(found, depths, strict=True)]

    def passages(self, hits: Hits) -> list[Passage]:
        passages = self.index.corpus.fetch(hits.rows, hits.scores, self.neighbors, hits.excluded)
        return [
            replace(passage, scores={k: v[n] for k, v in hits.terms.items() if k != "reranker" or n < hits.reranked})
            for n, passage in enumerate(passages)
        ]


def _with_reranker(hits: Hits, logits: list[float], weights: dict[str, float]) -> Hits:
    if not np.isfinite(logits).all():
        raise InputError("A score of the re-ranker is not finite. It has diverged or overflowed.")
    terms = hits.terms | {"reranker": logits + [min(logits)] * (len(hits.rows) - len(logits))}
    scores = total_score({name: np.array(values) for name, values in terms.items()}, weights).astype(np.float32)
    order = [*np.argsort(-scores[: len(logits)], kind="stable").tolist(), *range(len(logits), len(scores))]
    return Hits(hits.rows, scores.tolist(), terms, hits.excluded, len(logits)).take(order)


def _proposals(names: Collection[str], request: Request) -> Iterator[_Proposed]:
    """For each question, every scorer's candidates."""
    for proposed in zip(*(propose(name, request) for name in names), strict=True):
        yield dict(zip(names, proposed, strict=True))


def _summed(proposed: _Proposed, weights: dict[str, float]) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
    """All the candidates' rows, their total scores, and their terms."""
    if len(proposed) == 1:  # its own scores serve, and some indexes could give no others
        ((name, only),) = proposed.items()
        rows, terms = only.rows, {name: only.scores}
    else:
        rows = np.unique(np.concatenate([candidates.rows for candidates in proposed.values()]))
        terms = {name: candidates.score(rows) for name, candidates in proposed.items()}
    return rows, total_score(terms, weights).astype(np.float32), terms
