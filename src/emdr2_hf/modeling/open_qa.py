"""The retriever and the reader as one model."""

import copy
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import Any, Self, overload

import torch
from torch import Tensor
from transformers import AutoModel, GenerationConfig

from emdr2_hf._files import StrPath
from emdr2_hf.backbones.loading import is_extractive
from emdr2_hf.backbones.options import BACKBONES, part_options, sort_keywords
from emdr2_hf.components.objectives import ObjectiveInput, objectives
from emdr2_hf.configuration import EMDR2Config, neighbor_rule
from emdr2_hf.data.questions import load_questions
from emdr2_hf.devices import inference, on_device
from emdr2_hf.errors import InputError, require_count
from emdr2_hf.internals import build_part, scope_fp32_modules
from emdr2_hf.modeling.answering import read_in_batches, team_of
from emdr2_hf.modeling.confidence import Thresholds, scores_for
from emdr2_hf.modeling.generative.method import likelihoods
from emdr2_hf.modeling.indexed import IndexedModel
from emdr2_hf.modeling.other_readers import AnyReader, as_reader, with_answer_length
from emdr2_hf.modeling.outputs import OpenQAOutput
from emdr2_hf.modeling.reader import EMDR2FiDReader
from emdr2_hf.modeling.retriever import EMDR2Retriever
from emdr2_hf.modeling.span_reader import INPUT_PREFIX, EMDR2SpanReader
from emdr2_hf.outputs import NO_PASSAGE, Answer, Passage
from emdr2_hf.persistence.indexes import require_index
from emdr2_hf.presets import DEFAULT_PRESET, fitted_choice, preset_keywords
from emdr2_hf.processing.batches import Example, open_qa_batch
from emdr2_hf.processing.inputs import answer_list, depth_list, passage_groups, text_list
from emdr2_hf.processing.lengths import report_full_passages, report_long_answers
from emdr2_hf.processing.tokens import IGNORED_LABEL
from emdr2_hf.readers.base import Reader
from emdr2_hf.readers.choosing import choose
from emdr2_hf.retrieval.pools import for_whole_pool, most_probable, pooled_example, trained_on
from emdr2_hf.retrieval.search import Retrieval
from emdr2_hf.retrieval.weights import temperature
from emdr2_hf.settings import require_mass

TopK = int | Sequence[int] | None
Where = Mapping[str, Any] | None


