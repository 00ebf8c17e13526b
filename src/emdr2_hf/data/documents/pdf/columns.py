"""A page's text in the order of reading. Distances are given as shares of the type's size."""

import math
import re
import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

from emdr2_hf.data.documents.pdf.layout import (
    GUTTER,
    HYPHEN,
    Page,
    Phrase,
    Span,
    append_spans,
    body_size,
    plain_text,
    rows_by_baseline,
    runs_right_to_left,
    with_gap,
)

# Whether text side by side is columns of prose, or a table.


FULL_STOP = re.compile(r"[.!?:。][\"'\u201d\u2019)\]]*$")
_NARROWEST = 7  # the width of a column's lines
_WIDE = 14
_TALLEST_CELL = 8  # lines
_PARAGRAPH_GAP = 0.7
_PUNCTUATION = re.compile(r"[^\W\d][.,;!?](?:\s|$)|[。、\uff0c\u060c]")


def _runs_on(above: Phrase, below: Phrase) -> bool:
    """Whether a sentence seems to go on from one line to the next."""
    if FULL_STOP.search(above.text) or above.is_field or below.is_field:
        return False
    first = below.text[0]
    if first.isalpha() and not (first.islower() or first.isupper()):  # a script without capitals
        return len(above.text) >= 12
    return first.islower() and (" " in above.text or above.text[-1] in ("-", HYPHEN))


def _are_columns(left: list[Phrase], right: list[Phrase], size: float) -> bool:
    """The text decides. Where it leaves a doubt, so does the order of drawing."""
    ends = [row[-1] for row in rows_by_baseline(left)]
    starts = [row[0] for row in rows_by_baseline(right)]
    if len(ends) < 2 or _are_table_rows(_drawing_turns(left, right)):
        return False
    drawn_apart = _are_drawn_apart(left, right)
    edge = min(line.left for line in starts)
    nearest = [line for line in starts if line.left < edge + _NARROWEST * size]
    tall = max(len(ends), len(starts)) > _TALLEST_CELL
    if drawn_apart and tall and min(_unpaired(ends, nearest), _unpaired(nearest, ends)) >= 2:
        return not any(phrase.is_field for phrase in left + right)
    punctuated = drawn_apart or len(ends) < 4 or any(_PUNCTUATION.search(line.text) for line in ends + starts)
    if _is_prose(ends, size) and _is_prose([ends[-1], *starts] if len(starts) < 4 else starts, size):
        long = min(statistics.median(line.width for line in side) for side in (ends, starts)) > _WIDE * size
        return (punctuated or long) and (drawn_apart or not _paragraphs_begin_together(ends, starts))
    sentences = all(line.text.endswith(".") for line in ends + starts)
    filled = _fills_a_column(ends, size) and _fills_a_column(starts, size)
    return filled and (drawn_apart or sentences) and not _paragraphs_begin_together(ends, starts)


def _are_drawn_apart(left: list[Phrase], right: list[Phrase]) -> bool:
    """Whether one side is drawn after the other, but for a stray line or two on a full page."""
    return len(_drawing_turns(left, right)) <= 1 + len(left + right) // 40


def _drawing_turns(left: list[Phrase], right: list[Phrase]) -> list[list[Phrase]]:
    """In the order of drawing, parted wherever that comes back to the left side."""
    on_the_left = set(left)
    groups: list[list[Phrase]] = []
    for phrase in sorted(left + right, key=lambda phrase: phrase.order):
        if not groups or (phrase in on_the_left and groups[-1][-1] not in on_the_left):
            groups.append([])
        groups[-1].append(phrase)
    return groups


def _are_table_rows(groups: list[list[Phrase]]) -> bool:
    """Whether cells of several lines are drawn row by row, each row under the last."""
    for above, below in pairwise(groups):
        if min(phrase.base for phrase in above) <= max(phrase.base for phrase in below):
            return False
    return (
        any(later.base > one.base + one.size / 2 for group in groups for one, later in pairwise(group))
        and len(groups) > 1
    )


def _unpaired(own: list[Phrase], others: list[Phrase]) -> int:
    """How many lines have none beside them on the same baseline."""
    heights = {round(line.base) + slack for line in others for slack in (-2, -1, 0, 1, 2)}
    return sum(round(line.base) not in heights for line in own)


def _paragraphs_begin_together(left: list[Phrase], right: list[Phrase]) -> bool:
    """As the cells of a table's rows do."""
    own = _after_gaps(left)
    others = _after_gaps(right)
    return len(own) >= 2 and not _unpaired(own, others) and len(others) < 2 * len(own)


def _after_gaps(lines: list[Phrase]) -> list[Phrase]:
    apart = [below for above, below in pairwise(lines) if above.bottom - below.top > _PARAGRAPH_GAP * below.size]
    return [line for line in apart if not line.text[0].islower()]


