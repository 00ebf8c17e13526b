"""Running `emdr2 learn` for the page, in a process of its own."""

import os
import signal
import subprocess
import sys
import threading
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import IO

from emdr2_hf._files import StrPath
from emdr2_hf.errors import InputError
from emdr2_hf.hub.layout import PREVIOUS_FOLDER

_LINES_KEPT, _CLEANING_SECONDS = 200, 5


class Run:
    """A child process, and what it has printed so far."""

    def __init__(self, title: str, command: list[str]) -> None:
        self.title = title
        self._output, self._errors = deque[str](maxlen=_LINES_KEPT), deque[str](maxlen=_LINES_KEPT)
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            env=os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8", "TQDM_DISABLE": "1"},
        )
        streams = [(self._process.stdout, self._output), (self._process.stderr, self._errors)]
        self._readers = [threading.Thread(target=_read, args=stream, daemon=True) for stream in streams]
        for reader in self._readers:
            reader.start()

    @property
    def status(self) -> int | None:
        """None until it has ended and all that it printed is read."""
        return None if any(reader.is_alive() for reader in self._readers) else self._process.poll()

    @property
    def output(self) -> str:
        return "".join(self._output.copy()).strip()

    @property
    def errors(self) -> str:
        return "".join(self._errors.copy()).replace("emdr2: error: ", "").strip()

    def end(self) -> None:
        """As Ctrl-C would, so that it removes its scratch files."""
        self._process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_CLEANING_SECONDS)
        self._process.kill()
        self._process.wait()


class Learner:
    """It has one run at a time, and keeps the last one for the page."""

    def __init__(self, model: StrPath, feedback: Path, device: str | None, precision: str | None) -> None:
        self._folder, self._feedback = Path(model).absolute(), feedback
        self._placement = [] if device in (None, "auto") else ["--device", str(device)]
        if precision:
            self._placement += ["--precision", precision]
        self._lock = threading.Lock()
        self.run: Run | None = None

    @property
    def has_folder(self) -> bool:
        return self._folder.is_dir()

    @property
    def has_previous(self) -> bool:
        return (self._folder / PREVIOUS_FOLDER).is_dir()

    def learn(self) -> None:
        self._start("Learning", ["--feedback", str(self._feedback), *self._placement])

    def bring_back(self) -> None:
        self._start("Bringing back the previous model", ["--undo"])

    def close(self) -> None:
        with self._lock:
            if self.run:
                self.run.end()

    def _start(self, title: str, flags: list[str]) -> None:
        with self._lock:
            if self.run and self.run.status is None:
                raise InputError(f"{self.run.title} is still under way.")
            # With -P, a file such as evaluate.py in the owner's folder does not shadow a library.
            self.run = Run(title, [sys.executable, "-P", "-m", "emdr2_hf", "learn", str(self._folder), *flags])


def _read(stream: IO[str], lines: deque[str]) -> None:
    with stream:
        for line in stream:
            lines.append(line)
