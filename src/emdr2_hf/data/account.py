"""What was read of a folder, what was left out, and why."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path, PurePosixPath

from emdr2_hf._words import counted, inert
from emdr2_hf.errors import InputError, LeftOutWarning, warn

_CAUSES_SHOWN, _NAMES_SHOWN = 20, 5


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
        if lines := self._omissions([why for why in _NOTABLE if why is not Why.HIDDEN]):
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
