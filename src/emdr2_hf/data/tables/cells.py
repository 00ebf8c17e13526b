"""A table's cells as records: their text, their header, and the columns that a loader needs."""

import ast
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from emdr2_hf.core.errors import InputError, warn
from emdr2_hf.core.validation import require_known
from emdr2_hf.core.words import counted

# Values as the strings that were typed.


_LONGEST_LIST = 1_000_000  # characters; Python's parser needs hundreds of bytes for each


class TypedFloat(float):
    """A JSON number that remembers its spelling, so that the answer 1.50 does not become 1.5."""

    typed: str

    def __new__(cls, typed: str) -> "TypedFloat":
        number = super().__new__(cls, typed)
        number.typed = typed
        return number


class Cell(NamedTuple):
    """What a sheet shows in one place. A cell that is merged with the one on its left `continues` it."""

    text: str
    link: str | None = None
    bold: bool = False
    continues: bool = False


class Line(NamedTuple):
    """A row of a sheet, with its filled cells by their columns' numbers. `after_gap` tells of an empty row above."""

    number: int
    cells: dict[int, Cell]
    after_gap: bool

    @property
    def own(self) -> list[Cell]:
        """With each merged cell once."""
        return [cell for cell in self.cells.values() if not cell.continues]


def as_text(place: str, name: str, value: Any) -> str:
    if isinstance(value, TypedFloat):
        return value.typed
    if isinstance(value, bool) or not isinstance(value, str | int | float) or value != value:
        raise InputError(f"{place}: {name} must be text, not {value!r:.60}.")
    text = str(value)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{place}: {name} is not valid Unicode ({error.reason}).") from None
    return text


def optional_text(place: str, row: dict[str, Any], name: str) -> str:
    value = row.get(name)
    return "" if value is None or value != value else as_text(place, name, value)


def required_text(place: str, row: dict[str, Any], name: str) -> str:
    if name not in row:
        raise InputError(f"{place}: no {name!r} column. The columns are: {', '.join(row):.200}.")
    text = optional_text(place, row, name)
    if not text.strip():
        raise InputError(f"{place}: the {name} is empty.")
    return text


