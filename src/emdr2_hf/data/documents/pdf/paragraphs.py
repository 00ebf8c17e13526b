"""Pages as paragraphs and headings, without their running lines, and with footnotes where their marks are."""

import re
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from emdr2_hf.data.documents.pdf.columns import FULL_STOP, Line, lines_of, regions
from emdr2_hf.data.documents.pdf.layout import (
    Page,
    Phrase,
    Span,
    append_spans,
    cut_spans,
    inline_markdown,
    paragraph_markdown,
    plain_text,
    rows_by_baseline,
)
from emdr2_hf.data.splitting import sentence_spans

# Running headers and footers. A line that may be content stays.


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
    downwards = rows_by_baseline(phrase for phrase in page.phrases if phrase.angle == page.angle)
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


# Footnotes, which leave the page's foot for the sentence that has their mark.


_NOTE_MARK = re.compile(r"\d{1,3}(?!\d|[.,]\d)|[*\u2217†‡§¶]+|[a-z]\b")
_SMALLER = 0.96  # a note's letters, against those of the line with its mark


def _take_notes(phrases: list[Phrase]) -> tuple[list[Phrase], dict[str, list[Span]]]:
    """The rest of a page, and its notes by their marks. A note begins with a mark that stands raised above it."""
    holders = {mark: phrase for phrase in reversed(phrases) for mark in _marks(phrase.spans[1:])}
    if not holders:
        return phrases, {}
    notes: dict[str, list[Span]] = {}
    taken: set[Phrase] = set()
    for start in sorted(phrases, key=lambda phrase: -phrase.base):
        found = _NOTE_MARK.match(start.spans[0].text)
        if not found or found[0] not in holders or found[0] in notes or start in taken:
            continue
        lines = _note_lines(start, holders[found[0]], phrases, set(holders))
        if lines:
            note = notes.setdefault(found[0], [])
            for line in lines:
                append_spans(note, " ", line.spans)
            taken.update(lines)
    return [phrase for phrase in phrases if phrase not in taken], notes


def _with_notes(paragraph: list[Span], notes: dict[str, list[Span]]) -> list[Span]:
    """Each note that is placed leaves `notes`."""
    ends: list[tuple[int, str, list[Span]]] = []
    length = 0
    for span in paragraph:
        length += len(span.text)
        if length > len(span.text):
            ends.extend((length, mark, notes.pop(mark)) for mark in dict.fromkeys(_marks([span])) if mark in notes)
    if not ends:
        return paragraph
    text = plain_text(paragraph)
    stops = [end for _, end in sentence_spans(text)]
    for end, mark, note in reversed(ends):
        after_a_stop = re.search(r"[.!?]\W?[\d,*†‡]+$", text[max(end - 12, 0) : end])
        stop = end if after_a_stop else next((stop for stop in stops if stop >= end), len(text))
        line_end = text.find("\n", end, stop)
        before, after = cut_spans(paragraph, stop if line_end < 0 else line_end)
        whole = plain_text(note)
        words = cut_spans(note, len(whole) - len(whole.removeprefix(mark).lstrip(".) ")))[1]
        paragraph = [*before, Span(f" [^{mark}: "), *words, Span("]"), *after]
    return paragraph


def _marks(parts: list[Span]) -> list[str]:
    return [mark.strip() for span in parts if span.raised for mark in span.text.split(",")]


def _note_lines(start: Phrase, holder: Phrase, phrases: list[Phrase], marks: set[str]) -> list[Phrase]:
    """The lines of the note that begins at `start`. There are none unless only small type lies under it."""
    if start.base >= holder.base:
        return []
    beside = [other for other in phrases if abs(other.base - start.base) < 0.8 * start.size and other.left > start.left]
    first = [start]
    if _NOTE_MARK.fullmatch(start.text.rstrip(".)")) and beside:  # the mark stands before an indented note
        first.append(min(beside, key=lambda other: other.left))
    size = first[-1].size
    right = first[-1].right
    if _NOTE_MARK.fullmatch(first[-1].text) or not (size < _SMALLER * holder.size or start.spans[0].raised):
        return []
    lower = [other for other in phrases if other.base < first[-1].bottom and other not in first]
    under = rows_by_baseline(other for other in lower if other.left < right and other.right > start.left - 2 * size)
    if len(rows_by_baseline(row[0] for row in under if row[0].size > size / _SMALLER)) > 1:
        return []
    lines = first
    for row in under:
        found = _NOTE_MARK.match(row[0].spans[0].text)
        begins_another = found and (row[0].spans[0].raised or (found[0] in marks and row[0].left < start.left + 1))
        if begins_another or lines[-1].base - row[0].base > 1.6 * size:
            break
        lines.extend(row)
    return lines


