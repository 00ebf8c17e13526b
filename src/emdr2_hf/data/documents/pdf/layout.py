"""What stands on a page, and where. Lengths are in points, and heights grow upwards."""

import bisect
import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import regex

from emdr2_hf.data import writing
from emdr2_hf.data.writing import raised

# Text that is raised, struck out or linked in places, and its Markdown.


HYPHEN = "\ufffe"  # PDFium's mark for a hyphen at a line's end
_BROKEN_WORD = re.compile(rf"\b(\w+){HYPHEN}(\w+)")
_HYPHENATED = {"well", "self", "non", "cross", "half"}


class Span(NamedTuple):
    text: str  # with the white space before it
    raised: bool = False
    struck: bool = False
    target: str = ""


def plain_text(spans: list[Span]) -> str:
    return "".join(span.text for span in spans)


def with_gap(gap: str, spans: list[Span]) -> list[Span]:
    return [spans[0]._replace(text=gap + spans[0].text), *spans[1:]]


def append_spans(spans: list[Span], gap: str, following: list[Span]) -> None:
    """A word that is broken at the end of `spans` goes on without the gap."""
    if spans and re.search(rf"\w[-{HYPHEN}]$", spans[-1].text[-2:]) and following[0].text[0].isalpha():
        spans[-1] = spans[-1]._replace(text=spans[-1].text[:-1] + HYPHEN)
        gap = ""
    spans.extend(with_gap(gap if spans else "", following))


def cut_spans(spans: list[Span], offset: int) -> tuple[list[Span], list[Span]]:
    head = []
    tail = []
    for span in spans:
        if offset > 0:
            head.append(span._replace(text=span.text[:offset]))
        if offset < len(span.text):
            tail.append(span._replace(text=span.text[max(offset, 0) :]))
        offset -= len(span.text)
    return head, tail


def paragraph_markdown(spans: list[Span]) -> str:
    if not any(span.target for span in spans):
        return writing.fenced(_marked(spans).strip())
    lines = [line.strip() for line in inline_markdown(spans).split("\n")]
    # What would begin a list, or underline a heading.
    lines = [re.sub(r"^(\d+(?=[.)])|(?=[-+=:]))", r"\1\\", line) for line in lines if line]
    return "\\\n".join(lines) + "\n\n"


def inline_markdown(spans: list[Span]) -> str:
    """As inline Markdown, with a line for each line."""
    pieces = []
    for target, group in groupby(spans, lambda span: span.target):
        gap, words = _gap_and_words(_marked(list(group)))
        if target:
            pieces.append(gap + writing.link(writing.escaped(words), target))
        else:
            pieces.append(gap + "\n".join(map(writing.escaped, words.split("\n"))))
    return "".join(pieces)


def _marked(spans: list[Span]) -> str:
    """With `^` before what is raised, and `~~` around what is struck out."""
    pieces = []
    for struck, group in groupby(spans, lambda span: span.struck):
        gap, words = _gap_and_words(_with_carets(list(group)))
        pieces.append(f"{gap}~~{words}~~" if struck else gap + words)
    return "".join(pieces)


def _with_carets(spans: list[Span]) -> str:
    pieces = []
    for is_raised, group in groupby(spans, lambda span: span.raised):
        gap, words = _gap_and_words(plain_text(list(group)))
        pieces.append(gap + (raised(words) if is_raised else words))
    return "".join(pieces)


def _gap_and_words(text: str) -> tuple[str, str]:
    words = text.lstrip()
    return text[: len(text) - len(words)], words


def unbroken(text: str) -> str:
    """A hyphen at a line's end goes, unless the word has it elsewhere, or is of a kind that has one."""
    known = set(re.findall(r"\b\w+-\w+", text.lower()))

    def word(found: re.Match[str]) -> str:
        first, second = found.groups()
        own = f"{first}-{second}".lower() in known or first.lower() in _HYPHENATED
        own = own or not (first[-1].isalpha() and second[0].islower())
        return f"{first}-{second}" if own else first + second

    return _BROKEN_WORD.sub(word, text).replace(HYPHEN, "-")


# Boxes, the text in them, and the page.


