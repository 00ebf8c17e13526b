"""What retrieval and saving, which the models call, need from the models."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor, dtype
from torch.nn import ParameterDict
from transformers import GenerationConfig, PreTrainedModel

from emdr2_hf.configuration import EMDR2FiDReaderConfig, EMDR2RetrieverConfig, EMDR2SpanReaderConfig
from emdr2_hf.index.passage_index import PassageIndex
from emdr2_hf.processing.inputs import PassageLike
from emdr2_hf.processing.reader_inputs import ReaderProcessor
from emdr2_hf.processing.retriever_inputs import RetrieverProcessor
from emdr2_hf.processing.span_inputs import SpanProcessor
from emdr2_hf.processing.tokens import Processor


@dataclass
class History:
    """What a model knows of where it came from. None of it is saved."""

    records: dict[Path, dict[str, bytes]] = field(default_factory=dict)  # each folder's, when last read or written
    weight_stamps: dict[Path, Any] = field(default_factory=dict)  # of the files that it was loaded from
    index_left_in: Path | None = None  # the folder that it was loaded from without its index
    card: tuple[str, str] | None = None  # a card's text, and the digest of the weights that it describes
    before_cast: dict[str, str] = field(default_factory=dict)  # digests of the passage tower, by those after a cast
    runs: dict[tuple[Path, str], dict[str, Any]] = field(default_factory=dict)  # how it began, by where a run left it


class Retriever(Protocol):
    config: EMDR2RetrieverConfig
    processor: RetrieverProcessor
    history: History
    dtype: dtype
    reranker: PreTrainedModel | None
    mixture: Tensor
    term_factors: ParameterDict

    @property
    def question_tower(self) -> PreTrainedModel: ...
    @property
    def passage_tower(self) -> PreTrainedModel: ...
    @property
    def term_weights(self) -> dict[str, float]: ...
    def embed_questions(self, questions: Iterable[str]) -> Tensor: ...
    def embed_passages(self, passages: Iterable[PassageLike]) -> Tensor: ...
    def rerank(self, questions: Iterable[str], passages: Sequence[Any]) -> Tensor: ...


class Seq2SeqReader(Protocol):
    config: EMDR2FiDReaderConfig
    processor: ReaderProcessor
    seq2seq: PreTrainedModel
    generation_config: GenerationConfig
    run_precision: str | None
    dtype: dtype


class SpanReader(Protocol):
    config: EMDR2SpanReaderConfig
    processor: SpanProcessor
    extractor: PreTrainedModel
    dtype: dtype


class Indexed(Protocol):
    history: History
    index: PassageIndex | None

    @property
    def retriever(self) -> Retriever: ...
    def attach_index(self, index: PassageIndex, *, accept_mismatch: bool = False) -> None: ...


def retriever_of(model: PreTrainedModel) -> Retriever | None:
    """The model if it is a retriever, else its retriever if it has one."""
    return model if model.base_model_prefix == "retriever" else getattr(model, "retriever", None)


def reader_of(model: PreTrainedModel) -> Seq2SeqReader | None:
    return model if model.base_model_prefix == "reader" else getattr(model, "reader", None)


def span_reader_of(model: PreTrainedModel) -> SpanReader | None:
    return model if model.base_model_prefix == "span_reader" else getattr(model, "span_reader", None)


def parts_of(model: PreTrainedModel) -> list[Retriever | Seq2SeqReader | SpanReader]:
    return [part for part in (retriever_of(model), reader_of(model), span_reader_of(model)) if part is not None]


def length_limits(model: PreTrainedModel) -> list[Processor]:
    """The processors that cut a long passage. A span reader reads it in windows."""
    return [part.processor for part in (retriever_of(model), reader_of(model)) if part is not None]
