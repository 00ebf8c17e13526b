"""Writing folders without damaging what they hold, and reading versioned files."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from emdr2_hf.errors import InputError

StrPath = str | os.PathLike[str]
_PENDING = ".pending"


def make_folder(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; name a folder.")
    folder.mkdir(parents=True, exist_ok=True)


@contextmanager
def locked(path: Path, busy: str) -> Iterator[None]:
    """Hold a lock that ends with the process, or raise InputError(busy)."""
    try:
        lock = FileLock(path).acquire(blocking=False)
    except Timeout:
        raise InputError(busy) from None
    with lock:
        try:
            yield
        finally:
            with suppress(OSError):
                path.unlink()


@contextmanager
def staged(folder: Path, replaces: Iterable[str] = ()) -> Iterator[Path]:
    """Yield an empty folder whose entries replace those of `folder` once all are written.

    One rename commits them, as `folder/.pending`, where `current` finds them until all are in place. So after a
    failure or a kill at any point, the old save or the new one is whole. No file is changed in place, and a process
    that has one memory-mapped keeps its view. Entries that match a pattern in `replaces` belong to the previous
    save, and go even if nothing takes their place.
    """
    make_folder(folder)
    scratch = folder / ".staging"
    with locked(folder / ".saving", f"Another process is saving to {folder}."):
        try:
            _install_pending(folder, scratch, replaces)
            empty_folder(scratch)
            with writing(folder):
                yield scratch
            flush_to_disk(scratch)
            scratch.rename(folder / _PENDING)
            _install_pending(folder, scratch, replaces)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def writing(place: Path) -> Iterator[None]:
    """safetensors and tokenizers report a full disk with errors of their own. Make these an OSError."""
    try:
        yield
    except Exception as error:
        if type(error) not in (Exception, SafetensorError):
            raise
        raise OSError(f"Cannot write to {place}, which is left as it was: {error}") from error


def current(folder: Path, name: str = "") -> Path:
    """Where the latest complete save in `folder` is, or its entry `name`."""
    if (folder / _PENDING).is_symlink():
        raise InputError(f"{folder / _PENDING} is a link to a place outside the folder. Remove it.")
    pending = folder / _PENDING / name
    return pending if pending.exists() else folder / name


def _install_pending(folder: Path, scratch: Path, replaces: Iterable[str]) -> None:
    pending = folder / _PENDING
    if current(folder) != pending:
        return
    empty_folder(scratch)
    link(pending, scratch / "new")
    names = {entry.name for entry in pending.iterdir()}
    for name in sorted(names | {entry.name for pattern in replaces for entry in folder.glob(pattern)}):
        if (folder / name).is_dir() or name not in names:
            (folder / name).rename(scratch / f"old-{name}")
        if name in names:
            (scratch / "new" / name).replace(folder / name)
    pending.rename(scratch / "installed")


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


def flush_to_disk(folder: Path) -> None:
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("ab") as file:
                os.fsync(file.fileno())


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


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
