"""An Excel workbook's visible sheets, with their cells as Excel shows them."""

import operator
import re
import warnings
import zipfile
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple
from xml.etree import ElementTree

import ironcalc
import openpyxl
from openpyxl.cell.rich_text import CellRichText
from openpyxl.packaging.relationship import get_dependents, get_rels_path
from openpyxl.utils import coordinate_to_tuple, range_boundaries
from openpyxl.utils.datetime import to_excel
from openpyxl.utils.escape import unescape

from emdr2_hf.core.errors import InputError, warn
from emdr2_hf.core.internals import sheet_part
from emdr2_hf.core.words import counted
from emdr2_hf.data.tables.cells import TITLE_ROWS, Cell, Columns, Line, NoHeaderError, Row, find_table, grid_records
from emdr2_hf.data.text_files import open_zip
from emdr2_hf.data.writing import raised

# Formats of numbers and dates. IronCalc lays out digits and dates, but gets much of a whole format wrong.


_ESCAPED = r'"[^"]*"|[\\_*].|\[[^]]*\]'  # quoted text, a literal character, padding, or a colour or currency
_WORDS = rf"(?:{_ESCAPED}|(?!General|\.[0#?])[^0#?])*+"
_NUMBER = re.compile(rf"(?P<before>{_WORDS})(?P<digits>General|[^/]*\?/[1-9]\d*|.*?)(?P<scale>,*)(?P<after>{_WORDS})")
_FRACTION = re.compile(r'(?P<whole>[#0,]+(?:\\? |" "))?[?#0]+/(?:(?P<fixed>[1-9]\d*)|(?P<places>[?#0]+))')
_CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=)(-?\d+\.?\d*)\]")
_TESTS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "=": operator.eq, "<>": operator.ne}
# Dates that depend on the reader's country, and parts of a second, are given in ISO's form.
_PLAIN_TIME = re.compile(r"General|^mm-dd-yy$|^m/d/yy h:mm$|s\.0")
_SECONDS = 86_400


class CellFormats:
    def __init__(self) -> None:
        self._scratch = ironcalc.create("formats")

    def shown(self, value: Any, form: str | None) -> str:
        """A format has sections for positive and negative numbers, zero and text. An empty one, as in ";;;", hides."""
        form = re.sub("(?i)^general", "General", form or "General")
        form = form.replace(")_(", ");_(")  # openpyxl's accounting format lacks its semicolons
        sections = re.findall(rf"((?:{_ESCAPED}|[^;])*);", f"{form};")
        if isinstance(value, bool):
            return str(value).upper()
        if isinstance(value, str):
            has_a_section = len(sections) > 3 or "@" in re.sub(_ESCAPED, "", sections[-1])
            return _literal(sections[-1], value) if has_a_section else value
        if isinstance(value, int | float):
            return self._number(*_section_for(value, sections))
        return self._time(value, sections[0]) if sections[0] else ""

    def _number(self, number: float, section: str) -> str:
        parts = _NUMBER.fullmatch(section)
        codes = re.sub(_ESCAPED, "", section)
        if parts is None or section == "General" or re.search("(?i)@|yy|dd|h:m", codes):  # of a text or a date
            return _general(number)
        percent = 100 if "%" in codes else 1
        size = Decimal(_general(abs(number))) * percent / 1000 ** len(parts["scale"])
        digits = self._digits(size, parts["digits"]) if parts["digits"] else ""
        sign = "-" if number < 0 and re.search("[1-9]", digits) else ""
        return " ".join((sign + _literal(parts["before"]) + digits + _literal(parts["after"])).split())

    def _digits(self, size: Decimal, form: str) -> str:
        if form == "General":
            return _general(float(size))
        fraction = _FRACTION.fullmatch(form)
        if fraction:
            return _fraction(Fraction(size), fraction)
        decimals = re.search(r"\.([0#?]+)", form)
        places = len(decimals[1]) if decimals else 0
        if re.search("[eE][+-]", form):
            return f"{float(size):.{places}E}"
        rounded = size.quantize(Decimal(10) ** -places, ROUND_HALF_UP, Context(400))  # IronCalc does not carry
        text = self._by_ironcalc(float(rounded), form)
        return _general(float(size)) if text == "#VALUE!" else text

    def _time(self, value: Any, form: str) -> str:
        plain = str(value).removesuffix(" 00:00:00")
        if _PLAIN_TIME.search(form):
            return plain
        seconds = round(to_excel(value) * _SECONDS)
        form = re.sub(r"\[\$-[^]]*\]", "", form)  # a language
        form = re.sub(r"^m+(?=:s)", "[mm]", form)  # or it is taken for a month
        text = self._by_ironcalc((abs(seconds) + 0.001) / _SECONDS, form)  # or 8:20 may be shown as 8:19
        if text in ("", "#VALUE!"):
            return plain
        return f"-{text}" if seconds < 0 else text

    def _by_ironcalc(self, number: float, form: str) -> str:
        self._scratch.update_cell_with_number(0, 1, 1, number)
        self._scratch.set_cell_style(0, 1, 1, self._scratch.get_cell_style(0, 1, 1) | {"num_fmt": form})
        return str(self._scratch.get_formatted_cell_value(0, 1, 1)).strip()


