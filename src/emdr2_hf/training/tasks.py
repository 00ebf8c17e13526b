"""What a step computes: the interface between a task and the loop, and the task of answering questions."""

import math
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import islice
from statistics import fmean
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor
from torch.nn import Module
from torch.nn.utils.rnn import pad_sequence

from emdr2_hf.core.devices import on_device
from emdr2_hf.core.errors import InputError
from emdr2_hf.core.outputs import NO_PASSAGE, Passage
from emdr2_hf.core.words import counted
from emdr2_hf.evaluation.predictions import context_passages
from emdr2_hf.index.corpus import Corpus
from emdr2_hf.index.store import Manifest
from emdr2_hf.modeling.answering import AnyReader, as_reader
from emdr2_hf.modeling.batches import open_qa_batch, pooled_example
from emdr2_hf.modeling.objectives import objectives
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.processing.inputs import Batch, Example, text_list
from emdr2_hf.processing.tokens import IGNORED_LABEL
from emdr2_hf.ranking.search import Hits, Retrieval
from emdr2_hf.ranking.terms import temperature
from emdr2_hf.storage.digests import Journal, value_digest
from emdr2_hf.training.ranks import Ranks
from emdr2_hf.training.run import Run

_PASSAGES_PER_PASS = 32
_WINDOW, _SMALLEST_WINDOW = 64, 12  # questions
_COLLAPSED = 0.9
_JUDGED_AT_ONCE = 32
_CHARACTERS_PER_TOKEN, _AROUND_A_PASSAGE = 4, 60  # for an estimate that holds for any tokenizer; the latter in tokens
_CACHE_VERSION = 2  # version 1 may hold scores of a model's reasoning, or of replies that ran out of tokens


