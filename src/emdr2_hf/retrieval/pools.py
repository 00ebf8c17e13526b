"""Rank many, read few: which passages of a deep pool the reader is asked about in training."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from emdr2_hf.metrics.text import has_answer
from emdr2_hf.outputs import NO_PASSAGE
from emdr2_hf.processing.batches import Example
from emdr2_hf.retrieval.search import Hits, Retrieval


def pooled_example(
    retrieval: Retrieval, hits: Hits, question: str, gold: Sequence[str], top_k: int, picks: int, stored: bool = False
) -> Example:
    """A question whose first `top_k` hits are fused, and whose others are a pool. `stored` adds the index's vectors.

    The first of the `gold` answers is the one to train on, and a passage may hold any.

    A reader can copy an answer from a wrong passage that happens to hold it. So others that hold it are judged only if
    none of the fused ones does, and only if they are few enough for that to mean something. Those that hold it and are
    not judged leave the pool, since nothing says that they are wrong.
    """
    passages, rest = retrieval.passages(hits), range(top_k, len(hits.rows))
    order, picked = list(range(len(passages))), []
    if rest and gold:
        holds = [has_answer(passage.text, gold) for passage in passages]
        if not any(holds[:top_k]) and 2 * sum(holds) <= len(holds):
            picked = [n for n in rest if has_answer(passages[n].text, gold[0])][:picks]
        order = [*range(top_k), *picked, *(n for n in rest if not holds[n])]
    kept = hits.take(order)
    vectors = retrieval.index.vectors_of(kept.rows) if stored else None
    counts = (top_k, top_k + len(picked)) if rest else (None, None)
    answer = gold[0] if gold else None
    return Example(question, [passages[n] for n in order] or [NO_PASSAGE], answer, None, kept.terms, vectors, *counts)


def for_whole_pool(values: Tensor | None, judged: Tensor, pool: Tensor | None) -> Tensor | None:
    """The reader's `values` [questions, judged passages, ...], with the worst one's for each other passage of the pool.

    So a passage that was not judged loses to a better one that was, and learns nothing where none is any good.
    """
    if values is None or pool is None:
        return values
    worst = values.reshape(*judged.shape, -1).sum(-1).masked_fill(~judged, math.inf).argmin(1, keepdim=True)
    places, rows = torch.arange(pool.shape[1], device=pool.device), torch.arange(len(pool), device=pool.device)
    own, shape = places < judged.sum(1, keepdim=True), (*pool.shape, *[1] * (values.ndim - 2))
    spread = values[rows[:, None], places.where(own, worst)]
    return spread.where(own.view(shape), spread.detach()) * pool.view(shape)  # a copy must not train the reader
