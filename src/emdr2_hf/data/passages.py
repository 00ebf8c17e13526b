"""Loading passages."""

import warnings
from array import array
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xxhash
from datasets import Dataset

from emdr2_hf.data.cells import optional_text, required_text
from emdr2_hf.data.columns import Columns
from emdr2_hf.data.files import Document
from emdr2_hf.data.folders import Unreadable
from emdr2_hf.data.records import Record, Source, describe, read_records, with_split
from emdr2_hf.data.tables import build_dataset
from emdr2_hf.errors import InputError

_USUAL = {
    "text": (
        "contents",
        "content",
        "passage",
        "passage_text",
        "context",
        "body",
        "document",
        "paragraph",
        "page_content",
    ),
    "title": ("heading", "headline", "doc_title", "document_title"),
    "id": ("_id", "passage_id", "pid", "docid"),
}


def load_passages(
    source: Source, *, columns: Mapping[str, str] | None = None, split: str | None = None, strict: bool = False
) -> Dataset:
    """Read and check passages or documents.

    Args:
        source: a file, a folder, a Hub data set's name, a `Dataset`, a `DataFrame`, or a list of dicts or strings.
            A passage without an id gets its row number, counted from 0.
        columns: your names for `text`, `title` and `id`, where they are not usual ones.
        split: which part of a Hub data set or of a saved `DatasetDict` to read.
        strict: refuse a folder that has an unreadable document. By default it is left out, with a warning.

    Returns:
        A `Dataset` with the string columns `id`, `title` and `text`, then the source's other columns. A document
        is one row of plain text, with its `file`, its front matter, and the `doc_outline` that splitting follows.

    Example:
        >>> passages = load_passages([{"key": "a", "prose": "Ask Kim."}], columns={"id": "key", "text": "prose"})
    """
    return read_passages(with_split(source, split), 0, columns, Unreadable(strict))


def read_passages(
    source: Source, first_id: int, columns: Mapping[str, str] | None = None, unreadable: Unreadable | None = None
) -> Dataset:
    if isinstance(source, Iterator):
        source = list(source)  # reporting a repeated id reads the source again
    hashes = array("q")

    def rows() -> Iterator[dict[str, Any]]:
        for _, row in _passages(source, first_id, columns, unreadable):
            hashes.append(hash(row["id"]))
            yield row

    dataset = build_dataset(describe(source), rows())
    ordered = np.sort(np.frombuffer(hashes, dtype=np.int64))
    if suspects := set(ordered[1:][ordered[1:] == ordered[:-1]].tolist()):
        with warnings.catch_warnings(action="ignore"):
            _refuse_repeated_ids(_passages(source, first_id, columns, None), suspects)
    return dataset


def clean_passage(place: str, row: dict[str, Any], default_id: str) -> dict[str, Any]:
    text = required_text(place, row, "text")
    identifier = default_id if row.get("id") is None else required_text(place, row, "id")
    core = {"id": identifier, "title": optional_text(place, row, "title"), "text": text}
    if "doc_id" in row:
        core["doc_id"] = optional_text(place, row, "doc_id") or identifier
    return core | {name: value for name, value in row.items() if name not in core}


def _passages(
    source: Source, first_id: int, chosen: Mapping[str, str] | None, unreadable: Unreadable | None
) -> Iterator[Record]:
    columns, paragraphs, seen = Columns(_USUAL, chosen), Counter[str](), set()
    for number, (place, row) in enumerate(read_records(source, columns, unreadable)):
        origin = None if isinstance(row, Document) else columns.origin("text")
        if origin == "context" and ("qas" in row or {"question", "answers"} <= set(row)):
            # SQuAD: the Hub's layout repeats a paragraph for each of its questions.
            title, text = optional_text(place, row, "title"), required_text(place, row, "text")
            if (key := xxhash.xxh3_128_digest(f"{title}\0{text}".encode())) in seen and "qas" not in row:
                continue
            seen.add(key)
            row = {
                "id": f"{title}-{paragraphs[title]}".removeprefix("-"),
                "title": title.replace("_", " "),
                "text": text,
            }
            paragraphs[title] += 1
        elif origin == "contents" and "title" not in row:  # FlashRAG: a quoted title, a line break, the text
            title, _, text = required_text(place, row, "text").partition("\n")
            if text.strip() and len(title) > 1 and title[0] == title[-1] == '"':
                row |= {"title": title[1:-1], "text": text}
        yield place, clean_passage(place, row, str(first_id + number))


def _refuse_repeated_ids(passages: Iterator[Record], suspects: set[int]) -> None:
    first_seen: dict[str, str] = {}
    for place, row in passages:
        if hash(row["id"]) in suspects:
            if row["id"] in first_seen:
                raise InputError(f"{place}: the id {row['id']!r} was already used at {first_seen[row['id']]}.")
            first_seen[row["id"]] = place
