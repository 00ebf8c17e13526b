"""Keeping a served model up to date with its folder and its documents."""

import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from emdr2_hf.core.errors import InputError
from emdr2_hf.data.account import Account, Rules
from emdr2_hf.data.passages import Origin
from emdr2_hf.data.records import files_in
from emdr2_hf.modeling.answering import AnyReader, as_reader, require_no_loading_options
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.modeling.parts import require_index
from emdr2_hf.storage.files import BusyFolderError, StrPath, claimed
from emdr2_hf.storage.folders import SavedFolder, Version

_FOLDER_SECONDS = 1  # between looks at the model's folder
_RETRY_SECONDS = 30
_DOCUMENTS_SECONDS = 2  # between looks at the documents, at the least
_REST_FOR_EACH_SECOND = 20  # of such a look, so that a large folder takes a twentieth of a core
_logger = logging.getLogger(__name__)

_Stamps = dict[Path, tuple[int, ...]]


class ServedModel:
    """Takes up each new save of a model's folder. The old model answers until the new one has.

    The arguments are those of `serve_model`.
    """

    def __init__(
        self,
        model: EMDR2ForOpenQA | StrPath,
        reader: AnyReader | None,
        device: str | None,
        precision: str | None,
        loading: dict[str, Any],
    ) -> None:
        if isinstance(model, EMDR2ForOpenQA):
            require_no_loading_options(loading, reader)
        self._source = model
        self._loading = loading
        self._device = device
        self._precision = precision
        places = [Path(place) for place in (model, loading.get("index")) if isinstance(place, str | os.PathLike)]
        self._folders = [SavedFolder(place) for place in places if place.is_dir()]
        self._versions = self._present_versions()
        first = self._load()
        self.reader = None if reader is None else as_reader(reader, first.reader, loading.get("max_answer_length"))
        self.model = self._tried(first)

    def watch(self, stopped: threading.Event) -> None:
        while self._folders and not stopped.wait(_FOLDER_SECONDS):
            try:
                present = self._present_versions()
                if present != self._versions:
                    self._versions = present
                    self.model = self._tried(self._load())
                    _logger.info("The folder has changed. Now serving %s.", self.model.index)
            except Exception as error:
                _logger.warning("The folder does not load, so the old model stays: %s", error)
                if isinstance(error, ConnectionError | PermissionError):  # which may pass by itself
                    self._versions = []
                    stopped.wait(_RETRY_SECONDS)

    def _present_versions(self) -> list[Version]:
        return [folder.version() for folder in self._folders]

    def _load(self) -> EMDR2ForOpenQA:
        if not isinstance(self._source, EMDR2ForOpenQA):
            loaded: EMDR2ForOpenQA = EMDR2ForOpenQA.from_pretrained(self._source, **self._loading)
            return loaded.run_on(self._device or "auto", self._precision)
        if self._device or self._precision:
            return self._source.run_on(self._device or self._source.device, self._precision)
        return self._source

    def _tried(self, model: EMDR2ForOpenQA) -> EMDR2ForOpenQA:
        """A missing index shows now, and not in a request."""
        model.answer("Does it work?", reader=self.reader)
        return model


class DocumentWatcher:
    """Updates the index in a model's `folder` when its documents change. The server takes that up like any save.

    It looks at the files itself, since a network drive or a container's mount sends no notice of a change.
    """

    def __init__(self, folder: Path, served: Callable[[], EMDR2ForOpenQA]) -> None:
        self._folder = folder
        self._served = served
        if not self._sources():
            raise InputError(
                f"{folder} does not know a file or a folder that its passages came from, so there is none to watch. "
                "Name it once, with `emdr2 index --update --passages`."
            )

    def watch(self, stopped: threading.Event) -> None:
        """The first look always updates, for what has changed while no server ran."""
        seen: _Stamps | None = None
        rest = 0.0
        while not stopped.wait(rest):
            started = time.monotonic()
            try:
                present = self._stamps()
                rest = max(_DOCUMENTS_SECONDS, _REST_FOR_EACH_SECOND * (time.monotonic() - started))
                if present != seen:
                    seen = present
                    self._update()
            except BusyFolderError:
                seen = None
            except Exception as error:
                rest = max(rest, _DOCUMENTS_SECONDS)
                _logger.warning("The index stays as it was until the documents change again: %s", error)

    def _update(self) -> None:
        """A model of its own does that, so that no setting of the server's is saved."""
        served = self._served()
        with claimed(self._folder):
            model = EMDR2ForOpenQA.from_pretrained(self._folder).run_on(served.device, served.run_precision)
            changes = model.sync_passages()
            if changes.added or changes.changed or changes.removed:
                model.save_pretrained(self._folder)
                _logger.info("%s", changes)

    def _sources(self) -> list[Origin]:
        return [origin for origin in require_index(self._served()).corpus.sources.origins if origin.path]

    def _stamps(self) -> _Stamps:
        """A file that keeps its size and its time still gets a new time of its last change of status."""
        stamps: _Stamps = {}
        paths = [path for origin in self._sources() for path in _files_of(origin)]
        for path in paths:
            with suppress(OSError):
                status = path.stat()
                stamps[path] = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return stamps


def _files_of(origin: Origin) -> list[Path]:
    root = Path(str(origin.path))
    if not root.is_dir():
        return [root]
    return list(files_in(root, Rules(root, origin.exclude or ()).against, Account(str(root))).values())
