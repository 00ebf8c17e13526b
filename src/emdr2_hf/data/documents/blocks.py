"""Markdown as a flat run of headings, paragraphs, tables and code."""

import html
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from markdown_it.token import Token

from emdr2_hf.data import limits
from emdr2_hf.data.documents import inline
from emdr2_hf.data.documents.embedded import apply_block_styles, is_comment, is_placeholder
from emdr2_hf.data.documents.inline import Source
from emdr2_hf.data.documents.outline import Link
from emdr2_hf.data.documents.pages import fragment_markdown
from emdr2_hf.data.documents.syntax import PARSER, cells
from emdr2_hf.data.documents.writing import VERBATIM

_PAGE = re.compile(r"<!-- (page|slide) ([0-9]{1,9}) -->\s*")
_SHEET = re.compile(r"<!-- sheet (.+) -->\s*")
_ROWS = re.compile(r"<!-- rows((?: [0-9]{1,9})++) -->\s*")
_LABEL = re.compile(r"<!-- label (.+) -->\s*")
_LONGEST_HEADING = 200  # characters; a rule directly under a paragraph makes that a heading
_CONTAINERS = ("bullet_list", "ordered_list", "blockquote")


@dataclass
class Block:
    kind: str  # "heading", "paragraph", "table", "code", or "mark" where a page, a slide or a sheet starts
    text: str = ""
    links: list[Link] = field(default_factory=list)
    level: int = 0  # of a heading
    place: dict[str, int | str] = field(default_factory=dict)  # of a mark
    rows: list[tuple[int, int, int]] = field(default_factory=list)  # of a sheet: each one's start, end and number
    depth: int = 0  # of the lists around it
    marker: str = ""  # if it begins an item
    opens_list: bool = False


def read_blocks(markdown: str, place: str, outer: int = 0) -> Iterator[Block]:
    """`outer` is the depth of the lists around this Markdown."""
    source = Source(place)
    tokens, source.sheets = apply_block_styles(PARSER.parse(markdown, source.definitions))
    counts: list[int | None] = []  # for each open list, the number of its next item
    marker, opens, nesting = "", False, outer
    for position, token in enumerate(tokens):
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
        for block in _leaves(tokens, position, source, bool(marker), nesting):
            if block.kind == "heading" and counts:
                block.kind = "paragraph"
            if block.text.strip() or block.kind in ("heading", "mark"):
                block.depth += len(counts)
                block.marker, block.opens_list = marker or block.marker, opens or block.opens_list
                marker, opens = "", False
                yield block


def _leaves(tokens: list[Token], position: int, source: Source, item: bool, nesting: int) -> list[Block]:
    """The blocks that one token holds."""
    token = tokens[position]
    if token.type == "html_block":
        return _html(token.content, source, nesting)
    if token.type == "table":
        return [_table(token.content, _row_numbers(tokens, position), source)]
    if token.type in ("fence", "code_block"):
        prose = token.info == VERBATIM
        block = Block("paragraph" if prose else "code", token.content.strip(None if prose else "\n").rstrip())
    elif token.type == "inline" and tokens[position - 1].type == "heading_open":
        return [_heading(token, int(tokens[position - 1].tag[1]), source)]
    elif token.type == "inline" and not (item and inline.only_points_here(token)):
        block = Block("paragraph", *inline.paragraph_text(token, source))
        position -= 1  # to the token that opens the paragraph
    else:
        return []
    block.rows = [(0, len(block.text), number) for number in _row_numbers(tokens, position)]
    return [block]


def _heading(token: Token, level: int, source: Source) -> Block:
    words, links = inline.heading_text(token, source)
    words = re.sub(r"\s*\{#[\w.:-]+\}$", "", words)
    return Block("heading", words, links, level) if len(words) <= _LONGEST_HEADING else Block("paragraph", words, links)


def _html(content: str, source: Source, nesting: int) -> list[Block]:
    if page := _PAGE.fullmatch(content):
        return [Block("mark", place={page[1]: int(page[2])})]
    if sheet := _SHEET.fullmatch(content):
        return [Block("mark", place={"sheet": html.unescape(sheet[1])})]
    if is_placeholder(content):
        return [Block("paragraph", content.strip())]
    if is_comment(content):
        return []
    return list(read_blocks(fragment_markdown(content, source.place), source.place, nesting + 1))


def _row_numbers(tokens: list[Token], position: int) -> list[int]:
    """Those that a comment before this token gives."""
    before = tokens[position - 1] if position else None
    found = _ROWS.fullmatch(before.content) if before and before.type == "html_block" else None
    return [int(number) for number in found[1].split()] if found else []


def _table(markdown: str, numbers: list[int], source: Source) -> Block:
    """Without its empty rows. With an empty header it is mere lines, since there is nothing to repeat."""
    sources = markdown.split("\n")
    width = len(cells(sources[0]))
    table, lines, length = Block("table"), [], 0
    for index, line_source in enumerate(sources):
        line, links = _row(cells(line_source), width, source)
        if not line:
            table.kind = table.kind if index else "code"
            continue
        if index < len(numbers):
            table.rows.append((length, length + len(line), numbers[index]))
        table.links += inline.moved(links, length)
        lines.append(line)
        length += len(line) + len("\n")
        limits.require_row_size(source.place, length)
    table.text = "\n".join(lines)
    return table


def _row(markdowns: list[str], width: int, source: Source) -> tuple[str, list[Link]]:
    """Empty if all its cells are."""
    texts, links, length = [], [], len("| ")
    for markdown in markdowns[:width]:
        text, own = inline.cell_text(markdown, source)
        texts.append(text)
        links += inline.moved(own, length)
        length += len(text) + len(" | ")
    if not any(texts):
        return "", []
    texts += [""] * (width - len(texts))
    return f"| {' | '.join(texts)} |", links
