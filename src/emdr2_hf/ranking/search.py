"""Ranking: a first stage over the candidates of all the terms, and then the re-ranker over its best."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from emdr2_hf.core.outputs import Passage
from emdr2_hf.index.store import IndexStore
from emdr2_hf.ranking.terms import Candidates, Query, Retriever, Term, plain_weights, reranks, terms_of, total_score

_CANDIDATES = 100  # from each of several terms; the same for any smaller K, so that rankings agree
_FEWEST_CONTENDERS = 3  # so that the passages which are read have scores that can be compared
_RERANKED_AT_ONCE = 16  # questions


@dataclass(frozen=True)
class Hits:
    """One question's rows in the index, best first, with their total scores and each term's values."""

    rows: list[int] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    terms: dict[str, list[float]] = field(default_factory=dict)
    excluded: int | None = None
    reranked: int = 0  # how many of the first have a re-ranker's value of their own

    def contenders(self, margin: float | None) -> list[int]:
        """The first rows, and any others that are no further than that behind the best."""
        close = sum(margin is None or self.scores[0] - score <= margin for score in self.scores)
        return self.rows[: max(close, _FEWEST_CONTENDERS)]

    def take(self, places: Sequence[int]) -> "Hits":
        """Some of them. `reranked` holds only while the re-ranked ones come first."""
        return Hits(
            rows=[self.rows[place] for place in places],
            scores=[self.scores[place] for place in places],
            terms={name: [values[place] for place in places] for name, values in self.terms.items()},
            excluded=self.excluded,
            reranked=sum(place < self.reranked for place in places),
        )


@dataclass(frozen=True)
class Retrieval:
    """A retriever with the index that it searches. A question's `depth` is the number of its hits."""

    retriever: Retriever
    index: IndexStore
    neighbors: str | None = None  # the `neighbor_rule`, if hits are padded

    def find(self, questions: list[str], depths: Sequence[int], where: Mapping[str, Any] | None = None) -> list[Hits]:
        found = self.first_stage(questions, depths, where)
        return self.rerank(questions, found, depths)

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
        stage = _FirstStage(self.retriever)
        depths = [self.depth_to_rerank(depth) for depth in depths]
        spare = 0 if excluded is None else 1  # it stands in for the excluded row
        counts = [max(depth + spare, stage.fewest_candidates) for depth in depths]
        query = Query(self.retriever, self.index, questions, counts, allowed)
        return stage.hits(query, depths, excluded or [None] * len(questions))

    def depth_to_rerank(self, depth: int) -> int:
        """How many hits the first stage must give, for so many in the end."""
        config = self.retriever.config
        return max(depth, config.rerank_top_k) if depth and reranks(config) else depth

    def rerank(self, questions: list[str], found: list[Hits], depths: Sequence[int]) -> list[Hits]:
        """Add the re-ranker's term to the first stage's best, and keep each question's first so many."""
        for term in terms_of(self.retriever.config):
            if term.reranks:
                found = self._reranked_by(term, questions, found)
        return [hits.take(range(min(depth, len(hits.rows)))) for hits, depth in zip(found, depths, strict=True)]

    def passages(self, hits: Hits) -> list[Passage]:
        """Each with the values that are its own in `scores`."""
        only_for_the_best = {term.name for term in terms_of(self.retriever.config) if term.reranks}
        passages = []
        for place, passage in enumerate(self.index.corpus.fetch(hits.rows, hits.scores, self.neighbors, hits.excluded)):
            own = [name for name in hits.terms if place < hits.reranked or name not in only_for_the_best]
            passages.append(replace(passage, scores={name: hits.terms[name][place] for name in own}))
        return passages

    def _reranked_by(self, term: Term, questions: list[str], found: list[Hits]) -> list[Hits]:
        config = self.retriever.config
        weights = plain_weights(self.retriever)
        reranked = list(found)
        with_hits = [number for number, hits in enumerate(found) if hits.rows]
        for start in range(0, len(with_hits), _RERANKED_AT_ONCE):
            numbers = with_hits[start : start + _RERANKED_AT_ONCE]
            best = [np.array(found[n].contenders(config.rerank_margin)[: config.rerank_top_k]) for n in numbers]
            query = Query(self.retriever, self.index, [questions[n] for n in numbers], [len(rows) for rows in best])
            for number, values in zip(numbers, term.score(query, best), strict=True):
                reranked[number] = _with_term(found[number], term.name, values.tolist(), weights)
        return reranked


class _FirstStage:
    """The terms that are quick enough for every candidate."""

    def __init__(self, retriever: Retriever) -> None:
        self._terms = [term for term in terms_of(retriever.config) if not term.reranks]
        self._weights = plain_weights(retriever)
        self._distinct = retriever.config.distinct_passages
        self.fewest_candidates = _CANDIDATES if len(self._terms) > 1 else 0

    def hits(self, query: Query, depths: Sequence[int], excluded: Sequence[int | None]) -> list[Hits]:
        found = []
        proposals = zip(*(term.candidates(query) for term in self._terms), strict=True)
        for number, proposed in enumerate(proposals):
            single = replace(query, questions=[query.questions[number]], counts=[query.counts[number]])
            found.append(self._best(single, proposed, depths[number], excluded[number]))
        return found

    def _best(self, query: Query, proposed: Sequence[Candidates], depth: int, excluded: int | None) -> Hits:
        """One question's hits. Where copies of a text leave too few, the search is repeated deeper."""
        rows, values = self._values(query, proposed)
        scores = total_score(values, self._weights).astype(np.float32)
        order = np.argsort(-scores, kind="stable")
        order = order[rows[order] != excluded]
        if depth and self._distinct:
            order = order[query.index.corpus.first_of_each_text(rows[order], depth)]
            may_have_more = any(len(candidates.rows) == query.counts[0] for candidates in proposed)
            if len(order) < depth and may_have_more:
                deeper = replace(query, index=query.index.unsharded or query.index, counts=[4 * query.counts[0]])
                return self.hits(deeper, [depth], [excluded])[0]
        kept = order[:depth]
        terms = {name: own[kept].tolist() for name, own in values.items()}
        return Hits(rows[kept].tolist(), scores[kept].tolist(), terms, excluded)

    def _values(self, query: Query, proposed: Sequence[Candidates]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """All the candidates' rows, and each term's values for them."""
        if len(self._terms) == 1:  # its own values serve, and some indexes could give no others
            return proposed[0].rows, {self._terms[0].name: proposed[0].scores}
        rows = np.unique(np.concatenate([candidates.rows for candidates in proposed]))
        return rows, {term.name: term.score(query, [rows])[0] for term in self._terms}


def _with_term(hits: Hits, name: str, values: list[float], weights: dict[str, float]) -> Hits:
    """`values` are those of the first hits. The rest get the lowest of them, and stay behind."""
    count = len(values)
    terms = hits.terms | {name: values + [min(values)] * (len(hits.rows) - count)}
    scores = total_score({name: np.array(own) for name, own in terms.items()}, weights).astype(np.float32)
    order = [*np.argsort(-scores[:count], kind="stable").tolist(), *range(count, len(scores))]
    return Hits(hits.rows, scores.tolist(), terms, hits.excluded, count).take(order)
