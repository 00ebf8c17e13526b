"""Workbooks and CSV files that are not tables of passages, as Markdown."""

import io
import re
import zipfile
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path

from emdr2_hf.data import limits
from emdr2_hf.data.cells import Cell, Line
from emdr2_hf.data.delimited import delimited_lines
from emdr2_hf.data.documents import writing
from emdr2_hf.data.documents.sheet_parts import Heading, Table, is_label, parts_of
from emdr2_hf.data.text_files import TextFile, read_bytes
from emdr2_hf.errors import warn

_SECRET = re.compile(r"(?i)(pass(wd|word|phrase)|(api|access|auth|private|secret)[ _-]?(key|token))(s|[ _-]?hash)?")


def read_spreadsheet(path: Path) -> str:
    """Each visible sheet is a section."""
    file = io.BytesIO(read_bytes(path))
    if not zipfile.is_zipfile(file):
        return _markdown(delimited_lines(TextFile(path)), str(path))
    from emdr2_hf.data.workbooks.sheets import visible_sheets  # openpyxl takes a while to import

    pieces = []
    with visible_sheets(path, file) as sheets:
        for sheet in sheets:
            if body := _markdown(sheet.lines(), str(path)):
                pieces += [writing.sheet(sheet.name), writing.heading(2, sheet.name), body]
    return "".join(pieces)


def _markdown(lines: Iterable[Line], place: str) -> str:
    pieces = []
    for part in parts_of(_within_the_limit(lines, place)):
        if isinstance(part, Table):
            pieces.append(_table(part, place))
        elif isinstance(part, Heading):
            pieces.append(writing.heading(3, part.text))
        else:
            pieces += [writing.rows([part.number]), _paragraph(part)]
    return "".join(pieces)


def _within_the_limit(lines: Iterable[Line], place: str) -> list[Line]:
    """A small file can show one long text in very many cells."""
    kept, size = [], 0
    for line in lines:
        size += sum(len(cell.text) + 1 for cell in line.cells.values())
        limits.require_row_size(place, size)
        kept.append(line)
    return kept


def _table(table: Table, place: str) -> str:
    lines = [table.header, *table.rows]
    columns = sorted({column for line in lines for column in line.cells})
    for column, name in table.header.cells.items():
        if _SECRET.fullmatch(name.text.strip()):
            columns.remove(column)
            warn(f"{place}: left out the column {name.text!r}, which may be private. Rename it to have it read.")
    limits.require_row_size(place, 3 * len(columns) * len(lines))
    cells = [[_inline(line.cells[column]) if column in line.cells else "" for column in columns] for line in lines]
    return writing.rows(line.number for line in lines) + writing.table(cells)


def _paragraph(line: Line) -> str:
    """A note, or labels with their values."""
    cells = line.own
    text = _inline(cells[0])
    for before, cell in pairwise(cells):
        if is_label(before):
            text += " "
        else:
            text += ": " if before is cells[0] and not is_label(cell) else ", "
        text += _inline(cell)
    return writing.paragraph(text)


def _inline(cell: Cell) -> str:
    text = writing.escaped(cell.text)
    return writing.link(text, cell.link) if cell.link else text
