"""What a saved folder says of itself, and the checks by which a save loses nobody's changes."""

import json
import re
from pathlib import Path
from typing import Any

from emdr2_hf._files import PENDING, current, make_folder
from emdr2_hf.errors import InputError
from emdr2_hf.hub.layout import (
    CONFIG_FILE,
    GENERATION_FILE,
    INDEX_FOLDER,
    MODEL_INDEX_FILES,
    MODEL_MANIFEST,
    SOURCES_FILE,
    model_files,
)
from emdr2_hf.index.manifest import Manifest
from emdr2_hf.index.passage_index import PassageIndex
from emdr2_hf.index.store import require_index_folder
from emdr2_hf.interfaces import History

WHOLE = "emdr2"  # the model type that has both parts, and may have an index
# Any change to a saved model shows in one of these, since the config holds a digest of the weights.
_RECORDS = (CONFIG_FILE, GENERATION_FILE, MODEL_MANIFEST)


def records(folder: Path) -> dict[str, bytes]:
    return {name: (folder / name).read_bytes() for name in _RECORDS if (folder / name).is_file()}


def saved_config(folder: Path) -> bytes | None:
    return records(current(folder)).get(CONFIG_FILE)


def setting(config: bytes | None, name: str) -> Any:
    """From a config.json that is about to be replaced, and so may be absent or damaged."""
    try:
        return json.loads(config or "{}").get(name)
    except (ValueError, AttributeError):
        return None


def saved_variant(config: bytes | None) -> str | None:
    """A name that could act as a pattern or a path is not followed."""
    variant = setting(config, "weights_variant")
    return variant if isinstance(variant, str) and re.fullmatch(r"[\w.-]+", variant) else None


def replaced_files(folder: Path, variant: str | None, whole: bool) -> list[str]:
    """Patterns for the files of the folder's last save."""
    patterns = model_files(None, variant, saved_variant(saved_config(folder)))
    if not whole:
        return patterns
    require_room_for_index(folder)
    return [*patterns, *MODEL_INDEX_FILES, f"{INDEX_FOLDER}/{SOURCES_FILE}", f"{INDEX_FOLDER}/{PENDING}"]


def require_room_for_index(folder: Path) -> None:
    make_folder(folder)
    if (folder / INDEX_FOLDER).is_file():
        raise InputError(f"{folder / INDEX_FOLDER} is not an index, and saving the model there would replace it.")
    require_index_folder(current(folder) / INDEX_FOLDER)


def require_nothing_lost(folder: Path, history: History, index: PassageIndex | None, new: dict[str, bytes]) -> None:
    """Refuse a folder that someone else has changed since this model last read or wrote it."""
    if (seen := history.records.get(folder.resolve())) is None:
        return
    changed = [name for name, now in records(folder).items() if now not in (seen.get(name), new.get(name))]
    written = index.store.written.get(folder.resolve() / INDEX_FOLDER) if index else None
    if MODEL_MANIFEST in changed and written and written == Manifest.load(folder / INDEX_FOLDER):
        changed.remove(MODEL_MANIFEST)
    if changed:
        raise InputError(
            f"{folder} has changed ({', '.join(changed)}) since this model was loaded from it or saved to it, and "
            "that change would be lost. Choose another folder, load it again, or save with overwrite=True."
        )
