"""The index of a run. Each process embeds its rows in a worker thread, and the first joins them into one folder."""

import copy
import json
import shutil
import threading
import time
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from emdr2_hf.core.errors import InputError, warn
from emdr2_hf.index.build import BLOCK_ROWS, PassageEncoder, build_index, embed_rows
from emdr2_hf.index.corpus import Corpus
from emdr2_hf.index.search import ExactSearch, merge_hits
from emdr2_hf.index.store import SCANNED_AT_ONCE, IndexStore, PassageIndex
from emdr2_hf.index.vectors import append_vectors
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.modeling.parts import Fingerprint, passage_encoder
from emdr2_hf.modeling.retriever import EMDR2Retriever
from emdr2_hf.storage.digests import text_digest
from emdr2_hf.storage.files import empty_folder, link
from emdr2_hf.storage.folders import PASSAGES_FILE
from emdr2_hf.training.ranks import Ranks
from emdr2_hf.training.workspace import Trainable, Workspace

# Exact search with each process holding a part of the vectors.


class ShardedSearch:
    """All processes call it with the same queries, and get the result of unsharded search.

    `vectors` is mapped from a file, of which a process searches, and puts on its GPU, only its own rows.
    """

    def __init__(self, vectors: np.ndarray, ranks: Ranks) -> None:
        self._ranks = ranks
        self._rows = ranks.share(len(vectors))
        self._search = ExactSearch(vectors[self._rows])

    def __call__(self, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        own = []
        size = self._rows.stop - self._rows.start
        if size:
            scores, rows = self._search(queries, min(k, size))
            own.append((scores, rows + self._rows.start))
        return merge_hits([hits for part in self._ranks.gather(own) for hits in part], k)


@dataclass(frozen=True)
class _Job:
    encoder: PassageEncoder
    folder: Path
    seconds: Future[float]
    cancelled: threading.Event


class Refresher:
    """All processes make the same calls. `kind` holds the options of `build_index`. `model` is given each index."""

    def __init__(
        self, model: Trainable, corpus: Corpus, kind: dict[str, Any], workspace: Workspace, ranks: Ranks
    ) -> None:
        self.corpus, self.kind = corpus, kind
        self.index: IndexStore | None = None
        self._model = model
        self._workspace = workspace
        self._ranks = ranks
        self._job: _Job | None = None

    def adopt(self, source: IndexStore | Path) -> None:
        """Use an existing index, or the one in a checkpoint."""

        def place() -> None:
            empty_folder(self._workspace.index)
            if isinstance(source, Path):
                link(source, self._workspace.index)
            else:
                source.save(self._workspace.index, {PASSAGES_FILE: self._workspace.passages})

        self._ranks.gather(None)  # nobody is reading the old one
        self._ranks.on_main(place)
        self._open()

    def is_stale(self, retriever: EMDR2Retriever) -> bool:
        index = self.index
        return index is None or self._ranks.on_main(
            lambda: bool(Fingerprint(retriever).differences(index.manifest.encoder))
        )

    def start(self, retriever: EMDR2Retriever, progress: bool) -> None:
        """Begin to embed. Until `finish`, the retriever must not change. A killed job's rows are not embedded again."""
        self.cancel()
        encoder = passage_encoder(retriever)
        dtype = self.kind["dtype"]
        cancelled = threading.Event()
        name = text_digest(json.dumps([encoder.fingerprint, self.corpus.digest, dtype, self._ranks.count]))
        folder = self._ranks.on_main(lambda: self._workspace.only_shards(name))
        own = self.corpus.table[self._ranks.share(len(self.corpus))]

        def blocks_from(row: int) -> Iterator[np.ndarray]:
            for block in embed_rows(own, encoder, dtype, row, progress and self._ranks.is_main):
                yield block
                if cancelled.is_set():
                    raise CancelledError

        def work() -> float:
            started = time.monotonic()
            file = folder / f"{self._ranks.rank}.npy"
            append_vectors(file, (len(own), encoder.width), dtype, blocks_from, BLOCK_ROWS)
            return time.monotonic() - started

        worker = ThreadPoolExecutor(1, "emdr2-indexing")
        self._job = _Job(encoder, folder, worker.submit(work), cancelled)
        worker.shutdown(wait=False)

    def start_from(self, snapshot: Path, device: torch.device, precision: str | None) -> None:
        """Begin to embed with a saved retriever, so that training can go on."""
        retriever = EMDR2Retriever.from_pretrained(snapshot)
        retriever.question_encoder = retriever.passage_tower  # the other tower would only take up room
        retriever.reranker = None
        self.start(retriever.run_on(device, precision), progress=False)

    def check(self) -> None:
        """Raise the worker's error, if it has had one."""
        error = self._job.seconds.exception() if self._job and self._job.seconds.done() else None
        if error:
            kind = InputError if isinstance(error, InputError) else ChildProcessError
            raise kind(f"The indexing worker failed with {type(error).__name__}: {error}") from error

    def finish(self) -> dict[str, float]:
        """Wait for all workers, swap the new index in, and return the times to log."""
        job = self._job
        started = time.monotonic()
        assert job is not None
        while not all(self._ranks.gather(bool(wait([job.seconds], 0.5).done), may_stop=True)):
            self.check()
        self.check()
        embedding = max(self._ranks.gather(job.seconds.result()))
        embedded = time.monotonic()
        self._ranks.on_main(lambda: self._join(job))
        self._job = None
        self._open()
        now = time.monotonic()
        return {"index/refresh_seconds": embedding + now - embedded, "index/wait_seconds": now - started}

    def cancel(self) -> None:
        if self._job:
            self._job.cancelled.set()
            wait([self._job.seconds])
            self._job = None

    def _join(self, job: _Job) -> None:
        def blocks_from(row: int) -> Iterator[np.ndarray]:
            for rank in range(self._ranks.count):
                share = self._ranks.share(len(self.corpus), rank)
                for start in range(max(0, row - share.start), share.stop - share.start, SCANNED_AT_ONCE):
                    yield np.load(job.folder / f"{rank}.npy", mmap_mode="r")[start : start + SCANNED_AT_ONCE]

        places: dict[str, Any] = {"path": self._workspace.index, "passages_file": self._workspace.passages}
        build_index(self.corpus, job.encoder, blocks_from=blocks_from, **places, **self.kind)
        shutil.rmtree(job.folder)

    def _open(self) -> None:
        self.index = index = IndexStore.open(self._workspace.index, self.corpus)
        hand_over(self._model, index)
        if self._ranks.count > 1 and index.vectors and not index.manifest.backend:
            self.index = copy.copy(index)  # the model's own must work when one process searches alone
            self.index.unsharded = index
            self.index.search = ShardedSearch(index.vectors.array, self._ranks)


def hand_over(model: Trainable, index: IndexStore) -> None:
    """Let a run's index succeed that of a model, if it is one that has an index."""
    if isinstance(model, EMDR2ForOpenQA):
        if model.index and model.index.store.manifest.corpus != index.manifest.corpus:
            warn(f"The model held other passages ({len(model.index):,}), and now holds the run's ({len(index):,}).")
        index.saved_alone = dict(model.index.store.saved_alone if model.index else {})
        model.attach_index(PassageIndex(index), accept_mismatch=True)
