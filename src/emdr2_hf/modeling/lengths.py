"""How well texts fit the encoders: the measure that splitting uses, and a count of what is cut off."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

from emdr2_hf._words import counted
from emdr2_hf.data.limits import QUESTION_CHARACTERS
from emdr2_hf.data.splitting import split_documents
from emdr2_hf.errors import InputError, require_known
from emdr2_hf.modeling.base import require_tokenizer
from emdr2_hf.modeling.processing import retriever_passage_tokens
from emdr2_hf.modeling.reader_inputs import fills_input, no_room, question_lengths, reader_tokens
from emdr2_hf.outputs import Passage

SPLITS = ("auto", "never")
_QUESTION_TOKENS = 32  # left free in the reader's input
_SAMPLE = 50_000
_FAULTS_SHOWN = 20


@dataclass(frozen=True)
class Gauge:
    """`count` gives the tokens that an encoder would need for titles and texts."""

    name: str
    limit: int
    count: Callable[[list[str], list[str]], list[int]]

    def fullness(self, titles: list[str], texts: list[str]) -> list[float]:
        """Above 1 for what does not fit. A title that leaves hardly any room is not held against its text."""
        distinct = list(dict.fromkeys(titles))
        fixed = dict(zip(distinct, self.count(distinct, [""] * len(distinct)), strict=True))
        counts = zip(titles, self.count(titles, texts), strict=True)
        return [(count - fixed[title]) / max(self.limit - fixed[title], self.limit / 8) for title, count in counts]


def gauges(retriever: Any, reader: Any = None) -> list[Gauge]:
    def for_retriever(titles: list[str], texts: list[str]) -> list[int]:
        encoder = require_tokenizer(retriever._passage_text)
        return [len(r["input_ids"]) for r in retriever_passage_tokens(encoder, retriever.config, titles, texts, False)]

    def for_reader(titles: list[str], texts: list[str]) -> list[int]:
        encoder, template = require_tokenizer(reader._text), reader.config.reader_template
        filled = [encoder.fill(template, question="", title=a, text=b) for a, b in zip(titles, texts, strict=True)]
        return [len(row["input_ids"]) for row in encoder(filled)]

    found = [Gauge("retriever", retriever.config.retriever_max_length, for_retriever)]
    if reader is not None:
        limit = reader.config.reader_max_length
        found.append(Gauge("reader", limit - min(_QUESTION_TOKENS, limit // 4), for_reader))
    return found


def fitted(passages: pa.Table, encoders: list[Gauge], split: str | bool | None) -> pa.Table:
    """The passages, split where they are too long unless `split` is "never". What will be cut off is reported."""
    split = "never" if not split else "auto" if split is True else split
    require_known("split", split, SPLITS)
    if split == "auto":
        passages = split_documents(
            passages, lambda *columns: list(map(max, zip(*(g.fullness(*columns) for g in encoders), strict=True)))
        )
    for problem in truncations(passages, encoders, titled_only=split == "auto"):
        warnings.warn(problem, stacklevel=4)
    return passages


def sampled_counts(passages: pa.Table, gauge: Gauge, most: int = _SAMPLE) -> list[int]:
    """Token counts of all the passages, or of about `most` that are spread over a larger corpus."""
    stride, counts = -(-len(passages) // most), []
    for batch in passages.select(["title", "text"]).to_batches(512 * stride):
        counts += gauge.count(*(column.to_pylist()[::stride] for column in batch.columns)) if len(batch) else []
    return counts


def truncations(passages: pa.Table, encoders: list[Gauge], titled_only: bool = False) -> list[str]:
    problems = []
    if titled_only:  # after splitting, only a very long title can overflow
        passages = passages.filter(pc.greater(pc.binary_length(passages["title"]), min(g.limit for g in encoders) // 2))
    for gauge in encoders if len(passages) else []:
        counts = sampled_counts(passages, gauge)
        if cut := sum(count > gauge.limit for count in counts):
            about = "" if len(counts) == len(passages) else "About "
            share = counted(cut * len(passages) // len(counts), "passage exceeds", "passages exceed")
            remedy = "Shorten their titles." if titled_only else 'Use split="auto" to keep it.'
            problems.append(f"{about}{share} the {gauge.name}'s {gauge.limit} tokens, so text is lost. {remedy}")
    return problems


def report_cut(reader: Any, questions: list[str], groups: list[list[Passage]]) -> None:
    """Warn of the caller's passages that fill the reader's input alone. With neighbours they are meant to."""
    encoder, limit = require_tokenizer(reader._text), reader.config.reader_max_length
    cut = set()
    for question, group in zip(questions, groups, strict=True):
        (rows,) = reader_tokens(encoder, reader.config, [question], [group], neighbors=False)
        cut |= {
            (p.title, p.text)
            for p, row in zip(group, rows, strict=True)
            if fills_input(encoder, reader.config, question, p, row)
        }
    if cut:
        warnings.warn(
            f"{counted(len(cut), 'given passage fills', 'given passages fill')} the reader's {limit} tokens, and any "
            'more text is cut off. index_passages with split="auto" splits long passages.',
            stacklevel=3,
        )


def report_long_answers(reader: Any, answers: list[str]) -> None:
    limit, rows = reader.config.max_answer_length, require_tokenizer(reader._text).answers(answers)
    if cut := sum(len(row["input_ids"]) > limit for row in rows):
        share = counted(cut, "answer exceeds", "answers exceed")
        warnings.warn(f"{share} max_answer_length, {limit} tokens, and the rest is cut off.", stacklevel=3)


def require_readable(reader: Any, question_sets: Iterable[Dataset], answers: bool) -> None:
    """Refuse now, by their `place`, the rows that would stop a run when it came to them."""
    faults = []
    for rows in question_sets:
        columns = [name for name in ("place", "question", "answers", "target") if name in rows.column_names]
        for batch in rows.select_columns(columns).iter(1000):
            lengths = question_lengths(require_tokenizer(reader._text), reader.config, batch["question"])
            targets = batch.get("target") or [None] * len(lengths)
            for place, length, gold, target in zip(batch["place"], lengths, batch["answers"], targets, strict=True):
                if fault := no_room(reader.config, length):
                    faults.append(f"{place}: the question {fault}.")
                if answers and (size := max(map(len, [*gold, target or ""]))) > QUESTION_CHARACTERS:
                    faults.append(
                        f"{place}: an answer has {size:,} characters, above the limit of {QUESTION_CHARACTERS:,}."
                    )
    if faults:
        more = [f"And {len(faults) - _FAULTS_SHOWN:,} more."] * (len(faults) > _FAULTS_SHOWN)
        raise InputError("\n".join([*faults[:_FAULTS_SHOWN], *more]))
