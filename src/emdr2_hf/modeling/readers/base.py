"""All that the model, the objectives and training ask of a reader."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from emdr2_hf.outputs import Passage
from emdr2_hf.processing.batches import Batch, Example


@dataclass(frozen=True)
class Reading:
    """For each question its answer, or None for a refusal; and the passages that were cut."""

    texts: Sequence[str | None]
    scores: list[float]  # log-probabilities, or NaN
    truncated: list[bool]
    reliance: list[list[float]] | None = None  # each passage's share in the answer
    cut: list[Passage] = field(default_factory=list)
    read: list[int] | None = None  # how many of the passages had room, if not all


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

    def logits(self, batch: Batch, log_prior: Tensor | None) -> Tensor:
        """Those of the answers, from all the passages."""

    def generate(self, batch: Batch, log_prior: Tensor | None, **options: Any) -> Any:
        """The answers' token ids."""


class TextReader(Protocol):
    """A frozen reader, here or on a server, that answers, teaches or writes questions for a model."""

    def identity(self, brief: bool = False) -> dict[str, Any]:
        """All that its results depend on, as plain values. A `brief` one costs little, and covers only its answers."""

    def answer(self, examples: list[Example], log_prior: Tensor, **options: Any) -> Reading:
        """As a `Reader` does."""

    def judge(self, examples: list[Example]) -> list[float]:
        """Log p(answer | question, passage) for examples of one passage each, or a score that stands in for it."""

    def write(self, instructions: list[str], most_tokens: int) -> list[str]:
        """Follow each instruction."""
