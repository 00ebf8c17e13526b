"""Fusion-in-Decoder, and the interface that it shares with the decoder-only way of reading."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from emdr2_hf.core.devices import computing, inference, on_device
from emdr2_hf.processing.inputs import Batch, Example
from emdr2_hf.processing.reader_inputs import ReaderProcessor, reader_batch
from emdr2_hf.readers.base import Reading
from emdr2_hf.readers.engines import StockEngine, T5Engine
from emdr2_hf.readers.generation import Decoded, Evidence, Generation, decoders, start_token


class WritingReader(Protocol):
    """What a `Method` needs of an `EMDR2FiDReader`. `seq2seq` is its backbone, of either kind."""

    config: PreTrainedConfig
    processor: ReaderProcessor
    seq2seq: PreTrainedModel
    generation_config: GenerationConfig
    run_precision: str | None
    dtype: torch.dtype


class Likelihoods(Protocol):
    """What a reader makes of a batch's right answers. Nothing is computed until it is asked for."""

    def together(self) -> Tensor:
        """The logits of p(answer | question, all the passages), [questions, tokens, vocabulary]."""

    def alone(self) -> Tensor:
        """Log p(answer token | question, one passage), [questions, K, tokens]."""

    def attention(self) -> Tensor:
        """Each passage's mean attention logit, [questions, K]."""


class Method(Protocol):
    """How a kind of backbone reads. `log_prior` is log p(passage | question), [questions, K], or -inf for none."""

    def answer(self, examples: list[Example], log_prior: Tensor, **options: Any) -> list[Reading]:
        """Write each question's answer from its passages."""

    def write(self, instructions: list[str], most_tokens: int) -> list[Reading]:
        """Follow each instruction."""

    def likelihoods(self, batch: Batch, log_prior: Tensor | None) -> Likelihoods:
        """Of the answers in a `reader_batch`. If it has a `fused_mask`, only those passages are read together."""

    def generate(self, batch: Batch, log_prior: Tensor | None, **options: Any) -> Any:
        """The answers' token ids."""


