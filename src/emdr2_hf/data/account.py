"""What is left out of a folder and why: the rules that decide it, and the account that the user gets."""

import functools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path, PurePosixPath

from pathspec import GitIgnoreSpec

from emdr2_hf.core.errors import InputError, LeftOutWarning, warn
from emdr2_hf.core.words import counted, inert

_CAUSES_SHOWN = 20
_NAMES_SHOWN = 5


class Why(Enum):
    """The reasons to leave an entry out, in the order in which an account gives them."""

    NO_PASSAGES = "with no column of text"
    SINGLE_RECORD = "with one JSON record and no 'text' key"
    QUESTIONS = "of questions"
    NO_TEXT = "with no text"
    NO_READER = "in a format that has no reader"
    ILLUSTRATION = "with a picture that a document shows"
    FOLDER_LINK = "linked to a folder"
    PRIVATE_LINK = "linked to a file that is outside the folder or left out"
    EXCLUDED = "excluded by your patterns"
    IGNORED = "excluded by .gitignore (the pattern '!*' in exclude reads them)"
    INSTALLED = "of installed packages or caches"
    MODEL = "with a saved model"
    HIDDEN = "hidden"


# If such an entry has given passages before, something has happened to it that its owner may not know of.
_ACCIDENTS = (Why.NO_PASSAGES, Why.QUESTIONS, Why.NO_TEXT, Why.NO_READER, Why.ILLUSTRATION, Why.FOLDER_LINK)
_NOTABLE = [why for why in Why if why is not Why.ILLUSTRATION]


@dataclass
class Account:
    """Entries are named by their paths within the folder."""

    place: str
    documents: list[str] = field(default_factory=list)
    tables: list[str] = field(default_factory=list)
    left_out: dict[str, Why] = field(default_factory=dict)
    left_out_columns: Counter[str] = field(default_factory=Counter)
    unreadable: dict[str, str] = field(default_factory=dict)  # with the causes
    digests: dict[str, str] = field(default_factory=dict)  # of the documents' files
    unchanged: set[str] = field(default_factory=set)  # the documents that needed no reading, and so gave no rows

    def fail(self, name: str, error: InputError) -> None:
        self.left_out.pop(name, None)
        self.documents = [other for other in self.documents if other != name]
        self.tables = [other for other in self.tables if other != name]
        self.unreadable[name] = printable(str(error))

    def expect(self, files: Iterable[str]) -> None:
        """These gave passages before. One that is still there and gives none by accident counts as unreadable."""
        for file in files:
            for name in with_parents(file):
                if self.left_out.get(name) in _ACCIDENTS:
                    problem = f"gave passages before, and is now an entry {self.left_out[name].value}"
                    self.fail(name, InputError(f"{Path(self.place, name)} {problem}."))

    def failed_at(self, file: str) -> bool:
        """Whether the file, or a folder that it is in, could not be read."""
        return any(name in self.unreadable for name in with_parents(file))

    def require_all_readable(self) -> None:
        if self.unreadable:
            raise InputError(f"{printable(self.place)} has {self._failures()}")

    def report(self) -> None:
        """Warn of all that is not read. Hidden files are too common for that."""
        if self.unreadable:
            warn(f"{printable(self.place)}: skipped {self._failures()}")
        lines = self._omissions([why for why in _NOTABLE if why is not Why.HIDDEN])
        if lines:
            warn(_indented(f"{printable(self.place)}: left out", lines), LeftOutWarning)

    def nothing_read(self) -> InputError:
        failures = [self._failures()] if self.unreadable else []
        lines = [*failures, *self._omissions(Why)]
        problem = f"No passages found in {printable(self.place)}."
        return InputError(_indented(f"{problem} Left out:", lines) if lines else problem)

    def __str__(self) -> str:
        read = counted(len(self.documents), "document")
        if self.tables:
            read += f" and {counted(len(self.tables), 'table')} of passages"
        summary = f"Read {read} in {printable(self.place)}."
        failures = [_entries(list(self.unreadable), "that cannot be read")] if self.unreadable else []
        lines = [*failures, *self._omissions(_NOTABLE)]
        return _indented(f"{summary} Left out:", lines) if lines else summary

    def _failures(self) -> str:
        causes = list(self.unreadable.values())
        heading = f"{counted(len(causes), 'entry', 'entries')} that cannot be read:"
        return _indented(heading, first_of(causes, _CAUSES_SHOWN))

    def _omissions(self, reasons: Iterable[Why]) -> list[str]:
        names = defaultdict[Why, list[str]](list)
        for name, why in self.left_out.items():
            names[why].append(name)
        lines = [_entries(names[why], why.value) for why in reasons if names[why]]
        if self.left_out_columns:
            shown = ", ".join(first_of(list(self.left_out_columns), _NAMES_SHOWN))
            count = counted(len(self.left_out_columns), "column")
            lines.append(f"{count} that may be private (tables keep all if you name their text column): {shown}")
        return lines


