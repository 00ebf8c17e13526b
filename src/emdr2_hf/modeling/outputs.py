"""What the models' `forward` returns."""

from dataclasses import dataclass

from torch import Tensor
from transformers.utils import ModelOutput


@dataclass
class RetrieverOutput(ModelOutput):
    """Scores [questions, K], question vectors [questions, width] and passage vectors [questions, K, width].

    `first_stage_scores` leave out the re-ranker's term, if there is one, and give the weights no gradient.
    """

    scores: Tensor | None = None
    question_embeddings: Tensor | None = None
    passage_embeddings: Tensor | None = None
    first_stage_scores: Tensor | None = None


@dataclass
class ReaderOutput(ModelOutput):
    """The mean loss per answer token, and logits [questions, answer tokens, vocabulary]."""

    loss: Tensor | None = None
    logits: Tensor | None = None


@dataclass
class OpenQAOutput(ModelOutput):
    """`loss` is the sum of the other losses. `retrieval_log_probs` is log p(passage | question), [questions, K]."""

    loss: Tensor | None = None
    reader_loss: Tensor | None = None
    retriever_loss: Tensor | None = None
    logits: Tensor | None = None
    retrieval_log_probs: Tensor | None = None
    span_reader_loss: Tensor | None = None
