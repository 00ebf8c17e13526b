"""PowerPoint presentations as Markdown."""

import re
import sys
from collections.abc import Callable, Hashable, Iterator
from html import escape
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from emdr2_hf.data import writing
from emdr2_hf.data.documents.office.drawings import GRAPHICS, graphic_html, paragraph_html
from emdr2_hf.data.documents.office.package import (
    Element,
    Package,
    Paragraph,
    attribute,
    choose_alternatives,
    descendants,
    find,
    find_all,
    html_cell,
    html_link,
    html_table,
    integer,
    is_true,
    name_of,
    paragraphs_html,
    picture_description,
    plain_text,
    to_markdown,
)
from emdr2_hf.data.writing import numeral

# The order in which a reader takes the boxes on a slide.


_SLACK = 0.1  # of its width or height, by which a box may overlap its neighbour
_MOST_BOXES = 500  # more than this make a drawing, which is read from the top down


class _Extent(NamedTuple):
    start: float
    end: float

    def core(self) -> "_Extent":
        slack = _SLACK * (self.end - self.start)
        return _Extent(self.start + slack, self.end - slack)

    def beginning(self) -> "_Extent":
        return _Extent(self.start, self.start + (self.end - self.start) / 4)


class _Box(NamedTuple):
    across: _Extent
    down: _Extent
    html: str
    look: tuple[Hashable, ...]  # traits that tell a heading from its text, and a label from its value


def _in_reading_order(boxes: list[_Box]) -> list[_Box]:
    """Cuts the slide along its empty strips, again and again."""
    boxes = sorted(boxes, key=lambda box: (box.down.start, box.across.start))
    if len(boxes) < 2 or len(boxes) > _MOST_BOXES:
        return boxes
    ordered = []
    for part in _cut_once(boxes):
        ordered += _in_reading_order(part)
    return ordered


def _cut_once(boxes: list[_Box]) -> list[list[_Box]]:
    rows = _rows(boxes)
    columns = _columns(boxes)
    if len(rows) == 1 and len(columns) == 1:  # they overlap
        return [boxes[:1], boxes[1:]]
    if len(rows) == 1:  # a box is often far taller than its text, and then only the tops show a grid
        rows = _rows(boxes, _Extent.beginning)
        if len(rows) == 1 or any(len(row) != len(columns) for row in rows):
            return columns
    if len(columns) == 1:
        return _with_columns_whole(rows)
    return columns if _reads_downwards(rows, columns) else rows


def _with_columns_whole(rows: list[list[_Box]]) -> list[list[_Box]]:
    """Between the boxes that span the slide, rows that form columns stay together."""
    parts = [rows[0]]
    for row in rows[1:]:
        if len(_columns(parts[-1])) > 1 and len(_columns(parts[-1] + row)) > 1:
            parts[-1] = parts[-1] + row
        else:
            parts.append(row)
    return parts


def _reads_downwards(rows: list[list[_Box]], columns: list[list[_Box]]) -> bool:
    """Headings over their texts differ down a column, and labels beside their values differ along a row."""
    if all(len(row) == 1 for row in rows):
        return False
    along = _variety(rows)
    down = _variety(columns)
    if along != down:
        return down > along
    return _gap(columns, lambda box: box.across) >= _gap(rows, lambda box: box.down)


def _variety(lines: list[list[_Box]]) -> float:
    """In how many traits a box differs from the next of its line, on average."""
    differences = []
    for line in lines:
        for box, following in pairwise(line):
            differences.append(sum(one != other for one, other in zip(box.look, following.look, strict=True)))
    return sum(differences) / max(len(differences), 1)


def _gap(lines: list[list[_Box]], span: Callable[[_Box], _Extent]) -> float:
    """The narrowest between two lines."""
    starts = [min(span(box).start for box in line) for line in lines[1:]]
    ends = [max(span(box).end for box in line) for line in lines[:-1]]
    return min(start - end for start, end in zip(starts, ends, strict=True))


def _rows(boxes: list[_Box], span: Callable[[_Extent], _Extent] = _Extent.core) -> list[list[_Box]]:
    return [sorted(row, key=lambda box: box.across) for row in _strips(boxes, lambda box: span(box.down))]


