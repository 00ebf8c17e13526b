"""All that the model, the objectives and training ask of a reader."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from emdr2_hf.outputs import Passage
from emdr2_hf.processing.batches import Batch, Example


@dataclass(frozen=True)
class Reading:
    """Each question's answer, its log-probability and its passages' shares in it; and the passages that were cut."""

    texts: list[str]
    scores: list[float]
    reliance: list[list[float]] | None = None
    cut: list[Passage] = field(default_factory=list)


@dataclass(frozen=True)
class Likelihoods:
    """What a reader makes of given answers. What was not needed is None."""

    alone: Tensor | None = None  # log p(answer token | one passage), [questions, K, tokens]
    together: Tensor | None = None  # log p(answer token | all the passages), [questions, tokens]
    logits: Tensor | None = None  # those behind `together`
    attention: Tensor | None = None  # each passage's mean attention logit, [questions, K]


class Reader(Protocol):
    """`log_prior` is the retriever's log p(passage | question), [questions, K], and -inf where a passage is absent."""

    def answer(self, examples: list[Example], log_prior: Tensor, **options: Any) -> Reading:
        """Write each question's answer from its passages."""

    def likelihoods(self, batch: Batch, log_prior: Tensor, needs: Collection[str]) -> Likelihoods:
        """Judge the answers of a `reader_batch`, computing only what an objective `needs`.

        If the batch has `fused`, [questions, K], only those passages count when they are read together.
        """
