"""Rows of cells, from a text table or a sheet, as records: finding the header, and naming the cells."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

from emdr2_hf._words import counted
from emdr2_hf.data.cells import parse_list
from emdr2_hf.data.columns import Columns, how_to_name, require_distinct
from emdr2_hf.errors import InputError, warn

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
    # A title that happens to be a column's name stands alone in its row, above a wider header.
    wide = [(number, cells) for number, cells in named if _width(cells) > 1]
    for number, cells in enumerate(rows if columns.main == "question" and not named else ()):
        # DPR's question files have no header: a question, and a list of answers.
        kinds = ["question" if parse_list(cell) is None else "answers" for cell in cells[:2]]
        if len(set(kinds)) == 2:
            return Header(number, number, kinds + [""] * len(cells[2:]))
        if filled(cells[1:]):  # no title, but a row that is wrong
            break
    return next((Header(number, number + 1, cells) for number, cells in wide or named), None)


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


def filled(cells: list[str]) -> bool:
    return any(cell.strip() for cell in cells)


def grid_records(rows: Iterable[Row], columns: Columns, ragged: bool = False) -> Iterator[tuple[str, dict[str, str]]]:
    """A `ragged` grid leaves out the empty cells at the end of a row."""
    rest = ((place, cells) for place, cells in rows if filled(cells))
    if not (head := list(islice(rest, TITLE_ROWS))):
        return
    if (found := find_table([cells for _, cells in head], columns)) is None:
        raise NoHeaderError.at(head[0], columns)
    top, start, header = found
    if top:
        title = next(filter(str.strip, head[0][1]))
        warn(f"{head[0][0]}: skipped {top} rows above the table, from {title!r:.60}.")
    names = [name.strip() or f"column {number}" for number, name in enumerate(header, 1)]
    require_distinct(head[top][0], names)
    for place, cells in chain(head[start:], rest):
        if filled(cells[len(names) :]) or (len(cells) < len(names) and not ragged):
            raise InputError(f"{place}: expected {counted(len(names), 'cell')}, found {len(cells)}.")
        if cells == header and len(header) > 1:
            raise InputError(f"{place}: the header is repeated.")
        cells = cells + [""] * (len(names) - len(cells))
        yield (
            place,
            {name: cell for name, given, cell in zip(names, header, cells, strict=False) if given.strip() or cell},
        )
