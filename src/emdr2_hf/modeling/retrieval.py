"""From questions to passages: dense or hybrid search, with filters and neighbours."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from emdr2_hf.index.passage_index import PassageIndex
from emdr2_hf.modeling.retriever import EMDR2Retriever
from emdr2_hf.outputs import Passage

_CANDIDATES = 100  # from each of the two searches; the same for any smaller K, so that rankings agree


@dataclass(frozen=True)
class Hits:
    """One question's rows in the index, best first, with their scores and, if hybrid, their BM25 scores."""

    rows: list[int]
    scores: list[float]
    lexical: list[float]
    excluded: int | None = None


@dataclass(frozen=True)
class Retrieval:
    retriever: EMDR2Retriever
    index: PassageIndex
    neighbors: bool = False

    def find(
        self,
        questions: list[str],
        depths: Sequence[int],
        where: Mapping[str, Any] | None = None,
        excluded: Sequence[int | None] | None = None,
    ) -> list[Hits]:
        """`excluded` names a row for each question that it must see neither as a hit nor as a neighbour."""
        allowed = None if where is None else self.index._corpus.matching(where)
        if not any(depths):
            return [Hits([], [], []) for _ in questions]
        vectors, hybrid = self.retriever.embed_questions(questions), self.retriever.config.lexical
        # A row more than is needed stands in for the excluded one.
        pools = [max(depth + (excluded is not None), _CANDIDATES if hybrid else 0) for depth in depths]
        found = []
        for n, (rows, scores) in enumerate(self.index._search_rows(vectors, max(pools), allowed)):
            lexical = [0.0] * len(rows)
            if hybrid:
                rows, scores, lexical = self._mix(questions[n], vectors[n], rows[: pools[n]], pools[n], allowed)
            banned = None if excluded is None else excluded[n]
            kept = [place for place, row in enumerate(rows) if row != banned][: depths[n]]
            found.append(Hits([rows[i] for i in kept], [scores[i] for i in kept], [lexical[i] for i in kept], banned))
        return found

    def passages(self, hits: Hits) -> list[Passage]:
        return self.index._corpus.fetch(hits.rows, hits.scores, self.neighbors, hits.excluded)

    def _mix(
        self, question: str, vector: torch.Tensor, dense_rows: list[int], pool: int, allowed: np.ndarray | None
    ) -> tuple[list[int], list[float], list[float]]:
        """The candidates of both searches, each given both scores, in the order of their weighted sum."""
        bm25 = self.index._corpus.bm25(self.retriever.config.lexical_language).scores(question)
        matches = np.flatnonzero(bm25) if allowed is None else allowed[bm25[allowed] > 0]
        if len(matches) > pool:
            matches = matches[np.argpartition(-bm25[matches], pool)[:pool]]
        rows = np.union1d(np.array(dense_rows, np.int64), matches)
        dense = (self.index._vectors_of(rows) * vector.cpu().double().numpy()).sum(1)
        dense_weight, lexical_weight = self.retriever.score_weights.tolist()
        scores = (dense_weight * dense + lexical_weight * bm25[rows]).astype(np.float32)
        order = np.argsort(-scores, kind="stable")
        return rows[order].tolist(), scores[order].tolist(), bm25[rows][order].tolist()
