"""A passage as HTML. All of its text passes through `Markup.format`, which escapes it.

Each run of text is a `span` whose `data-at` is its offset in code points, from which the page finds a selection.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from markupsafe import Markup

from emdr2_hf.data.sentences import Span
from emdr2_hf.serving.pages.layout import Block, Item, ItemList, Paragraph, Table, blocks_of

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
    return writer.blocks(blocks_of(text))


class _Writer:
    def __init__(
        self, text: str, shown: Span, marks: Sequence[Span], quotes: Sequence[Span], anchors: Sequence[Anchor]
    ) -> None:
        self._text, self._shown = text.replace("\0", "\ufffd"), shown  # a browser would drop it, and miscount
        self._marks, self._quotes, self._anchors = marks, quotes, anchors
        self._struck = [found.span() for found in _STRUCK.finditer(text)]
        self._tildes = [(start, start + _TILDES) for start, _ in self._struck]
        self._tildes += [(end - _TILDES, end) for _, end in self._struck]
        styled = [*marks, *quotes, *self._tildes, *(anchor.span for anchor in anchors)]
        self._edges = {edge for span in styled for edge in span}

    def blocks(self, blocks: list[Block]) -> Markup:
        return Markup("\n").join(filter(None, map(self._block, blocks)))

    def _block(self, block: Block) -> Markup:
        if isinstance(block, Paragraph):
            return self._paragraph(block)
        return self._table(block) if isinstance(block, Table) else self._list(block)

    def _paragraph(self, paragraph: Paragraph) -> Markup:
        first, last = self._shown
        lines = [(max(start, first), min(end, last)) for start, end in paragraph.lines if self._shows((start, end))]
        return _element("p", Markup("\n").join(map(self._inline, lines)))

    def _list(self, items: ItemList) -> Markup:
        tag = "ol" if items.items[0].label else "ul"
        return _element(tag, _joined(map(self._item, items.items)))

    def _item(self, item: Item) -> Markup:
        content = self.blocks(item.blocks)
        if not content:
            return content
        label = self._inline(item.label) if item.label else Markup('<span aria-hidden="true">&bull;</span>')
        return Markup('<li><span class="label">{}</span> <div>{}</div></li>').format(label, content)

    def _table(self, table: Table) -> Markup:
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
