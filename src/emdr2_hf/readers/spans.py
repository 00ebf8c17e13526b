"""What an extractive reader makes of one passage: a margin for every span of its text."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from emdr2_hf.data.sentences import Span
from emdr2_hf.readers.grounding import whole_value
from emdr2_hf.readers.views import View

LOWEST_MARGIN = -20.0  # of a span that the reader did not see
_MARGIN_OF_A_LOOK_UP = 12.0  # as for a plain fact in a plain sentence
_LONGEST = 40  # tokens
_LOOKED_AT = 200  # spans, among which the best different ones are found


@dataclass(frozen=True)
class Window:
    """The tokens of a passage that were read at once. Logits are relative to those of "no answer"."""

    start_logits: np.ndarray
    end_logits: np.ndarray
    offsets: np.ndarray  # [tokens, 2], in the passage's text
    pieces: np.ndarray  # the piece of the view that each token is in
    positions: np.ndarray  # of each token, in the reader's input

    @classmethod
    def of(cls, view: View, logits: np.ndarray, offsets: np.ndarray, no_answer: int) -> "Window":
        """`logits` and `offsets` are [tokens, 2], with offsets in the view. Tokens outside it have empty ones."""
        starts, ends, shifts = np.array([(piece.start, piece.end, piece.shift) for piece in view.pieces]).T
        pieces = np.searchsorted(starts, offsets[:, 1], "left") - 1
        inside = (pieces >= 0) & (offsets[:, 0] < ends[pieces]) & (offsets[:, 0] < offsets[:, 1])
        pieces, relative = pieces[inside], (logits - logits[no_answer])[inside]
        places = offsets[inside].clip(starts[pieces, None], ends[pieces, None]) + shifts[pieces, None]
        return cls(relative[:, 0], relative[:, 1], places, pieces, np.flatnonzero(inside))

    @cached_property
    def margins(self) -> np.ndarray:
        """[first token, last token]: a span's logit less that of no answer, or -inf where there is no such span."""
        lengths = np.arange(len(self.pieces))[None] - np.arange(len(self.pieces))[:, None]
        possible = (lengths >= 0) & (lengths < _LONGEST) & (self.pieces[None] == self.pieces[:, None])
        return np.where(possible, self.start_logits[:, None] + self.end_logits[None], -math.inf)

    @cached_property
    def log_total(self) -> float:
        """What a margin is reduced by to give a log-probability, among all the spans and no answer."""
        return float(sum(np.logaddexp.reduce(logits, initial=0.0) for logits in (self.start_logits, self.end_logits)))

    def tokens_in(self, span: Span) -> slice:
        overlapping = np.flatnonzero((self.offsets[:, 1] > span[0]) & (self.offsets[:, 0] < span[1]))
        return slice(overlapping[0], overlapping[-1] + 1) if len(overlapping) else slice(0, 0)

    def ends_of(self, span: Span) -> list[int] | None:
        """Its first and its last token, if the window has the whole span."""
        tokens = self.tokens_in(span)
        if not tokens.stop or self.offsets[tokens.start, 0] > span[0] or self.offsets[tokens.stop - 1, 1] < span[1]:
            return None
        return [tokens.start, tokens.stop - 1]

    def margin(self, span: Span) -> float:
        """-inf unless the window has the whole span."""
        ends = self.ends_of(span)
        return float(self.start_logits[ends[0]] + self.end_logits[ends[1]]) if ends else -math.inf


@dataclass(frozen=True)
class SpanScores:
    """A span that several windows have takes the best of their scores."""

    text: str
    windows: list[Window]
    looked_up: Span | None = None  # a cell that is the answer, whatever the reader makes of it

    def best(self, count: int) -> dict[Span, float]:
        """The best spans that do not overlap, as whole words with their signs, and their margins."""
        found = [(_MARGIN_OF_A_LOOK_UP, self.looked_up)] if self.looked_up else []
        for window in self.windows:
            flat = window.margins.ravel()
            places = np.argsort(-flat, kind="stable")[:_LOOKED_AT]
            for first, last in zip(*np.unravel_index(places, window.margins.shape), strict=True):
                span = int(window.offsets[first, 0]), int(window.offsets[last, 1])
                found.append((float(window.margins[first, last]), span))
        best: dict[Span, float] = {}
        for margin, span in sorted(found, reverse=True):
            if len(best) == count or margin == -math.inf:
                break
            start, end = whole_value(self.text, span)
            overlaps = any(start < last and first < end for first, last in best)
            if not overlaps and any(map(str.isalnum, self.text[start:end])):
                best[start, end] = margin
        return best

    def margin(self, span: Span) -> float:
        return max([LOWEST_MARGIN, *(window.margin(span) for window in self.windows)])

    def best_margin_in(self, span: Span) -> float:
        """Of the best answer within a part of the text, such as a sentence."""
        parts = (window.margins[window.tokens_in(span), window.tokens_in(span)] for window in self.windows)
        return float(max([LOWEST_MARGIN, *(part.max() for part in parts if part.size)]))

    def log_probability(self, spans: tuple[Span, ...]) -> float:
        """That the answer is one of these spans. It stays finite where there are none."""
        each = [max([-math.inf, *(w.margin(span) - w.log_total for w in self.windows)]) for span in spans]
        return float(np.clip(np.logaddexp.reduce([-math.inf, *each]), LOWEST_MARGIN, 0.0))