def _section_for(number: float, sections: list[str]) -> tuple[float, str]:
    """A section for negative numbers writes their sign itself, so they are given without it."""
    if _CONDITION.search(sections[0]):
        for section in sections:
            condition = _CONDITION.search(section)
            if not condition or _TESTS[condition[1]](number, float(condition[2])):
                return (abs(number) if re.search("[-(]", _literal(section)[:2]) else number), section
        return number, "General"
    if number < 0 and len(sections) > 1 and sections[1] != "@":
        return -number, sections[1]
    if number == 0 and len(sections) > 2 and sections[2] != "@":
        return number, sections[2]
    return number, sections[0]


def _literal(form: str, text: str = "") -> str:
    """What a part of a format without digits shows. `text` stands for its "@"."""

    def shown(found: re.Match[str]) -> str:
        piece = found[0]
        if piece.startswith("[$"):
            return piece[2:-1].partition("-")[0]
        return {'"': piece[1:-1], "\\": piece[1:], "@": text}.get(piece[0], "")

    return re.sub(f"{_ESCAPED}|@", shown, form)


def _fraction(size: Fraction, form: re.Match[str]) -> str:
    if form["fixed"]:
        denominator = int(form["fixed"])
    else:
        denominator = size.limit_denominator(10 ** len(form["places"]) - 1).denominator
    numerator = round(size * denominator)
    if not form["whole"]:
        return f"{numerator}/{denominator}"
    whole, rest = divmod(numerator, denominator)
    return f"{whole or ''} {rest}/{denominator}".strip() if rest else str(whole)


def _general(number: float) -> str:
    text = f"{number:.15g}" if isinstance(number, float) else str(number)
    return f"{Decimal(text):f}" if 1e-9 <= abs(number) < 1e21 else text


# What openpyxl does not tell of a sheet that it reads a row at a time: what is hidden, merged or linked.


_Place = tuple[int, int]  # a row and a column, counted from 1
_LAST_ROW = 2**20
_LAST_COLUMN = 2**14
_LINK_FORMULA = re.compile(r'(?i)HYPERLINK\("([^"]+)"\s*[,)]')


