"""What stands on a page, and where. Lengths are in points, and heights grow upwards."""

import bisect
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import regex

from emdr2_hf.data.documents.pdf.spans import Span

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
        return around(turned(x, y, angle) for x in (self.left, self.right) for y in (self.bottom, self.top))


def turned(x: float, y: float, angle: int) -> tuple[float, float]:
    if not angle:
        return x, y
    cos, sin = math.cos(math.radians(angle)), math.sin(math.radians(angle))
    return x * cos + y * sin, y * cos - x * sin


def around(points: Iterable[tuple[float, float]]) -> Box:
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
class Run(Text):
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


def rows(phrases: Iterable[Phrase]) -> list[list[Phrase]]:
    """From the top down, the groups that stand on about one baseline, each from left to right."""
    found: list[list[Phrase]] = []
    for phrase in sorted(phrases, key=lambda phrase: -phrase.base):
        if not found or found[-1][0].base - phrase.base > 0.6 * min(phrase.size, found[-1][0].size):
            found.append([])
        found[-1].append(phrase)
    return [sorted(row, key=lambda phrase: phrase.left) for row in found]
