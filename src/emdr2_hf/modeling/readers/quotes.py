"""Finding the sentences that support an answer."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain

from emdr2_hf.data.sentences import Span, sentence_spans, trimmed
from emdr2_hf.index.keywords import Analysis
from emdr2_hf.outputs import Passage, Quote

# What speaks for a sentence: the shares of the answer's and of the question's keywords that it has, whether it holds
# the answer word for word, and the logarithm of its passage's part in the answer.
_ANSWER, _QUESTION, _LITERAL, _PASSAGE = 4.0, 3.0, 1.0, 0.5
_MOST, _FURTHER_SHARE = 5, 0.15
_ITEM = re.compile(r"(?m)^[ \t]*(?:\||(?:[-*+]|\d+[.)])(?= ))")  # the start of a table's row, or of a list's item


def find_quotes(
    question: str, answer: str, passages: list[Passage], shares: Sequence[float], analysis: Analysis
) -> list[Quote]:
    """The best sentence, and then those that add most of the answer's remaining words.

    `shares` is each passage's part in the answer. For a yes or a no, `answer` is empty, and the question decides.
    """
    places = [(p, share, span) for p, share in zip(passages, shares, strict=True) for span in _sentences(p)]
    if not places:
        return []
    asked, said, *held = map(set, analysis.terms([question, answer, *(p.text[a:b] for p, _, (a, b) in places)]))
    counts = Counter(chain.from_iterable(held))
    rarity = {term: math.log1p(len(held) / counts[term]) for term in (asked | said) if counts[term]}

    def covered(wanted: set[int], terms: set[int]) -> float:
        return sum(rarity[term] for term in wanted & terms) / (sum(rarity.get(term, 0) for term in wanted) or 1)

    def support(n: int) -> float:
        passage, share, (start, end) = places[n]
        literal = any(start <= first < end for first, _ in passage.answer_offsets)
        words = _ANSWER * covered(said, held[n]) + _QUESTION * covered(asked, held[n])
        return words + _LITERAL * literal + _PASSAGE * math.log(max(share, 1e-4))

    ranked = sorted(range(len(places)), key=support, reverse=True)
    chosen, missing = ranked[:1], said - held[ranked[0]]
    while len(chosen) < _MOST:
        best = max(ranked, key=lambda n: len(missing & held[n]))
        if len(missing & held[best]) < max(2, _FURTHER_SHARE * len(said)):
            break
        chosen.append(best)
        missing -= held[best]
    return [
        Quote(text=p.text[start:end], passage_id=p.id, start=start, end=end, location=p.location)
        for p, _, (start, end) in (places[n] for n in chosen)
    ]


def _sentences(passage: Passage) -> Iterator[Span]:
    """Those that the answer runs across count as one."""
    text = passage.text
    items = list(_ITEM.finditer(text))
    cuts = {end for _, end in sentence_spans(text)} - {item.end() for item in items} | {item.start() for item in items}
    kept = (cut for cut in sorted(cuts) if not any(start < cut < end for start, end in passage.answer_offsets))
    return iter(trimmed(text, [0, *kept, len(text)]))
