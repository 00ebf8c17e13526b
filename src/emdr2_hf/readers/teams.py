"""Who reads, and how much: one reader alone, or a span reader with a second reader beside it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from emdr2_hf.core.outputs import NO_PASSAGE, RERANKER_TERM, Answer, Passage, document_of, is_reranked
from emdr2_hf.index.bm25 import Analysis
from emdr2_hf.index.corpus import Corpus
from emdr2_hf.metrics.text import is_yes_or_no
from emdr2_hf.processing.inputs import Example
from emdr2_hf.readers.base import Reader, Reading, readings_of
from emdr2_hf.readers.choosing import (
    DECIDING_SENTENCE,
    PHRASE,
    SAME_STANDING,
    SENTENCE,
    UNSUPPORTED,
    VERDICT,
    WRITTEN,
    Candidate,
    Scores,
    choose,
    cite,
)
from emdr2_hf.readers.citing import grounded, written_signals
from emdr2_hf.readers.extracts import Extracts
from emdr2_hf.readers.language import is_foreign
from emdr2_hf.readers.questions import form_of
from emdr2_hf.readers.spans import SpanScores

# How much of a question's passages needs reading, for a model that stops early.
#
# docs/performance.md has what these rules save and cost.


_OFF_TOPIC_RELEVANCE = -8.0  # the re-ranker's logit
_OFF_TOPIC_KEYWORDS = 0.5  # a share of the question's, since another re-ranker may have another scale
# A passage is read unless its log p(passage | question) is too far behind the first one's.
_FURTHEST_BEHIND = 5.0
_UNBEATABLE_MARGIN = 12.0  # a span with this margin needs no rival
_MARGIN_FOR_EACH_STEP_BEHIND = 3.0
_DOUBTFUL_CONFIDENCE = (0.25, 0.55)


def is_off_topic(unread: Extracts) -> bool:
    """Whether the re-ranker and the keywords agree that no passage is about the question."""
    if not unread.relevance or max(unread.relevance) >= _OFF_TOPIC_RELEVANCE:
        return False
    most_shared = max(map(unread.share_in_passage, range(len(unread.relevance))))
    return most_shared < _OFF_TOPIC_KEYWORDS


def passages_needed(first: Extracts) -> int:
    """How many of the passages to read in all, now that the first has been read."""
    others = range(1, len(first.example.passages))
    needed = [number for number in others if _could_win(first, number) or _could_contradict(first, number)]
    return max(needed, default=0) + 1


def is_in_doubt(extracts: Extracts, scores: Scores) -> bool:
    """Whether the best phrase is so near the line that a second reader's opinion could move it across."""
    lowest, highest = _DOUBTFUL_CONFIDENCE
    phrases = extracts.phrases(None)
    return bool(phrases) and lowest < (choose(phrases, scores).leader.answer.confidence or 0.0) < highest


def _could_win(first: Extracts, number: int) -> bool:
    behind = first.log_priors[0] - first.log_priors[number]
    doubt = (_UNBEATABLE_MARGIN - first.best_margin) / _MARGIN_FOR_EACH_STEP_BEHIND
    return behind <= min(max(doubt, 0.0), _FURTHEST_BEHIND)


def _could_contradict(first: Extracts, number: int) -> bool:
    """Whether it is another document that would be as good a source, so that its answer must be shown too."""
    passages = first.example.passages
    if document_of(passages[number]) == document_of(passages[0]):
        return False
    if first.relevance and first.relevance[number] < first.relevance[0] - SAME_STANDING["relevance"]:
        return False
    return first.keywords_beside_best_span() <= first.keywords_in_passage(number)


# Who reads: one reader alone, or a span reader with a second reader beside it. A team proposes candidates.


Relevance = Callable[[str, list[Passage]], list[float]]  # a re-ranker's logits for a question's passages


class Team(Protocol):
    def propose(self, examples: list[Example], **options: Any) -> list[list[Candidate]]:
        """At least one candidate for each example. The `options` go to the reader that writes."""


@dataclass(frozen=True)
class OneReader:
    """What the reader says is the answer. `on_cut` is told of the passages whose ends had no room."""

    reader: Reader
    analysis: Analysis
    on_cut: Callable[[Sequence[Passage]], None]

    def propose(self, examples: list[Example], **options: Any) -> list[list[Candidate]]:
        found = []
        for example, reading in zip(examples, readings_of(self.reader, examples, **options), strict=True):
            answer = grounded(reading, example, self.analysis)
            found.append([Candidate(WRITTEN, answer, written_signals(example.question, answer, self.analysis))])
            self.on_cut(reading.cut)
        return found


