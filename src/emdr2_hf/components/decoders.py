"""Decoding rules make one answer per question from the reader and its K passages."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from emdr2_hf.registry import Registry


@dataclass(frozen=True, kw_only=True)
class Decoded:
    """Answers' `ids` [questions, tokens], log-probabilities [questions], and each passage's share [questions, K]."""

    ids: Tensor
    scores: Tensor
    reliance: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class DecodingInput:
    """The ways in which a rule can have a batch read. Each uses the caller's options, such as `num_beams`.

    Attributes:
        retrieval_log_probs: log p(passage | question), [questions, K]; -inf where a question has no k-th passage.
        read_together: Fusion-in-Decoder.
        read_alone: each passage's own answer, as ids [questions, K, tokens] and log-probabilities [questions, K].
        read_mixed: takes a function from the passages' next-token log-probabilities [questions, beams, K, vocabulary]
            to one distribution [questions, beams, vocabulary]. Gives the ids [questions, tokens], and each passage's
            log-probability of each generated token [questions, K, tokens], which is 0 after the answer's end.
    """

    retrieval_log_probs: Tensor
    read_together: Callable[[], Decoded]
    read_alone: Callable[[], tuple[Tensor, Tensor]]
    read_mixed: Callable[[Callable[[Tensor], Tensor]], tuple[Tensor, Tensor]]


decoders: Registry[Callable[[DecodingInput], Decoded]] = Registry("decoding", "decoders")


@decoders.register("fused")
def fused(batch: DecodingInput) -> Decoded:
    return batch.read_together()


@decoders.register("marginal")
def vote(batch: DecodingInput) -> Decoded:
    """Each passage votes for its own answer, with the weight p(answer | passage) p(passage)."""
    ids, log_probs = batch.read_alone()
    agree = (ids[:, :, None] == ids[:, None]).all(-1)
    votes = torch.where(agree, (log_probs + batch.retrieval_log_probs)[:, None], -math.inf)
    scores, winner = votes.logsumexp(2).max(1)
    rows = torch.arange(len(ids), device=ids.device)
    return Decoded(ids=ids[rows, winner], scores=scores, reliance=votes[rows, winner].softmax(1))


@decoders.register("marginal_token")
def mix_each_token(batch: DecodingInput) -> Decoded:
    """Each token is drawn from sum_k p(token | passage k) p(passage k)."""
    prior = batch.retrieval_log_probs[..., None]
    ids, log_probs = batch.read_mixed(lambda next_token: (next_token + prior[:, None]).logsumexp(2))
    posterior = (log_probs.sum(2) + batch.retrieval_log_probs).softmax(1)
    return Decoded(ids=ids, scores=(log_probs + prior).logsumexp(1).sum(1), reliance=posterior)
