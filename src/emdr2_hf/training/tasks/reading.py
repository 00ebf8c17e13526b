"""Tasks with a reader: the examples of a global batch, retrieved for, then read a few at a time."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from emdr2_hf.devices import on_device
from emdr2_hf.evaluation.contexts import context_passages
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.outputs import NO_PASSAGE
from emdr2_hf.processing.batches import Batch, Example, open_qa_batch
from emdr2_hf.processing.inputs import text_list
from emdr2_hf.processing.tokens import IGNORED_LABEL
from emdr2_hf.retrieval.pools import pooled_example, trained_on
from emdr2_hf.retrieval.search import Hits, Retrieval
from emdr2_hf.retrieval.weights import temperature
from emdr2_hf.training.guards import CollapseWatch, micro_batch_size
from emdr2_hf.training.tasks.base import Task
from emdr2_hf.training.teaching import Teacher


@dataclass(frozen=True, kw_only=True)
class Question:
    question: str
    answer: str
    query: str  # the question as the retriever gets it
    excluded: int | None = None  # a row of the index that it must not read
    contexts: list[dict[str, Any]] | None = None
    gold: Sequence[str] = ()  # all the answers that count as right


class QuestionAnswering(Task):
    """Reads from the index; without one, from each question's `ctxs`; with `top_k` 0, closed-book.

    The `unanswerable` questions teach only the span reader. Each comes with one of the others, so once in an epoch.
    """

    model: EMDR2ForOpenQA

    def __init__(self, *parts: Any, teacher: Teacher | None = None, unanswerable: Sequence[str] = ()) -> None:
        super().__init__(*parts)
        self._unanswerable = unanswerable
        self._teacher = teacher
        self._collapse = CollapseWatch(len(self.examples), self.ranks)

    def example(self, record: dict[str, Any], random: np.random.Generator) -> Question:
        """A question with its `target`, or else with one of its gold answers at random."""
        answer = record.get("target") or record["answers"][random.integers(len(record["answers"]))]
        return Question(
            question=record["question"],
            query=record["question"],
            answer=answer,
            contexts=record.get("ctxs"),
            gold=record["answers"],
        )

    def backward(self, rows: list[int], random: np.random.Generator, retrieval: Retrieval | None) -> dict[str, float]:
        model, accelerator, reader = self.model, self.ranks.accelerator, self.model.reader.processor
        asked = [self.example(self.examples[row], random) for row in rows]
        tokens = int((reader.labels([question.answer for question in asked]) != IGNORED_LABEL).sum())
        config, hits, share = model.config, [Hits()] * len(asked), self.ranks.share(len(asked))
        if retrieval is not None:
            queries, excluded = [question.query for question in asked], [question.excluded for question in asked]
            depths = [max(config.top_k, config.pool_size * self.args.trains_retriever)] * len(asked)
            hits = retrieval.first_stage(queries, depths, excluded=excluded)  # which all the processes search together
            self._collapse.note([found.rows[: config.top_k] for found in hits], retrieval.index.manifest)
            hits[share] = retrieval.rerank(queries[share], hits[share], depths[share])
        size, learning = micro_batch_size(self.args, config), (self.args.trains_retriever, self.args.trains("reranker"))
        names = ["reader_loss", "retriever_loss", *(["span_reader_loss"] if self.args.trains("span_reader") else [])]
        losses = {name: torch.zeros((), device=accelerator.device) for name in names}

        def prepare(start: int) -> tuple[list[Example], Batch]:
            part = range(start, min(start + size, share.stop))
            examples = [self._with_passages(asked[n], hits[n], retrieval) for n in part]
            batch, _ = open_qa_batch(model.retriever.processor, reader, config, examples, *learning)
            return examples, batch | self._span_batch(examples)

        # The step's later passes are prepared while its first ones compute. The next step needs this one's weights.
        with ThreadPoolExecutor(1) as ahead:
            for examples, batch in ahead.map(prepare, range(share.start, share.stop, size)):
                batch |= {"teacher_log_probs": self._teacher.log_likelihoods(examples)} if self._teacher else {}
                output = model(**on_device(batch, model.device), num_questions=len(asked), num_answer_tokens=tokens)
                accelerator.backward(output.loss)
                for name in losses:
                    losses[name] += output[name].detach()
        for loss in self._no_answer_losses(rows, retrieval):
            accelerator.backward(loss)
            losses["span_reader_loss"] += loss.detach()
        return dict(zip(losses, torch.stack(list(losses.values())).tolist(), strict=True))

    def _span_batch(self, examples: list[Example]) -> Batch:
        """Empty unless the span reader learns, or teaches the retriever."""
        span_reader, args = self.model.span_reader, self.args
        teaches = args.task == "qa" and args.trains_retriever and self._teacher is None
        if span_reader is None or not (args.trains("span_reader") or teaches):
            return {}
        return span_reader.training_batch(examples)

    def _no_answer_losses(self, rows: list[int], retrieval: Retrieval | None) -> Iterator[torch.Tensor]:
        """Of this process's share of the unanswerable questions that come with these rows, a few at a time."""
        span_reader, config = self.model.span_reader, self.model.config
        questions = [question for row in rows for question in self._unanswerable[row :: len(self.examples)]]
        if not questions or retrieval is None or span_reader is None or not self.args.trains("span_reader"):
            return
        depths, share = [config.top_k] * len(questions), self.ranks.share(len(questions))
        hits = retrieval.rerank(questions[share], retrieval.first_stage(questions, depths)[share], depths[share])
        examples = list(map(Example, questions[share], map(retrieval.passages, hits)))
        size = micro_batch_size(self.args, config)
        for start in range(0, len(examples), size):
            batch = on_device(span_reader.training_batch(examples[start : start + size]), self.model.device)
            yield span_reader.likelihoods(batch).losses.sum() / len(rows)

    def _with_passages(self, asked: Question, hits: Hits, retrieval: Retrieval | None) -> Example:
        question, query, answer = text_list("text", [asked.question, asked.query, asked.answer])
        config = self.model.config
        if retrieval is None:
            contexts = context_passages(asked.contexts or [], temperature(config.retriever))
            passages = trained_on(contexts[: config.top_k], config) or [NO_PASSAGE]
            return Example(question, passages, answer, accepted=asked.gold)
        # A frozen passage tower would only give again what the index holds.
        stored = retrieval.index.vectors is not None and not self.args.trains("passage_tower")
        return replace(
            pooled_example(retrieval, hits, question, [answer, *asked.gold], config.top_k, config, stored),
            query=query,
        )
