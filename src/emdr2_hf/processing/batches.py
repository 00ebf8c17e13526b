"""Every batch is assembled here: for `prepare`, for answering and for training. Tensors are made on the CPU."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from emdr2_hf.components.objectives import objectives
from emdr2_hf.errors import InputError
from emdr2_hf.outputs import Passage, neighbors
from emdr2_hf.processing.reader_inputs import ReaderProcessor
from emdr2_hf.processing.retriever_inputs import RetrieverProcessor
from emdr2_hf.settings import OpenQASettings

Batch = dict[str, Tensor]
# The scorers whose terms a search hands to `forward`, since no weight of a backbone changes them.
_TERM_INPUTS = {"bm25": "passage_lexical_scores"}


@dataclass(frozen=True)
class Example:
    """A question with the passages that it reads."""

    question: str
    passages: list[Passage]
    answer: str | None = None
    query: str | None = None  # the question as the retriever gets it, if that differs
    terms: Mapping[str, list[float]] = field(default_factory=dict)  # the passages' scores by each scorer
    vectors: np.ndarray | None = None  # the passages' own, where their tower is frozen


def open_qa_batch(
    retriever: RetrieverProcessor,
    reader: ReaderProcessor,
    config: OpenQASettings,
    examples: list[Example],
    scored: bool,
) -> tuple[Batch, list[Passage]]:
    """The inputs of `EMDR2ForOpenQA`, and the passages that fill the reader's.

    With `scored`, the retriever will score the passages again and the objective judge each. The paper judges a passage
    without its neighbours. Otherwise the passages keep the scores that they have.
    """
    judged = scored and {"fused_loss", "passage_likelihoods"} <= set(objectives.get(config.objective).needs)
    batch, full = reader_batch(reader, examples, also_alone=judged and not config.neighbors_in_likelihoods)
    if scored:
        return batch | retriever_batch(retriever, examples), full
    return batch | {"passage_scores": given_scores([example.passages for example in examples])}, full


def reader_batch(
    reader: ReaderProcessor, examples: list[Example], also_alone: bool = False
) -> tuple[Batch, list[Passage]]:
    """The reader's inputs, and the passages that fill them. `also_alone` adds the same without any neighbours."""
    alone, full = zip(*(reader.read(example.question, example.passages) for example in examples), strict=True)
    rows = zip(examples, alone, strict=True)
    batch = reader.pad(
        [[reader.with_neighbors(e.question, *pair) for pair in zip(e.passages, row, strict=True)] for e, row in rows]
    )
    if answers := [example.answer for example in examples if example.answer is not None]:
        batch["labels"] = reader.labels(answers)
    if also_alone and any(any(neighbors(passage)) for example in examples for passage in example.passages):
        batch |= reader.pad(list(alone), "single_")
    return batch, [passage for passages in full for passage in passages]


def retriever_batch(retriever: RetrieverProcessor, examples: list[Example]) -> Batch:
    asked = retriever.question_tokens([example.query or example.question for example in examples])
    batch = {name: tensor[0] for name, tensor in retriever.questions.pad([asked], "question_").items()}
    if vectors := [torch.from_numpy(example.vectors) for example in examples if example.vectors is not None]:
        batch["passage_embeddings"] = pad_sequence(vectors, batch_first=True)
    else:
        batch |= retriever.passages.pad([retriever.cached_passage_tokens(e.passages) for e in examples], "passage_")
    for scorer, name in _TERM_INPUTS.items():
        if any(scorer in example.terms for example in examples):
            batch[name] = _padded([example.terms.get(scorer) or [0.0] for example in examples])
    return batch


def given_scores(groups: Sequence[list[Passage]]) -> Tensor:
    """The passages' own scores, [questions, K]. Passages without scores get equal ones, hence a uniform prior."""
    for group in groups:
        scores = [passage.score for passage in group if passage.score is not None]
        if len(scores) not in (0, len(group)) or not all(map(math.isfinite, scores)):
            raise InputError("Give a finite score for all of a question's passages, or for none.")
    return _padded([[passage.score or 0.0 for passage in group] for group in groups])


def _padded(rows: list[list[float]]) -> Tensor:
    return pad_sequence(list(map(torch.tensor, rows)), batch_first=True)
