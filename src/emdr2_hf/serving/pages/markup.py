"""A passage as HTML. Its plain text is first parsed into paragraphs, lists and tables, whose places are offsets.

All of the text passes through `Markup.format`, which escapes it. Each run of text is a `span` whose `data-at` is its
offset in code points, from which the page finds a selection.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from markupsafe import Markup

from emdr2_hf.data.splitting import ITEM_LABEL, Span

_LINE = re.compile(r"[^\r\n]+")
_START = re.compile(rf"(?P<indent>[ \t]*)(?:(?P<label>{ITEM_LABEL}) +(?=\S))?")
_ROW = re.compile(r"\| .* \|")
_RULE = re.compile(r"\|(?: ?:?-{3,}:? ?\|)+")  # under the header of a Markdown table
_DEEPEST = 12  # lists within lists
_STRUCK = re.compile(r"(?<!~)~~(?=[^\s~])(?:[^~\n]|~(?!~)|\n(?!\n))+(?<=\S)~~(?!~)")
_TILDES = len("~~")


@dataclass(frozen=True)
class Anchor:
    """Words that lead to an address which is known to be safe."""

    span: Span
    address: str


def text_html(
    text: str,
    *,
    shown: Span | None = None,
    marks: Sequence[Span] = (),
    quotes: Sequence[Span] = (),
    anchors: Sequence[Anchor] = (),
) -> Markup:
    """`marks` are an answer's words, and `quotes` its sentences. A row that is `shown` is whole, under its header."""
    writer = _Writer(text, shown or (0, len(text)), marks, quotes, anchors)
    return writer.blocks(_blocks_of(text))


@dataclass
class _Paragraph:
    lines: list[Span]


@dataclass
class _Table:
    """The first row is the header. A row is its cells."""

    rows: list[list[Span]]


@dataclass
class _Item:
    """`label` is None for a bullet."""

    label: Span | None
    blocks: list["_Block"] = field(default_factory=list)


@dataclass
class _ItemList:
    indent: int
    items: list[_Item] = field(default_factory=list)


_Block = _Paragraph | _Table | _ItemList


def _blocks_of(text: str) -> list[_Block]:
    blocks: list[_Block] = []
    lists: list[_ItemList] = []  # those that are open, the outermost first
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
            _list_at(indent, lists, blocks).items.append(_Item(label))
        else:
            _close_lists(lists, indent)
        own = lists[-1].items[-1].blocks if lists else blocks
        first = start.end() if lists else line.start()  # code keeps its indent
        _add_line(own, text, (first, line.end()), after_gap)
    return blocks


def _close_lists(lists: list[_ItemList], indent: int) -> None:
    """Those that are indented so far or further."""
    while lists and lists[-1].indent >= indent:
        lists.pop()


def _list_at(indent: int, lists: list[_ItemList], outermost: list[_Block]) -> _ItemList:
    _close_lists(lists, indent + 1)
    if not lists or (lists[-1].indent < indent and len(lists) < _DEEPEST):
        parent = lists[-1].items[-1].blocks if lists else outermost
        lists.append(_ItemList(indent))
        parent.append(lists[-1])
    return lists[-1]


def _add_line(blocks: list[_Block], text: str, line: Span, after_gap: bool) -> None:
    last = blocks[-1] if blocks and not after_gap else None
    if isinstance(last, _Table) and len(last.rows) == 1 and _RULE.fullmatch(text, *line):
        return
    is_row = _ROW.fullmatch(text, *line)
    if is_row and isinstance(last, _Table):
        last.rows.append(_cells(text, line))
    elif is_row:
        blocks.append(_Table([_cells(text, line)]))
    elif isinstance(last, _Paragraph):
        last.lines.append(line)
    else:
        blocks.append(_Paragraph([line]))


def _cells(text: str, row: Span) -> list[Span]:
    cells = []
    start = row[0] + len("| ")
    for cell in text[start : row[1] - len(" |")].split(" | "):
        cells.append((start, start + len(cell)))
        start += len(cell) + len(" | ")
    return cells