def _columns(boxes: list[_Box]) -> list[list[_Box]]:
    columns = _strips(boxes, lambda box: box.across.core())
    return [sorted(column, key=lambda box: box.down) for column in columns]


def _strips(boxes: list[_Box], span: Callable[[_Box], _Extent]) -> list[list[_Box]]:
    strips: list[list[_Box]] = []
    end = float("-inf")
    for box in sorted(boxes, key=span):
        if span(box).start > end:
            strips.append([])
        strips[-1].append(box)
        end = max(end, span(box).end)
    return strips


# The shapes that a slide shows, where it shows them, and what they inherit from its layout and master.


_TITLES = ("title", "ctrTitle")
_AROUND_A_SLIDE = ("dt", "ftr", "hdr", "sldNum")
_QUARTER_TURN = 90 * 60_000


class _Shape(NamedTuple):
    element: Element
    role: str  # the type of its placeholder, if it is one
    across: _Extent
    down: _Extent
    list_styles: list[Element]  # the nearest first


def _shown_shapes(slide: Any, width: int, height: int) -> Iterator[_Shape]:
    """`slide` is python-pptx's. What lies wholly beside the slide is not shown."""
    for shape in _members(find(slide.element, "cSld/spTree"), slide):
        is_across = shape.across.end >= 0 and shape.across.start <= width
        is_down = shape.down.end >= 0 and shape.down.start <= height
        if is_across and is_down and shape.role not in _AROUND_A_SLIDE:
            yield shape


def _role_of(element: Element) -> str:
    placeholder = find(element, "*/nvPr/ph")
    return "" if placeholder is None else attribute(placeholder, "type", "obj")


def _members(group: Element, slide: Any) -> Iterator[_Shape]:
    """In the coordinates of the group's members."""
    for element in find_all(group, "*"):
        if is_true(find(element, "*/cNvPr"), "hidden"):
            continue
        if name_of(element) == "grpSp":
            frame = find(element, "grpSpPr/xfrm")
            for shape in _members(element, slide):
                across = _moved(shape.across, frame, "x", "flipH")
                yield shape._replace(across=across, down=_moved(shape.down, frame, "y", "flipV"))
        elif name_of(element) in ("sp", "pic", "graphicFrame", "contentPart"):
            yield _shape(element, slide)


def _shape(element: Element, slide: Any) -> _Shape:
    role = _role_of(element)
    models = _models(element, slide) if role else []
    frames = [find(one, path) for one in [element, *models] for path in ("spPr/xfrm", "xfrm")]
    frame = next((frame for frame in frames if find(frame, "off") is not None), None)
    across, down = _extent_of(frame, "x"), _extent_of(frame, "y")
    if round(integer(attribute(frame, "rot")) / _QUARTER_TURN) % 2:
        across, down = _resized(across, down), _resized(down, across)
    styles = [find(model, "txBody/lstStyle") for model in models]
    if role and role not in _TITLES:
        styles.append(find(slide.slide_layout.slide_master.element, "txStyles/bodyStyle"))
    return _Shape(element, role, across, down, styles)


def _models(element: Element, slide: Any) -> list[Element]:
    """A placeholder follows the layout's of the same index, and that follows the master's of the same kind."""
    layout = slide.slide_layout
    on_layout = layout.placeholders.get(idx=integer(attribute(find(element, "*/nvPr/ph"), "idx")))
    kind = "title" if _role_of(element) in _TITLES else "body"
    on_master = [shape for shape in layout.slide_master.placeholders if _role_of(shape.element) == kind]
    return [shape.element for shape in [on_layout, *on_master] if shape is not None]


def _extent_of(frame: Element | None, axis: str, offset: str = "off", extent: str = "ext") -> _Extent:
    start = integer(attribute(find(frame, offset), axis))
    return _Extent(start, start + integer(attribute(find(frame, extent), f"c{axis}")))


def _resized(span: _Extent, like: _Extent) -> _Extent:
    middle = (span.start + span.end) / 2
    half = (like.end - like.start) / 2
    return _Extent(middle - half, middle + half)


def _moved(span: _Extent, frame: Element | None, axis: str, flip: str) -> _Extent:
    """A group maps the area of its members onto its own."""
    outer = _extent_of(frame, axis)
    inner = _extent_of(frame, axis, "chOff", "chExt")
    if inner.end == inner.start:
        return span
    if is_true(frame, flip):
        outer = _Extent(outer.end, outer.start)
    scale = (outer.end - outer.start) / (inner.end - inner.start)
    return _Extent(*sorted(outer.start + (edge - inner.start) * scale for edge in span))


