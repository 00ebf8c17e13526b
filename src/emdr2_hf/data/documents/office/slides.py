"""PowerPoint presentations."""

import sys
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any

from emdr2_hf.data.documents import writing
from emdr2_hf.data.documents.office import html_pieces, slide_text
from emdr2_hf.data.documents.office.elements import (
    Element,
    attribute,
    choose_alternatives,
    descendants,
    find,
    find_all,
    integer,
    is_true,
    name_of,
)
from emdr2_hf.data.documents.office.graphics import GRAPHICS, graphic_html
from emdr2_hf.data.documents.office.html_pieces import Paragraph
from emdr2_hf.data.documents.office.package import Package
from emdr2_hf.data.documents.office.slide_order import Box, in_reading_order
from emdr2_hf.data.documents.office.slide_shapes import TITLES, Shape, role_of, shown_shapes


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
        shapes = list(shown_shapes(slide, *size))
        heading = next((shape for shape in shapes if shape.role in TITLES), None)
        title = _Reader(slide, package).line(find(heading.element, "txBody")) if heading else ""
        body = _Reader(slide, package).body([shape for shape in shapes if shape is not heading])
        body += _notes(slide, number, package)
        if not pieces and not name and heading and heading.role == "ctrTitle":
            name = html_pieces.plain(title)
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
        return html_pieces.markdown(f"<h2>{title}</h2>{body}", place)
    return writing.heading(2, "") + html_pieces.markdown(body or f"<p>{title}</p>", place)


def _notes(slide: Any, number: int, package: Package) -> str:
    """Every paragraph says what it is, since a passage may begin with any of them."""
    if not slide.has_notes_slide:
        return ""
    page = slide.notes_slide
    _prepare(page, number, package)
    paragraphs: list[Paragraph] = []
    for shape in descendants(page.element, "sp"):
        if role_of(shape) in ("body", "") and not is_true(find(shape, "*/cNvPr"), "hidden"):
            paragraphs += _Reader(page, package).paragraphs(find(shape, "txBody"), [])
    if paragraphs and paragraphs[0].level is not None:
        paragraphs.insert(0, Paragraph(""))
    return html_pieces.blocks(
        Paragraph(f"Speaker's notes: {one.html}") if one.level is None else one for one in paragraphs
    )


class _Reader:
    """Writes the shapes of one slide, or of its notes, as HTML."""

    def __init__(self, slide: Any, package: Package) -> None:
        self._relationships = slide.part.rels
        self._package = package

    def body(self, shapes: list[Shape]) -> str:
        boxes = []
        for shape in shapes:
            html = self._shape(shape)
            if html_pieces.plain(html):
                boxes.append(Box(shape.across, shape.down, html, slide_text.look(shape.element, html)))
        return "".join(box.html for box in in_reading_order(boxes))

    def paragraphs(self, body: Element | None, list_styles: list[Element]) -> Iterator[Paragraph]:
        return slide_text.paragraphs(body, list_styles, self._address)

    def line(self, body: Element | None) -> str:
        lines = (f"{paragraph.label} {paragraph.html}".strip() for paragraph in self.paragraphs(body, []))
        return " ".join(lines).replace("<br>", " ")

    def _shape(self, shape: Shape) -> str:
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
            paragraphs = [Paragraph(escape(html_pieces.description(described)))]
        target = self._address(find(properties, "hlinkClick"))
        return html_pieces.blocks(
            one if "<a " in one.html else one._replace(html=html_pieces.link(one.html, target)) for one in paragraphs
        )

    def _graphic(self, content: Element | None) -> str:
        if content is not None and name_of(content) == "tbl":
            return html_pieces.table(map(self._cells, find_all(content, "tr")))
        if content is not None and name_of(content) in GRAPHICS:
            return graphic_html(content, self._part, self._package)
        self._package.unread["embedded object"] += 1
        return ""

    def _cells(self, row: Element) -> Iterator[str]:
        for cell in find_all(row, "tc"):
            if not is_true(cell, "hMerge") and not is_true(cell, "vMerge"):
                rows, columns = integer(attribute(cell, "rowSpan"), 1), integer(attribute(cell, "gridSpan"), 1)
                yield html_pieces.cell(self.line(find(cell, "txBody")), rows, columns)

    def _address(self, link: Element | None) -> str:
        """A jump to another slide has none."""
        relationship = self._relationships.get(attribute(link, "id"))
        return str(relationship.target_ref) if relationship and relationship.is_external else ""

    def _part(self, key: str) -> Element:
        relationship = self._relationships.get(key)
        if relationship is None or relationship.is_external:
            return self._package.xml("")
        return self._package.parsed(relationship.target_part.blob)
