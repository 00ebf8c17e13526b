"""The retriever and the reader as one model."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, overload

import torch
from torch import Tensor
from transformers import GenerationConfig
from transformers.utils import ModelOutput

from emdr2_hf.backbones.loading import BACKBONES, is_extractive, part_options, sort_keywords
from emdr2_hf.core.devices import inference, on_device, stop_gradient
from emdr2_hf.core.errors import InputError
from emdr2_hf.core.internals import build_part, scope_fp32_modules
from emdr2_hf.core.outputs import NO_PASSAGE, Answer, Passage
from emdr2_hf.core.settings import DEFAULT_PRESET, fitted_choice, preset_keywords, require_setting
from emdr2_hf.data.questions import load_questions
from emdr2_hf.modeling.answering import AnyReader, Readers, most_probable
from emdr2_hf.modeling.base import EMDR2PreTrainedModel
from emdr2_hf.modeling.batches import SPAN_PREFIX, Inputs, Opinions, given_examples, open_qa_batch, retrieved_examples
from emdr2_hf.modeling.configuration import EMDR2Config
from emdr2_hf.modeling.indexed import IndexedModel
from emdr2_hf.modeling.objectives import objectives
from emdr2_hf.modeling.parts import retrieval_of
from emdr2_hf.modeling.reader import EMDR2FiDReader, answer_loss
from emdr2_hf.modeling.retriever import EMDR2Retriever
from emdr2_hf.modeling.span_reader import EMDR2SpanReader
from emdr2_hf.processing.inputs import Batch, Example, answer_list, depth_list, text_list
from emdr2_hf.processing.lengths import report_full_passages, report_long_answers
from emdr2_hf.ranking.terms import temperature
from emdr2_hf.readers.choosing import Thresholds, choose, cite
from emdr2_hf.storage.files import StrPath


@dataclass
class OpenQAOutput(ModelOutput):
    """`loss` is the sum of the other losses. `retrieval_log_probs` is log p(passage | question), [questions, K]."""

    loss: Tensor | None = None
    reader_loss: Tensor | None = None
    retriever_loss: Tensor | None = None
    logits: Tensor | None = None
    retrieval_log_probs: Tensor | None = None
    span_reader_loss: Tensor | None = None


TopK = int | Sequence[int] | None
Where = Mapping[str, Any] | None


class EMDR2ForOpenQA(IndexedModel):
    """Answers questions from an index of passages, and learns to retrieve and to read from answers alone."""

    config_class = EMDR2Config
    reader: EMDR2FiDReader
    span_reader: EMDR2SpanReader | None

    def __init__(self, config: EMDR2Config, *, _parts: Sequence[Any] = ()) -> None:
        super().__init__(config)
        self.retriever, self.reader, self.span_reader = _parts or (
            build_part(EMDR2Retriever, config.retriever),
            build_part(EMDR2FiDReader, config.reader),
            config.span_reader and build_part(EMDR2SpanReader, config.span_reader),
        )
        self.post_init()
        scope_fp32_modules(self)

    @classmethod
    def from_backbones(
        cls,
        retriever: StrPath | Sequence[StrPath],
        reader: StrPath,
        *,
        reranker: StrPath | None = None,
        span_reader: StrPath | None = None,
        **keywords: Any,
    ) -> Self:
        """Start from pre-trained weights.

        Args:
            retriever: an encoder, a (question, passage) pair of encoders, or a saved retriever.
            reader: any seq2seq or decoder-only model, a FiD checkpoint or a saved reader.
            reranker: a cross-encoder, whose logit becomes a further term for the best `rerank_top_k` passages.
            span_reader: an extractive model, which reads beside the reader. Answers are then the sources' own words,
                and have a confidence.
            **keywords: settings of the config; an unknown one is an error. transformers' loading options, such as
                `revision` and `device_map`, apply to every backbone, unless they come as a dict such as
                `{"retriever": "v2", "reader": "main"}`.

        Returns:
            The model, in evaluation mode and without an index.

        Example:
            >>> model = EMDR2ForOpenQA.from_backbones("sentence-transformers/all-MiniLM-L6-v2", "google/flan-t5-small")
        """
        settings, options = sort_keywords(keywords, EMDR2Config.settings)
        objectives.get(settings.get("objective", "emdr2"))

        def settings_for(part: type[EMDR2PreTrainedModel]) -> dict[str, Any]:
            return {key: value for key, value in settings.items() if key in part.config_class.settings}

        ranking = EMDR2Retriever.from_backbones(retriever, reranker=reranker, **options, **settings_for(EMDR2Retriever))
        writing = EMDR2FiDReader.from_backbones(
            reader, **part_options(options, "reader"), **settings_for(EMDR2FiDReader)
        )
        extracting = None
        if span_reader:
            own = part_options(options, "span_reader") | settings_for(EMDR2SpanReader)
            extracting = EMDR2SpanReader.from_backbones(span_reader, **own)
        config = EMDR2Config(
            retriever=ranking.config,
            reader=writing.config,
            span_reader=extracting.config if extracting else None,
            choice=fitted_choice() if extracting else None,
            **settings,
        )
        return cls(config, _parts=(ranking, writing, extracting)).eval()

    @classmethod
    def from_preset(cls, name: str = DEFAULT_PRESET, **overrides: Any) -> Self:
        """Start from backbones and settings that work together: hybrid search, a re-ranker and two readers.

        The model declines a question when it is not sure of the answer, unless you give `min_confidence=0`.

        Args:
            name: "small" for a laptop, or "base" for a GPU.
            **overrides: any keyword of `from_backbones`, the backbones too.

        Returns:
            The model, in evaluation mode and without an index.

        Example:
            >>> model = EMDR2ForOpenQA.from_preset("small", top_k=4)
        """
        _, options = sort_keywords({k: v for k, v in overrides.items() if k not in BACKBONES}, EMDR2Config.settings)
        if "reader" in overrides and is_extractive(os.fspath(overrides["reader"]), **part_options(options, "reader")):
            overrides["span_reader"] = overrides.pop("reader")
        model = cls.from_backbones(**preset_keywords(name, overrides))
        model.config.preset = name
        return model

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor | None = None, **inputs: Any
    ) -> OpenQAOutput:
        """Compute the paper's loss for a batch from `prepare`.

        Args:
            input_ids: the reader's, [questions, K, length].
            attention_mask: the reader's. A passage whose mask is all zero is absent.
            labels: the answers, [questions, tokens], with -100 past their ends.
            **inputs: the rest of the batch, which `modeling.batches.Inputs` describes.

        Returns:
            The `loss`, which is the sum of `reader_loss`, `retriever_loss` and any `span_reader_loss`; the `logits`;
            and the `retrieval_log_probs`.

        Example:
            >>> model(**model.prepare("Who approves refunds?", "the duty manager")).loss.backward()
        """
        batch = Inputs.of(input_ids, attention_mask, labels, inputs)
        objective = objectives.get(self.config.objective)

        # p(z_k | q): the softmax of the retriever's scores. A re-ranker's first stage has a softmax of its own.
        log_prior, *of_first_stage = self._log_priors(batch.passage_mask, batch.passage_scores, batch.retriever)

        spans = self.span_reader.likelihoods(batch.span_reader) if self.span_reader and batch.span_reader else None
        # The reader encodes each passage once, with gradients, for both of its uses below.
        reading = self.reader.method.likelihoods(batch.reader, log_prior[:, : input_ids.shape[1]])

        # SG[p(a | q, z_k)]: how well each passage alone lets a reader give the answer.
        with stop_gradient(unless=objective.trains_by_reading_alone):
            opinions = Opinions.of(batch, objective, reading, spans)

        # Equation 6, first term: the reader learns -log p(a | q, z_1 .. z_K), from all the passages together.
        zero = log_prior.new_zeros(())
        logits, reader_loss = None, zero
        if objective.trains_by_reading_together and (self._reader_learns or not opinions.are_a_teachers):
            logits = reading.together()
            reader_loss = answer_loss(logits, batch.reader["labels"], batch.answer_tokens)

        # Equation 6, second term: the retriever learns -log sum_k SG[p(a | q, z_k)] p(z_k | q).
        retriever_loss = sum((opinions.loss(objective, stage) for stage in (log_prior, *of_first_stage)), start=zero)

        # A span reader learns as the reader does, from the spans that spell the answer.
        span_reader_loss = spans.losses.sum() / batch.questions if spans else None

        loss = reader_loss + retriever_loss + (zero if span_reader_loss is None else span_reader_loss)
        return OpenQAOutput(loss, reader_loss, retriever_loss, logits, log_prior, span_reader_loss)

    @overload
    def retrieve(self, questions: str, top_k: TopK = None, *, where: Where = None) -> list[Passage]: ...  # type: ignore[overload-overlap]
    @overload
    def retrieve(self, questions: Iterable[str], top_k: TopK = None, *, where: Where = None) -> list[list[Passage]]: ...

    def retrieve(self, questions: str | Iterable[str], top_k: TopK = None, *, where: Where = None) -> Any:
        """Find the best passages.

        Args:
            questions: one question or several.
            top_k: how many passages, for all the questions or for each.
            where: maps columns of the passages to the value, or values, to keep.

        Returns:
            A list of passages, best first, or such a list for each of several questions.

        Example:
            >>> best = model.retrieve("Who approves refunds?", top_k=3)[0]
        """
        texts = text_list("question", questions)
        retrieval = retrieval_of(self)
        found = retrieval.find(texts, self._depths(top_k, texts), where)
        groups = [retrieval.passages(hits) for hits in found]
        return groups[0] if isinstance(questions, str) else groups

    @overload
    def answer(self, questions: str, top_k: TopK = None, **options: Any) -> Answer: ...
    @overload
    def answer(self, questions: Iterable[str], top_k: TopK = None, **options: Any) -> list[Answer]: ...

    def answer(
        self,
        questions: str | Iterable[str],
        top_k: TopK = None,
        *,
        passages: Sequence[Any] | None = None,
        where: Where = None,
        passage_mass: float | None = None,
        min_score: float | None = None,
        min_confidence: float | None = None,
        min_relevance: float | None = None,
        batch_size: int | None = None,
        reader: AnyReader | None = None,
        max_answer_length: int | None = None,
        **options: Any,
    ) -> Any:
        """Retrieve passages, and answer from them.

        Args:
            questions: one question or several.
            top_k: how many passages to retrieve, for all questions or for each. 0 answers closed-book, which has
                no evidence, so that a preset also needs `min_confidence=0`.
            passages: read these and not the index: strings, dicts or `Passage`s, or a list of them per question.
            where: retrieve only the passages whose columns have these values.
            passage_mass: below 1, read only the best passages that hold this share of the retriever's probability.
            min_score: decline, with `text=None`, when the answer's log-probability is lower.
            min_confidence: decline when its `confidence` is lower. A preset has its own, and 0 never declines.
            min_relevance: decline when its `relevance` is lower. It needs no confidence.
            batch_size: questions read at once.
            reader: a `Reader`, or a model's name, to read in place of the model's own.
            max_answer_length: the most tokens that the reader which writes may take, with any reasoning.
            **options: `decoding`, and those of transformers' `generate`, such as `num_beams` or `do_sample`.

        Returns:
            An `Answer`, or one for each of several questions.

        Example:
            >>> print(model.answer("Who approves refunds?").text)
        """
        texts = text_list("question", questions)
        thresholds = Thresholds.of(
            self.config, min_score=min_score, min_confidence=min_confidence, min_relevance=min_relevance
        )
        mass = self.config.passage_mass if passage_mass is None else passage_mass
        require_setting("passage_mass", mass)
        if not texts:
            return []
        changed = self._changed_settings(texts, top_k, mass)
        readers = Readers(
            self, reader, max_answer_length, options, changed=changed, thresholds=thresholds, quiet=min_confidence == 0
        )

        # Retrieve each question's passages, unless they are given.
        examples = [most_probable(example, mass) for example in self._examples(texts, top_k, passages, where)]
        # Read them: the readers propose candidates.
        proposed = readers.read(examples, batch_size)
        # Choose the one that is likeliest to be right.
        choices = [choose(candidates, readers.confidence_models(candidates)) for candidates in proposed]
        # Cite its sources, or decline if it is not likely enough.
        answers = [thresholds.applied(cite(choice)) for choice in choices]

        if passages is not None:
            report_full_passages(self.reader.processor, readers.cut)
        return answers[0] if isinstance(questions, str) else answers

    def prepare(
        self,
        questions: str | Iterable[str] | list[Mapping[str, Any]],
        answers: str | Iterable[str] | None = None,
        top_k: TopK = None,
        *,
        passages: Sequence[Any] | None = None,
        where: Where = None,
    ) -> dict[str, Tensor]:
        """Retrieve and tokenise.

        Args:
            questions: one question or several. As a data loader's collator it takes rows, as `load_questions` does,
                and gives tensors on the CPU. A row's answer is its `target`, or else its first one.
            answers: one for each question.
            top_k: as in `answer`.
            passages: as in `answer`.
            where: as in `answer`.

        Returns:
            The inputs of `generate` or, with answers, of `forward`.

        Example:
            >>> batch = model.prepare(["Who approves refunds?"], ["the duty manager"], top_k=4)
        """
        if answers is None and isinstance(questions, list) and questions and isinstance(questions[0], Mapping):
            rows = load_questions(questions).to_list()
            texts = text_list("question", [row["question"] for row in rows])
            targets = answer_list([row.get("target") or row["answers"][0] for row in rows], len(rows))
            gold = [[target, *row["answers"]] for target, row in zip(targets, rows, strict=True)]
            return self._batch(texts, gold, top_k, passages, where)
        texts = text_list("question", questions)
        if not texts:
            raise InputError("prepare() needs at least one question.")
        gold = [[answer] for answer in answer_list(answers, len(texts))]
        return on_device(self._batch(texts, gold, top_k, passages, where), self.device)

    def generate(
        self, input_ids: Tensor, attention_mask: Tensor, passage_scores: Tensor | None = None, **options: Any
    ) -> Any:
        """Write the answers for a batch from `prepare`.

        Args:
            input_ids: as in `forward`.
            attention_mask: as in `forward`.
            passage_scores: [questions, K], in place of the retriever's inputs.
            **options: the rest of the batch, `decoding`, and the options of transformers' `generate`.

        Returns:
            The answers' token ids, or whatever else the options ask `generate` for.

        Example:
            >>> ids = model.generate(**model.prepare("Who approves refunds?"), num_beams=2)
        """
        retriever_inputs = {key: options.pop(key) for key in list(options) if key.startswith(("question_", "passage_"))}
        options = {key: value for key, value in options.items() if not key.startswith(("single_", SPAN_PREFIX))}
        mask = options.pop("pool_mask", attention_mask.bool().any(-1))
        if "fused_mask" in options:  # the others were chosen by the answer
            attention_mask = attention_mask * options.pop("fused_mask")[..., None]
        with inference(self):
            log_prior = self._log_priors(mask, passage_scores, retriever_inputs)[0]
        return self.reader.generate(input_ids, attention_mask, log_prior[:, : input_ids.shape[1]], **options)

    @property
    def generation_config(self) -> GenerationConfig:
        """The reader's defaults for `generate` and `answer`, saved with the model."""
        return self.reader.generation_config

    @generation_config.setter
    def generation_config(self, value: GenerationConfig) -> None:
        self.reader.generation_config = value

    @property
    def _reader_learns(self) -> bool:
        return any(weight.requires_grad for weight in self.reader.parameters())

    def _log_priors(self, mask: Tensor, given_scores: Tensor | None, inputs: Batch) -> list[Tensor]:
        """Log p(z | q) over the passages that each question has. Without `inputs`, the retriever does not run."""
        if inputs:
            output = self.retriever(**inputs)
            stages = [scores for scores in (output.scores, output.first_stage_scores) if scores is not None]
        else:
            stages = [torch.zeros_like(mask) if given_scores is None else given_scores]
        logits = [scores.to(mask.device).float() / temperature(self.retriever.config) for scores in stages]
        return [own.masked_fill(~mask, -math.inf).log_softmax(-1) for own in logits]

    def _depths(self, top_k: TopK, questions: list[str]) -> list[int]:
        return depth_list(self.config.top_k if top_k is None else top_k, len(questions))

    def _changed_settings(self, questions: list[str], top_k: TopK, mass: float) -> list[str]:
        differs = {
            "passage_mass": mass != self.config.passage_mass,
            "top_k": any(depth != self.config.top_k for depth in self._depths(top_k, questions)),
        }
        return [name for name in differs if differs[name]]

    def _examples(
        self, questions: list[str], top_k: TopK, given: Sequence[Any] | None, where: Where, gold: Sequence[Any] = ()
    ) -> list[Example]:
        """Each question with what it reads: the given passages, or else its hits. `gold` has its answers, if any."""
        if given is not None and where is not None:
            raise InputError("where filters the index, so it cannot be combined with passages.")
        depths = self._depths(top_k, questions)
        answers = gold or [()] * len(questions)
        if given is None and any(depths):
            examples = retrieved_examples(retrieval_of(self), questions, answers, depths, where, self.config)
        else:
            examples = given_examples(questions, answers, given, None if top_k is None else depths)
        return [replace(example, temperature=temperature(self.retriever.config)) for example in examples]

    def _batch(
        self, questions: list[str], gold: list[list[str]], top_k: TopK, given: Sequence[Any] | None, where: Where
    ) -> Batch:
        examples = self._examples(questions, top_k, given, where, gold)
        report_long_answers(self.reader.processor, [answers[0] for answers in gold])
        scored = bool(gold) and any(example.passages[0] is not NO_PASSAGE for example in examples)
        batch, cut = open_qa_batch(self, examples, scored)
        if scored and self.span_reader is not None:
            batch |= self.span_reader.training_batch(examples)
        if given is not None:
            report_full_passages(self.reader.processor, cut)
        return batch


def model_from_flags(preset: str | None, backbones: dict[str, Any], settings: dict[str, Any]) -> EMDR2ForOpenQA:
    """The one that a command's flags name. A span reader named "none" leaves out a preset's."""
    named = {part: name for part, name in backbones.items() if name}
    if named.get("span_reader") == "none":
        named["span_reader"] = None
    if preset or "retriever" not in named:
        return EMDR2ForOpenQA.from_preset(preset or DEFAULT_PRESET, **named, **settings)
    return EMDR2ForOpenQA.from_backbones(**named, **settings)