class _Area(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int


@dataclass
class _Layout:
    hidden_rows: set[int] = field(default_factory=set)
    hidden_columns: set[int] = field(default_factory=set)
    filled_columns: set[int] = field(default_factory=set)
    merged: list[_Area] = field(default_factory=list)
    links: dict[_Place, str] = field(default_factory=dict)
    styled_texts: dict[_Place, CellRichText] = field(default_factory=dict)  # those that are stored in the sheet itself
    uncomputed: set[_Place] = field(default_factory=set)  # visible formulas whose values were not saved
    is_painted: bool = False  # by a table's style, a rule or a picture, behind cells that have no fill of their own


def _read_layout(xml: IO[bytes], targets: dict[str, str], zero_is_unsaved: bool) -> _Layout:
    """`targets` has the addresses that the sheet refers to, by their ids."""
    layout = _Layout()
    row = 0
    for _, element in ElementTree.iterparse(xml):
        tag = element.tag.rpartition("}")[2]
        if tag == "row":
            row = int(float(element.get("r", row + 1)))
            _note_row(layout, row, element, zero_is_unsaved)
            element.clear()
        elif tag == "col" and _is_hidden(element, "width"):
            first, last = int(element.attrib["min"]), int(element.attrib["max"])
            layout.hidden_columns.update(range(first, min(last, _LAST_COLUMN) + 1))
        elif tag == "mergeCell":
            layout.merged.append(_area(element.attrib["ref"]))
        elif tag == "hyperlink":
            _note_link(layout, element, targets)
        elif tag in ("tablePart", "conditionalFormatting", "picture"):
            layout.is_painted = True
    return layout


def _note_row(layout: _Layout, row: int, element: Any, zero_is_unsaved: bool) -> None:
    if _is_hidden(element, "ht"):
        layout.hidden_rows.add(row)
    column = 0
    for cell in element:
        column = coordinate_to_tuple(cell.get("r"))[1] if cell.get("r") else column + 1
        parts = {part.tag.rpartition("}")[2]: part for part in cell}
        if parts:
            layout.filled_columns.add(column)
        if "is" in parts and parts["is"].find("{*}r") is not None:
            layout.styled_texts[row, column] = CellRichText.from_tree(parts["is"])
        if "f" not in parts:
            continue
        link = _LINK_FORMULA.match(parts["f"].text or "")
        if link:
            layout.links[row, column] = link[1]
        is_saved = "v" in parts and (parts["v"].text or cell.get("t") == "str")
        is_placeholder = zero_is_unsaved and is_saved and parts["v"].text == "0"
        is_shown = row not in layout.hidden_rows and column not in layout.hidden_columns
        if is_shown and (is_placeholder or not is_saved):
            layout.uncomputed.add((row, column))


def _note_link(layout: _Layout, element: Any, targets: dict[str, str]) -> None:
    """One without an id leads to a cell of the workbook."""
    identifier = next((value for name, value in element.items() if name.endswith("}id")), None)
    if identifier in targets:
        area = _area(element.get("ref"))
        anchor = element.get("location")
        layout.links[area.top, area.left] = f"{targets[identifier]}#{anchor}" if anchor else targets[identifier]


def _is_hidden(element: Any, size: str) -> bool:
    return element.get("hidden") in ("1", "true") or float(element.get(size, 1)) == 0


def _area(reference: str) -> _Area:
    left, top, right, bottom = range_boundaries(reference)
    return _Area(left or 1, top or 1, right or _LAST_COLUMN, bottom or _LAST_ROW)


# The visible rows of a workbook's sheets.


_WHITE = ("FFFFFFFF", "00FFFFFF")


class Sheet:
    """Its rows are read from the file each time, so that a long one never has to fit in memory."""

    def __init__(self, sheet: Any, package: zipfile.ZipFile) -> None:
        self.name: str = sheet.title
        self._sheet = sheet
        self._formats = CellFormats()
        related = _related(package, sheet_part(sheet))
        with package.open(sheet_part(sheet)) as xml:
            self.layout = _read_layout(
                xml, {relation.id: relation.target for relation in related}, _awaits_excel(package)
            )
        self._columns = sorted(self.layout.filled_columns - self.layout.hidden_columns)
        self.text_boxes = _text_boxes(package, related)
        sheet.reset_dimensions()  # some writers state too few rows

    def lines(self) -> Iterator[Line]:
        """The rows that show something of their own. A merged cell stands in each row and column that it covers."""
        starting = defaultdict[int, list[_Area]](list)
        for area in self.layout.merged:
            starting[area.top].append(area)
        covering: dict[_Area, Cell] = {}
        after_gap = False
        for number, row in enumerate(self._sheet.iter_rows(), 1):
            own = self._cells(number, row)
            covering = {area: cell for area, cell in covering.items() if area.bottom >= number}
            covering |= {area: own[area.left] for area in starting[number] if area.left in own}
            if number in self.layout.hidden_rows:
                continue
            cells = {column: cell for column, cell in own.items() if column not in self.layout.hidden_columns}
            if own:
                for area, cell in covering.items():
                    cells |= self._spread(area, cell)
            if cells:
                yield Line(number, dict(sorted(cells.items())), after_gap)
            after_gap = not (cells or covering)

    def _spread(self, area: _Area, cell: Cell) -> dict[int, Cell]:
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
    rows = sum(len(sheet.layout.hidden_rows) for sheet in sheets)
    if rows:
        warn(f"{path}: skipped {counted(rows, 'row')} that Excel hides or filters out.")
    formulas = sum(len(sheet.layout.uncomputed) for sheet in sheets)
    if formulas:
        warn(f"{path}: cannot read {counted(formulas, 'formula')} without a saved value. Save the file in Excel first.")
    boxes = sum(sheet.text_boxes for sheet in sheets)
    if boxes:
        warn(f"{path}: cannot read {counted(boxes, 'text box', 'text boxes')}.")
    charts = sum(bool(re.fullmatch(r"xl/charts/chart\w*\.xml", name)) for name in package.namelist())
    if charts:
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


# A workbook whose sheets are tables of passages or questions.


def workbook_rows(path: Path, file: IO[bytes], columns: Columns) -> Iterator[tuple[str, Any]]:
    """The rows of every visible sheet that has a header."""
    with visible_sheets(path, file) as sheets:
        heads = {sheet: list(islice(_rows(path, sheet), TITLE_ROWS)) for sheet in sheets}
        headers = {sheet: find_table([cells for _, cells in head], columns) for sheet, head in heads.items() if head}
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
