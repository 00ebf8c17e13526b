"""The Fusion-in-Decoder reader: passages are encoded one by one, and the decoder attends to all of them."""

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSeq2SeqLM, GenerationConfig

from emdr2_hf._files import StrPath, reading
from emdr2_hf.errors import InputError
from emdr2_hf.modeling import backbones, generation, processing
from emdr2_hf.modeling.base import EMDR2PreTrainedModel, load_text_encoder, require_tokenizer
from emdr2_hf.modeling.chunks import encode_in_chunks, mask_lengths, recomputed
from emdr2_hf.modeling.configuration import EMDR2FiDReaderConfig, position_limit
from emdr2_hf.modeling.processing import IGNORED_LABEL, TextEncoder
from emdr2_hf.modeling.stock_engine import StockEngine
from emdr2_hf.modeling.t5_engine import T5Engine
from emdr2_hf.outputs import ReaderOutput

_CPU_LOGITS_AT_ONCE = 2**22
_GPU_LOGITS_AT_ONCE = 2**24


@dataclass(frozen=True)
class _Evidence:
    """Each question's encoded passages, end to end, without their padding."""

    engine: StockEngine
    states: Tensor  # [questions, tokens, width]
    bias: Tensor  # [questions, tokens]: the weighted log prior of a token's passage; -inf past a question's last token
    lengths: list[list[int]]  # of each question's K passages; 0 for an absent one


