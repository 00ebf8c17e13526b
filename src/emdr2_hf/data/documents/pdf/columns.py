"""A page as regions in the order of reading. Distances are given as shares of the type's size.

A gutter is an upright strip without text. It parts two columns, or lies in a table.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from emdr2_hf.data.documents.pdf.layout import GUTTER, Page, Phrase, body_size, runs_right_to_left
from emdr2_hf.data.documents.pdf.prose import (
    NARROWEST,
    PARAGRAPH_GAP,
    TALLEST_CELL,
    are_columns,
    are_drawn_apart,
    turns,
)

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
        if parts := _parted(region, page):
            waiting.extend(part for part in reversed(parts) if part)
        else:
            yield region


def _parted(phrases: list[Phrase], page: Page) -> list[list[Phrase]]:
    """At the tallest gutter between columns: what is above, both sides, and what is below."""
    bands, size = _bands(phrases), body_size(phrases)
    first_end = min(phrase.right for phrase in phrases)
    edges = sorted({math.floor(phrase.left) for phrase in phrases if phrase.left > first_end})
    gutters = [gutter for edge in edges for gutter in _gutters(bands, edge, size, page)]
    for gutter in sorted(gutters, key=_Gutter.height, reverse=True):
        gutter.trim()
        left, right = gutter.sides(gutter.start, gutter.stop)
        if left and right and not gutter.lies_in_a_ruled_row() and are_columns(left, right, size):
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
        return ruled and self.height() < 1.3 * TALLEST_CELL * self.size and are_drawn_apart(*self._both())

    def trim(self) -> None:
        """Leaves out what happens to stand over or under the columns, and does not cross the gutter."""
        if self.stop - self.start > 1 and self._is_apart(self.start + 1) and self._is_header(self.start):
            self.start += 1
        if self.stop - self.start > 1 and self._is_apart(self.stop - 1) and self._is_footer(self.stop - 1):
            self.stop -= 1
        self._trim_tables()
        self._trim_to_one_turn()
        if not are_drawn_apart(*self._both()):
            self._trim_later_text()

    def _trim_tables(self) -> None:
        others = [number for number in range(self.start, self.stop) if not self._is_table_row(number)]
        if not others or (2 * len(others) < self.stop - self.start and are_drawn_apart(*self._both())):
            return
        if others[0] - self.start >= 2 and self._is_apart(others[0]):
            self.start = others[0]
        self.stop = next(filter(self._is_apart, range(others[-1] + 1, self.stop)), self.stop)

    def _trim_to_one_turn(self) -> None:
        """Where tall columns are drawn one after the other, what is drawn before or after is no part of them."""
        longest = max(turns(*self._both()), key=len)
        turn = set(longest)
        numbers = [number for number in range(self.start, self.stop) if turn.intersection(self.bands[number].phrases)]
        left, right = self.sides(numbers[0], numbers[-1] + 1)
        if len(numbers) > TALLEST_CELL and len(right) > 1 and turn == {*left, *right}:
            self.start, self.stop = numbers[0], numbers[-1] + 1

    def _trim_later_text(self) -> None:
        """Where each column is drawn in one go, what is drawn after both and stands lower belongs to neither."""
        last = max((phrase.order for phrase in self._both()[1]), default=0)
        stop = self.stop
        while stop > self.start and all(phrase.order > last for phrase in self.bands[stop - 1].phrases):
            stop -= 1
        if stop - self.start > 1 and are_drawn_apart(*self.sides(self.start, stop)):
            self.stop = stop

    def _is_header(self, number: int) -> bool:
        """A date over the right column, or a line in the margin that does not keep to the columns."""
        left, right = self.sides(number, number + 1)
        off_the_edge = bool(right) and all(phrase.left > self.edge + NARROWEST * self.size for phrase in right)
        return off_the_edge and (not left or self.page.in_margin(left[0]))

    def _is_footer(self, number: int) -> bool:
        """A last line in the margin, or the heading of what follows the columns."""
        first, *others = self.bands[number].phrases
        if number == len(self.bands) - 1:
            return self.page.in_margin(first) and not first.text[0].islower()
        return not others and first.left < self.edge and first.text[0].isupper()

    def _is_table_row(self, number: int) -> bool:
        left, right = self.sides(number, number + 1)
        short = any(all(phrase.width < NARROWEST * self.size for phrase in side) for side in (left, right))
        return bool(left and right) and short and all(self.edge - phrase.right > 3 * self.size for phrase in left)

    def _is_apart(self, number: int) -> bool:
        """From the band above it."""
        return self.bands[number - 1].bottom - self.bands[number].top > PARAGRAPH_GAP * self.size

    def _is_ruled(self, bottom: float, top: float) -> bool:
        return self.page.is_ruled_between(bottom, top, self.edge - 3 * self.size, self.edge + self.size)

    def _both(self) -> tuple[list[Phrase], list[Phrase]]:
        return self.sides(self.start, self.stop)
