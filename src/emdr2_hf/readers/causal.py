"""A decoder-only model gets the passages numbered, in one prompt."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from emdr2_hf.backbones.chunks import mask_lengths, recomputed
from emdr2_hf.backbones.loading import position_limit
from emdr2_hf.core.devices import computing, inference
from emdr2_hf.core.errors import InputError
from emdr2_hf.processing.inputs import Batch, Example
from emdr2_hf.processing.reader_inputs import ChatProcessor
from emdr2_hf.processing.tokens import IGNORED_LABEL, as_asked
from emdr2_hf.readers.base import Reading, report_unfinished
from emdr2_hf.readers.fusion import Likelihoods, WritingReader
from emdr2_hf.readers.generation import token_log_probs

# Every step's logits are kept until the answers are scored.
_WRITTEN_AT_ONCE, _TOKENS_AT_ONCE = 8, 1024


class DecoderOnly:
    """It has no use for the retriever's probabilities. The passages come best first."""

    def __init__(self, reader: WritingReader) -> None:
        assert isinstance(reader.processor, ChatProcessor)
        self._reader = reader
        self._model = reader.seq2seq
        self._config = reader.config
        self._processor = reader.processor

    def answer(self, examples: list[Example], log_prior: Tensor, **options: Any) -> list[Reading]:
        fitted = [
            self._processor.together(as_asked(example.question, self._config.uniform_questions), example.passages)
            for example in examples
        ]
        replies = self._replies([prompt for prompt, _ in fitted], options)
        readings = []
        for reply, example, (prompt, count) in zip(replies, examples, fitted, strict=True):
            is_full = count == 1 and len(prompt) >= self._processor.max_length
            readings.append(replace(reply, read=count, cut=example.passages[:1] if is_full else ()))
        report_unfinished("The reader", [reading for reading in readings if reading.text is None])
        return readings

    def write(self, instructions: list[str], most_tokens: int) -> list[Reading]:
        return self._replies(self._processor.instructions(instructions), {"max_new_tokens": most_tokens})

    def likelihoods(self, batch: Batch, log_prior: Tensor | None) -> Likelihoods:
        if "decoder_input_ids" in batch:
            raise InputError("A decoder-only reader takes labels, and no decoder_input_ids.")
        return _OfPrompts(self, batch)

    def logits_together(self, batch: Batch) -> Tensor:
        with self.computing():
            return torch.stack(list(map(self._answer_logits, _prompts(batch), batch["labels"])))

    def log_probs_alone(self, batch: Batch) -> Tensor:
        with self.computing():
            lead = batch["input_ids"].new_tensor(self._empty_reasoning())
            questions = zip(batch["input_ids"], mask_lengths(batch["attention_mask"]), batch["labels"], strict=True)
            return torch.stack([self._alone(prompts, lengths, labels, lead) for prompts, lengths, labels in questions])

    def generate(self, batch: Batch, log_prior: Tensor | None, **options: Any) -> Any:
        """Plain ids are those of the answers alone. What else the options ask for is as `generate` gives it."""
        output, width = self._write([prompt.cpu().numpy() for prompt in _prompts(batch)], options)
        return output[:, width:] if isinstance(output, Tensor) else output

    def computing(self) -> AbstractContextManager[None]:
        return computing(self._model.device, self._reader.run_precision or self._config.precision)

    def _empty_reasoning(self) -> list[int]:
        """What goes between a thinking model's prompt and an answer that it judges. Other models need nothing."""
        processor = self._processor
        if len(processor.reasoning_end) or not processor.has_reasoning_token:
            return list(processor.reasoning_end.tolist())
        (prompt,) = processor.instructions(["Why?"])  # its first token shows whether it opens a reasoning itself
        with inference(self._model):
            ids = torch.from_numpy(prompt).long().to(self._model.device)
            first = int(self._model(ids[None], use_cache=False).logits[0, -1].argmax())
        closing = processor.closing_of([first]).tolist()
        return [first, *closing] if closing else []

    def _alone(self, prompts: Tensor, lengths: list[int], labels: Tensor, lead: Tensor) -> Tensor:
        def row(ids: Tensor) -> Tensor:
            return token_log_probs(self._answer_logits(torch.cat([ids, lead]), labels)[None], labels[None])[0]

        absent = torch.zeros(len(labels), device=labels.device)
        return torch.stack([row(ids[:n]) if n else absent for ids, n in zip(prompts, lengths, strict=True)])

    def _answer_logits(self, prompt: Tensor, labels: Tensor) -> Tensor:
        """[tokens, vocabulary]. One prompt at a time needs no padding, and its own logits are not computed."""
        answer = labels[labels != IGNORED_LABEL]

        def run(ids: Tensor) -> Tensor:
            given = {"attention_mask": torch.ones_like(ids), "use_cache": False, "logits_to_keep": len(answer)}
            logits: Tensor = self._model(ids, **given).logits[0, -len(answer) :]
            return logits

        logits = recomputed(run, self._config.low_memory, torch.cat([prompt, answer[:-1]])[None])
        return functional.pad(logits, (0, 0, 0, len(labels) - len(answer)))

    def _replies(self, prompts: Sequence[np.ndarray], options: dict[str, Any]) -> list[Reading]:
        size = min(_WRITTEN_AT_ONCE, math.ceil(_TOKENS_AT_ONCE / self._length(options)))
        readings = []
        for start in range(0, len(prompts), size):
            readings += self._scored_replies(list(prompts[start : start + size]), options)
        return readings

    def _scored_replies(self, prompts: list[np.ndarray], options: dict[str, Any]) -> list[Reading]:
        """A score covers the answer and its end token, and no reasoning."""
        output, width = self._write(prompts, options | {"output_logits": True, "return_dict_in_generate": True})
        if len(output.sequences) != len(prompts):
            raise InputError("This gives one answer per question. For more, use generate().")
        steps = self._model.compute_transition_scores(
            output.sequences, output.logits, getattr(output, "beam_indices", None), normalize_logits=True
        )
        ends = set(self._end_tokens(options))
        readings = []
        for ids, log_probs in zip(output.sequences[:, width:].tolist(), steps.cpu(), strict=True):
            reply = list(takewhile(lambda token: token not in ends, ids))
            truncated = len(reply) == len(ids)
            text, start = self._processor.answer_in(reply, truncated)
            readings.append(Reading(text, log_probs[start : len(reply) + 1].sum().item(), truncated))
        return readings

    def _length(self, options: dict[str, Any]) -> int:
        """The most tokens that a reply may have."""
        settings = options.get("generation_config") or self._model.generation_config
        wanted = [options.get(name, getattr(settings, name)) for name in ("max_new_tokens", "max_length")]
        return int(next(filter(None, wanted), self._config.max_answer_length))

    def _write(self, prompts: list[np.ndarray], options: dict[str, Any]) -> tuple[Any, int]:
        """What `generate` returns, and the length of the prompts in it."""
        options, width, ends = dict(options), max(map(len, prompts)), self._end_tokens(options)
        decoding = options.pop("decoding", None) or self._config.decoding
        if decoding != "fused":
            raise InputError(f"The decoding rule {decoding!r} needs a seq2seq reader.")
        length = self._length(options)
        options.pop("max_length", None)
        room = position_limit(self._model.config) - width
        ids = torch.full((len(prompts), width), ends[0])
        mask = torch.zeros(len(prompts), width, dtype=torch.long)
        for row, prompt in enumerate(prompts):
            ids[row, -len(prompt) :], mask[row, -len(prompt) :] = torch.from_numpy(prompt), 1
        if options.get("streamer"):
            start = self._processor.text.tokenizer.eos_token_id or ends[0]
            options["streamer"] = _AnswerOnly(options["streamer"], start)
        options |= {"eos_token_id": ends, "pad_token_id": ends[0], "max_new_tokens": max(1, min(length, room))}
        with self.computing(), inference(self._model):
            device = self._model.device
            return self._model.generate(ids.to(device), attention_mask=mask.to(device), **options), width

    def _end_tokens(self, options: dict[str, Any]) -> list[int]:
        own = options.get("eos_token_id", self._model.generation_config.eos_token_id)
        return [self._processor.end_token, *np.ravel([] if own is None else own).tolist()]


