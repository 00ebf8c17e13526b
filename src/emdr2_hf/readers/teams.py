"""Who reads: one reader alone, or a span reader with a second reader beside it. A team proposes candidates."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from emdr2_hf.index.corpus import Corpus
from emdr2_hf.index.keywords import Analysis
from emdr2_hf.metrics.text import is_yes_or_no
from emdr2_hf.outputs import NO_PASSAGE, Answer, Passage
from emdr2_hf.processing.batches import Example
from emdr2_hf.readers import scores
from emdr2_hf.readers.base import Reader, Reading, readings_of
from emdr2_hf.readers.choosing import choose
from emdr2_hf.readers.citing import cited, written_signals
from emdr2_hf.readers.extracts import Extracts
from emdr2_hf.readers.languages import is_foreign
from emdr2_hf.readers.questions import form_of
from emdr2_hf.readers.scores import Candidate, Scores
from emdr2_hf.readers.spans import SpanScores
from emdr2_hf.readers.stopping import is_in_doubt, is_off_topic, passages_needed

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
            answer = cited(reading, example, self.analysis)
            found.append([Candidate(scores.WRITTEN, answer, written_signals(example.question, answer, self.analysis))])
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
        readable = [self._can_read(extracts) for extracts in found]
        if not self.stops_early:
            return self._read_on(found, [len(e.passages) * can for e, can in zip(examples, readable, strict=True)])
        found = self._read_on(found, list(map(int, readable)))
        return self._read_on(found, [passages_needed(extracts) if extracts.spans else 0 for extracts in found])

    def candidates(self, extracts: Extracts, written: Reading | None = None) -> list[Candidate]:
        """Phrases, which a caller can always ask for, and the answers in the form that the question needs."""
        example = extracts.example
        if not extracts.spans:
            sentences = extracts.keyword_sentences()
            if sentences and self.is_off_topic(extracts):
                return [_nothing(example, sentences[0].answer)]
            return sentences or [_nothing(example)]
        phrases, form = extracts.phrases(written), form_of(example.question)
        if form == "steps":
            return phrases + extracts.sections()
        role = scores.DECIDING_SENTENCE if form == "yes_no" else scores.SENTENCE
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
        lacking = [passage for passage in example.passages if "reranker" not in passage.scores]
        if lacking and (self.relevance is None or example.passages[0] is NO_PASSAGE):
            return []
        new = iter(self.relevance(example.question, lacking) if lacking and self.relevance else ())
        return [p.scores["reranker"] if "reranker" in p.scores else next(new) for p in example.passages]

    def _with_own_relevance(self, example: Example, candidates: list[Candidate]) -> list[Candidate]:
        """With the re-ranker's opinion of each one's sentence alone."""
        if self.relevance is None or not candidates:
            return candidates
        passages = {passage.id: passage for passage in example.passages}
        quotes = list(dict.fromkeys(candidate.answer.evidence[0] for candidate in candidates))
        sentences = [replace(passages[quote.passage_id], text=quote.text) for quote in quotes]
        logits = dict(zip(quotes, self.relevance(example.question, sentences), strict=True))
        best = max(logits.values())
        return [
            replace(c, signals=c.signals | {"sentence_relevance": logit, "sentence_lead": -math.log1p(best - logit)})
            for c in candidates
            for logit in [logits[c.answer.evidence[0]]]
        ]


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
            return [_nothing(example, cited(written, example, analysis))]
        if is_yes_or_no(written.text):
            signals = {"sureness": written.sureness, "relevance": max(extracts.relevance, default=0.0)}
            verdict = Candidate(scores.VERDICT, cited(written, example, analysis), signals)
            return self.first.candidates(extracts) + ([verdict] if form_of(example.question) == "yes_no" else [])
        found = self.first.candidates(extracts, written)
        if self.paraphrases and extracts.spans and extracts.place_of(written.text) is None:
            found += _paraphrase(cited(written, example, analysis), written.sureness, found)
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
        checked = choose(own, self.scores)
        answer = cited(reading, example, analysis, in_sources_words=True)
        said, expected = map(set, analysis.terms([answer.text or "", checked.phrase or ""]))
        overlap = len(said & expected) / max(1, min(len(said), len(expected)))
        is_fact = form_of(example.question) == "fact"
        confidence = min(max(checked.confidence or 0.0, 1e-3), 1 - 1e-3)
        signals = {
            "support": math.log(confidence / (1 - confidence)),
            "agreement": overlap - 1 if is_fact else 0.0,
            scores.UNSUPPORTED: math.log2(1 + len(answer.unsupported)),
        }
        if answer.text and is_yes_or_no(answer.text):
            return [*own, Candidate(scores.VERDICT, answer, signals)]
        return [Candidate(scores.WRITTEN, answer, signals)]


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
    return [Candidate(scores.PHRASE, answer, shared | {"agreement": 1.0, "sure_agreement": sureness, "marked": 0.0})]


def _nothing(example: Example, answer: Answer | None = None) -> Candidate:
    """What stands where no passage gives a candidate. Its confidence is 0."""
    read = [passage for passage in example.passages if passage is not NO_PASSAGE]
    return Candidate("", replace(answer or Answer(text=None, score=-math.inf, passages=read), confidence=0.0), {})
