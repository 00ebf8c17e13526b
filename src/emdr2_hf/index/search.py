"""Search back ends. Each returns scores and rows, [queries, k], best first; a missing hit has row -1."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from emdr2_hf.registry import Registry

Search = Callable[[Tensor, int], tuple[Tensor, Tensor]]
# A plug-in takes the read-only vectors [passages, width], and returns a search for (queries, k).
search_backends: Registry[Callable[[np.ndarray], Search]] = Registry("search back end", "search_backends")

_QUERIES_AT_ONCE = 512
_SPARE_HITS = 8


def merge_hits(parts: Sequence[tuple[Tensor, Tensor]], k: int) -> tuple[Tensor, Tensor]:
    """The k best of several searches over ascending ranges of rows, with ties broken by row."""
    scores, rows = (torch.cat(tensors, 1) for tensors in zip(*parts, strict=True))
    scores, order = scores.sort(descending=True, stable=True)
    return scores[:, :k], rows.gather(1, order[:, :k])


@search_backends.register("torch")
class ExactSearch:
    """Exact inner-product search, with ties broken by row.

    torch, or a flat faiss index of the same vectors, proposes a few more than k rows, and these are scored again in
    double precision. So the result depends on neither the library, the device, nor the other queries in the batch.
    """

    def __init__(self, vectors: np.ndarray, faiss_index: Any = None) -> None:
        self._matrices = {torch.device("cpu"): torch.from_numpy(vectors)}
        self._faiss_index = faiss_index

    def __call__(self, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        matrix = self._matrix(queries.device)
        with torch.autocast(matrix.device.type, enabled=False):
            parts = [self._search(matrix, part, k) for part in queries.to(matrix.device).split(_QUERIES_AT_ONCE)]
        return torch.cat([scores for scores, _ in parts]).cpu(), torch.cat([rows for _, rows in parts]).cpu()

    def _matrix(self, device: torch.device) -> Tensor:
        """The vectors on the queries' GPU if they fit there, else on the CPU."""
        on_cpu = self._matrices[torch.device("cpu")]
        if device.type != "cuda":
            return on_cpu
        if device not in self._matrices:
            fits = on_cpu.nbytes < 0.8 * torch.cuda.mem_get_info(device)[0]
            if not fits:
                warnings.warn(f"The index does not fit on {device}, so it is searched on the CPU.", stacklevel=2)
            self._matrices[device] = on_cpu.to(device) if fits else on_cpu
        return self._matrices[device]

    def _search(self, matrix: Tensor, queries: Tensor, k: int, spare: int = _SPARE_HITS) -> tuple[Tensor, Tensor]:
        depth = min(k + spare, len(matrix))
        rows = self._candidates(matrix, queries, depth).sort().values
        at_once = max(1, 2**21 // (depth * matrix.shape[1]))
        pairs = zip(queries.split(at_once), rows.split(at_once), strict=True)
        scores = torch.cat([(matrix[hits].double() * part.double()[:, None]).sum(-1).float() for part, hits in pairs])
        scores, order = scores.sort(descending=True, stable=True)
        tied = scores[:, k - 1] == scores[:, -1]  # the tie may go on among rows that were not proposed
        scores, rows = scores[:, :k], rows.gather(1, order[:, :k])
        if depth < len(matrix) and tied.any():
            scores[tied], rows[tied] = self._search(matrix, queries[tied], k, 8 * spare)
        return scores, rows

    def _candidates(self, matrix: Tensor, queries: Tensor, depth: int) -> Tensor:
        # faiss searches fp16 vectors one query at a time, without a matrix product.
        if matrix.is_cpu and matrix.dtype == torch.float32 and self._faiss_index is not None:
            return torch.from_numpy(self._faiss_index.search(queries.numpy(), depth)[1])
        block_rows = max(depth, 4096 if matrix.is_cpu else 2**17)
        scores = queries.new_empty(len(queries), 0)
        rows = scores.long()
        for start in range(0, len(matrix), block_rows):
            block = matrix[start : start + block_rows].float()
            best = (queries @ block.T).topk(min(depth, len(block)), sorted=False)
            scores, kept = torch.cat([scores, best.values], 1).topk(depth, sorted=False)
            rows = torch.cat([rows, best.indices + start], 1).gather(1, kept)
        return rows


class ApproximateSearch:
    """Search in any faiss index, on the CPU."""

    def __init__(self, faiss_index: Any) -> None:
        self._faiss_index = faiss_index

    def __call__(self, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        scores, rows = self._faiss_index.search(queries.cpu().numpy(), k)
        return torch.from_numpy(scores), torch.from_numpy(rows)
