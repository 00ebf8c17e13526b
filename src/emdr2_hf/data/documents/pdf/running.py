"""Running headers and footers. A line that may be content stays."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from emdr2_hf.data.documents.pdf.layout import Page, Phrase, rows

_LARGER = 1.15  # a heading's letters, against the body's
_APART = 1.9  # of the type's size, from a running line's baseline to the body's
_WIDEST = 3  # parts: left, middle and right. A row of more belongs to a table
_NEAR = 15  # of the type's size; a number this near to a label is its value
_FRONT_PAGES = 40  # the most by which a bare number differs from its page's place
_PAGE_WORD = r"(?:\b(?:page|pg|p|seite|s|p[áa]g(?:ina)?|sida|side|sivu|strona|str|стр(?:аница)?|slide)\b\.?|第)"
_COUNT = r"(\d{1,5})(?: ?(?:/|of|von|de|sur|di|van|av|из|z) ?\d{1,5})?"
_PAGE_NUMBER = re.compile(
    rf"(?i){_PAGE_WORD} ?{_COUNT}\b"  # Page 3 of 9
    rf"|(?:^|[|·•] ){_COUNT}(?:$| [|·•])"  # Fees | 3
    rf"|^[-\u2013\u2014(\[] ?{_COUNT} ?[-\u2013\u2014)\]]$"  # - 3 -
)
_NAMING_NUMBER = re.compile(
    r"(?i)\b(?:19|20)\d\d\b(?! ?(?:[a-z€$£%]{1,5}\b|[€$£%]))|\b\d{1,4}([-./])\d\d?\1\d{1,4}\b(?:,? \d\d?:\d\d)?"
    r"|\b(?:chapter|section|part|appendix|version|revision|rev\.?|v) ?(?:[\d.]+|[A-Z]\b):?"
)
_VALUE = re.compile(r"\d|: |\[[x ]\]")
_SENTENCE = re.compile(r"(?i)(?!.*(?:©|copyright|rights reserved))(?:\S+ ){3,}\S+[.!?]")

_Place = tuple[bool, int]  # whether it is at the top, and how far from that edge


@dataclass
class _Row:
    page: int
    phrases: list[Phrase]
    place: _Place
    room: float  # to the next row inwards


class _Repeats:
    """The pages on which each place has any text, a certain text, or a number that counts the pages."""

    def __init__(self, margin_rows: list[_Row], page_count: int) -> None:
        self._often = max(2, 0.4 * page_count)
        self._used: dict[_Place, set[int]] = defaultdict(set)
        self._texts: dict[tuple[_Place, str], set[int]] = defaultdict(set)
        self._offsets: dict[tuple[_Place, int | None], set[int]] = defaultdict(set)
        for row in margin_rows:
            self._used[row.place].add(row.page)
            for phrase in row.phrases:
                self._offsets[row.place, _page_offset(phrase, row)].add(row.page)
        for row in margin_rows:
            for phrase in row.phrases:
                self._texts[row.place, self.without_page_number(phrase, row)].add(row.page)
        self._usual = {key for key, pages in self._texts.items() if self._has_few_rivals(pages, self._used[key[0]])}

    def without_page_number(self, phrase: Phrase, row: _Row) -> str:
        offset = _page_offset(phrase, row)
        if offset is None or len(self._offsets[row.place, offset]) < self._often:
            return phrase.text
        return _PAGE_NUMBER.sub(" ", phrase.text).strip()

    def is_usual(self, text: str, row: _Row) -> bool:
        return (row.place, text) in self._usual

    def _has_few_rivals(self, pages: set[int], used: set[int]) -> bool:
        """Left and right pages may each have their own."""
        if len(pages) < self._often:
            return False
        sides = {page % 2 for page in pages} if len(pages) >= 3 else {0, 1}
        return sum(page % 2 in sides for page in used - pages) <= 0.1 * len(pages)


def drop_running_lines(pages: list[Page], body: float) -> None:
    """Such a line stands apart in a margin, at the same place on page after page."""
    margins = [margin for number, page in enumerate(pages) for margin in _margins(page, number)]
    repeats = _Repeats([row for margin in margins for row in margin], len(pages))
    dropped = {phrase for margin in margins for phrase in _running(margin, repeats, body)}
    if any(page.is_picture for page in pages) or len(dropped) < sum(len(page.phrases) for page in pages):
        for page in pages:
            page.phrases = [phrase for phrase in page.phrases if phrase not in dropped]


def _margins(page: Page, number: int) -> Iterator[list[_Row]]:
    """The rows of the upper and of the lower margin, each from the edge inwards."""
    box = page.box.turned(page.angle)
    downwards = rows(phrase for phrase in page.phrases if phrase.angle == page.angle)
    for at_top, inwards in ((True, downwards), (False, downwards[::-1])):
        margin = []
        for row, following in zip(inwards, [*inwards[1:], None], strict=False):
            depth = box.top - row[0].base if at_top else row[0].base - box.bottom
            if not page.in_margin(row[0]) or depth > box.height / 2 or len(row) > _WIDEST:
                break
            room = abs(row[0].base - following[0].base) if following else box.height
            margin.append(_Row(number, row, (at_top, round(depth)), room))
        yield margin


def _page_offset(phrase: Phrase, row: _Row) -> int | None:
    """By how much a number that is written like a page's differs from the page's place."""
    found = _PAGE_NUMBER.search(phrase.text)
    if not found:
        return None
    offset = int(found[1] or found[2] or found[3]) - row.page
    before = [other for other in row.phrases if 0 < phrase.left - other.right < _NEAR * phrase.size]
    return offset if found[1] or (abs(offset) <= _FRONT_PAGES and not before) else None


def _running(margin: list[_Row], repeats: _Repeats, body: float) -> Iterator[Phrase]:
    waiting: list[Phrase] = []  # until a gap shows that they are no part of the body
    for row in margin:
        texts = {phrase: repeats.without_page_number(phrase, row) for phrase in row.phrases}
        if not any(texts.values()):
            yield from row.phrases
        for phrase, text in texts.items():
            if text and (not repeats.is_usual(text, row) or _may_be_content(phrase, text, body)):
                yield from (other for other in texts if not texts[other] and not other.text.isdigit())
                return
        waiting.extend(row.phrases)
        if row.room >= _APART * row.phrases[0].size:
            yield from waiting
            waiting = []


def _may_be_content(phrase: Phrase, text: str, body: float) -> bool:
    """A heading, a value, or a sentence in the body's type."""
    if phrase.size > _LARGER * body or phrase.is_field or _VALUE.search(_NAMING_NUMBER.sub("", text)):
        return True
    return phrase.size > 0.95 * body and bool(_SENTENCE.fullmatch(text))
