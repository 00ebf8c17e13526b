"""Which sentences to ask about."""

from collections.abc import Iterator
from itertools import count

import numpy as np
import pyarrow.compute as pc

from emdr2_hf.data.sentences import sentence_spans
from emdr2_hf.index.corpus import Corpus
from emdr2_hf.outputs import Passage

_SHORTEST = 25  # characters of a sentence that may state a fact


def spread_sentences(corpus: Corpus, seed: int) -> Iterator[tuple[Passage, str]]:
    """Every document has a turn before any has two, and every passage too. No sentence comes twice."""
    rows = np.random.default_rng([seed, 0]).permutation(len(corpus))
    documents = (
        pc.coalesce(corpus.table["doc_id"], corpus.table["id"])
        .combine_chunks()
        .dictionary_encode()
        .indices.to_numpy()[rows]
    )
    order = np.argsort(documents, kind="stable")
    turns = np.empty(len(rows), np.int64)
    turns[order] = np.arange(len(rows)) - np.searchsorted(documents[order], documents[order])
    left = rows[np.argsort(turns, kind="stable")].tolist()
    for turn in count():
        rows_with_more = []
        for row in left:
            (passage,) = corpus.fetch([row], [None])
            sentences = [passage.text[start:end] for start, end in sentence_spans(passage.text)]
            if turn < len(sentences := [text for text in sentences if len(text) >= _SHORTEST]):
                rows_with_more.append(row)
                yield passage, sentences[np.random.default_rng([seed, 1, row]).permutation(len(sentences))[turn]]
        if not (left := rows_with_more):
            return
