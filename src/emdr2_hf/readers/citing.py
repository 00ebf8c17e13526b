"""Tying an answer to its source: its own characters there, and the sentences that support it."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain

import regex

from emdr2_hf.core.outputs import NO_PASSAGE, Answer, Passage, Quote
from emdr2_hf.core.words import UNSPACED, with_file_name
from emdr2_hf.data.splitting import ITEM_LABEL, Span, sentence_spans, trimmed
from emdr2_hf.index.bm25 import Analysis
from emdr2_hf.metrics.text import is_yes_or_no
from emdr2_hf.processing.inputs import Example
from emdr2_hf.readers.base import Reading
from emdr2_hf.readers.choosing import UNSUPPORTED, Signals

# A word of a script that has spaces between words, or any other character.
_UNIT = regex.compile(rf"(?V1)[\w--[{UNSPACED}]]+|\S")
_SPELLED = regex.compile(r"[^\s\p{P}]+")
_WORD = regex.compile(rf"(?V1)[[\p{{L}}\p{{N}}\p{{M}}]--[{UNSPACED}]]+|[{UNSPACED}]")
_CODE = regex.compile(r"\w+(?:[-./]\w+)*")
# What belongs to a value: all up to a space or a dash between clauses, and a sign that stands apart.
_JOINED = rf"[^\s\u2014|{UNSPACED}\u3001\u3002\uff0c]"
_BEFORE = regex.compile(rf"(?r)(?:(?<!\S)[\p{{Sc}}<>~\u00b1\u2212\u2248\u2264\u2265]=? (?=\d))?{_JOINED}*\Z")
_AFTER = regex.compile(rf"{_JOINED}*(?:(?<=\d)[ \u00a0\u202f](?:[\p{{Sc}}%\u2030]|\u00b0[CF]?)(?!\w))?")
_GROUPED = regex.compile(r"(?<![\w.,])\d{1,3}(?:[ \u00a0\u202f]\d{3})+\b")  # as in 1 200
_PAIRS = {"(": ")", "[": "]", "{": "}", "\u201c": "\u201d", "\u2018": "\u2019", "\u00ab": "\u00bb", '"': '"', "'": "'"}
_WRAPPING = "([\u201c\u2018\u00ab\"'"
_ADDRESS = r"\b\w+://[^\s<>\"]*[\w/]|[\w.+-]+@[\w-]+(?:\.[\w-]+)+|\bwww(?:\.[\w-]+)+"
_NUMBER = r"(?:(?<!\w)[-\u2212\u00b1<>\p{Sc}]+)?\w*\d+(?:[.,:]\d+)*\w*%?"
_NAME = r"\b\p{Lu}[\p{L}\p{M}]+"
_FACT = regex.compile(rf"(?P<address>{_ADDRESS})|(?P<number>{_NUMBER})|(?P<name>{_NAME})")
# A citation of a passage, or a list's number.
_MARKERS = regex.compile(r"(?im)\[\d+(?:, ?\d+)*\]|\bpassages? \d+(?:(?:,| and) \d+)*|^\s*\d+[.)](?= )")
_DIGITS = regex.compile(r"\d+(?:[.,:]\d+)*")
_SIGNED = regex.compile(rf"(?:(?<!\w)-)?{_DIGITS.pattern}")
_SIGN = regex.compile(r"[\p{Sc}%]|(?<!\w)-(?=\d)")
_SIGN_WORDS = {"$": "dollar|usd", "\u20ac": "eur", "\u00a3": "pound|gbp", "\u00a5": "yen|yuan", "%": "per ?cent"}
_SMALL_NUMBERS = "zero one two three four five six seven eight nine ten eleven twelve"
_OPENERS = ("yes", "no", "the", "an", "it", "in", "on", "at", "by", "to", "for", "from", "see", "ask", "use", "not")
_SENTENCE_START = regex.compile(r"(?r)(?:\A|[.!?:\n])[^\w\n]*\Z")


def find_offsets(answer: str, text: str) -> tuple[Span, ...]:
    """Where the text holds the answer as whole words, whatever their case and spacing."""
    return _matches(_UNIT, answer, text)


def _matches(unit: regex.Pattern[str], answer: str, text: str) -> tuple[Span, ...]:
    wanted = [_folded(found) for found in unit.findall(answer)]
    if not wanted:
        return ()
    # With one character for each word, str.find does the search, in linear time even on repeated words.
    codes = {word: chr(number) for number, word in enumerate(dict.fromkeys(wanted), 1)}
    units = list(unit.finditer(text))
    needle = "".join(codes[word] for word in wanted)
    haystack = "".join(codes.get(_folded(found[0]), "\0") for found in units)
    offsets, end = [], 0
    while True:
        start = haystack.find(needle, end)
        if start < 0:
            break
        end = start + len(needle)
        offsets.append((units[start].start(), units[end - 1].end()))
    return tuple(offsets)


def _folded(word: str) -> str:
    return unicodedata.normalize("NFKC", word).casefold()


def source_spans(written: str, text: str) -> list[Span]:
    """Where the text has the words of a written answer, with the signs that the source gives them."""
    spans = [whole_value(text, span) for span in _matches(_WORD, written, text)]
    return [(start, end) for start, end in spans if _has_same_values(written, text[start:end])]


def _has_same_values(written: str, source: str) -> bool:
    """The source may have a sign more, which a reader's tokenizer has lost, but no other number and no sign less."""
    written = _plain(written)
    source = _plain(source)
    return _DIGITS.findall(written) == _DIGITS.findall(source) and set(_SIGN.findall(written)) <= set(source)


