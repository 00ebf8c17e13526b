"""HTML within Markdown."""

import html
import re
from collections.abc import Sequence

from markdown_it.token import Token
from selectolax.lexbor import LexborHTMLParser

from emdr2_hf.data.documents.web import lists, looks, styles

# Anything else in angle brackets, such as <name> or List<String>, is text. So is one of these that is never closed.
_KNOWN = re.compile(
    r"a|abbr|b|bd[io]|big|button|center|cite|code|del|details|dfn|div|em|font|i|iframe|img|input|ins|kbd|label|mark|"
    r"math|nobr|optgroup|option|picture|q|r[bpt]|ruby|s|samp|script|section|select|small|source|span|strike|strong|"
    r"style|sub|summary|sup|svg|template|textarea|time|tt|u|var"
)
_WITHIN = {"option": "select", "rb": "ruby", "rp": "ruby", "rt": "ruby"}  # whose end closes them
_GAP = re.compile(r"p|li|ul|ol|dl|dt|dd|table|tr|td|th|pre")
_STYLED = re.compile(r"(?i)\s(?:style\s*=|class\s*=|hidden\b)")
_MAY_REACH_FURTHER = re.compile(r"(?i)style|hidden|<dialog|<ol|</(?:del|s|strike)>")
_MARKER = re.compile(r"<!--token (\d+)-->")
_CONTAINERS = ("ul", "ol", "li", "blockquote", "p", "h1", "h2", "h3", "h4", "h5", "h6")


def is_placeholder(block: str) -> bool:
    """Whether a block of HTML begins with something such as <your-name>, which is no tag."""
    return bool(re.match(r"<[A-Za-z]+[-_][\w-]+>", block)) and "</" not in block


def is_comment(block: str) -> bool:
    return block.startswith("<!--") and block.find("-->") == len(block.rstrip()) - len("-->")


def line_html(tokens: Sequence[Token]) -> str:
    """A paragraph's or a cell's tokens as HTML, in which only real tags are tags."""
    closed = {_name(token.content) for token in tokens if token.type == "html_inline" and token.content[1] == "/"}
    styled = {_name(token.content) for token in tokens if token.type == "html_inline" and _STYLED.search(token.content)}
    pieces, foreign = [], False
    for token in tokens:
        if token.type != "html_inline":
            pieces.append(_token_html(token))
            continue
        name = _name(token.content)
        if name in ("math", "svg") and name in closed:
            foreign = token.content[1] != "/"
        pieces.append(token.content if foreign else _tag_html(token.content, name, closed, styled))
    return "".join(pieces)


def _name(tag: str) -> str:
    found = re.match(r"</?([\w-]+)", tag)
    return found[1].lower() if found else ""


def _token_html(token: Token) -> str:
    if token.type == "link_open":
        return f'<a href="{html.escape(str(token.attrs["href"]))}">'
    if token.type == "image":
        return line_html(token.children or [])
    return {"link_close": "</a>", "softbreak": " ", "hardbreak": "<br>"}.get(token.type, html.escape(token.content))


def _tag_html(tag: str, name: str, closed: set[str], styled: set[str]) -> str:
    if tag.startswith("<!--") or name == "wbr":
        return ""
    if name in ("br", "hr"):
        return " "
    if _GAP.fullmatch(name) or (name in styled & closed and not _KNOWN.fullmatch(name)):
        # A line has no room for a block, but the block's attributes may hide it.
        return f" {re.sub(name, 'span', tag, count=1, flags=re.IGNORECASE)} "
    is_whole = name in closed or _WITHIN.get(name) in closed
    swallows_the_rest = name in ("iframe", "script", "select", "style", "svg", "template", "textarea")
    has_attributes = re.search(r"=|/>|\shidden\b", tag)
    if _KNOWN.fullmatch(name) and (is_whole or (has_attributes and not swallows_the_rest)):
        return tag
    return html.escape(tag)


def apply_block_styles(tokens: list[Token]) -> tuple[list[Token], list[str]]:
    """The tokens that are shown, and the document's style sheets.

    An element may open in one block and close many blocks later. So the blocks of HTML are put together as one page,
    with a comment for each token, and a token whose comment is removed from that page is hidden.
    """
    if not any(_is_html(token) and _MAY_REACH_FURTHER.search(token.content) for token in tokens):
        return tokens, []
    page = LexborHTMLParser("<body>" + "".join(f"<!--token {n}-->{_block_html(t)}" for n, t in enumerate(tokens)))
    sheets = styles.sheets_of(page)
    before = _sources(page)
    looks.apply_styles(page)
    if page.body:
        lists.label_items(page.body)
    after = _sources(page)
    for struck in page.css(f"del, s, strike, [{looks.SHOWN_AS}=del]"):
        for number in _MARKER.findall(struck.html or ""):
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
    return token.type == "html_block" and not is_placeholder(token.content) and not is_comment(token.content)


def _block_html(token: Token) -> str:
    if token.tag in _CONTAINERS:
        return f"<{token.tag}>" if token.nesting > 0 else f"</{token.tag}>"
    return token.content if _is_html(token) else ""


def _sources(page: LexborHTMLParser) -> dict[int, str]:
    """The HTML after each token's comment."""
    _, *pieces = _MARKER.split(page.html or "")
    return dict(zip(map(int, pieces[::2]), pieces[1::2], strict=True))
