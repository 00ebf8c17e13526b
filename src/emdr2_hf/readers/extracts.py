"""Candidates that are the source's own words: phrases, sentences and sections. A higher signal is a better sign."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import pairwise, zip_longest

import numpy as np

from emdr2_hf.core.outputs import Answer, Kind, Passage
from emdr2_hf.core.words import with_file_name
from emdr2_hf.data.splitting import ITEM_LABEL, Span
from emdr2_hf.index.bm25 import Analysis
from emdr2_hf.index.corpus import Corpus
from emdr2_hf.metrics.text import f1
from emdr2_hf.processing.inputs import Example
from emdr2_hf.readers.base import Reading
from emdr2_hf.readers.choosing import DECIDING_SENTENCE, KEYWORD_SENTENCE, PHRASE, SECTION, SENTENCE, Candidate, Signals
from emdr2_hf.readers.citing import codes_in, quote_of, sentences_of, source_spans
from emdr2_hf.readers.questions import asks_for_a_number, has_a_number, letters_shared, without_question_words
from emdr2_hf.readers.spans import SpanScores

# The whole list or section around a passage, which splitting may have cut into several.


_USUAL_WORDS = 250  # up to so many, a list gets the rest of its section around it
_LONGEST_LIST = 8  # passages
_ITEM = re.compile(rf"(?m)^ *{ITEM_LABEL} ")
_IN_A_LIST = re.compile(rf"{ITEM_LABEL} |  ")
Section = tuple[list[Passage], bool]  # its parts in order, and whether a list goes on beyond them


def sections_around(passage: Passage, corpus: Corpus | None) -> list[Section]:
    """What could answer "how do I": the text around the passage and, if it has no steps, the section's next ones."""
    runs = _whole_lists(corpus.section_of(passage) if corpus else [passage])
    own = next(number for number, run in enumerate(runs) if passage in run)
    found = [_grown(runs, own, passage)]
    later = [number for number in range(own + 1, len(runs)) if has_steps(joined_text(runs[number]))]
    if later and not has_steps(joined_text(found[0][0])):
        found.append(_grown(runs, later[0], runs[later[0]][0]))
    return found


def has_steps(text: str) -> bool:
    return len(_ITEM.findall(text)) > 1


def _whole_lists(parts: list[Passage]) -> list[list[Passage]]:
    """The parts in runs, between which no list is cut."""
    runs = [[parts[0]]]
    for before, after in pairwise(parts):
        if _is_one_list(before, after):
            runs[-1].append(after)
        else:
            runs.append([after])
    return runs


def _grown(runs: list[list[Passage]], place: int, needed: Passage) -> Section:
    """One run, with as many of those after it and then before it as fit."""
    chosen = runs[place]
    if len(chosen) > _LONGEST_LIST:
        first = max(0, chosen.index(needed) - _LONGEST_LIST + 1)
        return chosen[first : first + _LONGEST_LIST], True
    for run in runs[place + 1 :]:
        if _words(chosen + run) > _USUAL_WORDS:
            break
        chosen = chosen + run
    for run in reversed(runs[:place]):
        if _words(run + chosen) > _USUAL_WORDS:
            break
        chosen = run + chosen
    return chosen, False


def joined_text(parts: list[Passage]) -> str:
    """A part that opens a subsection follows its heading."""
    text = parts[0].text
    for before, after in pairwise(parts):
        heading = f"{after.title.rpartition(' > ')[2]}\n\n" if after.title != before.title else ""
        text += "\n" if _is_one_list(before, after) and not before.text.endswith(":") else "\n\n"
        text += heading + after.text
    return text


def _words(parts: list[Passage]) -> int:
    return len(joined_text(parts).split())


