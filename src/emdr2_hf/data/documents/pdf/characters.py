"""A page's characters, joined into runs as they are drawn, and into phrases as they stand."""

import ctypes
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import Any

from pypdfium2 import raw

from emdr2_hf.data.documents.pdf.layout import (
    GUTTER,
    HYPHEN,
    UNREADABLE,
    Box,
    DrawnRun,
    Phrase,
    Span,
    body_size,
    plain_text,
    runs_right_to_left,
    turned,
)

_WORD = re.compile("[^ \t\r\n\xa0\u2000-\u200b\u3000\x02]+\x02?|\x02")  # PDFium gives a line's last hyphen as \x02
_LETTER = re.compile("[^ ][\udc00-\udfff]?")
_NO_CHARACTER = re.compile("[\x00-\x1f\x7f-\x9f]")
_WIDEST_SPACE = 1.5  # of the type's size, as in a narrow justified column
_SAMPLES = 25  # characters that tell which way a page's text runs
_ANGLE_STEP = 15  # degrees; a scan's lines are a little askew, and count as level


class Characters:
    """In the order of drawing, with the spaces and line ends that PDFium adds."""

    def __init__(self, page: Any) -> None:
        self._x = ctypes.c_double()
        self._y = ctypes.c_double()
        self._rect = raw.FS_RECTF()
        self._sides = [ctypes.c_double() for _ in range(4)]
        self._styles: dict[bytes, tuple[float, int]] = {}
        self._load(page)
        count = self._owner.count_chars()
        samples = [n for n in range(0, count, count // _SAMPLES + 1) if not raw.FPDFText_IsGenerated(self._handle, n)]
        self.angle: int = statistics.mode([self._size_and_angle(n)[1] for n in samples] or [page.get_rotation()])
        if self.angle != page.get_rotation() and self.angle % 90 == 0:  # PDFium finds lines only in upright text
            page.set_rotation(self.angle)
            self._load(page)
        codes = [raw.FPDFText_GetUnicode(self._handle, n) for n in range(self._owner.count_chars())]
        self._text = "".join([chr(code) if code <= 0x10FFFF else UNREADABLE for code in codes])

    def runs(self) -> Iterator[tuple[DrawnRun, bytes]]:
        """Each with the address of its text object. A run ends at a wide gap, and at a blank to be filled in."""
        run = None
        owner = b""
        for start, end, address in self._pieces():
            if run and address == owner and self._extend(run, start, end):
                continue
            if run:
                yield self._finished(run), owner
            run = self._run(start, end, address)
            owner = address
        if run:
            yield self._finished(run), owner

    def words(self, run: DrawnRun) -> list[DrawnRun]:
        return self._split(run, _WORD) if " " in run.text else [run]

    def letters(self, run: DrawnRun) -> list[DrawnRun]:
        return self._split(run, _LETTER)

    def ink(self, index: int) -> Box:
        """The tight box of a character, on the page as it is not turned."""
        left, right, bottom, top = self._sides
        raw.FPDFText_GetCharBox(self._handle, index, left, right, bottom, top)
        return Box(left.value, bottom.value, right.value, top.value)

    def take_in_space(self, word: DrawnRun) -> None:
        """OCR stretches a word together with the space after it over the word's picture."""
        if self._text[word.end : word.end + 1] == " " and not raw.FPDFText_IsGenerated(self._handle, word.end):
            word.right = max(word.right, self._room(word.end).turned(word.angle).right)

    def has_own_font(self, word: DrawnRun) -> bool:
        font = raw.FPDFTextObj_GetFont(raw.FPDFText_GetTextObject(self._handle, word.order))
        return bool(raw.FPDFFont_GetIsEmbedded(font))

    def _load(self, page: Any) -> None:
        self._owner = page.get_textpage()
        self._handle = self._owner.raw

    def _address(self, index: int) -> bytes:
        return bytes(raw.FPDFText_GetTextObject(self._handle, index))

    def _pieces(self) -> Iterator[tuple[int, int, bytes]]:
        """Where each word begins and ends. One that several text objects draw comes in pieces."""
        last = b""
        for found in _WORD.finditer(self._text):
            start, end = found.span()
            before = last
            last = self._address(end - 1)
            if last == before or end - start == 1 or last == self._address(start):
                yield start, end, last
                continue
            for address, group in groupby(range(start, end), self._address):
                indices = list(group)
                yield indices[0], indices[-1] + 1, address

    def _split(self, run: DrawnRun, pattern: re.Pattern[str]) -> list[DrawnRun]:
        address = self._address(run.order)
        parts = pattern.finditer(self._text, run.order, run.end)
        return [self._finished(self._run(*part.span(), address)) for part in parts]

    def _run(self, start: int, end: int, address: bytes) -> DrawnRun:
        if address not in self._styles:
            self._styles[address] = self._size_and_angle(start)
        size, angle = self._styles[address]
        raw.FPDFText_GetCharOrigin(self._handle, start, self._x, self._y)
        left, base = turned(self._x.value, self._y.value, angle)
        last = self._room(end - 1).turned(angle)
        right = last.right
        if last.left < left and end - start > 1:  # it is written from right to left
            left, right = last.left, self._room(start).turned(angle).right
        return DrawnRun("", left, right, base, size, angle, start, end, self._text[start - 1] in " \xa0")

    def _extend(self, run: DrawnRun, start: int, end: int) -> bool:
        """By the next word, if that is level and follows after one ordinary space."""
        if run.angle or self._text[run.end : start] != " " or self._text[start] in "_.":
            return False
        raw.FPDFText_GetCharOrigin(self._handle, start, self._x, self._y)
        if self._text[run.end - 1] == "_" or not 0 <= self._x.value - run.right < _WIDEST_SPACE * run.size:
            return False
        raw.FPDFText_GetLooseCharBox(self._handle, end - 1, self._rect)
        run.right = self._rect.right
        run.end = end
        return True

    def _finished(self, run: DrawnRun) -> DrawnRun:
        run.text = self._text[run.order : run.end]
        if not run.text.isprintable():
            text = run.text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
            run.text = _NO_CHARACTER.sub(UNREADABLE, re.sub("[\x02\xad]$", HYPHEN, text))
        return run

    def _room(self, index: int) -> Box:
        rect = self._rect
        raw.FPDFText_GetLooseCharBox(self._handle, index, rect)
        return Box(rect.left, rect.bottom, rect.right, rect.top)

    def _size_and_angle(self, index: int) -> tuple[float, int]:
        matrix = raw.FS_MATRIX()
        raw.FPDFText_GetMatrix(self._handle, index, matrix)
        stated = raw.FPDFText_GetFontSize(self._handle, index)
        degrees = math.degrees(math.atan2(matrix.b * stated, matrix.a * stated))
        angle = _ANGLE_STEP * round(degrees / _ANGLE_STEP) % 360
        size = abs(stated * (matrix.a * matrix.d - matrix.b * matrix.c)) / (math.hypot(matrix.a, matrix.b) or 1)
        if size < 2:  # a bitmap font may have any unit
            size = self._room(index).turned(angle).height
        return max(size, 1), angle


# Runs as phrases, by their places. Distances are given as shares of the type's size.


_SPACE = 0.15  # the least gap between runs
_RAISED = 0.2  # the least by which a superscript stands higher
_STRIP = 8  # points; lines are looked up by strips of this height


def phrases_of(runs: list[DrawnRun]) -> list[Phrase]:
    """They come in the order of drawing. Going from left to right, each joins the line that ends just before it."""
    _raise_initials(runs)
    returns = [(one, other) for one, other in pairwise(runs) if _is_line_feed(one, other)]
    ends = {one for one, _ in returns}
    starts = {other for _, other in returns}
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


def _is_line_feed(one: DrawnRun, other: DrawnRun) -> bool:
    return other.left < one.right and 0.9 * one.size < one.base - other.base < 2 * one.size


def _raise_initials(runs: list[DrawnRun]) -> None:
    """A paragraph's large first letter stands on a lower line than the rest of its word."""
    for letter, rest in pairwise(runs):
        large = letter.size > 2 * rest.size and len(letter.text) == 1 and letter.text.isupper()
        if large and letter.base + rest.size < rest.base < letter.top and abs(rest.left - letter.right) < rest.size:
            letter.base = rest.base
            letter.size = rest.size
            letter.right = rest.left
            rest.after_space = rest.after_space and rest.order != letter.end


class _Line:
    def __init__(self, run: DrawnRun) -> None:
        self.runs = [run]
        self.right = run.right
        self.anchor = run  # the last run that is neither raised nor lowered

    def takes(self, run: DrawnRun, widest_gap: float) -> bool:
        anchor = self.anchor
        if run.left - self.right > widest_gap * max(run.size, anchor.size):
            return False
        small, large = sorted((run.size, anchor.size))
        return abs(run.base - anchor.base) <= min(0.6 * large, 0.9 * small)

    def add(self, run: DrawnRun) -> None:
        self.runs.append(run)
        self.right = max(self.right, run.right)
        level = abs(run.base - self.anchor.base) < 0.1 * run.size
        if not run.is_field and (level or run.size > 1.05 * self.anchor.size or self.anchor.is_field):
            self.anchor = run

    def phrase(self) -> Phrase:
        runs = self.runs
        left = self.runs[0].left
        if runs_right_to_left(runs):  # PDFium has put them in the order of reading
            runs = sorted(runs, key=lambda run: run.order)
        spans = _spans(runs)
        size = body_size(runs)
        order = min(run.order for run in runs)
        is_field = runs[0].is_field
        return Phrase(
            plain_text(spans), left, self.right, self.anchor.base, size, runs[0].angle, order, spans, is_field
        )


def _spans(runs: list[DrawnRun]) -> list[Span]:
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


def _gap(before: DrawnRun, run: DrawnRun, rises: bool) -> str:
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
