"""Which entries of a folder its owner does not mean to have searched."""

import functools
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from pathspec import GitIgnoreSpec

from emdr2_hf.data.account import Why
from emdr2_hf.errors import InputError

_INSTALLED = re.compile(r"node_modules|bower_components|site-packages|__pycache__|venv|.*\.(egg|dist)-info")
_MARKS_OF_INSTALLED = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")


class Rules:
    """Patterns are written as in .gitignore. Those of `exclude` start at `root`, and win over any such file's."""

    def __init__(self, root: Path, exclude: Sequence[str] = ()) -> None:
        self._root = root.resolve()
        self._excluded = _compiled(exclude)
        self._patterns_in = functools.cache(_gitignore)
        self._above = self._repository_folders()
        self._folders_with_a_say = functools.cache(self._folders_with_patterns)

    def against(self, name: Path) -> Why | None:
        """Why to leave out an entry, given by its path within a root whose folders on the way there are read."""
        path = self._root / name
        if why := against_any_reading(path):
            return why
        excluded = self._excluded.check_file(_as_matched(path, self._root)).include if self._excluded else None
        if excluded:
            return Why.EXCLUDED
        if excluded is None and self._is_ignored(path, self._folders_with_a_say(name.parent)):
            return Why.IGNORED
        return self._against_link(path) if path.is_symlink() and path.exists() else None

    def reaches(self, name: Path) -> bool:
        """Whether neither the entry nor a folder on the way to it is left out."""
        return not any(self.against(step) for step in (name, *name.parents) if step.name)

    def _folders_with_patterns(self, inner: Path) -> list[Path]:
        """Of a folder within the root and those around it, the ones that have a .gitignore, the nearest first."""
        folders = [*(self._root / folder for folder in (inner, *inner.parents)), *self._above]
        return [folder for folder in folders if self._patterns_in(folder)]

    def _against_link(self, link: Path) -> Why | None:
        target = link.resolve()
        is_read_too = target.is_relative_to(self._root) and self.reaches(target.relative_to(self._root))
        return None if is_read_too else Why.PRIVATE_LINK

    def _is_ignored(self, path: Path, folders: Iterable[Path]) -> bool:
        """The first of the folders whose .gitignore mentions the path decides."""
        for folder in folders:
            verdict = self._patterns_in(folder).check_file(_as_matched(path, folder)).include
            if verdict is not None:
                return verdict
        return False

    def _repository_folders(self) -> list[Path]:
        """Those above the root, up to the top of its git repository. They have no say if they ignore it whole."""
        way = [self._root, *self._root.parents]
        top = next((number for number, folder in enumerate(way) if os.path.lexists(folder / ".git")), 0)
        above = way[1 : top + 1]
        ignored = any(self._is_ignored(way[number], above[number:]) for number in range(top))
        return [] if ignored else above


def against_any_reading(path: Path) -> Why | None:
    """What no pattern brings back. Office's lock files count as hidden."""
    if path.name.startswith((".", "~$")):
        return Why.HIDDEN
    if not path.is_dir():
        return None
    if _INSTALLED.fullmatch(path.name) or any((path / mark).exists() for mark in _MARKS_OF_INSTALLED):
        return Why.INSTALLED
    if (path / "question_tokenizer").exists():
        return Why.MODEL
    return Why.FOLDER_LINK if path.is_symlink() else None


def exclusions(exclude: str | Iterable[str], folder: Path) -> tuple[str, ...]:
    """The user's patterns. One that is the path of something in the folder, as a shell completes it, means that too."""
    patterns = []
    for pattern in map(os.fspath, [exclude] if isinstance(exclude, str | os.PathLike) else exclude):
        patterns.append(pattern)
        path = Path(pattern).parent.resolve() / Path(pattern).name
        if pattern.startswith("./"):
            patterns.append(pattern.removeprefix("."))
        if os.path.lexists(path) and folder.resolve() in path.parents:
            patterns.append(exactly(path.relative_to(folder.resolve())))
    _compiled(patterns)
    return tuple(patterns)


def exactly(name: Path) -> str:
    """The pattern for one path within the root."""
    return "/" + re.sub(r"[\\*?\[\]]", r"\\\g<0>", name.as_posix())


def _compiled(patterns: Sequence[str]) -> GitIgnoreSpec:
    try:
        return GitIgnoreSpec.from_lines(patterns)
    except (ValueError, re.error) as error:
        raise InputError(f"exclude takes patterns as in .gitignore, such as 'drafts/' or '*.pdf'. {error}") from None


def _gitignore(folder: Path) -> GitIgnoreSpec:
    """Like git, this passes over a line that is no pattern."""
    file, spec = folder / ".gitignore", GitIgnoreSpec([])
    lines = file.read_text("utf-8-sig", "surrogateescape").splitlines() if file.is_file() else []
    for line in lines:
        with suppress(InputError):
            spec += _compiled([line])
    return spec


def _as_matched(path: Path, folder: Path) -> str:
    name = path.relative_to(folder).as_posix()
    return f"{name}/" if path.is_dir() else name
