"""Markdown as plain text, with the outline that splitting follows.

`parse`, at the end, takes the parser's tokens through each step: obey any HTML, read the lines, and join the blocks.
"""

import bisect
import html
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from markdown_it.token import Token
from selectolax.lexbor import LexborHTMLParser

from emdr2_hf.data.documents.markdown import PARSER, table_cells
from emdr2_hf.data.documents.web import styles
from emdr2_hf.data.documents.web.pages import fragment_markdown
from emdr2_hf.data.documents.web.shown import label_items
from emdr2_hf.data.documents.web.styles import SHOWN_AS, apply_styles
from emdr2_hf.data.splitting import Link, Section
from emdr2_hf.data.text_files import NESTING, require_row_size, too_deep
from emdr2_hf.data.writing import VERBATIM, link_target

# HTML within Markdown.


# Anything else in angle brackets, such as <name> or List<String>, is text. So is one of these that is never closed.
_KNOWN_TAGS = re.compile(
    r"a|abbr|b|bd[io]|big|button|center|cite|code|del|details|dfn|div|em|font|i|iframe|img|input|ins|kbd|label|mark|"
    r"math|nobr|optgroup|option|picture|q|r[bpt]|ruby|s|samp|script|section|select|small|source|span|strike|strong|"
    r"style|sub|summary|sup|svg|template|textarea|time|tt|u|var"
)
_WITHIN = {"option": "select", "rb": "ruby", "rp": "ruby", "rt": "ruby"}  # whose end closes them
_BLOCK_TAGS = re.compile(r"p|li|ul|ol|dl|dt|dd|table|tr|td|th|pre")
_STYLED = re.compile(r"(?i)\s(?:style\s*=|class\s*=|hidden\b)")
_MAY_REACH_FURTHER = re.compile(r"(?i)style|hidden|<dialog|<ol|</(?:del|s|strike)>")
_TOKEN_COMMENT = re.compile(r"<!--token (\d+)-->")
_HTML_CONTAINERS = ("ul", "ol", "li", "blockquote", "p", "h1", "h2", "h3", "h4", "h5", "h6")


def _is_placeholder(block: str) -> bool:
    """Whether a block of HTML begins with something such as <your-name>, which is no tag."""
    return bool(re.match(r"<[A-Za-z]+[-_][\w-]+>", block)) and "</" not in block


def _is_comment(block: str) -> bool:
    return block.startswith("<!--") and block.find("-->") == len(block.rstrip()) - len("-->")


def _line_html(tokens: Sequence[Token]) -> str:
    """A paragraph's or a cell's tokens as HTML, in which only real tags are tags."""
    closed = {_tag_name(token.content) for token in tokens if token.type == "html_inline" and token.content[1] == "/"}
    styled = {
        _tag_name(token.content) for token in tokens if token.type == "html_inline" and _STYLED.search(token.content)
    }
    pieces = []
    foreign = False
    for token in tokens:
        if token.type != "html_inline":
            pieces.append(_token_html(token))
            continue
        name = _tag_name(token.content)
        if name in ("math", "svg") and name in closed:
            foreign = token.content[1] != "/"
        pieces.append(token.content if foreign else _tag_html(token.content, name, closed, styled))
    return "".join(pieces)


def _tag_name(tag: str) -> str:
    found = re.match(r"</?([\w-]+)", tag)
    return found[1].lower() if found else ""


def _token_html(token: Token) -> str:
    if token.type == "link_open":
        return f'<a href="{html.escape(str(token.attrs["href"]))}">'
    if token.type == "image":
        return _line_html(token.children or [])
    return {"link_close": "</a>", "softbreak": " ", "hardbreak": "<br>"}.get(token.type, html.escape(token.content))


