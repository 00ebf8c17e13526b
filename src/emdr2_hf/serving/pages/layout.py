"""The paragraphs, lists and tables of a passage's plain text. Every place is an offset in that text."""

import re
from dataclasses import dataclass, field

from emdr2_hf.data.sentences import ITEM_LABEL, Span

_LINE = re.compile(r"[^\r\n]+")
_START = re.compile(rf"(?P<indent>[ \t]*)(?:(?P<label>{ITEM_LABEL}) +(?=\S))?")
_ROW = re.compile(r"\| .* \|")
_RULE = re.compile(r"\|(?: ?:?-{3,}:? ?\|)+")  # under the header of a Markdown table
_DEEPEST = 12  # lists within lists


@dataclass
class Paragraph:
    lines: list[Span]


@dataclass
class Table:
    """The first row is the header. A row is its cells."""

    rows: list[list[Span]]


@dataclass
class Item:
    """`label` is None for a bullet."""

    label: Span | None
    blocks: list["Block"] = field(default_factory=list)


@dataclass
class ItemList:
    indent: int
    items: list[Item] = field(default_factory=list)


Block = Paragraph | Table | ItemList


def blocks_of(text: str) -> list[Block]:
    blocks: list[Block] = []
    lists: list[ItemList] = []  # those that are open, the outermost first
    previous_end = 0
    for line in _LINE.finditer(text):
        if line[0].isspace():
            continue
        after_gap = text.count("\n", previous_end, line.start()) > 1
        previous_end = line.end()
        start = _START.match(text, *line.span())
        assert start
        indent = len(start["indent"])
        if start["label"]:
            label = None if start["label"] == "-" else start.span("label")
            _list_at(indent, lists, blocks).items.append(Item(label))
        else:
            _close_lists(lists, indent)
        own = lists[-1].items[-1].blocks if lists else blocks
        first = start.end() if lists else line.start()  # code keeps its indent
        _add_line(own, text, (first, line.end()), after_gap)
    return blocks


def _close_lists(lists: list[ItemList], indent: int) -> None:
    """Those that are indented so far or further."""
    while lists and lists[-1].indent >= indent:
        lists.pop()


def _list_at(indent: int, lists: list[ItemList], outermost: list[Block]) -> ItemList:
    _close_lists(lists, indent + 1)
    if not lists or (lists[-1].indent < indent and len(lists) < _DEEPEST):
        parent = lists[-1].items[-1].blocks if lists else outermost
        lists.append(ItemList(indent))
        parent.append(lists[-1])
    return lists[-1]


def _add_line(blocks: list[Block], text: str, line: Span, after_gap: bool) -> None:
    last = blocks[-1] if blocks and not after_gap else None
    if isinstance(last, Table) and len(last.rows) == 1 and _RULE.fullmatch(text, *line):
        return
    is_row = _ROW.fullmatch(text, *line)
    if is_row and isinstance(last, Table):
        last.rows.append(_cells(text, line))
    elif is_row:
        blocks.append(Table([_cells(text, line)]))
    elif isinstance(last, Paragraph):
        last.lines.append(line)
    else:
        blocks.append(Paragraph([line]))


def _cells(text: str, row: Span) -> list[Span]:
    cells, start = [], row[0] + len("| ")
    for cell in text[start : row[1] - len(" |")].split(" | "):
        cells.append((start, start + len(cell)))
        start += len(cell) + len(" | ")
    return cells
