"""Markdown's inline syntax as the text that a reader sees, with its links."""

import bisect
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from markdown_it.token import Token

from emdr2_hf.data.documents import addresses
from emdr2_hf.data.documents.embedded import line_html
from emdr2_hf.data.documents.outline import Link
from emdr2_hf.data.documents.pages import fragment_markdown
from emdr2_hf.data.documents.syntax import PARSER

_SYNTAX = re.compile(r"[\\`*_[<&\xad]")


@dataclass
class Source:
    """What a document's lines need to know of the whole."""

    place: str
    definitions: dict[str, Any] = field(default_factory=dict)  # of its reference links, as the parser keeps them
    sheets: list[str] = field(default_factory=list)  # of styles


def paragraph_text(token: Token, source: Source) -> tuple[str, list[Link]]:
    text, links = _read(token.children or [], source)
    if token.meta.get("struck") and text.strip():
        text, links = f"~~{text}~~", moved(links, len("~~"))
    lines = (re.sub(r"[ \t]{2,}", " ", line).strip() for line in text.split("\n"))
    return _respaced(text, links, "\n".join(filter(None, lines)))


def heading_text(token: Token, source: Source) -> tuple[str, list[Link]]:
    text, links = _read(token.children or [], source)
    return _respaced(text, links, " ".join(text.split()))


def cell_text(markdown: str, source: Source) -> tuple[str, list[Link]]:
    if not _SYNTAX.search(markdown):
        return " ".join(markdown.split()), []
    return heading_text(PARSER.parseInline(markdown, source.definitions)[0], source)


def moved(links: list[Link], by: int) -> list[Link]:
    return [(start + by, end + by, words, target) for start, end, words, target in links]


def only_points_here(token: Token) -> bool:
    """Whether it is nothing but a link to a place on the same page, as an entry of a table of contents is."""
    children = token.children or []
    links = [child for child in children if child.type == "link_open"]
    whole = len(links) == 1 and children[0] is links[0] and children[-1].type == "link_close"
    return whole and str(links[0].attrs["href"]).startswith("#")


def _read(tokens: Sequence[Token], source: Source) -> tuple[str, list[Link]]:
    """Before its white space is tidied."""
    if any(token.type == "html_inline" for token in tokens):
        markdown = fragment_markdown(line_html(tokens), source.place, source.sheets)
        tokens = PARSER.parseInline(markdown)[0].children or []
    pieces, links, length, start, target = [], [], 0, 0, ""
    for token in tokens:
        if token.type == "link_open":
            start, target = length, addresses.target(str(token.attrs["href"]))
        elif token.type == "link_close" and target:
            links.append((start, length, "", target))
            target = ""
        pieces.append("".join(_words(token)).replace("\xad", ""))
        length += len(pieces[-1])
    return "".join(pieces), links


def _words(token: Token) -> Iterator[str]:
    if token.type == "image":
        for child in token.children or []:
            yield from _words(child)
    else:
        yield {"softbreak": " ", "hardbreak": "\n"}.get(token.type, token.content)


def _respaced(old: str, links: list[Link], new: str) -> tuple[str, list[Link]]:
    """The new text, which differs only in white space, and the links that have words, at their places in it."""
    if not links:
        return new, []
    before, after = ([found.start() for found in re.finditer(r"\S", text)] for text in (old, new))
    placed = []
    for start, end, _, target in links:
        first, last = bisect.bisect_left(before, start), bisect.bisect_left(before, end) - 1
        if first <= last:
            start, end = after[first], after[last] + 1
            placed.append((start, end, " ".join(new[start:end].split()), target))
    return new, placed
