"""Workbooks and CSV files that are not tables of passages, as Markdown."""

import io
import re
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from emdr2_hf.core.errors import warn
from emdr2_hf.data import writing
from emdr2_hf.data.tables.cells import Cell, Line, names_a_secret
from emdr2_hf.data.tables.delimited import delimited_lines
from emdr2_hf.data.text_files import TextFile, read_bytes, require_row_size

# The parts that a reader sees in a sheet: titles, notes, and tables with their headers.


_LONGEST_TITLE = 120  # characters
_NUMBER = re.compile(r"(\W{0,3}|[A-Z]{3} )\d[\d\s.,:/-]*(\W{0,3}|[A-Z]{3})")
_YEAR = re.compile(r"(19|20)\d\d")
_GROUP = 0  # the column for the name of a group of rows, left of the sheet's own


@dataclass
class _Heading:
    text: str


@dataclass
class _Table:
    header: Line
    rows: list[Line] = field(default_factory=list)
    group: Cell | None = None  # the name that stands over its last rows

    def add(self, line: Line) -> None:
        self.rows.append(line._replace(cells={_GROUP: self.group} | line.cells) if self.group else line)


def _sheet_parts(lines: list[Line]) -> Iterator[_Heading | _Table | Line]:
    """A line that is given alone is a note, or a label with its value."""
    table: _Table | None = None
    above: list[Line] = []  # the lines since the last row of a table
    blocks = _runs_of_rows(lines)
    for block, next_block in pairwise([*blocks, []]):
        widest = max(len(line.cells) for line in block)
        for line in block:
            follows_a_row = table is not None and not above and not line.after_gap
            is_a_short_row = follows_a_row and len(line.cells) == 1 and not line.own[0].bold
            has_rows_below = line is not block[-1] or _is_header_apart(line, next_block)
            if len(line.own) == 1 and not is_a_short_row:
                above.append(line)
            elif table and follows_a_row and not table.rows and _is_second_header(table.header, line):
                table.header = _joined_header(table.header, line)
            elif table and _goes_on(table, line, above, has_rows_below):
                if above or line.after_gap or is_a_short_row:
                    table.group = above.pop().own[0] if above else None
                table.add(line)
            elif has_rows_below and _is_header(line, widest):
                header = _with_names_above(line, above)
                yield from _finished(table)
                yield from _with_title(above, is_first=table is None)
                table = _Table(header)
                above = []
            else:
                above.append(line)
    yield from _finished(table)
    yield from above


def _is_label(cell: Cell) -> bool:
    return cell.text.rstrip().endswith(":")


def _runs_of_rows(lines: list[Line]) -> list[list[Line]]:
    """The runs of rows between empty ones."""
    starts = [number for number, line in enumerate(lines) if line.after_gap or not number]
    return [lines[start:end] for start, end in pairwise([*starts, len(lines)])]


def _is_header(line: Line, widest: int) -> bool:
    """A header is about as wide as its table. The cells may be a form's labels and values instead."""
    if 2 * len(line.cells) <= widest or _is_of_a_form(line):
        return False
    if len(line.cells) > 2:
        return True
    label, value = line.cells.values()
    return not (_is_amount(value) or (label.bold and not value.bold))


def _is_of_a_form(line: Line) -> bool:
    return _is_label(line.own[0]) and not all(map(_is_label, line.own))


def _is_header_apart(line: Line, below: list[Line]) -> bool:
    """Whether an empty row parts a header from its table."""
    first = next((row for row in below if len(row.own) > 1), None)
    if first is None or _has_amounts(line) or not _values_lie_under(first, line):
        return False
    return _has_amounts(first) or (_is_bold(line) and not _is_bold(first))


def _goes_on(table: _Table, line: Line, above: list[Line], has_rows_below: bool) -> bool:
    """Whether a row belongs to the table before it, though empty rows or the name of a group may stand between."""
    if len(above) > 1 or not all(_is_title(name) for name in above):
        return False
    last = table.rows[-1] if table.rows else table.header
    if not above and not line.after_gap:
        return not (table.rows and has_rows_below and _is_next_header(table, line))
    if not (_values_lie_under(line, table.header) or _values_lie_under(line, last)):
        return False
    if _has_amounts(line):
        return True
    if any(_is_amount(cell) for column, cell in last.cells.items() if column in line.cells):
        return False  # words stand where the table has numbers
    if _is_of_a_form(line) or line.own[0].text == table.header.own[0].text:
        return False
    if _is_bold(table.header):
        return not _is_bold(line)
    return not (above and above[0].after_gap)


def _values_lie_under(line: Line, above: Line) -> bool:
    """The first column, with the rows' labels, often has no name."""
    return all(column in above.cells for column in list(line.cells)[1:])


def _is_next_header(table: _Table, line: Line) -> bool:
    """Right under the table's last row, it is bold, and has words where that has numbers."""
    last = table.rows[-1]
    replaces_numbers = any(_is_amount(cell) for column, cell in last.cells.items() if column in line.cells)
    return _is_bold(line) and not _is_bold(last) and replaces_numbers and not _has_amounts(line)