def _is_prose(lines: list[Phrase], size: float) -> bool:
    wrapped = [above for above, below in pairwise(lines) if _runs_on(above, below) and above.width > _NARROWEST * size]
    return len(wrapped) >= 0.3 * (len(lines) - 1)


def _fills_a_column(lines: list[Phrase], size: float) -> bool:
    """Whether most lines are long and about equally so, and few are labels or questions."""
    if len(lines) < 3 or any(line.is_field for line in lines):
        return False
    widths = [line.width for line in lines]
    labels = [line for line in lines if line.text[-1] in ":?"]
    return statistics.median(widths) > max(_WIDE * size, 0.75 * max(widths)) and len(labels) < len(lines) / 3


# A page as regions.
#
# A gutter is an upright strip without text. It parts two columns, or lies in a table.


_SECTION_GAP = 3


@dataclass
class _Band:
    """Phrases that no level line can pass between."""

    phrases: list[Phrase]
    top: float
    bottom: float


def regions(phrases: list[Phrase], page: Page) -> Iterator[list[Phrase]]:
    """Each is a column, or what lies above or below columns."""
    waiting = [phrases]
    while waiting:
        region = waiting.pop()
        parts = _parted(region, page)
        if parts:
            waiting.extend(part for part in reversed(parts) if part)
        else:
            yield region


def _parted(phrases: list[Phrase], page: Page) -> list[list[Phrase]]:
    """At the tallest gutter between columns: what is above, both sides, and what is below."""
    bands = _bands(phrases)
    size = body_size(phrases)
    first_end = min(phrase.right for phrase in phrases)
    edges = sorted({math.floor(phrase.left) for phrase in phrases if phrase.left > first_end})
    gutters = [gutter for edge in edges for gutter in _gutters(bands, edge, size, page)]
    for gutter in sorted(gutters, key=_Gutter.height, reverse=True):
        gutter.trim()
        left, right = gutter.sides(gutter.start, gutter.stop)
        if left and right and not gutter.lies_in_a_ruled_row() and _are_columns(left, right, size):
            above = [phrase for band in bands[: gutter.start] for phrase in band.phrases]
            below = [phrase for band in bands[gutter.stop :] for phrase in band.phrases]
            return [above, right, left, below] if runs_right_to_left(left + right) else [above, left, right, below]
    return []


def _bands(phrases: list[Phrase]) -> list[_Band]:
    bands: list[_Band] = []
    for phrase in sorted(phrases, key=lambda phrase: -phrase.top):
        if not bands or phrase.top <= bands[-1].bottom:
            bands.append(_Band([], phrase.top, phrase.bottom))
        bands[-1].phrases.append(phrase)
        bands[-1].bottom = min(bands[-1].bottom, phrase.bottom)
    return bands


def _gutters(bands: list[_Band], edge: int, size: float, page: Page) -> list["_Gutter"]:
    """Those beside which a line begins at `edge`. Text, a wide gap, a rule or a figure across a gutter ends it."""
    gutters: list[_Gutter] = []
    begin = edge - 0.8 * GUTTER * size
    for number, band in enumerate(bands):
        if any(phrase.left < edge and phrase.right > begin for phrase in band.phrases):
            continue
        if gutters and gutters[-1].stop == number and gutters[-1].goes_on_to(band):
            gutters[-1].stop += 1
        else:
            gutters.append(_Gutter(bands, number, number + 1, edge, size, page))
    return [gutter for gutter in gutters if gutter.has_a_line_at_its_edge()]


