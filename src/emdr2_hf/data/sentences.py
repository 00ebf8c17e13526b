"""Finding sentences, and cutting prose at their ends."""

import bisect
import math
import re
from collections.abc import Callable, Iterator
from itertools import pairwise

import sentencex

Span = tuple[int, int]
Measure = Callable[[list[Span]], list[float]]  # the share of the room that each span of a text takes

# What stands before an item of a list: a bullet, or a label such as "3.", "b)", "(iv)" or "2.1".
ITEM_LABEL = r"(?:[-*+]|\(?(?:\d+|[A-Za-z]|[ivx]{2,5}|[IVX]{2,5})[.)]|\d+(?:\.\d+)+\.?)"
_FOOTNOTES = re.compile(r"(?: \[(?:footnote|endnote|\^\S{1,4}): (?:[^][]|\[[^][]*\])*+\])+")  # as readers write them
_TARGET = 0.85  # a margin, since parts of equal length do not have equal numbers of tokens


def sentence_spans(text: str, language: str = "en") -> list[Span]:
    unwrapped = re.sub(r"(?<!\n)\n(?!\n)", " ", text)  # one line break does not end a sentence
    ends = [found["end_index"] for found in sentencex.get_sentence_boundaries(language, unwrapped)]
    return trimmed(text, [0, *_past_footnotes(text, ends), len(text)])


def _past_footnotes(text: str, ends: list[int]) -> list[int]:
    """A note belongs to the sentence that has its mark."""
    kept = set(ends)
    for note in _FOOTNOTES.finditer(text):
        kept.difference_update(range(note.start(), note.end()))
        if re.search(r"[.!?\u3002][\"')\u201d]?$", text[max(0, note.start() - 2) : note.start()]):
            kept.add(note.end())
        else:
            kept.difference_update((note.end(), note.end() + 1))
    return sorted(kept)


def prose_parts(text: str, span: Span, share: float, measure: Measure) -> Iterator[tuple[Span, float]]:
    """Parts of about equal length that fit, with their shares. Cuts fall at sentence ends, at spaces, or anywhere."""
    piece = text[span[0] : span[1]]
    if share <= 1 or len(piece) == 1:
        yield span, share
        return
    ((first, last),) = trimmed(piece, [0, len(piece)])
    places = [start for start, _ in sentence_spans(piece)[1:]]
    places = places or [match.start() for match in re.finditer(r"(?<=\s)\S", piece) if match.start() > first]
    count = math.ceil(share / _TARGET)
    ideal = [first + (last - first) * n // count for n in range(1, count)]
    chosen = sorted({_nearest(places, place) for place in ideal} if places else set(ideal))
    spans = [(span[0] + start, span[0] + end) for start, end in trimmed(piece, [0, *chosen, len(piece)])]
    for part, part_share in zip(spans, measure(spans), strict=True):
        yield from prose_parts(text, part, part_share, measure)


def trimmed(text: str, cuts: list[int]) -> list[Span]:
    """The spans between cuts, without white space at their ends."""
    pieces = ((start, text[start:end]) for start, end in pairwise(cuts))
    return [(start + len(p) - len(p.lstrip()), start + len(p.rstrip())) for start, p in pieces if p.strip()]


def _nearest(places: list[int], place: int) -> int:
    after = bisect.bisect(places, place)
    return min(places[max(0, after - 1) : after + 1], key=lambda other: abs(other - place))
