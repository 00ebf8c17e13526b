"""Finding the sentences that support an answer."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from itertools import chain

from emdr2_hf.data.sentences import ITEM_LABEL, Span, sentence_spans, trimmed
from emdr2_hf.index.keywords import Analysis
from emdr2_hf.outputs import Passage, Quote

# What speaks for a sentence: the shares of the answer's and of the question's keywords that it has, whether it holds
# the answer word for word, and the logarithm of its passage's part in the answer.
_ANSWER, _QUESTION, _LITERAL, _PASSAGE = 4.0, 3.0, 1.0, 0.5
_MOST, _FURTHER_SHARE = 5, 0.15
_ROW = re.compile(r"(?m)^[ \t]*\|.*\|$")
_WITHIN_A_WORD = re.compile(r"[.!?]\w")  # as in NEWS.Debian
_ITEM = re.compile(rf"(?m)^[ \t]*(?:\||{ITEM_LABEL}(?= ))")  # the start of a table's row, or of a list's item


def find_quotes(
    question: str, answer: str, passages: list[Passage], shares: Sequence[float], analysis: Analysis, doubted: bool
) -> list[Quote]:
    """The best sentence, and then those that add most of the answer's remaining words.

    `shares` is each passage's part in the answer. For a yes or a no, `answer` is empty, and the question decides. An
    answer that is `doubted`, for a fact that no passage holds, gets no sentence that has none of its words.
    """
    places = [
        (p, share, span)
        for p, share in zip(passages, shares, strict=True)
        for span in sentences_of(p.text, p.answer_offsets)
    ]
    if not places:
        return []
    asked, said, *held = map(set, analysis.terms([question, answer, *(p.text[a:b] for p, _, (a, b) in places)]))
    counts = Counter(chain.from_iterable(held))
    rarity = {term: math.log1p(len(held) / counts[term]) for term in (asked | said) if counts[term]}

    def covered(wanted: set[int], terms: set[int]) -> float:
        return sum(rarity[term] for term in wanted & terms) / (sum(rarity.get(term, 0) for term in wanted) or 1)

    def support(n: int) -> float:
        passage, share, span = places[n]
        words = _ANSWER * covered(said, held[n]) + _QUESTION * covered(asked, held[n])
        return words + _LITERAL * _holds_answer(passage, span) + _PASSAGE * math.log(max(share, 1e-4))

    ranked = sorted(range(len(places)), key=support, reverse=True)
    if doubted and not said & held[ranked[0]]:
        return []
    chosen, missing = ranked[:1], said - held[ranked[0]]
    while len(chosen) < _MOST:
        best = max(ranked, key=lambda n: len(missing & held[n]))
        if len(missing & held[best]) < max(2, _FURTHER_SHARE * len(said)):
            break
        chosen.append(best)
        missing -= held[best]
    return [quote_of(p, span, _holds_answer(p, span)) for p, _, span in (places[n] for n in chosen)]


def quote_of(passage: Passage, span: Span, holds_answer: bool) -> Quote:
    start, end = span
    place = {"passage_id": passage.id, "location": passage.location}
    return Quote(text=passage.text[start:end], start=start, end=end, holds_answer=holds_answer, **place)


def sentences_of(text: str, answers: Sequence[Span] = ()) -> list[Span]:
    """A row of a table and an item of a list count as sentences. Those that an answer runs across count as one."""
    items = list(_ITEM.finditer(text))
    ends = {end for _, end in sentence_spans(text) if not _WITHIN_A_WORD.match(text, end - 1)}
    rows = [row.span() for row in _ROW.finditer(text)]
    ends = {end for end in ends if not any(first < end < last for first, last in rows)}
    cuts = ends - {item.end() for item in items} | {item.start() for item in items}
    kept = (cut for cut in sorted(cuts) if not any(start < cut < end for start, end in answers))
    return trimmed(text, [0, *kept, len(text)])


def _holds_answer(passage: Passage, sentence: Span) -> bool:
    return any(sentence[0] <= start < sentence[1] for start, _ in passage.answer_offsets)
