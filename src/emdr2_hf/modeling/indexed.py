"""A model's index: building it, keeping it in step with the passage tower, saving and loading it."""

import json
import sys
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from emdr2_hf._files import PENDING, StrPath, current, finish_pending, read_json
from emdr2_hf.data.passages import load_passages, read_passages
from emdr2_hf.data.records import Source
from emdr2_hf.errors import IndexMismatchError, InputError
from emdr2_hf.hub.folders import hub_options
from emdr2_hf.hub.layout import CONFIG_FILE, INDEX_FOLDER, MODEL_INDEX_FILES, MODEL_MANIFEST
from emdr2_hf.hub.upload import Repository
from emdr2_hf.hub.vetting import require_self_contained
from emdr2_hf.index import editing
from emdr2_hf.index.build import build_index
from emdr2_hf.index.corpus import Corpus
from emdr2_hf.index.manifest import Manifest, corpus_digest
from emdr2_hf.index.passage_index import PassageIndex, require_index_folder
from emdr2_hf.modeling.lengths import Gauge, fitted
from emdr2_hf.modeling.retriever import EMDR2Retriever
from emdr2_hf.modeling.saving import SavedModel, holds_whole_model

_STALE = "The passage encoder has changed since the index was built, so retrieval is off. Call model.refresh_index()."


