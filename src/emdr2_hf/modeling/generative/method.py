"""What `EMDR2FiDReader` asks of the way in which its backbone reads."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any, Protocol

from torch import Tensor

from emdr2_hf.processing.batches import Batch, Example
from emdr2_hf.processing.tokens import IGNORED_LABEL
from emdr2_hf.readers.base import Reading


@dataclass(frozen=True)
class Likelihoods:
    """What a reader makes of given answers. What was not needed is None."""

    alone: Tensor | None = None  # log p(answer token | one passage), [questions, K, tokens]
    together: Tensor | None = None  # log p(answer token | all the passages), [questions, tokens]
    logits: Tensor | None = None  # those behind `together`
    attention: Tensor | None = None  # each passage's mean attention logit, [questions, K]


class Method(Protocol):
    """`log_prior` is the retriever's log p(passage | question), [questions, K], and -inf where a passage is absent."""

    def answer(self, examples: list[Example], log_prior: Tensor, **options: Any) -> list[Reading]:
        """Write each question's answer from its passages."""

    def write(self, instructions: list[str], most_tokens: int) -> list[Reading]:
        """Follow each instruction."""

    def likelihoods(self, batch: Batch, log_prior: Tensor, needs: Collection[str]) -> Likelihoods:
        """Judge the answers of a `reader_batch`, computing only what an objective `needs`.

        If the batch has `fused`, [questions, K], only those passages count when they are read together.
        """

    def logits(self, batch: Batch, log_prior: Tensor | None) -> Tensor:
        """Those of the answers, from all the passages."""

    def generate(self, batch: Batch, log_prior: Tensor | None, **options: Any) -> Any:
        """The answers' token ids."""


def likelihoods(
    method: Method, weights: Iterable[Tensor], batch: Batch, log_prior: Tensor, needs: list[str], taught: Tensor | None
) -> Likelihoods:
    """A teacher's scores are spread evenly over the answer's tokens. Beside them, a frozen reader does not run."""
    if taught is None:
        return method.likelihoods(batch, log_prior, needs)
    learns = any(weight.requires_grad for weight in weights)
    mask = batch["labels"] != IGNORED_LABEL
    needs = [need for need in needs if need != "passage_likelihoods" and (learns or need != "fused_loss")]
    own = method.likelihoods(batch, log_prior, needs) if needs else Likelihoods()
    return replace(own, alone=taught[..., None] * (mask / mask.sum(1, keepdim=True))[:, None])
