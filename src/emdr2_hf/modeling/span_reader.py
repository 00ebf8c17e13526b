"""The extractive reader: its answer is a span of one passage."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForQuestionAnswering, PreTrainedModel, PreTrainedTokenizerBase
from transformers.modeling_outputs import QuestionAnsweringModelOutput

from emdr2_hf.backbones.chunks import Texts, unpacked
from emdr2_hf.backbones.dropout import cheap_dropout
from emdr2_hf.backbones.layers import add_lora
from emdr2_hf.core.devices import encoding, inference, on_device
from emdr2_hf.core.errors import InputError
from emdr2_hf.core.words import uniform_question, with_file_name
from emdr2_hf.modeling.base import PreTrainedReader
from emdr2_hf.modeling.batches import SPAN_PREFIX
from emdr2_hf.modeling.configuration import EMDR2SpanReaderConfig
from emdr2_hf.modeling.loading import assemble_span_reader
from emdr2_hf.processing.inputs import Batch, Example
from emdr2_hf.processing.tokens import ABSENT_TEXT, SpanProcessor, Tokens
from emdr2_hf.readers.base import Reading
from emdr2_hf.readers.citing import find_offsets
from emdr2_hf.readers.questions import cased_as_in
from emdr2_hf.readers.spans import SpanLikelihoods, SpanScores, ViewedPassage, Window, span_likelihoods, taught_windows
from emdr2_hf.readers.views import View, view_of
from emdr2_hf.storage.files import StrPath

_WINDOWS_AT_ONCE = 256


class EMDR2SpanReader(PreTrainedReader):
    """Finds an answer's words in a passage. `extractor` is a plain `AutoModelForQuestionAnswering`."""

    config_class = EMDR2SpanReaderConfig
    base_model_prefix = "span_reader"
    _keys_to_ignore_on_load_unexpected = (r"^retriever\.", r"^reader\.")

    def __init__(self, config: EMDR2SpanReaderConfig, *, _extractor: PreTrainedModel | None = None) -> None:
        super().__init__(config)
        self.processor = SpanProcessor(self.config)
        self.extractor = _extractor or AutoModelForQuestionAnswering.from_config(
            config.extractor, trust_remote_code=False
        )
        self.post_init()
        add_lora(self.extractor, config.reader_lora_rank)

    @classmethod
    def from_backbones(cls, span_reader: StrPath, **keywords: Any) -> Self:
        """Start from pre-trained weights.

        Args:
            span_reader: a model for extractive question answering, or a saved span reader.
            **keywords: settings of the config, and transformers' loading options.

        Returns:
            The reader, in evaluation mode.

        Example:
            >>> reader = EMDR2SpanReader.from_backbones("deepset/roberta-base-squad2")
        """
        return assemble_span_reader(cls, os.fspath(span_reader), keywords)

    def forward(self, input_ids: Tensor, **inputs: Tensor) -> QuestionAnsweringModelOutput:
        """Score each token as the first and as the last of the answer. The [CLS] token stands for no answer.

        Args:
            input_ids: a question and a text as the tokenizer's pair, [pairs, length].
            **inputs: the tokenizer's other outputs.

        Returns:
            The `start_logits` and the `end_logits`, [pairs, length].

        Example:
            >>> reader = EMDR2SpanReader.from_backbones("deepset/roberta-base-squad2")
            >>> logits = reader(**reader.tokenizer("Who approves?", "Kim does.", return_tensors="pt")).start_logits
        """
        precision = self.run_precision or self.config.precision
        with encoding(self.device, precision), cheap_dropout(self.extractor, self.device):
            return self.extractor(input_ids=input_ids, **inputs)

    def answer(self, examples: list[Example], **options: Any) -> list[Reading]:
        """The span with the highest sum of log p(passage | question) and its margin over no answer."""
        if options:
            raise InputError(f"An extractive reader writes nothing, so it takes no {next(iter(options))}.")
        return list(map(_best_span, examples, self.span_scores(examples)))

    def log_likelihoods(self, examples: list[Example]) -> list[list[float]]:
        """A passage's p(answer | question, passage) is the sum over its spans that spell the answer."""
        return [
            [scores.log_probability(find_offsets(example.answer or "", scores.text)) for scores in passages]
            for example, passages in zip(examples, self.span_scores(examples), strict=True)
        ]

    def span_scores(self, examples: list[Example], wanted: list[range] | None = None) -> list[list[SpanScores]]:
        """Those of each example's passages, or of the `wanted` ones. This is internal."""
        wanted = wanted or [range(len(example.passages)) for example in examples]
        viewed = list(map(self._viewed, examples, wanted))
        logits = iter(self._logits([window for own in viewed for passage in own for window in passage.windows]))

        def scored(passage: ViewedPassage) -> SpanScores:
            windows = [self._window(passage.view, tokens, next(logits)) for tokens in passage.windows]
            return SpanScores(passage.text, windows, passage.view.looked_up)

        return [list(map(scored, own)) for own in viewed]

    def training_batch(self, examples: list[Example]) -> Batch:
        """The inputs of `likelihoods`, each [questions, K, windows, length]. This is internal."""
        judged = [replace(example, passages=example.passages[: example.judged]) for example in examples]
        taught = [taught_windows(example, self._viewed(example, range(len(example.passages)))) for example in judged]
        depth = max(map(len, taught))
        slots = [windows or [ABSENT_TEXT] for own in taught for windows in own + [[]] * (depth - len(own))]
        padded = self.processor.text.pad(slots, SPAN_PREFIX)
        return {name: tensor.unflatten(0, (len(examples), depth)) for name, tensor in padded.items()}

    def likelihoods(self, batch: Batch) -> SpanLikelihoods:
        """Of the answers in a `training_batch`, with gradients. This is internal."""
        inputs = {name.removeprefix(SPAN_PREFIX): tensor for name, tensor in batch.items()}
        ids = inputs["input_ids"]
        if not ids.numel():  # no passage holds any of the answers
            alone = torch.zeros(ids.shape[:2], device=ids.device)
            nothing = 0 * sum(weight.mean() for weight in self.parameters())  # a gradient, as a training loop expects
            return SpanLikelihoods(alone, alone.any(1), alone.new_zeros(len(ids)) + nothing)
        in_text, firsts, lasts = (inputs.pop(name) for name in ("in_text", "firsts", "lasts"))
        texts = self._texts(inputs)
        is_token = np.arange(ids.shape[-1]) < texts.lengths.reshape(*ids.shape[:-1], 1)
        logits = unpacked(texts.encode(), is_token)
        no_answer = (ids == self.tokenizer.cls_token_id).int().argmax(-1)
        relative = logits - logits.take_along_dim(no_answer[..., None, None], -2)
        return span_likelihoods(relative, in_text.bool(), firsts, lasts)

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        """The backbone's."""
        return self.processor.text.tokenizer

    def _as_read(self, example: Example) -> str:
        if not self.config.uniform_questions:
            return example.question
        return cased_as_in(uniform_question(example.question), [passage.text for passage in example.passages])

    def _viewed(self, example: Example, wanted: range) -> list[ViewedPassage]:
        question = self._as_read(example)
        viewed = []
        for passage in example.passages[wanted.start : wanted.stop]:
            view = view_of(question, with_file_name(passage.title, passage.metadata.get("file")), passage.text)
            viewed.append(ViewedPassage(passage.text, view, self.processor.windows(question, view.text)))
        return viewed

    def _texts(self, inputs: Batch) -> Texts:
        def run(chunk: Batch) -> Tensor:
            output = self(**chunk)
            return torch.stack([output.start_logits, output.end_logits], -1).float()

        width = self.extractor.config.hidden_size
        return Texts(lambda: run, inputs, width, per_token=True, low_memory=self.config.low_memory)

    def _logits(self, windows: Sequence[Tokens]) -> list[np.ndarray]:
        """[tokens, 2] for each window."""
        found = []
        for start in range(0, len(windows), _WINDOWS_AT_ONCE):
            rows = [{k: v for k, v in w.items() if k != "offsets"} for w in windows[start : start + _WINDOWS_AT_ONCE]]
            texts = self._texts(on_device(self.processor.text.pad([rows]), self.device))
            with inference(self):
                packed = texts.encode().cpu().numpy()
            found += np.split(packed, texts.sizes.cumsum()[:-1])
        return found

    def _window(self, view: View, tokens: Tokens, logits: np.ndarray) -> Window:
        if not np.isfinite(logits).all():
            raise InputError("A logit of the span reader is not finite. It has overflowed; try the precision fp32.")
        no_answer = int(np.argmax(tokens["input_ids"] == self.tokenizer.cls_token_id))
        return Window.of(view, logits, tokens["offsets"], no_answer)


def _best_span(example: Example, passages: list[SpanScores]) -> Reading:
    best = Reading(None)
    highest = -math.inf
    for place, (scores, log_prior) in enumerate(zip(passages, example.log_priors, strict=True)):
        for (start, end), margin in scores.best(1).items():
            if margin + log_prior > highest:
                highest = margin + log_prior
                reliance = [float(other == place) for other in range(len(passages))]
                score = log_prior + scores.log_probability(((start, end),))
                best = Reading(scores.text[start:end], score, reliance=reliance)
    return best
