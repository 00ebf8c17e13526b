"""A region as lines, row by row. A cell of several lines is read to its end before the next cell."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from emdr2_hf.data.documents.pdf import spans
from emdr2_hf.data.documents.pdf.layout import Page, Phrase, rows, runs_right_to_left
from emdr2_hf.data.documents.pdf.prose import runs_on
from emdr2_hf.data.documents.pdf.spans import Span

_TALLEST_CELL = 8  # lines; more are a paragraph with a note beside it
_LEADING = 1.6  # of the type's size, the most from one line of a cell to the next


@dataclass
class Line:
    spans: list[Span]
    text: str
    size: float
    base: float
    has_cells: bool


def lines_of(region: list[Phrase], page: Page) -> Iterator[Line]:
    for cells in _table_rows(_cells(region, page)):
        phrases = [phrase for cell in cells for phrase in cell]
        if len(cells) == len(phrases):
            for row in rows(phrases):
                yield _line([[phrase] for phrase in (row[::-1] if runs_right_to_left(row) else row)])
        elif len(cells) > 1 and max(map(len, cells)) <= _TALLEST_CELL:
            yield _line(cells)
        else:
            yield from (_line([[phrase]]) for phrase in phrases)


def _cells(region: list[Phrase], page: Page) -> list[list[Phrase]]:
    """Lines that are drawn one under the other are a cell, unless rows begin beside them."""
    stacks: list[list[Phrase]] = []
    for phrase in sorted(region, key=lambda phrase: phrase.order):
        if stacks and _is_next_line(stacks[-1][-1], phrase, page):
            stacks[-1].append(phrase)
        else:
            stacks.append([phrase])
    starts = [phrase for stack in stacks for phrase in (stack[:1] if _is_wrapped(stack) else stack)]
    cells = []
    for stack in stacks:
        if len(stack) > 1 and _is_one_cell(stack, starts):
            cells.append(stack)
        else:
            cells.extend([phrase] for phrase in stack)
    return cells


def _is_next_line(above: Phrase, below: Phrase, page: Page) -> bool:
    under = below.left < above.right and above.left < below.right
    close = 0.6 * below.size < above.base - below.base < _LEADING * below.size
    if not under or not close or below.is_field:
        return False
    return not page.is_ruled_between(below.top, above.bottom, above.left - 2, above.right + 2)


def _is_wrapped(stack: list[Phrase]) -> bool:
    return 3 * sum(runs_on(above, below) for above, below in pairwise(stack)) >= len(stack) - 1


def _is_one_cell(stack: list[Phrase], starts: list[Phrase]) -> bool:
    own, top, bottom = set(stack), stack[0].top, stack[-1].bottom
    beside = [other for other in starts if bottom < other.base < top and other not in own]
    if any(other.is_field for other in beside):
        return False
    if _is_wrapped(stack):
        return _begin_no_rows(beside)
    return len(rows(beside)) <= 1 and not any(phrase.text.endswith(":") for phrase in stack)


def _begin_no_rows(beside: list[Phrase]) -> bool:
    """Whether none stands under another."""
    by_edge = sorted(beside, key=lambda phrase: phrase.left)
    return not any(other.left < one.right for one, other in pairwise(by_edge))


def _table_rows(cells: list[list[Phrase]]) -> list[list[list[Phrase]]]:
    """From the top down, the cells that stand beside each other. Those of a row come in the order of drawing."""
    found: list[list[list[Phrase]]] = []
    bottom = float("inf")
    for cell in sorted(cells, key=lambda cell: -cell[0].base):
        if cell[0].base < bottom:
            found.append([])
        found[-1].append(cell)
        bottom = min(bottom, cell[-1].base - 0.6 * cell[-1].size)
    return [sorted(row, key=lambda cell: cell[0].order) for row in found]


def _line(cells: list[list[Phrase]]) -> Line:
    joined: list[Span] = []
    for first, *others in cells:
        joined += spans.after(" " if joined else "", first.spans)
        for phrase in others:
            spans.append(joined, " ", phrase.spans)
    first = cells[0][0]
    longest = max((cell[0] for cell in cells), key=lambda phrase: len(phrase.text))
    return Line(joined, spans.plain(joined), min(first.size, longest.size), first.base, len(cells) > 1)
