"""Files on disk: locks, links, writing without damage, and reading with errors that name the file."""

import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from emdr2_hf.core.errors import InputError

StrPath = str | os.PathLike[str]
CLAIM = ".in-use"


class BusyFolderError(InputError):
    """Another process holds the folder for now."""


def make_folder(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; name a folder.")
    folder.mkdir(parents=True, exist_ok=True)


@contextmanager
def locked(path: Path, busy: str, seconds: float = 0) -> Iterator[None]:
    """Hold a lock that ends with the process, or after so many seconds raise an error that says `busy`."""
    try:
        lock = FileLock(path).acquire(seconds, poll_interval=0.002)
    except Timeout:
        raise BusyFolderError(busy) from None
    with lock:
        try:
            yield
        finally:
            with suppress(OSError):
                path.unlink()


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Keep other builds and runs out of the folder that a long job will write to."""
    is_new = not folder.exists()
    make_folder(folder)
    try:
        with locked(folder / CLAIM, f"Another run is using {folder}."):
            yield
    finally:
        if is_new:
            with suppress(OSError):
                folder.rmdir()  # only if bad input left it empty


@contextmanager
def writing(place: Path) -> Iterator[None]:
    """Safetensors and tokenizers report a full disk with errors of their own. Make these an OSError."""
    try:
        yield
    except Exception as error:
        if type(error) not in (Exception, SafetensorError):
            raise
        raise OSError(f"Cannot write to {place}, which is left as it was: {error}") from error


def empty_folder(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)


def link(source: Path, target: Path) -> None:
    """Copy a file or a folder, by hard links where the file system has them."""
    if source.is_dir():
        target.mkdir(exist_ok=True)
        for entry in source.iterdir():
            link(entry, target / entry.name)
        return
    try:
        target.hardlink_to(source)
    except OSError:
        shutil.copyfile(source, target)


def finish_writing(folder: Path) -> None:
    """Flush a new folder's files to disk. safetensors makes its own private, and they get the mode of the others."""
    for path in folder.rglob("*.safetensors"):
        if path.stat().st_nlink == 1:  # a link is to a finished file, which may be another user's
            path.chmod(folder.stat().st_mode & 0o666)
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("ab") as file:
                os.fsync(file.fileno())


def write_json(path: Path, value: Any) -> None:
    path.write_bytes(json_bytes(value))


def json_bytes(value: Any) -> bytes:
    return (json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode()


def read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        return dict(json.loads(path.read_bytes()))


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report a failure to read a saved file by the file's name."""
    if not path.exists():
        raise InputError(f"{path} is missing.")
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, EOFError, RuntimeError, KeyError, TypeError, RecursionError, SafetensorError) as error:
        raise InputError(f"{path} is damaged or cut short: {error}") from error


def require_format(what: str, found: object, supported: int) -> None:
    if not isinstance(found, int) or found < 1:
        raise InputError(f"{what} has no valid format version (found {found!r}).")
    if found > supported:
        raise InputError(
            f"{what} has format version {found}, and this release reads up to {supported}. Upgrade emdr2_hf."
        )


def write_whole(path: Path, parts: Iterable[str]) -> None:
    unfinished = path.with_name(f".{uuid.uuid4().hex}")
    try:
        with unfinished.open("w", encoding="utf-8") as file:
            file.writelines(parts)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