class Task(ABC):
    teacher: "Teacher | None" = None

    def __init__(self, run: Run, examples: Dataset) -> None:
        self.run = run
        self.examples = examples
        self.model = run.model
        self.args = run.args
        self.ranks = run.ranks

    @abstractmethod
    def backward(self, rows: list[int], random: np.random.Generator, retrieval: Retrieval | None) -> dict[str, float]:
        """Add this process's share of the gradient for the global batch `rows`, and return its share of each loss.

        Every process is called with the same arguments, and must make the same random choices.
        """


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

    def __init__(self, run: Run, examples: Dataset, teacher: "Teacher | None" = None) -> None:
        super().__init__(run, examples)
        self.teacher = teacher
        self._unanswerable = [row["question"] for row in run.unanswerable["train"]]
        self._collapse = CollapseWatch(len(examples), self.ranks)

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
        asked = [self.example(self.examples[row], random) for row in rows]
        labels = self.model.reader.processor.labels([question.answer for question in asked])
        whole = {"num_questions": len(asked), "num_answer_tokens": int((labels != IGNORED_LABEL).sum())}
        names = ["reader_loss", "retriever_loss"]
        if self.run.trains("span_reader"):
            names.append("span_reader_loss")
        losses = {name: torch.zeros((), device=self.model.device) for name in names}

        # Retrieve for the global batch, and keep this process's share.
        own = self._retrieve(asked, retrieval)
        # Read a few questions at a time. The later ones are tokenised while the first ones compute.
        size = micro_batch_size(self.run)
        parts = [own[start : start + size] for start in range(0, len(own), size)]
        with ThreadPoolExecutor(1) as ahead:
            for examples, batch in ahead.map(lambda part: self._batch(part, retrieval), parts):
                if self.teacher:
                    batch["teacher_log_probs"] = self.teacher.log_likelihoods(examples)
                output = self.model(**on_device(batch, self.model.device), **whole)
                self.ranks.accelerator.backward(output.loss)
                for name in losses:
                    losses[name] += output[name].detach()

        for loss in self._no_answer_losses(rows, retrieval):
            self.ranks.accelerator.backward(loss)
            losses["span_reader_loss"] += loss.detach()
        return dict(zip(losses, torch.stack(list(losses.values())).tolist(), strict=True))

    def _retrieve(self, asked: list[Question], retrieval: Retrieval | None) -> list[tuple[Question, Hits]]:
        """All the processes search together, and each re-ranks its own share."""
        share = self.ranks.share(len(asked))
        if retrieval is None:
            return [(question, Hits()) for question in asked[share]]
        config = self.model.config
        queries = [question.query for question in asked]
        depth = max(config.top_k, config.pool_size) if self.run.trains_retriever else config.top_k
        depths = [depth] * len(asked)
        found = retrieval.first_stage(queries, depths, excluded=[question.excluded for question in asked])
        self._collapse.note([hits.rows[: config.top_k] for hits in found], retrieval.index.manifest)
        reranked = retrieval.rerank(queries[share], found[share], depths[share])
        return list(zip(asked[share], reranked, strict=True))

    def _batch(self, part: list[tuple[Question, Hits]], retrieval: Retrieval | None) -> tuple[list[Example], Batch]:
        run = self.run
        examples = [self._with_passages(question, hits, retrieval) for question, hits in part]
        batch, _ = open_qa_batch(self.model, examples, scored=run.trains_retriever, reranked=run.trains("reranker"))
        teaches = self.args.task == "qa" and run.trains_retriever and self.teacher is None
        if self.model.span_reader is not None and (run.trains("span_reader") or teaches):
            batch |= self.model.span_reader.training_batch(examples)
        return examples, batch

    def _with_passages(self, asked: Question, hits: Hits, retrieval: Retrieval | None) -> Example:
        question, query, answer = text_list("text", [asked.question, asked.query, asked.answer])
        config = self.model.config
        if retrieval is None:
            contexts = context_passages(asked.contexts or [], temperature(config.retriever))
            return Example(question, contexts[: config.top_k] or [NO_PASSAGE], answer, accepted=asked.gold)
        # A frozen passage tower would only give again what the index holds.
        with_vectors = retrieval.index.vectors is not None and not self.run.trains("passage_tower")
        gold = [answer, *asked.gold]
        example = pooled_example(retrieval, hits, question, gold, config.top_k, config.pool_picks, with_vectors)
        return replace(example, query=query)

    def _no_answer_losses(self, rows: list[int], retrieval: Retrieval | None) -> Iterator[torch.Tensor]:
        """Of this process's share of the unanswerable questions that come with these rows, a few at a time."""
        span_reader, config = self.model.span_reader, self.model.config
        questions = [question for row in rows for question in self._unanswerable[row :: len(self.examples)]]
        if not questions or retrieval is None or span_reader is None or not self.run.trains("span_reader"):
            return
        depths = [config.top_k] * len(questions)
        share = self.ranks.share(len(questions))
        found = retrieval.first_stage(questions, depths)
        hits = retrieval.rerank(questions[share], found[share], depths[share])
        examples = list(map(Example, questions[share], map(retrieval.passages, hits)))
        size = micro_batch_size(self.run)
        for start in range(0, len(examples), size):
            batch = on_device(span_reader.training_batch(examples[start : start + size]), self.model.device)
            yield span_reader.likelihoods(batch).losses.sum() / len(rows)


