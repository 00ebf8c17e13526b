"""Passages with their vectors."""

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from emdr2_hf._files import StrPath, reading, staged
from emdr2_hf.data.tables import as_dataset, no_progress_bars, read_table, write_tables
from emdr2_hf.errors import IndexMismatchError, InputError, require_count
from emdr2_hf.hub.folders import local_folder
from emdr2_hf.index import faiss_search
from emdr2_hf.index.manifest import FAISS_FILE, MANIFEST_FILE, PASSAGES_FILE, VECTORS_FILE, Manifest, corpus_digest
from emdr2_hf.index.search import ApproximateSearch, ExactSearch
from emdr2_hf.index.vectors import Vectors
from emdr2_hf.outputs import Passage

INDEX_FOLDER = "index"
_FILES = [MANIFEST_FILE, PASSAGES_FILE, VECTORS_FILE, FAISS_FILE]


class PassageIndex:
    """Passages, searchable by inner product. Get one from `EMDR2ForOpenQA.index_passages` or `from_pretrained`."""

    def __init__(self, passages: pa.Table, manifest: Manifest, store: Any) -> None:
        """Internal. `store` is the `Vectors` of an exact index, or an approximate faiss index."""
        self._passages = passages
        self._manifest = manifest
        self._vectors = store if isinstance(store, Vectors) else None
        self._search = ExactSearch(store) if isinstance(store, Vectors) else ApproximateSearch(store)

    def __len__(self) -> int:
        return self._manifest.count

    def __repr__(self) -> str:
        manifest = self._manifest
        kind = f"{manifest.factory}, recall {manifest.recall:.2f}" if manifest.factory else f"exact, {manifest.dtype}"
        return f"PassageIndex({manifest.count:,} passages, width {manifest.width}, {kind})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "PassageIndex":
        return self  # an index never changes, so copies of a model share it

    @property
    def recall(self) -> float:
        """The share of exact search's ten best hits that this index finds, as measured when it was built."""
        return 1.0 if self._manifest.recall is None else self._manifest.recall

    @functools.cached_property
    def dataset(self) -> datasets.Dataset:
        """The passages, with the faiss index named `embeddings` if faiss is installed. Nothing is copied.

        An exact index also has the `embeddings` column. An approximate one does not keep the full vectors.
        """
        table = self._passages.append_column("embeddings", self._vectors.column()) if self._vectors else self._passages
        dataset = as_dataset(table)
        if faiss_search.available():
            nothing = np.empty((0, self._manifest.width), np.float32)
            with no_progress_bars():
                dataset.add_faiss_index_from_external_arrays(
                    nothing, "embeddings", custom_index=self._search.faiss_index
                )
        return dataset

    def search(self, queries: Tensor | np.ndarray, top_k: int) -> list[list[Passage]]:
        """The best passages for each row of `queries`, best first. A small corpus gives fewer than `top_k`."""
        return [self._fetch(rows, scores) for rows, scores in self._search_rows(queries, top_k)]

    def save_pretrained(self, folder: StrPath) -> None:
        """Write the index alone, so that several models can share it."""
        self._save(Path(folder))

    @classmethod
    def from_pretrained(cls, source: StrPath, *, subfolder: str = "", **hub_options: Any) -> "PassageIndex":
        """Open a saved index, or the index of a saved model. Passages and exact vectors are memory-mapped."""
        patterns = [*_FILES, f"{INDEX_FOLDER}/*"]
        folder = local_folder(source, patterns, subfolder, **hub_options)
        if not (folder / MANIFEST_FILE).exists() and (folder / INDEX_FOLDER).is_dir():
            folder /= INDEX_FOLDER
        manifest = Manifest.load(folder)
        with reading(folder / PASSAGES_FILE):
            passages = read_table(folder / PASSAGES_FILE)
            digest = corpus_digest(passages)
        if digest != manifest.corpus:
            raise IndexMismatchError(
                f"{folder / PASSAGES_FILE} does not hold the passages, in order, that the vectors were made from. "
                "Restore the file, or rebuild the index with index_passages(...) or `emdr2 index`."
            )
        if manifest.factory is None:
            return cls(passages, manifest, Vectors.open(folder / VECTORS_FILE, manifest.shape, manifest.dtype))
        index = faiss_search.load(folder / FAISS_FILE)
        if (index.ntotal, index.d) != manifest.shape:
            raise IndexMismatchError(
                f"{folder / FAISS_FILE} belongs to another index. Restore it, or rebuild the index."
            )
        if manifest.search_parameters:
            faiss_search.set_parameters(index, manifest.search_parameters)
        return cls(passages, manifest, index)

    def _search_rows(self, queries: Tensor | np.ndarray, top_k: int) -> list[tuple[list[int], list[float]]]:
        require_count("top_k", top_k)
        matrix = torch.as_tensor(queries).detach().float().contiguous()
        if matrix.ndim != 2 or matrix.shape[1] != self._manifest.width:
            raise InputError(f"Queries must have the shape [n, {self._manifest.width}], not {list(matrix.shape)}.")
        if not matrix.isfinite().all():
            raise InputError("A query vector is not finite. The question encoder has diverged or overflowed.")
        if not len(matrix):
            return []
        scores, rows = self._search(matrix, min(int(top_k), len(self)))
        return [(r[r >= 0].tolist(), s[r >= 0].tolist()) for r, s in zip(rows, scores, strict=True)]

    @functools.cached_property
    def _rows(self) -> datasets.Dataset:
        return as_dataset(self._passages)

    def _fetch(self, rows: list[int], scores: list[float]) -> list[Passage]:
        records = self._rows.data.fast_gather(rows).to_pylist() if rows else []
        return [
            Passage(id=row.pop("id"), title=row.pop("title"), text=row.pop("text"), score=score, metadata=row)
            for row, score in zip(records, scores, strict=True)
        ]

    def _save(self, folder: Path, vectors_file: Path | None = None, **manifest_changes: Any) -> None:
        """`vectors_file`, if given, already holds the vectors and is moved into place."""
        require_index_folder(folder)
        with staged(folder, replaces=_FILES) as staging:
            write_tables(staging / PASSAGES_FILE, [self._passages], self._passages.schema)
            replace(self._manifest, **manifest_changes).save(staging)
            if self._vectors is None:
                faiss_search.save(self._search.faiss_index, staging / FAISS_FILE)
            elif vectors_file is None:
                self._vectors.save(staging / VECTORS_FILE)
            else:
                vectors_file.rename(staging / VECTORS_FILE)


def require_index_folder(folder: Path) -> None:
    """Refuse to write over files that have an index's names but belong to something else."""
    if (folder / MANIFEST_FILE).exists():
        try:
            Manifest.load(folder)
        except InputError as error:
            raise InputError(f"Will not overwrite {folder}. {error}") from None
    elif clashes := [name for name in _FILES if (folder / name).exists()]:
        raise InputError(f"{folder} is not an index but holds {clashes[0]}, which would be overwritten.")
