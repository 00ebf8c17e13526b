"""How well texts fit the encoders: the measure that splitting uses, and reports of what is cut off."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

from emdr2_hf.core.errors import InputError, warn
from emdr2_hf.core.outputs import Passage
from emdr2_hf.core.settings import SPLITTING
from emdr2_hf.core.validation import require_known
from emdr2_hf.core.words import counted
from emdr2_hf.data.passages import Origin
from emdr2_hf.data.splitting import VERSION, split_documents, without_outlines
from emdr2_hf.data.text_files import QUESTION_CHARACTERS
from emdr2_hf.index.corpus import Corpus, Sources
from emdr2_hf.processing.reader_inputs import ReaderProcessor
from emdr2_hf.processing.tokens import Processor, RetrieverProcessor
from emdr2_hf.ranking.terms import reranks
from emdr2_hf.storage.digests import value_digest

_SAMPLE = 50_000
_FAULTS_SHOWN = 20
_PROBE = "Zoë's CAFÉ sold 12,345.6 naïve cakes | антрекот | 東京 | photosynthesising uncharacteristically."


def way_of_splitting(given: str | bool | None) -> str:
    if not given:
        return "never"
    if given is True:
        return "auto"
    require_known("split", given, SPLITTING)
    return given


def split_to_fit(
    passages: pa.Table, parts: Sequence[Processor], splitting: str | bool | None, origin: Origin | None = None
) -> Corpus:
    """The passages, split where they are too long unless `splitting` is "never". What will be cut off is reported."""
    splitting = way_of_splitting(splitting)
    checked, remedy = passages, 'Use split="auto" to keep it.'
    if splitting == "auto":
        passages = split_documents(passages, partial(_greatest_fullness, parts))
        # After splitting, only a very long title can overflow.
        long = pc.greater(pc.binary_length(passages["title"]), min(part.passage_limit for part in parts) // 2)
        checked = passages.filter(long)
        remedy = "Shorten their titles."
    for part in parts:
        lengths = sampled_lengths(checked, part) if len(checked) else []
        cut = sum(length > part.passage_limit for length in lengths)
        if cut:
            about = "" if len(lengths) == len(checked) else "About "
            share = counted(cut * len(checked) // len(lengths), "passage exceeds", "passages exceed")
            warn(f"{about}{share} the {part.name}'s {part.passage_limit} tokens, so text is lost. {remedy}")
    limits = [part.passage_limit for part in parts] if splitting == "auto" else None
    sources = Sources.of(replace(origin or Origin(), split=splitting, cutting=cutting_digest(parts)), len(passages))
    return Corpus(without_outlines(passages), {"version": VERSION, "split": splitting, "tokens": limits}, sources)


class Splitter:
    """`split_to_fit` for these parts, as a sync takes it."""

    def __init__(self, parts: Sequence[Processor]) -> None:
        self._parts = parts
        self.cutting = cutting_digest(parts)

    def __call__(self, passages: pa.Table, splitting: str) -> Corpus:
        return split_to_fit(passages, self._parts, splitting)


def cutting_digest(parts: Sequence[Processor]) -> str:
    """It changes with the way of reading documents, and with the parts' limits, templates and tokenizers."""
    lengths = [part.passage_lengths(["", _PROBE], [_PROBE, ""]) for part in parts]
    vocabularies = [[len(encoder.tokenizer) for encoder in part.encoders.values()][:1] for part in parts]
    return value_digest([VERSION, [part.passage_limit for part in parts], lengths, vocabularies])


def _greatest_fullness(parts: Sequence[Processor], titles: list[str], texts: list[str]) -> list[float]:
    of_each_part = [_fullness(part, titles, texts) for part in parts]
    return list(map(max, zip(*of_each_part, strict=True)))


def _fullness(part: Processor, titles: list[str], texts: list[str]) -> list[float]:
    """Above 1 for what does not fit. A title that leaves hardly any room is not held against its text."""
    distinct = list(dict.fromkeys(titles))
    limit = part.passage_limit
    fixed = dict(zip(distinct, part.passage_lengths(distinct, [""] * len(distinct)), strict=True))
    lengths = zip(titles, part.passage_lengths(titles, texts), strict=True)
    return [(length - fixed[title]) / max(limit - fixed[title], limit / 8) for title, length in lengths]


def sampled_lengths(passages: pa.Table, part: Processor, most: int = _SAMPLE) -> list[int]:
    """Token counts of all the passages, or of about `most` that are spread over a larger corpus."""
    stride = math.ceil(len(passages) / most)
    lengths = []
    for batch in passages.select(["title", "text"]).to_batches(512 * stride):
        if len(batch):
            titles, texts = (column.to_pylist()[::stride] for column in batch.columns)
            lengths += part.passage_lengths(titles, texts)
    return lengths


def report_full_passages(reader: ReaderProcessor, passages: list[Passage]) -> None:
    """Warn of the caller's passages that fill the reader's input. Those of an index were reported when it was built."""
    count = len({(passage.title, passage.text) for passage in passages})
    if count:
        warn(
            f"{counted(count, 'given passage fills', 'given passages fill')} the reader's "
            f"{reader.max_length} tokens, and any more text is cut off. "
            'index_passages with split="auto" splits long passages.'
        )


def report_long_answers(reader: ReaderProcessor, answers: list[str]) -> None:
    limit = reader.config.max_answer_length
    cut = sum(len(ids) > limit for ids in reader.answer_ids(answers))
    if cut:
        share = counted(cut, "answer exceeds", "answers exceed")
        warn(f"{share} max_answer_length, {limit} tokens, and the rest is cut off.")


def require_readable(
    retriever: RetrieverProcessor, reader: ReaderProcessor, question_sets: Iterable[Dataset], answers: bool
) -> None:
    """Refuse now, by their `place`, the rows that would stop a run when it came to them."""
    faults: list[str] = []
    for questions in question_sets:
        columns = [name for name in ("place", "question", "answers", "target") if name in questions.column_names]
        for batch in questions.select_columns(columns).iter(1000):
            faults += _faults_of(batch, retriever, reader, answers)
    if len(faults) > _FAULTS_SHOWN:
        faults[_FAULTS_SHOWN:] = [f"And {len(faults) - _FAULTS_SHOWN:,} more."]
    if faults:
        raise InputError("\n".join(faults))


def _faults_of(
    batch: dict[str, list[Any]], retriever: RetrieverProcessor, reader: ReaderProcessor, answers: bool
) -> Iterator[str]:
    lengths = reader.question_lengths(batch["question"])
    targets = batch.get("target") or [None] * len(lengths)
    for row, place in enumerate(batch["place"]):
        fault = reader.no_room(lengths[row])
        if not fault and reranks(retriever.config):
            fault = retriever.no_room_in_pair(batch["question"][row])
        if fault:
            yield f"{place}: the question {fault}."
        longest = max(map(len, [*batch["answers"][row], targets[row] or ""]))
        if answers and longest > QUESTION_CHARACTERS:
            yield f"{place}: an answer has {longest:,} characters, above the limit of {QUESTION_CHARACTERS:,}."
