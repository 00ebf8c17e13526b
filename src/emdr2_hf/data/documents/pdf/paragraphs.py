"""Pages as paragraphs and headings."""

import statistics
from dataclasses import dataclass
from itertools import pairwise

from emdr2_hf.data.documents.pdf import spans
from emdr2_hf.data.documents.pdf.columns import regions
from emdr2_hf.data.documents.pdf.footnotes import take_notes, with_notes
from emdr2_hf.data.documents.pdf.layout import Page, Phrase
from emdr2_hf.data.documents.pdf.prose import FULL_STOP
from emdr2_hf.data.documents.pdf.rows import Line, lines_of
from emdr2_hf.data.documents.pdf.spans import Span
from emdr2_hf.data.sentences import sentence_spans

_LARGER = 1.15  # a heading's letters, against the body's
_DOUBLE_SPACED = 2.6  # of the type's size, the most from one line of a paragraph to the next
_LONGEST_HEADING, _SHORTEST_WRAPPED = 150, 20  # characters


@dataclass
class Paragraph:
    spans: list[Span]
    level: int  # as a heading, or 0
    last_line: str = ""

    def markdown(self) -> str:
        if self.level:
            return f"{'#' * min(self.level, 6)} {' '.join(spans.inline(self.spans).split())}\n\n"
        return spans.paragraph(self.spans) if self.spans else ""


def paragraphs_by_page(pages: list[Page], body: float) -> list[list[Paragraph]]:
    page_lines, page_notes = [], []
    for page in pages:
        phrases, notes = take_notes([phrase for phrase in page.phrases if phrase.angle == page.angle])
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
            spans.append(found[-1].spans, " " if wraps else "\n", line.spans)
        else:
            found.append(Paragraph(list(line.spans), level))
        found[-1].last_line = line.text
    for paragraph in found:
        if len(spans.plain(paragraph.spans)) > _LONGEST_HEADING:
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
        noted = with_notes(paragraph.spans, notes) if notes else paragraph.spans
        if not paragraph.level:
            paragraph.spans = noted
        elif len(noted) > len(paragraph.spans):
            paragraphs.insert(number + 1, Paragraph(noted, 0))
    paragraphs.extend(Paragraph(note, 0) for note in notes.values())


def _finish_sentence(last: Paragraph, first: Paragraph, full: float) -> None:
    """A sentence that runs on to the next page stays with the page where it began."""
    text = spans.plain(first.spans)
    if last.level or first.level or not last.spans or FULL_STOP.search(last.last_line):
        return
    if _wraps(last.last_line, text, full):
        ending, first.spans = spans.cut(first.spans, sentence_spans(text)[0][1])
        spans.append(last.spans, " ", ending)
