"""The parts that a reader sees in a sheet: titles, notes, and tables with their headers."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

from emdr2_hf.data.cells import Cell, Line

_LONGEST_TITLE = 120  # characters
_NUMBER = re.compile(r"\W{0,3}\d[\d\s.,:/-]*\W{0,3}")
_YEAR = re.compile(r"(19|20)\d\d")
_GROUP = 0  # the column for the name of a group of rows, left of the sheet's own


@dataclass
class Heading:
    text: str


@dataclass
class Table:
    header: Line
    rows: list[Line] = field(default_factory=list)
    group: Cell | None = None  # the name that stands over its last rows

    def add(self, line: Line) -> None:
        self.rows.append(line._replace(cells={_GROUP: self.group} | line.cells) if self.group else line)


def parts_of(lines: list[Line]) -> Iterator[Heading | Table | Line]:
    """A line that is given alone is a note, or a label with its value."""
    table: Table | None = None
    above: list[Line] = []  # the lines since the last row of a table
    for block in _blocks(lines):
        widest = max(len(line.cells) for line in block)
        for line in block:
            follows_a_row = table is not None and not above and not line.after_gap
            if len(line.own) == 1 and not (follows_a_row and len(line.cells) == 1):
                above.append(line)
            elif table and follows_a_row:
                _add_row_or_second_header(table, line)
            elif table and _goes_on(table, line, above):
                table.group = above.pop().own[0] if above else table.group
                table.add(line)
            elif line is not block[-1] and _is_header(line, widest):
                yield from _finished(table)
                yield from _with_title(above, is_first=table is None)
                table, above = Table(line), []
            else:
                above.append(line)
    yield from _finished(table)
    yield from above


def _blocks(lines: list[Line]) -> list[list[Line]]:
    """The runs of rows between empty ones."""
    starts = [number for number, line in enumerate(lines) if line.after_gap or not number]
    return [lines[start:end] for start, end in pairwise([*starts, len(lines)])]


def _is_header(line: Line, widest: int) -> bool:
    """A header is about as wide as its table. Two cells may be a label and its value instead."""
    if 2 * len(line.cells) <= widest:
        return False
    if len(line.cells) > 2:
        return True
    label, value = line.cells.values()
    return not (label.text.rstrip().endswith(":") or _is_amount(value))


def _goes_on(table: Table, line: Line, above: list[Line]) -> bool:
    """Whether a row belongs to the table before it, though empty rows or the name of a group stand between them."""
    if len(above) > 1 or not all(_is_title(name) for name in above) or not table.rows:
        return False
    last = table.rows[-1]
    if not line.cells.keys() <= table.header.cells.keys() | last.cells.keys():
        return False
    if any(map(_is_amount, line.own)):
        return True
    if any(_is_amount(cell) for column, cell in last.cells.items() if column in line.cells):
        return False  # words stand where the table has numbers
    if all(cell.bold for cell in table.header.own):
        return not all(cell.bold for cell in line.own)
    return not (above and above[0].after_gap)


def _add_row_or_second_header(table: Table, line: Line) -> None:
    """Under a header with a cell that spans columns, as "Price" over "Weekday" and "Weekend", the two rows are one."""
    header = table.header.cells
    spanned = [column for column, cell in header.items() if cell.continues]
    below = [line.cells.get(column) for column in spanned]
    if table.rows or not spanned or not all(cell and not cell.continues and not _is_amount(cell) for cell in below):
        table.add(line)
        return
    names = {}
    for column in header.keys() | line.cells.keys():
        texts = [cells[column].text for cells in (header, line.cells) if column in cells]
        names[column] = Cell(" ".join(dict.fromkeys(texts)), bold=table.header.own[0].bold)
    table.header = table.header._replace(cells=names)


def _finished(table: Table | None) -> list[Table]:
    return [table] if table else []


def _with_title(above: list[Line], is_first: bool) -> Iterator[Heading | Line]:
    """The title is the sheet's first line, or the first after the last gap. Lines before it end the previous table."""
    starts = [number for number, line in enumerate(above) if line.after_gap]
    start = 0 if is_first or not starts else starts[-1]
    yield from above[:start]
    if above and _is_title(above[start]) and not above[start].own[0].link:
        yield Heading(above[start].own[0].text)
        start += 1
    elif not is_first:
        yield Heading("")
    yield from above[start:]


def _is_title(line: Line) -> bool:
    text = line.own[0].text.strip()
    return len(line.own) == 1 and len(text) <= _LONGEST_TITLE and not text.endswith(".")


def _is_amount(cell: Cell) -> bool:
    """A year often heads a column."""
    return bool(_NUMBER.fullmatch(cell.text)) and not _YEAR.fullmatch(cell.text)
