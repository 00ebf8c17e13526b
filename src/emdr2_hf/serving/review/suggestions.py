"""Finding the words that askers have selected, or that a list gives as an answer, in today's passages."""

import re
from dataclasses import dataclass

from emdr2_hf.data.feedback.records import Mark
from emdr2_hf.data.sentences import Span
from emdr2_hf.outputs import Answer, Passage
from emdr2_hf.readers.grounding import find_offsets
from emdr2_hf.readers.quotes import sentences_of
from emdr2_hf.serving.pages.library import Library

_MOST, _MARKS_TRIED = 3, 20


@dataclass(frozen=True)
class Suggestion:
    mark: Mark
    passage: Passage
    span: Span
    sentence: Span


def suggestions_in(marks: list[Mark], library: Library, answer: Answer, searched: list[Passage]) -> list[Suggestion]:
    """Askers' selections come first, the commonest leading. An answer that the model still gives is left out."""
    retrieved = searched + answer.passages
    found: dict[tuple[str, Span], Suggestion] = {}
    offering = [mark for mark in marks if _words_of(mark) and (mark.words or mark.answer != answer.text)]
    offering.sort(key=lambda mark: (not mark.words, -mark.count))
    for mark in offering[:_MARKS_TRIED]:
        named = library.passage(mark.passage_id) if mark.passage_id else None
        suggestion = _located(mark, [named, *retrieved] if named else retrieved)
        if suggestion:
            found.setdefault((suggestion.passage.id, suggestion.span), suggestion)
    return list(found.values())[:_MOST]


def _words_of(mark: Mark) -> str:
    vouches_for_its_answer = mark.verdict in ("right", "listed")
    return (mark.words or (mark.answer if vouches_for_its_answer else None) or "").strip()


def _located(mark: Mark, passages: list[Passage]) -> Suggestion | None:
    """In the first passage that has the words: the sentence that shares the most with the question."""
    words, asked = _words_of(mark), _vocabulary(mark.question)
    for passage in passages:
        spans = find_offsets(words, passage.text) or _as_selected(mark, passage)
        places = [Suggestion(mark, passage, span, _sentence_around(passage, span)) for span in spans]
        if places:
            return max(places, key=lambda place: len(asked & _vocabulary(place.passage.text[slice(*place.sentence)])))
    return None


def _as_selected(mark: Mark, passage: Passage) -> list[Span]:
    """A selection may begin or end inside a word. In any other passage than its own, that would be chance."""
    if not mark.words or passage.id != mark.passage_id:
        return []
    return [found.span() for found in re.finditer(re.escape(mark.words.strip()), passage.text)]


def _sentence_around(passage: Passage, span: Span) -> Span:
    return next((sentence for sentence in sentences_of(passage.text, [span]) if sentence[1] > span[0]), span)


def _vocabulary(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.casefold()))
