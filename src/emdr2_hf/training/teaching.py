"""A frozen reader that judges the passages in place of the model's own."""

import math
from dataclasses import replace
from itertools import islice
from statistics import fmean
from typing import cast

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.utils.rnn import pad_sequence

from emdr2_hf._journal import Journal, digest
from emdr2_hf._words import counted
from emdr2_hf.components.objectives import objectives
from emdr2_hf.errors import InputError
from emdr2_hf.index.corpus import Corpus
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.modeling.other_readers import AnyReader, as_reader, with_answer_length
from emdr2_hf.outputs import Passage
from emdr2_hf.processing.batches import Example
from emdr2_hf.training.arguments import RunArguments

_AT_ONCE = 32
_CHARACTERS_PER_TOKEN, _AROUND_A_PASSAGE = 4, 60  # for an estimate that holds for any tokenizer; the latter in tokens
_CACHE_VERSION = 2  # version 1 may hold scores of a model's reasoning, or of replies that ran out of tokens


class Teacher:
    def __init__(self, given: AnyReader, model: EMDR2ForOpenQA, args: RunArguments) -> None:
        if "passage_likelihoods" not in objectives.get(model.config.objective).needs:
            raise InputError(f"The objective {model.config.objective!r} cannot learn from a teacher. Use emdr2.")
        if not args.trains_retriever:
            raise InputError("A teacher teaches the retriever and the re-ranker, and this run trains neither.")
        reader = as_reader(given, model.reader, max_answer_length=model.config.max_answer_length)
        if reader is model.reader and args.trains("reader"):
            raise InputError(
                "A teacher stays frozen, and the model's own reader trains. Freeze it, or give no teacher."
            )
        self._reader = with_answer_length(reader, args.asked_answer_length)
        known, self._config = self._reader.identity(), model.config
        identity = known or {"model": reader.name}
        self._journal = Journal(args.cache_dir, "teachers", known and [_CACHE_VERSION, known])
        self._by_f1 = identity.get("scores") == "F1"
        self.name = identity.get("model") or (given if isinstance(given, str) else None)
        is_extra = isinstance(reader, Module) and reader not in model.children()
        self.weight_bytes = sum(p.nbytes for p in cast(Module, reader).parameters()) if is_extra else 0
        self.digest = digest(identity | {"address": None})  # a server may have moved when a run resumes

    def log_likelihoods(self, examples: list[Example]) -> Tensor:
        """Log p(answer | question, passage) for the passages that each example has judged, [questions, K]."""
        groups = [[Passage(id="", title=p.title, text=p.text) for p in e.passages[: e.judged]] for e in examples]
        pairs = [replace(e, passages=[p], fused=None) for e, group in zip(examples, groups, strict=True) for p in group]

        def key(pair: Example) -> list[str | None]:
            return [pair.question, pair.answer, pair.passages[0].title, pair.passages[0].text]

        scores = iter(self._journal.get(pairs, key, self._judge, _AT_ONCE))
        return pad_sequence([torch.tensor(list(islice(scores, len(group)))) for group in groups], batch_first=True)

    def cost(self, questions: int, corpus: Corpus | None) -> str:
        """What it will be asked in a run that sees so many questions."""
        config = self._config
        calls = questions * (config.top_k + config.pool_picks * (config.pool_size > config.top_k))
        sample = corpus.records(range(0, len(corpus), math.ceil(len(corpus) / 200))) if corpus else []
        length = fmean([len(row["title"]) + len(row["text"]) for row in sample] or [600]) / _CHARACTERS_PER_TOKEN
        way = " Without a prompt's log-probabilities, a passage is scored by its answer's F1."
        return (
            f"The teacher gets at most {counted(calls, 'call')}, with about "
            f"{float(f'{calls * (length + _AROUND_A_PASSAGE):.2g}'):,.0f} tokens in all. "
            f"Its cache holds {counted(len(self._journal), 'score')}, which cost nothing.{way * self._by_f1}"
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
