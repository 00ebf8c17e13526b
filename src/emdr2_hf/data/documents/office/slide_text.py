"""The paragraphs of a shape on a slide, with the bullets and numbers that they show."""

import re
from collections.abc import Callable, Iterator

from emdr2_hf.data.documents.numerals import numeral
from emdr2_hf.data.documents.office import html_pieces
from emdr2_hf.data.documents.office.drawn_text import paragraph_html
from emdr2_hf.data.documents.office.elements import Element, attribute, find, find_all, integer, name_of
from emdr2_hf.data.documents.office.html_pieces import Paragraph

_FIRST_NUMBERS = {"alphaLc": "a", "alphaUc": "A", "romanLc": "i", "romanUc": "I", "circleNum": "①", "ea1": "一"}
_PUNCTUATION = {"ParenBoth": "({})", "ParenR": "{})", "Period": "{}.", "Minus": "{} -"}


def paragraphs(
    body: Element | None, inherited: list[Element], address: Callable[[Element], str]
) -> Iterator[Paragraph]:
    """`inherited` has the list styles of the layout and the master, the nearest first."""
    counts: dict[int, tuple[tuple[str, int], int]] = {}  # for each level, its scheme and start, and its last number
    for paragraph in find_all(body, "p"):
        html = paragraph_html(paragraph, address)
        if not html_pieces.plain(html):
            continue
        level = integer(attribute(find(paragraph, "pPr"), "lvl")) % 9
        styles = [find(style, f"lvl{level + 1}pPr") for style in [find(body, "lstStyle"), *inherited]]
        bullet = _bullet([find(paragraph, "pPr"), *styles])
        before = counts.get(level)
        counts = {above: count for above, count in counts.items() if above < level}
        if bullet is None or name_of(bullet) == "buNone":
            yield Paragraph(html)
        elif name_of(bullet) == "buAutoNum":
            scheme, start = attribute(bullet, "type"), integer(attribute(bullet, "startAt"), 1)
            number = before[1] + 1 if before and before[0] == (scheme, start) else start
            counts[level] = ((scheme, start), number)
            yield Paragraph(html, level, _label(number, scheme))
        else:
            yield Paragraph(html, level)


def look(shape: Element, html: str) -> tuple[object, ...]:
    """The traits by which the order of reading tells kinds of text apart."""
    text = html_pieces.plain(html)
    first_run = find(shape, ".//r/rPr")
    has_lines = len(find_all(shape, ".//p")) > 1 or "<li" in html
    is_figure = bool(re.search(r"\d", text))
    return attribute(first_run, "b"), attribute(first_run, "sz"), has_lines, is_figure, text.endswith(":")


def _bullet(formats: list[Element | None]) -> Element | None:
    for properties in formats:
        for child in find_all(properties, "*"):
            if name_of(child) in ("buNone", "buAutoNum", "buChar", "buBlip"):
                return child
    return None


def _label(number: int, scheme: str) -> str:
    """A scheme has a name such as "alphaLcParenR"."""
    first = next((first for start, first in _FIRST_NUMBERS.items() if scheme.startswith(start)), "1")
    pattern = next((pattern for end, pattern in _PUNCTUATION.items() if scheme.endswith(end)), "{}")
    return pattern.format(numeral(number, first))
