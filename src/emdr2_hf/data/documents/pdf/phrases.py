"""Runs as phrases, by their places. Distances are given as shares of the type's size."""

import math
from collections import defaultdict
from itertools import pairwise

from emdr2_hf.data.documents.pdf.layout import GUTTER, Phrase, Run, body_size, runs_right_to_left
from emdr2_hf.data.documents.pdf.spans import Span, plain

_SPACE = 0.15  # the least gap between runs
_RAISED = 0.2  # the least by which a superscript stands higher
_STRIP = 8  # points; lines are looked up by strips of this height


def phrases_of(runs: list[Run]) -> list[Phrase]:
    """They come in the order of drawing. Going from left to right, each joins the line that ends just before it."""
    _raise_initials(runs)
    returns = [(one, other) for one, other in pairwise(runs) if _is_line_feed(one, other)]
    ends, starts = {one for one, _ in returns}, {other for _, other in returns}
    lines: list[_Line] = []
    strips: dict[int, list[_Line]] = defaultdict(list)
    for run in sorted(runs, key=lambda run: run.left):
        strip = int(run.base // _STRIP)
        near = []
        for line in strips[strip - 1] + strips[strip] + strips[strip + 1]:
            last = line.runs[-1]
            other_cell = (last in ends or run in starts) and not (last.is_field or run.is_field)
            if line.takes(run, _SPACE if other_cell else GUTTER):
                near.append(line)
        if near:
            line = min(near, key=lambda line: abs(line.anchor.base - run.base))
            strips[int(line.anchor.base // _STRIP)].remove(line)
            line.add(run)
        else:
            line = _Line(run)
            lines.append(line)
        strips[int(line.anchor.base // _STRIP)].append(line)
    return [line.phrase() for line in lines]


def _is_line_feed(one: Run, other: Run) -> bool:
    return other.left < one.right and 0.9 * one.size < one.base - other.base < 2 * one.size


def _raise_initials(runs: list[Run]) -> None:
    """A paragraph's large first letter stands on a lower line than the rest of its word."""
    for letter, rest in pairwise(runs):
        large = letter.size > 2 * rest.size and len(letter.text) == 1 and letter.text.isupper()
        if large and letter.base + rest.size < rest.base < letter.top and abs(rest.left - letter.right) < rest.size:
            letter.base, letter.size, letter.right = rest.base, rest.size, rest.left
            rest.after_space = rest.after_space and rest.order != letter.end


class _Line:
    def __init__(self, run: Run) -> None:
        self.runs, self.right = [run], run.right
        self.anchor = run  # the last run that is neither raised nor lowered

    def takes(self, run: Run, widest_gap: float) -> bool:
        anchor = self.anchor
        if run.left - self.right > widest_gap * max(run.size, anchor.size):
            return False
        small, large = sorted((run.size, anchor.size))
        return abs(run.base - anchor.base) <= min(0.6 * large, 0.9 * small)

    def add(self, run: Run) -> None:
        self.runs.append(run)
        self.right = max(self.right, run.right)
        level = abs(run.base - self.anchor.base) < 0.1 * run.size
        if not run.is_field and (level or run.size > 1.05 * self.anchor.size or self.anchor.is_field):
            self.anchor = run

    def phrase(self) -> Phrase:
        runs, left = self.runs, self.runs[0].left
        if runs_right_to_left(runs):  # PDFium has put them in the order of reading
            runs = sorted(runs, key=lambda run: run.order)
        spans = _spans(runs)
        size = body_size(runs)
        order = min(run.order for run in runs)
        is_field = runs[0].is_field
        return Phrase(plain(spans), left, self.right, self.anchor.base, size, runs[0].angle, order, spans, is_field)


def _spans(runs: list[Run]) -> list[Span]:
    spans: list[Span] = []
    level = runs[1] if len(runs) > 1 and runs[0].size < 0.95 * runs[1].size else runs[0]
    for before, run in zip([None, *runs], runs, strict=False):
        rise = (run.base - level.base) / level.size
        smaller = run.size < 0.95 * level.size
        distance = (run.left - before.right) / level.size if before else math.inf
        tucked_in = distance < -0.25 and run.text.isalpha()  # as in a logo
        typed_in = run.is_field or level.is_field or (before is not None and distance > 3 * _SPACE)
        raised = rise > _RAISED and (smaller or distance < _SPACE) and not (tucked_in or typed_in)
        lowered = rise < -0.1 and (smaller or distance < _SPACE)
        if not raised and not lowered:
            level = run
        gap = _gap(before, run, raised and not spans[-1].raised) if before else ""
        span = Span(gap + run.text, raised, run.struck, run.target)
        if spans and spans[-1][1:] == span[1:]:
            spans[-1] = Span(spans[-1].text + span.text, *span[1:])
        else:
            spans.append(span)
    return spans


def _gap(before: Run, run: Run, rises: bool) -> str:
    size = max(before.size, run.size)
    distance = max(run.left - before.right, before.left - run.right) / size
    if before.is_field or run.is_field:
        return " "
    if rises:
        return " " if distance > _SPACE else ""
    if before.text[-1].isdigit() and run.text[0].isdigit():
        apart = abs(before.base - run.base) > 0.1 * size or not -0.3 < distance < _SPACE
        if apart or before.struck != run.struck:
            return " "
    if run.order == before.end:
        return " " if distance > 3 * _SPACE else ""
    spaced = run.order == before.end + 1 and run.after_space
    return " " if spaced or distance > _SPACE else ""