class IndexedModel(SavedModel):
    """A model with a `retriever` and, once passages are indexed or attached, an `index`."""

    retriever: EMDR2Retriever
    _index: PassageIndex | None = None
    _left_in: Path | None = None  # the folder that the model was loaded from without its index

    @property
    def index(self) -> PassageIndex | None:
        """The attached index. Assigning to it is `attach_index`, and assigning None detaches it."""
        return self._index

    @index.setter
    def index(self, index: Any) -> None:
        if index is None:
            self._index = self._left_in = None
        else:
            self.attach_index(index)

    def index_passages(
        self,
        source: Source,
        *,
        split: str | bool = "auto",
        path: StrPath | None = None,
        dtype: str = "float32",
        factory: str | None = None,
        search_parameters: str | None = None,
        backend: str | None = None,
    ) -> PassageIndex:
        """Embed the passages of `source` (see `load_passages`), and attach and return their index.

        Args:
            split: "auto" splits the documents that an encoder would cut; "never" or False splits nothing.
            path: build in this folder and not in memory. An interrupted build resumes when called again.
            dtype: "float32", or "float16" for half the size.
            factory: "hnsw", "ivfpq" or any faiss factory string, for approximate search.
            search_parameters: faiss's settings for such an index, such as "nprobe=64" or "efSearch=256".
            backend: the name of a plug-in that searches the stored vectors.
        """
        kind = {"dtype": dtype, "factory": factory, "search_parameters": search_parameters, "backend": backend}
        return self._build(self._corpus(load_passages(source), split), path, kind)

    def refresh_index(self, *, path: StrPath | None = None) -> PassageIndex:
        """Embed the indexed passages again with the present passage tower, in memory or into the folder `path`."""
        old = self._require_index()
        return self._build(old._corpus, path, old._manifest.kind)

    def add_passages(self, source: Source, *, split: str | bool = "auto") -> list[str]:
        """Embed and index further passages, and return their ids. Those without an id get unused numbers."""
        if self._index is None:
            return list(self.index_passages(source, split=split)._corpus.table["id"].to_pylist())
        passages = read_passages(source, editing.next_id(self._index))
        editing.require_new_ids(self._index, passages.data.table)
        new = self._corpus(passages, split)
        self._succeed(editing.with_passages(self._index, new, self.retriever._passage_encoder()))
        return list(new.table["id"].to_pylist())

    def remove_passages(self, ids: str | Iterable[str]) -> None:
        """Drop passages, text and vector, by their own ids or by their document's. The others keep their ids."""
        listed = [str(key) for key in ([ids] if isinstance(ids, str | int) else ids)]
        self._succeed(editing.without_passages(self._require_index(), listed))

    def attach_index(self, index: Any, *, passages: Source | None = None, accept_mismatch: bool = False) -> None:
        """Use a `PassageIndex`, another model's index, or the one in a folder or repository.

        Raises IndexMismatchError if another passage encoder made it, or if it does not hold `passages`.
        """
        index = _as_index(index)
        built, width = index._manifest, self.retriever._width
        rebuild = "Rebuild it with model.index_passages(...) or `emdr2 index`"
        accept = (
            "or use it as it is with attach_index(..., accept_mismatch=True), "
            "from_pretrained(..., accept_index_mismatch=True) or --accept-index-mismatch."
        )
        if built.width != width:
            raise IndexMismatchError(
                f"The index has vectors of width {built.width}, and this retriever {width}. {rebuild}."
            )
        if not accept_mismatch:
            if changed := self.retriever._differences(built.encoder):
                raise IndexMismatchError(
                    f"The index was made by another passage encoder (it differs in {', '.join(changed)}). "
                    f"{rebuild}, {accept}"
                )
            if passages is not None and not self._holds(index, load_passages(passages)):
                raise IndexMismatchError(f"The index holds other passages, or another order. {rebuild}, {accept}")
        self._index = index

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: StrPath,
        *args: Any,
        index: Any = None,
        accept_index_mismatch: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Load a saved model from a folder or a Hub repository, with its index if it has one.

        `index` attaches another one (see `attach_index`), and `index=False` none. Further keywords are those of
        transformers, and any setting of the config.
        """
        options = {key: value for key, value in hub_options(kwargs).items() if key != "revision"}  # the model's own
        given = index if index is None or index is False else _as_index(index, **options)
        return cls._load(pretrained_model_name_or_path, args, kwargs, {"index": given, "accept": accept_index_mismatch})

    def save_pretrained(
        self,
        save_directory: StrPath,
        is_main_process: bool = True,
        *,
        push_to_hub: bool = False,
        with_index: bool | None = None,
        **kwargs: Any,
    ) -> None:
        """Write one movable folder: weights, tokenizers, card, and the passages with their index.

        `with_index=False` leaves the passages out, and removes those of an earlier save. With `push_to_hub`, they are
        uploaded only if it is True. If the folder has changed since this model was loaded from it or saved to it,
        give `overwrite=True`.
        """
        self._save(Path(save_directory), is_main_process, push_to_hub, kwargs, {"with_index": with_index})
        if self._index:
            self._index._written.pop(Path(save_directory).resolve() / INDEX_FOLDER, None)

    def push_to_hub(self, repo_id: str, *, with_index: bool = False, **kwargs: Any) -> str:
        """Upload the model, and return the commit's URL. Passages leave the machine only if `with_index` is True."""
        return self._push(repo_id, kwargs, {"with_index": with_index})

    def _require_index(self) -> PassageIndex:
        if self._index is None:
            raise InputError(
                "This model has no index. Build one with model.index_passages(source) or `emdr2 index`, "
                "attach one with from_pretrained(..., index=...) or --index, or give answer() the passages."
            )
        return self._index

    def _index_is_stale(self) -> bool:
        return bool(self.retriever._differences(self._require_index()._manifest.encoder))

    def _gauges(self) -> list[Gauge]:
        raise NotImplementedError

    def _corpus(self, passages: Any, split: str | bool) -> Corpus:
        return Corpus(fitted(passages.data.table, self._gauges(), split))

    def _holds(self, index: PassageIndex, passages: Any) -> bool:
        """Whether the index was made from these passages, split or not."""
        digest = index._manifest.corpus
        return corpus_digest(passages.data.table) == digest or self._corpus(passages, "auto").digest == digest

    def _build(self, corpus: Corpus, path: StrPath | None, kind: dict[str, Any]) -> PassageIndex:
        folder = None if path is None else Path(path).resolve()
        if folder and folder.name == INDEX_FOLDER and holds_whole_model(folder.parent):
            self._prepare_build_in(folder.parent)
        index = self._succeed(build_index(corpus, self.retriever._passage_encoder(), path=folder, **kind))
        index._written |= {folder: index._manifest} if folder else {}
        return index

    def _prepare_build_in(self, root: Path) -> None:
        """A saved model's index is about to be replaced, and nothing else of it."""
        finish_pending(root, self._replaced_files(root, None))
        self._require_nothing_lost(root, {})
        saved = (read_json(root / CONFIG_FILE).get("retriever") or {}).get("passage_tower_digest")
        if saved and "weights" in self.retriever._differences({"weights": saved}):
            warnings.warn(
                f"The model in {root} has other weights, and will not open until this one is saved there. "
                "To replace both at once, build in memory or in another folder, and then save.",
                stacklevel=4,
            )

    def _succeed(self, index: PassageIndex) -> PassageIndex:
        """Attach an index that takes the present one's place."""
        index._written = dict(self._index._written if self._index else {})
        self._index = index
        return index

    def _is_own(self, folder: Path, name: str) -> bool:
        written = self._index._written.get(folder.resolve() / INDEX_FOLDER) if self._index else None
        return name == MODEL_MANIFEST and written is not None and written == Manifest.load(folder / INDEX_FOLDER)

    @classmethod
    def _downloaded(cls, index: Any = None, **extras: Any) -> tuple[str, ...]:
        return MODEL_INDEX_FILES if index is None else ()

    def _finish_loading(self, root: Path, folder: Path, index: Any = None, accept: bool = False, **extras: Any) -> None:
        if index is False:
            self._left_in = root.resolve()
        elif index is not None:
            self.attach_index(index, accept_mismatch=accept)
        elif (own := _own_index(folder)) is not None:
            stale = own._manifest.stale_for is not None and not self.retriever._differences(own._manifest.stale_for)
            self.attach_index(own, accept_mismatch=accept or stale)
            if stale:
                warnings.warn(_STALE, stacklevel=6)

    def _replaced_files(self, folder: Path, variant: str | None) -> list[str]:
        if (folder / INDEX_FOLDER).is_file():
            raise InputError(f"{folder / INDEX_FOLDER} is not an index, and saving the model there would replace it.")
        require_index_folder(current(folder) / INDEX_FOLDER)
        return [*super()._replaced_files(folder, variant), *MODEL_INDEX_FILES, f"{INDEX_FOLDER}/{PENDING}"]

    def _save_index(self, folder: Path, staging: Path, with_index: bool | None = None, **extras: Any) -> None:
        index = self._require_index() if with_index else self._index
        if index is None and with_index is None and self._left_in == folder.resolve():
            index = _own_index(folder)  # nobody asked to drop it
        # An index that was just built into the folder is in place already, and is not that of an earlier save.
        in_place = index and index._written.get(folder.resolve() / INDEX_FOLDER) == index._manifest
        if index is None or (with_index is False and not in_place):
            if (folder / MODEL_MANIFEST).exists():
                warnings.warn(f"This model is saved without an index, so the one in {folder} goes.", stacklevel=4)
            return
        saved, stale = (
            self.retriever._fingerprint(as_loaded=False),
            self.retriever._differences(index._manifest.encoder),
        )
        changes = {"stale_for": saved} if stale else {"encoder": saved, "stale_for": None}
        index._save(staging / INDEX_FOLDER, index._files_in(folder), **changes)
        if stale:
            warnings.warn(f"{_STALE} The saved index is marked as stale.", stacklevel=4)

    def _upload(self, repository: Repository, folder: Path, with_index: bool | None = None, **extras: Any) -> str:
        if with_index:
            return repository.upload(folder, [*self._uploaded(repository), *MODEL_INDEX_FILES])
        if self._index is not None:
            print("The passages and their index were not uploaded; with_index=True uploads them.", file=sys.stderr)
        earlier, saved = repository.read(MODEL_MANIFEST), self.retriever._fingerprint(as_loaded=False)
        if earlier is None or saved in map(json.loads(earlier).get, ("encoder", "stale_for")):
            return repository.upload(folder, self._uploaded(repository))
        url = repository.upload(folder, self._uploaded(repository), removed=MODEL_INDEX_FILES)
        warnings.warn(
            f"The index in {repository.name} did not fit the new weights, so the same commit removed it. It stays in "
            "the repository's history.",
            stacklevel=4,
        )
        return url


def _own_index(folder: Path) -> PassageIndex | None:
    require_self_contained(folder, [INDEX_FOLDER])
    if not any((folder / name).exists() for name in (*MODEL_INDEX_FILES, f"{INDEX_FOLDER}/{PENDING}")):
        return None
    return PassageIndex._open(folder / INDEX_FOLDER)


def _as_index(source: Any, **options: Any) -> PassageIndex:
    if isinstance(source, IndexedModel):
        return source._require_index()
    if isinstance(source, PassageIndex):
        return source
    if not isinstance(source, str | Path):
        raise InputError(
            f"An index is a PassageIndex, a model that has one, a folder or a repository, not {source!r:.60}."
        )
    return PassageIndex.from_pretrained(source, **options)