def parse_list(cell: str) -> list[Any] | None:
    """The items of a JSON or Python list of strings and numbers, or None if the cell is not one. Runs no code."""
    cell = cell.strip()
    if not (cell.startswith("[") and cell.endswith("]")) or len(cell) > _LONGEST_LIST:
        return None
    try:
        items = json.loads(cell, parse_float=TypedFloat)
        return [json.dumps(item) if item is None or isinstance(item, bool) else item for item in items]
    except (ValueError, RecursionError):
        pass
    try:
        node = ast.parse(cell, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    if not isinstance(node, ast.List):
        return None
    constants = [item for item in node.elts if isinstance(item, ast.Constant)]
    if len(constants) < len(node.elts):
        return None
    return [item.value if isinstance(item.value, str) else ast.get_source_segment(cell, item) for item in constants]


# Finding the columns that a loader needs: by their usual names, in any case, or as the user names them.


_UsualNames = Mapping[str, Sequence[str]]
_HINT_OF_A_SECRET = re.compile(
    r"(?i)pass(wd|word|phrase)|pwd|secret(?!ar)|credential|^authorization$|(api|access|private)[\W_]?key|token$"
)
_NAME_OF_A_SECRET = re.compile(
    r"(?i)(pass(wd|word|phrase)|(api|access|auth|private|secret)[ _-]?(key|token))(s|[ _-]?hash)?"
)


class Columns:
    """`usual` gives each of our names its other names, and its first entry is the column that every row needs."""

    def __init__(self, usual: _UsualNames, chosen: Mapping[str, str] | None = None) -> None:
        if not isinstance(chosen, Mapping | None):
            raise InputError(f'columns must map our names to yours, as in {{"text": "body"}}, not {chosen!r:.60}.')
        for name in chosen or ():
            require_known("column to name", name, usual)
        self._usual = usual
        self._chosen = dict(chosen or {})
        self.main = next(iter(usual), "text")
        self._last: tuple[tuple[Any, ...], list[str]] = ((), [])

    def has_main(self, names: Iterable[Any]) -> bool:
        known = [self._chosen[self.main]] if self.main in self._chosen else [self.main, *self._usual.get(self.main, ())]
        return not set(map(_key, known)).isdisjoint(map(_key, names))

    @property
    def main_is_named(self) -> bool:
        return self.main in self._chosen

    def is_sure_of(self, names: Iterable[Any]) -> bool:
        """Whether the main column is there under our name or the user's, and not merely under a usual one."""
        return _key(self._chosen.get(self.main, self.main)) in map(_key, names)

    def knows_all(self, names: Iterable[Any]) -> bool:
        known = {_key(name) for role, others in self._usual.items() for name in (role, *others)}
        return known.issuperset(map(_key, names))

    def origin(self, name: str) -> str | None:
        """The usual name that the last row had for one of our columns; None if the user named it."""
        given, ours = self._last
        return _key(given[ours.index(name)]) if name in ours and name not in self._chosen else None

    def named(self, place: str, row: Mapping[Any, Any]) -> dict[str, Any]:
        names = tuple(row)
        if names != self._last[0]:
            self._last = names, self._renamed(place, [str(name).strip() for name in names])
        return dict(zip(self._last[1], row.values(), strict=True))

    def _renamed(self, place: str, names: list[str]) -> list[str]:
        ours: dict[str, str] = {}
        for role in sorted(self._usual, key=lambda role: role not in self._chosen):
            wanted = [[self._chosen[role]]] if role in self._chosen else [[role], self._usual[role]]
            matches = ([n for n in names if _key(n) in map(_key, group) and n not in ours] for group in wanted)
            found = next(filter(None, matches), [])
            if len(found) > 1:
                raise InputError(
                    f"{place}: both {found[0]!r} and {found[1]!r} could be the {role}. Rename one, or name the column: "
                    + how_to_name(role, found[0])
                )
            if not found and role in self._chosen:
                raise InputError(
                    f"{place}: no {self._chosen[role]!r} column. The columns are: {', '.join(names):.200}."
                )
            ours |= dict.fromkeys(found, role)
        # A column that loses its name to the user's choice is kept under another.
        renamed = [ours.get(name, f"original_{name}" if name in ours.values() else name) for name in names]
        require_distinct(place, renamed)
        return renamed


def how_to_name(role: str, name: str) -> str:
    return f"columns={{{role!r}: {name!r}}}, or {role}={name} after --passage-columns or --question-columns."


def require_distinct(place: str, names: Sequence[str]) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise InputError(f"{place}: two columns are named {name!r}.")
        seen.add(name)


def column_pairs(pairs: Sequence[str] | None) -> dict[str, str] | None:
    """The command line's `text=body id=key` as a mapping."""
    for pair in pairs or ():
        if "=" not in pair:
            raise InputError(f"Name a column as in text=body, not {pair!r}.")
    return {pair.partition("=")[0]: pair.partition("=")[2] for pair in pairs} if pairs else None


def may_name_a_secret(column: str) -> bool:
    """For a column beside a passage's text. Leaving it out loses only a filter, so a hint is enough."""
    return bool(_HINT_OF_A_SECRET.search(column))


def names_a_secret(column: str) -> bool:
    """For a column of a spreadsheet that is read as a document. Leaving it out loses text, so its whole name counts."""
    return bool(_NAME_OF_A_SECRET.fullmatch(column.strip()))


def _key(name: Any) -> str:
    return "_".join(str(name).lower().split())


# Rows of cells, from a text table or a sheet, as records: finding the header, and naming the cells.


TITLE_ROWS = 20  # how far down a header is looked for
_LONGEST_LABEL = 50  # characters
Row = tuple[str, list[str]]


class NoHeaderError(InputError):
    @classmethod
    def at(cls, first: Row, columns: Columns) -> "NoHeaderError":
        place, cells = first
        advice = "Add a header, or name the column: " + how_to_name(columns.main, "NAME")
        return cls(f"{place}: no {columns.main!r} column in {cells!r:.120}. {advice}")


class Header(NamedTuple):
    top: int  # the table's first row, below any title
    start: int  # the first row of data: the same, if the names are implied
    names: list[str]


def find_header(rows: list[list[str]], columns: Columns) -> Header | None:
    """Where a table begins among a file's first filled rows, and the names of its columns."""
    named = [(number, cells) for number, cells in enumerate(rows) if columns.has_main(cells)]
    if columns.main == "text" and not columns.main_is_named:
        named = [(number, cells) for number, cells in named if not _is_data(cells, rows[:number], columns)]
    if not named:
        return _implied_header(rows) if columns.main == "question" else None
    # A title that happens to be a column's name stands alone in its row, above a wider header.
    wide = [(number, cells) for number, cells in named if _width(cells) > 1]
    number, names = (wide or named)[0]
    return Header(number, number + 1, names)


def _implied_header(rows: list[list[str]]) -> Header | None:
    """DPR's question files have none: each row is a question, and a list of answers."""
    for number, cells in enumerate(rows):
        kinds = ["question" if parse_list(cell) is None else "answers" for cell in cells[:2]]
        if len(set(kinds)) == 2:
            return Header(number, number, kinds + [""] * len(cells[2:]))
        if is_filled(cells[1:]):  # no title, but a row that is wrong
            break
    return None


def find_table(rows: list[list[str]], columns: Columns) -> Header | None:
    """A column that only happens to be headed "Content" or "Text", as in a packing list, makes no table of passages."""
    header = find_header(rows, columns)
    if header is None or columns.main != "text" or columns.main_is_named:
        return header
    column = next(number for number, name in enumerate(header.names) if columns.has_main([name]))
    is_a_programs = header.names[column].islower() or "id" in header.names  # people write capitals
    if is_a_programs or columns.knows_all(filter(str.strip, header.names)):
        return header
    texts = [cells[column].strip() if column < len(cells) else "" for cells in rows[header.start :]]
    return header if all(texts) and 2 * sum(map(_is_prose, texts)) >= len(texts) else None


def _is_prose(text: str) -> bool:
    return len(text) > _LONGEST_LABEL or bool(re.search(r"[.!?\u3002\uff01\uff1f]\W?$", text))


def _is_data(cells: list[str], above: list[list[str]], columns: Columns) -> bool:
    """Whether a word such as "body" or "text" is only a value in another kind of table, under a row that is as wide."""
    width = _width(cells)
    is_wholly_ours = width > 1 and columns.knows_all(cell for cell in cells if cell.strip())
    return not is_wholly_ours and any(_width(row) >= max(width, 2) for row in above)


def _width(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def is_filled(cells: list[str]) -> bool:
    return any(cell.strip() for cell in cells)


def grid_records(rows: Iterable[Row], columns: Columns, ragged: bool = False) -> Iterator[tuple[str, dict[str, str]]]:
    """A `ragged` grid leaves out the empty cells at the end of a row."""
    rest = ((place, cells) for place, cells in rows if is_filled(cells))
    head = list(islice(rest, TITLE_ROWS))
    if not head:
        return
    found = find_table([cells for _, cells in head], columns)
    if found is None:
        raise NoHeaderError.at(head[0], columns)
    top, start, header = found
    if top:
        title = next(filter(str.strip, head[0][1]))
        warn(f"{head[0][0]}: skipped {top} rows above the table, from {title!r:.60}.")
    names = [name.strip() or f"column {number}" for number, name in enumerate(header, 1)]
    require_distinct(head[top][0], names)
    for place, cells in chain(head[start:], rest):
        if is_filled(cells[len(names) :]) or (len(cells) < len(names) and not ragged):
            raise InputError(f"{place}: expected {counted(len(names), 'cell')}, found {len(cells)}.")
        if cells == header and len(header) > 1:
            raise InputError(f"{place}: the header is repeated.")
        cells = cells + [""] * (len(names) - len(cells))
        record = {name: cell for name, given, cell in zip(names, header, cells, strict=False) if given.strip() or cell}
        yield place, record
