"""The order in which a reader takes the boxes on a slide."""

from collections.abc import Callable, Hashable
from itertools import pairwise
from typing import NamedTuple

_SLACK = 0.1  # of its width or height, by which a box may overlap its neighbour
_MOST_BOXES = 500  # more than this make a drawing, which is read from the top down


class Span(NamedTuple):
    start: float
    end: float

    def core(self) -> "Span":
        slack = _SLACK * (self.end - self.start)
        return Span(self.start + slack, self.end - slack)

    def beginning(self) -> "Span":
        return Span(self.start, self.start + (self.end - self.start) / 4)


class Box(NamedTuple):
    across: Span
    down: Span
    html: str
    look: tuple[Hashable, ...]  # traits that tell a heading from its text, and a label from its value


def in_reading_order(boxes: list[Box]) -> list[Box]:
    """Cuts the slide along its empty strips, again and again."""
    boxes = sorted(boxes, key=lambda box: (box.down.start, box.across.start))
    if len(boxes) < 2 or len(boxes) > _MOST_BOXES:
        return boxes
    ordered = []
    for part in _parts(boxes):
        ordered += in_reading_order(part)
    return ordered


def _parts(boxes: list[Box]) -> list[list[Box]]:
    rows, columns = _rows(boxes), _columns(boxes)
    if len(rows) == 1 and len(columns) == 1:  # they overlap
        return [boxes[:1], boxes[1:]]
    if len(rows) == 1:  # a box is often far taller than its text, and then only the tops show a grid
        rows = _rows(boxes, Span.beginning)
        if len(rows) == 1 or any(len(row) != len(columns) for row in rows):
            return columns
    if len(columns) == 1:
        return _with_columns_whole(rows)
    return columns if _reads_downwards(rows, columns) else rows


def _with_columns_whole(rows: list[list[Box]]) -> list[list[Box]]:
    """Between the boxes that span the slide, rows that form columns stay together."""
    parts = [rows[0]]
    for row in rows[1:]:
        if len(_columns(parts[-1])) > 1 and len(_columns(parts[-1] + row)) > 1:
            parts[-1] = parts[-1] + row
        else:
            parts.append(row)
    return parts


def _reads_downwards(rows: list[list[Box]], columns: list[list[Box]]) -> bool:
    """Headings over their texts differ down a column, and labels beside their values differ along a row."""
    if all(len(row) == 1 for row in rows):
        return False
    along, down = _variety(rows), _variety(columns)
    if along != down:
        return down > along
    return _gap(columns, lambda box: box.across) >= _gap(rows, lambda box: box.down)


def _variety(lines: list[list[Box]]) -> float:
    """In how many traits a box differs from the next of its line, on average."""
    differences = []
    for line in lines:
        for box, following in pairwise(line):
            differences.append(sum(one != other for one, other in zip(box.look, following.look, strict=True)))
    return sum(differences) / max(len(differences), 1)


def _gap(lines: list[list[Box]], span: Callable[[Box], Span]) -> float:
    """The narrowest between two lines."""
    starts = [min(span(box).start for box in line) for line in lines[1:]]
    ends = [max(span(box).end for box in line) for line in lines[:-1]]
    return min(start - end for start, end in zip(starts, ends, strict=True))


def _rows(boxes: list[Box], span: Callable[[Span], Span] = Span.core) -> list[list[Box]]:
    return [sorted(row, key=lambda box: box.across) for row in _strips(boxes, lambda box: span(box.down))]


def _columns(boxes: list[Box]) -> list[list[Box]]:
    columns = _strips(boxes, lambda box: box.across.core())
    return [sorted(column, key=lambda box: box.down) for column in columns]


def _strips(boxes: list[Box], span: Callable[[Box], Span]) -> list[list[Box]]:
    strips: list[list[Box]] = []
    end = float("-inf")
    for box in sorted(boxes, key=span):
        if span(box).start > end:
            strips.append([])
        strips[-1].append(box)
        end = max(end, span(box).end)
    return strips
