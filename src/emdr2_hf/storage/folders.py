"""The folder of a saved model or index: its files, how it is replaced and read whole, and whether it has changed."""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, TypeVar

from emdr2_hf.core.errors import InputError
from emdr2_hf.storage.files import StrPath, empty_folder, finish_writing, link, locked, make_folder, writing

T = TypeVar("T")
Stamp = tuple[int, int]  # a file's inode and time, which change when it is replaced
PENDING = ".pending"  # a save that is committed, and whose files are not all in place yet
_PATIENCE = 3600  # seconds to wait for another process's save
_READINGS = 10

# No other files than these are ever written, removed or uploaded.
CONFIG_FILE = "config.json"
GENERATION_FILE = "generation_config.json"
CARD_FILE = "README.md"
TOKENIZER_FOLDERS = (
    "question_tokenizer",
    "passage_tokenizer",
    "reranker_tokenizer",
    "reader_tokenizer",
    "span_tokenizer",
)

MANIFEST_FILE = "index.json"
PASSAGES_FILE = "passages.arrow"
VECTORS_FILE = "embeddings.npy"
FAISS_FILE = "embeddings.faiss"
KEYWORDS_FILE = "keywords.arrow"
INDEX_FILES = (MANIFEST_FILE, PASSAGES_FILE, VECTORS_FILE, FAISS_FILE, KEYWORDS_FILE)
SOURCES_FILE = "sources.json"  # it holds paths of this machine, so it is neither uploaded nor downloaded

PREVIOUS_FOLDER = ".previous"  # the model that learning has replaced; it is never pushed
INDEX_FOLDER = "index"
MODEL_MANIFEST = f"{INDEX_FOLDER}/{MANIFEST_FILE}"
MODEL_INDEX_FILES = tuple(f"{INDEX_FOLDER}/{name}" for name in INDEX_FILES)
_NUMBER = "[0-9]" * 5


def weight_files(variant: str | None = None) -> list[str]:
    """Patterns for the names that transformers gives to whole and to sharded weights."""
    tag = f".{variant}" if variant else ""
    return [
        f"model{tag}.safetensors",
        f"model.safetensors.index{tag}.json",
        f"model{tag}-{_NUMBER}-of-{_NUMBER}.safetensors",
    ]


def model_files(*variants: str | None) -> list[str]:
    """Patterns for a model without its card and its index."""
    weights = [pattern for variant in dict.fromkeys(variants) for pattern in weight_files(variant)]
    return [CONFIG_FILE, GENERATION_FILE, *weights, *(f"{name}/*" for name in TOKENIZER_FOLDERS)]


# Any change to a saved model shows in one of these, since a config holds a digest of the weights.
_RECORDS = (CONFIG_FILE, GENERATION_FILE, MODEL_MANIFEST)
_PENDING_SAVES = (PENDING, f"{INDEX_FOLDER}/{PENDING}")
_STAMPED = (CONFIG_FILE, *weight_files(), *MODEL_INDEX_FILES, *INDEX_FILES)


@dataclass(frozen=True)
class Version:
    """A folder as a process has seen it. Two are equal if nothing was saved there in between.

    Attributes:
        records: the content of the small files that describe the save, by their full paths.
        stamps: of its files, by their full paths.
        pending: the stamps of saves that were not in place yet. If there are any, the files may be of two saves.
    """

    folder: Path
    records: dict[Path, bytes]
    stamps: dict[Path, Stamp]
    pending: tuple[Stamp, ...] = ()

    def intact_files(self, folder: Path, patterns: Iterable[str]) -> dict[str, Path]:
        """Those of its files, anywhere in `folder`, that are still there. A save there can link them, and not copy."""
        if self.pending:
            return {}
        return {
            path.name: path
            for path in self.files(patterns)
            if path.is_relative_to(folder.resolve())
            and stamp(path) == self.stamps[path]
            and not path.is_symlink()
            and os.access(path, os.W_OK)
        }

    def files(self, patterns: Iterable[str]) -> list[Path]:
        """Those at its top."""
        own = [path for path in self.stamps if path.parent == self.folder]
        return [path for pattern in patterns for path in own if fnmatch(path.name, pattern)]

    def including(self, inner: "Version | None") -> "Version":
        """With what the same process has saved to a subfolder, if that is still there."""
        if inner is None or inner.records != SavedFolder(inner.folder).version().records:
            return self
        return replace(self, records=self.records | inner.records)


