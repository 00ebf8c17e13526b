"""Text as the terms that BM25 counts."""

import functools
import importlib
import re
import sys
import threading
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain, pairwise

import regex
import Stemmer
import xxhash

from emdr2_hf._words import UNSPACED
from emdr2_hf.errors import require_known

# A run of a script without spaces; or a word, with the signs of C++ and C#, and without the end of "it's".
_WORD = regex.compile(
    rf"(?V1)(?:[{UNSPACED}]\p{{M}}*)+|(?<![\w'\u2019])[a-zA-Z]#(?![a-zA-Z])"
    rf"|([\w\p{{No}}--[{UNSPACED}]]+(?:\+\+)?)(?:['\u2019][a-z]\b)?"
)
_RUN = regex.compile(rf"[{UNSPACED}]\p{{M}}*")
_ACCENTS = regex.compile(r"(?<=\p{Latin})\p{M}+")
_STROKED = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "\u0131": "i", "æ": "ae", "œ": "oe"})
_IMPORTING = threading.Lock()


@dataclass(frozen=True)
class Analysis:
    """How text becomes terms: a model's `lexical_language` and `lexical_tokens`."""

    language: str = "english"
    tokens: str = "unicode"

    def __str__(self) -> str:
        return f"{self.tokens}/{self.language}/{Stemmer.version()}"  # releases of the stemmer differ in a few words

    def terms(self, texts: Iterable[str]) -> list[list[int]]:
        """Each text's terms, as 64-bit hashes. Stop words have none."""
        find, spell = _TOKENS[self.tokens]
        stop = _stop_words(self.language, self.tokens)
        stem = str if self.language == "none" else Stemmer.Stemmer(self.language).stemWord  # one for each thread

        @functools.cache
        def hashes(word: str) -> list[int]:
            return [xxhash.xxh3_64_intdigest(stem(term).encode()) for term in spell(word) if term not in stop]

        return [list(chain.from_iterable(map(hashes, find(text)))) for text in texts]


def require_language(language: str) -> None:
    require_known("lexical_language", language, ["none", *Stemmer.algorithms()])
    _stop_words(language, "unicode")  # so that the first question waits for no import


def _words(text: str) -> list[str]:
    return [found[1] or found[0] for found in _WORD.finditer(text)]


def _spelled(word: str) -> list[str]:
    """Without case and Latin accents. A run without spaces gives its pairs of characters, and its Han characters."""
    word = unicodedata.normalize("NFKD", word).casefold()
    word = unicodedata.normalize("NFC", _ACCENTS.sub("", word)).translate(_STROKED)
    if len(characters := _RUN.findall(word)) < 2:
        return [word]
    return [*map("".join, pairwise(characters)), *regex.findall(r"\p{Han}", word)]


def _simple_words(text: str) -> list[str]:
    """Those of two or more characters, and single digits and CJK characters."""
    return re.findall(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]{2,}|\d", text.lower())


_TOKENS: dict[str, tuple[Callable[[str], list[str]], Callable[[str], list[str]]]] = {
    "unicode": (_words, _spelled),
    "simple": (_simple_words, lambda word: [word]),
}


@functools.cache
def _stop_words(language: str, tokens: str) -> frozenset[str]:
    """From bm25s. It starts JAX if it can import it, and JAX then takes 75% of a GPU's memory."""
    with _IMPORTING:
        earlier = sys.modules.get("jax.lax")
        sys.modules["jax.lax"] = None  # type: ignore[assignment]
        try:
            lists = importlib.import_module("bm25s.stopwords")
        finally:
            del sys.modules["jax.lax"]
            if earlier:
                sys.modules["jax.lax"] = earlier
    words = [
        *getattr(lists, f"STOPWORDS_{language.upper().replace('ENGLISH', 'EN')}", ()),
        *"i" * (language == "english"),
    ]
    return frozenset(terms[0] for terms in map(_TOKENS[tokens][1], words) if len(terms) == 1)
