"""Where a document's text has its sections, and where it may best be cut."""

import json
from dataclasses import dataclass, field

from emdr2_hf.storage.digests import text_digest

OUTLINE = "doc_outline"  # the column that carries it from loading to splitting
Link = tuple[int, int, str, str]  # its start, its end, its words and its target


@dataclass
class Section:
    """A span of the text under one heading and on one page. The heading itself is not in it."""

    start: int
    end: int
    headings: list[str] = field(default_factory=list)
    titled: bool = True  # whether the document's title comes before the headings
    place: dict[str, int | str] = field(default_factory=dict)  # its "page", "slide" or "sheet"
    cuts: list[tuple[int, int]] = field(default_factory=list)  # offsets, in order, with ranks; the lowest is the best
    tables: list[tuple[int, int, int]] = field(default_factory=list)  # the start, the header's end, and the end
    rows: list[tuple[int, int, int]] = field(default_factory=list)  # of a sheet: each one's start, end and number
    links: list[Link] = field(default_factory=list)  # in order
    heading_links: list[Link] = field(default_factory=list)  # with offsets in their heading


def packed(text: str, sections: list[Section]) -> str:
    return json.dumps([_digest(text), [vars(section) for section in sections]], separators=(",", ":"))


def unpacked(text: str, outline: str | None) -> list[Section] | None:
    """None if there is no outline, or if someone has edited the text since."""
    if not isinstance(outline, str) or not outline.startswith(f'["{_digest(text)}"'):
        return None
    return [Section(**values) for values in json.loads(outline)[1]]


def _digest(text: str) -> str:
    return text_digest(text)