class EMDR2FiDReader(EMDR2PreTrainedModel):
    """Writes an answer from several passages. `seq2seq` is a plain model of transformers."""

    config_class = EMDR2FiDReaderConfig
    base_model_prefix = "reader"
    _keys_to_ignore_on_load_unexpected = (r"^retriever\.",)

    def __init__(self, config: EMDR2FiDReaderConfig, *, _seq2seq: Any = None) -> None:
        config._check()
        super().__init__(config)
        self.seq2seq = AutoModelForSeq2SeqLM.from_config(config.seq2seq) if _seq2seq is None else _seq2seq
        if config.untied_head:
            _untie_head(self.seq2seq)
        self._text: TextEncoder | None = None
        self.post_init()

    @classmethod
    def from_backbones(cls, reader: StrPath, **keywords: Any) -> Self:
        """Start from any seq2seq model. Keywords set the config."""
        settings, options = cls._split_keywords(keywords)
        seq2seq, tokenizer = backbones.load_seq2seq(os.fspath(reader), **options)
        config = EMDR2FiDReaderConfig(
            seq2seq=seq2seq.config,
            untied_head=seq2seq.get_output_embeddings().weight is not seq2seq.get_input_embeddings().weight,
            base_models=backbones.public_name(os.fspath(reader)),
            **({"reader_max_length": min(512, position_limit(seq2seq.config))} | settings),
        )
        model = cls(config, _seq2seq=seq2seq)
        model._text = TextEncoder(tokenizer)
        return model.eval()._warn_on_fp16()

    @property
    def tokenizer(self) -> Any:
        return require_tokenizer(self._text).tokenizer

    @property
    def generation_config(self) -> GenerationConfig:
        """The defaults of `generate`, saved with the model."""
        return self.seq2seq.generation_config

    @generation_config.setter
    def generation_config(self, value: GenerationConfig) -> None:
        self.seq2seq.generation_config = value

    def prepare(
        self, questions: str | Iterable[str], passages: Sequence[Any], answers: str | Iterable[str] | None = None
    ) -> dict[str, Tensor]:
        """The inputs of `generate`, for a list of passages per question; with answers, those of `forward`."""
        questions, encoder = processing.text_list("question", questions), require_tokenizer(self._text)
        groups = processing.passage_groups(passages, len(questions))
        batch = encoder.pad(processing.reader_tokens(encoder, self.config, questions, groups))
        if answers is not None:
            answers = processing.text_list("answer", answers)
            if len(answers) != len(questions):
                raise InputError(f"Got {len(questions)} questions but {len(answers)} answers.")
            batch["labels"] = self._labels(answers)
        return self._on_device(batch)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        passage_log_probs: Tensor | None = None,
    ) -> ReaderOutput:
        """Read `input_ids` [questions, K, length]. A passage whose attention mask is all zero is absent.

        `passage_log_probs` [questions, K], times `prior_weight`, is added to the attention logits of each
        passage's tokens. It gets no gradient.
        """
        evidence = self._encode(input_ids, attention_mask, passage_log_probs)
        logits = self._fused_logits(evidence, labels, decoder_input_ids)
        if labels is None:
            return ReaderOutput(logits=logits)
        return ReaderOutput(
            loss=-token_log_probs(logits, labels).sum() / (labels != IGNORED_LABEL).sum(), logits=logits
        )

    def generate(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        passage_log_probs: Tensor | None = None,
        labels: Tensor | None = None,
        **options: Any,
    ) -> Any:
        """Token ids of the answers. Options are those of transformers' `generate`; `labels` are ignored."""
        with self._inference():
            return self._generate(self._encode(input_ids, attention_mask, passage_log_probs), **options)

    def _labels(self, answers: list[str]) -> Tensor:
        return processing.answer_labels(require_tokenizer(self._text), answers, self.config.max_answer_length)

    def _encode(self, input_ids: Tensor, attention_mask: Tensor | None, log_prior: Tensor | None) -> _Evidence:
        attention_mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        if input_ids.ndim == 2:
            input_ids, attention_mask = input_ids[:, None], attention_mask[:, None]
        lengths, k = mask_lengths(attention_mask), input_ids.shape[1]
        if not all(map(any, lengths)):
            raise InputError("Every question needs at least one passage.")
        fast = self.config.fast_path and T5Engine.supports(self.seq2seq)
        engine = (T5Engine if fast else StockEngine)(self.seq2seq, self.config.low_memory)
        inputs = {"input_ids": input_ids.flatten(0, 1), "attention_mask": attention_mask.flatten(0, 1)}
        flat, width = [n for row in lengths for n in row], self.seq2seq.get_input_embeddings().embedding_dim
        encoded = encode_in_chunks(engine.encode, inputs, flat, width, self.config.low_memory)
        states = _stack(
            [torch.cat([encoded.pop(q * k + j)[:n] for j, n in enumerate(row) if n]) for q, row in enumerate(lengths)]
        )

        owner = np.stack([np.repeat(np.arange(k + 1), [*row, states.shape[1] - sum(row)]) for row in lengths])
        prior = torch.zeros(len(lengths), k, device=states.device)
        if log_prior is not None and self.config.prior_weight:
            prior = self.config.prior_weight * log_prior.detach().to(prior)
        bias = functional.pad(prior, (0, 1), value=-math.inf).gather(1, torch.from_numpy(owner).to(states.device))
        return _Evidence(engine, states, bias, lengths)

    def _decoder_inputs(self, labels: Tensor) -> Tensor:
        if hasattr(self.seq2seq, "prepare_decoder_input_ids_from_labels"):
            shifted: Tensor = self.seq2seq.prepare_decoder_input_ids_from_labels(labels=labels)
            return shifted
        return functional.pad(labels[:, :-1].clamp(min=0), (1, 0), value=generation.start_token(self.generation_config))

    def _fused_logits(self, evidence: _Evidence, labels: Tensor | None, ids: Tensor | None = None) -> Tensor:
        if ids is None:
            if labels is None:
                raise InputError("forward needs labels: give prepare() the answers. To answer, call generate.")
            ids = self._decoder_inputs(labels)
        return evidence.engine.decode(ids, evidence.states, evidence.bias)

    def _passage_log_likelihoods(self, evidence: _Evidence, labels: Tensor) -> Tensor:
        """log p(answer token | one passage), [questions, K, tokens], from the states that the fused pass uses."""
        ids, real = self._decoder_inputs(labels), labels != IGNORED_LABEL
        ends = (real * torch.arange(1, real.shape[1] + 1, device=real.device)).amax(1).clamp(min=1).tolist()
        budget = _CPU_LOGITS_AT_ONCE if labels.is_cpu else _GPU_LOGITS_AT_ONCE
        vocabulary = self.seq2seq.get_output_embeddings().weight.shape[0]
        absent = evidence.bias.new_zeros(labels.shape[1])

        def score(ids: Tensor, labels: Tensor, *passages: Tensor) -> Tensor:
            bias = pad_sequence([p.new_zeros(len(p)) for p in passages], batch_first=True, padding_value=-math.inf)
            logits = evidence.engine.decode(ids.expand(len(passages), -1), _stack(passages), bias)
            return functional.pad(
                token_log_probs(logits, labels.expand(len(passages), -1)), (0, len(absent) - len(ids))
            )

        rows = []
        for q, (lengths, end) in enumerate(zip(evidence.lengths, ends, strict=True)):
            passages = evidence.states[q, : sum(lengths)].split(lengths)
            present = sorted((j for j, n in enumerate(lengths) if n), key=lengths.__getitem__)
            scores: dict[int, Tensor] = {}
            at_once = max(1, budget // (end * vocabulary))
            for start in range(0, len(present), at_once):
                chunk = present[start : start + at_once]
                inputs = (ids[q, :end], labels[q, :end], *(passages[j] for j in chunk))
                scores.update(zip(chunk, recomputed(score, self.config.low_memory, *inputs), strict=True))
            rows.append(torch.stack([scores.get(j, absent) for j in range(len(lengths))]))
        return torch.stack(rows)

    def _generate(self, evidence: _Evidence, **options: Any) -> Any:
        limit = self.config.max_answer_length
        return generation.generate(evidence.engine, evidence.states, evidence.bias, limit, **options)

    def _answer(self, batch: dict[str, Tensor], log_prior: Tensor, **options: Any) -> list[tuple[str, float]]:
        """Each answer's text and its log-probability, end-of-sequence included."""
        with self._inference():
            evidence = self._encode(batch["input_ids"], batch["attention_mask"], log_prior)
            ids = self._generate(evidence, **options)
            if not isinstance(ids, Tensor) or len(ids) != len(evidence.states):
                raise InputError("answer() gives one answer per question. For more, or for raw output, use generate().")
            ends = torch.isin(ids[:, 1:], torch.tensor(self.generation_config.eos_token_id, device=ids.device)).long()
            labels = ids[:, 1:].masked_fill(ends.cumsum(1) > ends, IGNORED_LABEL)
            scores = token_log_probs(self._fused_logits(evidence, None, ids[:, :-1]), labels).sum(1)
        texts = self.tokenizer.batch_decode(ids, skip_special_tokens=True)
        return [(text.strip(), score) for text, score in zip(texts, scores.tolist(), strict=True)]

    def _extra_patterns(self) -> list[str]:
        return ["reader_tokenizer/*", "generation_config.json"]

    def _load_extras(self, folder: Path) -> None:
        self._text = load_text_encoder(folder / "reader_tokenizer")
        with reading(folder / "generation_config.json"):
            self.generation_config = GenerationConfig.from_pretrained(folder)

    def _save_extras(self, folder: Path, **extras: Any) -> None:
        self.config._check()
        self.tokenizer.save_pretrained(folder / "reader_tokenizer")
        self.generation_config.save_pretrained(folder)


def token_log_probs(logits: Tensor, labels: Tensor) -> Tensor:
    """The fp32 log-probability of each label; 0 where the label is ignored."""
    losses = functional.cross_entropy(logits.float().flatten(0, 1), labels.flatten(), reduction="none")
    return -losses.view(labels.shape)


def _stack(sequences: Sequence[Tensor]) -> Tensor:
    return sequences[0][None] if len(sequences) == 1 else pad_sequence(list(sequences), batch_first=True)


def _untie_head(model: Any) -> None:
    """Give the output layer a weight of its own, which `tie_weights` and `resize_token_embeddings` then leave alone."""
    head = model.get_output_embeddings()
    key = next(f"{name}.weight" for name, module in model.named_modules() if module is head)
    model._tied_weights_keys = {k: v for k, v in (model._tied_weights_keys or {}).items() if k != key}
    model.all_tied_weights_keys.pop(key, None)
    if head.weight is model.get_input_embeddings().weight:
        head.weight = nn.Parameter(head.weight.detach().clone())
