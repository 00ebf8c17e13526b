"""BM25 keyword scores, by bm25s."""

import importlib
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import Stemmer

from emdr2_hf.data.splitting import sentence_spans
from emdr2_hf.errors import require_known

# A word of two or more characters, or a single digit or CJK character.
_TOKEN = r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]{2,}|\d"
_IMPORTING = threading.Lock()


def require_language(language: str) -> None:
    require_known("lexical_language", language, ["none", *Stemmer.algorithms()])


def _import_bm25s() -> Any:
    """bm25s starts JAX if it can import it, for a search that we do not use. JAX then takes 75% of a GPU's memory."""
    with _IMPORTING:
        earlier = sys.modules.get("jax.lax")
        sys.modules["jax.lax"] = None  # type: ignore[assignment]
        try:
            return importlib.import_module("bm25s")
        finally:
            del sys.modules["jax.lax"]
            if earlier:
                sys.modules["jax.lax"] = earlier


class BM25:
    """Lucene's BM25 with k1 = 0.9 and b = 0.4, as is usual for passages, after stemming and without stop words."""

    def __init__(self, texts: Iterable[str], language: str) -> None:
        self._bm25s, self._language = _import_bm25s(), language
        self._index = self._bm25s.BM25(k1=0.9, b=0.4)
        self._index.index(self._tokenize(texts, return_ids=True), show_progress=False)

    def scores(self, question: str) -> np.ndarray:
        """A score for every passage."""
        (words,) = self._tokenize([question], return_ids=False)
        return np.asarray(self._index.get_scores_from_ids(self._index.get_tokens_ids([word for word in words if word])))

    def _tokenize(self, texts: Iterable[str], return_ids: bool) -> Any:
        stop = getattr(self._bm25s.stopwords, f"STOPWORDS_{self._language.upper().replace('ENGLISH', 'EN')}", ())
        stemmer = None if self._language == "none" else Stemmer.Stemmer(self._language)  # threads cannot share one
        options = {"token_pattern": _TOKEN, "stopwords": list(stop), "stemmer": stemmer, "show_progress": False}
        return self._bm25s.tokenize(texts, return_ids=return_ids, **options)


class SentenceBM25:
    """Gives each text the BM25 score of its best sentence."""

    def __init__(self, texts: Iterable[str], language: str) -> None:
        counts: list[int] = []

        def sentences() -> Iterator[str]:
            for text in texts:
                counts.append(len(spans := sentence_spans(text) or [(0, 0)]))
                yield from (text[start:end] for start, end in spans)

        self._sentences = BM25(sentences(), language)
        self._firsts = np.cumsum([0, *counts[:-1]])

    def scores(self, question: str) -> np.ndarray:
        return np.asarray(np.maximum.reduceat(self._sentences.scores(question), self._firsts))
