"""Writing answers from encoded passages, and the rules that make one answer of several passages."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import DynamicCache, GenerationConfig, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from emdr2_hf.backbones.chunks import Texts, on, plan_pairs, recomputed, unpacked
from emdr2_hf.core.errors import InputError
from emdr2_hf.core.registry import Registry
from emdr2_hf.processing.tokens import IGNORED_LABEL
from emdr2_hf.readers.engines import CACHE, PARTS, Observer, StockEngine

# Encoded passages, and what the decoder makes of them: together, or each alone.


@dataclass(frozen=True)
class Evidence:
    """Each question's encoded passages, end to end, without their padding."""

    engine: StockEngine
    states: Tensor  # [questions, tokens, width]
    bias: Tensor  # [questions, tokens]: the weighted log prior of a token's passage; -inf past a question's last token
    owner: Tensor  # [questions, tokens]: the number of a token's passage; K past a question's last token
    lengths: np.ndarray  # [questions, K]: the passages' tokens; 0 for an absent one

    @classmethod
    def encode(cls, engine: StockEngine, inputs: dict[str, Tensor], prior: Tensor) -> Self:
        """From tokens [questions, K, length], and each passage's bias on the decoder's attention [questions, K]."""
        encoder = functools.partial(engine.encoder, inputs["input_ids"])
        width = engine.model.get_input_embeddings().embedding_dim
        texts = Texts(encoder, inputs, width, per_token=True, low_memory=engine.low_memory)
        lengths = texts.lengths.reshape(prior.shape)
        k = prior.shape[1]
        if not lengths.any(1).all():
            raise InputError("Every question needs at least one passage.")
        total = math.ceil(lengths.sum(1).max() / PARTS) * PARTS
        owners = np.stack([np.repeat(np.arange(k + 1), [*row, total - row.sum()]) for row in lengths])
        states = unpacked(texts.encode(), owners < k)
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
        tokens = np.arange(lengths.max())
        device = self.states.device
        states = functional.embedding(on(device, starts + np.minimum(tokens, lengths - 1)), self.states.flatten(0, 1))
        return states, torch.where(on(device, tokens < lengths).bool(), 0.0, -math.inf).to(states.dtype)

    def passage_log_likelihoods(self, ids: Tensor, labels: Tensor) -> Tensor:
        """Log p(answer token | one passage), [questions, K, tokens], for a chunk of such pairs at a time."""
        real = labels != IGNORED_LABEL
        k = self.lengths.shape[1]
        device = labels.device
        ends = (real * torch.arange(1, real.shape[1] + 1, device=device)).amax(1).clamp(min=1).tolist()
        answers = np.repeat(ends, k).tolist()
        words = self.engine.model.get_output_embeddings().weight.shape[0]

        def score(pairs: list[int], _states: Tensor) -> Tensor:
            questions = on(device, np.array(pairs) // k)
            end = answers[pairs[0]]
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
        real = (labels != IGNORED_LABEL)[..., None]
        layers = []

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


# Decoding rules make one answer per question from the reader and its K passages.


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


# Greedy search, beams and sampling over encoded passages, by transformers' own `generate`.


_SCORED_AT_ONCE = 8


def start_token(settings: GenerationConfig) -> int:
    return int(settings.bos_token_id if settings.decoder_start_token_id is None else settings.decoder_start_token_id)


class Generation:
    """The ways to write answers from one batch's evidence, with the given options of `generate`."""

    def __init__(self, evidence: Evidence, max_answer_length: int, options: dict[str, Any]) -> None:
        self.evidence = evidence
        self._engine = evidence.engine
        self._settings = options.get("generation_config") or self._engine.model.generation_config
        unlimited = all(options.get(n, getattr(self._settings, n)) is None for n in ("max_length", "max_new_tokens"))
        self._options = options | ({"max_new_tokens": max_answer_length} if unlimited else {})

    def decoding_input(self, log_prior: Tensor) -> DecodingInput:
        return DecodingInput(
            retrieval_log_probs=log_prior, read_together=self._together, read_alone=self._alone, read_mixed=self._mixed
        )

    def fused(self) -> Any:
        """Whatever `generate` returns for these options."""
        return self._from_states(self.evidence.states, self.evidence.bias)

    def _together(self) -> Decoded:
        ids = self._answers(self.evidence.states, self.evidence.bias)
        labels = self._labels(ids, len(self.evidence.states))
        log_probs, reliance = self.evidence.log_probs_and_attention(ids[:, :-1], labels)
        return Decoded(ids=ids, scores=log_probs.sum(1), reliance=reliance)

    def _alone(self) -> tuple[Tensor, Tensor]:
        states, bias = self.evidence.separate()
        ids = self._answers(states, bias)
        parts = (tensor.split(_SCORED_AT_ONCE) for tensor in (ids, self._labels(ids, len(states)), states, bias))
        scores = [
            token_log_probs(self._engine.decode(part[:, :-1], *evidence), labels).sum(1)
            for part, labels, *evidence in zip(*parts, strict=True)
        ]
        shape = (len(self.evidence.states), -1)
        return ids.unflatten(0, shape), torch.cat(scores).view(shape)

    def _mixed(self, mix: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        states, bias = self.evidence.separate()
        questions = len(self.evidence.states)
        cache = _CachePerPassage(self._engine.new_cache(), questions, len(states) // questions)

        def step(ids: Tensor, _: Any) -> Tensor:
            logits = self._engine.decode(cache.spread(ids), states, bias, cache.inner)[:, -1].float()
            log_probs = logits.log_softmax(-1).unflatten(0, (questions, cache.k, -1)).transpose(1, 2)
            return mix(log_probs).flatten(0, 1)[:, None]

        ids = self._run(step, questions, cache)
        labels = self._labels(ids, questions)
        return ids, self.evidence.passage_log_likelihoods(ids[:, :-1], labels)

    def _answers(self, states: Tensor, bias: Tensor) -> Any:
        """As `_from_states`, but a finished answer is not computed further. Finding one would make a GPU wait."""
        engine = self._engine
        count = len(states)
        ends = self._ends()
        writing = torch.arange(count)

        def step(ids: Tensor, cache: Any) -> Tensor:
            nonlocal states, bias, writing
            if not ids.is_cpu or len(ids) != count:  # beams come and go
                return engine.decode(ids, states, bias, cache)
            going = (~torch.isin(ids[writing, -1], ends)).nonzero()[:, 0]
            if cache.get_seq_length() and 0 < len(going) < len(writing):  # a start token may be an end token too
                cache.batch_select_indices(going)
                states = states[going]
                bias = bias[going]
                writing = writing[going]
            logits = engine.decode(ids[writing], states, bias, cache)
            return logits.new_zeros(count, *logits.shape[1:]).index_put_((writing,), logits)

        return self._run(step, count, engine.new_cache())

    def _ends(self) -> Tensor:
        end = self._options.get("eos_token_id") or self._settings.eos_token_id
        end = self._engine.model.generation_config.eos_token_id if end is None else end
        return torch.tensor(end, device=self.evidence.states.device)

    def _from_states(self, states: Tensor, bias: Tensor) -> Any:
        engine = self._engine
        return self._run(lambda ids, cache: engine.decode(ids, states, bias, cache), len(states), engine.new_cache())

    def _run(self, step: Callable[[Tensor, Any], Tensor], rows: int, cache: Any) -> Any:
        model = self._engine.model
        start = torch.full((rows, 1), start_token(model.generation_config), device=self.evidence.states.device)
        # The mask says that the start token, which for T5 is also the padding token, is not padding.
        inputs = {"attention_mask": torch.ones_like(start), CACHE: cache}
        return _Decoder(model, step).generate(start, **self._options, **inputs)

    def _labels(self, ids: Any, rows: int) -> Tensor:
        """The generated tokens, up to and including the end of each answer."""
        if not isinstance(ids, Tensor) or len(ids) != rows:
            raise InputError('This gives one answer per question. For more, use generate() with decoding="fused".')
        ends = torch.isin(ids[:, 1:], self._ends()).long()
        return ids[:, 1:].masked_fill(ends.cumsum(1) > ends, IGNORED_LABEL)


class _Decoder(PreTrainedModel, GenerationMixin):
    """A decoding step posing as a language model, so that beams do not copy the evidence."""

    def __init__(self, model: PreTrainedModel, step: Callable[[Tensor, Any], Tensor]) -> None:
        super().__init__(PreTrainedConfig(vocab_size=model.get_output_embeddings().weight.shape[0]))
        self.embeddings = model.get_input_embeddings()  # tells generate the device
        self.generation_config = model.generation_config
        self._step = step

    def forward(
        self, input_ids: Tensor, attention_mask: Any = None, cache: Any = None, past_key_values: Any = None, **_: Any
    ) -> CausalLMOutputWithPast:
        return CausalLMOutputWithPast(logits=self._step(input_ids, cache), **{CACHE: cache})

    def prepare_inputs_for_generation(self, input_ids: Tensor, **kwargs: Any) -> dict[str, Any]:
        return {"input_ids": input_ids[:, kwargs[CACHE].get_seq_length() :], "cache": kwargs[CACHE]}


class _CachePerPassage(DynamicCache):
    """Shows `generate` a row per (question, beam), and keeps one per (question, passage, beam)."""

    def __init__(self, inner: Any, questions: int, k: int) -> None:
        super().__init__()
        self.inner = inner
        self.questions = questions
        self.k = k

    def spread(self, rows: Tensor) -> Tensor:
        return rows.unflatten(0, (self.questions, -1)).repeat_interleave(self.k, 0).flatten(0, 1)

    def get_seq_length(self, *_: Any, **__: Any) -> int:
        return int(self.inner.get_seq_length())

    def reorder_cache(self, chosen: Tensor) -> None:
        beams = len(chosen) // self.questions
        rows = torch.arange(len(chosen) * self.k, device=chosen.device)
        self.inner.reorder_cache(rows - rows % beams + self.spread(chosen) % beams)