def _tag_html(tag: str, name: str, closed: set[str], styled: set[str]) -> str:
    if tag.startswith("<!--") or name == "wbr":
        return ""
    if name in ("br", "hr"):
        return " "
    if _BLOCK_TAGS.fullmatch(name) or (name in styled & closed and not _KNOWN_TAGS.fullmatch(name)):
        # A line has no room for a block, but the block's attributes may hide it.
        return f" {re.sub(name, 'span', tag, count=1, flags=re.IGNORECASE)} "
    is_whole = name in closed or _WITHIN.get(name) in closed
    swallows_the_rest = name in ("iframe", "script", "select", "style", "svg", "template", "textarea")
    has_attributes = re.search(r"=|/>|\shidden\b", tag)
    if _KNOWN_TAGS.fullmatch(name) and (is_whole or (has_attributes and not swallows_the_rest)):
        return tag
    return html.escape(tag)


def _apply_block_styles(tokens: list[Token]) -> tuple[list[Token], list[str]]:
    """The tokens that are shown, and the document's style sheets.

    An element may open in one block and close many blocks later. So the blocks of HTML are put together as one page,
    with a comment for each token, and a token whose comment is removed from that page is hidden.
    """
    if not any(_is_html(token) and _MAY_REACH_FURTHER.search(token.content) for token in tokens):
        return tokens, []
    page = LexborHTMLParser("<body>" + "".join(f"<!--token {n}-->{_block_html(t)}" for n, t in enumerate(tokens)))
    sheets = styles.sheets_of(page)
    before = _html_by_token(page)
    apply_styles(page)
    if page.body:
        label_items(page.body)
    after = _html_by_token(page)
    for struck in page.css(f"del, s, strike, [{SHOWN_AS}=del]"):
        for number in _TOKEN_COMMENT.findall(struck.html or ""):
            tokens[int(number)].meta["struck"] = True
    hidden = before.keys() - after.keys()
    shown = []
    for number, token in enumerate(tokens):
        if _is_html(token) and number in after:
            token.content = after[number]
        if token.type.startswith("heading"):
            is_shown = number + token.nesting not in hidden  # it goes with its words
        else:
            is_shown = bool(token.nesting) or number not in hidden  # a list or a quotation keeps both its ends
        if is_shown:
            shown.append(token)
    return shown, sheets


def _is_html(token: Token) -> bool:
    return token.type == "html_block" and not _is_placeholder(token.content) and not _is_comment(token.content)


def _block_html(token: Token) -> str:
    if token.tag in _HTML_CONTAINERS:
        return f"<{token.tag}>" if token.nesting > 0 else f"</{token.tag}>"
    return token.content if _is_html(token) else ""


def _html_by_token(page: LexborHTMLParser) -> dict[int, str]:
    """The HTML after each token's comment."""
    _, *pieces = _TOKEN_COMMENT.split(page.html or "")
    return dict(zip(map(int, pieces[::2]), pieces[1::2], strict=True))


# Markdown's inline syntax as the text that a reader sees, with its links.


_SYNTAX = re.compile(r"[\\`*_[<&\xad]")


@dataclass
class _Context:
    """What a document's lines need to know of the whole."""

    place: str
    definitions: dict[str, Any] = field(default_factory=dict)  # of its reference links, as the parser keeps them
    sheets: list[str] = field(default_factory=list)  # of styles


def _paragraph_text(token: Token, context: _Context) -> tuple[str, list[Link]]:
    text, links = _text_and_links(token.children or [], context)
    if token.meta.get("struck") and text.strip():
        text = f"~~{text}~~"
        links = _moved_links(links, len("~~"))
    lines = (re.sub(r"[ \t]{2,}", " ", line).strip() for line in text.split("\n"))
    return _respaced(text, links, "\n".join(filter(None, lines)))


def _heading_text(token: Token, context: _Context) -> tuple[str, list[Link]]:
    text, links = _text_and_links(token.children or [], context)
    return _respaced(text, links, " ".join(text.split()))


def _cell_text(markdown: str, context: _Context) -> tuple[str, list[Link]]:
    if not _SYNTAX.search(markdown):
        return " ".join(markdown.split()), []
    return _heading_text(PARSER.parseInline(markdown, context.definitions)[0], context)


