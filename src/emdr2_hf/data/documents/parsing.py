"""Markdown as plain text, with the outline that splitting follows."""

import html
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

from markdown_it import MarkdownIt
from markdown_it.token import Token

from emdr2_hf.data import limits
from emdr2_hf.data.documents.inline import inline_text, is_placeholder, only_points_here
from emdr2_hf.data.documents.outline import Section
from emdr2_hf.data.documents.pages import fragment_markdown
from emdr2_hf.data.documents.writing import VERBATIM

_MARK = re.compile(r"<!-- (page|slide) ([0-9]{1,9}) -->\s*")
_LABEL = re.compile(r"<!-- label (.+) -->\s*")
_LEAD_IN = 120  # characters; so short a paragraph before a list, a table or code introduces it
_LONGEST_HEADING = 200  # characters; a rule directly under a paragraph makes that a heading
_CONTAINERS = ("bullet_list", "ordered_list", "blockquote")


class _Parser(MarkdownIt):
    """Addresses are dropped, so every kind counts as one, and none needs encoding."""

    def validateLink(self, url: str) -> bool:
        return True

    def normalizeLink(self, url: str) -> str:
        return url[:1]


# Below its own limit on nesting, the parser drops text. Ours comes first.
_PARSER = _Parser("commonmark", {"maxNesting": 3 * limits.NESTING}).enable("table")


@dataclass
class _Block:
    kind: str  # "heading", "paragraph", "table", "code", "page" or "slide"
    text: str = ""
    number: int = 0  # a heading's level, or a page's number
    depth: int = 0  # of the lists around it
    marker: str = ""  # if it begins an item
    opens_list: bool = False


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
    blocks = _with_empty_headings_as_text(list(_blocks(_PARSER.parse(markdown), place)))
    first = next((block for block in blocks if block.kind == "heading" and block.text), None)
    first = first if first and first.number == 1 else None
    named_by = first if first and (not title or first.text.casefold() in title.casefold()) else None
    text, path, where = _Text(), list[_Block](), dict[str, int]()
    before: _Block | None = None
    for block in blocks:
        if block.kind == "heading":
            path = [*(above for above in path if above.number < block.number), block]
            text.write(block.text, "\n\n" * bool(block.text))
        elif block.kind in ("page", "slide"):
            where = {block.kind: block.number}
        else:
            indent = "  " * (block.depth - bool(block.marker))
            gap = "\n" if before and block.depth and before.depth else "\n\n"
            start = text.write(block.marker + block.text, gap + indent)
            if before is None:
                headings = [above.text for above in path if above.text and above is not named_by]
                titled = bool(title) or not path or path[0].number > 1 or path[0] is named_by
                text.sections.append(Section(start, start, headings, titled, where))
            _extend(text.sections[-1], block, before, start)
        before = None if block.kind in ("heading", "page", "slide") else block
    return title or (first.text if first else ""), "".join(text.pieces), text.sections


def _extend(section: Section, block: _Block, before: _Block | None, start: int) -> None:
    """Ranks: 0 between paragraphs, 1 after a lead-in, 2 between a list's items or a table's rows, and so on inwards."""
    if before:
        starts_a_thing = block.opens_list if block.depth else block.kind != "paragraph"
        led = starts_a_thing and before.kind == "paragraph" and (len(before.text) < _LEAD_IN or before.text[-1] == ":")
        outside = not block.depth or (block.opens_list and block.depth == 1)
        section.cuts.append((start, int(led and not before.depth) if outside else 2 * block.depth + (not block.marker)))
    start += len(block.marker)
    section.end = start + len(block.text)
    lines = [start + found.end() for found in re.finditer("\n", block.text)] if block.kind != "paragraph" else []
    if block.kind == "table" and lines:
        section.tables.append((start, lines.pop(0) - 1, section.end))
    section.cuts += [(line, 2 * block.depth + 2) for line in lines]


