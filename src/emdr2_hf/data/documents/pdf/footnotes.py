"""Footnotes, which leave the page's foot for the sentence that has their mark."""

import re

from emdr2_hf.data.documents.pdf import spans
from emdr2_hf.data.documents.pdf.layout import Phrase, rows
from emdr2_hf.data.documents.pdf.spans import Span
from emdr2_hf.data.sentences import sentence_spans

_MARK = re.compile(r"\d{1,3}(?!\d|[.,]\d)|[*\u2217†‡§¶]+|[a-z]\b")
_SMALLER = 0.96  # a note's letters, against those of the line with its mark


def take_notes(phrases: list[Phrase]) -> tuple[list[Phrase], dict[str, list[Span]]]:
    """The rest of a page, and its notes by their marks. A note begins with a mark that stands raised above it."""
    holders = {mark: phrase for phrase in reversed(phrases) for mark in _marks(phrase.spans[1:])}
    if not holders:
        return phrases, {}
    notes: dict[str, list[Span]] = {}
    taken: set[Phrase] = set()
    for start in sorted(phrases, key=lambda phrase: -phrase.base):
        found = _MARK.match(start.spans[0].text)
        if not found or found[0] not in holders or found[0] in notes or start in taken:
            continue
        lines = _note(start, holders[found[0]], phrases, set(holders))
        if lines:
            note = notes.setdefault(found[0], [])
            for line in lines:
                spans.append(note, " ", line.spans)
            taken.update(lines)
    return [phrase for phrase in phrases if phrase not in taken], notes


def with_notes(paragraph: list[Span], notes: dict[str, list[Span]]) -> list[Span]:
    """Each note that is placed leaves `notes`."""
    ends: list[tuple[int, str, list[Span]]] = []
    length = 0
    for span in paragraph:
        length += len(span.text)
        if length > len(span.text):
            ends.extend((length, mark, notes.pop(mark)) for mark in dict.fromkeys(_marks([span])) if mark in notes)
    if not ends:
        return paragraph
    text = spans.plain(paragraph)
    stops = [end for _, end in sentence_spans(text)]
    for end, mark, note in reversed(ends):
        after_a_stop = re.search(r"[.!?]\W?[\d,*†‡]+$", text[max(end - 12, 0) : end])
        stop = end if after_a_stop else next((stop for stop in stops if stop >= end), len(text))
        line_end = text.find("\n", end, stop)
        before, after = spans.cut(paragraph, stop if line_end < 0 else line_end)
        whole = spans.plain(note)
        words = spans.cut(note, len(whole) - len(whole.removeprefix(mark).lstrip(".) ")))[1]
        paragraph = [*before, Span(f" [^{mark}: "), *words, Span("]"), *after]
    return paragraph


def _marks(parts: list[Span]) -> list[str]:
    return [mark.strip() for span in parts if span.raised for mark in span.text.split(",")]


def _note(start: Phrase, holder: Phrase, phrases: list[Phrase], marks: set[str]) -> list[Phrase]:
    """The lines of the note that begins at `start`. There are none unless only small type lies under it."""
    if start.base >= holder.base:
        return []
    beside = [other for other in phrases if abs(other.base - start.base) < 0.8 * start.size and other.left > start.left]
    first = [start]
    if _MARK.fullmatch(start.text.rstrip(".)")) and beside:  # the mark stands before an indented note
        first.append(min(beside, key=lambda other: other.left))
    size, right = first[-1].size, first[-1].right
    if _MARK.fullmatch(first[-1].text) or not (size < _SMALLER * holder.size or start.spans[0].raised):
        return []
    lower = [other for other in phrases if other.base < first[-1].bottom and other not in first]
    under = rows(other for other in lower if other.left < right and other.right > start.left - 2 * size)
    if len(rows(row[0] for row in under if row[0].size > size / _SMALLER)) > 1:
        return []
    lines = first
    for row in under:
        found = _MARK.match(row[0].spans[0].text)
        begins_another = found and (row[0].spans[0].raised or (found[0] in marks and row[0].left < start.left + 1))
        if begins_another or lines[-1].base - row[0].base > 1.6 * size:
            break
        lines.extend(row)
    return lines
