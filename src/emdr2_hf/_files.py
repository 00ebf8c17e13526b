"""Writing folders without damaging what they hold, and reading versioned files."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from emdr2_hf.errors import InputError

StrPath = str | os.PathLike[str]


def make_folder(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; name a folder.")
    folder.mkdir(parents=True, exist_ok=True)


@contextmanager
def staged(folder: Path, replaces: Iterable[str] = ()) -> Iterator[Path]:
    """Yield an empty folder whose entries move into `folder` once all are written.

    A failed write leaves `folder` as it was, and processes that have its files memory-mapped keep their view.
    Entries that match a pattern in `replaces` belong to the previous save and go even if nothing takes their place.
    """
    make_folder(folder)
    scratch = Path(tempfile.mkdtemp(prefix=".staging-", dir=folder))
    new, old = scratch / "new", scratch / "old"
    try:
        new.mkdir()
        old.mkdir()
        yield new
        names = {entry.name for entry in new.iterdir()}
        for name in sorted(names | {entry.name for pattern in replaces for entry in folder.glob(pattern)}):
            if (folder / name).is_dir() or name not in names:
                (folder / name).rename(old / name)
            if name in names:
                (new / name).replace(folder / name)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report a failure to read a saved file by the file's name."""
    if not path.exists():
        raise InputError(f"{path} is missing.")
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, EOFError, RuntimeError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged or cut short: {error}") from error


def require_format(what: str, found: object, supported: int) -> None:
    if not isinstance(found, int) or found < 1:
        raise InputError(f"{what} has no valid format version (found {found!r}).")
    if found > supported:
        raise InputError(
            f"{what} has format version {found}, and this release reads up to {supported}. Upgrade emdr2_hf."
        )
