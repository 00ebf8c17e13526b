"""The reader: Fusion-in-Decoder around a seq2seq model, or a decoder-only model with a prompt."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import starmap, zip_longest
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    GenerationConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import ModelOutput

from emdr2_hf.backbones.layers import add_lora
from emdr2_hf.backbones.loading import untie_head
from emdr2_hf.core.devices import inference, on_device
from emdr2_hf.core.errors import InputError
from emdr2_hf.modeling.base import PreTrainedReader
from emdr2_hf.modeling.configuration import EMDR2FiDReaderConfig
from emdr2_hf.modeling.loading import Absent, assemble_reader
from emdr2_hf.modeling.parts import require_consistent
from emdr2_hf.processing.inputs import Example, answer_list, passage_groups, text_list
from emdr2_hf.processing.reader_inputs import ChatProcessor, ReaderProcessor, reader_batch
from emdr2_hf.processing.tokens import IGNORED_LABEL
from emdr2_hf.readers.base import Reading, by_example, one_passage_each
from emdr2_hf.readers.causal import DecoderOnly
from emdr2_hf.readers.fusion import FusionInDecoder, Method
from emdr2_hf.readers.generation import token_log_probs
from emdr2_hf.storage.files import StrPath


@dataclass
class ReaderOutput(ModelOutput):
    """The mean loss per answer token, and logits [questions, answer tokens, vocabulary]."""

    loss: Tensor | None = None
    logits: Tensor | None = None


class _Kind(NamedTuple):
    """What a kind of backbone is built by, tokenises with, and reads by."""

    auto_class: Any
    processor: Any
    method: Callable[[Any], Method]


_SEQ2SEQ = _Kind(AutoModelForSeq2SeqLM, ReaderProcessor, FusionInDecoder)
_DECODER_ONLY = _Kind(AutoModelForCausalLM, ChatProcessor, DecoderOnly)
_PROMPT = ("prompt_input_ids", "prompt_attention_mask")


class EMDR2FiDReader(PreTrainedReader):
    """Writes an answer from several passages. `seq2seq` is a plain model of transformers, of either kind."""

    config_class = EMDR2FiDReaderConfig
    base_model_prefix = "reader"
    _keys_to_ignore_on_load_unexpected = (r"^retriever\.", r"^span_reader\.")

    def __init__(self, config: EMDR2FiDReaderConfig, *, _seq2seq: PreTrainedModel | None = None) -> None:
        require_consistent(config)
        super().__init__(config)
        self._kind = _DECODER_ONLY if config.decoder_only else _SEQ2SEQ
        self.processor = self._kind.processor(self.config)
        if _seq2seq is None and config.reader_by_name:
            self.seq2seq = Absent()  # loading fetches it
        else:
            self.seq2seq = _seq2seq or self._kind.auto_class.from_config(config.seq2seq, trust_remote_code=False)
            if config.untied_head:
                untie_head(self.seq2seq)
        self.post_init()
        add_lora(self.seq2seq, config.reader_lora_rank)

    @classmethod
    def from_backbones(cls, reader: StrPath, **keywords: Any) -> Self:
        """Start from pre-trained weights.

        Args:
            reader: any seq2seq or decoder-only model, a FiD checkpoint or a saved reader.
            **keywords: settings of the config, and transformers' loading options.

        Returns:
            The reader, in evaluation mode.

        Example:
            >>> reader = EMDR2FiDReader.from_backbones("google/flan-t5-small")
        """
        return assemble_reader(cls, reader, keywords)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        passage_log_probs: Tensor | None = None,
        prompt_input_ids: Tensor | None = None,
        prompt_attention_mask: Tensor | None = None,
    ) -> ReaderOutput:
        """Encode each passage with its question, and decode the answer from all of them.

        Args:
            input_ids: [questions, K, length].
            attention_mask: the same shape. A passage whose mask is all zero is absent.
            labels: the answers, [questions, tokens], with -100 past their ends.
            decoder_input_ids: by default the labels, shifted.
            passage_log_probs: [questions, K]. Times `prior_weight`, it is added to the attention logits of each
                passage's tokens. It gets no gradient.
            prompt_input_ids: for a decoder-only reader, all the passages in one prompt, [questions, 1, length].
            prompt_attention_mask: its mask.

        Returns:
            The `logits`, and with labels the mean `loss` of an answer token.

        Example:
            >>> inputs = model.reader.prepare("Who approves refunds?", ["The duty manager does."], "the duty manager")
            >>> loss = model.reader(**inputs).loss
        """
        if decoder_input_ids is None and labels is None:
            raise InputError("forward needs labels: give prepare() the answers. To answer, call generate.")
        batch = {"input_ids": input_ids, "attention_mask": attention_mask, "labels": labels}
        batch |= {"prompt_input_ids": prompt_input_ids, "prompt_attention_mask": prompt_attention_mask}
        batch |= {"decoder_input_ids": decoder_input_ids}
        logits = self.method.likelihoods(_given(batch), passage_log_probs).together()
        loss = None if labels is None else answer_loss(logits, labels, (labels != IGNORED_LABEL).sum())
        return ReaderOutput(loss=loss, logits=logits)

    def generate(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        passage_log_probs: Tensor | None = None,
        labels: Tensor | None = None,
        **options: Any,
    ) -> Any:
        """Write the answers.

        Args:
            input_ids: as in `forward`.
            attention_mask: as in `forward`.
            passage_log_probs: as in `forward`.
            labels: not used, so that any batch of `prepare` will do.
            **options: the rest of the batch, `decoding`, and those of transformers' `generate`.

        Returns:
            The answers' token ids, or whatever else the options ask `generate` for.

        Example:
            >>> ids = model.reader.generate(**model.reader.prepare("Who approves refunds?", ["The manager does."]))
        """
        prompt = {name: options.pop(name) for name in list(options) if name in _PROMPT}
        batch = _given({"input_ids": input_ids, "attention_mask": attention_mask} | prompt)
        return self.method.generate(batch, passage_log_probs, **options)

    def prepare(
        self, questions: str | Iterable[str], passages: Sequence[Any], answers: str | Iterable[str] | None = None
    ) -> dict[str, Tensor]:
        """Tokenise each question with each of its passages.

        Args:
            questions: one question or several.
            passages: a list of strings, dicts or `Passage`s for all the questions, or one such list for each.
            answers: one for each question.

        Returns:
            The inputs of `generate` or, with answers, of `forward`, on the model's device.

        Example:
            >>> inputs = model.reader.prepare("Who approves refunds?", ["The duty manager does."])
        """
        texts = text_list("question", questions)
        groups = passage_groups(passages, len(texts))
        gold = answer_list(answers, len(texts))
        examples = list(starmap(Example, zip_longest(texts, groups, gold)))
        return on_device(reader_batch(self.processor, examples)[0], self.device)

    def answer(self, examples: list[Example], **options: Any) -> list[Reading]:
        """Write each example's answer from all its passages. The `options` are those of `generate`."""
        log_priors = pad_sequence([torch.tensor(example.log_priors) for example in examples], True, -math.inf)
        return self.method.answer(examples, log_priors.to(self.device), **options)

    def log_likelihoods(self, examples: list[Example]) -> list[list[float]]:
        """The sum over the answer's tokens, with each passage read alone."""
        pairs = one_passage_each(examples)
        batch = on_device(reader_batch(self.processor, pairs)[0], self.device)
        with inference(self):
            alone = self.method.likelihoods(batch, None).alone()
        return by_example(alone.sum((1, 2)).tolist(), examples)

    def with_answer_length(self, tokens: int) -> Self:
        """A view of this reader, with the same weights and that `max_answer_length`."""
        view = copy.copy(self)
        view.config = copy.copy(self.config)
        view.config.max_answer_length = tokens
        require_consistent(view.config)
        view.processor = copy.copy(self.processor)
        view.processor.config = view.config
        return view

    def write(self, instructions: list[str], room: int) -> list[Reading]:
        """Follow each instruction. This is internal."""
        return self.method.write(instructions, max(room, self.config.max_answer_length))

    @property
    def free_text(self) -> bool:  # type: ignore[override]
        """A decoder-only model writes sentences of its own. A seq2seq model mostly copies a phrase."""
        return bool(self.config.decoder_only)

    @property
    def method(self) -> Method:
        """How the backbone reads. This is internal."""
        return self._kind.method(self)

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        """The backbone's."""
        return self.processor.text.tokenizer

    @property
    def generation_config(self) -> GenerationConfig:
        """The defaults of `generate`, saved with the model."""
        return self.seq2seq.generation_config

    @generation_config.setter
    def generation_config(self, value: GenerationConfig) -> None:
        self.seq2seq.generation_config = value


def answer_loss(logits: Tensor, labels: Tensor, tokens: int | Tensor) -> Tensor:
    """-log p(answer | question, passages), as a mean over so many answer tokens."""
    return -token_log_probs(logits, labels).sum() / tokens


def _given(batch: dict[str, Tensor | None] | dict[str, Any]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in batch.items() if tensor is not None}
