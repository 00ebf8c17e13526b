"""What openpyxl does not tell of a sheet that it reads a row at a time: what is hidden, merged or linked."""

import re
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple
from xml.etree import ElementTree

from openpyxl.cell.rich_text import CellRichText
from openpyxl.utils import coordinate_to_tuple, range_boundaries

Place = tuple[int, int]  # a row and a column, counted from 1
_LAST_ROW, _LAST_COLUMN = 2**20, 2**14
_LINK_FORMULA = re.compile(r'(?i)HYPERLINK\("([^"]+)"\s*[,)]')


class Area(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int


@dataclass
class Layout:
    hidden_rows: set[int] = field(default_factory=set)
    hidden_columns: set[int] = field(default_factory=set)
    filled_columns: set[int] = field(default_factory=set)
    merged: list[Area] = field(default_factory=list)
    links: dict[Place, str] = field(default_factory=dict)
    styled_texts: dict[Place, CellRichText] = field(default_factory=dict)  # those that are stored in the sheet itself
    uncomputed: set[Place] = field(default_factory=set)  # visible formulas whose values were not saved
    is_painted: bool = False  # by a table's style, a rule or a picture, behind cells that have no fill of their own


def read_layout(xml: IO[bytes], targets: dict[str, str], zero_is_unsaved: bool) -> Layout:
    """`targets` has the addresses that the sheet refers to, by their ids."""
    layout, row = Layout(), 0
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


def _note_row(layout: Layout, row: int, element: Any, zero_is_unsaved: bool) -> None:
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
        if link := _LINK_FORMULA.match(parts["f"].text or ""):
            layout.links[row, column] = link[1]
        is_saved = "v" in parts and (parts["v"].text or cell.get("t") == "str")
        is_placeholder = zero_is_unsaved and is_saved and parts["v"].text == "0"
        is_shown = row not in layout.hidden_rows and column not in layout.hidden_columns
        if is_shown and (is_placeholder or not is_saved):
            layout.uncomputed.add((row, column))


def _note_link(layout: Layout, element: Any, targets: dict[str, str]) -> None:
    """One without an id leads to a cell of the workbook."""
    identifier = next((value for name, value in element.items() if name.endswith("}id")), None)
    if identifier in targets:
        area, anchor = _area(element.get("ref")), element.get("location")
        layout.links[area.top, area.left] = f"{targets[identifier]}#{anchor}" if anchor else targets[identifier]


def _is_hidden(element: Any, size: str) -> bool:
    return element.get("hidden") in ("1", "true") or float(element.get(size, 1)) == 0


def _area(reference: str) -> Area:
    left, top, right, bottom = range_boundaries(reference)
    return Area(left or 1, top or 1, right or _LAST_COLUMN, bottom or _LAST_ROW)
