"""Search back ends. Each returns scores and rows, [queries, k], best first; a missing hit has row -1."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from emdr2_hf.core.devices import card_properties, free_card_memory, has_own_memory
from emdr2_hf.core.errors import warn
from emdr2_hf.core.registry import Registry
from emdr2_hf.index import faiss_search

Search = Callable[[Tensor, int], tuple[Tensor, Tensor]]
# A plug-in takes the read-only vectors [passages, width], and returns a search for (queries, k).
search_backends: Registry[Callable[[np.ndarray], Search]] = Registry("search back end", "search_backends")

_QUERIES_AT_ONCE = 512
_SPARE_HITS = 8
_GPU_DEPTH = 2048  # the most hits that faiss finds on a GPU


def merge_hits(parts: Sequence[tuple[Tensor, Tensor]], k: int) -> tuple[Tensor, Tensor]:
    """The k best of several searches over ascending ranges of rows, with ties broken by row."""
    scores, rows = (torch.cat(tensors, 1) for tensors in zip(*parts, strict=True))
    scores, order = scores.sort(descending=True, stable=True)
    return scores[:, :k], rows.gather(1, order[:, :k])


def _can_search(device: torch.device) -> bool:
    """Exact search needs double precision, which some of Intel's cards say that they lack."""
    return has_own_memory(device) and getattr(card_properties(device), "has_fp64", True)


@search_backends.register("torch")
class ExactSearch:
    """Exact inner-product search, with ties broken by row.

    torch, or a flat faiss index of the same vectors, proposes a few more than k rows, and these are scored again in
    double precision. So the result depends on neither the library, the device, nor the other queries in the batch.
    """

    def __init__(self, vectors: np.ndarray, faiss_index: Any = None) -> None:
        self._matrices = {torch.device("cpu"): torch.from_numpy(vectors)}
        # faiss searches fp16 vectors one query at a time, without a matrix product.
        uses_faiss = faiss_index is not None and vectors.dtype == np.float32
        self._faiss = FaissSearch(faiss_index, alone=False) if uses_faiss else None

    def __call__(self, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        matrix = self._matrix(queries.device)
        with torch.autocast(matrix.device.type, enabled=False):
            parts = [self._search(matrix, part, k) for part in queries.split(_QUERIES_AT_ONCE)]
        return torch.cat([scores for scores, _ in parts]).cpu(), torch.cat([rows for _, rows in parts]).cpu()

    def _matrix(self, device: torch.device) -> Tensor:
        """The vectors on the queries' GPU if they fit there, else on the CPU, from where faiss may spread them."""
        on_cpu = self._matrices[torch.device("cpu")]
        if not _can_search(device):
            return on_cpu
        if device not in self._matrices:
            fits = on_cpu.nbytes < 0.8 * free_card_memory(device)
            if not fits and not (self._faiss and self._faiss.placements(device)):
                warn(f"The index does not fit on {device}, so it is searched on the CPU.")
            self._matrices[device] = on_cpu.to(device) if fits else on_cpu
        return self._matrices[device]

    def _search(self, matrix: Tensor, queries: Tensor, k: int, spare: int = _SPARE_HITS) -> tuple[Tensor, Tensor]:
        depth = min(k + spare, len(matrix))
        rows = self._candidates(matrix, queries, depth).sort().values
        at_once = max(1, 2**21 // (depth * matrix.shape[1]))
        pairs = zip(queries.to(matrix.device).split(at_once), rows.split(at_once), strict=True)
        scores = torch.cat([(matrix[hits].double() * part.double()[:, None]).sum(-1).float() for part, hits in pairs])
        scores, order = scores.sort(descending=True, stable=True)
        tied = scores[:, k - 1] == scores[:, -1]  # the tie may go on among rows that were not proposed
        scores = scores[:, :k]
        rows = rows.gather(1, order[:, :k])
        if depth < len(matrix) and tied.any():
            scores[tied], rows[tied] = self._search(matrix, queries[tied.to(queries.device)], k, 8 * spare)
        return scores, rows

    def _candidates(self, matrix: Tensor, queries: Tensor, depth: int) -> Tensor:
        if matrix.is_cpu and self._faiss:
            return self._faiss(queries, depth)[1]
        queries = queries.to(matrix.device)
        block_rows = max(depth, 4096 if matrix.is_cpu else 2**17)
        scores = queries.new_empty(len(queries), 0)
        rows = scores.long()
        for start in range(0, len(matrix), block_rows):
            block = matrix[start : start + block_rows].float()
            best = (queries @ block.T).topk(min(depth, len(block)), sorted=False)
            scores, kept = torch.cat([scores, best.values], 1).topk(depth, sorted=False)
            rows = torch.cat([rows, best.indices + start], 1).gather(1, kept)
        return rows


class FaissSearch:
    """Search in any faiss index. For queries on a GPU, faiss-gpu searches a copy there, where it can.

    `alone` says that the queries' own GPU is worth a try by itself, before all the GPUs together.
    """

    def __init__(self, faiss_index: Any, alone: bool = True) -> None:
        self._index = faiss_index
        self._alone = alone
        self._copies: dict[torch.device, Any] = {}
        self._lock = threading.Lock()  # an index on a GPU serves one thread at a time

    def __call__(self, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        matrix = queries.cpu().numpy()
        found = None
        if queries.device.type == "cuda":
            with self._lock:
                found = self._on_gpus(queries.device, matrix, k)
        scores, rows = found or self._index.search(matrix, k)
        return torch.from_numpy(scores), torch.from_numpy(rows)

    def placements(self, device: torch.device) -> list[list[int]]:
        """The sets of GPUs to try. A process that is one of several keeps to its own."""
        count = faiss_search.gpu_count()
        is_one_of_several = torch.distributed.is_available() and torch.distributed.is_initialized()
        placements = []
        if self._alone and count > 0:
            placements.append([device.index or 0])
        if count > 1 and not is_one_of_several:
            placements.append(list(range(count)))
        return placements

    def _on_gpus(self, device: torch.device, matrix: np.ndarray, k: int) -> Any:
        if device not in self._copies:
            self._copies[device] = self._copy(device, matrix[:1])
        copy = self._copies[device]
        if copy is None:
            return None
        if k > _GPU_DEPTH:
            warn(f"faiss finds at most {_GPU_DEPTH:,} hits on a GPU, so this search runs on the CPU.")
            return None
        return copy.search(matrix, k)

    def _copy(self, device: torch.device, probe: np.ndarray) -> Any:
        cause = "faiss-cpu is installed, not faiss-gpu" if self._alone else None
        for gpus in self.placements(device):
            try:
                copy = faiss_search.on_gpus(self._index, gpus)
                copy.search(probe, 1)  # some limits, such as that on nprobe, show only here
                return copy
            except (RuntimeError, MemoryError) as error:
                cause = f"{faiss_search.cause(error)}. A GPU takes IVF indexes with Flat, SQ or plain PQ codes"
        if cause:
            warn(f"This index is searched on the CPU: {cause}.")
        return None
