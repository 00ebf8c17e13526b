"""Scorers add terms to a passage's score. Each term has a weight, which training learns."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from emdr2_hf.errors import InputError
from emdr2_hf.outputs import Passage
from emdr2_hf.registry import Registry


@dataclass(frozen=True, kw_only=True)
class ScorerInput:
    """One question, and the candidates that dense search and BM25 have found for it."""

    question: str
    _passages: Callable[[], list[Passage]]
    _sentence_scores: Callable[[], Any]

    @functools.cached_property
    def passages(self) -> list[Passage]:
        """The candidates, each with its `id`, `title`, `text` and `metadata`."""
        return self._passages()

    def best_sentence_scores(self) -> Any:
        """For each candidate, the BM25 score of its best sentence, among all the sentences of the corpus."""
        return self._sentence_scores()


@dataclass(frozen=True)
class Scorer:
    """A function that gives each candidate a number, higher for a better one; and the weight that it starts with."""

    function: Callable[[ScorerInput], Any]
    weight: float = 1.0

    def __post_init__(self) -> None:
        if not (isinstance(self.weight, int | float) and 0 < self.weight < math.inf):
            raise InputError(
                f"A scorer's weight must be above 0, not {self.weight!r}. For a penalty, negate the score."
            )


scorers: Registry[Scorer] = Registry("scorer", "scorers", Scorer)


@scorers.register("sentence_bm25")
def best_sentence(batch: ScorerInput) -> Any:
    """Favours a passage that has the question's words together, in one sentence."""
    return batch.best_sentence_scores()