def _is_second_header(header: Line, line: Line) -> bool:
    """As "Weekday" and "Weekend" are under "Price", which is merged across both or has an empty cell beside it."""
    first = min(header.cells)
    spanned = [column for column, cell in header.cells.items() if cell.continues]
    if not spanned and first not in line.cells:
        spanned = [column for column in line.cells if column > first and column not in header.cells]
    below = [line.cells.get(column) for column in spanned]
    names = [cell for cell in below if cell and not _is_amount(cell)]
    return len(names) == len(below) and not all(cell.continues for cell in names)


def _with_names_above(header: Line, above: list[Line]) -> Line:
    """Takes from `above` the lines that name some of the columns. A title would begin at the first one."""
    while above and not header.after_gap and min(above[-1].cells) > min(header.cells):
        upper = above[-1]
        has_repeats = len({cell.text for cell in header.own}) < len(header.own)
        is_merged = len(upper.own) < len(upper.cells)
        if not (is_merged or has_repeats) or _is_label(upper.own[0]):
            break
        header = _joined_header(above.pop(), header)
    return header


def _joined_header(upper: Line, lower: Line) -> Line:
    """Two rows of a header as one. Where the upper has no merged cell, each of its names holds until the next."""
    has_merged = len(upper.own) < len(upper.cells)
    names = {}
    over = None
    for column in sorted(upper.cells.keys() | lower.cells.keys()):
        over = upper.cells.get(column, None if has_merged else over)
        cells = [cell for cell in (over, lower.cells.get(column)) if cell]
        names[column] = cells[-1]._replace(text=" ".join(dict.fromkeys(cell.text for cell in cells)))
    return upper._replace(cells=names)


def _finished(table: _Table | None) -> list[_Table]:
    return [table] if table else []


def _with_title(above: list[Line], is_first: bool) -> Iterator[_Heading | Line]:
    """The title is the sheet's first line, or the first after the last gap. Lines before it end the previous table."""
    starts = [number for number, line in enumerate(above) if line.after_gap]
    start = 0 if is_first or not starts else starts[-1]
    yield from above[:start]
    if above and _is_title(above[start]) and not above[start].own[0].link:
        yield _Heading(above[start].own[0].text)
        start += 1
    elif not is_first:
        yield _Heading("")
    yield from above[start:]


def _is_title(line: Line) -> bool:
    text = line.own[0].text.strip()
    return len(line.own) == 1 and len(text) <= _LONGEST_TITLE and not text.endswith(".")


def _is_bold(line: Line) -> bool:
    return all(cell.bold for cell in line.own)


def _has_amounts(line: Line) -> bool:
    return any(map(_is_amount, line.own))


def _is_amount(cell: Cell) -> bool:
    """A year often heads a column."""
    return bool(_NUMBER.fullmatch(cell.text)) and not _YEAR.fullmatch(cell.text)


# Writing those parts out.


def read_spreadsheet(path: Path) -> str:
    """Each visible sheet is a section."""
    file = io.BytesIO(read_bytes(path))
    if not zipfile.is_zipfile(file):
        return _markdown(delimited_lines(TextFile(path)), str(path))
    from emdr2_hf.data.tables.workbooks import visible_sheets  # openpyxl takes a while to import

    pieces = []
    with visible_sheets(path, file) as sheets:
        for sheet in sheets:
            body = _markdown(sheet.lines(), str(path))
            if body:
                pieces += [writing.sheet(sheet.name), writing.heading(2, sheet.name), body]
    return "".join(pieces)


def _markdown(lines: Iterable[Line], place: str) -> str:
    pieces = []
    for part in _sheet_parts(_within_the_limit(lines, place)):
        if isinstance(part, _Table):
            pieces.append(_table_markdown(part, place))
        elif isinstance(part, _Heading):
            pieces.append(writing.heading(3, part.text))
        else:
            pieces += [writing.row_numbers([part.number]), _paragraph_markdown(part)]
    return "".join(pieces)


def _within_the_limit(lines: Iterable[Line], place: str) -> list[Line]:
    """A small file can show one long text in very many cells."""
    kept = []
    size = 0
    for line in lines:
        size += sum(len(cell.text) + 1 for cell in line.cells.values())
        require_row_size(place, size)
        kept.append(line)
    return kept


def _table_markdown(table: _Table, place: str) -> str:
    lines = [table.header, *table.rows]
    columns = sorted({column for line in lines for column in line.cells})
    for column, name in table.header.cells.items():
        if names_a_secret(name.text):
            columns.remove(column)
            warn(f"{place}: left out the column {name.text!r}, which may be private. Rename it to have it read.")
    require_row_size(place, 3 * len(columns) * len(lines))
    cells = [[_inline(line.cells[column]) if column in line.cells else "" for column in columns] for line in lines]
    return writing.row_numbers(line.number for line in lines) + writing.table(cells)


def _paragraph_markdown(line: Line) -> str:
    """A note, or labels with their values."""
    cells = line.own
    text = _inline(cells[0])
    for before, cell in pairwise(cells):
        if _is_label(before):
            text += " "
        else:
            text += ": " if before is cells[0] and not _is_label(cell) else ", "
        text += _inline(cell)
    return writing.paragraph(text)


def _inline(cell: Cell) -> str:
    text = writing.escaped(cell.text)
    return writing.link(text, cell.link) if cell.link else text
