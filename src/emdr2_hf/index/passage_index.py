"""Passages with their vectors."""

import functools
import os
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
from torch import Tensor

from emdr2_hf._files import StrPath, current, link, read_whole, reading, staged, stamp
from emdr2_hf._words import counted
from emdr2_hf.data.tables import as_dataset, no_progress_bars, read_table, write_tables
from emdr2_hf.errors import IndexMismatchError, InputError, require_count
from emdr2_hf.hub.folders import local_folder
from emdr2_hf.hub.layout import (
    FAISS_FILE,
    INDEX_FILES,
    INDEX_FOLDER,
    MANIFEST_FILE,
    MODEL_INDEX_FILES,
    MODEL_MANIFEST,
    PASSAGES_FILE,
    VECTORS_FILE,
)
from emdr2_hf.hub.upload import Repository
from emdr2_hf.hub.vetting import require_self_contained
from emdr2_hf.index import faiss_search
from emdr2_hf.index.corpus import Corpus
from emdr2_hf.index.manifest import Manifest
from emdr2_hf.index.search import ExactSearch, FaissSearch, Search, merge_hits, search_backends
from emdr2_hf.index.vectors import Vectors
from emdr2_hf.outputs import Passage

SCANNED_AT_ONCE = 16_384


class PassageIndex:
    """Passages, searchable by inner product. Get one from `EMDR2ForOpenQA.index_passages` or `from_pretrained`."""

    def __init__(self, corpus: Corpus, manifest: Manifest, store: Any) -> None:
        """Internal. `store` is the `Vectors` of an exact index, or an approximate faiss index."""
        self._corpus = corpus
        self._manifest = manifest
        self._vectors = store if isinstance(store, Vectors) else None
        self._store = store
        self._mapped: dict[Path, tuple[int, int] | None] = {}  # the files that it was opened from, with their stamps
        # The manifests that it, or an index that it was edited from, wrote by itself and not with a model's save.
        self._written: dict[Path, Manifest] = {}

    def __len__(self) -> int:
        return self._manifest.count

    def __repr__(self) -> str:
        manifest = self._manifest
        kind = f"{manifest.factory}, recall {manifest.recall:.2f}" if manifest.factory else f"exact, {manifest.dtype}"
        return f"PassageIndex({counted(manifest.count, 'passage')}, width {manifest.width}, {kind})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "PassageIndex":
        return self  # an index never changes, so copies of a model share it

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._corpus, self._manifest, self._store)

    @property
    def recall(self) -> float:
        """The share of exact search's ten best hits that this index finds, as measured when it was built."""
        return 1.0 if self._manifest.recall is None else self._manifest.recall

    @functools.cached_property
    def dataset(self) -> datasets.Dataset:
        """The passages, with the faiss index named `embeddings` if faiss is installed. Nothing is copied.

        An exact index also has the `embeddings` column. An approximate one does not keep the full vectors.
        """
        table = self._corpus.table
        dataset = as_dataset(table.append_column("embeddings", self._vectors.column()) if self._vectors else table)
        if self._faiss_index is not None:
            nothing = np.empty((0, self._manifest.width), np.float32)
            with no_progress_bars():
                dataset.add_faiss_index_from_external_arrays(nothing, "embeddings", custom_index=self._faiss_index)
        return dataset

    def search(
        self, queries: Tensor | np.ndarray, top_k: int, *, where: Mapping[str, Any] | None = None
    ) -> list[list[Passage]]:
        """The best passages for each row of `queries`, best first. If fewer than `top_k` match, there are fewer."""
        allowed = None if where is None else self._corpus.matching(where)
        return [self._corpus.fetch(*hits) for hits in self._search_rows(queries, top_k, allowed)]

    def save_pretrained(self, folder: StrPath) -> None:
        """Write the index alone, so that several models can share it."""
        self._save(Path(folder))
        self._written[Path(folder).resolve()] = self._manifest

    @classmethod
    def from_pretrained(cls, source: StrPath, *, subfolder: str = "", **hub_options: Any) -> "PassageIndex":
        """Open a saved index, or the index of a saved model. Passages and exact vectors are memory-mapped."""

        def read(folder: Path) -> "PassageIndex":
            of_model = not (folder / MANIFEST_FILE).exists() and (folder / INDEX_FOLDER).is_dir()
            return cls._open(folder / INDEX_FOLDER if of_model else folder)

        root = local_folder(source, [*INDEX_FILES, *MODEL_INDEX_FILES], subfolder, **hub_options)
        return read_whole(root, [MANIFEST_FILE, MODEL_MANIFEST], read)

    def push_to_hub(self, repo_id: str, **options: Any) -> str:
        """Upload the passages and their vectors, and return the commit's URL. Options are those of a model's push."""
        repository = Repository(repo_id, **options)
        with tempfile.TemporaryDirectory() as folder:
            self._save(Path(folder))
            return repository.upload(Path(folder), INDEX_FILES)

    @classmethod
    def _open(cls, folder: Path, corpus: Corpus | None = None) -> "PassageIndex":
        """`corpus` saves reading the folder's passages again."""
        folder = current(folder)
        require_self_contained(folder, INDEX_FILES)
        manifest = Manifest.load(folder)
        with reading(folder / PASSAGES_FILE):
            corpus = corpus or Corpus(read_table(folder / PASSAGES_FILE))
            digest = corpus.digest
        if digest != manifest.corpus:
            raise IndexMismatchError(
                f"{folder / PASSAGES_FILE} does not hold the passages, in order, that the vectors were made from. "
                "Restore the file, or rebuild the index with index_passages(...) or `emdr2 index`."
            )
        if manifest.factory is None:
            exact = cls(corpus, manifest, Vectors.open(folder / VECTORS_FILE, manifest.shape, manifest.dtype))
            exact._mapped = {folder.resolve() / name: stamp(folder / name) for name in (PASSAGES_FILE, VECTORS_FILE)}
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
    def _faiss_index(self) -> Any:
        if self._vectors is None:
            return self._store
        return faiss_search.flat_view(self._vectors) if faiss_search.available() else None

    @functools.cached_property
    def _search(self) -> Search:
        if self._vectors is None:
            return FaissSearch(self._store)
        if self._manifest.backend:
            return search_backends.get(self._manifest.backend)(self._vectors.array)
        flat = None if faiss_search.shares_badly() else self._faiss_index
        return ExactSearch(self._vectors.array, flat)

    def _vectors_of(self, rows: Any) -> np.ndarray:
        rows = np.asarray(rows, np.int64)
        return self._vectors.array[rows] if self._vectors else faiss_search.reconstruct(self._store, rows)

    def _scan(self, allowed: np.ndarray, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Exact search among some rows, so that even an approximate index finds k of them."""
        best = queries.new_empty(len(queries), 0).cpu(), torch.empty(len(queries), 0, dtype=torch.long)
        for start in range(0, len(allowed), SCANNED_AT_ONCE):
            block = allowed[start : start + SCANNED_AT_ONCE]
            scores, rows = ExactSearch(self._vectors_of(block))(queries, min(k, len(block)))
            best = merge_hits([best, (scores, torch.from_numpy(block)[rows])], k)
        return best

    def _search_rows(
        self, queries: Tensor | np.ndarray, top_k: int, allowed: np.ndarray | None = None
    ) -> list[tuple[list[int], list[float]]]:
        require_count("top_k", top_k)
        matrix = torch.as_tensor(queries).detach().float().contiguous()
        if matrix.ndim != 2 or matrix.shape[1] != self._manifest.width:
            raise InputError(f"Queries must have the shape [n, {self._manifest.width}], not {list(matrix.shape)}.")
        if not matrix.isfinite().all():
            raise InputError("A query vector is not finite. The question encoder has diverged or overflowed.")
        if not len(matrix):
            return []
        search = self._search if allowed is None else functools.partial(self._scan, allowed)
        scores, rows = search(matrix, min(int(top_k), len(self)))
        return [(r[r >= 0].tolist(), s[r >= 0].tolist()) for r, s in zip(rows, scores, strict=True)]

    def _files_in(self, folder: Path) -> dict[str, Path]:
        """Those of its files that are still somewhere in `folder`. A save there need not copy them."""
        return {
            path.name: path
            for path, then in self._mapped.items()
            if path.is_relative_to(folder.resolve())
            and stamp(path) == then
            and not path.is_symlink()
            and os.access(path, os.W_OK)
        }

    def _save(self, folder: Path, files: Mapping[str, Path] | None = None, **manifest_changes: Any) -> None:
        """`files` names those of the index's files that exist already, and need only a link."""
        files = files or {}
        require_index_folder(folder)
        with staged(folder, replaces=INDEX_FILES) as staging:
            if PASSAGES_FILE in files:
                link(files[PASSAGES_FILE], staging / PASSAGES_FILE)
            else:
                write_tables(staging / PASSAGES_FILE, [self._corpus.table], self._corpus.table.schema)
            replace(self._manifest, **manifest_changes).save(staging)
            if self._vectors is None:
                faiss_search.save(self._store, staging / FAISS_FILE)
            elif VECTORS_FILE in files:
                link(files[VECTORS_FILE], staging / VECTORS_FILE)
            else:
                self._vectors.save(staging / VECTORS_FILE)


def require_index_folder(folder: Path) -> None:
    """Refuse to write over files that have an index's names but belong to something else."""
    if current(folder, MANIFEST_FILE).exists():
        try:
            Manifest.load(current(folder))
        except InputError as error:
            raise InputError(f"Will not overwrite {folder}. {error}") from None
    elif clashes := [name for name in INDEX_FILES if (folder / name).exists()]:
        raise InputError(f"{folder} is not an index but holds {clashes[0]}, which would be overwritten.")
