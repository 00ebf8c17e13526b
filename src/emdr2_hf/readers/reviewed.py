"""The owner's reviews as answers: making one from a passage's words, and finding it again in an index that changes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import pyarrow.compute as pc

from emdr2_hf.core.errors import InputError
from emdr2_hf.core.outputs import Answer, Kind, Passage, Quote, declined
from emdr2_hf.data.feedback import Excerpt, Review
from emdr2_hf.data.splitting import Span, trimmed
from emdr2_hf.index.corpus import Corpus
from emdr2_hf.readers.citing import quote_of, sentences_of
from emdr2_hf.storage.digests import text_digest


def selected(question: str, passage: Passage, start: int, end: int) -> Review:
    """The review that says that these characters of a passage are the answer."""
    spans = trimmed(passage.text, [start, end]) if 0 <= start < end <= len(passage.text) else []
    if not spans:
        raise InputError("Select some words of the passage.")
    excerpt = _excerpt(passage, spans[0])
    words = excerpt.text[excerpt.start : excerpt.end]
    is_whole = len(excerpt.text) - len(words) <= len(".")
    kind = "section" if len(sentences_of(words)) > 1 else "sentence" if is_whole else "phrase"
    return Review(question=question, outcome="answered", answer=words, kind=kind, excerpts=(excerpt,))


def accepted(question: str, answer: Answer) -> Review:
    """The review that says that an answer is right. It must stand in its evidence, so that it can lapse with that."""
    passages = {passage.id: passage for passage in answer.passages}
    if answer.kind in ("sentence", "section"):
        excerpts = tuple(_excerpt(passages[quote.passage_id], (quote.start, quote.end)) for quote in answer.evidence)
        return Review(question=question, outcome="answered", answer=answer.text, kind=answer.kind, excerpts=excerpts)
    for quote in answer.evidence:
        passage = passages[quote.passage_id]
        for start, end in passage.answer_offsets:
            if quote.start <= start < quote.end:
                return selected(question, passage, start, end)
    raise InputError("This answer is not in a passage word for word. Select the words that say it.")


def uncovered(question: str, nearest: Iterable[Passage]) -> Review:
    """The review that says that the documents lack the answer, as far as these passages show."""
    return Review(question=question, outcome="uncovered", nearest=tuple(dict.fromkeys(map(digest_of, nearest))))


def reviewed_answer(review: Review, corpus: Corpus, where: Mapping[str, Any] | None = None) -> Answer | None:
    """The answer of an answered question, while its sentences are in the passages that `where` admits."""
    if review.outcome != "answered":
        return None
    allowed = np.isin(np.arange(len(corpus)), corpus.matching(where)) if where else np.ones(len(corpus), bool)
    passages: dict[str, Passage] = {}
    evidence: list[Quote] = []
    for excerpt in review.excerpts:
        found = _find(excerpt, corpus, allowed)
        if found is None:
            return None
        passage, start = found
        passage = passages.get(passage.id, passage)
        offsets = (*passage.answer_offsets, (start + excerpt.start, start + excerpt.end))
        passages[passage.id] = replace(passage, answer_offsets=offsets)
        evidence.append(quote_of(passage, (start, start + len(excerpt.text)), holds_answer=True))
    return Answer(
        text=review.answer,
        kind=cast(Kind, review.kind),
        phrase=review.answer,
        score=0.0,
        confidence=1.0,
        passages=list(passages.values()),
        evidence=evidence,
        reviewed=True,
    )


def still_uncovered(review: Review, found: Sequence[Passage]) -> bool:
    """Whether the best passage for the question is one that the owner has seen. A new one may have the answer."""
    return review.outcome == "uncovered" and all(digest_of(passage) in review.nearest for passage in found[:1])


def in_the_light_of(review: Review | None, answer: Answer) -> Answer:
    """A model's answer; or a decline, if it comes from passages that the owner has found to lack the answer."""
    cited = [p for quote in answer.evidence for p in answer.passages if p.id == quote.passage_id]
    if review is None or not still_uncovered(review, cited or answer.passages):
        return answer
    return replace(declined(answer), reviewed=True)


def _excerpt(passage: Passage, span: Span) -> Excerpt:
    touched = [(start, end) for start, end in sentences_of(passage.text) if start < span[1] and span[0] < end]
    first = min(span[0], touched[0][0])
    last = max(span[1], touched[-1][1])
    document = passage.metadata.get("doc_id") or passage.id
    return Excerpt(passage.text[first:last], span[0] - first, span[1] - first, document, passage.title)


def _find(excerpt: Excerpt, corpus: Corpus, allowed: np.ndarray) -> tuple[Passage, int] | None:
    """The passage that has the excerpt, and where.

    While its section or its document exists, only that counts: the same sentence elsewhere may be of another product.
    """
    in_document = corpus.holds("doc_id", [excerpt.document])
    under_title = corpus.holds("title", [excerpt.title])
    scope = next((mask for mask in (in_document & under_title, in_document) if mask.any()), None)
    rows = np.flatnonzero(allowed if scope is None else allowed & scope)
    rows = rows[pc.match_substring(corpus.table["text"].take(rows), excerpt.text).to_numpy()]
    for passage in corpus.fetch(rows.tolist(), [None] * len(rows)):
        sentences = sentences_of(passage.text)
        ends = {end for _, end in sentences}
        for start, _ in sentences:
            if passage.text.startswith(excerpt.text, start) and start + len(excerpt.text) in ends:
                return passage, start
    return None


def digest_of(passage: Passage) -> str:
    return text_digest(passage.text)
