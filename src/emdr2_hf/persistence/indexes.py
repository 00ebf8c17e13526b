"""The index inside a saved model's folder."""

from pathlib import Path

from emdr2_hf._files import PENDING, finish_pending
from emdr2_hf.configuration import keywords_in_use
from emdr2_hf.errors import InputError, warn
from emdr2_hf.hub.layout import INDEX_FOLDER, MODEL_INDEX_FILES, MODEL_MANIFEST
from emdr2_hf.hub.vetting import require_self_contained
from emdr2_hf.index.passage_index import PassageIndex
from emdr2_hf.index.store import IndexStore
from emdr2_hf.interfaces import Indexed
from emdr2_hf.persistence.fingerprint import Fingerprint
from emdr2_hf.persistence.records import WHOLE, replaced_files, require_nothing_lost, saved_config, setting

_STALE = "The passage encoder has changed since the index was built, so retrieval is off. Call model.refresh_index()."


def require_index(model: Indexed) -> IndexStore:
    if model.index is None:
        raise InputError(
            "This model has no index. Build one with model.index_passages(source) or `emdr2 index`, "
            "attach one with from_pretrained(..., index=...) or --index, or give answer() the passages."
        )
    return model.index.store


def load_index(model: Indexed, folder: Path, accept_mismatch: bool) -> None:
    """Attach the folder's index, if it has one."""
    if (store := _saved_index(folder)) is not None:
        marked = store.manifest.stale_for
        stale = marked is not None and not Fingerprint(model.retriever).differences(marked)
        model.attach_index(PassageIndex(store), accept_mismatch=accept_mismatch or stale)
        if stale:
            warn(_STALE)


def save_index(model: Indexed, fingerprint: Fingerprint, folder: Path, staging: Path, with_index: bool | None) -> None:
    """What is written to `staging` goes to `folder`."""
    store = require_index(model) if with_index or model.index else None
    if store is None and with_index is None and model.history.index_left_in == folder.resolve():
        store = _saved_index(folder)  # nobody asked to drop it
    # An index that was just built into the folder is in place already, and is not that of an earlier save.
    in_place = store and store.written.get(folder.resolve() / INDEX_FOLDER) == store.manifest
    if store is None or (with_index is False and not in_place):
        if (folder / MODEL_MANIFEST).exists():
            warn(f"This model is saved without an index, so the one in {folder} goes.")
        return
    store.corpus.with_keywords(keywords_in_use(model.retriever.config))
    stale = fingerprint.differences(store.manifest.encoder)
    changes = {"stale_for": fingerprint.values} if stale else {"encoder": fingerprint.values, "stale_for": None}
    store.save(staging / INDEX_FOLDER, store.files_in(folder), **changes)
    if stale:
        warn(f"{_STALE} The saved index is marked as stale.")


def before_building_in(model: Indexed, path: Path) -> None:
    """`path` may be a saved model's index, which is then about to be replaced without the rest of that model."""
    root = path.parent
    if path.name != INDEX_FOLDER or setting(saved_config(root), "model_type") != WHOLE:
        return
    finish_pending(root, replaced_files(root, None, whole=True))
    require_nothing_lost(root, model.history, model.index, {})
    saved = (setting(saved_config(root), "retriever") or {}).get("passage_tower_digest")
    if saved and "weights" in Fingerprint(model.retriever).differences({"weights": saved}):
        warn(
            f"The model in {root} has other weights, and will not open until this one is saved there. "
            "To replace both at once, build in memory or in another folder, and then save."
        )


def _saved_index(folder: Path) -> IndexStore | None:
    require_self_contained(folder, [INDEX_FOLDER])
    if not any((folder / name).exists() for name in (*MODEL_INDEX_FILES, f"{INDEX_FOLDER}/{PENDING}")):
        return None
    return IndexStore.open(folder / INDEX_FOLDER)
