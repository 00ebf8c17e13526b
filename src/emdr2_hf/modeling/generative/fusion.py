"""Fusion-in-Decoder: passages are encoded one by one, and the decoder attends to all of them."""

import math
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from emdr2_hf.components.decoders import Decoded, decoders
from emdr2_hf.devices import computing, inference, on_device, without_gradients
from emdr2_hf.interfaces import Seq2SeqReader
from emdr2_hf.modeling.fast.stock_engine import StockEngine
from emdr2_hf.modeling.fast.t5_engine import T5Engine
from emdr2_hf.modeling.generative.evidence import Evidence, token_log_probs
from emdr2_hf.modeling.generative.generation import Generation, start_token
from emdr2_hf.modeling.generative.method import Likelihoods
from emdr2_hf.processing.batches import Batch, Example, reader_batch
from emdr2_hf.readers.base import Reading


class FusionInDecoder:
    def __init__(self, reader: Seq2SeqReader) -> None:
        self._reader, self._model, self._config = reader, reader.seq2seq, reader.config

    def answer(self, examples: list[Example], log_prior: Tensor, **options: Any) -> list[Reading]:
        batch, cut = reader_batch(self._reader.processor, examples)
        batch = on_device(batch, self._model.device)
        decoded = self.decode(batch["input_ids"], batch["attention_mask"], log_prior, **options)
        texts = self._reader.processor.text.tokenizer.batch_decode(decoded.ids, skip_special_tokens=True)
        reliance = [None] * len(texts) if decoded.reliance is None else decoded.reliance.tolist()
        settings = options.get("generation_config") or self._model.generation_config
        end = options.get("eos_token_id") or settings.eos_token_id or self._model.generation_config.eos_token_id
        truncated = ~torch.isin(decoded.ids[:, 1:], torch.tensor(end, device=decoded.ids.device)).any(1)
        rows = zip(examples, texts, decoded.scores.tolist(), truncated.tolist(), reliance, strict=True)
        return [
            Reading(text.strip(), score, is_cut, shares, cut=[passage for passage in e.passages if passage in cut])
            for e, text, score, is_cut, shares in rows
        ]

    def write(self, instructions: list[str], most_tokens: int) -> list[Reading]:
        processor = self._reader.processor
        batch = on_device(processor.pad([[ids] for ids in processor.instructions(instructions)]), self._model.device)
        ids = self.generate(batch, None, max_new_tokens=most_tokens, decoding="fused")
        return [Reading(text.strip()) for text in processor.text.tokenizer.batch_decode(ids, skip_special_tokens=True)]

    def logits(self, batch: Batch, log_prior: Tensor | None) -> Tensor:
        ids = batch["decoder_input_ids"] if "decoder_input_ids" in batch else self.decoder_inputs(batch["labels"])
        with self.computing():
            return self.encode(batch["input_ids"], batch.get("attention_mask"), log_prior).logits(ids)

    def generate(self, batch: Batch, log_prior: Tensor | None, **options: Any) -> Any:
        inputs = batch["input_ids"], batch.get("attention_mask"), log_prior
        if (decoding := options.pop("decoding", self._config.decoding)) != "fused":
            return self.decode(*inputs, decoding, **options).ids
        with self.writing(*inputs, **options) as generation:
            return generation.fused()

    def likelihoods(self, batch: Batch, log_prior: Tensor, needs: Collection[str]) -> Likelihoods:
        labels, learns = batch["labels"], "passage_likelihoods_with_grad" in needs
        ids, alone, logits, attention = self.decoder_inputs(labels), None, None, None
        with self.computing():
            evidence = single = self.encode(batch["input_ids"], batch["attention_mask"], log_prior, batch.get("fused"))
            if learns or "passage_likelihoods" in needs:
                with nullcontext() if learns else without_gradients():
                    if "single_input_ids" in batch:
                        single = self.encode(batch["single_input_ids"], batch.get("single_attention_mask"), None)
                    alone = single.passage_log_likelihoods(ids, labels)
            if "attention_logits" in needs:
                with inference(self._model):
                    attention = evidence.attention_logits(ids[:, :1])
            if "fused_loss" in needs:
                logits = evidence.logits(ids)
        return Likelihoods(alone, None if logits is None else token_log_probs(logits, labels), logits, attention)

    def computing(self) -> AbstractContextManager[None]:
        return computing(self._model.device, self._reader.run_precision or self._config.precision)

    def encode(
        self, input_ids: Tensor, attention_mask: Tensor | None, log_prior: Tensor | None, fused: Tensor | None = None
    ) -> Evidence:
        """A passage that is not `fused` is encoded, but the decoder sees it only when it reads that one alone."""
        attention_mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        if input_ids.ndim == 2:
            input_ids, attention_mask = input_ids[:, None], attention_mask[:, None]
        engine = T5Engine if self._config.fast_path and T5Engine.supports(self._model) else StockEngine
        prior = torch.zeros(input_ids.shape[:2], device=input_ids.device)
        if log_prior is not None and self._config.prior_weight:
            prior = self._config.prior_weight * log_prior.detach().to(prior)
        prior = prior if fused is None else prior.masked_fill(~fused, -math.inf)
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
        return Evidence.encode(engine(self._model, self._config.low_memory), inputs, prior, self._config.gradient_mass)

    def decoder_inputs(self, labels: Tensor) -> Tensor:
        if hasattr(self._model, "prepare_decoder_input_ids_from_labels"):
            shifted: Tensor = self._model.prepare_decoder_input_ids_from_labels(labels=labels)
            return shifted
        return functional.pad(labels[:, :-1].clamp(min=0), (1, 0), value=start_token(self._model.generation_config))

    @contextmanager
    def writing(self, *inputs: Any, **options: Any) -> Iterator[Generation]:
        """The ways to answer from the inputs of `encode`, with those options of `generate`."""
        with self.computing(), inference(self._model):
            yield Generation(self.encode(*inputs), self._config.max_answer_length, options)

    def decode(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None,
        log_prior: Tensor | None,
        decoding: str | None = None,
        **options: Any,
    ) -> Decoded:
        rule = decoders.get(self._config.decoding if decoding is None else decoding)
        with self.writing(input_ids, attention_mask, log_prior, **options) as generation:
            absent = torch.tensor(generation.evidence.lengths, device=generation.evidence.bias.device) == 0
            prior = torch.zeros_like(absent) if log_prior is None else log_prior.to(absent.device)
            return rule(generation.decoding_input(prior.float().masked_fill(absent, -math.inf).log_softmax(1)))
