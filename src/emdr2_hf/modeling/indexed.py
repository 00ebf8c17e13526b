"""A model's index: building it, editing it, and keeping it in step with the passage tower."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset

from emdr2_hf.core.errors import IndexMismatchError, InputError, warn
from emdr2_hf.data.passages import Loaded, Origin, load_passages, read_passages
from emdr2_hf.data.records import Source
from emdr2_hf.index import editing
from emdr2_hf.index.build import PassageEncoder, build_index
from emdr2_hf.index.corpus import Corpus, corpus_digest
from emdr2_hf.index.matching import Changes, differences, same_passages, touched_documents
from emdr2_hf.index.store import IndexStore, PassageIndex
from emdr2_hf.index.sync import Draft, Request
from emdr2_hf.modeling.base import EMDR2PreTrainedModel
from emdr2_hf.modeling.configuration import vector_width
from emdr2_hf.modeling.loading import load_model
from emdr2_hf.modeling.parts import Fingerprint, length_limits, passage_encoder, require_index
from emdr2_hf.modeling.retriever import EMDR2Retriever
from emdr2_hf.modeling.saving import before_building_in, push_model, save_model
from emdr2_hf.processing.lengths import Splitter, split_to_fit, way_of_splitting
from emdr2_hf.ranking.terms import keywords_in_use
from emdr2_hf.readers.language import language_advice
from emdr2_hf.storage.files import StrPath
from emdr2_hf.storage.hub import hub_options

_SHARE_OF_A_NEW_LANGUAGE = 0.1  # of the passages; a smaller update is not looked at for one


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
            self._index = self.history.index_left_in = None
        else:
            self.attach_index(index)

    def index_passages(
        self,
        source: Source | Loaded,
        *,
        split: str | bool = "auto",
        path: StrPath | None = None,
        dtype: str = "float32",
        factory: str | None = None,
        search_parameters: str | None = None,
        backend: str | None = None,
        columns: Mapping[str, str] | None = None,
        exclude: Iterable[str] = (),
        strict: bool = False,
    ) -> PassageIndex:
        """Embed passages, and attach their index. It remembers the source, and how that was read.

        Args:
            source: whatever `load_passages` takes.
            split: "auto" cuts documents into sections, and splits what an encoder would cut. "never" or False
                splits nothing.
            path: build in this folder and not in memory. An interrupted build resumes when called again.
            dtype: "float32", or "float16" for half the size.
            factory: "hnsw", "ivfpq" or any faiss factory string, for approximate search.
            search_parameters: faiss's settings for such an index, such as "nprobe=64" or "efSearch=256".
            backend: the name of a plug-in that searches the stored vectors.
            columns: as in `load_passages`.
            exclude: as in `load_passages`.
            strict: as in `load_passages`.

        Returns:
            The index.

        Example:
            >>> index = model.index_passages("handbook/")
        """
        kind = {"dtype": dtype, "factory": factory, "search_parameters": search_parameters, "backend": backend}
        if not isinstance(source, Loaded):
            source = read_passages(source, Origin.of(source, columns, exclude)).reported(strict)
        return self._build(self._corpus(source.table, split, source.origin), path, kind)

    def refresh_index(self, *, path: StrPath | None = None) -> PassageIndex:
        """Embed the indexed passages again, with the passage tower as it is now.

        Args:
            path: build in this folder and not in memory.

        Returns:
            The new index.

        Example:
            >>> index = model.refresh_index()
        """
        old = require_index(self)
        return self._build(old.corpus, path, old.manifest.kind)

    def add_passages(self, source: Source, *, split: str | bool = "auto") -> list[str]:
        """Embed and index further passages.

        Args:
            source: whatever `load_passages` takes. Passages without an id get unused numbers.
            split: as in `index_passages`.

        Returns:
            The new passages' ids.

        Example:
            >>> ids = model.add_passages([{"id": "parking", "text": "Visitors park in the yard."}])
        """
        if self._index is None:
            return list(self.index_passages(source, split=split).store.corpus.table["id"].to_pylist())
        loaded = editing.read_addition(self._index.store, source).reported()
        editing.require_new_ids(self._index.store, loaded.table)
        new = self._corpus(loaded.table, split, loaded.origin)
        self._edit(editing.with_passages(self._index.store, new), passage_encoder(self.retriever))
        return list(new.table["id"].to_pylist())

    def remove_passages(self, ids: str | Iterable[str]) -> None:
        """Drop passages, text and vector. The others keep their ids.

        Args:
            ids: those of passages, or of whole documents.

        Example:
            >>> model.remove_passages(model.retrieve("Who approves refunds?")[0].id)
        """
        listed = [str(key) for key in ([ids] if isinstance(ids, str | int) else ids)]
        self._edit(editing.without_passages(require_index(self), listed))

    def sync_passages(
        self,
        source: Source | None = None,
        *,
        split: str | bool | None = None,
        columns: Mapping[str, str] | None = None,
        exclude: Iterable[str] | None = None,
        strict: bool = False,
        allow_removal: bool = False,
    ) -> Changes:
        """Bring the passages of a source up to date, embedding only what is new or changed.

        Those of other sources stay, and so do those of a file that cannot be read now.

        Args:
            source: one that was indexed, a file or a subfolder of that, or a new one to add. By default, all.
            split: as in `index_passages`; by default, as the source was split.
            columns: as in `load_passages`; by default, as the source was read.
            exclude: further patterns, as in `load_passages`. "!" before one brings back what it had excluded.
            strict: change nothing if a file cannot be read.
            allow_removal: go on even if a large share of a source's documents is gone, or the named source itself.

        Returns:
            The ids of the documents that were `added`, `changed` and `removed`, and the files that were `unreadable`.

        Raises:
            InputError: the source is missing, has no passages, or has lost a large share. The index stays as it was.

        Example:
            >>> print(model.sync_passages("handbook/"))
        """
        splitting = None if split is None else way_of_splitting(split)
        request = Request(split=splitting, columns=columns, exclude=exclude, strict=strict, allow_removal=allow_removal)
        if self._index is None:
            return self._first_sync(source, request)
        old = self._index.store
        draft = Draft(old.corpus, request, Splitter(length_limits(self)), editing.next_id(old))
        if source is None:
            draft.follow_all()
        else:
            draft.follow(source)
        embedded = self._take_up(draft.corpus, draft.untouched)
        if embedded > _SHARE_OF_A_NEW_LANGUAGE * len(draft.corpus):
            self._advise_on_language(draft.corpus)
        touched = touched_documents(old.corpus.table, draft.corpus.table, draft.untouched)
        account = "\n".join(map(str, draft.accounts))
        return Changes(*differences(*touched), draft.unreadable, embedded, account)

    def attach_index(self, index: Any, *, passages: Source | None = None, accept_mismatch: bool = False) -> None:
        """Use an index that exists already.

        Args:
            index: a `PassageIndex`, a model that has one, a folder or a Hub repository.
            passages: check that it holds these.
            accept_mismatch: use it whatever made it.

        Raises:
            IndexMismatchError: another passage encoder made it, or it does not hold `passages`.

        Example:
            >>> model.attach_index("handbook-qa")
        """
        index = _as_index(index)
        built = index.store.manifest
        width = vector_width(self.retriever.config)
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
            changed = Fingerprint(self.retriever).differences(built.encoder)
            if changed:
                raise IndexMismatchError(
                    f"The index was made by another passage encoder (it differs in {', '.join(changed)}). "
                    f"{rebuild}, {accept}"
                )
            if passages is not None and not self._holds(index.store.corpus, load_passages(passages)):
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
        """Load a saved model, with its tokenizers and any index.

        Args:
            pretrained_model_name_or_path: a folder or a Hub repository.
            *args: as in transformers.
            index: another one to attach, as in `attach_index`, or False for none.
            accept_index_mismatch: use the index even if another encoder made it.
            **kwargs: transformers' keywords, any setting of the config, and a `reranker` to add.

        Returns:
            The model, in evaluation mode.

        Example:
            >>> model = EMDR2ForOpenQA.from_pretrained("handbook-qa", top_k=4)
        """
        options = {key: value for key, value in hub_options(kwargs).items() if key != "revision"}  # the model's own
        given = index if index is None or index is False else _as_index(index, **options)
        return load_model(cls, pretrained_model_name_or_path, args, kwargs, given, accept_index_mismatch)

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

        Args:
            save_directory: a README.md that is already there is kept, and so are files that are not a model's.
            is_main_process: if False, nothing is written.
            push_to_hub: also upload the folder, to `repo_id`.
            with_index: False leaves the passages out, and removes those of an earlier save. Only True uploads them.
            **kwargs: `max_shard_size`, `variant` and the options of `push_to_hub`. If the folder has changed since
                this model was loaded from it or saved to it, give `overwrite=True`.

        Example:
            >>> model.save_pretrained("my-qa")
        """
        save_model(self, Path(save_directory), is_main_process, push_to_hub, kwargs, with_index)

    def push_to_hub(self, repo_id: str, *, with_index: bool = False, **kwargs: Any) -> str:
        """Upload the model in one commit.

        Args:
            repo_id: the repository, which is created if need be.
            with_index: the passages leave the machine only if this is True.
            **kwargs: `private`, `token` and the Hub's commit options. A new repository that gets passages is private
                unless `private` is False. A card that was edited on the Hub is kept unless `replace_card` is True.

        Returns:
            The commit's URL.

        Example:
            >>> url = model.push_to_hub("me/my-qa", private=True, with_index=True)
        """
        return push_model(self, repo_id, kwargs, with_index)

    def _first_sync(self, source: Source | None, request: Request) -> Changes:
        if source is None:
            raise InputError("This model has no index to bring up to date. Name a source.")
        loaded = read_passages(source, request.applied_to(Origin.of(source))).reported(request.strict)
        table = self.index_passages(loaded, split=request.split or "auto").store.corpus.table
        unreadable = loaded.account.unreadable if loaded.account else {}
        return Changes(*differences(table[:0], table), unreadable, len(table), str(loaded.account or ""))

    def _take_up(self, corpus: Corpus, untouched: np.ndarray) -> int:
        """Index these passages in place of the present ones, and return how many had to be embedded."""
        old = require_index(self)
        if Fingerprint(self.retriever).differences(old.manifest.encoder):  # no old vector fits
            self._build(corpus, None, old.manifest.kind)
            return len(corpus)
        old_rows = same_passages(old.corpus.table, corpus.table, untouched)
        self._edit((corpus, old_rows), passage_encoder(self.retriever))
        return int((old_rows < 0).sum())

    def _corpus(self, passages: pa.Table, splitting: str | bool, origin: Origin | None = None) -> Corpus:
        corpus = split_to_fit(passages, length_limits(self), splitting, origin)
        self._advise_on_language(corpus)
        return corpus

    def _advise_on_language(self, corpus: Corpus) -> None:
        advice = language_advice(corpus, self.config.reader_language)
        if advice:
            warn(advice)

    def _holds(self, corpus: Corpus, passages: Dataset) -> bool:
        """Whether it is made of these passages, split or not."""
        table = passages.data.table
        if corpus_digest(table) == corpus.digest or corpus.was_read_otherwise(table):
            return True
        return self._corpus(table, "auto").digest == corpus.digest

    def _edit(self, edit: editing.Edit, encoder: PassageEncoder | None = None) -> None:
        self._succeed(editing.edited(require_index(self), edit, keywords_in_use(self.retriever.config), encoder))

    def _build(self, corpus: Corpus, path: StrPath | None, kind: dict[str, Any]) -> PassageIndex:
        folder = None if path is None else Path(path).resolve()
        if folder:
            before_building_in(self, folder)
        corpus.with_keywords(keywords_in_use(self.retriever.config))
        return self._succeed(build_index(corpus, passage_encoder(self.retriever), path=folder, **kind))

    def _succeed(self, store: IndexStore) -> PassageIndex:
        """Attach an index that takes the present one's place."""
        if self._index:
            store.saved_alone = self._index.store.saved_alone | store.saved_alone
        self._index = PassageIndex(store)
        return self._index


def _as_index(source: Any, **options: Any) -> PassageIndex:
    if isinstance(source, IndexedModel):
        require_index(source)
        source = source.index
    if isinstance(source, PassageIndex):
        return source
    if not isinstance(source, str | Path):
        raise InputError(
            f"An index is a PassageIndex, a model that has one, a folder or a repository, not {source!r:.60}."
        )
    return PassageIndex.from_pretrained(source, **options)