class EMDR2ForOpenQA(IndexedModel):
    """Answers questions from an index of passages, and learns to retrieve and to read from answers alone."""

    config_class = EMDR2Config
    reader: EMDR2FiDReader
    span_reader: EMDR2SpanReader | None
    stand_in: Reader | None = None  # internal: it answers for a copy that `answering_with` has made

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
        ranking, reading, extracting = (
            {key: value for key, value in settings.items() if key in part.config_class.settings}
            for part in (EMDR2Retriever, EMDR2FiDReader, EMDR2SpanReader)
        )
        parts = (
            EMDR2Retriever.from_backbones(retriever, reranker=reranker, **options, **ranking),
            EMDR2FiDReader.from_backbones(reader, **part_options(options, "reader"), **reading),
            EMDR2SpanReader.from_backbones(span_reader, **part_options(options, "span_reader"), **extracting)
            if span_reader
            else None,
        )
        configs = {name: part and part.config for name, part in zip(EMDR2Config.sub_configs, parts, strict=True)}
        choice = fitted_choice() if span_reader else None
        return cls(EMDR2Config(**configs, choice=choice, **settings), _parts=parts).eval()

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
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        labels: Tensor | None = None,
        passage_scores: Tensor | None = None,
        single_input_ids: Tensor | None = None,
        single_attention_mask: Tensor | None = None,
        num_questions: int | None = None,
        num_answer_tokens: int | None = None,
        *,
        pool_mask: Tensor | None = None,
        fused_mask: Tensor | None = None,
        prompt_input_ids: Tensor | None = None,
        prompt_attention_mask: Tensor | None = None,
        teacher_log_probs: Tensor | None = None,
        **inputs: Tensor,
    ) -> OpenQAOutput:
        """Compute the losses for a batch from `prepare`.

        Args:
            input_ids: the reader's, [questions, K, length].
            attention_mask: the reader's. A passage whose mask is all zero is absent.
            labels: the answers, [questions, tokens], with -100 past their ends.
            passage_scores: [questions, K], in place of the retriever's inputs. It does not run then, and its loss is 0.
            single_input_ids: what each passage is judged by alone, if that is not `input_ids`.
            single_attention_mask: their mask.
            num_questions: of the larger batch that this one is a part of, so that the parts' losses add up to its loss.
            num_answer_tokens: of that batch too.
            pool_mask: with `pool_size`, the passages that the retriever scores. The reader's are the first of them.
            fused_mask: with `pool_size`, those of the reader's passages that it reads together.
            prompt_input_ids: for a decoder-only reader, those passages in one prompt.
            prompt_attention_mask: its mask.
            teacher_log_probs: log p(answer | question, passage), [questions, K], in place of the reader's own.
            **inputs: those of `EMDR2Retriever.forward`, which scores the passages again, with gradients; and the span
                reader's, whose names begin with "span_".

        Returns:
            The `loss`, which is the sum of `reader_loss`, `retriever_loss` and any `span_reader_loss`; the `logits`;
            and the `retrieval_log_probs`.

        Example:
            >>> model(**model.prepare("Who approves refunds?", "the duty manager")).loss.backward()
        """
        if labels is None:
            raise InputError("forward needs labels: give prepare() the answers. To answer, call generate or answer.")
        objective = objectives.get(self.config.objective)
        span_inputs = {name: tensor for name, tensor in inputs.items() if name.startswith(INPUT_PREFIX)}
        retriever_inputs = {name: tensor for name, tensor in inputs.items() if name not in span_inputs}
        questions = len(labels) if num_questions is None else num_questions
        judges = bool(retriever_inputs) or "passage_likelihoods_with_grad" in objective.needs
        read_mask, answer_mask = attention_mask.bool().any(-1), labels != IGNORED_LABEL
        passage_mask = read_mask if pool_mask is None else pool_mask
        tokens = answer_mask.sum() if num_answer_tokens is None else num_answer_tokens
        batch = {"input_ids": input_ids, "attention_mask": attention_mask, "labels": labels, "fused": fused_mask}
        batch |= {"single_input_ids": single_input_ids, "single_attention_mask": single_attention_mask}
        batch |= {"prompt_input_ids": prompt_input_ids, "prompt_attention_mask": prompt_attention_mask}

        # p(z | q), from the retriever. With a re-ranker, the first stage's own follows it.
        log_priors = self._retrieval_log_probs(passage_mask, passage_scores, retriever_inputs)
        # A span reader learns from the spans that spell the answer. Its p(a | q, z) teaches, with the gradient stopped.
        span_reader_loss = None
        if self.span_reader is not None and span_inputs:
            spans = self.span_reader.likelihoods(span_inputs)
            span_reader_loss = spans.losses.sum() / questions
            if teacher_log_probs is None and "passage_likelihoods" in objective.needs:
                teacher_log_probs = spans.alone.detach()
                log_priors = [log_prior.where(spans.found[:, None], log_prior.detach()) for log_prior in log_priors]
        # p(a | q, all the z) and p(a | q, z) for each, from the reader.
        needs = [need for need in objective.needs if judges or need == "fused_loss"]
        given = {name: tensor for name, tensor in batch.items() if tensor is not None}
        read_prior = log_priors[0][:, : read_mask.shape[1]]
        read = likelihoods(self.reader.method, self.reader.parameters(), given, read_prior, needs, teacher_log_probs)
        # Equation 6: the reader learns from the first, and the retriever from the second.
        reader_loss = retriever_loss = log_priors[0].new_zeros(())
        if read.together is not None:
            reader_loss = -read.together.sum() / tokens
        for log_prior in log_priors if judges else ():
            retriever_loss = retriever_loss + objective.function(
                ObjectiveInput(
                    retrieval_log_probs=log_prior,
                    passage_mask=passage_mask,
                    answer_mask=answer_mask,
                    _token_log_probs=for_whole_pool(read.alone, read_mask, pool_mask),
                    _attention_logits=for_whole_pool(read.attention, read_mask, pool_mask),
                    _num_questions=questions,
                    _num_answer_tokens=tokens,
                )
            )
        loss = reader_loss + retriever_loss + (0.0 if span_reader_loss is None else span_reader_loss)
        return OpenQAOutput(loss, reader_loss, retriever_loss, read.logits, log_priors[0], span_reader_loss)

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
        texts, retrieval = text_list("question", questions), self._retrieval()
        groups = [retrieval.passages(hits) for hits in retrieval.find(texts, self._depths(top_k, texts), where)]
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
        require_mass(mass := self.config.passage_mass if passage_mass is None else passage_mass)
        floors = Thresholds.of(self.config, min_score, min_confidence, min_relevance)
        if not texts:
            return []
        other = self.stand_in if reader is None else as_reader(reader, self.reader)
        if other is not None and not isinstance(other, EMDR2SpanReader):
            other = with_answer_length(other, max_answer_length)
        elif max_answer_length is not None and (other is None or self.span_reader):  # the model's own reader writes
            require_count("max_answer_length", max_answer_length)
            options = {"max_new_tokens": max_answer_length} | options
        changed = [*options, *["passage_mass"] * (mass != self.config.passage_mass)]
        changed += ["top_k"] * any(depth != self.config.top_k for depth in self._depths(top_k, texts))
        scores = scores_for(self, other, changed, floors, quiet=min_confidence == 0)
        cut: list[Passage] = []

        examples = [self._to_read(example, mass) for example in self._examples(texts, top_k, passages, where)]
        candidates = read_in_batches(team_of(self, other, scores, cut.extend), examples, batch_size, **options)
        report_full_passages(self.reader.processor, [] if passages is None or reader is not None else cut)
        # A calibration of one reader knows nothing of more passages than it was fitted with.
        most = math.inf if self.span_reader else self.config.top_k
        chosen = [choose(own, scores if len(own[0].answer.passages) <= most else {}) for own in candidates]
        answers = list(map(floors.applied, chosen))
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
        device, others = self.device, []
        if answers is None and isinstance(questions, list) and questions and isinstance(questions[0], Mapping):
            rows, device = load_questions(questions).to_list(), torch.device("cpu")
            questions, answers = [r["question"] for r in rows], [r.get("target") or r["answers"][0] for r in rows]
            others = [row["answers"] for row in rows]
        if not (texts := text_list("question", questions)):
            raise InputError("prepare() needs at least one question.")
        gold, reader = answer_list(answers, len(texts)), self.reader.processor
        accepted = [[answer, *more] for answer, more in zip_longest(gold, others, fillvalue=())]
        examples = self._examples(texts, top_k, passages, where, accepted)
        report_long_answers(reader, gold)
        scored = bool(gold) and any(example.passages[0] is not NO_PASSAGE for example in examples)
        batch, cut = open_qa_batch(self.retriever.processor, reader, self.config, examples, scored)
        if scored and self.span_reader is not None:
            batch |= self.span_reader.training_batch(examples)
        report_full_passages(reader, [] if passages is None else cut)
        return on_device(batch, device)

    def generate(
        self, input_ids: Tensor, attention_mask: Tensor, passage_scores: Tensor | None = None, **options: Any
    ) -> Any:
        """Write the answers for a batch from `prepare`.

        Args:
            input_ids: as in `forward`.
            attention_mask: as in `forward`.
            passage_scores: as in `forward`.
            **options: the rest of the batch, `decoding`, and the options of transformers' `generate`.

        Returns:
            The answers' token ids, or whatever else the options ask `generate` for.

        Example:
            >>> ids = model.generate(**model.prepare("Who approves refunds?"), num_beams=2)
        """
        retriever_inputs = {k: options.pop(k) for k in list(options) if k.startswith(("question_", "passage_"))}
        options = {key: value for key, value in options.items() if not key.startswith(("single_", INPUT_PREFIX))}
        mask = options.pop("pool_mask", attention_mask.bool().any(-1))
        if "fused_mask" in options:  # the others were chosen by the answer
            attention_mask = attention_mask * options.pop("fused_mask")[..., None]
        with inference(self):
            log_prior = self._retrieval_log_probs(mask, passage_scores, retriever_inputs)[0]
        return self.reader.generate(input_ids, attention_mask, log_prior[:, : input_ids.shape[1]], **options)

    @property
    def generation_config(self) -> GenerationConfig:
        """The reader's defaults for `generate` and `answer`, saved with the model."""
        return self.reader.generation_config

    @generation_config.setter
    def generation_config(self, value: GenerationConfig) -> None:
        self.reader.generation_config = value

    def _retrieval(self) -> Retrieval:
        return Retrieval(self.retriever, require_index(self), neighbor_rule(self.config))

    def _depths(self, top_k: TopK, questions: list[str]) -> list[int]:
        return depth_list(self.config.top_k if top_k is None else top_k, len(questions))

    def _examples(
        self, questions: list[str], top_k: TopK, given: Sequence[Any] | None, where: Where, gold: Sequence[Any] = ()
    ) -> list[Example]:
        """Each question with what it reads: the given passages, or else its hits, which with answers are a pool."""
        depths = self._depths(top_k, questions)
        asked: list[Any] = list(zip_longest(questions, gold, depths, fillvalue=()))
        if given is not None and where is not None:
            raise InputError("where filters the index, so it cannot be combined with passages.")
        if given is not None or not any(depths):
            groups = [[]] * len(asked) if given is None else passage_groups(given, len(asked))
            groups = [group if top_k is None else group[:k] for group, k in zip(groups, depths, strict=True)]
            groups = [trained_on(group, self.config) if gold else group for group in groups]
            return [
                Example(text, group or [NO_PASSAGE], answers[0] if answers else None, accepted=answers[1:])
                for (text, answers, _), group in zip(asked, groups, strict=True)
            ]
        retrieval, pool = self._retrieval(), self.config.pool_size if gold else 0
        hits = retrieval.find(questions, [depth and max(depth, pool) for depth in depths], where)
        if any(depth and not found.rows for depth, found in zip(depths, hits, strict=True)):
            raise InputError(f"No passage matches {where}." if where else "The index found nothing. Raise its nprobe.")
        return [
            pooled_example(retrieval, found, text, answers, k, self.config)
            for found, (text, answers, k) in zip(hits, asked, strict=True)
        ]

    def _to_read(self, example: Example, mass: float) -> Example:
        passages = most_probable(example.passages, self.config, mass)
        return Example(example.question, passages, temperature=temperature(self.retriever.config))

    def _retrieval_log_probs(self, mask: Tensor, scores: Tensor | None, inputs: dict[str, Tensor]) -> list[Tensor]:
        if not inputs:
            return [self._log_prior(torch.zeros_like(mask) if scores is None else scores, mask)]
        output = self.retriever(**inputs)
        return [self._log_prior(s, mask) for s in (output.scores, output.first_stage_scores) if s is not None]

    def _log_prior(self, scores: Tensor, mask: Tensor) -> Tensor:
        """The softmax of the scores, over the passages that each question has."""
        logits = scores.to(mask.device).float() / temperature(self.retriever.config)
        return logits.masked_fill(~mask, -math.inf).log_softmax(-1)


def answering_with(
    model: EMDR2ForOpenQA, reader: AnyReader | None, max_answer_length: int | None = None
) -> EMDR2ForOpenQA:
    """The model, or a view of it that answers with another reader, at that length if one is given."""
    if reader is None:
        return model
    view = copy.copy(model)
    # Set as usual, a torch module would join the modules that the view shares with the model.
    object.__setattr__(view, "stand_in", with_answer_length(as_reader(reader, model.reader), max_answer_length))
    return view


AutoModel.register(EMDR2Config, EMDR2ForOpenQA, exist_ok=True)
