"""A workbook whose sheets are tables of passages or questions."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any

from emdr2_hf.data.columns import Columns
from emdr2_hf.data.grids import TITLE_ROWS, NoHeaderError, Row, find_table, grid_records
from emdr2_hf.data.workbooks.sheets import Sheet, visible_sheets
from emdr2_hf.errors import warn


def workbook_rows(path: Path, file: IO[bytes], columns: Columns) -> Iterator[tuple[str, Any]]:
    """The rows of every visible sheet that has a header."""
    with visible_sheets(path, file) as sheets:
        heads = {sheet: head for sheet in sheets if (head := list(islice(_rows(path, sheet), TITLE_ROWS)))}
        headers = {sheet: find_table([cells for _, cells in head], columns) for sheet, head in heads.items()}
        others = [sheet for sheet, header in headers.items() if header is None]
        # Beside sheets of another kind, one that is headed "Contents" does not make this a table of passages.
        is_sure = any(columns.is_sure_of(header.names) for header in headers.values() if header)
        if others and (len(others) == len(headers) or (columns.main == "text" and not is_sure)):
            raise NoHeaderError.at(heads[others[0]][0], columns)
        for sheet, header in headers.items():
            if header:
                yield from grid_records(_rows(path, sheet), columns, ragged=True)
            else:
                warn(f"{path}: skipped the sheet {sheet.name!r}, which has no {columns.main!r} column.")


def _rows(path: Path, sheet: Sheet) -> Iterator[Row]:
    for line in sheet.lines():
        texts = [""] * max(line.cells)
        for column, cell in line.cells.items():
            texts[column - 1] = "" if cell.continues else cell.text
        yield f"{path}, sheet {sheet.name!r}, row {line.number}", texts