# The paragraphs of a shape on a slide, with the bullets and numbers that they show.


_FIRST_NUMBERS = {"alphaLc": "a", "alphaUc": "A", "romanLc": "i", "romanUc": "I", "circleNum": "①", "ea1": "一"}
_PUNCTUATION = {"ParenBoth": "({})", "ParenR": "{})", "Period": "{}.", "Minus": "{} -"}


def _shape_paragraphs(
    body: Element | None, inherited: list[Element], address: Callable[[Element], str]
) -> Iterator[Paragraph]:
    """`inherited` has the list styles of the layout and the master, the nearest first."""
    counts: dict[int, tuple[tuple[str, int], int]] = {}  # for each level, its scheme and start, and its last number
    for paragraph in find_all(body, "p"):
        html = paragraph_html(paragraph, address)
        if not plain_text(html):
            continue
        level = integer(attribute(find(paragraph, "pPr"), "lvl")) % 9
        styles = [find(style, f"lvl{level + 1}pPr") for style in [find(body, "lstStyle"), *inherited]]
        bullet = _bullet([find(paragraph, "pPr"), *styles])
        before = counts.get(level)
        counts = {above: count for above, count in counts.items() if above < level}
        if bullet is None or name_of(bullet) == "buNone":
            yield Paragraph(html)
        elif name_of(bullet) == "buAutoNum":
            scheme = attribute(bullet, "type")
            start = integer(attribute(bullet, "startAt"), 1)
            number = before[1] + 1 if before and before[0] == (scheme, start) else start
            counts[level] = ((scheme, start), number)
            yield Paragraph(html, level, _number_label(number, scheme))
        else:
            yield Paragraph(html, level)


def _look_of(shape: Element, html: str) -> tuple[object, ...]:
    """The traits by which the order of reading tells kinds of text apart."""
    text = plain_text(html)
    first_run = find(shape, ".//r/rPr")
    has_lines = len(find_all(shape, ".//p")) > 1 or "<li" in html
    is_figure = bool(re.search(r"\d", text))
    return attribute(first_run, "b"), attribute(first_run, "sz"), has_lines, is_figure, text.endswith(":")


def _bullet(formats: list[Element | None]) -> Element | None:
    for properties in formats:
        for child in find_all(properties, "*"):
            if name_of(child) in ("buNone", "buAutoNum", "buChar", "buBlip"):
                return child
    return None


def _number_label(number: int, scheme: str) -> str:
    """A scheme has a name such as "alphaLcParenR"."""
    first = next((first for start, first in _FIRST_NUMBERS.items() if scheme.startswith(start)), "1")
    pattern = next((pattern for end, pattern in _PUNCTUATION.items() if scheme.endswith(end)), "{}")
    return pattern.format(numeral(number, first))


# The whole presentation, slide by slide.


def read_pptx(path: Path) -> str:
    """Each slide is a section, with its notes at the end. One that has only a title has that as its text."""
    import pptx

    package = Package(path)
    deck = pptx.Presentation(package.file)
    size = (deck.slide_width or sys.maxsize, deck.slide_height or sys.maxsize)
    numbered = enumerate(deck.slides, max(integer(attribute(deck.element, "firstSlideNum"), 1), 0))
    shown = [(number, slide) for number, slide in numbered if slide.element.get("show") not in ("0", "false")]
    name = package.title()
    pieces: list[str] = []
    for number, slide in shown:
        _prepare(slide, number, package)
        shapes = list(_shown_shapes(slide, *size))
        heading = next((shape for shape in shapes if shape.role in _TITLES), None)
        title = _Reader(slide, package).line(find(heading.element, "txBody")) if heading else ""
        body = _Reader(slide, package).body([shape for shape in shapes if shape is not heading])
        body += _notes(slide, number, package)
        if not pieces and not name and heading and heading.role == "ctrTitle":
            name = plain_text(title)
            if body or len(shown) > 1:
                title = ""
        pieces.append(writing.mark("slide", number) + _section(title, body, str(path)))
    package.warn_of_unread()
    return writing.titled(name, "".join(pieces))