def with_parents(name: str) -> list[str]:
    """As in "a/b.md", "a" and "."."""
    return [name, *map(str, PurePosixPath(name).parents)]


def printable(name: str) -> str:
    """Bytes of a file's name that are not UTF-8 become escapes, so that two such names stay different."""
    return os.fsencode(name).decode("utf-8", "backslashreplace")


def first_of(items: list[str], most: int) -> list[str]:
    shown = [inert(item) for item in items[:most]]
    return [*shown, f"and {len(items) - most:,} more"] if len(items) > most else shown


def _entries(names: list[str], reason: str) -> str:
    return f"{counted(len(names), 'entry', 'entries')} {reason}: {', '.join(first_of(names, _NAMES_SHOWN))}"


def _indented(heading: str, lines: list[str]) -> str:
    return "\n  ".join([heading, *lines])


# Which entries of a folder its owner does not mean to have searched.


_INSTALLED = re.compile(r"node_modules|bower_components|site-packages|__pycache__|venv|.*\.(egg|dist)-info")
_MARKS_OF_INSTALLED = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")


class Rules:
    """Patterns are written as in .gitignore. Those of `exclude` start at `root`, and win over any such file's."""

    def __init__(self, root: Path, exclude: Sequence[str] = ()) -> None:
        self._root = root.resolve()
        self._excluded = _compiled_patterns(exclude)
        self._patterns_in = functools.cache(_gitignore)
        self._above = self._repository_folders()
        self._folders_with_a_say = functools.cache(self._folders_with_patterns)

    def against(self, name: Path) -> Why | None:
        """Why to leave out an entry, given by its path within a root whose folders on the way there are read."""
        path = self._root / name
        why = against_any_reading(path)
        if why:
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
    given = [exclude] if isinstance(exclude, str | os.PathLike) else exclude
    patterns = []
    for pattern in map(os.fspath, given):
        patterns.append(pattern)
        path = Path(pattern).parent.resolve() / Path(pattern).name
        if pattern.startswith("./"):
            patterns.append(pattern.removeprefix("."))
        if os.path.lexists(path) and folder.resolve() in path.parents:
            patterns.append(pattern_for(path.relative_to(folder.resolve())))
    _compiled_patterns(patterns)  # which refuses what is no pattern
    return tuple(patterns)


def pattern_for(name: Path) -> str:
    """The pattern for one path within the root."""
    return "/" + re.sub(r"[\\*?\[\]]", r"\\\g<0>", name.as_posix())


def _compiled_patterns(patterns: Sequence[str]) -> GitIgnoreSpec:
    try:
        return GitIgnoreSpec.from_lines(patterns)
    except (ValueError, re.error) as error:
        raise InputError(f"exclude takes patterns as in .gitignore, such as 'drafts/' or '*.pdf'. {error}") from None


def _gitignore(folder: Path) -> GitIgnoreSpec:
    """Like git, this passes over a line that is no pattern."""
    file = folder / ".gitignore"
    spec = GitIgnoreSpec([])
    lines = file.read_text("utf-8-sig", "surrogateescape").splitlines() if file.is_file() else []
    for line in lines:
        with suppress(InputError):
            spec += _compiled_patterns([line])
    return spec


def _as_matched(path: Path, folder: Path) -> str:
    name = path.relative_to(folder).as_posix()
    return f"{name}/" if path.is_dir() else name
