"""Rank many, read few: which of the ranked passages the reader is asked about."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from emdr2_hf.configuration import EMDR2Config
from emdr2_hf.metrics.text import has_answer
from emdr2_hf.outputs import NO_PASSAGE, Passage
from emdr2_hf.processing.batches import Example, given_scores
from emdr2_hf.retrieval.search import Hits, Retrieval
from emdr2_hf.retrieval.weights import temperature

_FEWEST_IN_TRAINING = 2  # with one passage, a retriever that is sure and wrong would learn nothing


def most_probable(passages: list[Passage], config: EMDR2Config, mass: float, fewest: int = 1) -> list[Passage]:
    """The fewest passages that hold `mass` of the retriever's probability, in their order."""
    if mass >= 1 or not passages or passages[0].score is None:
        return passages
    logits = given_scores([passages])[0].double() / temperature(config.retriever)
    ranked = logits.softmax(0).sort(descending=True, stable=True)
    needed = max(fewest, int((ranked.values.cumsum(0) - ranked.values < mass).sum()))
    return [passages[row] for row in sorted(ranked.indices[:needed].tolist())]


def trained_on(passages: list[Passage], config: EMDR2Config) -> list[Passage]:
    return most_probable(passages, config, config.passage_mass, _FEWEST_IN_TRAINING)


def pooled_example(
    retrieval: Retrieval,
    hits: Hits,
    question: str,
    gold: Sequence[str],
    top_k: int,
    config: EMDR2Config,
    stored: bool = False,
) -> Example:
    """A question whose first `top_k` hits are fused, and whose others are a pool. `stored` adds the index's vectors.

    The first of the `gold` answers is the one to train on, and a passage may hold any. With them, a hit that
    `passage_mass` leaves unread joins the pool if there is one, and is dropped otherwise.

    A reader can copy an answer from a wrong passage that happens to hold it. So others that hold it are judged only if
    none of the fused ones does, and only if they are few enough for that to mean something. Those that hold it and are
    not judged leave the pool, since nothing says that they are wrong.
    """
    passages = retrieval.passages(hits)
    read = len(trained_on(passages[:top_k], config)) if gold else top_k
    passages, top_k = passages if len(passages) > top_k else passages[:read], read
    rest, order, picked = range(top_k, len(passages)), list(range(len(passages))), []
    if rest and gold:
        holds = [has_answer(passage.text, gold) for passage in passages]
        if not any(holds[:top_k]) and 2 * sum(holds) <= len(holds):
            picked = [n for n in rest if has_answer(passages[n].text, gold[0])][: config.pool_picks]
        order = [*range(top_k), *picked, *(n for n in rest if not holds[n])]
    kept = hits.take(order)
    vectors = retrieval.index.vectors_of(kept.rows) if stored else None
    fused, judged = (top_k, top_k + len(picked)) if rest else (None, None)
    answer = gold[0] if gold else None
    ordered = [passages[n] for n in order] or [NO_PASSAGE]
    return Example(question, ordered, answer, None, kept.terms, vectors, fused, judged, accepted=gold[1:])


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