def _prepare(slide: Any, number: int, package: Package) -> None:
    package.refuse_entities(slide.element)
    choose_alternatives(slide.element)
    for text in find_all(slide.element, ".//fld/t"):
        if text.getparent().get("type") == "slidenum":
            text.text = str(number)


def _section(title: str, body: str, place: str) -> str:
    if title and body:
        return to_markdown(f"<h2>{title}</h2>{body}", place)
    return writing.heading(2, "") + to_markdown(body or f"<p>{title}</p>", place)


def _notes(slide: Any, number: int, package: Package) -> str:
    """Every paragraph says what it is, since a passage may begin with any of them."""
    if not slide.has_notes_slide:
        return ""
    page = slide.notes_slide
    _prepare(page, number, package)
    paragraphs: list[Paragraph] = []
    for shape in descendants(page.element, "sp"):
        if _role_of(shape) in ("body", "") and not is_true(find(shape, "*/cNvPr"), "hidden"):
            paragraphs += _Reader(page, package).paragraphs(find(shape, "txBody"), [])
    if paragraphs and paragraphs[0].level is not None:
        paragraphs.insert(0, Paragraph(""))
    return paragraphs_html(
        Paragraph(f"Speaker's notes: {one.html}") if one.level is None else one for one in paragraphs
    )


class _Reader:
    """Writes the shapes of one slide, or of its notes, as HTML."""

    def __init__(self, slide: Any, package: Package) -> None:
        self._relationships = slide.part.rels
        self._package = package

    def body(self, shapes: list[_Shape]) -> str:
        boxes = []
        for shape in shapes:
            html = self._shape(shape)
            if plain_text(html):
                boxes.append(_Box(shape.across, shape.down, html, _look_of(shape.element, html)))
        return "".join(box.html for box in _in_reading_order(boxes))

    def paragraphs(self, body: Element | None, list_styles: list[Element]) -> Iterator[Paragraph]:
        return _shape_paragraphs(body, list_styles, self._address)

    def line(self, body: Element | None) -> str:
        lines = (f"{paragraph.label} {paragraph.html}".strip() for paragraph in self.paragraphs(body, []))
        return " ".join(lines).replace("<br>", " ")

    def _shape(self, shape: _Shape) -> str:
        element = shape.element
        if name_of(element) == "graphicFrame":
            return self._graphic(find(element, "graphic/graphicData/*"))
        if name_of(element) == "contentPart":
            self._package.unread["ink drawing"] += 1
        if descendants(element, "videoFile", "audioFile", "wavAudioFile", "quickTimeFile"):
            self._package.unread["recording"] += 1
        properties = find(element, "*/cNvPr")
        paragraphs = list(self.paragraphs(find(element, "txBody"), shape.list_styles))
        if not paragraphs:
            described = attribute(properties, "descr") or attribute(properties, "title")
            paragraphs = [Paragraph(escape(picture_description(described)))]
        target = self._address(find(properties, "hlinkClick"))
        return paragraphs_html(
            one if "<a " in one.html else one._replace(html=html_link(one.html, target)) for one in paragraphs
        )

    def _graphic(self, content: Element | None) -> str:
        if content is not None and name_of(content) == "tbl":
            return html_table(map(self._cells, find_all(content, "tr")))
        if content is not None and name_of(content) in GRAPHICS:
            return graphic_html(content, self._part, self._package)
        self._package.unread["embedded object"] += 1
        return ""

    def _cells(self, row: Element) -> Iterator[str]:
        for cell in find_all(row, "tc"):
            if not is_true(cell, "hMerge") and not is_true(cell, "vMerge"):
                rows = integer(attribute(cell, "rowSpan"), 1)
                columns = integer(attribute(cell, "gridSpan"), 1)
                yield html_cell(self.line(find(cell, "txBody")), rows, columns)

    def _address(self, link: Element | None) -> str:
        """A jump to another slide has none."""
        relationship = self._relationships.get(attribute(link, "id"))
        return str(relationship.target_ref) if relationship and relationship.is_external else ""

    def _part(self, key: str) -> Element:
        relationship = self._relationships.get(key)
        if relationship is None or relationship.is_external:
            return self._package.xml("")
        return self._package.parsed(relationship.target_part.blob)