def _with_empty_headings_as_text(blocks: list[_Block]) -> list[_Block]:
    """A heading with nothing under it would title no part. It joins the next text, or else the last."""
    kept: list[_Block] = []
    waiting: list[_Block] = []  # the headings and marks since the last text
    for block in blocks:
        if block.kind in ("heading", "page", "slide"):
            waiting.append(block)
            continue
        headings = [other for other in waiting if other.kind == "heading"]
        empty = next((n for n, (a, b) in enumerate(pairwise(headings)) if a.text and a.number >= b.number), None)
        # The headings after it are repeated, so that the text does not seem to stand under the empty one.
        kept += [*waiting, *_as_text([] if empty is None else headings[empty:]), block]
        waiting = []
    return [*(kept or waiting[:1]), *_as_text(waiting)]


def _as_text(headings: list[_Block]) -> list[_Block]:
    return [_Block("paragraph", heading.text) for heading in headings if heading.text]


def _blocks(tokens: list[Token], place: str, outer: int = 0) -> Iterator[_Block]:
    """`outer` is the depth of the lists around these tokens."""
    counts: list[int | None] = []  # for each open list, the number of its next item
    marker, opens, nesting, position = "", False, outer, 0
    while position < len(tokens):
        token = tokens[position]
        kind = token.type.rpartition("_")[0] if token.nesting else token.type
        nesting += token.nesting * (kind in _CONTAINERS)
        if nesting > limits.NESTING:
            raise limits.too_deep(place)
        if kind.endswith("_list"):
            first = int(token.attrs.get("start", 1)) if kind == "ordered_list" else None
            counts, opens = ([*counts, first], True) if token.nesting > 0 else (counts[:-1], False)
        elif kind == "list_item":
            number = counts[-1]
            marker = "" if token.nesting < 0 else "- " if number is None else f"{number}. "
            counts[-1] = number + 1 if number is not None and marker else number
        elif kind == "html_block" and marker and (label := _LABEL.fullmatch(token.content)):
            marker = f"{html.unescape(label[1])} "
        found, position = _leaves(tokens, position, place, bool(marker), nesting)
        for block in found:
            if block.kind == "heading" and counts:
                block.kind = "paragraph"
            if block.text.strip() or block.number:
                block.depth += len(counts)
                block.marker, block.opens_list = marker or block.marker, opens or block.opens_list
                marker, opens = "", False
                yield block


def _leaves(tokens: list[Token], position: int, place: str, item: bool, nesting: int) -> tuple[list[_Block], int]:
    """The blocks with text that begin at a token, and the position after them."""
    token = tokens[position]
    if token.type == "heading_open":
        words = re.sub(r"\s*\{#[\w.:-]+\}$", "", " ".join(inline_text(tokens[position + 1]).split()))
        heading = _Block("heading", words, int(token.tag[1]))
        return [heading if len(words) <= _LONGEST_HEADING else _Block("paragraph", words)], position + 3
    if token.type == "table_open":
        return _table(tokens, position)
    found = []
    if token.type == "inline" and not (item and only_points_here(token)):
        found = [_Block("paragraph", inline_text(token))]
    elif token.type in ("fence", "code_block"):
        prose = token.info == VERBATIM
        found = [_Block("paragraph" if prose else "code", token.content.strip(None if prose else "\n").rstrip())]
    elif token.type == "html_block" and (mark := _MARK.fullmatch(token.content)):
        found = [_Block(mark[1], number=int(mark[2]))]
    elif token.type == "html_block" and is_placeholder(token.content):
        found = [_Block("paragraph", token.content.strip())]
    elif token.type == "html_block":
        found = list(_blocks(_PARSER.parse(fragment_markdown(token.content, place)), place, nesting + 1))
    return found, position + 1


def _table(tokens: list[Token], position: int) -> tuple[list[_Block], int]:
    rows: list[list[str]] = []
    while (token := tokens[position]).type != "table_close":
        if token.type == "tr_open":
            rows.append([])
        elif token.type == "inline":
            rows[-1].append(" ".join(inline_text(token).split()))
        position += 1
    lines = "\n".join(f"| {' | '.join(row)} |" for row in rows if any(row))
    return [_Block("table" if any(rows[0]) else "code", lines)], position + 1