@dataclass(frozen=True)
class Extractor:
    """A span reader, and what its candidates are judged with."""

    span_scores: Callable[[list[Example], list[range]], list[list[SpanScores]]]
    relevance: Relevance | None
    analysis: Analysis
    corpus: Corpus | None
    language: str | None
    stops_early: bool

    def read(self, examples: list[Example]) -> list[Extracts]:
        """Closed-book questions, and those in a language that it does not know, get no span scores."""
        found = [Extracts(example, [], self._relevance(example), self.analysis, self.corpus) for example in examples]
        if not self.stops_early:
            return self._read_on(found, [len(own.example.passages) if self._can_read(own) else 0 for own in found])
        found = self._read_on(found, [1 if self._can_read(extracts) else 0 for extracts in found])
        return self._read_on(found, [passages_needed(extracts) if extracts.spans else 0 for extracts in found])

    def candidates(self, extracts: Extracts, written: Reading | None = None) -> list[Candidate]:
        """Phrases, which a caller can always ask for, and the answers in the form that the question needs."""
        example = extracts.example
        if not extracts.spans:
            sentences = extracts.keyword_sentences()
            if sentences and self.is_off_topic(extracts):
                return [_nothing(example, sentences[0].answer)]
            return sentences or [_nothing(example)]
        phrases = extracts.phrases(written)
        form = form_of(example.question)
        if form == "steps":
            return phrases + extracts.sections()
        role = DECIDING_SENTENCE if form == "yes_no" else SENTENCE
        return self._with_own_relevance(example, phrases + extracts.sentences(role, phrases)) or [_nothing(example)]

    def _can_read(self, extracts: Extracts) -> bool:
        if extracts.example.passages[0] is NO_PASSAGE:
            return False
        return not (self._is_foreign(extracts.example) or self.is_off_topic(extracts))

    def _is_foreign(self, example: Example) -> bool:
        return is_foreign(example.question, example.passages[0].text, self.language)

    def is_off_topic(self, extracts: Extracts) -> bool:
        """The re-ranker's opinion of another language counts for nothing."""
        return self.stops_early and is_off_topic(extracts) and not self._is_foreign(extracts.example)

    def _read_on(self, found: list[Extracts], counts: list[int]) -> list[Extracts]:
        """Read each question's passages up to so many. All the passages that a question has say how to spell it."""
        unread = [range(len(extracts.spans), count) for extracts, count in zip(found, counts, strict=True)]
        further = self.span_scores([extracts.example for extracts in found], unread)
        return [replace(extracts, spans=extracts.spans + new) for extracts, new in zip(found, further, strict=True)]

    def _relevance(self, example: Example) -> list[float]:
        """Passages that were not re-ranked, such as those that the caller has given, are now."""
        lacking = [passage for passage in example.passages if not is_reranked(passage)]
        if lacking and (self.relevance is None or example.passages[0] is NO_PASSAGE):
            return []
        new = iter(self.relevance(example.question, lacking) if lacking and self.relevance else ())
        return [passage.scores[RERANKER_TERM] if is_reranked(passage) else next(new) for passage in example.passages]

    def _with_own_relevance(self, example: Example, candidates: list[Candidate]) -> list[Candidate]:
        """With the re-ranker's opinion of each one's sentence alone."""
        if self.relevance is None or not candidates:
            return candidates
        passages = {passage.id: passage for passage in example.passages}
        quotes = list(dict.fromkeys(candidate.answer.evidence[0] for candidate in candidates))
        sentences = [replace(passages[quote.passage_id], text=quote.text) for quote in quotes]
        logits = dict(zip(quotes, self.relevance(example.question, sentences), strict=True))
        best = max(logits.values())
        rated = []
        for candidate in candidates:
            logit = logits[candidate.answer.evidence[0]]
            signals = {"sentence_relevance": logit, "sentence_lead": -math.log1p(best - logit)}
            rated.append(replace(candidate, signals=candidate.signals | signals))
        return rated