class SavedFolder:
    """A folder that is always whole: after a failure or a kill at any point, it holds the old save or the new one.

    Example:
        >>> model, version = folder.open(read)
        >>> with folder.commit(replaces=patterns, expected=version) as draft:  # refused if someone else has saved
        ...     write(model, draft.path)
    """

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path)

    def version(self) -> Version:
        """The folder as it is now."""
        return _version(self.path, self.path)

    def open(self, read: Callable[[Path], T]) -> tuple[T, Version]:
        """`read` of the latest save, and never of parts of two.

        Reading needs no lock, so that it works in a read-only folder. One that a save has overlapped is done again.
        """
        for attempt in range(_READINGS):
            with self.holding_off_saves() if attempt else nullcontext():
                before = self.version()
                try:
                    result = read(current(self.path))
                except Exception:
                    if self.version() == before:
                        raise
                    continue
                if self.version() == before:
                    return result, before
        raise InputError(f"{self.path} was saved to again during each of {_READINGS} tries to read it.")

    @contextmanager
    def commit(self, replaces: Sequence[str] = (), expected: Version | None = None) -> Iterator["Draft"]:
        """Yield an empty folder, whose files replace their namesakes once all are written.

        One rename commits them, as `.pending`, where `current` finds them until all are in place. No file is changed
        in place, so a process that has one memory-mapped keeps its view.

        Args:
            replaces: patterns for the previous save's files, which go even if nothing takes their place.
            expected: the version that this save builds on. A change since then is an error, and is not lost.
        """
        make_folder(self.path)
        with self._saving():
            self._install_pending(replaces)
            draft = Draft(self._scratch)
            empty_folder(draft.path)
            with writing(self.path):
                yield draft
            finish_writing(draft.path)
            draft.version = _version(draft.path, self.path)
            self.require_unchanged(expected, draft.version)
            draft.path.rename(self.path / PENDING)
            self._install_pending(replaces)

    def require_unchanged(self, expected: Version | None, new: Version | None = None) -> None:
        """Refuse to lose what someone else has saved since `expected`, unless the `new` save has the same."""
        if expected is None:
            return
        present = self.version().records
        ours = new.records if new else {}
        changed = [path for path, now in present.items() if now not in (expected.records.get(path), ours.get(path))]
        # An index that someone has taken out of the model must not come back.
        index = expected.folder / MODEL_MANIFEST
        was_taken_out = index in expected.records and index not in present and expected.folder / CONFIG_FILE in present
        if was_taken_out and (new is None or index in ours):
            changed.append(index)
        if changed:
            names = ", ".join(path.relative_to(expected.folder).as_posix() for path in changed)
            raise InputError(
                f"{self.path} has changed ({names}) since this model was loaded from it or saved to it, "
                "and that change would be lost. Choose another folder, load it again, or save with overwrite=True."
            )

    def finish_pending(self, replaces: Sequence[str]) -> None:
        """Put in place a save that was committed and then killed, so that it hides no later change to the folder."""
        with self._saving():
            self._install_pending(replaces)

    @contextmanager
    def holding_off_saves(self) -> Iterator[None]:
        """Make saves wait. This does nothing in a folder that the process cannot write to."""
        with ExitStack() as stack:
            with suppress(OSError):
                stack.enter_context(self._lock())
            yield

    def config(self) -> bytes | None:
        """The content of its config.json, if it has one."""
        return _content(current(self.path) / CONFIG_FILE)

    @property
    def _scratch(self) -> Path:
        return self.path / ".staging"

    def _lock(self) -> AbstractContextManager[None]:
        return locked(self.path / ".saving", f"Another process is saving to {self.path}.", _PATIENCE)

    @contextmanager
    def _saving(self) -> Iterator[None]:
        with self._lock():
            try:
                yield
            finally:
                shutil.rmtree(self._scratch, ignore_errors=True)

    def _install_pending(self, replaces: Iterable[str]) -> None:
        folder = self.path
        scratch = self._scratch
        pending = self.path / PENDING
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


@dataclass
class Draft:
    """Where a save is written. Once it is committed, `version` is what it has made of the folder."""

    path: Path
    version: Version = field(init=False)


def current(folder: Path, name: str = "") -> Path:
    """Where the latest complete save in `folder` is, or its entry `name`."""
    if (folder / PENDING).is_symlink():
        raise InputError(f"{folder / PENDING} is a link to a place outside the folder. Remove it.")
    pending = folder / PENDING / name
    return pending if pending.exists() else folder / name


def stamp(path: Path) -> Stamp | None:
    try:
        status = path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_ino, status.st_mtime_ns


def saved_value(config: bytes | None, name: str) -> Any:
    """From a config.json that is about to be replaced, and so may be absent or damaged."""
    try:
        return json.loads(config or "{}").get(name)
    except (ValueError, AttributeError):
        return None


def saved_variant(config: bytes | None) -> str | None:
    """That of the weights. A name that could act as a pattern or a path is not followed."""
    variant = saved_value(config, "weights_variant")
    return variant if isinstance(variant, str) and re.fullmatch(r"[\w.-]+", variant) else None


def _version(folder: Path, home: Path) -> Version:
    """That of `folder`, with the paths that its files have, or will have, in `home`."""
    home = home.resolve()
    # A save may begin or end while the files are looked at, so pending ones are looked for both before and after.
    pending = [stamp(folder / name) for name in _PENDING_SAVES]
    stamps = {home / path.relative_to(folder): stamp(path) for pattern in _STAMPED for path in folder.glob(pattern)}
    described_by = _RECORDS if current(folder, CONFIG_FILE).exists() else (MODEL_MANIFEST, MANIFEST_FILE)
    records = {home / name: _content(current(folder) / name) for name in described_by}
    pending += [stamp(folder / name) for name in _PENDING_SAVES]
    return Version(
        folder=home,
        records={path: content for path, content in records.items() if content is not None},
        stamps={path: found for path, found in stamps.items() if found},
        pending=tuple(filter(None, pending)),
    )


def _content(path: Path) -> bytes | None:
    try:
        return path.read_bytes() if path.is_file() else None
    except FileNotFoundError:  # a save has just moved it
        return None
