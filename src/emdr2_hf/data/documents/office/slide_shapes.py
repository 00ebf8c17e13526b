"""The shapes that a slide shows, where it shows them, and what they inherit from its layout and master."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from emdr2_hf.data.documents.office.elements import Element, attribute, find, find_all, integer, is_true, name_of
from emdr2_hf.data.documents.office.slide_order import Span

TITLES = ("title", "ctrTitle")
_AROUND_A_SLIDE = ("dt", "ftr", "hdr", "sldNum")
_QUARTER_TURN = 90 * 60_000


class Shape(NamedTuple):
    element: Element
    role: str  # the type of its placeholder, if it is one
    across: Span
    down: Span
    list_styles: list[Element]  # the nearest first


def shown_shapes(slide: Any, width: int, height: int) -> Iterator[Shape]:
    """`slide` is python-pptx's. What lies wholly beside the slide is not shown."""
    for shape in _members(find(slide.element, "cSld/spTree"), slide):
        is_across = shape.across.end >= 0 and shape.across.start <= width
        is_down = shape.down.end >= 0 and shape.down.start <= height
        if is_across and is_down and shape.role not in _AROUND_A_SLIDE:
            yield shape


def role_of(element: Element) -> str:
    placeholder = find(element, "*/nvPr/ph")
    return "" if placeholder is None else attribute(placeholder, "type", "obj")


def _members(group: Element, slide: Any) -> Iterator[Shape]:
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


def _shape(element: Element, slide: Any) -> Shape:
    role = role_of(element)
    models = _models(element, slide) if role else []
    frames = [find(one, path) for one in [element, *models] for path in ("spPr/xfrm", "xfrm")]
    frame = next((frame for frame in frames if find(frame, "off") is not None), None)
    across, down = _span(frame, "x"), _span(frame, "y")
    if round(integer(attribute(frame, "rot")) / _QUARTER_TURN) % 2:
        across, down = _resized(across, down), _resized(down, across)
    styles = [find(model, "txBody/lstStyle") for model in models]
    if role and role not in TITLES:
        styles.append(find(slide.slide_layout.slide_master.element, "txStyles/bodyStyle"))
    return Shape(element, role, across, down, styles)


def _models(element: Element, slide: Any) -> list[Element]:
    """A placeholder follows the layout's of the same index, and that follows the master's of the same kind."""
    layout = slide.slide_layout
    on_layout = layout.placeholders.get(idx=integer(attribute(find(element, "*/nvPr/ph"), "idx")))
    kind = "title" if role_of(element) in TITLES else "body"
    on_master = [shape for shape in layout.slide_master.placeholders if role_of(shape.element) == kind]
    return [shape.element for shape in [on_layout, *on_master] if shape is not None]


def _span(frame: Element | None, axis: str, offset: str = "off", extent: str = "ext") -> Span:
    start = integer(attribute(find(frame, offset), axis))
    return Span(start, start + integer(attribute(find(frame, extent), f"c{axis}")))


def _resized(span: Span, like: Span) -> Span:
    middle, half = (span.start + span.end) / 2, (like.end - like.start) / 2
    return Span(middle - half, middle + half)


def _moved(span: Span, frame: Element | None, axis: str, flip: str) -> Span:
    """A group maps the area of its members onto its own."""
    outer, inner = _span(frame, axis), _span(frame, axis, "chOff", "chExt")
    if inner.end == inner.start:
        return span
    if is_true(frame, flip):
        outer = Span(outer.end, outer.start)
    scale = (outer.end - outer.start) / (inner.end - inner.start)
    return Span(*sorted(outer.start + (edge - inner.start) * scale for edge in span))
