"""The Fusion-in-Decoder reader: passages are encoded one by one, and the decoder attends to all of them."""

import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModelForSeq2SeqLM, GenerationConfig

from emdr2_hf._files import StrPath, reading
from emdr2_hf._words import counted
from emdr2_hf.components.decoders import Decoded, decoders
from emdr2_hf.errors import InputError
from emdr2_hf.modeling import backbones, generation, processing
from emdr2_hf.modeling.base import require_tokenizer
from emdr2_hf.modeling.configuration import EMDR2FiDReaderConfig, position_limit
from emdr2_hf.modeling.evidence import Evidence, token_log_probs
from emdr2_hf.modeling.lora import add_lora
from emdr2_hf.modeling.processing import IGNORED_LABEL, TextEncoder
from emdr2_hf.modeling.reader_inputs import answer_labels, reader_tokens
from emdr2_hf.modeling.saving import SavedModel, load_text_encoder
from emdr2_hf.modeling.stock_engine import StockEngine
from emdr2_hf.modeling.t5_engine import T5Engine
from emdr2_hf.outputs import Passage, ReaderOutput


class EMDR2FiDReader(SavedModel):
    """Writes an answer from several passages. `seq2seq` is a plain model of transformers."""

    config_class = EMDR2FiDReaderConfig
    base_model_prefix = "reader"
    _keys_to_ignore_on_load_unexpected = (r"^retriever\.",)

    def __init__(self, config: EMDR2FiDReaderConfig, *, _seq2seq: Any = None) -> None:
        config._check()
        super().__init__(config)
        self.seq2seq = (
            AutoModelForSeq2SeqLM.from_config(config.seq2seq, trust_remote_code=False) if _seq2seq is None else _seq2seq
        )
        if config.untied_head:
            _untie_head(self.seq2seq)
        self._text: TextEncoder | None = None
        self.post_init()
        add_lora(self.seq2seq, config.reader_lora_rank)

    @classmethod
    def from_backbones(cls, reader: StrPath, **keywords: Any) -> Self:
        """Start from any seq2seq model, a FiD checkpoint or a saved reader. Keywords set the config."""
        settings, options = cls._split_keywords(keywords)
        if backbones.is_saved_model(os.fspath(reader), **options):
            return cls._from_saved(reader, settings, options)
        seq2seq, tokenizer = backbones.load_seq2seq(os.fspath(reader), **options)
        config = EMDR2FiDReaderConfig(
            seq2seq=seq2seq.config,
            untied_head=seq2seq.get_output_embeddings().weight is not seq2seq.get_input_embeddings().weight,
            **backbones.origins([(os.fspath(reader), options)]),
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
        questions = processing.text_list("question", questions)
        batch = self._inputs(questions, processing.passage_groups(passages, len(questions)))
        if answers is not None:
            answers = processing.text_list("answer", answers)
            if len(answers) != len(questions):
                raise InputError(f"Got {counted(len(questions), 'question')} but {counted(len(answers), 'answer')}.")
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
        if decoder_input_ids is None:
            if labels is None:
                raise InputError("forward needs labels: give prepare() the answers. To answer, call generate.")
            decoder_input_ids = self._decoder_inputs(labels)
        with self._computing():
            logits = self._encode(input_ids, attention_mask, passage_log_probs).logits(decoder_input_ids)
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
        """Token ids of the answers. Options are `decoding` and those of transformers' `generate`."""
        if options.setdefault("decoding", self.config.decoding) != "fused":
            return self._decode(input_ids, attention_mask, passage_log_probs, **options).ids
        del options["decoding"]
        with self._computing(), self._inference():
            evidence = self._encode(input_ids, attention_mask, passage_log_probs)
            return generation.Generation(evidence, self.config.max_answer_length, options).fused()

    def _inputs(self, questions: list[str], groups: list[list[Passage]], neighbors: bool = True) -> dict[str, Tensor]:
        encoder = require_tokenizer(self._text)
        return encoder.pad(reader_tokens(encoder, self.config, questions, groups, neighbors))

    def _labels(self, answers: list[str]) -> Tensor:
        return answer_labels(require_tokenizer(self._text), answers, self.config.max_answer_length)

    def _encode(self, input_ids: Tensor, attention_mask: Tensor | None, log_prior: Tensor | None) -> Evidence:
        attention_mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        if input_ids.ndim == 2:
            input_ids, attention_mask = input_ids[:, None], attention_mask[:, None]
        fast = self.config.fast_path and T5Engine.supports(self.seq2seq)
        engine = (T5Engine if fast else StockEngine)(self.seq2seq, self.config.low_memory)
        prior = torch.zeros(input_ids.shape[:2], device=input_ids.device)
        if log_prior is not None and self.config.prior_weight:
            prior = self.config.prior_weight * log_prior.detach().to(prior)
        return Evidence.encode(engine, input_ids, attention_mask, prior)

    def _decoder_inputs(self, labels: Tensor) -> Tensor:
        if hasattr(self.seq2seq, "prepare_decoder_input_ids_from_labels"):
            shifted: Tensor = self.seq2seq.prepare_decoder_input_ids_from_labels(labels=labels)
            return shifted
        return functional.pad(labels[:, :-1].clamp(min=0), (1, 0), value=generation.start_token(self.generation_config))

    def _decode(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None,
        log_prior: Tensor | None,
        decoding: str | None = None,
        **options: Any,
    ) -> Decoded:
        rule = decoders.get(self.config.decoding if decoding is None else decoding)
        with self._computing(), self._inference():
            evidence = self._encode(input_ids, attention_mask, log_prior)
            absent = torch.tensor(evidence.lengths, device=evidence.bias.device) == 0
            prior = torch.zeros_like(absent) if log_prior is None else log_prior.to(absent.device)
            prior = prior.float().masked_fill(absent, -math.inf).log_softmax(1)
            return rule(generation.Generation(evidence, self.config.max_answer_length, options).decoding_input(prior))

    def _adaptable(self) -> dict[str, list[Any]]:
        return {"reader_lora_rank": [self.seq2seq]}

    def _load_extras(self, folder: Path) -> None:
        self._text = load_text_encoder(folder / "reader_tokenizer")
        with reading(folder / "generation_config.json"):
            self.generation_config = GenerationConfig.from_pretrained(folder)

    def _save_extras(self, folder: Path) -> None:
        self.config._check()
        self.config.dtype = self.dtype
        self.tokenizer.save_pretrained(folder / "reader_tokenizer")
        self.generation_config.save_pretrained(folder)


def _untie_head(model: Any) -> None:
    """Give the output layer a weight of its own, which `tie_weights` and `resize_token_embeddings` then leave alone."""
    head = model.get_output_embeddings()
    key = next(f"{name}.weight" for name, module in model.named_modules() if module is head)
    model._tied_weights_keys = {k: v for k, v in (model._tied_weights_keys or {}).items() if k != key}
    model.all_tied_weights_keys.pop(key, None)
    if head.weight is model.get_input_embeddings().weight:
        head.weight = nn.Parameter(head.weight.detach().clone())
