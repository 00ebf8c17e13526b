"""Keeping a saved model's index up to date with its sources, while it is served."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from emdr2_hf._files import BusyFolderError, claimed
from emdr2_hf.data.account import Account
from emdr2_hf.data.folders import files_in
from emdr2_hf.data.ignoring import Rules
from emdr2_hf.data.origins import Origin
from emdr2_hf.errors import InputError
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.persistence.indexes import require_index

_SECONDS = 2  # between looks, at the least
_REST_FOR_EACH_SECOND = 20  # of a look, so that a large folder takes a twentieth of a core
Stamps = dict[Path, tuple[int, ...]]
_logger = logging.getLogger(__name__)


class Watcher:
    """It saves each update to the model's `folder`, from where the server takes it up like any other save.

    It looks at the files itself, since a network drive or a container's mount sends no notice of a change.
    """

    def __init__(self, folder: Path, served: Callable[[], EMDR2ForOpenQA]) -> None:
        self._folder, self._served = folder, served
        if not self._sources():
            raise InputError(
                f"{folder} does not know a file or a folder that its passages came from, so there is none to watch. "
                "Name it once, with `emdr2 index --update --passages`."
            )

    def watch(self, stopped: threading.Event) -> None:
        """The first look always updates, for what has changed while no server ran."""
        seen: Stamps | None = None
        rest = 0.0
        while not stopped.wait(rest):
            started = time.monotonic()
            try:
                present = self._stamps()
                rest = max(_SECONDS, _REST_FOR_EACH_SECOND * (time.monotonic() - started))
                if present != seen:
                    seen = present
                    self._update()
            except BusyFolderError:
                seen = None
            except Exception as error:
                rest = max(rest, _SECONDS)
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

    def _stamps(self) -> Stamps:
        """A file that keeps its size and its time still gets a new time of its last change of status."""
        stamps: Stamps = {}
        for path in (path for origin in self._sources() for path in _files_of(origin)):
            with suppress(OSError):
                status = path.stat()
                stamps[path] = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return stamps


def _files_of(origin: Origin) -> list[Path]:
    root = Path(str(origin.path))
    if not root.is_dir():
        return [root]
    return list(files_in(root, Rules(root, origin.exclude or ()).against, Account(str(root))).values())
