"""Telling whether a text is in a language that the readers do not know."""

import functools
import re
from collections import Counter
from typing import Any

from emdr2_hf.core.validation import require_known
from emdr2_hf.core.words import uniform_question
from emdr2_hf.index.corpus import Corpus

_SURE = 0.5  # tables, code and lists of names get far less for any language
_LONGEST = 2000  # characters
_SAMPLE, _SHARE_TO_REPORT = 200, 0.25  # passages, and the share of them
_ENGLISH = re.compile(r"(?i)\b(?:the|what|which|who|when|where|why|how|does|should|of|with|my)\b")


def is_foreign(question: str, text: str, known: str | None) -> bool:
    """Whether a question and the passage for it are in another language than the `known` one. None knows all."""
    if known is None or (known == "en" and _ENGLISH.search(question)):  # which saves loading the identifier
        return False
    return _language_of(f"{uniform_question(question)}\n{text}", known) not in (known, None)


def language_advice(corpus: Corpus, known: str | None) -> str | None:
    """What to tell the owner of these passages, if many are in another language."""
    if known is None:
        return None
    texts = [row["text"] for row in corpus.records(range(0, len(corpus), 1 + len(corpus) // _SAMPLE))]
    found = Counter(_language_of(text, known) for text in texts)
    foreign = Counter({language: count for language, count in found.items() if language not in (known, None)})
    if not foreign or foreign.total() < _SHARE_TO_REPORT * len(texts):
        return None
    return (
        f"About {foreign.total() / len(texts):.0%} of the passages are in a language that the readers do not know, "
        f"mostly {foreign.most_common(1)[0][0]!r}. Answers from those will be whole sentences, found by their words. "
        "Multilingual models fit better: the retriever sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2, "
        "the reranker cross-encoder/mmarco-mMiniLMv2-L12-H384-v1 and the span reader deepset/xlm-roberta-base-squad2. "
        "Set lexical_language too."
    )


def _language_of(text: str, known: str) -> str | None:
    """Its ISO 639 code, or None if it cannot be told."""
    require_known("reader_language", known, _identifier().labels)
    ranked = _identifier().rank(text[:_LONGEST])
    language, probability = ranked[0]
    # Close relatives share their probability, as Russian and Ukrainian do.
    is_sure = probability + ranked[1][1] >= _SURE and known != ranked[1][0]
    return str(language) if is_sure else None


@functools.cache
def _identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier  # it takes most of a second to load

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
