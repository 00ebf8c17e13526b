"""Encoded passages, and what the decoder makes of them: together, or each alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from emdr2_hf.errors import InputError
from emdr2_hf.modeling.fast.chunks import encode_in_chunks, mask_lengths, recomputed
from emdr2_hf.modeling.fast.stock_engine import Observer, StockEngine
from emdr2_hf.modeling.fast.t5_kernels import PARTS
from emdr2_hf.processing.tokens import IGNORED_LABEL

_CPU_LOGITS_AT_ONCE = 2**22
_GPU_LOGITS_AT_ONCE = 2**24


@dataclass(frozen=True)
class Evidence:
    """Each question's encoded passages, end to end, without their padding."""

    engine: StockEngine
    states: Tensor  # [questions, tokens, width]
    bias: Tensor  # [questions, tokens]: the weighted log prior of a token's passage; -inf past a question's last token
    owner: Tensor  # [questions, tokens]: the number of a token's passage; K past a question's last token
    lengths: list[list[int]]  # of each question's K passages; 0 for an absent one

    @classmethod
    def encode(cls, engine: StockEngine, input_ids: Tensor, attention_mask: Tensor, prior: Tensor) -> Self:
        """From tokens [questions, K, length], and each passage's bias on the decoder's attention [questions, K]."""
        lengths, k = mask_lengths(attention_mask), input_ids.shape[1]
        if not all(map(any, lengths)):
            raise InputError("Every question needs at least one passage.")
        inputs = {"input_ids": input_ids.flatten(0, 1), "attention_mask": attention_mask.flatten(0, 1)}
        flat, width = [n for row in lengths for n in row], engine.model.get_input_embeddings().embedding_dim
        encoded = encode_in_chunks(engine.encoder(input_ids), inputs, flat, width, engine.low_memory)
        total = math.ceil(max(map(sum, lengths)) / PARTS) * PARTS
        pieces = []
        for q, row in enumerate(lengths):
            pieces += [encoded.pop(q * k + j)[:n] for j, n in enumerate(row) if n]
            pieces.append(pieces[-1].new_zeros(total - sum(row), pieces[-1].shape[1]))
        states = torch.cat(pieces).unflatten(0, (len(lengths), total))
        owners = np.stack([np.repeat(np.arange(k + 1), [*row, total - sum(row)]) for row in lengths])
        owner = torch.from_numpy(owners).to(states.device)
        bias = functional.pad(prior.to(states.device), (0, 1), value=-math.inf).gather(1, owner)
        return cls(engine, states, bias, owner, lengths)

    def logits(self, ids: Tensor, observe: Observer | None = None) -> Tensor:
        return self.engine.decode(ids, self.states, self.bias, observe=observe)

    def separate(self) -> tuple[Tensor, Tensor]:
        """States and bias with a row for each of the questions x K passages. An absent one is a token of zeros."""
        parts = (self._passages(q) for q in range(len(self.lengths)))
        return _padded([p if len(p) else p.new_zeros(1, p.shape[1]) for passages in parts for p in passages])

    def passage_log_likelihoods(self, ids: Tensor, labels: Tensor) -> Tensor:
        """Log p(answer token | one passage), [questions, K, tokens], a few passages' logits at a time."""
        real = labels != IGNORED_LABEL
        ends = (real * torch.arange(1, real.shape[1] + 1, device=real.device)).amax(1).clamp(min=1).tolist()
        budget = _CPU_LOGITS_AT_ONCE if labels.is_cpu else _GPU_LOGITS_AT_ONCE
        vocabulary = self.engine.model.get_output_embeddings().weight.shape[0]
        absent = self.bias.new_zeros(labels.shape[1])

        def score(ids: Tensor, labels: Tensor, *passages: Tensor) -> Tensor:
            logits = self.engine.decode(ids.expand(len(passages), -1), *_padded(passages))
            log_probs = token_log_probs(logits, labels.expand(len(passages), -1))
            return functional.pad(log_probs, (0, len(absent) - len(ids)))

        rows = []
        for q, (lengths, end) in enumerate(zip(self.lengths, ends, strict=True)):
            passages = self._passages(q)
            present = sorted((j for j, n in enumerate(lengths) if n), key=lengths.__getitem__)
            scores: dict[int, Tensor] = {}
            at_once = max(1, budget // (end * vocabulary))
            for start in range(0, len(present), at_once):
                chunk = present[start : start + at_once]
                inputs = (ids[q, :end], labels[q, :end], *(passages[j] for j in chunk))
                scores.update(zip(chunk, recomputed(score, self.engine.low_memory, *inputs), strict=True))
            rows.append(torch.stack([scores.get(j, absent) for j in range(len(lengths))]))
        return torch.stack(rows)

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

    def _passages(self, question: int) -> Sequence[Tensor]:
        lengths = self.lengths[question]
        return self.states[question, : sum(lengths)].split(lengths)

    def _per_passage(self, values: Tensor, reduction: str) -> Tensor:
        totals = values.new_zeros(len(values), len(self.lengths[0]) + 1)
        return totals.scatter_reduce(1, self.owner, values, reduction, include_self=False)[:, :-1]


def token_log_probs(logits: Tensor, labels: Tensor) -> Tensor:
    """The fp32 log-probability of each label; 0 where the label is ignored."""
    losses = functional.cross_entropy(logits.float().flatten(0, 1), labels.flatten(), reduction="none")
    return -losses.view(labels.shape)


def _padded(passages: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    bias = pad_sequence([p.new_zeros(len(p)) for p in passages], batch_first=True, padding_value=-math.inf)
    return pad_sequence(list(passages), batch_first=True), bias
