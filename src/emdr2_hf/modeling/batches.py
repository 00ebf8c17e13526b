"""The whole model's batches: which passages a question gets, their tensors, and those sorted out for each part."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor
from transformers import PreTrainedModel

from emdr2_hf.core.errors import InputError
from emdr2_hf.core.outputs import NO_PASSAGE, Passage
from emdr2_hf.metrics.text import has_answer
from emdr2_hf.modeling.configuration import EMDR2Config
from emdr2_hf.modeling.objectives import Objective, ObjectiveInput, objectives
from emdr2_hf.processing.inputs import Batch, Example, given_scores, passage_groups
from emdr2_hf.processing.reader_inputs import reader_batch
from emdr2_hf.processing.tokens import IGNORED_LABEL, retriever_batch
from emdr2_hf.ranking.search import Hits, Retrieval
from emdr2_hf.readers.fusion import Likelihoods
from emdr2_hf.readers.spans import SpanLikelihoods

SPAN_PREFIX = "span_"  # of the span reader's inputs
_OF_THE_READER = ("single_", "prompt_", "fused_mask")  # and its three named inputs
_OF_THE_WHOLE = ("passage_scores", "pool_mask", "teacher_log_probs", "num_questions", "num_answer_tokens")


def retrieved_examples(
    retrieval: Retrieval,
    questions: list[str],
    gold: Sequence[Sequence[str]],
    depths: list[int],
    where: Mapping[str, Any] | None,
    config: EMDR2Config,
) -> list[Example]:
    """Each question with its hits. One that has `gold` answers gets a pool."""
    pool = config.pool_size if any(gold) else 0
    found = retrieval.find(questions, [max(depth, pool) if depth else 0 for depth in depths], where)
    if any(depth and not hits.rows for depth, hits in zip(depths, found, strict=True)):
        raise InputError(f"No passage matches {where}." if where else "The index found nothing. Raise its nprobe.")
    return [
        pooled_example(retrieval, hits, question, answers, depth, config.pool_picks)
        for hits, question, answers, depth in zip(found, questions, gold, depths, strict=True)
    ]


def given_examples(
    questions: list[str], gold: Sequence[Sequence[str]], passages: Sequence[Any] | None, depths: list[int] | None
) -> list[Example]:
    """Each question with the caller's passages, or with the first so many. Without any, it is closed-book."""
    groups = [[] for _ in questions] if passages is None else passage_groups(passages, len(questions))
    if depths is not None:
        groups = [group[:depth] for group, depth in zip(groups, depths, strict=True)]
    return [
        Example(question, group or [NO_PASSAGE], answers[0] if answers else None, accepted=answers[1:])
        for question, group, answers in zip(questions, groups, gold, strict=True)
    ]


def pooled_example(
    retrieval: Retrieval,
    hits: Hits,
    question: str,
    gold: Sequence[str],
    top_k: int,
    picks: int,
    with_vectors: bool = False,
) -> Example:
    """Rank many, read few: a question whose first `top_k` hits are read together, and whose others are a pool.

    The first of the `gold` answers is the one to train on, and a passage may hold any.
    """
    passages = retrieval.passages(hits)
    order = list(range(len(passages)))
    fused = judged = None
    if gold and len(passages) > top_k:
        picked, others = _from_the_pool(passages, gold, top_k, picks)
        order = [*range(top_k), *picked, *others]
        fused = top_k
        judged = top_k + len(picked)
    kept = hits.take(order)
    return Example(
        question,
        [passages[place] for place in order] or [NO_PASSAGE],
        answer=gold[0] if gold else None,
        accepted=gold[1:],
        terms=kept.terms,
        vectors=retrieval.index.vectors_of(kept.rows) if with_vectors else None,
        fused=fused,
        judged=judged,
    )


