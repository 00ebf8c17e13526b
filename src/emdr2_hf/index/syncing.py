"""What has changed between an index's passages and those that its source gives now."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from emdr2_hf.data.documents.readers import readable_suffixes, suffix
from emdr2_hf.data.folders import Unreadable
from emdr2_hf.data.tables import BATCH_ROWS
from emdr2_hf.errors import InputError
from emdr2_hf.index.corpus import Corpus


@dataclass(frozen=True)
class Changes:
    """What `sync_passages` did, as lists of document ids.

    Attributes:
        unreadable: why a file or folder could not be read, by its relative path. Its old passages were kept.
        embedded: the number of passages that had to be embedded.
    """

    added: list[str]
    changed: list[str]
    removed: list[str]
    unreadable: dict[str, str]
    embedded: int

    def __str__(self) -> str:
        counts = (f"{len(getattr(self, name)):,} {name}" for name in ("added", "changed", "removed", "unreadable"))
        return f"Documents: {', '.join(counts)}. Passages embedded: {self.embedded:,}."


def files_of(passages: pa.Table) -> Iterator[str | None]:
    """The file that each passage came from. An index of format 1 tells that only by a document's id."""
    suffixes = readable_suffixes()
    for row in _rows(passages, ["doc_id", "file"]):
        if isinstance(file := row.get("file"), str):
            yield file
        else:
            yield row["doc_id"] if suffix(Path(row["doc_id"] or "")) in suffixes else None


def not_the_folders(old: Corpus, fresh: pa.Table, unreadable: Unreadable) -> np.ndarray:
    """The rows that a folder has no say in: those of its unreadable files, and those that came from no file."""
    texts = {key: row["text"] for row in _rows(fresh, ["id", "doc_id", "text"]) for key in (row["doc_id"], row["id"])}
    # In an index of format 1, the rows of a folder's tables have no file.
    documents = readable_suffixes()
    from_tables = old.splitting is None and any(suffix(Path(file or "")) not in documents for file in files_of(fresh))
    kept = []
    for file, row in zip(files_of(old.table), _rows(old.table, ["id", "doc_id", "text"]), strict=True):
        stays = unreadable.covers(file) if file else not from_tables
        if stays and row["id"].isdecimal() and texts.get(row["id"], row["text"]) != row["text"]:
            raise InputError(
                f"A row of the folder would get the number {row['id']} as its id, which another passage has. Give the "
                "rows ids of their own, or remove that passage. Nothing was changed."
            )
        kept.append(stays and row["id"] not in texts and (row["doc_id"] or row["id"]) not in texts)
    return np.flatnonzero(kept)


def same_passages(old: pa.Table, new: pa.Table) -> np.ndarray:
    """For each new row, an old one of its own with the same title and text, or -1."""

    def keys(table: pa.Table) -> Iterator[bytes]:
        return (_digest(row) for row in _rows(table, ["title", "text"]))

    rows = defaultdict[bytes, list[int]](list)
    for row, key in reversed(list(enumerate(keys(old)))):
        rows[key].append(row)
    return np.array([rows[key].pop() if rows.get(key) else -1 for key in keys(new)], np.int64)


def changes(old: pa.Table, new: pa.Table, unreadable: Unreadable, embedded: int) -> Changes:
    before, after = _documents(old), _documents(new)
    return Changes(
        added=[name for name in after if name not in before],
        changed=[name for name, digest in after.items() if before.get(name, digest) != digest],
        removed=[name for name in before if name not in after],
        unreadable=dict(unreadable.causes),
        embedded=embedded,
    )


def _documents(passages: pa.Table) -> dict[str, bytes]:
    """A digest of each one's passages and metadata, whatever columns the other documents have brought."""
    digests = defaultdict[str, bytes](bytes)
    names = sorted(name for name in passages.column_names if name not in ("doc_position", "doc_start", "doc_end"))
    for row in _rows(passages, names):
        own = {name: v if isinstance(v, list) else [v] for name, v in row.items() if v is not None}
        key = row["doc_id"] or row["id"]
        digests[key] = _digest([digests[key], own])
    return dict(digests)


def _digest(value: object) -> bytes:
    return xxhash.xxh3_128_digest(repr(value).encode())


def _rows(table: pa.Table, names: list[str]) -> Iterator[dict[str, Any]]:
    present = table.select([name for name in names if name in table.column_names])
    return (row for batch in present.to_batches(BATCH_ROWS) for row in batch.to_pylist())