class FusionInDecoder:
    """Passages are encoded one by one, each with the question, and the decoder attends to all of them."""

    def __init__(self, reader: WritingReader) -> None:
        self._reader = reader
        self.model = reader.seq2seq
        self._config = reader.config

    def answer(self, examples: list[Example], log_prior: Tensor, **options: Any) -> list[Reading]:
        batch, cut = reader_batch(self._reader.processor, examples)
        decoded = self._decode(on_device(batch, self.model.device), log_prior, **options)
        texts = self._texts(decoded.ids)
        scores = decoded.scores.tolist()
        truncated = self._lack_an_end(decoded.ids, options)
        reliance = [None] * len(texts) if decoded.reliance is None else decoded.reliance.tolist()
        return [
            Reading(texts[n], scores[n], truncated[n], reliance[n], cut=[p for p in example.passages if p in cut])
            for n, example in enumerate(examples)
        ]

    def write(self, instructions: list[str], most_tokens: int) -> list[Reading]:
        processor = self._reader.processor
        batch = processor.pad([[ids] for ids in processor.instructions(instructions)])
        ids = self.generate(on_device(batch, self.model.device), None, max_new_tokens=most_tokens, decoding="fused")
        return [Reading(text) for text in self._texts(ids)]

    def likelihoods(self, batch: Batch, log_prior: Tensor | None) -> Likelihoods:
        return _SharedEncoding(self, batch, log_prior)

    def generate(self, batch: Batch, log_prior: Tensor | None, **options: Any) -> Any:
        decoding = options.pop("decoding", self._config.decoding)
        if decoding != "fused":
            return self._decode(batch, log_prior, decoding, **options).ids
        with self._writing(batch, log_prior, options) as generation:
            return generation.fused()

    def computing(self) -> AbstractContextManager[None]:
        return computing(self.model.device, self._reader.run_precision or self._config.precision)

    def encode(
        self, input_ids: Tensor, attention_mask: Tensor | None, log_prior: Tensor | None, fused: Tensor | None = None
    ) -> Evidence:
        """A passage that is not `fused` is encoded, but the decoder sees it only when it reads that one alone."""
        if attention_mask is None:
            attention_mask = torch.ones_like(input_ids)
        if input_ids.ndim == 2:  # one passage for each question
            input_ids = input_ids[:, None]
            attention_mask = attention_mask[:, None]
        bias = torch.zeros(input_ids.shape[:2], device=input_ids.device)
        if log_prior is not None and self._config.prior_weight:
            bias = self._config.prior_weight * log_prior.detach().to(bias)
        if fused is not None:
            bias = bias.masked_fill(~fused, -math.inf)
        kind = T5Engine if self._config.fast_path and T5Engine.supports(self.model) else StockEngine
        engine = kind(self.model, self._config.low_memory)
        return Evidence.encode(engine, {"input_ids": input_ids, "attention_mask": attention_mask}, bias)

    @contextmanager
    def _writing(self, batch: Batch, log_prior: Tensor | None, options: dict[str, Any]) -> Iterator[Generation]:
        """The ways to answer from a batch, with those options of `generate`."""
        with self.computing(), inference(self.model):
            evidence = self.encode(batch["input_ids"], batch.get("attention_mask"), log_prior)
            yield Generation(evidence, self._config.max_answer_length, options)

    def _decode(self, batch: Batch, log_prior: Tensor | None, decoding: str | None = None, **options: Any) -> Decoded:
        rule = decoders.get(self._config.decoding if decoding is None else decoding)
        with self._writing(batch, log_prior, options) as generation:
            evidence = generation.evidence
            absent = torch.tensor(evidence.lengths, device=evidence.bias.device) == 0
            logits = torch.zeros_like(absent) if log_prior is None else log_prior.to(absent.device)
            among_the_present = logits.float().masked_fill(absent, -math.inf).log_softmax(1)
            return rule(generation.decoding_input(among_the_present))

    def _texts(self, ids: Tensor) -> list[str]:
        tokenizer = self._reader.processor.text.tokenizer
        return [text.strip() for text in tokenizer.batch_decode(ids, skip_special_tokens=True)]

    def _lack_an_end(self, ids: Tensor, options: dict[str, Any]) -> list[bool]:
        own = self.model.generation_config
        settings = options.get("generation_config") or own
        end = options.get("eos_token_id") or settings.eos_token_id or own.eos_token_id
        has_end = torch.isin(ids[:, 1:], torch.tensor(end, device=ids.device)).any(1)
        return list((~has_end).tolist())


class _SharedEncoding:
    """The passages are encoded once, for reading them together and each alone."""

    def __init__(self, method: FusionInDecoder, batch: Batch, log_prior: Tensor | None) -> None:
        self._method = method
        self._batch = batch
        self._log_prior = log_prior
        self._records_gradients = torch.is_grad_enabled()

    def together(self) -> Tensor:
        evidence = self._evidence
        with self._method.computing():
            return evidence.logits(self._decoder_inputs)

    def alone(self) -> Tensor:
        evidence, batch = self._evidence, self._batch
        with self._method.computing():
            if "single_input_ids" in batch:  # the same passages, without their neighbours
                evidence = self._method.encode(batch["single_input_ids"], batch.get("single_attention_mask"), None)
            return evidence.passage_log_likelihoods(self._decoder_inputs, batch["labels"])

    def attention(self) -> Tensor:
        evidence = self._evidence
        with self._method.computing(), inference(self._method.model):
            return evidence.attention_logits(self._decoder_inputs[:, :1])

    @cached_property
    def _evidence(self) -> Evidence:
        """`together` needs its gradient, even if `alone` is the first to ask, under a stopped gradient."""
        batch = self._batch
        with torch.set_grad_enabled(self._records_gradients), self._method.computing():
            mask = batch.get("attention_mask")
            fused = batch.get("fused_mask")
            return self._method.encode(batch["input_ids"], mask, self._log_prior, fused)

    @cached_property
    def _decoder_inputs(self) -> Tensor:
        """The labels, shifted by one."""
        model, batch = self._method.model, self._batch
        if "decoder_input_ids" in batch:
            return batch["decoder_input_ids"]
        if hasattr(model, "prepare_decoder_input_ids_from_labels"):
            shifted: Tensor = model.prepare_decoder_input_ids_from_labels(labels=batch["labels"])
            return shifted
        return functional.pad(batch["labels"][:, :-1].clamp(min=0), (1, 0), value=start_token(model.generation_config))
