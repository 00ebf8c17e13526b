"""Loading passages."""

from array import array
from collections.abc import Iterator
from typing import Any

import numpy as np
from datasets import Dataset

from emdr2_hf.data.records import Source, as_text, describe, read_records, required_text
from emdr2_hf.data.tables import build_dataset
from emdr2_hf.errors import InputError


def load_passages(source: Source) -> Dataset:
    """Read passages into a `Dataset` with string columns `id`, `title` and `text`, then the source's other columns.

    `source` is a file (TSV or CSV with a header, JSON Lines, a JSON list or SQuAD JSON, gzipped or not),
    a `Dataset`, or a list of dicts or strings. A passage without an id gets its row number, counted from 0.
    """
    if isinstance(source, Iterator):
        source = list(source)  # reporting a repeated id reads the source again
    hashes = array("q")

    def rows() -> Iterator[dict[str, Any]]:
        for _, row in _passages(source):
            hashes.append(hash(row["id"]))
            yield row

    dataset = build_dataset(describe(source), rows())
    ordered = np.sort(np.frombuffer(hashes, dtype=np.int64))
    if suspects := set(ordered[1:][ordered[1:] == ordered[:-1]].tolist()):
        _refuse_repeated_ids(source, suspects)
    return dataset


def clean_passage(place: str, row: dict[str, Any], default_id: str) -> dict[str, Any]:
    text = required_text(place, row, "text")
    title = "" if row.get("title") is None else as_text(place, "title", row["title"])
    identifier = default_id if row.get("id") is None else required_text(place, row, "id")
    core = {"id": identifier, "title": title, "text": text}
    return core | {name: value for name, value in row.items() if name not in core}


def _passages(source: Source) -> Iterator[tuple[str, dict[str, Any]]]:
    for number, (place, row) in enumerate(read_records(source, bare="text", squad=_squad_passage)):
        yield place, clean_passage(place, row, str(number))


def _squad_passage(article: dict[str, Any], number: int, paragraph: dict[str, Any]) -> list[dict[str, Any]]:
    title = article.get("title", "")
    identifier = f"{title}-{number}" if title else None
    return [{"id": identifier, "title": title.replace("_", " "), "text": paragraph["context"]}]


def _refuse_repeated_ids(source: Source, suspects: set[int]) -> None:
    first_seen: dict[str, str] = {}
    for place, row in _passages(source):
        if hash(row["id"]) in suspects:
            if row["id"] in first_seen:
                raise InputError(f"{place}: the id {row['id']!r} was already used at {first_seen[row['id']]}.")
            first_seen[row["id"]] = place
