"""Markdown as plain text, with the outline that splitting follows."""

import re
from dataclasses import dataclass, field
from itertools import pairwise

from emdr2_hf.data.documents.blocks import Block, read_blocks
from emdr2_hf.data.documents.inline import moved
from emdr2_hf.data.documents.outline import Link, Section

_LEAD_IN = 120  # characters; so short a paragraph before a list, a table or code introduces it


@dataclass
class _Text:
    """A document as it is written out, block by block."""

    pieces: list[str] = field(default_factory=list)
    length: int = 0
    sections: list[Section] = field(default_factory=list)

    def write(self, text: str, gap: str = "\n\n") -> int:
        """Returns where the text starts."""
        self.pieces.append(gap * bool(self.length) + text)
        self.length += len(self.pieces[-1])
        return self.length - len(text)


def parse(markdown: str, title: str, place: str) -> tuple[str, str, list[Section]]:
    """The title, the text and the sections. Without a given title, a first heading of the top level is the title."""
    blocks = _with_empty_headings_as_text(list(read_blocks(markdown, place)))
    first = next((block for block in blocks if block.kind == "heading" and block.text), None)
    first = first if first and first.level == 1 else None
    named_by = first if first and (not title or first.text.casefold() in title.casefold()) else None
    text, path, where = _Text(), list[Block](), dict[str, int | str]()
    before: Block | None = None
    heading_links: list[Link] = []  # since the last text
    for block in blocks:
        if block.kind == "heading":
            path = [*(above for above in path if above.level < block.level), block]
            text.write(block.text, "\n\n" * bool(block.text))
            heading_links += block.links
        elif block.kind == "mark":
            where = block.place
        else:
            indent = "  " * (block.depth - bool(block.marker))
            gap = "\n" if before and block.depth and before.depth else "\n\n"
            start = text.write(block.marker + block.text, gap + indent)
            if before is None:
                headings = [above.text for above in path if above.text and above is not named_by]
                titled = bool(title) or not path or path[0].level > 1 or path[0] is named_by
                text.sections.append(Section(start, start, headings, titled, where, heading_links=heading_links))
                heading_links = []
            _extend(text.sections[-1], block, before, start)
        before = None if block.kind in ("heading", "mark") else block
    return title or (first.text if first else ""), "".join(text.pieces), text.sections


def _extend(section: Section, block: Block, before: Block | None, start: int) -> None:
    """Ranks: 0 between paragraphs, 1 after a lead-in, 2 between a list's items or a table's rows, and so on inwards."""
    if before:
        starts_a_thing = block.opens_list if block.depth else block.kind != "paragraph"
        led = starts_a_thing and before.kind == "paragraph" and (len(before.text) < _LEAD_IN or before.text[-1] == ":")
        outside = not block.depth or (block.opens_list and block.depth == 1)
        section.cuts.append((start, int(led and not before.depth) if outside else 2 * block.depth + (not block.marker)))
    start += len(block.marker)
    section.end = start + len(block.text)
    section.links += moved(block.links, start)
    section.rows += [(start + first, start + end, number) for first, end, number in block.rows]
    lines = [start + found.end() for found in re.finditer("\n", block.text)] if block.kind != "paragraph" else []
    if block.kind == "table" and lines:
        section.tables.append((start, lines.pop(0) - 1, section.end))
    section.cuts += [(line, 2 * block.depth + 2) for line in lines]


def _with_empty_headings_as_text(blocks: list[Block]) -> list[Block]:
    """A heading with nothing under it would title no part. It joins the next text, or else the last."""
    kept: list[Block] = []
    waiting: list[Block] = []  # the headings and marks since the last text
    for block in blocks:
        if block.kind in ("heading", "mark"):
            waiting.append(block)
            continue
        headings = [other for other in waiting if other.kind == "heading"]
        empty = next((n for n, (a, b) in enumerate(pairwise(headings)) if a.text and a.level >= b.level), None)
        # The headings after it are repeated, so that the text does not seem to stand under the empty one.
        kept += [*waiting, *_as_text([] if empty is None else headings[empty:]), block]
        waiting = []
    return [*(kept or waiting[:1]), *_as_text(waiting)]


def _as_text(headings: list[Block]) -> list[Block]:
    """The paragraphs take over the headings' links."""
    paragraphs = [Block("paragraph", heading.text, heading.links) for heading in headings if heading.text]
    for heading in headings:
        heading.links = []
    return paragraphs
