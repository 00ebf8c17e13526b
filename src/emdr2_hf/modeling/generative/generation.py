"""Greedy search, beams and sampling over encoded passages, by transformers' own `generate`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationConfig, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from emdr2_hf.components.decoders import Decoded, DecodingInput
from emdr2_hf.errors import InputError
from emdr2_hf.modeling.fast.stock_engine import CACHE
from emdr2_hf.modeling.generative.evidence import Evidence, token_log_probs
from emdr2_hf.processing.tokens import IGNORED_LABEL

_SCORED_AT_ONCE = 8


def start_token(settings: GenerationConfig) -> int:
    return int(settings.bos_token_id if settings.decoder_start_token_id is None else settings.decoder_start_token_id)


class Generation:
    """The ways to write answers from one batch's evidence, with the given options of `generate`."""

    def __init__(self, evidence: Evidence, max_answer_length: int, options: dict[str, Any]) -> None:
        self.evidence, self._engine = evidence, evidence.engine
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
        (states, bias), questions = self.evidence.separate(), len(self.evidence.states)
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
        engine, count, ends = self._engine, len(states), self._ends()
        writing = torch.arange(count)

        def step(ids: Tensor, cache: Any) -> Tensor:
            nonlocal states, bias, writing
            if not ids.is_cpu or len(ids) != count:  # beams come and go
                return engine.decode(ids, states, bias, cache)
            going = (~torch.isin(ids[writing, -1], ends)).nonzero()[:, 0]
            if cache.get_seq_length() and 0 < len(going) < len(writing):  # a start token may be an end token too
                cache.batch_select_indices(going)
                states, bias, writing = states[going], bias[going], writing[going]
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
        self.inner, self.questions, self.k = inner, questions, k

    def spread(self, rows: Tensor) -> Tensor:
        return rows.unflatten(0, (self.questions, -1)).repeat_interleave(self.k, 0).flatten(0, 1)

    def get_seq_length(self, *_: Any, **__: Any) -> int:
        return int(self.inner.get_seq_length())

    def reorder_cache(self, chosen: Tensor) -> None:
        beams = len(chosen) // self.questions
        rows = torch.arange(len(chosen) * self.k, device=chosen.device)
        self.inner.reorder_cache(rows - rows % beams + self.spread(chosen) % beams)