def _moved_links(links: list[Link], by: int) -> list[Link]:
    return [(start + by, end + by, words, target) for start, end, words, target in links]


def _only_points_here(token: Token) -> bool:
    """Whether it is nothing but a link to a place on the same page, as an entry of a table of contents is."""
    children = token.children or []
    links = [child for child in children if child.type == "link_open"]
    whole = len(links) == 1 and children[0] is links[0] and children[-1].type == "link_close"
    return whole and str(links[0].attrs["href"]).startswith("#")


def _text_and_links(tokens: Sequence[Token], context: _Context) -> tuple[str, list[Link]]:
    """Before its white space is tidied."""
    if any(token.type == "html_inline" for token in tokens):
        markdown = fragment_markdown(_line_html(tokens), context.place, context.sheets)
        tokens = PARSER.parseInline(markdown)[0].children or []
    pieces = []
    links = []
    length = 0
    start = 0
    target = ""
    for token in tokens:
        if token.type == "link_open":
            start = length
            target = link_target(str(token.attrs["href"]))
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


# Markdown as a flat run of headings, paragraphs, tables and code.


_PAGE_COMMENT = re.compile(r"<!-- (page|slide) ([0-9]{1,9}) -->\s*")
_SHEET_COMMENT = re.compile(r"<!-- sheet (.+) -->\s*")
_ROWS_COMMENT = re.compile(r"<!-- rows((?: [0-9]{1,9})++) -->\s*")
_LABEL_COMMENT = re.compile(r"<!-- label (.+) -->\s*")
_LONGEST_HEADING = 200  # characters; a rule directly under a paragraph makes that a heading
_CONTAINERS = ("bullet_list", "ordered_list", "blockquote")


@dataclass
class _Block:
    kind: str  # "heading", "paragraph", "table", "code", or "mark" where a page, a slide or a sheet starts
    text: str = ""
    links: list[Link] = field(default_factory=list)
    level: int = 0  # of a heading
    place: dict[str, int | str] = field(default_factory=dict)  # of a mark
    rows: list[tuple[int, int, int]] = field(default_factory=list)  # of a sheet: each one's start, end and number
    depth: int = 0  # of the lists around it
    marker: str = ""  # if it begins an item
    opens_list: bool = False


def _read_blocks(markdown: str, place: str, outer: int = 0) -> Iterator[_Block]:
    """`outer` is the depth of the lists around this Markdown."""
    context = _Context(place)
    tokens, context.sheets = _apply_block_styles(PARSER.parse(markdown, context.definitions))
    counts: list[int | None] = []  # for each open list, the number of its next item
    marker = ""
    opens = False
    nesting = outer
    for position, token in enumerate(tokens):
        kind = token.type.rpartition("_")[0] if token.nesting else token.type
        if kind in _CONTAINERS:
            nesting += token.nesting
        if nesting > NESTING:
            raise too_deep(place)
        if kind.endswith("_list"):
            opens = token.nesting > 0
            _enter_or_leave_list(token, counts)
        elif kind == "list_item":
            marker = _next_marker(counts) if token.nesting > 0 else ""
        elif kind == "html_block" and marker:
            marker = _own_label(token.content) or marker
        for block in _leaves(tokens, position, context, bool(marker), nesting):
            if block.kind == "heading" and counts:
                block.kind = "paragraph"
            if block.text.strip() or block.kind in ("heading", "mark"):
                block.depth += len(counts)
                block.marker = marker or block.marker
                block.opens_list = opens or block.opens_list
                marker = ""
                opens = False
                yield block


def _enter_or_leave_list(token: Token, counts: list[int | None]) -> None:
    if token.type == "ordered_list_open":
        counts.append(int(token.attrs.get("start", 1)))
    elif token.type == "bullet_list_open":
        counts.append(None)
    else:
        counts.pop()