def _is_one_list(before: Passage, after: Passage) -> bool:
    """Whether the cut between them falls inside a list, or after the words that lead into one."""
    if before.title != after.title:
        return False
    if before.text.endswith(":"):
        return True
    if _IN_A_LIST.match(after.text):
        return bool(_IN_A_LIST.match(before.text.rpartition("\n")[2]))
    # A part begins without its indent, so only the gap in the document shows that an item goes on.
    return after.metadata["doc_start"] - before.metadata["doc_end"] > len("\n\n")


# The candidates and their signals.


_SPANS_OF_A_PASSAGE = 3
_PHRASES = 4
_SENTENCES = 5
_SECTIONS = 3
_LONGEST = {SENTENCE: 40, DECIDING_SENTENCE: 60}  # words
_KEYWORDS_WORTH = 15.0  # in a margin's units, of a sentence's having all the question's keywords
_FEWEST_WORDS = 3  # a sentence of fewer, such as "No.", is given with the next
_LOWEST_LOG_PRIOR = -8.0


@dataclass(frozen=True)
class Place:
    """A span of the question's passage of that number."""

    passage: int
    span: Span


@dataclass(frozen=True)
class Extracts:
    """What can be taken from one question's passages.

    `relevance` has an entry for each, if any. `spans` has one for each of the first passages that have been read.
    """

    example: Example
    spans: list[SpanScores]
    relevance: list[float]
    analysis: Analysis
    corpus: Corpus | None
    _known_keywords: dict[str, frozenset[int]] = field(default_factory=dict)

    @cached_property
    def margins(self) -> dict[Place, float]:
        """The span reader's proposals, the best first by their margin plus log p(passage | question)."""
        found = {
            Place(number, span): margin
            for number, passage in enumerate(self.spans)
            for span, margin in passage.best(_SPANS_OF_A_PASSAGE).items()
            if span == passage.looked_up or not self._only_repeats(passage.text[span[0] : span[1]])
        }
        ranked = sorted(found, key=lambda place: found[place] + self.log_priors[place.passage], reverse=True)
        leaders = list({place.passage: place for place in reversed(ranked)}.values())
        others = [place for place in ranked if place not in leaders]
        kept = [*sorted(leaders, key=ranked.index)[: _PHRASES - 2], *others][:_PHRASES]
        return {place: found[place] for place in sorted(kept, key=ranked.index)}

    @property
    def best_margin(self) -> float:
        return next(iter(self.margins.values()), -math.inf)

    def phrases(self, written: Reading | None) -> list[Candidate]:
        """Those of the span reader, and what the other reader has `written`, where a passage has its words."""
        margins = dict(self.margins)
        place = self.place_of(written.text or "") if written else None
        if place:
            margins.setdefault(place, self.spans[place.passage].margin(place.span))
        totals = {place: margin + self.log_priors[place.passage] for place, margin in margins.items()}
        return [self._phrase(place, margin, totals, written) for place, margin in margins.items()]

    def sentences(self, role: str, phrases: list[Candidate]) -> list[Candidate]:
        """The most promising ones. Each also has the signals of the first of the `phrases` that it holds."""

        def promise(place: Place) -> float:
            shared = self._share(self._keywords(self._text(place)))
            return self._margin_in(place) + self.log_priors[place.passage] + _KEYWORDS_WORTH * shared

        brief = [place for place in self._sentences() if len(self._text(place).split()) <= _LONGEST[role]]
        needs_one = role == DECIDING_SENTENCE and not brief
        found = []
        for place in sorted(self._sentences() if needs_one else brief, key=promise, reverse=True)[:_SENTENCES]:
            signals = self._span_signals(self._margin_in(place), self._text(place))
            candidate = self._candidate(role, "sentence", place, signals)
            held = next((phrase for phrase in phrases if phrase.answer.evidence == candidate.answer.evidence), None)
            inherited = {name: held.signals[name] for name in ("lead", "agreement") if held and name in held.signals}
            signals = {"lead": -1.0, "brevity": -math.log1p(len(self._text(place).split()))} | inherited
            found.append(replace(candidate, signals=candidate.signals | signals))
        return found

    def keyword_sentences(self) -> list[Candidate]:
        """They are judged by the question's runs of letters that they have, which needs no knowledge of a language."""
        shared = partial(letters_shared, self.example.question)
        found = []
        for place in self._sentences():
            passage = self.example.passages[place.passage]
            text = self._text(place)
            signals = {"letters": shared(text), "letters_with_title": shared(f"{passage.title} {text}")}
            signals["log_prior"] = self.log_priors[place.passage]
            found.append(replace(self._candidate(KEYWORD_SENTENCE, "sentence", place, {}), signals=signals))
        return sorted(found, key=lambda candidate: -candidate.signals["letters_with_title"])[:_SENTENCES]

    def sections(self) -> list[Candidate]:
        found = []
        read = range(len(self.spans))
        for number in sorted(read, key=self.log_priors.__getitem__, reverse=True)[:_SECTIONS]:
            passage = self.example.passages[number]
            place = Place(number, (0, len(passage.text)))
            signals = {"margin": self._margin_in(place), "in_title": self._share(self._keywords(passage.title))}
            candidate = self._candidate(SECTION, "section", place, signals)
            for parts, is_cut in sections_around(passage, self.corpus):
                answer = _with_parts(candidate.answer, parts, is_cut)
                shape = {"has_steps": float(has_steps(answer.text or "")), "retrieved": float(passage in parts)}
                found.append(replace(candidate, answer=answer, signals=candidate.signals | shape))
        return found

    def place_of(self, written: str) -> Place | None:
        """Of the places that have a written answer's words, the one that the span reader and the ranking like best."""
        places = [Place(n, span) for n, read in enumerate(self.spans) for span in source_spans(written, read.text)]
        return max(
            places, key=lambda p: self.spans[p.passage].margin(p.span) + self.log_priors[p.passage], default=None
        )

    def keywords_in_passage(self, number: int) -> frozenset[int]:
        """Those of the question that the passage, its title or its file's name has."""
        return self._asked & self._keywords(self._whole_text(number))

    def share_in_passage(self, number: int) -> float:
        return self._share(self.keywords_in_passage(number))

    def keywords_beside_best_span(self) -> frozenset[int]:
        """Those of the question that the best span's sentence or title has."""
        phrases = self.phrases(None)
        return phrases[0].in_text if phrases else self._asked

    def _whole_text(self, number: int) -> str:
        passage = self.example.passages[number]
        return f"{with_file_name(passage.title, passage.metadata.get('file'))} {passage.text}"

    def _phrase(self, place: Place, margin: float, totals: dict[Place, float], written: Reading | None) -> Candidate:
        text = self._text(place)
        others = {other: total for other, total in totals.items() if other != place}
        different = [total for other, total in others.items() if f1(self._text(other), text) < 0.5]
        signals = self._span_signals(margin, text) | {
            "lead": math.tanh((totals[place] - max(different, default=-math.inf)) / 5),
            "marked": float(place in self.margins),
        }
        if written is not None:
            agreement = f1(text, written.text) if written.text else 0.0
            signals |= {"agreement": agreement, "sure_agreement": agreement**2 * written.sureness}
        return self._candidate(PHRASE, "phrase", place, signals)

    def _candidate(self, role: str, kind: Kind, place: Place, own: Signals) -> Candidate:
        """Its signals are its `own` and those of its source."""
        passage = self.example.passages[place.passage]
        sentences = [place.span] if kind == "section" else sentences_of(passage.text, [place.span])
        start, end = next((span for span in sentences if span[1] > place.span[0]), place.span)
        quote = quote_of(passage, (min(start, place.span[0]), max(end, place.span[1])), holds_answer=True)
        read = [
            replace(other, reliance=float(number == place.passage), answer_offsets=(place.span,) * (other is passage))
            for number, other in enumerate(self.example.passages)
        ]
        score = self.log_priors[place.passage]
        score += self.spans[place.passage].log_probability((place.span,)) if kind == "phrase" else 0.0
        answer = Answer(text=self._text(place), kind=kind, score=score, passages=read, evidence=[quote])
        in_text = self._asked & self._keywords(f"{passage.title} {quote.text}")
        in_file_name = self._asked & self._keywords(with_file_name("", passage.metadata.get("file"))) - in_text
        signals = own | self._source_signals(place.passage)
        return Candidate(role, answer, signals, in_text, in_file_name)

    def _source_signals(self, number: int) -> Signals:
        whole = self._whole_text(number)
        signals = {
            "log_prior": self.log_priors[number],
            "prior": math.exp(self.log_priors[number]),
            "in_passage": self.share_in_passage(number),
            "has_codes": float(codes_in(self.example.question) <= codes_in(whole) | set(re.findall(r"\d+", whole))),
        }
        return signals | ({"relevance": self.relevance[number]} if self.relevance else {})

    def _sentences(self) -> Iterator[Place]:
        """Without the questions that a text asks itself, which answer nothing."""
        read = self.example.passages[: len(self.spans)] or self.example.passages
        for number, passage in enumerate(read):
            spans = sentences_of(passage.text)
            for (start, end), following in zip_longest(spans, spans[1:]):
                text = passage.text[start:end]
                needs_next = text.endswith(":") or (text.endswith(".") and len(text.split()) < _FEWEST_WORDS)
                if not text.endswith("?"):
                    yield Place(number, (start, following[1] if following and needs_next else end))

    def _span_signals(self, margin: float, text: str) -> Signals:
        lacks_number = asks_for_a_number(self.example.question) and not has_a_number(text)
        return {"margin": margin, "has_number": float(not lacks_number)}

    def _only_repeats(self, text: str) -> bool:
        """Whether it says nothing that the question has not, which then offers no choice of "A or B"."""
        words = self._keywords(text)
        return bool(words) and words <= self._asked and " or " not in self.example.question.lower()

    def _margin_in(self, place: Place) -> float:
        return self.spans[place.passage].best_margin_in(place.span)

    def _text(self, place: Place) -> str:
        return self.example.passages[place.passage].text[place.span[0] : place.span[1]]

    def _keywords(self, text: str) -> frozenset[int]:
        if text not in self._known_keywords:
            self._known_keywords[text] = frozenset(self.analysis.terms([text])[0])
        return self._known_keywords[text]

    def _share(self, keywords: frozenset[int]) -> float:
        """Of the question's keywords."""
        return len(self._asked & keywords) / max(1, len(self._asked))

    @cached_property
    def _asked(self) -> frozenset[int]:
        return self._keywords(without_question_words(self.example.question))

    @cached_property
    def log_priors(self) -> list[float]:
        """Passages that came without scores are ranked by the re-ranker alone."""
        log_priors = np.array(self.example.log_priors)
        if self.relevance and self.example.passages[0].score is None:
            log_priors = self.relevance - np.logaddexp.reduce(self.relevance)
        return list(log_priors.clip(min=_LOWEST_LOG_PRIOR).tolist())


def _with_parts(answer: Answer, parts: list[Passage], is_cut: bool) -> Answer:
    """The answer that is these passages, which join those that were read."""
    shown = {part.id for part in parts}
    unread = [part for part in parts if part.id not in {passage.id for passage in answer.passages}]
    passages = [
        replace(
            passage, reliance=passage.reliance or 0.0, answer_offsets=((0, len(passage.text)),) * (passage.id in shown)
        )
        for passage in answer.passages + unread
    ]
    quotes = [quote_of(part, (0, len(part.text)), holds_answer=True) for part in parts]
    return replace(answer, text=joined_text(parts), passages=passages, evidence=quotes, truncated=is_cut)
