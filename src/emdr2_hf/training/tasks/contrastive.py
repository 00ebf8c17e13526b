"""Tasks for the retriever alone: each question must pick its own passage from those of the global batch.

Only the vectors compete. A retriever's other terms and their weights stay as they are.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor
from torch.nn import functional

from emdr2_hf._words import counted
from emdr2_hf.data.cells import required_text
from emdr2_hf.data.limits import QUESTION_CHARACTERS, require_question_length
from emdr2_hf.data.questions import clean_contexts
from emdr2_hf.data.records import Source, describe, read_records
from emdr2_hf.data.sentences import sentence_spans
from emdr2_hf.data.tables import build_dataset
from emdr2_hf.devices import on_device
from emdr2_hf.errors import InputError
from emdr2_hf.outputs import Passage
from emdr2_hf.processing.batches import Example, retriever_batch
from emdr2_hf.processing.inputs import text_list
from emdr2_hf.retrieval.search import Retrieval
from emdr2_hf.training.ranks import Ranks
from emdr2_hf.training.tasks.base import Task, retriever_in


class Contrastive(Task):
    @abstractmethod
    def example(self, record: dict[str, Any], random: np.random.Generator) -> tuple[str, list[Passage]]:
        """A question, and its own passage followed by any hard negatives."""

    def backward(self, rows: list[int], random: np.random.Generator, retrieval: Retrieval | None) -> dict[str, float]:
        retriever, ranks = retriever_in(self.model), self.ranks
        questions, groups = zip(*(self.example(self.examples[row], random) for row in rows), strict=True)
        share, vectors = ranks.share(len(rows)), []
        if own := list(groups[share]):
            examples = list(map(Example, text_list("question", questions[share]), own))
            output = retriever(**on_device(retriever_batch(retriever.processor, examples, False), retriever.device))
            passages = torch.cat([row[: len(g)] for row, g in zip(output.passage_embeddings, own, strict=True)])
            vectors = [output.question_embeddings, passages]
        # Every process computes the whole loss, and sends back the gradient of its own vectors alone.
        parts: list[list[Tensor]] = ranks.gather([tensor.detach().cpu() for tensor in vectors])
        parts[ranks.rank] = vectors
        columns = zip(*filter(None, parts), strict=True)
        all_questions, all_passages = (torch.cat([t.to(retriever.device) for t in column]) for column in columns)
        scores = all_questions @ all_passages.T / retriever.config.retriever_temperature

        labels = torch.tensor([0, *map(len, groups[:-1])], device=scores.device).cumsum(0)
        numbers: dict[tuple[str, str], int] = {}
        texts = labels.new_tensor([numbers.setdefault((p.title, p.text), len(numbers)) for g in groups for p in g])
        copies = (texts[labels, None] == texts).scatter(1, labels[:, None], False)  # of a positive: no negatives
        loss = functional.cross_entropy(scores.masked_fill(copies, -math.inf), labels)
        if vectors:
            ranks.accelerator.backward(loss)
        return {"retriever_loss": loss.item() / ranks.count}


class InverseCloze(Contrastive):
    """A random sentence is the question, and its passage, most often without it, is the positive."""

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        sample = self.examples[:: max(1, len(self.examples) // 200)]["text"]
        if all(len(sentence_spans(text, self.args.language)) < 2 for text in sample):
            raise InputError("The inverse cloze task needs passages of two or more sentences.")

    def example(self, record: dict[str, Any], random: np.random.Generator) -> tuple[str, list[Passage]]:
        text = record["text"]
        spans = sentence_spans(text, self.args.language)
        start, end = spans[random.integers(len(spans))]
        keep = random.random() < self.args.keep_sentence or len(spans) == 1
        context = text if keep else f"{text[:start].rstrip()} {text[end:].lstrip()}".strip()
        return text[start:end][:QUESTION_CHARACTERS], [Passage(id=record["id"], title=record["title"], text=context)]


class LabelledPassages(Contrastive):
    """DPR's training: a question's first positive, and some of its hard negatives at random."""

    def example(self, record: dict[str, Any], random: np.random.Generator) -> tuple[str, list[Passage]]:
        positive, *negatives = record["passages"]
        chosen = [negatives[n] for n in random.permutation(len(negatives))[: self.args.hard_negatives]]
        return record["question"], [Passage(id=p["id"], title=p["title"], text=p["text"]) for p in (positive, *chosen)]


def load_labelled(source: Source, ranks: Ranks) -> Dataset:
    """DPR's training JSON, as a `question` and `passages`: the positive, then the hard negatives."""
    skipped = 0

    def rows() -> Iterator[dict[str, Any]]:
        nonlocal skipped
        for place, record in read_records(source):
            if "positive_ctxs" not in record:
                raise InputError(f"{place}: no 'positive_ctxs'. DPR training needs DPR's training JSON.")
            positives, negatives = (
                clean_contexts(place, record.get(f"{k}_ctxs")) for k in ("positive", "hard_negative")
            )
            skipped += not positives
            if positives:
                question = required_text(place, record, "question")
                require_question_length(f"{place}: the question", question)
                yield {"question": question, "passages": [positives[0], *negatives]}

    dataset = build_dataset(describe(source), rows())
    if skipped:
        share = counted(skipped, "question that has", "questions that have")
        ranks.warn(f"{describe(source)}: skipped {share} no positive passage.")
    return dataset
