"""Which letters a line strikes out, and which belong to a link."""

import bisect
from collections import defaultdict
from collections.abc import Callable

from emdr2_hf.data.documents.pdf.layout import Box, Run

_LOWEST, _HIGHEST = 0.17, 0.55  # of the type's size above the baseline, where a line strikes through
_OVERHANG = 1.5  # of the type's size; a line that reaches further past the runs belongs to a chart or a table


def marked(
    runs: list[Run], letters: Callable[[Run], list[Run]], lines: list[Box], marks: list[tuple[Box, str]]
) -> list[Run]:
    """`marks` are links with their targets, and strikes with none. A run that has a mark is split into letters."""
    by_height = sorted(runs, key=lambda run: run.base)
    largest = max((run.size for run in runs), default=0)

    def touched(box: Box) -> list[Run]:
        first = bisect.bisect_left(by_height, box.bottom - _HIGHEST * largest, key=lambda run: run.base)
        last = bisect.bisect_right(by_height, box.top, key=lambda run: run.base)
        return [run for run in by_height[first:last] if _touches(box, run)]

    strikes = [(line, "") for line in lines if _fits(line, touched(line))]
    own: dict[Run, list[tuple[Box, str]]] = defaultdict(list)
    for box, target in [*marks, *strikes]:
        for run in touched(box):
            own[run].append((box, target))
    found = []
    for run in runs:
        found.extend(_mark(letters(run), own[run]) if run in own else [run])
    return found


def _touches(box: Box, run: Run) -> bool:
    level = run.base + _LOWEST * run.size <= box.top and box.bottom <= run.base + _HIGHEST * run.size
    return level and box.left < run.right and run.left < box.right


def _fits(line: Box, runs: list[Run]) -> bool:
    starts = any(run.left - _OVERHANG * run.size < line.left for run in runs)
    return starts and any(line.right < run.right + _OVERHANG * run.size for run in runs)


def _mark(letters: list[Run], marks: list[tuple[Box, str]]) -> list[Run]:
    for letter in letters:
        targets = [target for box, target in marks if box.left <= (letter.left + letter.right) / 2 <= box.right]
        letter.struck = "" in targets
        letter.target = max(targets, default="")
    return letters
