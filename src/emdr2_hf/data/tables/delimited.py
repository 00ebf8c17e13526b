"""CSV and TSV: which character parts the cells, and whether quotation marks are syntax or text."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice, pairwise
from operator import itemgetter
from typing import Any

from emdr2_hf.core.errors import InputError
from emdr2_hf.data.tables.cells import (
    TITLE_ROWS,
    Cell,
    Columns,
    Line,
    NoHeaderError,
    Row,
    find_header,
    grid_records,
    is_filled,
)
from emdr2_hf.data.text_files import ROW_CHARACTERS, TextFile

_DELIMITERS = "\t,;|"
_SHORT_ANSWER = 5  # words
_JUDGED_BY = 200  # lines
_SEPARATOR_HINT = re.compile(r"sep=(.)\n")  # a first line that Excel obeys and does not show
_QUOTED_CELL = re.compile(r'"[^"]*(?:""[^"]*)*"')


def read_delimited(file: TextFile, columns: Columns, may_be_prose: bool = False) -> Iterator[tuple[str, Any]]:
    """Prose may hold a line that looks like a header, so there one counts only at the top, or between tabs."""
    csv.field_size_limit(max(csv.field_size_limit(), ROW_CHARACTERS))
    filled_lines = ((n, line) for n, line in enumerate(file.lines()) if line.strip(f" \n{_DELIMITERS}"))
    head = list(islice(filled_lines, TITLE_ROWS))
    layouts = []
    for delimiter in _DELIMITERS:
        rows = [_cells(line, delimiter) for _, line in head]
        found = find_header(rows, columns)
        if found is None:
            continue
        top, _, header = found
        is_wide = len(header) > 1
        is_unlike_prose = (is_wide and (top == 0 or delimiter == "\t")) or (top == 0 and header == ["text"])
        if is_unlike_prose or not may_be_prose:
            spaced = is_wide and all(cell.startswith(" ") for cell in rows[top][1:])
            layouts.append((len(header), head[top][0], delimiter, spaced))
    if not layouts and may_be_prose:
        raise NoHeaderError
    if not layouts:  # for the error's sake
        delimiter = max(_DELIMITERS, key=head[0][1].count) if head else ","
        return grid_records(
            ((f"{file.path}, line {n + 1}", line.strip().split(delimiter)) for n, line in head), columns
        )
    width, first, delimiter, spaced = max(layouts, key=lambda layout: layout[0])
    quoting = spaced or _uses_quoting(file, delimiter, first, width)
    records = grid_records(_rows(file, delimiter, first, quoting, spaced), columns)
    return _refusing_stray_commas(records, columns) if (delimiter, columns.main) == (",", "question") else records


def _refusing_stray_commas(records: Iterator[tuple[str, Any]], columns: Columns) -> Iterator[tuple[str, Any]]:
    """A row that leaves out its last cell and has a comma in a text has the right number of cells all the same."""
    for place, record in records:
        row = columns.named(place, record)
        last_name, last = list(row.items())[-1]
        could_have_shifted = last_name not in ("question", "answers") and last.strip()
        for (name, cell), (_, following) in pairwise(row.items()):
            if could_have_shifted and _runs_on(name, cell, following):
                raise InputError(
                    f"{place}: the comma in {f'{cell},{following}'!r:.120} may be part of the text. If so, put that "
                    "in quotation marks. If it parts two cells, write the row in full, with no space after the comma."
                )
        yield place, record


def _runs_on(name: str, cell: str, following: str) -> bool:
    if name == "question":
        ends_later = following.rstrip().endswith("?") or following.startswith(" ")
        return ends_later and not cell.rstrip().endswith("?")
    is_short = len(following.split()) <= _SHORT_ANSWER
    return name == "answers" and is_short and bool(re.match(r" \S|000\b", following)) and not cell.startswith(" ")


def delimited_lines(file: TextFile) -> Iterator[Line]:
    """The filled rows of a file that need have no header, numbered as a spreadsheet program shows them."""
    csv.field_size_limit(max(csv.field_size_limit(), ROW_CHARACTERS))
    head = list(islice(file.lines(), _JUDGED_BY))
    hint = _SEPARATOR_HINT.fullmatch(head[0]) if head else None
    delimiter = hint[1] if hint else max("\t;|,", key=lambda mark: _commonest_width(head, mark)[1])
    quoting = _uses_quoting(file, delimiter, 0, _commonest_width(head, delimiter)[0])
    rows = _rows(file, delimiter, 0, quoting)
    if hint:
        rows = islice(rows, 1, None)
    after_gap = False
    for number, (_, texts) in enumerate(rows, 1):
        cells = {column: Cell(text.strip()) for column, text in enumerate(texts, 1) if text.strip()}
        if cells:
            yield Line(number, cells, after_gap)
        after_gap = not cells


def _commonest_width(lines: list[str], delimiter: str) -> tuple[int, int]:
    """Among the rows that the delimiter parts at all: the number of cells, and how many rows have it."""
    text = re.sub(r'(?m)(?:^|(?<=[\t,;|]))"[^"]*(?:""[^"]*)*"(?=[\t,;|]|$)', "quoted", "".join(lines))
    widths = Counter(line.count(delimiter) + 1 for line in text.split("\n"))
    return max(((width, count) for width, count in widths.items() if width > 1), key=itemgetter(1), default=(1, 0))


def _cells(line: str, delimiter: str) -> list[str]:
    """Those of one line, taken alone."""
    try:
        return next(csv.reader([line], delimiter=delimiter, strict=True), [])
    except csv.Error:
        return line.rstrip("\n").split(delimiter)


def _rows(file: TextFile, delimiter: str, first: int, quoting: bool, spaced: bool = False) -> Iterator[Row]:
    """A title above the line `first` is free text, whose quotation marks need not pair up."""
    lines = file.lines()
    line = first + 1
    for number, text in enumerate(islice(lines, first), 1):
        yield f"{file.path}, line {number}", _cells(text, delimiter)
    reader = csv.reader(
        lines,
        delimiter=delimiter,
        strict=True,
        skipinitialspace=spaced,
        quoting=csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE,
    )
    try:
        for cells in reader:
            yield f"{file.path}, line {line}", cells
            line = first + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{file.path}, line {line}: broken quoting ({error}). The file is cut off, or a quoted cell does not "
            "double the quotation marks inside it."
        ) from None


def _uses_quoting(file: TextFile, delimiter: str, first: int, width: int) -> bool:
    """False if every line splits into whole rows as it is, and holds marks that no writer of quoted cells leaves."""
    stray = opened = False
    for line in islice(file.lines(), first, None):
        cells = line.rstrip("\n").split(delimiter)
        if ('"' not in line and len(cells) == width) or not is_filled(cells):
            continue
        if len(cells) != width or any('""' in cell[1:-1] and _QUOTED_CELL.fullmatch(cell) for cell in cells):
            return True
        for cell in (cell for cell in cells if '"' in cell and not _QUOTED_CELL.fullmatch(cell)):
            if cell.startswith('"') and _QUOTED_CELL.fullmatch(f'{cell}"'):
                if not line.endswith("\n") and cell is cells[-1] and not stray:
                    return True  # cut off
                opened = True
            else:
                stray = stray or not (opened and _QUOTED_CELL.fullmatch(f'"{cell}'))
    if stray or not opened:
        return not stray
    # A cell opens a quotation and leaves it open. If a later line closes it, that is a line break in a quoted cell,
    # unless the lines between are whole rows of tabs, which text does not hold.
    try:
        closed = all(
            len(cells) == width or not is_filled(cells)
            for _, cells in islice(_rows(file, delimiter, first, True), first, None)
        )
    except InputError:
        return False
    return closed and (delimiter != "\t" or width == 1)