def whole_value(text: str, span: Span) -> Span:
    """A span grown to whole words with their signs, as "70 °C" to "-70 °C", and rid of the punctuation around it."""
    start, end = span
    while start < end and text[start].isspace():
        start += 1
    for number in _GROUPED.finditer(text, max(0, start - 20), end + 20):
        if number.start() < end and start < number.end():
            start = min(start, number.start())
            end = max(end, number.end())
    before = _BEFORE.search(text, max(0, start - 200), start + 1)
    after = _AFTER.match(text, max(start, end - 1), end + 200)
    start = min(start, before.start()) if before else start
    end = max(end, after.end()) if after else end
    while end - start > 1:
        before, after = _punctuation_around(text[start:end])
        if not (before or after):
            break
        start = start + before
        end = end - after
    return start, end


def _punctuation_around(value: str) -> tuple[int, int]:
    """Whether to drop the first character, and whether the last."""
    first, last = value[0], value[-1]
    if last in ".,;:!?" or last.isspace():
        return 0, 1
    if first.isspace() or first in ",;:" or value.startswith("- "):
        return 1, 0
    if first in _WRAPPING and last == _PAIRS[first] and len(value) > 2 and first not in value[1:-1]:
        return 1, 1
    if first in _PAIRS and _PAIRS[first] not in value[1:]:
        return 1, 0
    unopened = any(last == closing and opening not in value[:-1] for opening, closing in _PAIRS.items())
    return 0, int(unopened)


def as_spelled(answer: str, texts: list[str]) -> str:
    """With the sources' own spelling of the words that a tokenizer normalises, as T5's makes "m2" of "m²"."""
    if all(unicodedata.is_normalized("NFKC", text) for text in texts) or any(answer in text for text in texts):
        return answer
    spellings: dict[str, str] = {}
    for text in sorted(texts, key=lambda text: answer not in unicodedata.normalize("NFKC", text)):
        for word in _SPELLED.findall(text):
            spellings.setdefault(unicodedata.normalize("NFKC", word), word)
    return _SPELLED.sub(lambda word: spellings.get(word[0], word[0]), answer)


def codes_in(text: str) -> set[str]:
    """Its words that have a digit, such as a year or a part's number, in lower case."""
    return {word.casefold() for word in _CODE.findall(text) if any(map(str.isdigit, word))}


def unsupported_facts(written: str, sources: Iterable[str]) -> list[str]:
    """The numbers, names and addresses of a free text that none of the sources holds."""
    written = _MARKERS.sub(" ", written)
    source = "\n".join(sources)
    plain = _plain(source)
    numbers = set(_SIGNED.findall(plain))
    numbers |= {str(n) for n, word in enumerate(_SMALL_NUMBERS.split()) if regex.search(rf"\b{word}\b", plain)}
    missing = []
    for fact in _FACT.finditer(written):
        if fact["number"] and not fact[0][0].isalpha():
            held = _holds_number(plain, numbers, _plain(fact[0]))
        else:
            held = bool(find_offsets(fact[0], source)) or (fact["name"] is not None and _is_no_name(written, fact))
        if not held:
            missing.append(fact[0])
    return list(dict.fromkeys(missing))