@dataclass(frozen=True)
class TwoReaders:
    """Both propose. With `close_calls`, the second reads only where the first one's best margin is in that range."""

    first: Extractor
    second: Reader
    close_calls: Sequence[float] | None
    paraphrases: bool
    starting_scores: Scores

    def propose(self, examples: list[Example], **options: Any) -> list[list[Candidate]]:
        extracts = self.first.read(examples)
        asked = [n for n, own in enumerate(extracts) if options or self._needs_second(own)]
        readings = readings_of(self.second, [_as_far_as_read(extracts[n]) for n in asked], **options) if asked else []
        written = {n: _for_all_passages(reading, examples[n]) for n, reading in zip(asked, readings, strict=True)}
        return [self._candidates(own, written.get(n)) for n, own in enumerate(extracts)]

    def _needs_second(self, extracts: Extracts) -> bool:
        if extracts.example.passages[0] is NO_PASSAGE:
            return True
        if self.close_calls is None:
            return not self.first.is_off_topic(extracts)
        lowest, highest = self.close_calls
        if form_of(extracts.example.question) != "fact" or not lowest < extracts.best_margin < highest:
            return False
        return not self.first.stops_early or is_in_doubt(extracts, self.starting_scores)

    def _candidates(self, extracts: Extracts, written: Reading | None) -> list[Candidate]:
        example, analysis = extracts.example, self.first.analysis
        if written is None or not written.text:
            return self.first.candidates(extracts, written)
        if example.passages[0] is NO_PASSAGE:
            return [_nothing(example, grounded(written, example, analysis))]
        if is_yes_or_no(written.text):
            signals = {"sureness": written.sureness, "relevance": max(extracts.relevance, default=0.0)}
            verdict = Candidate(VERDICT, grounded(written, example, analysis), signals)
            return self.first.candidates(extracts) + ([verdict] if form_of(example.question) == "yes_no" else [])
        found = self.first.candidates(extracts, written)
        if self.paraphrases and extracts.spans and extracts.place_of(written.text) is None:
            found += _paraphrase(grounded(written, example, analysis), written.sureness, found)
        return found


@dataclass(frozen=True)
class Witnessed:
    """A language model answers in its own words. The span reader's answer says how far to trust them."""

    witness: Extractor
    reader: Reader
    scores: Scores

    def propose(self, examples: list[Example], **options: Any) -> list[list[Candidate]]:
        readings = readings_of(self.reader, examples, **options)
        return list(map(self._candidates, self.witness.read(examples), readings))

    def _candidates(self, extracts: Extracts, reading: Reading) -> list[Candidate]:
        example, analysis = extracts.example, self.witness.analysis
        own = self.witness.candidates(extracts)
        checked = cite(choose(own, self.scores))
        answer = grounded(reading, example, analysis, in_sources_words=True)
        said, expected = map(set, analysis.terms([answer.text or "", checked.phrase or ""]))
        overlap = len(said & expected) / max(1, min(len(said), len(expected)))
        is_fact = form_of(example.question) == "fact"
        confidence = min(max(checked.confidence or 0.0, 1e-3), 1 - 1e-3)
        signals = {
            "support": math.log(confidence / (1 - confidence)),
            "agreement": overlap - 1 if is_fact else 0.0,
            UNSUPPORTED: math.log2(1 + len(answer.unsupported)),
        }
        if answer.text and is_yes_or_no(answer.text):
            return [*own, Candidate(VERDICT, answer, signals)]
        return [Candidate(WRITTEN, answer, signals)]


def _as_far_as_read(extracts: Extracts) -> Example:
    example = extracts.example
    return replace(example, passages=example.passages[: len(extracts.spans)] or example.passages)


def _for_all_passages(reading: Reading, example: Example) -> Reading:
    """The passages that the reader did not get have no share in its answer."""
    if not reading.reliance or reading.read is not None:
        return reading
    unread = len(example.passages) - len(reading.reliance)
    return replace(reading, reliance=[*reading.reliance, *[0.0] * unread])


def _paraphrase(answer: Answer, sureness: float, others: list[Candidate]) -> list[Candidate]:
    """A reader's own words as a phrase, with the signals that need no span, unless they hold a fact of their own."""
    if answer.unsupported or not answer.evidence:
        return []
    shared = {name: others[0].signals[name] for name in ("relevance", "in_passage") if name in others[0].signals}
    return [Candidate(PHRASE, answer, shared | {"agreement": 1.0, "sure_agreement": sureness, "marked": 0.0})]


def _nothing(example: Example, answer: Answer | None = None) -> Candidate:
    """What stands where no passage gives a candidate. Its confidence is 0."""
    read = [passage for passage in example.passages if passage is not NO_PASSAGE]
    return Candidate("", replace(answer or Answer(text=None, score=-math.inf, passages=read), confidence=0.0), {})
