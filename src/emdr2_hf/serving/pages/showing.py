"""The pieces of an answer, as the templates show them."""

from collections.abc import Sequence
from dataclasses import dataclass

from markupsafe import Markup

from emdr2_hf.data.sentences import Span
from emdr2_hf.outputs import Answer, Passage, Quote, links_of
from emdr2_hf.readers.quotes import sentences_of
from emdr2_hf.readers.wording import place_of
from emdr2_hf.serving.pages.library import Library
from emdr2_hf.serving.pages.markup import Anchor, text_html

_CONTEXT_CHARACTERS = 300  # a longer sentence beside a quote is left out
_BEGINNING_CHARACTERS = 200


@dataclass(frozen=True)
class Source:
    """A citation. `context` is the quote among its neighbours, or empty if that would only repeat the answer."""

    passage: Passage
    sentence: Span
    context: Markup
    holds_answer: bool


class Showing:
    """The templates know this as `show`."""

    def __init__(self, library: Library) -> None:
        self._library = library

    def passage(self, passage: Passage, marks: Sequence[Span] = (), shown: Span | None = None) -> Markup:
        return text_html(passage.text, shown=shown, marks=marks, anchors=self._anchors(passage))

    def long_answer(self, answer: Answer) -> list[tuple[str, Markup]]:
        """The parts of a sentence or a section, each with the heading that it opens, if any."""
        parts, title = [], None
        for quote in answer.evidence:
            passage = _passage_of(quote, answer)
            heading = passage.title.rpartition(" > ")[2] if title not in (None, passage.title) else ""
            parts.append((heading, self.passage(passage, shown=_words_in(quote, passage))))
            title = passage.title
        return parts

    def sources(self, answer: Answer) -> list[Source]:
        sources = [self._source(quote, answer) for quote in answer.evidence]
        if answer.kind != "section":
            return sources
        first_at: dict[str, Source] = {}
        for source in sources:
            first_at.setdefault(place_of(source.passage), source)
        return list(first_at.values())

    def in_context(self, passage: Passage, sentence: Span, marks: Sequence[Span]) -> Markup:
        shown = _with_neighbours(passage.text, sentence)
        return text_html(passage.text, shown=shown, marks=marks, quotes=[sentence], anchors=self._anchors(passage))

    def beginning(self, passage: Passage) -> Markup:
        """Its first few sentences."""
        ends = [end for _, end in sentences_of(passage.text)] or [len(passage.text)]
        end = max(end for end in ends if end <= max(_BEGINNING_CHARACTERS, ends[0]))
        return self.passage(passage, shown=(0, end))

    def _source(self, quote: Quote, answer: Answer) -> Source:
        passage, sentence = _passage_of(quote, answer), (quote.start, quote.end)
        is_alone = _with_neighbours(passage.text, sentence) == sentence
        if answer.kind == "section" or (answer.kind == "sentence" and is_alone):
            context = Markup()
        else:
            marks = [] if answer.kind == "sentence" else _marks_in(quote, passage)
            context = self.in_context(passage, sentence, marks)
        return Source(passage, sentence, context, quote.holds_answer)

    def _anchors(self, passage: Passage) -> list[Anchor]:
        anchors = []
        for link in links_of(passage):
            address = self._library.address_of(link["url"], passage)
            if address:
                anchors.append(Anchor((link["start"], link["end"]), address))
        return anchors


def _passage_of(quote: Quote, answer: Answer) -> Passage:
    return next(passage for passage in answer.passages if passage.id == quote.passage_id)


def _marks_in(quote: Quote, passage: Passage) -> list[Span]:
    return [span for span in passage.answer_offsets if quote.start <= span[0] < quote.end]


def _words_in(quote: Quote, passage: Passage) -> Span:
    return next(iter(_marks_in(quote, passage)), (quote.start, quote.end))


def _with_neighbours(text: str, sentence: Span) -> Span:
    """With the sentence before and the one after. A table's row has its header for context."""
    start, end = sentence
    if text.startswith("|", start):
        return sentence
    sentences = sentences_of(text)
    before = [span for span in sentences if span[1] <= start][-1:]
    after = [span for span in sentences if span[0] >= end][:1]
    for first, last in before + after:
        if last - first <= _CONTEXT_CHARACTERS and not text.startswith("|", first):
            start, end = min(start, first), max(end, last)
    return start, end
