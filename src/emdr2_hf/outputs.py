"""What the models return."""

from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor
from transformers.utils import ModelOutput


@dataclass(frozen=True, kw_only=True)
class Passage:
    """A passage. `score` is its inner product with the question, or None if it was not retrieved."""

    id: str
    title: str
    text: str
    score: float | None = None
    metadata: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Answer:
    """An answer, its log-probability under the reader, and the passages read, in retrieval order."""

    text: str
    score: float
    passages: list[Passage]

    def to_dict(self) -> dict[str, Any]:
        return {"answer": self.text, "score": self.score, "passages": [asdict(p) for p in self.passages]}


@dataclass
class RetrieverOutput(ModelOutput):
    """Scores [questions, K], question vectors [questions, width] and passage vectors [questions, K, width]."""

    scores: Tensor | None = None
    question_embeddings: Tensor | None = None
    passage_embeddings: Tensor | None = None


@dataclass
class ReaderOutput(ModelOutput):
    """The mean loss per answer token, and logits [questions, answer tokens, vocabulary]."""

    loss: Tensor | None = None
    logits: Tensor | None = None


@dataclass
class OpenQAOutput(ModelOutput):
    """`loss` is `reader_loss + retriever_loss`. `retrieval_log_probs` is log p(passage | question), [questions, K]."""

    loss: Tensor | None = None
    reader_loss: Tensor | None = None
    retriever_loss: Tensor | None = None
    logits: Tensor | None = None
    retrieval_log_probs: Tensor | None = None