@dataclass
class _Gutter:
    bands: list[_Band]  # of the whole region, of which it runs through those from `start` to `stop`
    start: int
    stop: int
    edge: int  # where its right side begins
    size: float
    page: Page

    def height(self) -> float:
        return self.bands[self.start].top - self.bands[self.stop - 1].bottom

    def sides(self, start: int, stop: int) -> tuple[list[Phrase], list[Phrase]]:
        phrases = [phrase for band in self.bands[start:stop] for phrase in band.phrases]
        left = [phrase for phrase in phrases if phrase.left < self.edge]
        return left, [phrase for phrase in phrases if phrase.left >= self.edge]

    def goes_on_to(self, band: _Band) -> bool:
        bottom = self.bands[self.stop - 1].bottom
        return bottom - band.top <= _SECTION_GAP * self.size and not self._is_ruled(band.top, bottom)

    def has_a_line_at_its_edge(self) -> bool:
        return any(math.floor(phrase.left) == self.edge for phrase in self.sides(self.start, self.stop)[1])

    def lies_in_a_ruled_row(self) -> bool:
        top, bottom = self.bands[self.start].top, self.bands[self.stop - 1].bottom
        ruled = self._is_ruled(top, top + self.size) and self._is_ruled(bottom - self.size, bottom)
        return ruled and self.height() < 1.3 * _TALLEST_CELL * self.size and _are_drawn_apart(*self._both())

    def trim(self) -> None:
        """Leaves out what happens to stand over or under the columns, and does not cross the gutter."""
        if self.stop - self.start > 1 and self._is_apart(self.start + 1) and self._is_header(self.start):
            self.start += 1
        if self.stop - self.start > 1 and self._is_apart(self.stop - 1) and self._is_footer(self.stop - 1):
            self.stop -= 1
        self._trim_tables()
        self._trim_to_one_turn()
        if not _are_drawn_apart(*self._both()):
            self._trim_later_text()

    def _trim_tables(self) -> None:
        others = [number for number in range(self.start, self.stop) if not self._is_table_row(number)]
        if not others or (2 * len(others) < self.stop - self.start and _are_drawn_apart(*self._both())):
            return
        if others[0] - self.start >= 2 and self._is_apart(others[0]):
            self.start = others[0]
        self.stop = next(filter(self._is_apart, range(others[-1] + 1, self.stop)), self.stop)

    def _trim_to_one_turn(self) -> None:
        """Where tall columns are drawn one after the other, what is drawn before or after is no part of them."""
        longest = max(_drawing_turns(*self._both()), key=len)
        turn = set(longest)
        numbers = [number for number in range(self.start, self.stop) if turn.intersection(self.bands[number].phrases)]
        left, right = self.sides(numbers[0], numbers[-1] + 1)
        if len(numbers) > _TALLEST_CELL and len(right) > 1 and turn == {*left, *right}:
            self.start, self.stop = numbers[0], numbers[-1] + 1

    def _trim_later_text(self) -> None:
        """Where each column is drawn in one go, what is drawn after both and stands lower belongs to neither."""
        last = max((phrase.order for phrase in self._both()[1]), default=0)
        stop = self.stop
        while stop > self.start and all(phrase.order > last for phrase in self.bands[stop - 1].phrases):
            stop -= 1
        if stop - self.start > 1 and _are_drawn_apart(*self.sides(self.start, stop)):
            self.stop = stop

    def _is_header(self, number: int) -> bool:
        """A date over the right column, or a line in the margin that does not keep to the columns."""
        left, right = self.sides(number, number + 1)
        off_the_edge = bool(right) and all(phrase.left > self.edge + _NARROWEST * self.size for phrase in right)
        return off_the_edge and (not left or self.page.in_margin(left[0]))

    def _is_footer(self, number: int) -> bool:
        """A last line in the margin, or the heading of what follows the columns."""
        first, *others = self.bands[number].phrases
        if number == len(self.bands) - 1:
            return self.page.in_margin(first) and not first.text[0].islower()
        return not others and first.left < self.edge and first.text[0].isupper()

    def _is_table_row(self, number: int) -> bool:
        left, right = self.sides(number, number + 1)
        short = any(all(phrase.width < _NARROWEST * self.size for phrase in side) for side in (left, right))
        return bool(left and right) and short and all(self.edge - phrase.right > 3 * self.size for phrase in left)

    def _is_apart(self, number: int) -> bool:
        """From the band above it."""
        return self.bands[number - 1].bottom - self.bands[number].top > _PARAGRAPH_GAP * self.size

    def _is_ruled(self, bottom: float, top: float) -> bool:
        return self.page.is_ruled_between(bottom, top, self.edge - 3 * self.size, self.edge + self.size)

    def _both(self) -> tuple[list[Phrase], list[Phrase]]:
        return self.sides(self.start, self.stop)


# A region as lines, row by row. A cell of several lines is read to its end before the next cell.


_LEADING = 1.6  # of the type's size, the most from one line of a cell to the next

_Stack = list[Phrase]  # lines that are drawn one under the other


@dataclass
class Line:
    spans: list[Span]
    text: str
    size: float
    base: float
    has_cells: bool


def lines_of(region: list[Phrase], page: Page) -> Iterator[Line]:
    bands = _row_bands(_stacks(region, page))
    tall = [band for band in bands if sum(len(stack) > 1 for stack in band) > 1]
    second_cells = Counter(round(band[1][0].left) for band in tall)
    above: list[Phrase] = []
    for band in bands:
        phrases = [phrase for stack in band for phrase in stack]
        if len(band) == len(phrases) or len(band) == 1 or _holds_rows(band, second_cells):
            for row in rows_by_baseline(phrases):
                row = _with_empty_cells(row, above)
                above = row
                as_read = row[::-1] if runs_right_to_left(row) else row
                yield _line([[phrase] for phrase in as_read])
        elif max(map(len, band)) <= _TALLEST_CELL:
            yield _line(band)
        else:
            yield from (_line([[phrase]]) for phrase in phrases)