def _from_the_pool(passages: list[Passage], gold: Sequence[str], top_k: int, most: int) -> tuple[list[int], list[int]]:
    """The places, after the first `top_k`, of the passages that the reader judges and of those that it does not.

    A reader can copy an answer from a wrong passage that happens to hold it. So others that hold it are judged only if
    none of the first does, and only if they are few enough for that to mean something. Those that hold it and are not
    judged leave the pool, since nothing says that they are wrong.
    """
    holds = [has_answer(passage.text, gold) for passage in passages]
    rest = range(top_k, len(passages))
    picked = []
    if not any(holds[:top_k]) and 2 * sum(holds) <= len(holds):
        picked = [place for place in rest if has_answer(passages[place].text, gold[0])][:most]
    return picked, [place for place in rest if not holds[place]]


def open_qa_batch(
    model: PreTrainedModel, examples: list[Example], scored: bool, reranked: bool = True
) -> tuple[Batch, list[Passage]]:
    """The inputs of `EMDR2ForOpenQA` but for the span reader's, on the CPU; and the passages that fill the reader's.

    With `scored`, the retriever will score the passages again and the objective judge each. Otherwise the passages keep
    the scores that they have. `reranked` is as in `retriever_batch`.
    """
    also_alone = scored and _judges_without_neighbors(model.config)
    read = [replace(example, passages=example.passages[: example.judged]) for example in examples]
    batch, full = reader_batch(model.reader.processor, read, also_alone)
    if not scored:
        return batch | {"passage_scores": given_scores([example.passages for example in read])}, full
    if any(example.fused for example in examples):
        fused = [len(example.passages[: example.fused]) for example in read]
        batch["pool_mask"] = _prefix_mask([len(example.passages) for example in examples])
        batch["fused_mask"] = _prefix_mask(fused, batch["input_ids"].shape[1])
    return batch | retriever_batch(model.retriever.processor, examples, reranked), full


def _judges_without_neighbors(config: EMDR2Config) -> bool:
    """As the paper does."""
    objective = objectives.get(config.objective)
    return objective.trains_by_reading_together and objective.takes_a_teacher and not config.neighbors_in_likelihoods


def _prefix_mask(counts: list[int], width: int | None = None) -> Tensor:
    """[questions, width], true in each row's first so many places."""
    return torch.arange(width or max(counts)) < torch.tensor(counts)[:, None]


@dataclass(frozen=True)
class Inputs:
    """A batch, sorted out for the model's parts.

    Attributes:
        reader: its tokens and labels. Those named `single_` are what each passage is judged by alone, if that differs;
            those named `prompt_` are a decoder-only reader's; `fused_mask` marks the passages to read together.
        retriever: the inputs of `EMDR2Retriever.forward`, which scores the passages again, with gradients.
        span_reader: its inputs, whose names begin with `span_`.
        passage_scores: [questions, K], in place of the retriever's inputs. It does not run then, and its loss is 0.
        pool_mask: with `pool_size`, the passages that the retriever scores.
        teacher_log_probs: log p(answer | question, passage), [questions, K], in place of the readers' own.
        num_questions: of the larger batch that this one is a part of, so that the parts' losses add up to its loss.
        num_answer_tokens: of that batch too.
    """

    reader: Batch
    retriever: Batch
    span_reader: Batch
    passage_scores: Tensor | None = None
    pool_mask: Tensor | None = None
    teacher_log_probs: Tensor | None = None
    num_questions: int | None = None
    num_answer_tokens: int | None = None

    @classmethod
    def of(cls, input_ids: Tensor, attention_mask: Tensor, labels: Tensor | None, others: dict[str, Any]) -> Self:
        if labels is None:
            raise InputError("forward needs labels: give prepare() the answers. To answer, call generate or answer.")
        reader = {"input_ids": input_ids, "attention_mask": attention_mask, "labels": labels}
        retriever = {}
        span_reader = {}
        whole = {}
        for name, value in others.items():
            if value is None:
                continue
            if name in _OF_THE_WHOLE:
                whole[name] = value
            elif name.startswith(_OF_THE_READER):
                reader[name] = value
            elif name.startswith(SPAN_PREFIX):
                span_reader[name] = value
            else:
                retriever[name] = value
        return cls(reader, retriever, span_reader, **whole)

    @cached_property
    def read_mask(self) -> Tensor:
        """The passages that the reader gets, [questions, K]."""
        return self.reader["attention_mask"].bool().any(-1)

    @property
    def passage_mask(self) -> Tensor:
        """The passages that the retriever scores. The reader's are the first of them."""
        return self.read_mask if self.pool_mask is None else self.pool_mask

    @cached_property
    def answer_mask(self) -> Tensor:
        return self.reader["labels"] != IGNORED_LABEL

    @property
    def questions(self) -> int:
        """How many a loss is the mean over."""
        return len(self.answer_mask) if self.num_questions is None else self.num_questions

    @property
    def answer_tokens(self) -> int | Tensor:
        return self.answer_mask.sum() if self.num_answer_tokens is None else self.num_answer_tokens

    def for_each_token(self, log_probs: Tensor) -> Tensor:
        """Whole answers' log-probabilities [questions, K], spread evenly over their tokens."""
        shares = self.answer_mask / self.answer_mask.sum(1, keepdim=True)
        return log_probs[..., None] * shares[:, None]

    def for_whole_pool(self, values: Tensor | None) -> Tensor | None:
        """The reader's `values` [questions, judged passages, ...], with the worst one's for the pool's other passages.

        So a passage that was not judged loses to a better one that was, and learns nothing where none is any good.
        """
        judged, pool = self.read_mask, self.pool_mask
        if values is None or pool is None:
            return values
        totals = values.reshape(*judged.shape, -1).sum(-1)
        worst = totals.masked_fill(~judged, math.inf).argmin(1, keepdim=True)
        rows = torch.arange(len(pool), device=pool.device)
        places = torch.arange(pool.shape[1], device=pool.device)
        is_own = places < judged.sum(1, keepdim=True)
        spread = values[rows[:, None], places.where(is_own, worst)]
        shape = pool.shape + (1,) * (values.ndim - 2)
        return spread.where(is_own.view(shape), spread.detach()) * pool.view(shape)  # a copy must not train the reader


