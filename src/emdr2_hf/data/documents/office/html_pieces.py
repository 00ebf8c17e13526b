"""The pieces of HTML that the three readers share, and their way to Markdown."""

import re
from collections.abc import Iterable
from html import escape, unescape
from itertools import groupby
from typing import NamedTuple

from emdr2_hf.data.documents import pages
from emdr2_hf.data.documents.writing import TICKED, UNTICKED

GAP = "\ufdd0"  # a space, except beside another or before punctuation; Unicode keeps this code for such private use
_NEEDLESS_GAP = re.compile(rf"(?<=[\s({GAP}]){GAP}|{GAP}(?=[\s.,;:!?)\]])")
_FILE_NAME = re.compile(r"(?i).*\.(png|jpe?g|gif|bmp|tiff?|svg|[ew]mf|webp)")
_FEWEST_WORDS_IN_A_MARGIN = 3


class Paragraph(NamedTuple):
    html: str
    level: int | None = None  # from 0, if it is an item of a list
    label: str = ""  # such as "2.1"; an item without one has a bullet


class Run(NamedTuple):
    html: str
    target: str = ""
    struck: bool = False
    shift: str = ""  # "sup" or "sub"


def markdown(html: str, place: str) -> str:
    return pages.fragment_markdown(_with_gaps(html), place).strip() + "\n\n"


def plain(html: str) -> str:
    """As one line of text, for a title."""
    html = re.sub("<sup>(.*?)</sup>", lambda found: pages.raised(found[1]), _with_gaps(html))
    html = re.sub("</?s>", "~~", html)
    html = re.sub("<(br|/p|/li|/td)[^>]*>", " ", html)
    return " ".join(unescape(re.sub("<[^>]*>", "", html)).split())


def joined(runs: Iterable[Run]) -> str:
    """Neighbours of one format share their tags, so that an exponent or a link is not cut in two."""
    pieces = []
    for (target, struck, shift), alike in groupby(runs, lambda run: run[1:]):
        html = "".join(run.html for run in alike)
        if shift:
            html = f"<{shift}>{html}</{shift}>"
        if struck:
            html = f"<s>{html}</s>"
        pieces.append(link(html, target))
    return "".join(pieces)


def link(html: str, target: str) -> str:
    return f'<a href="{escape(target)}">{html}</a>' if target else html


def blocks(paragraphs: Iterable[Paragraph]) -> str:
    """Paragraphs and nested lists."""
    pieces = []
    open_levels: list[int] = []
    for html, level, label in [*paragraphs, Paragraph("")]:
        while open_levels and (level is None or level < open_levels[-1]):
            pieces.append("</li></ul>")
            open_levels.pop()
        if level is None:
            pieces.append(f"<p>{html}</p>" if html else "")
            continue
        if level in open_levels:
            pieces.append("</li>")
        else:
            pieces.append("<ul>")
            open_levels.append(level)
        pieces.append(item_start(label) + html)
    return "".join(pieces)


def item_start(label: str) -> str:
    return f'<li {pages.LABEL}="{escape(label)}">' if label else "<li>"


def cell(html: str, rows: int = 1, columns: int = 1) -> str:
    return f'<td rowspan="{rows}" colspan="{columns}">{html}</td>'


def table(rows: Iterable[Iterable[str]]) -> str:
    """Each row is made of what `cell` gives."""
    return "<table>" + "".join(f"<tr>{''.join(row)}</tr>" for row in rows) + "</table>"


def margins(kind: str, lines: Iterable[str]) -> str:
    """What a document's headers or footers say, once. A mere tag such as "Draft" or "Page" is left out."""
    by_text = {plain(line): line for line in lines}
    kept = [
        line
        for text, line in by_text.items()
        if re.search(r"[\d@]", text) or len(re.findall(r"\w+", text)) >= _FEWEST_WORDS_IN_A_MARGIN
    ]
    return f"<p>Page {kind}: {'<br>'.join(kept)}</p>" if kept else ""


def check_box(ticked: bool) -> str:
    return f"{GAP}{TICKED if ticked else UNTICKED}{GAP}"


def description(text: str) -> str:
    """A picture's. Some programs put the name of its file there."""
    return GAP if _FILE_NAME.fullmatch(text.strip()) else f"{GAP}{text.strip()}{GAP}"


def in_unicode(text: str, font: str) -> str:
    """In the font Symbol, an "m" shows as a Greek mu. Wingdings and its like are no different."""
    from mammoth.docx.dingbats import dingbats

    if (font, ord("m")) not in dingbats:
        return text
    codes = (ord(character) - 0xF000 if "\uf000" <= character <= "\uf0ff" else ord(character) for character in text)
    return "".join(chr(dingbats.get((font, code), code)) for code in codes)


def _with_gaps(html: str) -> str:
    return _NEEDLESS_GAP.sub("", html).replace(GAP, " ")
