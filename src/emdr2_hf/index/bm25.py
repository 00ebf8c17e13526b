"""BM25: text as terms, and their inverted index."""

import functools
import json
import re
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from itertools import chain, pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import regex
import Stemmer
import xxhash

from emdr2_hf.core.errors import warn
from emdr2_hf.core.validation import require_known
from emdr2_hf.core.words import UNSPACED, with_file_name
from emdr2_hf.data.splitting import sentence_spans
from emdr2_hf.data.tables.arrow import batched, read_table, write_tables

# Text as the terms that BM25 counts.


# A run of a script without spaces; or a word, with the signs of C++ and C#, and without the end of "it's".
_WORD = regex.compile(
    rf"(?V1)(?:[{UNSPACED}]\p{{M}}*)+|(?<![\w'\u2019])[a-zA-Z]#(?![a-zA-Z])"
    rf"|([\w\p{{No}}--[{UNSPACED}]]+(?:\+\+)?)(?:['\u2019][a-z]\b)?"
)
_UNSPACED_CHARACTER = regex.compile(rf"[{UNSPACED}]\p{{M}}*")
_ACCENTS = regex.compile(r"(?<=\p{Latin})\p{M}+")
_STROKED = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "\u0131": "i", "æ": "ae", "œ": "oe"})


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


def _words(text: str) -> list[str]:
    return [found[1] or found[0] for found in _WORD.finditer(text)]


def _spelled(word: str) -> list[str]:
    """Without case and Latin accents. A run without spaces gives its pairs of characters, and its Han characters."""
    word = unicodedata.normalize("NFKD", word).casefold()
    word = unicodedata.normalize("NFC", _ACCENTS.sub("", word)).translate(_STROKED)
    characters = _UNSPACED_CHARACTER.findall(word)
    if len(characters) < 2:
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
    """Lucene's for English, and for the others the lists that bm25s has gathered. Saved keywords depend on them."""
    lists = json.loads(Path(__file__).with_name("stop_words.json").read_bytes())
    _, spell = _TOKENS[tokens]
    spellings = [spell(word) for word in lists.get(language, ())]
    return frozenset(terms[0] for terms in spellings if len(terms) == 1)


# The inverted index. It holds counts and not scores, so that an edit need read only the new passages.


# As is usual for passages.
_K1 = 0.9
_B = 0.4
_AT_ONCE = 5000  # passages
_Entries = tuple[np.ndarray, np.ndarray, np.ndarray]  # terms, the units that hold them, and how often


@dataclass(frozen=True)
class Keywords:
    """What a BM25 index is over: each passage with its title, or each of its sentences. These are its units."""

    analysis: Analysis
    by_sentence: bool = False
    with_file_names: bool = False

    def __str__(self) -> str:
        if self.by_sentence:
            return f"sentences/{self.analysis}"
        if self.with_file_names:
            return f"named passages/{self.analysis}"
        return f"passages/{self.analysis}"

    def units(self, title: str, text: str, file: object = None) -> list[str]:
        if not self.by_sentence:
            return [f"{with_file_name(title, file) if self.with_file_names else title} {text}"]
        return [text[start:end] for start, end in sentence_spans(text)] or [""]