def _with_empty_cells(row: list[Phrase], above: list[Phrase]) -> list[Phrase]:
    """A dash keeps the place of an empty cell, or the numbers after it would seem to be in its column."""
    if not 1 < len(row) < len(above) or not row[-1].text[-1:].isdigit():
        return row
    under = [[phrase for phrase in row if phrase.left < cell.right and cell.left < phrase.right] for cell in above]
    if [phrase for found in under for phrase in found] != row or max(map(len, under)) > 1:
        return row
    dashes = [replace(cell, text="-", spans=[Span("-")], base=row[0].base, size=row[0].size) for cell in above]
    return [found[0] if found else dash for found, dash in zip(under, dashes, strict=True)]


def _stacks(region: list[Phrase], page: Page) -> list[_Stack]:
    stacks: list[_Stack] = []
    for phrase in sorted(region, key=lambda phrase: phrase.order):
        if stacks and _is_next_line(stacks[-1][-1], phrase, page) and not _begins_a_row(stacks, phrase):
            stacks[-1].append(phrase)
            continue
        if stacks and _ends_with_a_first_cell(stacks[-1], phrase):
            stacks.append([stacks[-1].pop()])
        stacks.append([phrase])
    return stacks


def _ends_with_a_first_cell(stack: _Stack, phrase: Phrase) -> bool:
    """Whether its last line and the phrase are one row, under lines that reach over both or are too many for a cell."""
    *others, last = stack
    level = abs(last.base - phrase.base) < 0.6 * last.size
    return level and (len(others) >= _TALLEST_CELL or any(line.right > phrase.left for line in others))


def _begins_a_row(stacks: list[_Stack], phrase: Phrase) -> bool:
    """Whether it reaches back under the cell before the last."""
    if len(stacks) < 2:
        return False
    before = stacks[-2][-1]
    last = stacks[-1][-1]
    return abs(before.base - last.base) < 0.6 * last.size and phrase.left < before.right <= last.left


def _is_next_line(above: Phrase, below: Phrase, page: Page) -> bool:
    under = below.left < above.right and above.left < below.right
    close = 0.6 * below.size < above.base - below.base < _LEADING * below.size
    if not under or not close or below.is_field:
        return False
    return not page.is_ruled_between(below.top, above.bottom, above.left - 2, above.right + 2)


def _row_bands(stacks: list[_Stack]) -> list[list[_Stack]]:
    """From the top down, the stacks that stand beside each other, in the order of drawing."""
    bands: list[list[_Stack]] = []
    bottom = math.inf
    for stack in sorted(stacks, key=lambda stack: -stack[0].base):
        if stack[0].base < bottom:
            bands.append([])
        bands[-1].append(stack)
        bottom = min(bottom, stack[-1].base - 0.6 * stack[-1].size)
    return [sorted(band, key=lambda stack: stack[0].order) for band in bands]


def _holds_rows(band: list[_Stack], second_cells: Counter[int]) -> bool:
    """Whether these are a table's columns, or labels and their values, rather than the cells of one row."""
    if any(stack[0].is_field or sum(line.text.endswith(":") for line in stack) > 1 for stack in band):
        return True
    if not _stand_side_by_side(band):
        return not any(_is_paragraph(stack) for stack in band)
    has_its_like = second_cells[round(band[1][0].left)] > 1
    if has_its_like or any(len(stack) == 1 for stack in band):
        return False
    height = max(map(len, band))
    tallest = [stack for stack in band if len(stack) == height]
    aligned = len(rows_by_baseline(phrase for stack in band for phrase in stack)) == height
    return aligned and not all(map(_is_wrapped, tallest))


def _stand_side_by_side(band: list[_Stack]) -> bool:
    """Whether none begins under another."""
    starts = sorted((stack[0] for stack in band), key=lambda phrase: phrase.left)
    return all(other.left - one.left > one.size for one, other in pairwise(starts))


def _is_paragraph(stack: _Stack) -> bool:
    return len(stack) > 1 and stack[0].width > _NARROWEST * stack[0].size and _is_wrapped(stack)


def _is_wrapped(stack: _Stack) -> bool:
    return 3 * sum(_runs_on(above, below) for above, below in pairwise(stack)) >= len(stack) - 1


def _line(cells: list[_Stack]) -> Line:
    joined: list[Span] = []
    for first, *others in cells:
        joined += with_gap(" " if joined else "", first.spans)
        for phrase in others:
            append_spans(joined, " ", phrase.spans)
    first = cells[0][0]
    longest = max((cell[0] for cell in cells), key=lambda phrase: len(phrase.text))
    return Line(joined, plain_text(joined), min(first.size, longest.size), first.base, len(cells) > 1)