@dataclass(frozen=True)
class _OfPrompts:
    """The likelihoods of a batch's answers, each after a prompt of its own."""

    method: DecoderOnly
    batch: Batch

    def together(self) -> Tensor:
        return self.method.logits_together(self.batch)

    def alone(self) -> Tensor:
        return self.method.log_probs_alone(self.batch)

    def attention(self) -> Tensor:
        raise InputError("This objective needs a seq2seq reader's attention. Choose another, such as emdr2.")


class _AnswerOnly:
    """Shows a streamer one start token in place of the prompt, as a seq2seq reader does."""

    def __init__(self, streamer: Any, start: int) -> None:
        self._streamer, self._start = streamer, [start]
        self.end = streamer.end

    def put(self, ids: Tensor) -> None:
        self._streamer.put(ids.new_full((len(ids), 1), self._start.pop()) if self._start else ids)


def _prompts(batch: Batch) -> list[Tensor]:
    """Each question's prompt of all its passages, without padding."""
    ids = batch.get("prompt_input_ids", batch["input_ids"])
    mask = batch.get("prompt_attention_mask" if "prompt_input_ids" in batch else "attention_mask", torch.ones_like(ids))
    if math.prod(ids.shape[1:-1]) > 1:
        raise InputError("A decoder-only reader reads several passages from prompt_input_ids, which prepare() gives.")
    return [row[kept.bool()] for row, kept in zip(ids.flatten(1), mask.flatten(1), strict=True)]