@dataclass(frozen=True)
class Postings:
    terms: np.ndarray  # in order
    starts: np.ndarray  # where each term's entries begin in the next two, and their end
    units: np.ndarray
    counts: np.ndarray
    lengths: np.ndarray  # of the units, in terms
    firsts: np.ndarray  # each passage's first unit, and the number of units

    @classmethod
    def of(cls, kind: Keywords, passages: Iterable[tuple[str, ...]]) -> "Postings":
        """`passages` are titles, texts and any files."""
        parts: list[_Entries] = []
        lengths: list[int] = []
        sizes = [0]  # how many units each passage has, after a zero for the first one's start
        for batch in batched((kind.units(*passage) for passage in passages), _AT_ONCE):
            found = kind.analysis.terms(chain.from_iterable(batch))
            terms = np.fromiter(chain.from_iterable(found), np.uint64)
            own = list(map(len, found))
            units = np.repeat(np.arange(len(lengths), len(lengths) + len(own), dtype=np.uint32), own)
            order = np.argsort(terms, kind="stable")
            terms = terms[order]
            units = units[order]
            starts = np.flatnonzero(_changes(terms) | _changes(units))
            counts = np.minimum(np.diff(starts, append=len(terms)), 2**16 - 1).astype(np.uint16)
            parts.append((terms[starts], units[starts], counts))
            lengths += own
            sizes += map(len, batch)
        return cls._merged(parts, np.array(lengths, np.uint32), np.cumsum(sizes))

    def rearranged(self, sources: np.ndarray, new: "Postings") -> "Postings":
        """Those of a corpus whose rows come from these rows, each at most once. For -1 it has the next of `new`."""
        added = sources < 0
        origins = [(self, ~added, sources[~added]), (new, added, np.arange(added.sum()))]
        sizes = np.zeros(len(sources), np.int64)
        for postings, places, rows in origins:
            sizes[places] = np.diff(postings.firsts)[rows]
        firsts = np.concatenate([[0], np.cumsum(sizes)])
        parts = []
        lengths = np.zeros(firsts[-1], np.uint32)
        for postings, places, rows in origins:
            targets = np.flatnonzero(np.repeat(places, sizes))
            units = targets + np.repeat(postings.firsts[rows] - firsts[:-1][places], sizes[places])
            moved = np.full(len(postings.lengths), -1)
            moved[units] = targets
            lengths[targets] = postings.lengths[units]
            owners = moved[postings.units]
            kept = owners >= 0
            terms = np.repeat(postings.terms, np.diff(postings.starts))
            parts.append((terms[kept], owners[kept].astype(np.uint32), postings.counts[kept]))
        return self._merged(parts, lengths, firsts)

    @classmethod
    def _merged(cls, parts: list[_Entries], lengths: np.ndarray, firsts: np.ndarray) -> "Postings":
        parts.append((np.zeros(0, np.uint64), np.zeros(0, np.uint32), np.zeros(0, np.uint16)))
        terms, units, counts = (np.concatenate(column) for column in zip(*parts, strict=True))
        parts.clear()
        order = np.argsort(terms, kind="stable")
        terms = terms[order]
        starts = np.flatnonzero(_changes(terms))
        return cls(terms[starts], np.append(starts, len(terms)), units[order], counts[order], lengths, firsts)


class BM25:
    """Lucene's variant. A passage has the score of its best unit."""

    def __init__(self, kind: Keywords, postings: Postings) -> None:
        self._kind = kind
        self._postings = postings
        self._mean_length = float(postings.lengths.mean())

    def scores(self, question: str) -> np.ndarray:
        """A score for every passage."""
        own = self._postings
        (wanted,) = self._kind.analysis.terms([question])
        scores = np.zeros(len(own.lengths), np.float32)
        terms = np.array(wanted, np.uint64)
        for term, place in zip(terms, np.searchsorted(own.terms, terms), strict=True):
            if place < len(own.terms) and own.terms[place] == term:
                entries = slice(own.starts[place], own.starts[place + 1])
                units = own.units[entries]
                counts = own.counts[entries]
                rarity = np.log1p((len(scores) - len(units) + 0.5) / (len(units) + 0.5))
                damping = _K1 * (1 - _B + _B * own.lengths[units] / self._mean_length)
                scores[units] += (rarity * counts / (counts + damping)).astype(np.float32)
        return np.maximum.reduceat(scores, own.firsts[:-1]) if self._kind.by_sentence else scores


def write_postings(path: Path, digest: str, indexes: dict[str, Postings]) -> None:
    """One Arrow file, with a row for each index and a list for each of its arrays. `digest` is the corpus's."""
    rows = [
        {"name": [name], "corpus": [digest]}
        | {key: pa.LargeListArray.from_arrays([0, len(array)], array) for key, array in vars(postings).items()}
        for name, postings in indexes.items()
    ]
    tables = [pa.table(row) for row in rows]
    write_tables(path, tables, tables[0].schema)


def read_postings(path: Path, digest: str) -> dict[str, Postings]:
    """Memory-mapped. They can be made again from the passages, so a file that does not fit them is no error."""
    try:
        batches = read_table(path).to_batches() if path.exists() else []
        if any(batch["corpus"][0].as_py() != digest for batch in batches):
            raise ValueError("it is of other passages")
        return {
            batch["name"][0].as_py(): Postings(*(batch[field.name].values.to_numpy() for field in fields(Postings)))
            for batch in batches
        }
    except (OSError, ValueError, KeyError, pa.ArrowException) as error:
        warn(f"{path} cannot be used ({error}), so the keywords are indexed again. Saving the index replaces it.")
        return {}


def _changes(values: np.ndarray) -> np.ndarray:
    """Where a value is not the one before it."""
    changes = np.ones(len(values), bool)
    changes[1:] = values[1:] != values[:-1]
    return changes
