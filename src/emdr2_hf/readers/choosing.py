"""Choosing an answer among the candidates that readers propose, or declining to."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from emdr2_hf.core.errors import InputError
from emdr2_hf.core.outputs import Answer, Passage, candidates_of, declined, document_of
from emdr2_hf.core.settings import OpenQASettings, require_setting

# Answers that readers propose, and the learned scores that say how likely each is to be right.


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


# Choosing one of a question's candidates, and noticing where another source says otherwise.


_SENTENCE_LEAD = 0.05  # by how much its sentence must be the likelier to be right, to be given in place of a phrase
_SURE_PHRASE = 0.75  # the confidence from which a phrase, a yes or a no needs no sentence
SAME_STANDING = {"relevance": 3.0, "margin": 5.0}  # how far a rival's signals may be below the leader's


@dataclass(frozen=True)
class Choice:
    """The best of a question's `candidates`, the best short one, and other documents' that say otherwise."""

    leader: Candidate
    phrase: Candidate
    rivals: list[Candidate]
    candidates: Sequence[Candidate]


def choose(candidates: Sequence[Candidate], scores: Scores) -> Choice:
    """Each gets a confidence where a score applies to it. The first candidate is the one to fall back on."""
    rated = [_with_confidence(candidate, scores) for candidate in candidates]
    eligible = [candidate for candidate in rated if candidate.answer.confidence is not None] or rated[:1]
    if any(map(_is_sure_phrase, eligible)):
        eligible = [candidate for candidate in eligible if candidate.role != SENTENCE]
    ranked = sorted(eligible, key=_standing, reverse=True)
    leader, *rivals = _with_rivals(ranked)
    short = [candidate for candidate in [leader, *ranked] if candidate.role in (PHRASE, VERDICT, WRITTEN)]
    return Choice(leader, short[0] if short else leader, rivals, candidates)


def cite(choice: Choice) -> Answer:
    """The leader's answer, and each rival's beside it, with the quotes that were found for them while reading."""
    return replace(
        choice.leader.answer,
        phrase=choice.phrase.answer.text,
        alternatives=[replace(rival.answer, phrase=None) for rival in choice.rivals],
        _candidates=tuple(choice.candidates),
    )


def _is_sure_phrase(candidate: Candidate) -> bool:
    return candidate.role == PHRASE and (candidate.answer.confidence or 0) >= _SURE_PHRASE


def short_answer(answer: Answer) -> str | None:
    """What EM and F1 score: the phrase, or else a reader's yes or no, even one that is not shown."""
    verdicts = [candidate.answer.text for candidate in candidates_of(answer) if candidate.role == VERDICT]
    return verdicts[0] if verdicts and answer.text is not None else answer.phrase


def _with_confidence(candidate: Candidate, scores: Scores) -> Candidate:
    score = scores.get(candidate.role)
    if score is None or not score.applies_to(candidate.signals):
        return candidate
    confidence = 0.0 if candidate.answer.text is None else score.probability(candidate.signals)
    return replace(candidate, answer=replace(candidate.answer, confidence=confidence))


def _standing(candidate: Candidate) -> tuple[int, float]:
    """The form that the question needs comes first, and within it the likeliest answer."""
    role = candidate.role
    confidence = candidate.answer.confidence or 0.0
    if role == VERDICT and confidence >= _SURE_PHRASE:
        return 2, confidence
    if role in (PHRASE, SENTENCE, WRITTEN):
        return 0, confidence - _SENTENCE_LEAD * (role == SENTENCE)
    return 1, confidence


def _with_rivals(ranked: list[Candidate]) -> list[Candidate]:
    """The leader, and the best different answer of each other document that is as good a source."""
    sources = [ranked[0]]
    for document in dict.fromkeys(map(_document, ranked)):
        own = [c for c in ranked if _document(c) == document and c.role == ranked[0].role]
        if own and all(_contradicts(own[0], other) for other in sources):
            sources.append(own[0])
    # A year or a product in the question picks the file that is named so.
    return [one for one in sources if not any(one.in_file_name < other.in_file_name for other in sources)]


def _contradicts(rival: Candidate, leader: Candidate) -> bool:
    ours = _source(leader)
    theirs = _source(rival)
    if ours is None or theirs is None or _document(rival) == _document(leader):
        return False
    if not (leader.in_text and rival.in_text >= leader.in_text):
        return False
    if any(rival.signals.get(name, 0) < leader.signals.get(name, 0) - gap for name, gap in SAME_STANDING.items()):
        return False
    said = _words(leader)
    other = _words(rival)
    if said in other or other in said:
        return False
    # Any two sentences differ, so longer answers are rivals only in versions of one text.
    return (rival.role == PHRASE and rival.signals.get("margin", 0) > 0) or _are_versions(ours, theirs)


def _words(candidate: Candidate) -> str:
    """Each between spaces, and with its signs, so that "5 mg" is no part of "0.5 mg"."""
    words = (word.strip(".,;:()") for word in (candidate.answer.text or "").casefold().split())
    return f" {' '.join(word for word in words if word not in ('a', 'an', 'the'))} "


def _are_versions(first: Passage, second: Passage) -> bool:
    """Whether their titles differ at most in a year or another number."""
    ours, theirs = (re.findall(r"[^\W\d]+", passage.title) for passage in (first, second))
    return bool(ours) and ours == theirs


def _source(candidate: Candidate) -> Passage | None:
    answer = candidate.answer
    return next((p for p in answer.passages if answer.evidence and p.id == answer.evidence[0].passage_id), None)


def _document(candidate: Candidate) -> object:
    source = _source(candidate)
    return source and document_of(source)


UNCHECKED: dict[str, Any] = {"min_confidence": 0, "min_relevance": -math.inf}  # keywords of `answer`


@dataclass(frozen=True)
class Thresholds:
    """One that cannot be applied is an error, so that no answer passes unchecked."""

    min_score: float | None = None
    min_confidence: float | None = None
    min_relevance: float | None = None

    @classmethod
    def of(cls, config: OpenQASettings, **given: float | None) -> Self:
        """The model's own, but for those that are given."""
        values = {}
        for threshold in fields(cls):
            name = threshold.name
            values[name] = getattr(config, name) if given.get(name) is None else given[name]
            require_setting(name, values[name])
        return cls(**values)

    def require_confidence(self, cause: str) -> None:
        if self.min_confidence:
            raise InputError(f"min_confidence needs a confidence, but {cause}. To do without, give min_confidence=0.")

    def declines(self, answer: Answer) -> bool:
        return (
            _is_below(answer.score, self.min_score)
            or _is_below(answer.confidence, self.min_confidence)
            or _is_below(answer.relevance, self.min_relevance)
        )

    def applied(self, answer: Answer) -> Answer:
        """The answer, or else its passages without it."""
        if answer.confidence is None:
            self.require_confidence("the model has not retrieved these passages itself")
        if self.min_score not in (None, -math.inf) and math.isnan(answer.score):
            raise InputError("min_score needs the answer's log-probability, which this reader does not give.")
        if self.min_relevance not in (None, -math.inf) and answer.relevance is None:
            raise InputError("min_relevance needs retrieved passages. To do without, give min_relevance=-math.inf.")
        return declined(answer) if self.declines(answer) else answer


def _is_below(value: float | None, threshold: float | None) -> bool:
    return value is not None and threshold is not None and value < threshold
