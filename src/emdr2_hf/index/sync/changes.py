"""What has changed between an index's passages and those that its sources give now."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from emdr2_hf._words import counted
from emdr2_hf.data.account import first_of
from emdr2_hf.data.tables import rows_of
from emdr2_hf.errors import InputError

# A sync is refused if it loses more than half of a source's documents, or more than a third and at least so many.
_MANY = 5
_NAMES_SHOWN = 50


@dataclass(frozen=True)
class Changes:
    """What `sync_passages` did, as lists of document ids.

    Attributes:
        unreadable: why a file or folder could not be read, by its relative path. Its old passages were kept.
        embedded: the number of passages that had to be embedded.
        account: in words, what was read of each folder and what was left out.
    """

    added: list[str]
    changed: list[str]
    removed: list[str]
    unreadable: dict[str, str]
    embedded: int
    account: str = field(default="", repr=False)

    def __str__(self) -> str:
        counts = (f"{len(getattr(self, name)):,} {name}" for name in ("added", "changed", "removed", "unreadable"))
        return f"Documents: {', '.join(counts)}. Passages embedded: {self.embedded:,}."


def same_passages(old: pa.Table, new: pa.Table, untouched: np.ndarray) -> np.ndarray:
    """For each new row, an old one of its own with the same title and text, or -1. `untouched` has those known."""

    def keys(table: pa.Table, rows: np.ndarray) -> Iterator[bytes]:
        return map(_digest, rows_of(table.select(["title", "text"]).take(rows), ["title", "text"]))

    free, unknown = np.flatnonzero(_gone(old, untouched)), np.flatnonzero(untouched < 0)
    rows = defaultdict[bytes, list[int]](list)
    for row, key in reversed(list(zip(free.tolist(), keys(old, free), strict=True))):
        rows[key].append(row)
    old_rows = untouched.copy()
    old_rows[unknown] = [rows[key].pop() if rows.get(key) else -1 for key in keys(new, unknown)]
    return old_rows


def touched_documents(
    old: pa.Table, new: pa.Table, untouched: np.ndarray, among: np.ndarray | None = None
) -> tuple[pa.Table, pa.Table]:
    """The old and the new passages of each document that has any which are not `untouched`.

    `among` marks the only old ones that count.
    """
    among = np.ones(len(old), bool) if among is None else among
    lost, gained = _document_ids(old).filter(_gone(old, untouched) & among), _document_ids(new).filter(untouched < 0)
    names = pa.chunked_array([*lost.chunks, *gained.chunks], pa.string()).unique()
    before = np.asarray(pc.is_in(_document_ids(old), names)) & among
    after = np.asarray(pc.is_in(_document_ids(new), names)) & ((untouched < 0) | among[untouched])
    return old.filter(before), new.filter(after)


def differences(old: pa.Table, new: pa.Table) -> tuple[list[str], list[str], list[str]]:
    """The documents that were added, changed and removed."""
    before, after = _documents(old, _compared_columns(old)), _documents(new, _compared_columns(new))
    added = [name for name in after if name not in before]
    changed = [name for name, digest in after.items() if before.get(name, digest) != digest]
    removed = [name for name in before if name not in after]
    return added, changed, removed


def refuse_large_removal(place: str, old: pa.Table, new: pa.Table, count: int) -> None:
    """`old` and `new` are passages of a source that had `count` documents. One that has only moved is no loss."""
    before, after = _documents(old, ["text"]), _documents(new, ["text"])
    arrived = {digest for name, digest in after.items() if name not in before}
    lost = [name for name, digest in before.items() if name not in after and digest not in arrived]
    share = len(lost) / max(count, 1)
    if share > 1 / 2 or (share > 1 / 3 and len(lost) >= _MANY):
        listed = "".join(f"\n  {name}" for name in first_of(lost, _NAMES_SHOWN))
        raise InputError(
            f"This would remove {len(lost):,} of the {counted(count, 'document')} from {place}:{listed}\n"
            "Nothing was changed. If they are meant to go, give --allow-removal or allow_removal=True."
        )


def document_of(row: dict[str, Any]) -> str:
    return str(row.get("doc_id") or row["id"])


def _document_ids(passages: pa.Table) -> pa.ChunkedArray:
    return pc.coalesce(passages["doc_id"].cast(pa.string()), passages["id"].cast(pa.string()))


def _gone(old: pa.Table, untouched: np.ndarray) -> np.ndarray:
    gone = np.ones(len(old), bool)
    gone[untouched[untouched >= 0]] = False
    return gone


def _compared_columns(passages: pa.Table) -> list[str]:
    return sorted({*passages.column_names} - {"doc_position", "doc_start", "doc_end"})


def _documents(passages: pa.Table, columns: list[str]) -> dict[str, bytes]:
    """A digest of each one's passages, whatever columns the other documents have brought."""
    digests = defaultdict[str, bytes](bytes)
    for row in rows_of(passages, list({"id", "doc_id", *columns})):
        filled = {name: row[name] for name in columns if row[name] is not None}
        own = {name: value if isinstance(value, list) else [value] for name, value in filled.items()}
        digests[document_of(row)] = _digest([digests[document_of(row)], own])
    return dict(digests)


def _digest(value: object) -> bytes:
    return xxhash.xxh3_128_digest(repr(value).encode())
