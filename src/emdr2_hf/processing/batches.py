"""Every batch is assembled here: for `prepare`, for answering and for training. Tensors are made on the CPU."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from emdr2_hf.components.objectives import objectives
from emdr2_hf.configuration import reranks
from emdr2_hf.errors import InputError
from emdr2_hf.outputs import Passage, neighbors
from emdr2_hf.processing.reader_inputs import ReaderProcessor
from emdr2_hf.processing.retriever_inputs import RetrieverProcessor
from emdr2_hf.processing.tokens import as_asked
from emdr2_hf.settings import OpenQASettings

Batch = dict[str, Tensor]
_ABSENT = {"input_ids": np.zeros(0, np.int32)}


@dataclass(frozen=True)
class Example:
    """A question with its passages, as a `Reader` gets it.

    Attributes:
        passages: the best first. A closed-book question has one, whose text is empty.
        answer: in training, the right one.
        accepted: any others that count as right.
        log_priors: log p(passage | question) of each passage, by the retriever.
    """

    question: str
    passages: list[Passage]
    answer: str | None = None
    query: str | None = None  # the question as the retriever gets it, if that differs
    terms: Mapping[str, list[float]] = field(default_factory=dict)  # the passages' scores by each scorer
    vectors: np.ndarray | None = None  # the passages' own, where their tower is frozen
    fused: int | None = None  # of a pool, how many of the first the reader fuses
    judged: int | None = None  # and how many it judges
    temperature: float = 1.0  # what the passages' scores are divided by
    accepted: Sequence[str] = ()

    @property
    def log_priors(self) -> list[float]:
        return (given_scores([self.passages])[0].float() / self.temperature).log_softmax(0).tolist()


def term_input(name: str) -> str:
    """The keyword by which `forward` gets a term that the search has computed."""
    return "passage_lexical_scores" if name == "bm25" else f"passage_term_{name}"


def open_qa_batch(
    retriever: RetrieverProcessor,
    reader: ReaderProcessor,
    config: OpenQASettings,
    examples: list[Example],
    scored: bool,
    reranked: bool = True,
) -> tuple[Batch, list[Passage]]:
    """The inputs of `EMDR2ForOpenQA`, and the passages that fill the reader's.

    With `scored`, the retriever will score the passages again and the objective judge each. The paper judges a passage
    without its neighbours. Otherwise the passages keep the scores that they have. `reranked` is `retriever_batch`'s.
    """
    judged = scored and {"fused_loss", "passage_likelihoods"} <= set(objectives.get(config.objective).needs)
    read = [replace(example, passages=example.passages[: example.judged]) for example in examples]
    batch, full = reader_batch(reader, read, also_alone=judged and not config.neighbors_in_likelihoods)
    if not scored:
        return batch | {"passage_scores": given_scores([example.passages for example in read])}, full
    if any(example.fused for example in examples):
        batch["pool_mask"] = prefix_mask([len(example.passages) for example in examples])
        batch["fused_mask"] = prefix_mask([len(e.passages[: e.fused]) for e in read], batch["input_ids"].shape[1])
    return batch | retriever_batch(retriever, examples, reranked), full


def reader_batch(
    reader: ReaderProcessor, examples: list[Example], also_alone: bool = False
) -> tuple[Batch, list[Passage]]:
    """The reader's inputs, and the passages that fill them. `also_alone` adds the same without any neighbours."""
    examples = [replace(e, question=as_asked(e.question, reader.config.uniform_questions)) for e in examples]
    alone, full = zip(*(reader.read(example.question, example.passages) for example in examples), strict=True)
    rows = zip(examples, alone, strict=True)
    batch = reader.pad(
        [[reader.with_neighbors(e.question, *pair) for pair in zip(e.passages, row, strict=True)] for e, row in rows]
    )
    if prompts := [prompt for e in examples if (prompt := reader.together(e.question, e.passages[: e.fused]))]:
        batch |= reader.pad([[ids] for ids, _ in prompts], "prompt_")
    if answers := [example.answer for example in examples if example.answer is not None]:
        batch["labels"] = reader.labels(answers)
    if also_alone and any(any(neighbors(passage)) for example in examples for passage in example.passages):
        batch |= reader.pad(list(alone), "single_")
    return batch, [passage for passages in full for passage in passages]


def retriever_batch(retriever: RetrieverProcessor, examples: list[Example], reranked: bool = True) -> Batch:
    """Without `reranked`, the re-ranker's term stays what the search found, as suits a frozen one."""
    asked = retriever.question_tokens([example.query or example.question for example in examples])
    batch = {name: tensor[0] for name, tensor in retriever.questions.pad([asked], "question_").items()}
    if vectors := [torch.from_numpy(example.vectors) for example in examples if example.vectors is not None]:
        batch["passage_embeddings"] = pad_sequence(vectors, batch_first=True)
    else:
        batch |= retriever.passages.pad([retriever.cached_passage_tokens(e.passages) for e in examples], "passage_")
    for name in dict.fromkeys(name for example in examples for name in example.terms if name != "dense"):
        batch[term_input(name)] = _padded([example.terms.get(name) or [0.0] for example in examples])
    return batch | (pair_batch(retriever, examples) if reranked and reranks(retriever.config) else {})


def pair_batch(retriever: RetrieverProcessor, examples: list[Example]) -> Batch:
    """The re-ranker's inputs. A hit that the search did not re-rank is absent."""
    rows = []
    for example in examples:
        wanted = [not example.terms or "reranker" in passage.scores for passage in example.passages]
        pairs = iter(retriever.pair_tokens(example.query or example.question, list(compress(example.passages, wanted))))
        rows.append([next(pairs) if present else _ABSENT for present in wanted])
    return retriever.pairs.pad(rows, "passage_pair_")


def batches_by_length(groups: Sequence[list[Passage]], size: int) -> list[list[int]]:
    """The numbers of each batch's questions, which have about as much to read. One by one, they keep their order."""
    order = sorted(range(len(groups)), key=lambda n: sum(len(passage.text) for passage in groups[n]) * (size > 1))
    return [sorted(order[start : start + size]) for start in range(0, len(order), size)]


def prefix_mask(counts: list[int], width: int | None = None) -> Tensor:
    """[questions, width], true in each row's first so many places."""
    return torch.arange(width or max(counts)) < torch.tensor(counts)[:, None]


def given_scores(groups: Sequence[list[Passage]]) -> Tensor:
    """The passages' own scores, [questions, K]. Passages without scores get equal ones, hence a uniform prior."""
    for group in groups:
        scores = [passage.score for passage in group if passage.score is not None]
        if len(scores) not in (0, len(group)) or not all(map(math.isfinite, scores)):
            raise InputError("Give a finite score for all of a question's passages, or for none.")
    return _padded([[passage.score or 0.0 for passage in group] for group in groups])


def _padded(rows: list[list[float]]) -> Tensor:
    return pad_sequence(list(map(torch.tensor, rows)), batch_first=True)
