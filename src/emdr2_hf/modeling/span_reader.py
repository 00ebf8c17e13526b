"""The extractive reader: its answer is a span of one passage."""

import math
import os
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from torch import Tensor, stack
from transformers import AutoModel, AutoModelForQuestionAnswering, PreTrainedModel, PreTrainedTokenizerBase
from transformers.modeling_outputs import QuestionAnsweringModelOutput

from emdr2_hf._files import StrPath
from emdr2_hf._words import uniform_question, with_file_name
from emdr2_hf.backbones.assembly import assemble_span_reader
from emdr2_hf.configuration import EMDR2SpanReaderConfig
from emdr2_hf.devices import computing, inference, on_device
from emdr2_hf.errors import InputError
from emdr2_hf.modeling.base import LocalReader
from emdr2_hf.modeling.fast.encoding import encode
from emdr2_hf.modeling.fast.texts import Texts
from emdr2_hf.processing.batches import Example
from emdr2_hf.processing.span_inputs import SpanProcessor
from emdr2_hf.processing.tokens import Tokens
from emdr2_hf.readers.base import Reading, by_example
from emdr2_hf.readers.grounding import find_offsets
from emdr2_hf.readers.questions import cased_as_in
from emdr2_hf.readers.spans import SpanScores, Window
from emdr2_hf.readers.views import View, view_of

_WINDOWS_AT_ONCE = 256


class EMDR2SpanReader(LocalReader):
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

    @classmethod
    def from_backbones(cls, span_reader: StrPath, **keywords: Any) -> Self:
        """Start from pre-trained weights.

        Args:
            span_reader: a model for extractive question answering, or a saved span reader.
            **keywords: `uniform_questions`, `precision`, and transformers' loading options.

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
        with computing(self.device, self.run_precision or self.config.precision):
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

    def span_scores(self, examples: list[Example]) -> list[list[SpanScores]]:
        """Those of each example's passages. This is internal."""
        texts, views, windows = [], [], []
        for example in examples:
            question = self._as_read(example)
            for passage in example.passages:
                view = view_of(question, with_file_name(passage.title, passage.metadata.get("file")), passage.text)
                texts.append(passage.text)
                views.append(view)
                windows.append(self.processor.windows(question, view.text))
        logits = iter(self._logits([window for own in windows for window in own]))
        scores = [
            SpanScores(text, [self._window(view, tokens, next(logits)) for tokens in own], view.looked_up)
            for text, view, own in zip(texts, views, windows, strict=True)
        ]
        return by_example(scores, examples)

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        """The backbone's."""
        return self.processor.text.tokenizer

    def _as_read(self, example: Example) -> str:
        if not self.config.uniform_questions:
            return example.question
        return cased_as_in(uniform_question(example.question), [passage.text for passage in example.passages])

    def _logits(self, windows: Sequence[Tokens]) -> list[np.ndarray]:
        """[tokens, 2] for each window."""

        def run(inputs: dict[str, Tensor]) -> Tensor:
            output = self(**inputs)
            return stack([output.start_logits, output.end_logits], -1).float()

        found = []
        for start in range(0, len(windows), _WINDOWS_AT_ONCE):
            rows = [{k: v for k, v in w.items() if k != "offsets"} for w in windows[start : start + _WINDOWS_AT_ONCE]]
            inputs = on_device(self.processor.text.pad([rows]), self.device)
            texts = Texts(self.extractor, lambda: run, inputs, self.extractor.config.hidden_size, per_token=True)
            with inference(self):
                packed = encode(texts).cpu().numpy()
            found += np.split(packed, texts.sizes.cumsum()[:-1])
        return found

    def _window(self, view: View, tokens: Tokens, logits: np.ndarray) -> Window:
        if not np.isfinite(logits).all():
            raise InputError("A logit of the span reader is not finite. It has overflowed; try the precision fp32.")
        no_answer = int(np.argmax(tokens["input_ids"] == self.tokenizer.cls_token_id))
        return Window.of(view, logits, tokens["offsets"], no_answer)


def _best_span(example: Example, passages: list[SpanScores]) -> Reading:
    best, highest = Reading(None), -math.inf
    for place, (scores, log_prior) in enumerate(zip(passages, example.log_priors, strict=True)):
        for (start, end), margin in scores.best(1).items():
            if margin + log_prior > highest:
                highest = margin + log_prior
                reliance = [float(other == place) for other in range(len(passages))]
                score = log_prior + scores.log_probability(((start, end),))
                best = Reading(scores.text[start:end], score, reliance=reliance)
    return best


AutoModel.register(EMDR2SpanReaderConfig, EMDR2SpanReader, exist_ok=True)
