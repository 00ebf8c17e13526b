"""Values as the strings that were typed."""

import ast
import json
from typing import Any, NamedTuple

from emdr2_hf.errors import InputError

_LONGEST_LIST = 1_000_000  # characters; Python's parser needs hundreds of bytes for each


class TypedFloat(float):
    """A JSON number that remembers its spelling, so that the answer 1.50 does not become 1.5."""

    typed: str

    def __new__(cls, typed: str) -> "TypedFloat":
        number = super().__new__(cls, typed)
        number.typed = typed
        return number


class Cell(NamedTuple):
    """What a sheet shows in one place. A cell that is merged with the one on its left `continues` it."""

    text: str
    link: str | None = None
    bold: bool = False
    continues: bool = False


class Line(NamedTuple):
    """A row of a sheet, with its filled cells by their columns' numbers. `after_gap` tells of an empty row above."""

    number: int
    cells: dict[int, Cell]
    after_gap: bool

    @property
    def own(self) -> list[Cell]:
        """With each merged cell once."""
        return [cell for cell in self.cells.values() if not cell.continues]


def as_text(place: str, name: str, value: Any) -> str:
    if isinstance(value, TypedFloat):
        return value.typed
    if isinstance(value, bool) or not isinstance(value, str | int | float) or value != value:
        raise InputError(f"{place}: {name} must be text, not {value!r:.60}.")
    text = str(value)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{place}: {name} is not valid Unicode ({error.reason}).") from None
    return text


def optional_text(place: str, row: dict[str, Any], name: str) -> str:
    value = row.get(name)
    return "" if value is None or value != value else as_text(place, name, value)


def required_text(place: str, row: dict[str, Any], name: str) -> str:
    if name not in row:
        raise InputError(f"{place}: no {name!r} column. The columns are: {', '.join(row):.200}.")
    text = optional_text(place, row, name)
    if not text.strip():
        raise InputError(f"{place}: the {name} is empty.")
    return text


def parse_list(cell: str) -> list[Any] | None:
    """The items of a JSON or Python list of strings and numbers, or None if the cell is not one. Runs no code."""
    cell = cell.strip()
    if not (cell.startswith("[") and cell.endswith("]")) or len(cell) > _LONGEST_LIST:
        return None
    try:
        items = json.loads(cell, parse_float=TypedFloat)
        return [json.dumps(item) if item is None or isinstance(item, bool) else item for item in items]
    except (ValueError, RecursionError):
        pass
    try:
        node = ast.parse(cell, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    if not isinstance(node, ast.List):
        return None
    constants = [item for item in node.elts if isinstance(item, ast.Constant)]
    if len(constants) < len(node.elts):
        return None
    return [item.value if isinstance(item.value, str) else ast.get_source_segment(cell, item) for item in constants]
