"""Ranking the candidates of all the scorers, with filters and neighbours."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from emdr2_hf.devices import without_gradients
from emdr2_hf.index.store import IndexStore
from emdr2_hf.interfaces import Retriever
from emdr2_hf.outputs import Passage
from emdr2_hf.retrieval.scorers import SCORERS, Candidates, Request, scorer_weights, total_score

_CANDIDATES = 100  # from each of several scorers; the same for any smaller K, so that rankings agree


@dataclass(frozen=True)
class Hits:
    """One question's rows in the index, best first, with their total scores and each scorer's term."""

    rows: list[int] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    terms: dict[str, list[float]] = field(default_factory=dict)
    excluded: int | None = None


@dataclass(frozen=True)
class Retrieval:
    retriever: Retriever
    index: IndexStore
    neighbors: bool = False

    def find(
        self,
        questions: list[str],
        depths: Sequence[int],
        where: Mapping[str, Any] | None = None,
        excluded: Sequence[int | None] | None = None,
    ) -> list[Hits]:
        """`excluded` names a row for each question that it must see neither as a hit nor as a neighbour."""
        allowed = None if where is None else self.index.corpus.matching(where)
        if not any(depths):
            return [Hits() for _ in questions]
        with without_gradients():
            weights = {name: float(weight) for name, weight in scorer_weights(self.retriever).items()}
        # A row more than is needed stands in for the excluded one.
        counts = [max(depth + (excluded is not None), _CANDIDATES * (len(weights) > 1)) for depth in depths]
        request = Request(self.retriever, self.index, questions, counts, allowed)
        proposals = zip(*(SCORERS[name](request) for name in weights), strict=True)
        return [
            _best(dict(zip(weights, proposed, strict=True)), weights, depth, banned)
            for proposed, depth, banned in zip(proposals, depths, excluded or [None] * len(depths), strict=True)
        ]

    def passages(self, hits: Hits) -> list[Passage]:
        return self.index.corpus.fetch(hits.rows, hits.scores, self.neighbors, hits.excluded)


def _best(proposed: dict[str, Candidates], weights: dict[str, float], depth: int, excluded: int | None) -> Hits:
    if len(proposed) == 1:  # its own scores serve, and some indexes could give no others
        ((name, only),) = proposed.items()
        rows, terms = only.rows, {name: only.scores}
    else:
        rows = np.unique(np.concatenate([candidates.rows for candidates in proposed.values()]))
        terms = {name: candidates.score(rows) for name, candidates in proposed.items()}
    scores = total_score(terms, weights).astype(np.float32)
    order = np.argsort(-scores, kind="stable")
    kept = order[rows[order] != excluded][:depth]
    return Hits(rows[kept].tolist(), scores[kept].tolist(), {k: v[kept].tolist() for k, v in terms.items()}, excluded)
