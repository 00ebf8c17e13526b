"""What a reader wrote, as answers that can be checked against their sources."""

import unicodedata
from dataclasses import replace
from typing import Any

import regex
from torch import Tensor

from emdr2_hf._words import UNSPACED
from emdr2_hf.index.keywords import Analysis
from emdr2_hf.metrics.text import normal_words
from emdr2_hf.modeling.readers.base import Reading
from emdr2_hf.modeling.readers.quotes import find_quotes
from emdr2_hf.outputs import NO_PASSAGE, Answer
from emdr2_hf.processing.batches import Example

# A word of a script that has spaces between words, or any other character.
_UNIT = regex.compile(rf"(?V1)[\w--[{UNSPACED}]]+|\S")
_WORD = regex.compile(r"[^\s\p{P}]+")


def make_answers(reading: Reading, examples: list[Example], log_prior: Tensor, analysis: Analysis) -> list[Answer]:
    answers, priors = [], log_prior.exp().tolist()
    for n, (text, score, example) in enumerate(zip(reading.texts, reading.scores, examples, strict=True)):
        group = [p for p in example.passages[: reading.read[n] if reading.read else None] if p is not NO_PASSAGE]
        shown = text and as_spelled(text, [passage.text for passage in group])
        # A "yes" in a passage says nothing of this question.
        sought = "" if not shown or normal_words(shown) in (["yes"], ["no"]) else shown
        shares: Any = reading.reliance[n] if reading.reliance else [None] * len(group)
        sources = [
            replace(passage, reliance=share, answer_offsets=find_offsets(sought, passage.text))
            for passage, share in zip(group, shares, strict=False)
        ]
        parts = (reading.reliance or priors)[n][: len(sources)]
        quotes = find_quotes(example.question, sought, sources, parts, analysis) if shown else []
        answers.append(
            Answer(text=shown, score=score, passages=sources, truncated=reading.truncated[n], evidence=quotes)
        )
    return answers


def as_spelled(answer: str, texts: list[str]) -> str:
    """With the sources' own spelling of the words that a tokenizer normalises, as T5's makes "m2" of "m²"."""
    if all(unicodedata.is_normalized("NFKC", text) for text in texts) or any(answer in text for text in texts):
        return answer
    spellings: dict[str, str] = {}
    for text in sorted(texts, key=lambda text: answer not in unicodedata.normalize("NFKC", text)):
        for word in _WORD.findall(text):
            spellings.setdefault(unicodedata.normalize("NFKC", word), word)
    return _WORD.sub(lambda word: spellings.get(word[0], word[0]), answer)


def find_offsets(answer: str, text: str) -> tuple[tuple[int, int], ...]:
    """Where the text holds the answer as whole words, whatever their case and spacing."""
    wanted = [unit.casefold() for unit in _UNIT.findall(answer)]
    if not wanted:
        return ()
    # With one character for each word, str.find does the search, in linear time even on repeated words.
    codes, units = {unit: chr(n) for n, unit in enumerate(dict.fromkeys(wanted), 1)}, list(_UNIT.finditer(text))
    needle, haystack = "".join(codes[unit] for unit in wanted), "".join(codes.get(u[0].casefold(), "\0") for u in units)
    offsets, end = [], 0
    while (start := haystack.find(needle, end)) >= 0:
        end = start + len(needle)
        offsets.append((units[start].start(), units[end - 1].end()))
    return tuple(offsets)
