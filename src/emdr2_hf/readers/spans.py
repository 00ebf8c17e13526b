"""The probabilities that an extractive reader gives to spans, when it answers and when it learns."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor
from torch.nn import functional

from emdr2_hf.data.splitting import Span
from emdr2_hf.metrics.text import is_yes_or_no
from emdr2_hf.processing.inputs import Example
from emdr2_hf.processing.tokens import Tokens
from emdr2_hf.readers.citing import find_offsets, whole_value
from emdr2_hf.readers.views import View

# What an extractive reader makes of one passage: a margin for every span of its text.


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
        pieces = pieces[inside]
        relative = (logits - logits[no_answer])[inside]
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


# What an extractive reader is taught: each window of a question's passages, with the spans that spell an answer.


@dataclass(frozen=True)
class ViewedPassage:
    """A passage's text, the view of it that the reader gets, and the tokens of each of the view's windows."""

    text: str
    view: View
    windows: list[Tokens]


def taught_windows(example: Example, passages: list[ViewedPassage]) -> list[list[Tokens]]:
    """For each passage. An example without an answer is unanswerable, and all its windows teach that.

    If it has one that no passage holds, a passage may give it in other words, so nothing is taught.
    """
    given = [] if example.answer is None else [example.answer, *example.accepted]
    answers = [answer for answer in given if not is_yes_or_no(answer)]
    taught = [_with_targets(passage, answers) for passage in passages]
    if given and not any(map(_has_a_target, taught)):
        return [[] for _ in passages]
    return taught


def _with_targets(passage: ViewedPassage, answers: list[str]) -> list[Tokens]:
    """None if the passage has the answer only where the reader cannot mark it, as in a row that it is not shown."""
    spans = sorted({span for answer in answers for span in find_offsets(answer, passage.text)})
    windows = []
    for tokens in passage.windows:
        length = len(tokens["input_ids"])
        window = Window.of(passage.view, np.zeros((length, 2)), tokens["offsets"], 0)
        marked = [window.positions[ends] for ends in map(window.ends_of, spans) if ends]
        firsts, lasts = np.unique(np.array(marked, int).reshape(-1, 2), axis=0)[:length].T
        targets = {"in_text": np.isin(np.arange(length), window.positions), "firsts": firsts, "lasts": lasts}
        windows.append({name: ids for name, ids in tokens.items() if name != "offsets"} | targets)
    return windows if _has_a_target(windows) or not spans else []


def _has_a_target(windows: list[Tokens]) -> bool:
    return any(len(window["firsts"]) for window in windows)


# What an extractive reader learns from: the probability of the spans that spell an answer.
#
# A span's probability is that of its first token times that of its last. Each is a softmax over the tokens of the text
# and "no answer", whose logit is taken as 0, so that the tokens of different windows can share one softmax.


_IMPOSSIBLE = -1e9  # with -inf, a sum over nothing would have no gradient


@dataclass(frozen=True)
class SpanLikelihoods:
    """What the span reader makes of a batch's right answers."""

    alone: Tensor  # log p(answer | question, one passage), [questions, K]; 0 for a question that is not `found`
    found: Tensor  # whether any passage has the answer, [questions]
    losses: Tensor  # the reader's own, [questions]


def span_likelihoods(logits: Tensor, in_text: Tensor, firsts: Tensor, lasts: Tensor) -> SpanLikelihoods:
    """`logits` are [questions, K, windows, tokens, 2], for the first and the last token, less those of no answer.

    `in_text` marks the tokens that an answer may have. `firsts` and `lasts` list each window's right spans, and then 0.
    """
    logits = logits.masked_fill(~in_text[..., None], _IMPOSSIBLE)
    margins = logits[..., 0].gather(-1, firsts) + logits[..., 1].gather(-1, lasts)
    right = margins.masked_fill(firsts == 0, _IMPOSSIBLE).logsumexp(-1)
    has_answer = (firsts > 0).any(-1)
    found = has_answer.flatten(1).any(-1)

    # Each window alone.
    log_totals = _log_total(logits)
    alone = (right - log_totals).amax(-1).clamp(min=LOWEST_MARGIN) * found[:, None]

    # All the passages together, so that the right spans must also beat those of the other passages.
    together = right.flatten(1).logsumexp(-1) - _log_total(logits.flatten(1, 3))
    answer_losses = -together.where(found, 0.0)

    # A window without the answer teaches "no answer", whose log-probability is -log_total.
    lacks_answer = in_text.any(-1) & ~has_answer
    no_answer_losses = (log_totals * lacks_answer).sum((1, 2)) / lacks_answer.sum((1, 2)).clamp(min=1)
    return SpanLikelihoods(alone, found, answer_losses + no_answer_losses)


def _log_total(logits: Tensor) -> Tensor:
    """For [..., tokens, 2], what a span's margin is reduced by to give its log-probability."""
    return functional.softplus(logits.logsumexp(-2)).sum(-1)
