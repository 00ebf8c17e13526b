"""Passages with their vectors."""

import functools
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import datasets
import numpy as np
from torch import Tensor

from emdr2_hf._files import StrPath, read_whole
from emdr2_hf._words import counted
from emdr2_hf.data.tables import as_dataset, no_progress_bars
from emdr2_hf.hub.folders import local_folder
from emdr2_hf.hub.layout import INDEX_FILES, INDEX_FOLDER, MANIFEST_FILE, MODEL_INDEX_FILES, MODEL_MANIFEST
from emdr2_hf.hub.upload import Repository
from emdr2_hf.index.store import IndexStore
from emdr2_hf.outputs import Passage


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
        store, table = self.store, self.store.corpus.table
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
        self.store.save(Path(folder))
        self.store.written[Path(folder).resolve()] = self.store.manifest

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
        return cls(read_whole(root, [MANIFEST_FILE, MODEL_MANIFEST], read))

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
