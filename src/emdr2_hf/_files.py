"""Writing folders without damaging what they hold, and reading versioned files."""

import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from emdr2_hf.errors import InputError

StrPath = str | os.PathLike[str]
T = TypeVar("T")
PENDING, CLAIM = ".pending", ".in-use"
_PATIENCE = 3600  # seconds to wait for another process's save
_READINGS = 10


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
def staged(folder: Path, replaces: Sequence[str] = ()) -> Iterator[Path]:
    """Yield an empty folder whose files replace their namesakes in `folder` once all are written.

    One rename commits them, as `folder/.pending`, where `current` finds them until all are in place. So after a
    failure or a kill at any point, the old save or the new one is whole. No file is changed in place, and a process
    that has one memory-mapped keeps its view. Files that match a pattern in `replaces` belong to the previous save,
    and go even if nothing takes their place. No other file is touched.
    """
    make_folder(folder)
    scratch = folder / ".staging"
    with _saving(folder):
        try:
            _install_pending(folder, scratch, replaces)
            empty_folder(scratch)
            with writing(folder):
                yield scratch
            finish_writing(scratch)
            scratch.rename(folder / PENDING)
            _install_pending(folder, scratch, replaces)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def finish_pending(folder: Path, replaces: Sequence[str]) -> None:
    """Put in place a save that was committed and then killed, so that it hides no later change to the folder."""
    with _saving(folder):
        _install_pending(folder, folder / ".staging", replaces)
        shutil.rmtree(folder / ".staging", ignore_errors=True)


def read_whole(folder: Path, markers: Sequence[str], read: Callable[[Path], T]) -> T:
    """`read` of the latest save in `folder`, and never of parts of two. Every save replaces one of the `markers`.

    Reading needs no lock, so that it works in a read-only folder. One that a save has overlapped is done again.
    """
    files = [folder / name for name in markers]
    pending = [path.with_name(PENDING) for path in files]

    def stamps() -> list[tuple[int, int] | None]:
        return [stamp(path) for path in (*pending, *files, *pending)]

    for attempt in range(_READINGS):
        with holding_off_saves(folder) if attempt else nullcontext():
            before = stamps()
            try:
                result = read(current(folder))
            except Exception:
                if stamps() == before:
                    raise
            else:
                if stamps() == before:
                    return result
    raise InputError(f"{folder} was saved to again during each of {_READINGS} tries to read it.")


@contextmanager
def holding_off_saves(folder: Path) -> Iterator[None]:
    """Make saves wait. This does nothing in a folder that the process cannot write to."""
    with ExitStack() as stack:
        with suppress(OSError):
            stack.enter_context(_saving(folder))
        yield


def _saving(folder: Path) -> AbstractContextManager[None]:
    return locked(folder / ".saving", f"Another process is saving to {folder}.", _PATIENCE)


def stamp(path: Path) -> tuple[int, int] | None:
    """What changes when a file is replaced."""
    try:
        status = path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_ino, status.st_mtime_ns


@contextmanager
def writing(place: Path) -> Iterator[None]:
    """Safetensors and tokenizers report a full disk with errors of their own. Make these an OSError."""
    try:
        yield
    except Exception as error:
        if type(error) not in (Exception, SafetensorError):
            raise
        raise OSError(f"Cannot write to {place}, which is left as it was: {error}") from error


def current(folder: Path, name: str = "") -> Path:
    """Where the latest complete save in `folder` is, or its entry `name`."""
    if (folder / PENDING).is_symlink():
        raise InputError(f"{folder / PENDING} is a link to a place outside the folder. Remove it.")
    pending = folder / PENDING / name
    return pending if pending.exists() else folder / name


def _install_pending(folder: Path, scratch: Path, replaces: Iterable[str]) -> None:
    pending = folder / PENDING
    if current(folder) != pending:
        return
    empty_folder(scratch)
    link(pending, scratch / "new")
    new = {path.relative_to(pending) for path in pending.rglob("*") if path.is_file()}
    old = {path.relative_to(folder) for pattern in replaces for path in folder.glob(pattern)} - new
    parents = {folder / name.parent for name in new | old} - {folder}
    for parent in filter(Path.is_symlink, parents):
        parent.unlink()  # what it leads to is not ours
    for number, name in enumerate(sorted(old)):
        with suppress(FileNotFoundError):
            (folder / name).rename(scratch / f"old-{number}")
    for name in sorted(new):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (scratch / "new" / name).replace(folder / name)
    for parent in parents:
        with suppress(OSError):
            parent.rmdir()  # only if it is empty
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
