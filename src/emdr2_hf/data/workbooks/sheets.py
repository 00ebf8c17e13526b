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
from openpyxl.utils.escape import unescape

from emdr2_hf._words import counted
from emdr2_hf.data.cell_formats import CellFormats
from emdr2_hf.data.cells import Cell, Line
from emdr2_hf.data.documents.pages import raised
from emdr2_hf.data.text_files import open_zip
from emdr2_hf.data.workbooks.layout import Area, read_layout
from emdr2_hf.errors import InputError, warn
from emdr2_hf.internals import sheet_part

_WHITE = ("FFFFFFFF", "00FFFFFF")


class Sheet:
    """Its rows are read from the file each time, so that a long one never has to fit in memory."""

    def __init__(self, sheet: Any, package: zipfile.ZipFile) -> None:
        self.name: str = sheet.title
        self._sheet, self._formats = sheet, CellFormats()
        related = _related(package, sheet_part(sheet))
        with package.open(sheet_part(sheet)) as xml:
            self.layout = read_layout(
                xml, {relation.id: relation.target for relation in related}, _awaits_excel(package)
            )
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
            if cell.value is None or (number, column) in self.layout.uncomputed or self._is_white_on_white(cell):
                continue
            text = self._shown(cell, self.layout.styled_texts.get((number, column), cell.value))
            if text.strip():
                cells[column] = Cell(text, self.layout.links.get((number, column)), bool(cell.font.bold))
        return cells

    def _is_white_on_white(self, cell: Any) -> bool:
        colour = cell.font.color
        is_white = colour is not None and not colour.tint and (colour.theme == 0 or colour.rgb in _WHITE)
        has_one_colour = not isinstance(cell.value, CellRichText) and "[" not in cell.number_format
        return is_white and has_one_colour and not cell.fill.fill_type and not self.layout.is_painted

    def _shown(self, cell: Any, value: Any) -> str:
        """A line break may be stored as "_x000D_"."""
        if not isinstance(value, CellRichText):
            return _styled(unescape(self._formats.shown(value, cell.number_format)), cell.font)
        if not self._formats.shown(str(value), cell.number_format):
            return ""
        text = ""
        for run in value:
            font = getattr(run, "font", cell.font)
            if font is not None and font.vertAlign == "subscript" and text[-1:].isdigit():
                text += "_"
            text += _styled(unescape(str(run)), font)
        return text.replace("~~~~", "")


@contextmanager
def visible_sheets(path: Path, file: IO[bytes]) -> Iterator[list[Sheet]]:
    """Within this block, a fault of the file is an InputError. At its end, warnings count what was not read."""
    try:
        package = open_zip(path, file)
        with warnings.catch_warnings(action="ignore"):  # of styles and other parts that show no text
            book = openpyxl.load_workbook(file, read_only=True, data_only=True, rich_text=True)
        sheets = [Sheet(sheet, package) for sheet in book.worksheets if sheet.sheet_state == "visible"]
        yield sheets
    except InputError:
        raise
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError, TypeError, IndexError, RuntimeError) as error:
        raise InputError(f"{path} is a damaged workbook, or another kind of zip file: {error}") from None
    _report(path, package, sheets, [sheet.title for sheet in book.worksheets if sheet.sheet_state != "visible"])


def _report(path: Path, package: zipfile.ZipFile, sheets: list[Sheet], hidden: list[str]) -> None:
    if hidden:
        warn(f"{path}: skipped {counted(len(hidden), 'hidden sheet')}: {', '.join(map(repr, hidden)):.200}.")
    if rows := sum(len(sheet.layout.hidden_rows) for sheet in sheets):
        warn(f"{path}: skipped {counted(rows, 'row')} that Excel hides or filters out.")
    if formulas := sum(len(sheet.layout.uncomputed) for sheet in sheets):
        warn(f"{path}: cannot read {counted(formulas, 'formula')} without a saved value. Save the file in Excel first.")
    if boxes := sum(sheet.text_boxes for sheet in sheets):
        warn(f"{path}: cannot read {counted(boxes, 'text box', 'text boxes')}.")
    if charts := sum(bool(re.fullmatch(r"xl/charts/chart\w*\.xml", name)) for name in package.namelist()):
        warn(f"{path}: skipped {counted(charts, 'chart')}. A chart's data is read where visible cells hold it.")


def _awaits_excel(package: zipfile.ZipFile) -> bool:
    """Programs such as XlsxWriter save 0 for every formula, and ask Excel to compute them when it opens the file."""
    book = zipfile.Path(package, "xl/workbook.xml")
    return book.exists() and b'fullCalcOnLoad="1"' in book.read_bytes()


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
