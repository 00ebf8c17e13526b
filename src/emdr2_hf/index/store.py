"""An index: its passages and vectors, their files, and the public view of them."""

import functools
import tempfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
from torch import Tensor

from emdr2_hf.core.errors import IndexMismatchError, InputError
from emdr2_hf.core.outputs import Passage
from emdr2_hf.core.validation import require_count
from emdr2_hf.core.words import counted
from emdr2_hf.data.tables.arrow import as_dataset, no_progress_bars, write_tables
from emdr2_hf.index import faiss_search
from emdr2_hf.index.bm25 import read_postings, write_postings
from emdr2_hf.index.corpus import Corpus
from emdr2_hf.index.search import ExactSearch, FaissSearch, Search, merge_hits, search_backends
from emdr2_hf.index.vectors import Vectors
from emdr2_hf.storage.files import StrPath, json_bytes, link, read_json, reading, require_format
from emdr2_hf.storage.folders import (
    FAISS_FILE,
    INDEX_FILES,
    INDEX_FOLDER,
    KEYWORDS_FILE,
    MANIFEST_FILE,
    MODEL_INDEX_FILES,
    PASSAGES_FILE,
    SOURCES_FILE,
    VECTORS_FILE,
    SavedFolder,
    Version,
    current,
)
from emdr2_hf.storage.hub import Repository, local_folder
from emdr2_hf.storage.vetting import require_self_contained

# What an index records about itself, and the fingerprints that tie it to an encoder and a corpus.


FORMAT_VERSION = 3


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The content of index.json."""

    format_version: int = FORMAT_VERSION
    count: int
    width: int
    dtype: str
    corpus: str  # digest of the ordered passages
    encoder: dict[str, Any]  # digests of the passage tower and its tokenizer, and its text settings
    stale_for: dict[str, Any] | None = None  # the encoder that this index was saved with, if that is another one
    factory: str | None = None
    search_parameters: str | None = None
    recall: float | None = None
    backend: str | None = None
    next_id: int = 0  # no passage, present or removed, has had a whole number this high as its id
    columns: list[str] | None = field(default=None, compare=False)  # of the passages
    splitting: dict[str, Any] | None = field(default=None, compare=False)  # as in `Corpus`

    @property
    def shape(self) -> tuple[int, int]:
        return self.count, self.width

    @property
    def kind(self) -> dict[str, Any]:
        """The options of `build_index` that give another index like this one."""
        return {name: getattr(self, name) for name in ("dtype", "factory", "search_parameters", "backend", "next_id")}

    @property
    def content(self) -> bytes:
        return json_bytes(asdict(self))

    def save(self, folder: Path) -> None:
        (folder / MANIFEST_FILE).write_bytes(self.content)

    @classmethod
    def load(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST_FILE
        fields = read_json(path)
        with reading(path):
            require_format(str(path), fields.get("format_version"), FORMAT_VERSION)
            return replace(cls(**fields), format_version=FORMAT_VERSION)


# An index as the package itself uses it: rows, vectors and files.


SCANNED_AT_ONCE = 16_384


class IndexStore:
    """It never changes. `content` is the `Vectors` of an exact index, or an approximate faiss index."""

    def __init__(self, corpus: Corpus, manifest: Manifest, content: Any) -> None:
        self.corpus = corpus
        self.manifest = manifest
        self.vectors = content if isinstance(content, Vectors) else None
        self.content = content
        self.opened_from: Version | None = None  # the folder whose files it has mapped
        # The folders that it, or an index that it was edited from, was saved to by itself, and not with a model.
        self.saved_alone: dict[Path, Version] = {}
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
            exact.opened_from = SavedFolder(folder).version()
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
        return self.opened_from.intact_files(folder, [PASSAGES_FILE, VECTORS_FILE]) if self.opened_from else {}

    def is_saved_alone_in(self, folder: Path) -> bool:
        """Whether this very index was built or saved there."""
        version = self.saved_alone.get(folder.resolve())
        return version is not None and version.records[folder.resolve() / MANIFEST_FILE] == self.manifest.content

    def save(self, folder: Path, files: Mapping[str, Path] | None = None, **manifest_changes: Any) -> Version:
        """`files` names those of the index's files that exist already, and need only a link."""
        require_index_folder(folder)
        with SavedFolder(folder).commit(replaces=[*INDEX_FILES, SOURCES_FILE]) as draft:
            for name, path in (files or {}).items():
                if name == PASSAGES_FILE or self.vectors is not None:
                    link(path, draft.path / name)
            self._write_the_rest(draft.path)
            replace(self.manifest, **manifest_changes).save(draft.path)
        return draft.version

    def _write_the_rest(self, folder: Path) -> None:
        corpus = self.corpus
        if not (folder / PASSAGES_FILE).exists():
            write_tables(folder / PASSAGES_FILE, [corpus.table], corpus.table.schema)
        if corpus.postings:
            write_postings(folder / KEYWORDS_FILE, corpus.digest, dict(corpus.postings))
        corpus.sources.save_paths(folder / SOURCES_FILE, corpus.digest)
        if self.vectors is None:
            faiss_search.save(self.content, folder / FAISS_FILE)
        elif not (folder / VECTORS_FILE).exists():
            self.vectors.save(folder / VECTORS_FILE)


