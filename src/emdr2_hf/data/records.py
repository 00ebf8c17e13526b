"""A source as a stream of records, each with its place for error messages. A file is judged by its content."""

import ast
import codecs
import csv
import gzip
import io
import json
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import IO, Any, TypeAlias

from datasets import Dataset

from emdr2_hf._files import StrPath
from emdr2_hf.errors import InputError

Source: TypeAlias = StrPath | Dataset | Iterable[Any]
Record = tuple[str, dict[str, Any]]
SquadReader = Callable[[dict[str, Any], int, dict[str, Any]], Iterable[dict[str, Any]]]

_MAX_CELL = 2**27
_KNOWN_COLUMNS = {"id", "title", "text", "question", "answer", "answers"}


class _TypedFloat(float):
    """A JSON number that remembers its spelling, so that the answer 1.50 does not become 1.5."""

    typed: str

    def __new__(cls, typed: str) -> "_TypedFloat":
        number = super().__new__(cls, typed)
        number.typed = typed
        return number


def describe(source: Source) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "the given rows"


def read_records(source: Source, *, bare: str, squad: SquadReader) -> Iterator[Record]:
    """Yield the records of a source.

    `bare` is the column that a plain string fills. `squad` gives the records of one paragraph of a SQuAD file,
    from its article, its number in the article and the paragraph itself.
    """
    if isinstance(source, str | os.PathLike):
        rows = _read_file(Path(source), squad)
    elif isinstance(source, Mapping) or not isinstance(source, Iterable):
        raise InputError(f"Expected a file name, a Dataset or a list of rows, not a {type(source).__name__}.")
    else:
        plain = source.with_format(None) if isinstance(source, Dataset) else source
        rows = ((f"row {number}", row) for number, row in enumerate(plain, 1))
    for place, row in rows:
        if isinstance(row, str):
            row = {bare: row}
        if not isinstance(row, Mapping):
            raise InputError(f"{place}: expected named fields or a string, not {row!r:.60}.")
        yield place, _name_columns(place, list(row), list(row.values()))


def as_text(place: str, name: str, value: Any) -> str:
    """A cell as the string that was typed."""
    if isinstance(value, _TypedFloat):
        return value.typed
    if isinstance(value, bool) or not isinstance(value, str | int | float) or value != value:
        raise InputError(f"{place}: {name} must be text, not {value!r:.60}.")
    text = str(value)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{place}: {name} is not valid Unicode ({error.reason}).") from None
    return text


def required_text(place: str, row: dict[str, Any], name: str) -> str:
    if name not in row:
        raise InputError(f"{place}: no {name!r} column. The columns are: {', '.join(row):.200}.")
    text = "" if row[name] is None else as_text(place, name, row[name])
    if not text.strip():
        raise InputError(f"{place}: the {name} is empty.")
    return text


