"""The tasks that prepare a model for training."""

import functools
import math
import re
import uuid
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from datasets import Dataset
from huggingface_hub import cached_assets_path
from torch import Tensor
from torch.nn import functional

from emdr2_hf.core.devices import on_device
from emdr2_hf.core.errors import InputError, progress_bar
from emdr2_hf.core.outputs import Passage
from emdr2_hf.core.registry import Registry
from emdr2_hf.data.records import read_records
from emdr2_hf.data.splitting import sentence_spans
from emdr2_hf.data.tables.arrow import as_dataset, build_dataset, read_table, write_tables
from emdr2_hf.data.tables.cells import required_text
from emdr2_hf.data.text_files import QUESTION_CHARACTERS
from emdr2_hf.index.corpus import Corpus
from emdr2_hf.processing.inputs import Example, WithSpecialTokens, text_list
from emdr2_hf.processing.tokens import TextEncoder, retriever_batch
from emdr2_hf.ranking.search import Retrieval
from emdr2_hf.ranking.terms import reranks
from emdr2_hf.storage.digests import short_value_digest
from emdr2_hf.storage.files import make_folder, reading
from emdr2_hf.training.arguments import EMDR2TrainingArguments
from emdr2_hf.training.ranks import Ranks
from emdr2_hf.training.run import Run
from emdr2_hf.training.tasks import Question, QuestionAnswering, Task

# Tasks for the retriever alone: each question must pick its own passage from those of the global batch.
#
# Only the vectors compete. A retriever's other terms and their weights stay as they are.


class Contrastive(Task):
    @abstractmethod
    def example(self, record: dict[str, Any], random: np.random.Generator) -> tuple[str, list[Passage]]:
        """A question, and its own passage followed by any hard negatives."""

    def backward(self, rows: list[int], random: np.random.Generator, retrieval: Retrieval | None) -> dict[str, float]:
        retriever, ranks = self.run.retriever, self.ranks
        questions, groups = zip(*(self.example(self.examples[row], random) for row in rows), strict=True)
        share = ranks.share(len(rows))
        own = list(groups[share])
        vectors = []
        if own:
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

    def __init__(self, run: Run, examples: Dataset) -> None:
        super().__init__(run, examples)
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


# Span taggers find the salient spans that masked-span pre-training asks about.
#
# A plug-in takes a model's name and a device, and returns a function from sentences to their (start, end) offsets.


Tagger = Callable[[list[str]], list[list[tuple[int, int]]]]
span_taggers: Registry[Callable[[str, torch.device], Tagger]] = Registry("span tagger", "span_taggers")

_MONTH = "(?:January|February|March|April|May|June|July|August|September|October|November|December)"
_DAY = r"\d{1,2}(?:st|nd|rd|th)?"
_DATE = rf"(?:{_DAY} (?:of )?{_MONTH}|{_MONTH} {_DAY})(?:,? \d{{4}})?|{_MONTH},? \d{{4}}"
_NUMBER = r"\d+(?:[.,:]\d+)*(?:st|nd|rd|th|s|%| (?:million|billion|BCE?|AD))?"
_DATE_OR_NUMBER = re.compile(rf"(?<!\w)(?:{_DATE}|{_NUMBER})(?!\w)")


@span_taggers.register("patterns")
def dates_and_numbers(model: str, device: torch.device) -> Tagger:
    """Numbers, and dates in English. Needs no model."""
    return lambda sentences: [[match.span() for match in _DATE_OR_NUMBER.finditer(text)] for text in sentences]


@span_taggers.register("ner")
def entities_dates_and_numbers(model: str, device: torch.device) -> Tagger:
    """The entities of a token-classification model, and `patterns`."""
    from transformers import pipeline  # it takes seconds to import

    loading = {"use_kernels": False}  # as for every other model
    entities = pipeline(
        "token-classification", model, device=device, aggregation_strategy="first", model_kwargs=loading
    )
    patterns = dates_and_numbers(model, device)

    def tag(sentences: list[str]) -> list[list[tuple[int, int]]]:
        order = sorted(range(len(sentences)), key=lambda row: len(sentences[row]))  # for less padding
        spans = patterns(sentences)
        for row, found in zip(order, entities([sentences[row] for row in order], batch_size=32), strict=True):
            spans[row] += [(entity["start"], entity["end"]) for entity in found]
        return spans

    return tag