UNREADABLE = "\ufffd"
GUTTER = 0.75  # of the type's size, the least gap between columns
_MARGIN = 0.12  # of the page's height, where running headers and footers stand
_RIGHT_TO_LEFT = regex.compile(r"[\p{Hebrew}\p{Arabic}]")


class Box(NamedTuple):
    left: float
    bottom: float
    right: float
    top: float

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def height(self) -> float:
        return self.top - self.bottom

    @property
    def area(self) -> float:
        return self.width * self.height

    def overlaps(self, other: "Box") -> bool:
        return (
            self.left < other.right and other.left < self.right and self.bottom < other.top and other.bottom < self.top
        )

    def holds(self, other: "Box") -> bool:
        return (
            self.left <= other.left
            and other.right <= self.right
            and self.bottom <= other.bottom
            and other.top <= self.top
        )

    def turned(self, angle: int) -> "Box":
        """As it lies for a reader of text that runs at this angle."""
        if not angle:
            return self
        return box_around(turned(x, y, angle) for x in (self.left, self.right) for y in (self.bottom, self.top))


def turned(x: float, y: float, angle: int) -> tuple[float, float]:
    if not angle:
        return x, y
    cos, sin = math.cos(math.radians(angle)), math.sin(math.radians(angle))
    return x * cos + y * sin, y * cos - x * sin


def box_around(points: Iterable[tuple[float, float]]) -> Box:
    xs, ys = zip(*points, strict=True)
    return Box(min(xs), min(ys), max(xs), max(ys))


@dataclass(slots=True, eq=False)
class Text:
    """Text on one baseline. Its place is given as on a page that is turned by `angle`, so that it is upright."""

    text: str
    left: float
    right: float
    base: float
    size: float
    angle: int
    order: int  # of drawing

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def top(self) -> float:
        return self.base + 0.75 * self.size

    @property
    def bottom(self) -> float:
        return self.base - 0.15 * self.size


@dataclass(slots=True, eq=False)
class DrawnRun(Text):
    """Characters that one text object draws side by side. Their `order` is the index of the first."""

    end: int = -1  # the index after its last character
    after_space: bool = True
    struck: bool = False
    target: str = ""  # of a link
    is_field: bool = False


@dataclass(slots=True, eq=False)
class Phrase(Text):
    """Words with no wide gap between them: a line of a column, or of a table's cell."""

    spans: list[Span]
    is_field: bool


@dataclass
class Page:
    box: Box
    angle: int  # of most of its text
    phrases: list[Phrase]
    rules: list[Box]  # level lines and the edges of shapes and pictures, from the foot up, as turned by `angle`
    has_drawings: bool
    is_picture: bool

    def in_margin(self, text: Text) -> bool:
        box = self.box.turned(text.angle)
        return not _MARGIN < (text.base + 0.3 * text.size - box.bottom) / (box.height or 1) < 1 - _MARGIN

    def is_ruled_between(self, bottom: float, top: float, left: float, right: float) -> bool:
        """Whether a rule at such a height reaches from `left` to `right`."""
        first = bisect.bisect_left(self.rules, bottom, key=lambda rule: rule.top)
        last = bisect.bisect_right(self.rules, top, key=lambda rule: rule.top)
        return any(rule.left <= left and right <= rule.right for rule in self.rules[first:last])


def body_size(texts: Iterable[Text]) -> float:
    """The size that most characters have."""
    sizes = Counter[float]()
    for text in texts:
        sizes[round(text.size, 1)] += len(text.text)
    return max(sizes, key=sizes.__getitem__, default=10)


def runs_right_to_left(texts: Iterable[Text]) -> bool:
    joined = "".join(text.text for text in texts)
    return not joined.isascii() and 2 * len(_RIGHT_TO_LEFT.findall(joined)) > sum(map(str.isalpha, joined))


def rows_by_baseline(phrases: Iterable[Phrase]) -> list[list[Phrase]]:
    """From the top down, the groups that stand on about one baseline, each from left to right."""
    found: list[list[Phrase]] = []
    for phrase in sorted(phrases, key=lambda phrase: -phrase.base):
        if not found or found[-1][0].base - phrase.base > 0.6 * min(phrase.size, found[-1][0].size):
            found.append([])
        found[-1].append(phrase)
    return [sorted(row, key=lambda phrase: phrase.left) for row in found]