def _next_marker(counts: list[int | None]) -> str:
    """It counts the item in the innermost list."""
    number = counts[-1]
    if number is None:
        return "- "
    counts[-1] = number + 1
    return f"{number}. "


def _own_label(comment: str) -> str:
    """The marker that `writing.item` has given to an item, if this is that comment."""
    label = _LABEL_COMMENT.fullmatch(comment)
    return f"{html.unescape(label[1])} " if label else ""


def _leaves(tokens: list[Token], position: int, context: _Context, item: bool, nesting: int) -> list[_Block]:
    """The blocks that one token holds."""
    token = tokens[position]
    if token.type == "html_block":
        return _html_blocks(token.content, context, nesting)
    if token.type == "table":
        return [_table_block(token.content, _row_numbers(tokens, position), context)]
    if token.type in ("fence", "code_block"):
        if token.info == VERBATIM:
            block = _Block("paragraph", token.content.strip())
        else:
            block = _Block("code", token.content.strip("\n").rstrip())
    elif token.type == "inline" and tokens[position - 1].type == "heading_open":
        return [_heading_block(token, int(tokens[position - 1].tag[1]), context)]
    elif token.type == "inline" and not (item and _only_points_here(token)):
        block = _Block("paragraph", *_paragraph_text(token, context))
        position -= 1  # to the token that opens the paragraph
    else:
        return []
    block.rows = [(0, len(block.text), number) for number in _row_numbers(tokens, position)]
    return [block]


def _heading_block(token: Token, level: int, context: _Context) -> _Block:
    words, links = _heading_text(token, context)
    words = re.sub(r"\s*\{#[\w.:-]+\}$", "", words)
    return (
        _Block("heading", words, links, level) if len(words) <= _LONGEST_HEADING else _Block("paragraph", words, links)
    )


def _html_blocks(content: str, context: _Context, nesting: int) -> list[_Block]:
    page = _PAGE_COMMENT.fullmatch(content)
    if page:
        return [_Block("mark", place={page[1]: int(page[2])})]
    sheet = _SHEET_COMMENT.fullmatch(content)
    if sheet:
        return [_Block("mark", place={"sheet": html.unescape(sheet[1])})]
    if _is_placeholder(content):
        return [_Block("paragraph", content.strip())]
    if _is_comment(content):
        return []
    return list(_read_blocks(fragment_markdown(content, context.place), context.place, nesting + 1))


def _row_numbers(tokens: list[Token], position: int) -> list[int]:
    """Those that a comment before this token gives."""
    before = tokens[position - 1] if position else None
    found = _ROWS_COMMENT.fullmatch(before.content) if before and before.type == "html_block" else None
    return [int(number) for number in found[1].split()] if found else []


def _table_block(markdown: str, numbers: list[int], context: _Context) -> _Block:
    """Without its empty rows. With an empty header it is mere lines, since there is nothing to repeat."""
    sources = markdown.split("\n")
    width = len(table_cells(sources[0]))
    table = _Block("table")
    lines = []
    length = 0
    for index, line_source in enumerate(sources):
        line, links = _table_row(table_cells(line_source), width, context)
        if not line:
            if index == 0:
                table.kind = "code"
            continue
        if index < len(numbers):
            table.rows.append((length, length + len(line), numbers[index]))
        table.links += _moved_links(links, length)
        lines.append(line)
        length += len(line) + len("\n")
        require_row_size(context.place, length)
    table.text = "\n".join(lines)
    return table


def _table_row(markdowns: list[str], width: int, context: _Context) -> tuple[str, list[Link]]:
    """Empty if all its cells are."""
    texts = []
    links = []
    length = len("| ")
    for markdown in markdowns[:width]:
        text, own = _cell_text(markdown, context)
        texts.append(text)
        links += _moved_links(own, length)
        length += len(text) + len(" | ")
    if not any(texts):
        return "", []
    texts += [""] * (width - len(texts))
    return f"| {' | '.join(texts)} |", links


# The blocks written out as one text, in sections.


_LEAD_IN = 120  # characters; so short a paragraph before a list, a table or code introduces it


