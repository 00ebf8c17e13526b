"""A region as lines, row by row. A cell of several lines is read to its end before the next cell."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

from emdr2_hf.data.documents.pdf import spans
from emdr2_hf.data.documents.pdf.layout import Page, Phrase, rows, runs_right_to_left
from emdr2_hf.data.documents.pdf.prose import NARROWEST, TALLEST_CELL, runs_on
from emdr2_hf.data.documents.pdf.spans import Span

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
    bands = _bands(_stacks(region, page))
    tall = [band for band in bands if sum(len(stack) > 1 for stack in band) > 1]
    second_cells = Counter(round(band[1][0].left) for band in tall)
    above: list[Phrase] = []
    for band in bands:
        phrases = [phrase for stack in band for phrase in stack]
        if len(band) == len(phrases) or len(band) == 1 or _holds_rows(band, second_cells):
            for row in rows(phrases):
                row = _with_empty_cells(row, above)
                above = row
                yield _line([[phrase] for phrase in (row[::-1] if runs_right_to_left(row) else row)])
        elif max(map(len, band)) <= TALLEST_CELL:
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
    return level and (len(others) >= TALLEST_CELL or any(line.right > phrase.left for line in others))


def _begins_a_row(stacks: list[_Stack], phrase: Phrase) -> bool:
    """Whether it reaches back under the cell before the last."""
    if len(stacks) < 2:
        return False
    before, last = stacks[-2][-1], stacks[-1][-1]
    return abs(before.base - last.base) < 0.6 * last.size and phrase.left < before.right <= last.left


def _is_next_line(above: Phrase, below: Phrase, page: Page) -> bool:
    under = below.left < above.right and above.left < below.right
    close = 0.6 * below.size < above.base - below.base < _LEADING * below.size
    if not under or not close or below.is_field:
        return False
    return not page.is_ruled_between(below.top, above.bottom, above.left - 2, above.right + 2)


def _bands(stacks: list[_Stack]) -> list[list[_Stack]]:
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
    aligned = len(rows(phrase for stack in band for phrase in stack)) == height
    return aligned and not all(map(_is_wrapped, tallest))


def _stand_side_by_side(band: list[_Stack]) -> bool:
    """Whether none begins under another."""
    starts = sorted((stack[0] for stack in band), key=lambda phrase: phrase.left)
    return all(other.left - one.left > one.size for one, other in pairwise(starts))


def _is_paragraph(stack: _Stack) -> bool:
    return len(stack) > 1 and stack[0].width > NARROWEST * stack[0].size and _is_wrapped(stack)


def _is_wrapped(stack: _Stack) -> bool:
    return 3 * sum(runs_on(above, below) for above, below in pairwise(stack)) >= len(stack) - 1


def _line(cells: list[_Stack]) -> Line:
    joined: list[Span] = []
    for first, *others in cells:
        joined += spans.after(" " if joined else "", first.spans)
        for phrase in others:
            spans.append(joined, " ", phrase.spans)
    first = cells[0][0]
    longest = max((cell[0] for cell in cells), key=lambda phrase: len(phrase.text))
    return Line(joined, spans.plain(joined), min(first.size, longest.size), first.base, len(cells) > 1)
