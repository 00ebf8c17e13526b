"""Answers that readers propose, and the learned scores that say how likely each is to be right."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from emdr2_hf.errors import InputError
from emdr2_hf.outputs import Answer

# The roles of candidates. Saved models name these and the signals, so a name never changes its meaning.
PHRASE = "phrase"
SENTENCE = "sentence"  # the one around a phrase
DECIDING_SENTENCE = "deciding_sentence"  # for a yes/no question
KEYWORD_SENTENCE = "keyword_sentence"  # in a language that the readers do not know
SECTION = "section"
VERDICT = "verdict"  # a bare yes or no, which has a score only once a calibration has shown its worth
WRITTEN = "written"

UNSUPPORTED = "unsupported"  # the signal of facts that no passage holds
Signals = dict[str, float]


@dataclass(frozen=True)
class Candidate:
    """The score of its `role` rates its `signals`. The last two are the question's keywords that its source has."""

    role: str
    answer: Answer
    signals: Signals
    in_text: frozenset[int] = frozenset()
    in_file_name: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Score:
    """A logistic regression. A signal that an answer lacks counts with its `typical` value."""

    weights: dict[str, float]
    bias: float
    typical: dict[str, float] = field(default_factory=dict)

    def applies_to(self, signals: Signals) -> bool:
        return all(name in signals or name in self.typical for name in self.weights)

    def logit(self, signals: Signals) -> float:
        values = self.typical | signals
        return self.bias + math.fsum(weight * values[name] for name, weight in self.weights.items())

    def probability(self, signals: Signals) -> float:
        return 0.5 + 0.5 * math.tanh(self.logit(signals) / 2)


Scores = dict[str, Score]  # by role

# A rule and no fit, since language models differ too much: free text is as likely to be right as the model's own
# answer, less so if the two differ, and hardly at all with a number, a name or an address that no passage holds.
FREE_TEXT = Score({"support": 1.0, "agreement": 1.5, UNSUPPORTED: -6.0}, 0.0)


def read_scores(saved: Mapping[str, Any], owner: str) -> Scores:
    """From the plain values that a config holds."""
    try:
        scores = {role: Score(**values) for role, values in saved["scores"].items()}
        for score in scores.values():
            score.probability(dict.fromkeys(score.weights, 0.0))
    except (TypeError, AttributeError, KeyError) as error:
        raise InputError(f"The {owner} in this model's config is damaged: {error}") from None
    return scores