def _holds_number(source: str, numbers: set[str], value: str) -> bool:
    """A currency or a per cent sign may stand anywhere in the source, also as a word."""
    signs = [sign for sign in _SIGN.findall(value) if sign != "-"]
    has_signs = all(sign in source or regex.search(_SIGN_WORDS.get(sign, "(?!)"), source) for sign in signs)
    return has_signs and set(_SIGNED.findall(value)) <= numbers


def _plain(text: str) -> str:
    """With one kind of minus, and without the separators of thousands."""
    return regex.sub(r"(?<=\d),(?=\d{3})", "", _folded(text)).replace("\u2212", "-")


def _is_no_name(written: str, word: regex.Match[str]) -> bool:
    """Any word has a capital where a sentence begins. There it counts only in a very short text, or before a name."""
    if not _SENTENCE_START.search(written, 0, word.start()):
        return False
    if word[0].casefold() in _OPENERS:
        return True
    return len(written.split()) > 2 and not regex.match(r" \p{Lu}", written, pos=word.end())


# Finding the sentences that support an answer.


# What speaks for a sentence: the shares of the answer's and of the question's keywords that it has, whether it holds
# the answer word for word, and the logarithm of its passage's part in the answer.
_ANSWER = 4.0
_QUESTION = 3.0
_LITERAL = 1.0
_PASSAGE = 0.5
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
    chosen = ranked[:1]
    missing = said - held[ranked[0]]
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


# What a reader wrote, as an answer that can be checked against its sources.


def grounded(reading: Reading, example: Example, analysis: Analysis, in_sources_words: bool = False) -> Answer:
    """With `in_sources_words`, an answer whose words a passage has is given in that passage's own characters."""
    read = [passage for passage in example.passages[: reading.read] if passage is not NO_PASSAGE]
    text = reading.text and as_spelled(reading.text, [passage.text for passage in read])
    # A "yes" in a passage says nothing of this question.
    sought = "" if not text or is_yes_or_no(text) else text
    if sought and in_sources_words:
        text = sought = _as_in_source(sought, read)
    shares: Sequence[float | None] = reading.reliance or [None] * len(read)
    sources = [
        replace(passage, reliance=share, answer_offsets=find_offsets(sought, passage.text))
        for passage, share in zip(read, shares, strict=False)
    ]
    answer = Answer(text=text, score=reading.score, passages=sources, truncated=reading.truncated)
    if not text:
        return answer
    parts = list(reading.reliance or map(math.exp, example.log_priors))[: len(sources)]
    unsupported = unsupported_facts(sought, (_whole_text(passage) for passage in read))
    return replace(
        answer,
        kind="phrase" if any(passage.answer_offsets for passage in sources) else "written",
        evidence=find_quotes(example.question, sought, sources, parts, analysis, doubted=bool(unsupported)),
        unsupported=unsupported,
    )


def written_signals(question: str, answer: Answer, analysis: Analysis) -> Signals:
    """What one reader's answer shows of its own worth."""
    asked, said, quoted = analysis.terms([question, answer.text or "", " ".join(q.text for q in answer.evidence)])
    found = {
        "length": math.log1p(len(said)),
        "literal": float(any(passage.answer_offsets for passage in answer.passages)),
        "question_in_evidence": len(set(asked) & set(quoted)) / max(1, len(set(asked))),
        UNSUPPORTED: math.log2(1 + len(answer.unsupported)),
    }
    if math.isfinite(answer.score):
        found["doubt"] = math.log(0.05 + max(0.0, -answer.score))
    if answer.relevance is not None:
        best, *others = sorted((passage.score or 0.0 for passage in answer.passages), reverse=True)
        found |= {"relevance": answer.relevance, "lead": math.log1p(best - others[0]) if others else 0.0}
    return found


def _as_in_source(written: str, passages: list[Passage]) -> str:
    """Of several spellings in the sources, the written one if it is among them."""
    spellings = [p.text[start:end] for p in passages for start, end in source_spans(written, p.text)]
    is_literal = any(written in passage.text for passage in passages)
    if is_literal and any(spelling in written for spelling in spellings):
        return written
    return next(iter(spellings), written)


def _whole_text(passage: Passage) -> str:
    return f"{with_file_name(passage.title, passage.metadata.get('file'))}\n{passage.text}"