def parse_list(cell: str) -> list[Any] | None:
    """The items of a JSON or Python list of strings and numbers, or None if the cell is not one. Runs no code."""
    cell = cell.strip()
    if not (cell.startswith("[") and cell.endswith("]")):
        return None
    try:
        return list(json.loads(cell, parse_float=_TypedFloat))
    except (ValueError, RecursionError):
        pass
    try:
        node = ast.parse(cell, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    if not isinstance(node, ast.List):
        return None
    items = [item for item in node.elts if isinstance(item, ast.Constant)]
    if len(items) < len(node.elts):
        return None
    return [item.value if isinstance(item.value, str) else ast.get_source_segment(cell, item) for item in items]


def _name_columns(place: str, names: list[Any], values: list[Any]) -> dict[str, Any]:
    row = {}
    for name, value in zip(names, values, strict=True):
        name = str(name).strip()
        name = name.lower() if name.lower() in _KNOWN_COLUMNS else name
        if name in row:
            raise InputError(f"{place}: two columns are named {name!r}.")
        row[name] = value
    return row


def _open(path: Path) -> IO[str]:
    with path.open("rb") as probe:
        zipped = probe.read(2) == b"\x1f\x8b"
    raw: Any = gzip.open(path) if zipped else path.open("rb")  # noqa: SIM115
    utf16 = raw.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return io.TextIOWrapper(raw, encoding="utf-16" if utf16 else "utf-8-sig")


def _read_file(path: Path, squad: SquadReader) -> Iterator[tuple[str, Any]]:
    if not path.is_file():
        raise InputError(f"{path} is a folder; name a file." if path.is_dir() else f"{path}: no such file.")
    try:
        with _open(path) as file:
            head = []
            for line in file:
                head.append(line)
                if line.strip(" \t\n,;"):
                    break
            first, lines = "".join(head[-1:]), chain(head, file)
            if first.lstrip().startswith(("{", "[")):
                yield from _unpack(_read_json(path, first, lines), squad)
            else:
                yield from _read_table(path, first, lines)
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8. ({error})") from None
    except (EOFError, OSError, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {error}") from None


def _read_json(path: Path, first: str, lines: Iterable[str]) -> Iterator[tuple[str, Any]]:
    def parse(text: str, line: int) -> Any:
        try:
            return json.loads(text, parse_float=_TypedFloat)
        except json.JSONDecodeError as error:
            raise InputError(f"{path}, line {line + error.lineno - 1}: not valid JSON ({error.msg}).") from None
        except (RecursionError, ValueError) as error:
            raise InputError(f"{path}, line {line}: unusable JSON ({error}).") from None

    if first.lstrip().startswith("{") and first.rstrip().endswith("}"):
        for number, line in enumerate(lines, 1):
            if line.strip():
                yield f"{path}, line {number}", parse(line.rstrip(), number)
    else:
        yield str(path), parse("".join(lines), 1)


def _unpack(values: Iterable[tuple[str, Any]], squad: SquadReader) -> Iterator[tuple[str, Any]]:
    for place, value in values:
        if isinstance(value, list):
            yield from ((f"{place}, item {number}", item) for number, item in enumerate(value, 1))
        elif isinstance(value, dict) and isinstance(value.get("data"), list) and not _KNOWN_COLUMNS & set(value):
            for number, article in enumerate(value["data"], 1):
                try:
                    for index, paragraph in enumerate(article["paragraphs"]):
                        where = f"{place}, article {number}, paragraph {index + 1}"
                        yield from ((where, row) for row in squad(article, index, paragraph))
                except (KeyError, TypeError, AttributeError) as error:
                    raise InputError(f"{place}, article {number}: not in SQuAD's layout ({error!r}).") from None
        else:
            yield place, value


def _read_table(path: Path, first: str, lines: Iterable[str]) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL))
    reader = csv.reader(lines, delimiter="\t" if "\t" in first else max(",;", key=first.count), strict=True)
    header: list[str] | None = None
    line = 1
    try:
        for cells in reader:
            place, line = f"{path}, line {line}", reader.line_num + 1
            if not any(cell.strip() for cell in cells):
                continue
            if header is None:
                if len(cells) != 2 or parse_list(cells[1]) is None:
                    header = cells
                    if not _KNOWN_COLUMNS & {cell.strip().lower() for cell in cells}:
                        raise InputError(
                            f"{place}: expected a header that names a 'text' or 'question' column, "
                            f"or a question and a list of answers; found {cells!r:.120}."
                        )
                    continue
                header = ["question", "answers"]  # DPR's question files have no header
            if len(cells) != len(header):
                raise InputError(f"{place}: expected {len(header)} cells, found {len(cells)}.")
            named = [(name, cell) for name, cell in zip(header, cells, strict=True) if name.strip() or cell.strip()]
            yield place, _name_columns(place, [name for name, _ in named], [cell for _, cell in named])
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: broken quoting ({error}). A cell that begins with a quotation mark "
            "must end with one, and double those inside it."
        ) from None
