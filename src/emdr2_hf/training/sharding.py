"""Exact search with each process holding a part of the vectors."""

import numpy as np
from torch import Tensor

from emdr2_hf.index.search import ExactSearch, merge_hits
from emdr2_hf.training.ranks import Ranks


class ShardedSearch:
    """All processes call it with the same queries, and get the result of unsharded search.

    `vectors` is mapped from a file, of which a process searches, and puts on its GPU, only its own rows.
    """

    def __init__(self, vectors: np.ndarray, ranks: Ranks) -> None:
        self._ranks, self._rows = ranks, ranks.share(len(vectors))
        self._search = ExactSearch(vectors[self._rows])

    def __call__(self, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        own = []
        if size := self._rows.stop - self._rows.start:
            scores, rows = self._search(queries, min(k, size))
            own.append((scores, rows + self._rows.start))
        return merge_hits([hits for part in self._ranks.gather(own) for hits in part], k)
