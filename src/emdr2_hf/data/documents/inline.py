"""Markdown's inline syntax as the text that a reader sees."""

import re
from collections.abc import Iterator, Sequence

from markdown_it.token import Token
from selectolax.lexbor import LexborHTMLParser

from emdr2_hf.data.documents.pages import raised

# Anything else in angle brackets, such as <name> or List<String>, is text. So is one of these that is never closed.
_INVISIBLE = re.compile(
    r"</?(a|abbr|b|big|center|cite|code|del|details|div|em|font|i|ins|kbd|mark|nobr|picture|q|s|samp|small|source|span|"
    r"strike|strong|sub|summary|sup|tt|u|var|wbr)(?=[\s/>])",
    re.IGNORECASE,
)
_GAP = re.compile(r"</?(?:br|p|li|ul|ol|hr|dl|dt|dd|table|tr|td|th|pre)[\s/>]", re.IGNORECASE)


def inline_text(token: Token) -> str:
    lines = "".join(_pieces(token.children or [])).replace("\xad", "").split("\n")
    return "\n".join(filter(None, (re.sub(r"[ \t]{2,}", " ", line).strip() for line in lines)))


def only_points_here(token: Token) -> bool:
    """Whether it is nothing but a link to a place on the same page, as an entry of a table of contents is."""
    children = token.children or []
    links = [child for child in children if child.type == "link_open"]
    whole = len(links) == 1 and children[0] is links[0] and children[-1].type == "link_close"
    return whole and str(links[0].attrs["href"]).startswith("#")


def _pieces(tokens: Sequence[Token]) -> Iterator[str]:
    before, closing = "", {token.content.lower() for token in tokens if token.type == "html_inline"}
    for token in tokens:
        if token.type == "image":
            yield from _pieces(token.children or [])
        elif token.type == "html_inline":
            yield _tag_text(token.content, closing)
        else:
            text = {"softbreak": " ", "hardbreak": "\n"}.get(token.type, token.content)
            yield raised(text) if before == "<sup>" else text
        if token.type not in ("link_open", "strong_open", "em_open"):
            before = token.content.lower()


def is_placeholder(html: str) -> bool:
    """Whether a block of HTML begins with something such as <your-name>, which is no tag."""
    return bool(re.match(r"<[A-Za-z]+[-_][\w-]+>", html)) and "</" not in html


def _tag_text(tag: str, closing: set[str]) -> str:
    if re.match(r"(?i)<img\s", tag) and (image := LexborHTMLParser(tag).css_first("img")):
        return image.attributes.get("alt") or ""
    if (known := _INVISIBLE.match(tag)) and (tag != f"<{known[1]}>" or f"</{known[1].lower()}>" in closing):
        return "~~" * (known[1].lower() in ("del", "s", "strike"))  # as Markdown itself marks what no longer holds
    return "" if tag.startswith(("<!--", "<wbr")) else " " if _GAP.match(tag) else tag