def micro_batch_size(run: Run) -> int:
    config = run.model.config
    return run.args.micro_batch_size or max(1, _PASSAGES_PER_PASS // max(1, config.top_k, config.pool_size))


class Teacher:
    """A frozen reader that judges the passages in place of the model's own. Its scores are cached on disk."""

    def __init__(self, given: AnyReader, run: Run) -> None:
        model = run.model
        self._config = model.config
        if not objectives.get(model.config.objective).takes_a_teacher:
            raise InputError(f"The objective {model.config.objective!r} cannot learn from a teacher. Use emdr2.")
        if not run.trains_retriever:
            raise InputError("A teacher teaches the retriever and the re-ranker, and this run trains neither.")
        reader = as_reader(given, model.reader, max_answer_length=model.config.max_answer_length)
        if reader is model.reader and run.trains("reader"):
            raise InputError(
                "A teacher stays frozen, and the model's own reader trains. Freeze it, or give no teacher."
            )
        self._reader = as_reader(reader, model.reader, run.answer_length)
        known = self._reader.identity()
        identity = known or {"model": reader.name}
        self._journal = Journal(run.args.cache_dir, "teachers", known and [_CACHE_VERSION, known])
        self._by_f1 = identity.get("scores") == "F1"
        self.name = identity.get("model") or (given if isinstance(given, str) else None)
        self.digest = value_digest(identity | {"address": None})  # a server may have moved when a run resumes
        self.weight_bytes = 0
        if isinstance(reader, Module) and reader not in model.children():
            self.weight_bytes = sum(weight.nbytes for weight in reader.parameters())

    def log_likelihoods(self, examples: list[Example]) -> Tensor:
        """Log p(answer | question, passage) for the passages that each example has judged, [questions, K]."""
        groups = [[Passage(id="", title=p.title, text=p.text) for p in e.passages[: e.judged]] for e in examples]
        pairs = [replace(e, passages=[p], fused=None) for e, group in zip(examples, groups, strict=True) for p in group]

        def key(pair: Example) -> list[str | None]:
            return [pair.question, pair.answer, pair.passages[0].title, pair.passages[0].text]

        scores = iter(self._journal.get(pairs, key, self._judge, _JUDGED_AT_ONCE))
        return pad_sequence([torch.tensor(list(islice(scores, len(group)))) for group in groups], batch_first=True)

    def cost(self, questions: int, corpus: Corpus | None) -> str:
        """What it will be asked in a run that sees so many questions."""
        config = self._config
        picks = config.pool_picks if config.pool_size > config.top_k else 0
        calls = questions * (config.top_k + picks)
        sample = corpus.records(range(0, len(corpus), math.ceil(len(corpus) / 200))) if corpus else []
        length = fmean([len(row["title"]) + len(row["text"]) for row in sample] or [600]) / _CHARACTERS_PER_TOKEN
        way = " Without a prompt's log-probabilities, a passage is scored by its answer's F1." if self._by_f1 else ""
        return (
            f"The teacher gets at most {counted(calls, 'call')}, with about "
            f"{float(f'{calls * (length + _AROUND_A_PASSAGE):.2g}'):,.0f} tokens in all. "
            f"Its cache holds {counted(len(self._journal), 'score')}, which cost nothing.{way}"
        )

    def _judge(self, pairs: list[Example]) -> list[float]:
        given = self._reader.log_likelihoods(pairs)
        try:
            scores = [float(score) for _, (score,) in zip(pairs, given, strict=True)]
        except (TypeError, ValueError):
            raise InputError(
                f"{type(self._reader).__name__}.log_likelihoods must give a list for each example, with a number "
                f"for each of its passages, not {given!r:.80}."
            ) from None
        if not all(map(math.isfinite, scores)):
            raise InputError("A score of the teacher is not finite. If it has overflowed, try --precision fp32.")
        return scores


class CollapseWatch:
    """Warns, once, when nearly all recent hits are the same few passages, whatever the question.

    A collapsed retriever has other favourites in each new index. So a refresh ends the window, which is judged and
    begun again, unless it is still too short to judge.
    """

    def __init__(self, questions: int, ranks: Ranks) -> None:
        self._recent: deque[list[int]] = deque(maxlen=max(_SMALLEST_WINDOW, min(_WINDOW, questions)))
        self._ranks = ranks
        self._warned = questions < _SMALLEST_WINDOW
        self._index: Manifest | None = None

    def note(self, hits: list[list[int]], index: Manifest) -> None:
        if index != self._index and len(self._recent) >= _SMALLEST_WINDOW:
            self._judge(index.count)
            self._recent.clear()
        self._index = index
        self._recent.extend(hits)
        if len(self._recent) == self._recent.maxlen:
            self._judge(index.count)

    def _judge(self, passages: int) -> None:
        few = 2 * max(map(len, self._recent))
        if self._warned or not few or passages < 2 * few:
            return
        counts = Counter(row for rows in self._recent for row in rows)
        top = counts.most_common(few)
        share = sum(count for _, count in top) / counts.total()
        if share >= _COLLAPSED:
            self._warned = True
            self._ranks.warn(
                f"Retrieval has collapsed: {counted(len(top), 'passage makes', 'passages make')} up {share:.0%} "
                f"of the hits for the last {len(self._recent)} questions. Lower --retriever-learning-rate, "
                "refresh more often, or start from a pre-trained retriever (emdr2 pretrain ict)."
            )