# Joining lines into paragraphs, within a page and across its end.

_DOUBLE_SPACED = 2.6  # of the type's size, the most from one line of a paragraph to the next
_LONGEST_HEADING = 150  # characters
_SHORTEST_WRAPPED = 20  # characters


@dataclass
class Paragraph:
    spans: list[Span]
    level: int  # as a heading, or 0
    last_line: str = ""

    def markdown(self) -> str:
        if self.level:
            return f"{'#' * min(self.level, 6)} {' '.join(inline_markdown(self.spans).split())}\n\n"
        return paragraph_markdown(self.spans) if self.spans else ""


def paragraphs_by_page(pages: list[Page], body: float) -> list[list[Paragraph]]:
    page_lines = []
    page_notes = []
    for page in pages:
        phrases, notes = _take_notes([phrase for phrase in page.phrases if phrase.angle == page.angle])
        page_lines.append(_lines(page, phrases))
        page_notes.append(notes)
    lines = [line for own in page_lines for line in own]
    large = {round(line.size) for line in lines if line.size > _LARGER * body}
    levels = {size: level for level, size in enumerate(sorted(large, reverse=True), 1)}
    full = 0.7 * statistics.median([len(line.text) for line in lines] or [0])
    found = [_paragraphs(own, levels, body, full) for own in page_lines]
    for paragraphs, notes in zip(found, page_notes, strict=True):
        _place_notes(paragraphs, notes)
    for own, following in pairwise(found):
        if own and following:
            _finish_sentence(own[-1], following[0], full)
    return found


def _lines(page: Page, phrases: list[Phrase]) -> list[Line]:
    """Text that runs another way, such as a watermark or the label of an axis, comes last."""
    groups = [phrases] if phrases else []
    for angle in sorted({phrase.angle for phrase in page.phrases} - {page.angle}):
        groups.append([phrase for phrase in page.phrases if phrase.angle == angle])
    return [line for group in groups for region in regions(group, page) for line in lines_of(region, page)]


def _paragraphs(lines: list[Line], levels: dict[int, int], body: float, full: float) -> list[Paragraph]:
    usual = statistics.median([abs(above.base - line.base) for above, line in pairwise(lines)] or [0])
    found: list[Paragraph] = []
    for above, line in zip([None, *lines], lines, strict=False):
        level = levels[round(line.size)] if line.size > _LARGER * body else 0
        if above and level == found[-1].level and _continues(above, line, usual):
            wraps = _wraps(above.text, line.text, full) and not (above.has_cells and line.has_cells)
            append_spans(found[-1].spans, " " if wraps else "\n", line.spans)
        else:
            found.append(Paragraph(list(line.spans), level))
        found[-1].last_line = line.text
    for paragraph in found:
        if len(plain_text(paragraph.spans)) > _LONGEST_HEADING:
            paragraph.level = 0
    return found


def _continues(above: Line, line: Line, usual: float) -> bool:
    step = above.base - line.base
    if line.text[0].islower():
        return step < 3 * usual
    if step < 0:  # the next column
        return not FULL_STOP.search(above.text) and len(above.text) >= _SHORTEST_WRAPPED
    return step < min(1.3 * usual, _DOUBLE_SPACED * line.size)


def _wraps(line: str, following: str, full: float) -> bool:
    """Whether a line ended only because there was no more room."""
    if len(line) >= _SHORTEST_WRAPPED and following[:1].islower():
        return True
    return len(line) >= max(full, 40) and following[:1].isalpha()


def _place_notes(paragraphs: list[Paragraph], notes: dict[str, list[Span]]) -> None:
    """The note of a heading becomes the first paragraph under it."""
    for number, paragraph in reversed(list(enumerate(paragraphs))):
        noted = _with_notes(paragraph.spans, notes) if notes else paragraph.spans
        if not paragraph.level:
            paragraph.spans = noted
        elif len(noted) > len(paragraph.spans):
            paragraphs.insert(number + 1, Paragraph(noted, 0))
    paragraphs.extend(Paragraph(note, 0) for note in notes.values())


def _finish_sentence(last: Paragraph, first: Paragraph, full: float) -> None:
    """A sentence that runs on to the next page stays with the page where it began."""
    text = plain_text(first.spans)
    if last.level or first.level or not last.spans or FULL_STOP.search(last.last_line):
        return
    if _wraps(last.last_line, text, full):
        ending, first.spans = cut_spans(first.spans, sentence_spans(text)[0][1])
        append_spans(last.spans, " ", ending)
