"""Where a search goes with faiss-gpu. Copies on the CPU stand in for those on GPUs, so faiss's own part is untested."""

from types import SimpleNamespace

import faiss
import numpy as np
import pytest
import torch

from emdr2_hf.index import faiss_search
from emdr2_hf.index.search import FaissSearch
from synthetic import clustered, index_of

VECTORS = clustered(300)
ON_GPU = SimpleNamespace(device=torch.device("cuda", 1), cpu=lambda: torch.from_numpy(VECTORS[:3]))


@pytest.mark.parametrize(
    ("gpus", "accepted", "k", "used", "message"),
    [
        (2, [[1], [0, 1]], 5, [1], None),
        (2, [[0, 1]], 5, [0, 1], None),
        (2, [[1]], 2049, None, "at most 2,048 hits"),
        (2, [], 5, None, "on the CPU: not implemented"),
        (0, [], 5, None, "faiss-cpu is installed"),
    ],
)
def test_an_index_goes_to_one_gpu_then_to_all_and_else_stays(monkeypatch, recwarn, gpus, accepted, k, used, message):
    index, searched = index_of(VECTORS, factory="IVF4,Flat").store.content, {}

    def on_gpus(source, places):
        if places not in accepted:
            raise RuntimeError("not implemented")
        copy = faiss.clone_index(source)
        return SimpleNamespace(
            search=lambda matrix, depth: searched.update({depth: places}) or copy.search(matrix, depth)
        )

    monkeypatch.setattr(faiss_search, "gpu_count", lambda: gpus)
    monkeypatch.setattr(faiss_search, "on_gpus", on_gpus)
    assert np.array_equal(FaissSearch(index)(ON_GPU, k)[1], index.search(VECTORS[:3], k)[1])
    assert searched.get(k) == used
    assert [message in str(w.message) for w in recwarn if w.category is UserWarning] == [True] * bool(message)
