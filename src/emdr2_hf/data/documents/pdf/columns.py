"""A page as regions in the order of reading. Distances are given as shares of the type's size.

A gutter is an upright strip without text. It parts two columns, or lies in a table.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from emdr2_hf.data.documents.pdf.layout import GUTTER, Page, Phrase, bands, body_size, runs_right_to_left
from emdr2_hf.data.documents.pdf.prose import NARROWEST, PARAGRAPH_GAP, WIDE, are_columns

_SECTION_GAP = 3


@dataclass
class _Band:
    phrases: list[Phrase]
    top: float
    bottom: float


def regions(phrases: list[Phrase], page: Page) -> Iterator[list[Phrase]]:
    """Each is a column, or what lies above or below columns."""
    waiting = [phrases]
    while waiting:
        region = waiting.pop()
        if parts := _parted(region, page):
            waiting.extend(part for part in reversed(parts) if part)
        else:
            yield region


def _parted(phrases: list[Phrase], page: Page) -> list[list[Phrase]]:
    """At the tallest gutter between columns: what is above, both sides, and what is below."""
    size = body_size(phrases)
    levels = [_Band(band, band[0].top, min(phrase.bottom for phrase in band)) for band in bands(phrases)]
    first_end = min(phrase.right for phrase in phrases)
    edges = {int(phrase.left) for phrase in phrases if phrase.left > first_end}
    gutters = [(edge, stretch) for edge in sorted(edges) for stretch in _stretches(levels, edge, size, page)]
    gutters.sort(key=lambda gutter: levels[gutter[1][-1]].bottom - levels[gutter[1][0]].top)
    for edge, stretch in gutters:
        stretch = _without_later_text(levels, _trimmed(levels, stretch, edge, size), edge)
        left, right = _sides(levels[stretch.start : stretch.stop], edge)
        if left and right and are_columns(left, right, size):
            above = [phrase for band in levels[: stretch.start] for phrase in band.phrases]
            below = [phrase for band in levels[stretch.stop :] for phrase in band.phrases]
            return [above, right, left, below] if runs_right_to_left(left + right) else [above, left, right, below]
    return []


def _stretches(levels: list[_Band], edge: int, size: float, page: Page) -> Iterator[range]:
    """The stretches of bands through which a gutter runs, with a right side that begins at `edge`."""
    start, begins = 0, False
    for number, band in enumerate(levels):
        crossed = any(phrase.left < edge and phrase.right > edge - 0.8 * GUTTER * size for phrase in band.phrases)
        if crossed or (number > start and _is_break(levels[number - 1], band, edge, size, page)):
            if begins:
                yield range(start, number)
            start, begins = number + crossed, False
        begins = begins or (not crossed and any(int(phrase.left) == edge for phrase in band.phrases))
    if begins:
        yield range(start, len(levels))


def _is_break(above: _Band, below: _Band, edge: int, size: float, page: Page) -> bool:
    """Whether a wide gap, a rule or a figure lies across the gutter."""
    if above.bottom - below.top > _SECTION_GAP * size:
        return True
    return page.is_ruled_between(below.top, above.bottom, edge - NARROWEST * size, edge + size)


def _sides(levels: list[_Band], edge: int) -> tuple[list[Phrase], list[Phrase]]:
    phrases = [phrase for band in levels for phrase in band.phrases]
    return [phrase for phrase in phrases if phrase.left < edge], [phrase for phrase in phrases if phrase.left >= edge]


def _trimmed(levels: list[_Band], stretch: range, edge: int, size: float) -> range:
    """Without a table above or below the columns, a date over them, and the heading of what follows."""

    def is_apart(number: int) -> bool:
        return levels[number - 1].bottom - levels[number].top > PARAGRAPH_GAP * size

    def is_table_row(number: int) -> bool:
        left, right = _sides([levels[number]], edge)
        return bool(left and right) and all(phrase.width < WIDE * size for phrase in left + right)

    start, stop = stretch.start, stretch.stop
    first = next((number for number in stretch if not is_table_row(number)), start)
    if first - start >= 2 and is_apart(first):
        start = first
    elif len(stretch) > 1 and not _sides([levels[start]], edge)[0] and is_apart(start + 1):
        start += 1
    last = next((number for number in reversed(stretch) if not is_table_row(number)), stop)
    stop = next((number for number in range(max(last, start) + 1, stop) if is_apart(number)), stop)
    ending, *others = levels[stop - 1].phrases
    leads_on = stop < len(levels) and not others and ending.left < edge and ending.text[0].isupper()
    if stop - start > 1 and leads_on and is_apart(stop - 1):
        stop -= 1
    return range(start, stop)


def _without_later_text(levels: list[_Band], stretch: range, edge: int) -> range:
    """Where the right column is drawn in one go, what is drawn after it and stands lower is not of the left one."""
    right = _sides(levels[stretch.start : stretch.stop], edge)[1]
    last = max((phrase.order for phrase in right), default=0)
    stop = stretch.stop
    while stop > stretch.start and all(phrase.order > last for phrase in levels[stop - 1].phrases):
        stop -= 1
    left = _sides(levels[stretch.start : stop], edge)[0]
    if len(left) > 1 and right and max(phrase.order for phrase in left) < min(phrase.order for phrase in right):
        return range(stretch.start, stop)
    return stretch
