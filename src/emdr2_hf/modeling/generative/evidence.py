"""Encoded passages, and what the decoder makes of them: together, or each alone."""

import functools
import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from emdr2_hf.errors import InputError
from emdr2_hf.modeling.fast.chunks import on, plan_pairs, recomputed
from emdr2_hf.modeling.fast.encoding import encode
from emdr2_hf.modeling.fast.stock_engine import Observer, StockEngine
from emdr2_hf.modeling.fast.t5_kernels import PARTS
from emdr2_hf.modeling.fast.texts import Texts, unpacked
from emdr2_hf.processing.tokens import IGNORED_LABEL


@dataclass(frozen=True)
class Evidence:
    """Each question's encoded passages, end to end, without their padding."""

    engine: StockEngine
    states: Tensor  # [questions, tokens, width]
    bias: Tensor  # [questions, tokens]: the weighted log prior of a token's passage; -inf past a question's last token
    owner: Tensor  # [questions, tokens]: the number of a token's passage; K past a question's last token
    lengths: np.ndarray  # [questions, K]: the passages' tokens; 0 for an absent one

    @classmethod
    def encode(cls, engine: StockEngine, inputs: dict[str, Tensor], prior: Tensor, gradient_mass: float) -> Self:
        """From tokens [questions, K, length], and each passage's bias on the decoder's attention [questions, K]."""
        encoder = functools.partial(engine.encoder, inputs["input_ids"])
        width = engine.model.get_input_embeddings().embedding_dim
        texts = Texts(engine.model.get_encoder(), encoder, inputs, width, per_token=True, low_memory=engine.low_memory)
        lengths, k = texts.lengths.reshape(prior.shape), prior.shape[1]
        if not lengths.any(1).all():
            raise InputError("Every question needs at least one passage.")
        total = math.ceil(lengths.sum(1).max() / PARTS) * PARTS
        owners = np.stack([np.repeat(np.arange(k + 1), [*row, total - row.sum()]) for row in lengths])
        states = unpacked(encode(texts, gradient_mass), owners < k)
        owner = on(states.device, owners)
        bias = functional.pad(prior.to(states.device), (0, 1), value=-math.inf).gather(1, owner)
        return cls(engine, states, bias, owner, lengths)

    def logits(self, ids: Tensor, observe: Observer | None = None) -> Tensor:
        return self.engine.decode(ids, self.states, self.bias, observe=observe)

    def separate(self, passages: list[int] | slice = slice(None)) -> tuple[Tensor, Tensor]:
        """States and bias with a row for each of the questions x K passages, or for some. An absent one is a token."""
        starts = (self.lengths.cumsum(1) - self.lengths) * (self.lengths > 0)
        starts = (starts + np.arange(len(starts))[:, None] * self.states.shape[1]).ravel()[passages, None]
        lengths = self.lengths.ravel()[passages, None].clip(min=1)
        tokens, device = np.arange(lengths.max()), self.states.device
        states = functional.embedding(on(device, starts + np.minimum(tokens, lengths - 1)), self.states.flatten(0, 1))
        return states, torch.where(on(device, tokens < lengths).bool(), 0.0, -math.inf).to(states.dtype)

    def passage_log_likelihoods(self, ids: Tensor, labels: Tensor) -> Tensor:
        """Log p(answer token | one passage), [questions, K, tokens], for a chunk of such pairs at a time."""
        real, k, device = labels != IGNORED_LABEL, self.lengths.shape[1], labels.device
        ends = (real * torch.arange(1, real.shape[1] + 1, device=device)).amax(1).clamp(min=1).tolist()
        answers, words = np.repeat(ends, k).tolist(), self.engine.model.get_output_embeddings().weight.shape[0]

        def score(pairs: list[int], _states: Tensor) -> Tensor:
            questions, end = on(device, np.array(pairs) // k), answers[pairs[0]]
            logits = self.engine.decode(ids[questions, :end], *self.separate(pairs))
            return functional.pad(token_log_probs(logits, labels[questions, :end]), (0, labels.shape[1] - end))

        chunks = list(plan_pairs(answers, self.lengths.ravel().tolist(), words, device))
        scores = [recomputed(functools.partial(score, pairs), self.engine.low_memory, self.states) for pairs in chunks]
        return unpacked(torch.cat(scores)[on(device, np.concatenate(chunks).argsort())], self.lengths > 0)

    def attention_logits(self, start: Tensor) -> Tensor:
        """Each passage's mean cross-attention logit at the `start` token [questions, 1], as [questions, K]."""
        layers: list[Tensor] = []
        self.logits(start, lambda logits: layers.append(logits.float().mean((1, 2))))
        if not layers:
            raise InputError('This reader does not reveal its attention: it needs attn_implementation="sdpa".')
        return self._per_passage(torch.stack(layers).mean(0), "mean")

    def log_probs_and_attention(self, ids: Tensor, labels: Tensor) -> tuple[Tensor, Tensor | None]:
        """The labels' log-probabilities, and each passage's share of the attention paid while they are written."""
        real, layers = (labels != IGNORED_LABEL)[..., None], []

        def observe(logits: Tensor) -> None:
            weights = (logits.float() + self.bias[:, None, None]).softmax(-1).mean(1)
            layers.append((weights * real).sum(1) / real.sum(1))

        log_probs = token_log_probs(self.logits(ids, observe), labels)
        return log_probs, self._per_passage(torch.stack(layers).mean(0), "sum") if layers else None

    def _per_passage(self, values: Tensor, reduction: str) -> Tensor:
        totals = values.new_zeros(len(values), len(self.lengths[0]) + 1)
        return totals.scatter_reduce(1, self.owner, values, reduction, include_self=False)[:, :-1]


def token_log_probs(logits: Tensor, labels: Tensor) -> Tensor:
    """The fp32 log-probability of each label; 0 where the label is ignored."""
    losses = functional.cross_entropy(logits.float().flatten(0, 1), labels.flatten(), reduction="none")
    return -losses.view(labels.shape)