# The examples for masked salient spans: from a tagger, through a cache on disk, or from a pre-tagged file.


_SCHEMA = pa.schema({"row": pa.int64(), "sentence": pa.string(), "spans": pa.list_(pa.list_(pa.int64()))})
_FILE_ROWS, _TAGGED_AT_ONCE = 4096, 128  # passages
_SENTENCE_WORDS = range(4, 81)  # a shorter sentence gives no clue, and a longer one leaves a passage no room


def tagged_sentences(corpus: Corpus, args: EMDR2TrainingArguments, ranks: Ranks) -> Dataset:
    table = _from_file(args.tagged, corpus) if args.tagged else _from_tagger(corpus, args, ranks)
    if not len(table):
        raise InputError("No sentence of the passages has a span to mask. Try another --tagger.")
    return as_dataset(table)


def _from_tagger(corpus: Corpus, args: EMDR2TrainingArguments, ranks: Ranks) -> pa.Table:
    make_tagger = span_taggers.get(args.tagger)
    tagger = functools.cache(lambda: make_tagger(args.tagger_model, ranks.accelerator.device))
    wanted = args.tag_passages or (args.max_steps * args.batch_size if args.max_steps else len(corpus))
    rows = np.random.default_rng(0).permutation(len(corpus))[:wanted].tolist()
    key = short_value_digest([corpus.digest, args.tagger, args.tagger_model, args.language])
    folder = Path(args.tag_cache or cached_assets_path("emdr2_hf", "spans")) / key
    make_folder(folder)

    def tag(part: list[int]) -> pa.Table:
        texts = zip(part, (record["text"] for record in corpus.records(part)), strict=True)
        found = [(row, text[start:end]) for row, text in texts for start, end in sentence_spans(text, args.language)]
        found = [(row, sentence) for row, sentence in found if len(sentence.split()) in _SENTENCE_WORDS]
        spans = tagger()([sentence for _, sentence in found]) if found else []
        bar.update(len(part) * ranks.count)
        tagged = zip(found, spans, strict=True)
        return pa.Table.from_pylist(
            [{"row": row, "sentence": text, "spans": _apart(own)} for (row, text), own in tagged if own], _SCHEMA
        )

    def cached(start: int) -> Path:
        block = rows[start : start + _FILE_ROWS]
        path = folder / f"{start}-{len(block)}.arrow"
        if not path.exists():
            parts = [tag(block[n : n + _TAGGED_AT_ONCE]) for n in range(0, len(block), _TAGGED_AT_ONCE)]
            unfinished = folder / f".{uuid.uuid4().hex}"
            write_tables(unfinished, parts, _SCHEMA)
            unfinished.replace(path)
        return path

    starts = range(0, len(rows), _FILE_ROWS)
    tables = []
    with progress_bar(ranks.is_main, total=len(rows), desc="Tagging", unit="passage", leave=False, delay=1) as bar:
        list(ranks.map(cached, starts))
        for path in map(cached, starts):  # tags again only on a machine that does not share the cache
            with reading(path):
                tables.append(read_table(path))
    return pa.concat_tables(tables)


def _from_file(path: str, corpus: Corpus) -> pa.Table:
    def examples() -> Iterator[dict[str, Any]]:
        for place, record in read_records(path):
            sentence = required_text(place, record, "sent_text")
            entities = record.get("linguistic_ent")
            if not isinstance(entities, list):
                raise InputError(f"{place}: linguistic_ent must be a list of [text, type, start, end].")
            spans = [_entity_span(place, sentence, entity) for entity in entities]
            if spans:
                yield {"id": required_text(place, record, "doc_id"), "sentence": sentence, "spans": _apart(spans)}

    table = build_dataset(path, examples()).data.table
    rows = pc.index_in(table["id"], corpus.table["id"])
    if rows.null_count:
        unknown = table["id"].filter(pc.is_null(rows))[0].as_py()
        raise InputError(
            f"{path}: doc_id {unknown!r} is no passage's id. If that passage was split, use --split never."
        )
    return table.drop_columns("id").append_column("row", rows)


