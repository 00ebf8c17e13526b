"""Tying an answer to its source's own characters."""

import unicodedata
from collections.abc import Iterable

import regex

from emdr2_hf._words import UNSPACED
from emdr2_hf.data.sentences import Span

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
    while (start := haystack.find(needle, end)) >= 0:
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
    written, source = _plain(written), _plain(source)
    return _DIGITS.findall(written) == _DIGITS.findall(source) and set(_SIGN.findall(written)) <= set(source)


def whole_value(text: str, span: Span) -> Span:
    """A span grown to whole words with their signs, as "70 °C" to "-70 °C", and rid of the punctuation around it."""
    start, end = span
    while start < end and text[start].isspace():
        start += 1
    for number in _GROUPED.finditer(text, max(0, start - 20), end + 20):
        if number.start() < end and start < number.end():
            start, end = min(start, number.start()), max(end, number.end())
    before = _BEFORE.search(text, max(0, start - 200), start + 1)
    after = _AFTER.match(text, max(start, end - 1), end + 200)
    start = min(start, before.start()) if before else start
    end = max(end, after.end()) if after else end
    while end - start > 1 and (trim := _punctuation_around(text[start:end])) != (0, 0):
        start, end = start + trim[0], end - trim[1]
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
    written, source = _MARKERS.sub(" ", written), "\n".join(sources)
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
