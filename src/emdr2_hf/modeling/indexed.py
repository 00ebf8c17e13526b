"""A model's index: building it, keeping it in step with the passage tower, saving and loading it."""

import sys
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from emdr2_hf._files import StrPath, current
from emdr2_hf.data.passages import load_passages, read_passages
from emdr2_hf.data.records import Source
from emdr2_hf.errors import IndexMismatchError, InputError
from emdr2_hf.hub.folders import hub_options, local_folder
from emdr2_hf.hub.vetting import require_self_contained
from emdr2_hf.index import editing
from emdr2_hf.index.build import build_index
from emdr2_hf.index.corpus import Corpus
from emdr2_hf.index.manifest import corpus_digest
from emdr2_hf.index.passage_index import INDEX_FOLDER, PassageIndex, require_index_folder
from emdr2_hf.modeling.base import EMDR2PreTrainedModel
from emdr2_hf.modeling.lengths import Gauge, fitted
from emdr2_hf.modeling.retriever import EMDR2Retriever

_STALE = "The passage encoder has changed since the index was built, so retrieval is off. Call model.refresh_index()."


class IndexedModel(EMDR2PreTrainedModel):
    """A model with a `retriever` and, once passages are indexed or attached, an `index`."""

    retriever: EMDR2Retriever
    _index: PassageIndex | None = None

    @property
    def index(self) -> PassageIndex | None:
        """The attached index. Assigning to it is `attach_index`, and assigning None detaches it."""
        return self._index

    @index.setter
    def index(self, index: Any) -> None:
        if index is None:
            self._index = None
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
        self._index = build_index(
            self._corpus(load_passages(source), split),
            self.retriever._passage_encoder(),
            path=None if path is None else Path(path),
            dtype=dtype,
            factory=factory,
            search_parameters=search_parameters,
            backend=backend,
        )
        return self._index

    def refresh_index(self, *, path: StrPath | None = None) -> PassageIndex:
        """Embed the indexed passages again with the present passage tower, in memory or into the folder `path`."""
        old, folder = self._require_index(), None if path is None else Path(path)
        self._index = build_index(old._corpus, self.retriever._passage_encoder(), path=folder, **old._manifest.kind)
        return self._index

    def add_passages(self, source: Source, *, split: str | bool = "auto") -> list[str]:
        """Embed and index further passages, and return their ids. Those without an id get unused numbers."""
        if self._index is None:
            return list(self.index_passages(source, split=split)._corpus.table["id"].to_pylist())
        passages = read_passages(source, editing.next_id(self._index))
        editing.require_new_ids(self._index, passages.data.table)
        new = self._corpus(passages, split)
        self._index = editing.with_passages(self._index, new, self.retriever._passage_encoder())
        return list(new.table["id"].to_pylist())

    def remove_passages(self, ids: str | Iterable[str]) -> None:
        """Drop passages, text and vector, by their own ids or by their document's. The others keep their ids."""
        listed = [str(key) for key in ([ids] if isinstance(ids, str | int) else ids)]
        self._index = editing.without_passages(self._require_index(), listed)

    def attach_index(self, index: Any, *, passages: Source | None = None, accept_mismatch: bool = False) -> None:
        """Use a `PassageIndex`, another model's index, or the one in a folder or repository.

        Raises IndexMismatchError if another passage encoder made it, or if it does not hold `passages`.
        """
        index = _as_index(index)
        built, width = index._manifest, self.retriever.passage_tower.config.hidden_size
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
            if changed := [
                key for key, value in self.retriever._fingerprint().items() if built.encoder.get(key) != value
            ]:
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
        source, options = pretrained_model_name_or_path, hub_options(kwargs)
        loaded = super().from_pretrained(source, *args, **kwargs)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        if index is None:
            root = local_folder(source, [f"{INDEX_FOLDER}/*"], kwargs.get("subfolder", ""), **options)
            if (folder := current(root, INDEX_FOLDER)).is_dir():
                require_self_contained(root, [INDEX_FOLDER])
                own = PassageIndex._open(folder)
                stale = (
                    own._manifest.stale_for is not None and own._manifest.stale_for == model.retriever._fingerprint()
                )
                model.attach_index(own, accept_mismatch=accept_index_mismatch or stale)
                if stale:
                    warnings.warn(_STALE, stacklevel=2)
        elif index is not False:
            options.pop("revision", None)  # it names a commit of the model's repository
            model.attach_index(_as_index(index, **options), accept_mismatch=accept_index_mismatch)
        return loaded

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

        `with_index=False` leaves the passages out. With `push_to_hub`, they are uploaded only if it is True.
        """
        self._save(Path(save_directory), is_main_process, push_to_hub, kwargs, {"with_index": with_index})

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
        return self._require_index()._manifest.encoder != self.retriever._fingerprint()

    def _gauges(self) -> list[Gauge]:
        raise NotImplementedError

    def _corpus(self, passages: Any, split: str | bool) -> Corpus:
        return Corpus(fitted(passages.data.table, self._gauges(), split))

    def _holds(self, index: PassageIndex, passages: Any) -> bool:
        """Whether the index was made from these passages, split or not."""
        digest = index._manifest.corpus
        return corpus_digest(passages.data.table) == digest or self._corpus(passages, "auto").digest == digest

    def _replaced_entries(self, folder: Path) -> tuple[str, ...]:
        target = folder / INDEX_FOLDER
        if (
            target.exists()
            and not current(target, "index.json").exists()
            and (target.is_file() or any(target.iterdir()))
        ):
            raise InputError(f"{target} is not an index, and saving the model there would replace it.")
        require_index_folder(target)
        return super()._replaced_entries(folder)

    def _uploaded_patterns(self, with_index: bool | None = None, **extras: Any) -> tuple[str, ...]:
        if self._index is not None and not with_index:
            print("The passages and their index were not uploaded; with_index=True uploads them.", file=sys.stderr)
        return (*super()._uploaded_patterns(), *([f"{INDEX_FOLDER}/*"] if with_index else []))

    def _save_extras(self, folder: Path, with_index: bool | None = None, **extras: Any) -> None:
        if with_index is False or (self._index is None and not with_index):
            return
        index, saved = self._require_index(), self.retriever._fingerprint(as_loaded=False)
        if not self._index_is_stale():
            index._save(folder / INDEX_FOLDER, encoder=saved, stale_for=None)
            return
        index._save(folder / INDEX_FOLDER, stale_for=saved)
        warnings.warn(f"{_STALE} The saved index is marked as stale.", stacklevel=5)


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