def _entity_span(place: str, sentence: str, entity: Any) -> tuple[int, int]:
    match entity:
        case [str(text), _, int(start), int(end)] if text.strip() and text in sentence:
            if start < 0 or sentence[start:end] != text:  # the offsets count from the passage's start, or count tokens
                start = sentence.index(text)
            return start, start + len(text)
    raise InputError(f"{place}: {entity!r:.80} is not the [text, type, start, end] of an entity in the sentence.")


def _apart(spans: Iterable[tuple[int, int]]) -> list[list[int]]:
    """Sorted, with overlapping spans joined."""
    joined: list[list[int]] = []
    for start, end in sorted(spans):
        if joined and start < joined[-1][1]:
            joined[-1][1] = max(joined[-1][1], int(end))
        else:
            joined.append([int(start), int(end)])
    return joined


# Masked salient spans: a sentence with its entities hidden is the question, and they are the answer.


class MaskedSpans(QuestionAnswering):
    """Examples have a passage's `row`, one `sentence` of it, and its `spans`, which do not overlap."""

    def __init__(self, run: Run, examples: Dataset) -> None:
        super().__init__(run, examples)
        reader, retriever = self.model.reader.processor.text.tokenizer, self.model.retriever.question_tokenizer
        vocabulary = reader.get_vocab()
        sentinels = (f"<extra_id_{number}>" for number in range(100))
        self._sentinels = [token for token in sentinels if token in vocabulary]
        self._reader_mask, self._retriever_mask = (tokenizer.mask_token or "_" for tokenizer in (reader, retriever))

    def example(self, record: dict[str, Any], random: np.random.Generator) -> Question:
        sentence = record["sentence"]
        spans = choose_spans(sentence, record["spans"], self.args.mask_share, random)[: len(self._sentinels) or None]
        margin = len(sentence)
        example = self._masked(sentence, spans, record["row"])
        while margin and not self._fits(example):
            margin //= 2  # keep less of the sentence on each side of its first span
            first = max(0, spans[0][0] - margin)
            last = spans[0][1] + margin
            sentence = sentence[first:last]
            spans = [[start - first, end - first] for start, end in spans if end <= last]
            example = self._masked(sentence, spans, record["row"])
        return example

    def _masked(self, sentence: str, spans: list[list[int]], row: int) -> Question:
        reader, retriever = self.model.reader.processor.text, self.model.retriever.processor.questions
        hidden = [reader.literal(sentence[start:end]) for start, end in spans]
        if self._sentinels:
            marks = self._sentinels[: len(spans)]
            answer = " ".join(f"{mark} {text}" for mark, text in zip(marks, hidden, strict=True))
        else:
            marks = [self._reader_mask] * len(spans)
            answer = "; ".join(hidden)
        return Question(
            question=_with_marks(reader, sentence, spans, marks),
            query=_with_marks(retriever, sentence, spans, [self._retriever_mask] * len(spans)),
            answer=WithSpecialTokens(answer[:QUESTION_CHARACTERS].strip()),
            excluded=row,
        )

    def _fits(self, example: Question) -> bool:
        reader, retriever = self.model.reader.processor, self.model.retriever.processor
        (length,) = reader.question_lengths([example.question])
        fault = reader.no_room(length) or (reranks(retriever.config) and retriever.no_room_in_pair(example.query))
        return max(len(example.question), len(example.query)) <= QUESTION_CHARACTERS and not fault


def choose_spans(sentence: str, spans: list[list[int]], share: float, random: np.random.Generator) -> list[list[int]]:
    """Random spans, at least one, until they hold `share` of the words of all the spans."""
    shuffled = [spans[n] for n in random.permutation(len(spans))]
    words = np.cumsum([len(sentence[start:end].split()) for start, end in shuffled])
    return sorted(shuffled[: 1 + int((words < share * words[-1]).sum())])


def _with_marks(encoder: TextEncoder, sentence: str, spans: list[list[int]], marks: list[str]) -> WithSpecialTokens:
    edges = [0, *(edge for span in spans for edge in span), len(sentence)]
    kept = (encoder.literal(sentence[start:end]) for start, end in zip(edges[::2], edges[1::2], strict=True))
    return WithSpecialTokens("".join(text + mark for text, mark in zip(kept, [*marks, ""], strict=True)).strip())