def require_index_folder(folder: Path) -> None:
    """Refuse to write over files that have an index's names but belong to something else."""
    if current(folder, MANIFEST_FILE).exists():
        try:
            Manifest.load(current(folder))
        except InputError as error:
            raise InputError(f"Will not overwrite {folder}. {error}") from None
        return
    for name in (*INDEX_FILES, SOURCES_FILE):
        if (folder / name).exists():
            raise InputError(f"{folder} is not an index but holds {name}, which would be overwritten.")


# The public view.


class PassageIndex:
    """Passages, searchable by inner product. Get one from `EMDR2ForOpenQA.index_passages` or `from_pretrained`."""

    def __init__(self, store: IndexStore) -> None:
        self.store = store

    def __len__(self) -> int:
        return len(self.store)

    def __repr__(self) -> str:
        manifest = self.store.manifest
        kind = f"{manifest.factory}, recall {manifest.recall:.2f}" if manifest.factory else f"exact, {manifest.dtype}"
        return f"PassageIndex({counted(manifest.count, 'passage')}, width {manifest.width}, {kind})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "PassageIndex":
        return self  # an index never changes, so copies of a model share it

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.store,)

    @property
    def recall(self) -> float:
        """The share of exact search's ten best hits that this index finds, as measured when it was built."""
        return 1.0 if self.store.manifest.recall is None else self.store.manifest.recall

    @functools.cached_property
    def dataset(self) -> datasets.Dataset:
        """The passages, with the faiss index named `embeddings` if faiss is installed. Nothing is copied.

        An exact index also has the `embeddings` column. An approximate one does not keep the full vectors.
        """
        store = self.store
        table = self.store.corpus.table
        dataset = as_dataset(table.append_column("embeddings", store.vectors.column()) if store.vectors else table)
        if store.faiss_index is not None:
            nothing = np.empty((0, store.manifest.width), np.float32)
            with no_progress_bars():
                dataset.add_faiss_index_from_external_arrays(nothing, "embeddings", custom_index=store.faiss_index)
        return dataset

    def search(
        self, queries: Tensor | np.ndarray, top_k: int, *, where: Mapping[str, Any] | None = None
    ) -> list[list[Passage]]:
        """Find passages by their vectors alone.

        Args:
            queries: vectors of [questions, width].
            top_k: how many passages to find for each. If fewer match, there are fewer.
            where: maps columns of the passages to the value, or values, to keep.

        Returns:
            A list of passages for each query, best first.

        Example:
            >>> hits = model.index.search(model.retriever.embed_questions("Who approves refunds?"), 3)
        """
        allowed = None if where is None else self.store.corpus.matching(where)
        return [self.store.corpus.fetch(*hits) for hits in self.store.search_rows(queries, top_k, allowed)]

    def save_pretrained(self, folder: StrPath) -> None:
        """Write the index alone, so that several models can share it.

        Args:
            folder: it may be new, or hold an earlier index.

        Example:
            >>> model.index.save_pretrained("handbook-index")
        """
        self.store.saved_alone[Path(folder).resolve()] = self.store.save(Path(folder))

    @classmethod
    def from_pretrained(cls, source: StrPath, *, subfolder: str = "", **hub_options: Any) -> "PassageIndex":
        """Open a saved index, or the index of a saved model.

        Args:
            source: a folder or a Hub repository.
            subfolder: where in it the index or the model is.
            **hub_options: `revision`, `token`, `cache_dir`, `local_files_only` and `force_download`.

        Returns:
            The index, with its passages and exact vectors memory-mapped.

        Example:
            >>> index = PassageIndex.from_pretrained("handbook-qa")
        """

        def read(folder: Path) -> IndexStore:
            of_model = not (folder / MANIFEST_FILE).exists() and (folder / INDEX_FOLDER).is_dir()
            return IndexStore.open(folder / INDEX_FOLDER if of_model else folder)

        root = local_folder(source, [*INDEX_FILES, *MODEL_INDEX_FILES], subfolder, **hub_options)
        store, _ = SavedFolder(root).open(read)
        return cls(store)

    def push_to_hub(self, repo_id: str, **options: Any) -> str:
        """Upload the passages and their vectors.

        Args:
            repo_id: the repository. A new one is private, unless `private` is False.
            **options: those of a model's `push_to_hub`.

        Returns:
            The commit's URL.

        Example:
            >>> url = model.index.push_to_hub("me/handbook-index", private=True)
        """
        repository = Repository(repo_id, True, **options)
        with tempfile.TemporaryDirectory() as folder:
            self.store.save(Path(folder))
            return repository.upload(Path(folder), INDEX_FILES)