class _Writer:
    def __init__(
        self, text: str, shown: Span, marks: Sequence[Span], quotes: Sequence[Span], anchors: Sequence[Anchor]
    ) -> None:
        self._text = text.replace("\0", "\ufffd")  # a browser would drop it, and miscount
        self._shown = shown
        self._marks = marks
        self._quotes = quotes
        self._anchors = anchors
        self._struck = [found.span() for found in _STRUCK.finditer(text)]
        self._tildes = [(start, start + _TILDES) for start, _ in self._struck]
        self._tildes += [(end - _TILDES, end) for _, end in self._struck]
        styled = [*marks, *quotes, *self._tildes, *(anchor.span for anchor in anchors)]
        self._edges = {edge for span in styled for edge in span}

    def blocks(self, blocks: list[_Block]) -> Markup:
        return Markup("\n").join(filter(None, map(self._block, blocks)))

    def _block(self, block: _Block) -> Markup:
        if isinstance(block, _Paragraph):
            return self._paragraph(block)
        return self._table(block) if isinstance(block, _Table) else self._list(block)

    def _paragraph(self, paragraph: _Paragraph) -> Markup:
        first, last = self._shown
        lines = [(max(start, first), min(end, last)) for start, end in paragraph.lines if self._shows((start, end))]
        return _element("p", Markup("\n").join(map(self._inline, lines)))

    def _list(self, items: _ItemList) -> Markup:
        tag = "ol" if items.items[0].label else "ul"
        return _element(tag, _joined(map(self._item, items.items)))

    def _item(self, item: _Item) -> Markup:
        content = self.blocks(item.blocks)
        if not content:
            return content
        label = self._inline(item.label) if item.label else Markup('<span aria-hidden="true">&bull;</span>')
        return Markup('<li><span class="label">{}</span> <div>{}</div></li>').format(label, content)

    def _table(self, table: _Table) -> Markup:
        rows = [row for row in table.rows if self._shows((row[0][0], row[-1][1]))]
        header = table.rows[0] if len(table.rows) > 1 else None
        only_grazed = rows == [header] and self._shown[0] < table.rows[0][0][0] - len("| ")
        if not rows or only_grazed:
            return Markup()
        head = _element("thead", self._row("th", header)) if header else ""
        body = _element("tbody", _joined(self._row("td", row) for row in rows if row is not header))
        frame = Markup('<div class="table" role="group" aria-label="Table" tabindex="0"><table>{}{}</table></div>')
        return frame.format(head, body)

    def _row(self, tag: str, cells: list[Span]) -> Markup:
        return _element("tr", _joined(Markup("<{0}>{1}</{0}>").format(tag, self._inline(cell)) for cell in cells))

    def _shows(self, span: Span) -> bool:
        return span[0] < self._shown[1] and self._shown[0] < span[1]

    def _inline(self, span: Span) -> Markup:
        cuts = sorted({*span, *(edge for edge in self._edges if span[0] < edge < span[1])})
        return _joined(self._run(start, end) for start, end in pairwise(cuts) if not _covers(self._tildes, start))

    def _run(self, start: int, end: int) -> Markup:
        html = Markup('<span data-at="{}">{}</span>').format(start, self._text[start:end])
        for tag, spans in (("del", self._struck), ("mark", self._marks), ("b", self._quotes)):
            if _covers(spans, start):
                html = _element(tag, html)
        for anchor in self._anchors:
            if _covers([anchor.span], start):
                return Markup('<a href="{}" draggable="false">{}</a>').format(anchor.address, html)
        return html


def _covers(spans: Iterable[Span], offset: int) -> bool:
    return any(start <= offset < end for start, end in spans)


def _element(tag: str, content: Markup) -> Markup:
    """Nothing, if it would be empty."""
    return Markup("<{0}>{1}</{0}>").format(tag, content) if content else Markup()


def _joined(parts: Iterable[Markup]) -> Markup:
    return Markup().join(parts)
