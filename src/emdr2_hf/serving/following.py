"""A served model that takes up each new save of its folder."""

import logging
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from emdr2_hf._files import PENDING, StrPath, stamp
from emdr2_hf.errors import InputError
from emdr2_hf.hub.layout import CONFIG_FILE, INDEX_FILES, INDEX_FOLDER, MODEL_INDEX_FILES, weight_files
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA, answering_with
from emdr2_hf.modeling.other_readers import AnyReader

_SECONDS, _RETRY_SECONDS = 1, 30
_COMMITTED = (PENDING, f"{INDEX_FOLDER}/{PENDING}")  # where a save stays if it is killed before its files are in place
_WATCHED = (CONFIG_FILE, *weight_files(), *MODEL_INDEX_FILES, *INDEX_FILES, *_COMMITTED)


class Followed:
    """`load` gives a model that has been seen to work. The old one answers until the new one has."""

    def __init__(self, load: Callable[[], EMDR2ForOpenQA], folders: list[Path]) -> None:
        self._load, self._folders = load, folders
        self._seen = self._stamps()
        self.model = load()

    def watch(self, stopped: threading.Event) -> None:
        logger = logging.getLogger(__name__)
        while self._folders and not stopped.wait(_SECONDS):
            try:
                if (now := self._stamps()) != self._seen:
                    self._seen = now
                    self.model = self._load()
                    logger.info("The folder has changed. Now serving %s.", self.model.index)
            except Exception as error:
                logger.warning("The folder does not load, so the old model stays: %s", error)
                if isinstance(error, ConnectionError | PermissionError):  # which may pass by itself
                    self._seen = {}
                    stopped.wait(_RETRY_SECONDS)

    def _stamps(self) -> dict[Path, tuple[int, int] | None]:
        return {path: stamp(path) for folder in self._folders for pattern in _WATCHED for path in folder.glob(pattern)}


def follow(
    model: EMDR2ForOpenQA | StrPath,
    reader: AnyReader | None,
    device: str | None,
    precision: str | None,
    loading: dict[str, Any],
) -> Followed:
    """Load it, with the arguments of `serve_model`."""
    length = loading.get("max_answer_length")
    if isinstance(model, EMDR2ForOpenQA):
        unusable = [name for name in loading if name != "max_answer_length" or reader is None]
        if unusable:
            raise InputError(f"{unusable[0]!r} is for a model that is given by name. Set it on this one itself.")

    def load() -> EMDR2ForOpenQA:
        if isinstance(model, EMDR2ForOpenQA):
            placed = model.run_on(device or model.device, precision) if device or precision else model
        else:
            placed = EMDR2ForOpenQA.from_pretrained(model, **loading).run_on(device or "auto", precision)
        ready = answering_with(placed, reader, length)
        ready.answer("Does it work?")  # a missing index shows now, and not in a request
        return ready

    places = [Path(place) for place in (model, loading.get("index")) if isinstance(place, str | os.PathLike)]
    return Followed(load, [place for place in places if place.is_dir()])


def folder_of(model: EMDR2ForOpenQA | StrPath) -> StrPath | None:
    """Where it is, or was loaded from."""
    return (model.name_or_path or None) if isinstance(model, EMDR2ForOpenQA) else model
