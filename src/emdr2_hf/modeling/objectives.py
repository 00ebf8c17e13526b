"""Objectives give the retriever's loss from the reader's opinion of each passage."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass

from torch import Tensor

from emdr2_hf.core.errors import InputError
from emdr2_hf.core.registry import Registry
from emdr2_hf.core.validation import require_known

NEEDS = ("fused_loss", "passage_likelihoods", "passage_likelihoods_with_grad", "attention_logits")


@dataclass(frozen=True, kw_only=True)
class ObjectiveInput:
    """What an objective sees of a batch. All floats are fp32.

    Attributes:
        retrieval_log_probs: log p(passage | question), [questions, K]; -inf where a question has no k-th passage.
        passage_mask: True where a passage exists, [questions, K].
        answer_mask: True at answer tokens, end-of-sequence included, [questions, tokens].
    """

    retrieval_log_probs: Tensor
    passage_mask: Tensor
    answer_mask: Tensor
    _token_log_probs: Tensor | None
    _attention_logits: Tensor | None = None
    _num_questions: int
    _num_answer_tokens: int | Tensor

    @property
    def token_log_probs(self) -> Tensor:
        """Log p(answer token | question, passage k alone), [questions, K, tokens]; 0 where either is absent."""
        return _needed(self._token_log_probs, "passage_likelihoods")

    @property
    def attention_logits(self) -> Tensor:
        """The reader's cross-attention logit for each passage, [questions, K], without gradient; 0 where absent.

        It is taken at the first answer token, before the prior is added, and averaged over layers, heads and tokens.
        """
        return _needed(self._attention_logits, "attention_logits")

    def question_mean(self, values: Tensor) -> Tensor:
        """This batch's share of the mean of `values` [questions] over the global batch."""
        return values.sum() / self._num_questions

    def token_mean(self, values: Tensor) -> Tensor:
        """This batch's share of the mean of `values` [questions, tokens] over the global batch's answer tokens."""
        return values.masked_fill(~self.answer_mask, 0).sum() / self._num_answer_tokens


def _needed(value: Tensor | None, need: str) -> Tensor:
    if value is None:
        raise InputError(f"The objective uses what it did not ask for: register it with {need!r} in needs.")
    return value


@dataclass(frozen=True)
class Objective:
    """A retriever loss and what the model must compute for it. With "fused_loss", the reader's loss is added."""

    function: Callable[[ObjectiveInput], Tensor]
    needs: Collection[str] = ("fused_loss", "passage_likelihoods")

    def __post_init__(self) -> None:
        for need in self.needs:
            require_known("need", need, NEEDS)

    @property
    def trains_by_reading_together(self) -> bool:
        return "fused_loss" in self.needs

    @property
    def takes_a_teacher(self) -> bool:
        """Whether it needs p(answer | question, passage) without its gradient, so that any reader can give that."""
        return "passage_likelihoods" in self.needs

    @property
    def trains_by_reading_alone(self) -> bool:
        """Whether the gradient of p(answer | question, passage) reaches the reader, as in RAG."""
        return "passage_likelihoods_with_grad" in self.needs

    @property
    def needs_attention(self) -> bool:
        return "attention_logits" in self.needs


objectives: Registry[Objective] = Registry("objective", "objectives", Objective)


@objectives.register("rag_sequence", needs=["passage_likelihoods_with_grad"])
@objectives.register("emdr2")
def marginal_per_answer(batch: ObjectiveInput) -> Tensor:
    """The second term of the paper's Equation 6: -log sum_k SG[p(a | q, z_k)] p(z_k | q)."""
    joint = batch.token_log_probs.sum(-1) + batch.retrieval_log_probs
    return -batch.question_mean(joint.logsumexp(1))


@objectives.register("rag_token", needs=["passage_likelihoods_with_grad"])
@objectives.register("emdr2_token")
def marginal_per_token(batch: ObjectiveInput) -> Tensor:
    """What the authors' code runs: the sum over passages is taken for each answer token."""
    joint = batch.token_log_probs + batch.retrieval_log_probs.unsqueeze(-1)
    return -batch.token_mean(joint.logsumexp(1))


@objectives.register("distillation")
def distil_likelihoods(batch: ObjectiveInput) -> Tensor:
    """The paper's second alternative: imitate the softmax of the length-averaged likelihoods."""
    return _divergence(batch, batch.token_log_probs.sum(-1) / batch.answer_mask.sum(-1, keepdim=True))


@objectives.register("attention", needs=["fused_loss", "attention_logits"])
def distil_attention(batch: ObjectiveInput) -> Tensor:
    """FiD-KD: imitate the softmax of the reader's attention logits."""
    return _divergence(batch, batch.attention_logits)


@objectives.register("uniform", needs=["fused_loss"])
def all_passages_alike(batch: ObjectiveInput) -> Tensor:
    """The paper's first alternative, -sum_k log p(passage k): a control that is expected to harm the retriever."""
    return -batch.question_mean(batch.retrieval_log_probs.masked_fill(~batch.passage_mask, 0).sum(1))


def _divergence(batch: ObjectiveInput, teacher_logits: Tensor) -> Tensor:
    """KL(teacher || retriever)."""
    teacher = teacher_logits.masked_fill(~batch.passage_mask, -math.inf).log_softmax(1)
    log_ratio = (teacher - batch.retrieval_log_probs).masked_fill(~batch.passage_mask, 0)
    return batch.question_mean((teacher.exp() * log_ratio).sum(1))
