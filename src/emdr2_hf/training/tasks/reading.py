"""Tasks with a reader: the examples of a global batch, retrieved for, then read a few at a time."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from emdr2_hf.evaluation.contexts import context_passages
from emdr2_hf.modeling.open_qa import given_scores
from emdr2_hf.modeling.processing import IGNORED_LABEL
from emdr2_hf.modeling.reader_inputs import NO_PASSAGE
from emdr2_hf.modeling.retrieval import Hits, Retrieval
from emdr2_hf.outputs import Passage
from emdr2_hf.training.guards import CollapseWatch, micro_batch_size
from emdr2_hf.training.tasks.base import Task


@dataclass(frozen=True, kw_only=True)
class Example:
    question: str
    answer: str
    query: str  # the question as the retriever gets it
    excluded: int | None = None  # a row of the index that it must not read
    contexts: list[dict[str, Any]] | None = None


class QuestionAnswering(Task):
    """Reads from the index; without one, from each question's `ctxs`; with `top_k` 0, closed-book."""

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self._collapse = CollapseWatch(len(self.examples), self.ranks)

    def example(self, record: dict[str, Any], random: np.random.Generator) -> Example:
        """A question with its `target`, or else with one of its gold answers at random."""
        answer = record.get("target") or record["answers"][random.integers(len(record["answers"]))]
        return Example(
            question=record["question"], query=record["question"], answer=answer, contexts=record.get("ctxs")
        )

    def backward(self, rows: list[int], random: np.random.Generator, retrieval: Retrieval | None) -> dict[str, float]:
        model, accelerator = self.model, self.ranks.accelerator
        examples = [self.example(self.examples[row], random) for row in rows]
        tokens = int((model.reader._labels([example.answer for example in examples]) != IGNORED_LABEL).sum())
        hits = [Hits([], [], [])] * len(examples)
        if retrieval is not None:
            queries, excluded = zip(*((example.query, example.excluded) for example in examples), strict=True)
            hits = retrieval.find(list(queries), [model.config.top_k] * len(examples), excluded=excluded)
            self._collapse.note([found.rows for found in hits], len(retrieval.index))
        share, size = self.ranks.share(len(examples)), micro_batch_size(self.args, model.config.top_k)
        losses = torch.zeros(2, device=accelerator.device)
        for start in range(share.start, share.stop, size):
            part = slice(start, min(start + size, share.stop))
            batch = self._batch(examples[part], hits[part], retrieval)
            output = model(**batch, num_questions=len(examples), num_answer_tokens=tokens)
            accelerator.backward(output.loss)
            losses += torch.stack([output.reader_loss, output.retriever_loss]).detach()
        return dict(zip(("reader_loss", "retriever_loss"), losses.tolist(), strict=True))

    def _batch(self, examples: list[Example], hits: list[Hits], retrieval: Retrieval | None) -> dict[str, Tensor]:
        """Like `model.prepare`, less the inputs of frozen towers, whose results the search has already given."""
        model, args = self.model, self.args
        groups = [self._passages(*pair, retrieval) or [NO_PASSAGE] for pair in zip(examples, hits, strict=True)]
        questions, queries, answers = ([getattr(e, name) for e in examples] for name in ("question", "query", "answer"))
        batch: dict[str, Tensor] = model._reader_batch(questions, groups, answers, scored=args.trains_retriever)
        if retrieval is None or not args.trains_retriever:
            inputs = {"passage_scores": given_scores(groups)}
        elif args.trains("passage_tower") or retrieval.index._vectors is None:
            inputs = model.retriever.prepare(queries, groups) | model._lexical_inputs(hits)
        else:
            stored = [torch.from_numpy(retrieval.index._vectors_of(found.rows)) for found in hits]
            inputs = model.retriever._question_inputs(queries) | model._lexical_inputs(hits)
            inputs["passage_embeddings"] = pad_sequence(stored, batch_first=True)
        return batch | dict(model._on_device(inputs))

    def _passages(self, example: Example, hits: Hits, retrieval: Retrieval | None) -> list[Passage]:
        if retrieval is not None:
            return retrieval.passages(hits)
        return context_passages(example.contexts or [], self.model.retriever._temperature)[: self.model.config.top_k]
