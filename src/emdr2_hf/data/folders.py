"""The rows of a folder: its tables, and then its documents."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from emdr2_hf._words import counted
from emdr2_hf.data.cells import optional_text, required_text
from emdr2_hf.data.columns import Columns
from emdr2_hf.data.documents.readers import suffix
from emdr2_hf.data.files import Rows, document_row, file_rows, readable
from emdr2_hf.data.grids import NoHeaderError
from emdr2_hf.errors import InputError, warn

_TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".xlsx")
_NAMED = 20


@dataclass
class Unreadable:
    """Why files or folders could not be read, by their relative paths. If `strict`, the first one is an error."""

    strict: bool = False
    causes: dict[str, str] = field(default_factory=dict)

    def note(self, name: str, error: InputError) -> None:
        if self.strict:
            raise error
        self.causes[name] = str(error)

    def covers(self, name: str) -> bool:
        return name in self.causes or any(parent.as_posix() in self.causes for parent in Path(name).parents)

    def __str__(self) -> str:
        more = [f"And {len(self.causes) - _NAMED:,} more."] * (len(self.causes) > _NAMED)
        lines = [*list(self.causes.values())[:_NAMED], *more]
        return "\n  ".join([f"{counted(len(self.causes), 'entry', 'entries')} that cannot be read:", *lines])


def folder_rows(folder: Path, columns: Columns, readers: Mapping[str, str], unreadable: Unreadable) -> Rows:
    """`readers` names the reader of each suffix. Beside documents, only the tables that hold passages are read."""
    names = {path: path.relative_to(folder).as_posix() for path in _visible(folder, folder, unreadable)}
    documents = [path for path in names if suffix(path) in readers and not path.is_dir()]
    tables = [path for path in names if suffix(path) in _TABLE_SUFFIXES and suffix(path) not in readers]
    tables = [path for path in tables if path.is_file()]
    tables = _with_passages({path: names[path] for path in tables}, columns, unreadable) if documents else tables
    others = [
        names[path] for path in sorted(set(names) - {*documents, *tables}) if names[path] not in unreadable.causes
    ]
    _report(folder, others, f"that {'hold no passages or have no reader' if readers else 'are no tables'}")
    for path in tables:
        for place, row in file_rows(path, columns):
            yield place, {"file": names[path], **row} if readers and isinstance(row, Mapping) else row
    empty, found = [], bool(tables)
    for path in documents:
        try:
            if not path.is_file():
                raise InputError(f"{path} is a broken link, a pipe or a device.")
            document = document_row(path, names[path], readers[suffix(path)])
        except InputError as error:
            unreadable.note(names[path], error)
            continue
        if document["text"].strip():
            found = True
            yield str(path), document
        else:
            empty.append(names[path])
    _report(folder, empty, "with no text (a scan needs OCR first)")
    if unreadable.causes and not found:
        raise InputError(f"{folder} has no passages, and {unreadable}")
    if unreadable.causes:
        warn(f"{folder}: skipped {unreadable}")


def _with_passages(tables: dict[Path, str], columns: Columns, unreadable: Unreadable) -> list[Path]:
    """Beside documents, one bad table must not stop the rest. So each is read through before it gives a row."""
    sound, ids = [], set[str]()
    for path, name in tables.items():
        try:
            with warnings.catch_warnings(action="ignore"):
                own = _checked_ids(path, columns, ids)
        except NoHeaderError:
            continue
        except InputError as error:
            unreadable.note(name, error)
            continue
        sound += [path] * (own is not None)
        ids |= own or set()
    return sound


def _checked_ids(path: Path, columns: Columns, taken: set[str]) -> set[str] | None:
    """None if it holds no passages. Questions often have a column such as `context` too."""
    ids = None
    for place, row in file_rows(path, columns):
        if ids is None:
            if not (isinstance(row, Mapping) and columns.has_main(row)) or Columns({"question": ()}).has_main(row):
                return None
            ids = set[str]()
        named = columns.named(place, row) if isinstance(row, Mapping) else {"text": row}
        required_text(place, named, "text")
        if (key := optional_text(place, named, "id")) in ids or key in taken:
            raise InputError(f"{place}: the id {key!r} was already used.")
        ids.update(filter(None, [key]))
    return ids


def _visible(folder: Path, root: Path, unreadable: Unreadable) -> Iterator[Path]:
    """Without hidden files and the lock files of Office. A saved model is one entry."""
    try:
        with readable(folder):
            entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "~$")))
    except InputError as error:
        unreadable.note(folder.relative_to(root).as_posix(), error)
        return
    for entry in entries:
        inside = entry.is_dir() and not entry.is_symlink() and not any(entry.glob("question_tokenizer"))
        yield from _visible(entry, root, unreadable) if inside else [entry]


def _report(folder: Path, names: list[str], reason: str) -> None:
    if names:
        # Tables come first, since they are the likeliest to have been meant.
        shown = sorted(names, key=lambda name: suffix(Path(name)) not in _TABLE_SUFFIXES)[:5]
        warn(f"{folder}: skipped {counted(len(names), 'entry', 'entries')} {reason}, such as {', '.join(shown)}.")
