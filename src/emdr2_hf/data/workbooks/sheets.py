"""The visible rows of a workbook's sheets."""

import re
import warnings
import zipfile
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import openpyxl
from openpyxl.cell.rich_text import CellRichText
from openpyxl.packaging.relationship import get_dependents, get_rels_path

from emdr2_hf._words import counted
from emdr2_hf.data import limits
from emdr2_hf.data.cell_formats import CellFormats
from emdr2_hf.data.cells import Cell, Line
from emdr2_hf.data.documents.pages import raised
from emdr2_hf.data.workbooks.layout import Area, read_layout
from emdr2_hf.errors import InputError, warn
from emdr2_hf.internals import sheet_part


class Sheet:
    """Its rows are read from the file each time, so that a long one never has to fit in memory."""

    def __init__(self, sheet: Any, package: zipfile.ZipFile) -> None:
        self.name: str = sheet.title
        self._sheet, self._formats = sheet, CellFormats()
        related = _related(package, sheet_part(sheet))
        with package.open(sheet_part(sheet)) as xml:
            self.layout = read_layout(xml, {relation.id: relation.target for relation in related})
        self._columns = sorted(self.layout.filled_columns - self.layout.hidden_columns)
        self.text_boxes = _text_boxes(package, related)
        sheet.reset_dimensions()  # some writers state too few rows

    def lines(self) -> Iterator[Line]:
        """The rows that show something of their own. A merged cell stands in each row and column that it covers."""
        starting = defaultdict[int, list[Area]](list)
        for area in self.layout.merged:
            starting[area.top].append(area)
        covering: dict[Area, Cell] = {}
        after_gap = False
        for number, row in enumerate(self._sheet.iter_rows(), 1):
            own = self._cells(number, row)
            covering = {area: cell for area, cell in covering.items() if area.bottom >= number}
            covering |= {area: own[area.left] for area in starting[number] if area.left in own}
            if number in self.layout.hidden_rows:
                continue
            cells = {column: cell for column, cell in own.items() if column not in self.layout.hidden_columns}
            for area, cell in covering.items() if own else ():
                cells |= self._spread(area, cell)
            if cells:
                yield Line(number, dict(sorted(cells.items())), after_gap)
            after_gap = not (cells or covering)

    def _spread(self, area: Area, cell: Cell) -> dict[int, Cell]:
        columns = self._columns[bisect_left(self._columns, area.left) : bisect_right(self._columns, area.right)]
        return {column: cell._replace(continues=column != columns[0]) for column in columns}

    def _cells(self, number: int, row: tuple[Any, ...]) -> dict[int, Cell]:
        cells = {}
        for column, cell in enumerate(row, 1):
            if cell.value is None:
                continue
            text = self._shown(cell, self.layout.styled_texts.get((number, column), cell.value))
            if text.strip():
                cells[column] = Cell(text, self.layout.links.get((number, column)), bool(cell.font.bold))
        return cells

    def _shown(self, cell: Any, value: Any) -> str:
        if not isinstance(value, CellRichText):
            return _styled(self._formats.shown(value, cell.number_format), cell.font)
        if not self._formats.shown(str(value), cell.number_format):
            return ""
        runs = (_styled(str(run), getattr(run, "font", cell.font)) for run in value)
        return "".join(runs).replace("~~~~", "")


@contextmanager
def visible_sheets(path: Path, file: IO[bytes]) -> Iterator[list[Sheet]]:
    """Within this block, a fault of the file is an InputError. At its end, warnings count what was not read."""
    try:
        package = zipfile.ZipFile(file)
        limits.require_unpacked_size(path, sum(entry.file_size for entry in package.infolist()))
        with warnings.catch_warnings(action="ignore"):  # of styles and other parts that show no text
            book = openpyxl.load_workbook(file, read_only=True, data_only=True, rich_text=True)
        sheets = [Sheet(sheet, package) for sheet in book.worksheets if sheet.sheet_state == "visible"]
        yield sheets
    except InputError:
        raise
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError, TypeError, IndexError) as error:
        raise InputError(f"{path} is a damaged workbook, or another kind of zip file: {error}") from None
    _report(path, sheets, [sheet.title for sheet in book.worksheets if sheet.sheet_state != "visible"])


def _report(path: Path, sheets: list[Sheet], hidden: list[str]) -> None:
    if hidden:
        warn(f"{path}: skipped {counted(len(hidden), 'hidden sheet')}: {', '.join(map(repr, hidden)):.200}.")
    if rows := sum(len(sheet.layout.hidden_rows) for sheet in sheets):
        warn(f"{path}: skipped {counted(rows, 'row')} that Excel hides or filters out.")
    if formulas := sum(sheet.layout.uncomputed for sheet in sheets):
        warn(f"{path}: cannot read {counted(formulas, 'formula')} without a saved value. Save the file in Excel first.")
    if boxes := sum(sheet.text_boxes for sheet in sheets):
        warn(f"{path}: cannot read {counted(boxes, 'text box', 'text boxes')}.")


def _styled(text: str, font: Any) -> str:
    if font is None or not text.strip():
        return text
    if font.vertAlign == "superscript":
        text = raised(text)
    return re.sub(r"(?s)\S(.*\S)?", r"~~\g<0>~~", text) if font.strike else text


def _related(package: zipfile.ZipFile, part: str) -> list[Any]:
    name = get_rels_path(part)
    return list(get_dependents(package, name)) if zipfile.Path(package, name).exists() else []


def _text_boxes(package: zipfile.ZipFile, related: list[Any]) -> int:
    drawings = [package.read(relation.target) for relation in related if relation.Type.endswith("/drawing")]
    bodies = (body for drawing in drawings for body in drawing.split(b"txBody>")[1::2])
    return sum(b":t>" in body for body in bodies)