@dataclass
class _Text:
    """A document as it is written out, block by block."""

    pieces: list[str] = field(default_factory=list)
    length: int = 0
    sections: list[Section] = field(default_factory=list)

    def write(self, text: str, gap: str = "\n\n") -> int:
        """Returns where the text starts."""
        self.pieces.append(gap + text if self.length else text)
        self.length += len(self.pieces[-1])
        return self.length - len(text)


def parse(markdown: str, title: str, place: str) -> tuple[str, str, list[Section]]:
    """The title, the text and the sections. Without a given title, a first heading of the top level is the title."""
    blocks = _with_empty_headings_as_text(list(_read_blocks(markdown, place)))
    first = next((block for block in blocks if block.kind == "heading" and block.text), None)
    first = first if first and first.level == 1 else None
    named_by = first if first and (not title or first.text.casefold() in title.casefold()) else None
    text = _Text()
    path = list[_Block]()
    where = dict[str, int | str]()
    before: _Block | None = None
    heading_links: list[Link] = []  # since the last text
    for block in blocks:
        if block.kind == "heading":
            path = [*(above for above in path if above.level < block.level), block]
            if block.text:
                text.write(block.text)
            heading_links += block.links
        elif block.kind == "mark":
            where = block.place
        else:
            start = text.write(block.marker + block.text, _gap(before, block))
            if before is None:
                headings = [above.text for above in path if above.text and above is not named_by]
                titled = bool(title) or not path or path[0].level > 1 or path[0] is named_by
                text.sections.append(Section(start, start, headings, titled, where, heading_links=heading_links))
                heading_links = []
            _extend(text.sections[-1], block, before, start)
        before = None if block.kind in ("heading", "mark") else block
    return title or (first.text if first else ""), "".join(text.pieces), text.sections


def _gap(before: _Block | None, block: _Block) -> str:
    """The line breaks before a block, and its indent. An item's marker takes the place of the last step of that."""
    breaks = "\n" if before and block.depth and before.depth else "\n\n"
    steps = block.depth - 1 if block.marker else block.depth
    return breaks + "  " * steps


def _rank_of_cut(before: _Block, block: _Block) -> int:
    """0 between paragraphs, 1 after a lead-in, 2 between a list's items or a table's rows, and so on inwards."""
    is_outside_lists = not block.depth or (block.opens_list and block.depth == 1)
    if not is_outside_lists:
        return 2 * block.depth if block.marker else 2 * block.depth + 1
    starts_a_thing = block.opens_list if block.depth else block.kind != "paragraph"
    is_lead_in = before.kind == "paragraph" and (len(before.text) < _LEAD_IN or before.text[-1] == ":")
    return 1 if starts_a_thing and is_lead_in and not before.depth else 0


def _extend(section: Section, block: _Block, before: _Block | None, start: int) -> None:
    if before:
        section.cuts.append((start, _rank_of_cut(before, block)))
    start += len(block.marker)
    section.end = start + len(block.text)
    section.links += _moved_links(block.links, start)
    section.rows += [(start + first, start + end, number) for first, end, number in block.rows]
    lines = [start + found.end() for found in re.finditer("\n", block.text)] if block.kind != "paragraph" else []
    if block.kind == "table" and lines:
        section.tables.append((start, lines.pop(0) - 1, section.end))
    section.cuts += [(line, 2 * block.depth + 2) for line in lines]


def _with_empty_headings_as_text(blocks: list[_Block]) -> list[_Block]:
    """A heading with nothing under it would title no part. It joins the next text, or else the last."""
    kept: list[_Block] = []
    waiting: list[_Block] = []  # the headings and marks since the last text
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


def _as_text(headings: list[_Block]) -> list[_Block]:
    """The paragraphs take over the headings' links."""
    paragraphs = [_Block("paragraph", heading.text, heading.links) for heading in headings if heading.text]
    for heading in headings:
        heading.links = []
    return paragraphs