@dataclass(frozen=True)
class Opinions:
    """What teaches the retriever: a reader's opinion of each passage. What the objective does not need is None."""

    batch: Inputs
    token_log_probs: Tensor | None = None  # log p(answer token | question, one passage), [questions, K, tokens]
    attention_logits: Tensor | None = None
    are_a_teachers: bool = False  # or the span reader's, and not those of the reader that writes
    informative: Tensor | None = None  # the questions of which they say anything, if not all

    @classmethod
    def of(cls, batch: Inputs, objective: Objective, reading: Likelihoods, spans: SpanLikelihoods | None) -> Self:
        """A teacher's come first, then the span reader's, and then those of the reader that writes."""
        is_asked = bool(batch.retriever) or objective.trains_by_reading_alone
        opinions = cls(batch)
        if batch.teacher_log_probs is not None:
            opinions = cls(batch, batch.for_each_token(batch.teacher_log_probs), are_a_teachers=True)
        elif spans and objective.takes_a_teacher:
            opinions = cls(batch, batch.for_each_token(spans.alone), are_a_teachers=True, informative=spans.found)
        elif is_asked and (objective.takes_a_teacher or objective.trains_by_reading_alone):
            opinions = cls(batch, reading.alone())
        if is_asked and objective.needs_attention:
            opinions = replace(opinions, attention_logits=reading.attention())
        return opinions

    def loss(self, objective: Objective, log_prior: Tensor) -> Tensor:
        """The objective's, or 0 if it would train nothing."""
        batch = self.batch
        if not (batch.retriever or objective.trains_by_reading_alone):
            return log_prior.new_zeros(())
        if self.informative is not None:
            log_prior = log_prior.where(self.informative[:, None], log_prior.detach())
        given = ObjectiveInput(
            retrieval_log_probs=log_prior,
            passage_mask=batch.passage_mask,
            answer_mask=batch.answer_mask,
            _token_log_probs=batch.for_whole_pool(self.token_log_probs),
            _attention_logits=batch.for_whole_pool(self.attention_logits),
            _num_questions=batch.questions,
            _num_answer_tokens=batch.answer_tokens,
        )
        return objective.function(given)
