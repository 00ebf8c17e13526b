"""An index as the package itself uses it: rows, vectors and files."""

import functools
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from emdr2_hf._files import current, link, reading, staged, stamp
from emdr2_hf.data.tables import write_tables
from emdr2_hf.errors import IndexMismatchError, InputError, require_count
from emdr2_hf.hub.layout import (
    FAISS_FILE,
    INDEX_FILES,
    KEYWORDS_FILE,
    MANIFEST_FILE,
    PASSAGES_FILE,
    SOURCES_FILE,
    VECTORS_FILE,
)
from emdr2_hf.hub.vetting import require_self_contained
from emdr2_hf.index import faiss_search
from emdr2_hf.index.corpus import Corpus
from emdr2_hf.index.lexical import read_postings, write_postings
from emdr2_hf.index.manifest import Manifest
from emdr2_hf.index.search import ExactSearch, FaissSearch, Search, merge_hits, search_backends
from emdr2_hf.index.vectors import Vectors

SCANNED_AT_ONCE = 16_384


class IndexStore:
    """It never changes. `content` is the `Vectors` of an exact index, or an approximate faiss index."""

    def __init__(self, corpus: Corpus, manifest: Manifest, content: Any) -> None:
        self.corpus = corpus
        self.manifest = manifest
        self.vectors = content if isinstance(content, Vectors) else None
        self.content = content
        self.mapped: dict[Path, tuple[int, int] | None] = {}  # the files that it was opened from, with their stamps
        # The manifests that it, or an index that it was edited from, wrote by itself and not with a model's save.
        self.written: dict[Path, Manifest] = {}
        self.unsharded: IndexStore | None = None  # if all the processes must join in a search: one that needs none

    def __len__(self) -> int:
        return self.manifest.count

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.corpus, self.manifest, self.content)

    @classmethod
    def open(cls, folder: Path, corpus: Corpus | None = None) -> "IndexStore":
        """`corpus` saves reading the folder's passages again."""
        folder = current(folder)
        require_self_contained(folder, [*INDEX_FILES, SOURCES_FILE])
        manifest = Manifest.load(folder)
        with reading(folder / PASSAGES_FILE):
            corpus = corpus or Corpus.open(folder)
            digest = corpus.digest
        if digest != manifest.corpus:
            raise IndexMismatchError(
                f"{folder / PASSAGES_FILE} does not hold the passages, in order, that the vectors were made from. "
                "Restore the file, or rebuild the index with index_passages(...) or `emdr2 index`."
            )
        corpus.postings = read_postings(folder / KEYWORDS_FILE, digest) | corpus.postings
        if manifest.factory is None:
            exact = cls(corpus, manifest, Vectors.open(folder / VECTORS_FILE, manifest.shape, manifest.dtype))
            exact.mapped = {folder.resolve() / name: stamp(folder / name) for name in (PASSAGES_FILE, VECTORS_FILE)}
            return exact
        index = faiss_search.load(folder / FAISS_FILE)
        if (index.ntotal, index.d) != manifest.shape:
            raise IndexMismatchError(
                f"{folder / FAISS_FILE} belongs to another index. Restore it, or rebuild the index."
            )
        if manifest.search_parameters:
            faiss_search.set_parameters(index, manifest.search_parameters)
        return cls(corpus, manifest, index)

    @functools.cached_property
    def faiss_index(self) -> Any:
        if self.vectors is None:
            return self.content
        return faiss_search.flat_view(self.vectors) if faiss_search.available() else None

    @functools.cached_property
    def search(self) -> Search:
        if self.vectors is None:
            return FaissSearch(self.content)
        if self.manifest.backend:
            return search_backends.get(self.manifest.backend)(self.vectors.array)
        flat = None if faiss_search.shares_badly() else self.faiss_index
        return ExactSearch(self.vectors.array, flat)

    def vectors_of(self, rows: Any) -> np.ndarray:
        rows = np.asarray(rows, np.int64)
        return self.vectors.array[rows] if self.vectors else faiss_search.reconstruct(self.content, rows)

    def _scan(self, allowed: np.ndarray, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Exact search among some rows, so that even an approximate index finds k of them."""
        best = queries.new_empty(len(queries), 0).cpu(), torch.empty(len(queries), 0, dtype=torch.long)
        for start in range(0, len(allowed), SCANNED_AT_ONCE):
            block = allowed[start : start + SCANNED_AT_ONCE]
            scores, rows = ExactSearch(self.vectors_of(block))(queries, min(k, len(block)))
            best = merge_hits([best, (scores, torch.from_numpy(block)[rows])], k)
        return best

    def search_rows(
        self, queries: Tensor | np.ndarray, top_k: int, allowed: np.ndarray | None = None
    ) -> list[tuple[list[int], list[float]]]:
        require_count("top_k", top_k)
        matrix = torch.as_tensor(queries).detach().float().contiguous()
        if matrix.ndim != 2 or matrix.shape[1] != self.manifest.width:
            raise InputError(f"Queries must have the shape [n, {self.manifest.width}], not {list(matrix.shape)}.")
        if not matrix.isfinite().all():
            raise InputError("A query vector is not finite. The question encoder has diverged or overflowed.")
        if not len(matrix):
            return []
        search = self.search if allowed is None else functools.partial(self._scan, allowed)
        scores, rows = search(matrix, min(int(top_k), len(self)))
        return [(r[r >= 0].tolist(), s[r >= 0].tolist()) for r, s in zip(rows, scores, strict=True)]

    def files_in(self, folder: Path) -> dict[str, Path]:
        """Those of its files that are still somewhere in `folder`. A save there need not copy them."""
        return {
            path.name: path
            for path, then in self.mapped.items()
            if path.is_relative_to(folder.resolve())
            and stamp(path) == then
            and not path.is_symlink()
            and os.access(path, os.W_OK)
        }

    def save(self, folder: Path, files: Mapping[str, Path] | None = None, **manifest_changes: Any) -> None:
        """`files` names those of the index's files that exist already, and need only a link."""
        files = files or {}
        require_index_folder(folder)
        with staged(folder, replaces=[*INDEX_FILES, SOURCES_FILE]) as staging:
            if PASSAGES_FILE in files:
                link(files[PASSAGES_FILE], staging / PASSAGES_FILE)
            else:
                write_tables(staging / PASSAGES_FILE, [self.corpus.table], self.corpus.table.schema)
            if self.corpus.postings:
                write_postings(staging / KEYWORDS_FILE, self.corpus.digest, dict(self.corpus.postings))
            self.corpus.sources.save_paths(staging / SOURCES_FILE, self.corpus.digest)
            replace(self.manifest, **manifest_changes).save(staging)
            if self.vectors is None:
                faiss_search.save(self.content, staging / FAISS_FILE)
            elif VECTORS_FILE in files:
                link(files[VECTORS_FILE], staging / VECTORS_FILE)
            else:
                self.vectors.save(staging / VECTORS_FILE)


def require_index_folder(folder: Path) -> None:
    """Refuse to write over files that have an index's names but belong to something else."""
    if current(folder, MANIFEST_FILE).exists():
        try:
            Manifest.load(current(folder))
        except InputError as error:
            raise InputError(f"Will not overwrite {folder}. {error}") from None
    elif clashes := [name for name in (*INDEX_FILES, SOURCES_FILE) if (folder / name).exists()]:
        raise InputError(f"{folder} is not an index but holds {clashes[0]}, which would be overwritten.")
