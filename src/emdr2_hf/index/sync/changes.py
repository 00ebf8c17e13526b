"""What has changed between an index's passages and those that its sources give now."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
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


def same_passages(old: pa.Table, new: pa.Table) -> np.ndarray:
    """For each new row, an old one of its own with the same title and text, or -1."""

    def keys(table: pa.Table) -> Iterator[bytes]:
        return (_digest(row) for row in rows_of(table, ["title", "text"]))

    rows = defaultdict[bytes, list[int]](list)
    for row, key in reversed(list(enumerate(keys(old)))):
        rows[key].append(row)
    return np.array([rows[key].pop() if rows.get(key) else -1 for key in keys(new)], np.int64)


def differences(old: pa.Table, new: pa.Table) -> tuple[list[str], list[str], list[str]]:
    """The documents that were added, changed and removed."""
    before, after = _documents(old, _compared_columns(old)), _documents(new, _compared_columns(new))
    added = [name for name in after if name not in before]
    changed = [name for name, digest in after.items() if before.get(name, digest) != digest]
    removed = [name for name in before if name not in after]
    return added, changed, removed


def refuse_large_removal(place: str, old: pa.Table, new: pa.Table) -> None:
    """`old` and `new` are the passages of one source. A document that has only moved is no loss."""
    before, after = _documents(old, ["text"]), _documents(new, ["text"])
    arrived = {digest for name, digest in after.items() if name not in before}
    lost = [name for name, digest in before.items() if name not in after and digest not in arrived]
    share = len(lost) / max(len(before), 1)
    if share > 1 / 2 or (share > 1 / 3 and len(lost) >= _MANY):
        listed = "".join(f"\n  {name}" for name in first_of(lost, _NAMES_SHOWN))
        raise InputError(
            f"This would remove {len(lost):,} of the {counted(len(before), 'document')} from {place}:{listed}\n"
            "Nothing was changed. If they are meant to go, give --allow-removal or allow_removal=True."
        )


def document_of(row: dict[str, Any]) -> str:
    return str(row.get("doc_id") or row["id"])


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
