"""The passages of an index and their sources, apart from their vectors."""

import functools
import json
import threading
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from emdr2_hf.core.errors import InputError
from emdr2_hf.core.outputs import Passage
from emdr2_hf.core.validation import require_known
from emdr2_hf.data.passages import Origin
from emdr2_hf.data.splitting import VERSION
from emdr2_hf.data.tables.arrow import as_dataset, read_table
from emdr2_hf.index.bm25 import BM25, Keywords, Postings
from emdr2_hf.storage.files import read_json, reading
from emdr2_hf.storage.folders import PASSAGES_FILE, SOURCES_FILE


def corpus_digest(passages: pa.Table) -> str:
    """A digest of the ids, titles and texts in order, however the table is cut into chunks."""
    digest = xxhash.xxh3_128()
    for name in ("id", "title", "text"):
        lengths = xxhash.xxh3_128()
        content = xxhash.xxh3_128()
        for chunk in passages[name].cast(pa.string()).chunks:
            if len(chunk):
                lengths.update(pc.binary_length(chunk).to_numpy().astype("<i8").tobytes())
                _, offsets, data = chunk.buffers()
                start, end = np.frombuffer(offsets, np.int32)[[chunk.offset, chunk.offset + len(chunk)]]
                content.update(memoryview(data[start:end]))
        digest.update(lengths.digest() + content.digest())
    return digest.hexdigest()


# Which source each passage of an index came from.


_UNPUBLISHED_FIELDS = ("place", "exclude", "digests", "cutting")


@dataclass(frozen=True)
class Sources:
    """Runs of passages, in order, each with its origin and its length. Rows that were added by hand have no origin."""

    runs: tuple[tuple[Origin | None, int], ...]

    @classmethod
    def of(cls, origin: Origin | None, count: int) -> "Sources":
        return cls(((origin, count),))

    def __add__(self, other: "Sources") -> "Sources":
        return Sources(self.runs + other.runs)

    @property
    def origins(self) -> list[Origin]:
        return list(dict.fromkeys(origin for origin, _ in self.runs if origin))

    def rows_of(self, origin: Origin | None) -> np.ndarray:
        """A mask of the passages."""
        return np.repeat([owner is origin for owner, _ in self.runs], [count for _, count in self.runs])

    def holding(self, given: Origin) -> tuple[Origin | None, Path]:
        """The innermost source that `given` is, or is a part of; and that part."""
        parts = []
        for origin in self.origins:
            part = origin.part_at(given)
            if part is not None:
                parts.append((origin, part))
        return min(parts, key=lambda found: len(found[1].parts)) if parts else (None, Path())

    def take(self, rows: np.ndarray) -> "Sources":
        """Those of some passages. A source that has none of them is forgotten."""
        owners = [*self.origins, None]
        numbers = np.repeat([owners.index(owner) for owner, _ in self.runs], [count for _, count in self.runs])[rows]
        edges = [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(numbers)]
        return Sources(tuple((owners[numbers[start]], end - start) for start, end in pairwise(edges) if end > start))

    def replacing(self, old: Origin, new: Origin) -> "Sources":
        return Sources(tuple((new if origin is old else origin, count) for origin, count in self.runs))

    def forgetting(self, origin: Origin, files: Container[str]) -> "Sources":
        """Without the digests of these files of that source."""
        digests = {name: digest for name, digest in origin.digests.items() if name not in files}
        return self if digests == origin.digests else self.replacing(origin, replace(origin, digests=digests))

    def published(self) -> dict[str, Any]:
        """Plain values without any path: neither the places nor the patterns of what was excluded."""
        origins = self.origins
        return {
            "origins": [_published(origin) for origin in origins],
            "runs": [[origins.index(origin) if origin else None, count] for origin, count in self.runs],
        }

    @classmethod
    def from_published(cls, values: dict[str, Any]) -> "Sources":
        origins = [Origin(**fields | {"exclude": _patterns(fields["exclude"])}) for fields in values["origins"]]
        return cls(tuple((None if number is None else origins[number], count) for number, count in values["runs"]))

    def save_paths(self, file: Path, digest: str) -> None:
        """Write what `published` leaves out, if there is any, for the passages that have this digest."""
        paths = [{name: getattr(origin, name) for name in _UNPUBLISHED_FIELDS} for origin in self.origins]
        if any(origin.place or origin.exclude for origin in self.origins):
            file.write_text(json.dumps({"corpus": digest, "origins": paths}, indent=2) + "\n", encoding="ascii")

    def with_paths(self, file: Path, digest: str) -> "Sources":
        """With what `save_paths` wrote. A download has no such file, or one that other passages left behind."""
        saved = read_json(file) if file.exists() else {}
        if saved.get("corpus") != digest:
            return self
        sources = self
        with reading(file):
            for origin, paths in zip(self.origins, saved["origins"], strict=True):
                known = replace(origin, **paths | {"exclude": _patterns(paths["exclude"])})
                sources = sources.replacing(origin, known)
        return sources


def _published(origin: Origin) -> dict[str, Any]:
    return {
        "in_memory": origin.in_memory,
        "columns": origin.columns and dict(origin.columns),
        "exclude": [] if origin.exclude == () else None,
        "split": origin.split,
        "first_id": origin.first_id,
    }


def _patterns(saved: Sequence[str] | None) -> tuple[str, ...] | None:
    return None if saved is None else tuple(saved)


# The passages. A corpus never changes, so refreshed indexes share it.


_REACH = 2  # a hit is padded with at most this many neighbours
_SECTION_REACH = 100  # passages on either side; a spreadsheet can have thousands in one section


class Corpus:
    """`splitting` says how documents were cut, and is None if that is not known. `sources` says where they came from.

    Both are kept in the table's schema, the second without its paths.
    """

    def __init__(
        self, table: pa.Table, splitting: dict[str, Any] | None = None, sources: Sources | None = None
    ) -> None:
        if "embeddings" in table.column_names:
            raise InputError("The passages have a column named 'embeddings', which the index needs. Rename it.")
        self.splitting = splitting or _noted(table, "splitting")
        self.sources = sources or _noted_sources(table)
        notes = {"splitting": json.dumps(self.splitting), "sources": json.dumps(self.sources.published())}
        table = table if "doc_id" in table.column_names else table.append_column("doc_id", table["id"])
        self.table = table.replace_schema_metadata(notes)
        self.postings: dict[str, Postings] = {}  # by the name of their `Keywords`
        texts = self.table.select([name for name in ("text", "headings") if name in self.table.column_names])
        self._rows = as_dataset(self.table).data
        self._only_texts = as_dataset(texts).data
        self._bm25: dict[Keywords, BM25] = {}
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self.table)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.table, self.splitting, self.sources)

    @functools.cached_property
    def digest(self) -> str:
        return corpus_digest(self.table)

    @classmethod
    def open(cls, folder: Path) -> "Corpus":
        corpus = cls(read_table(folder / PASSAGES_FILE))
        corpus.sources = corpus.sources.with_paths(folder / SOURCES_FILE, corpus.digest)
        return corpus

    def without(self, gone: np.ndarray) -> "Corpus":
        """`gone` is a mask of the passages."""
        if gone.all():
            raise InputError("That would remove every passage. To drop the index, set model.index = None.")
        return Corpus(self.table.filter(~gone), self.splitting, self.sources.take(np.flatnonzero(~gone)))

    def records(self, rows: Iterable[int]) -> list[dict[str, Any]]:
        listed = list(rows)
        return list(self._rows.fast_gather(listed).to_pylist()) if listed else []

    def fetch(
        self, rows: list[int], scores: Sequence[float | None], neighbors: str | None = None, excluded: int | None = None
    ) -> list[Passage]:
        around = [self._neighbors(row, neighbors, excluded) if neighbors else ("", "") for row in rows]
        return [
            Passage(id=r.pop("id"), title=r.pop("title"), text=r.pop("text"), score=score, metadata=r, _neighbors=near)
            for r, score, near in zip(self.records(rows), scores, around, strict=True)
        ]

    def section_of(self, passage: Passage) -> list[Passage]:
        """The parts of its section and of that one's subsections, in order. One that is not of this corpus is alone."""
        if passage.metadata.get("doc_position") is None or "doc_position" not in self.table.column_names:
            return [passage]

        def is_within(part: Passage) -> bool:
            return part.title == passage.title or part.title.startswith(f"{passage.title} > ")

        rows = np.flatnonzero(self.holds("doc_id", [passage.metadata.get("doc_id")])).tolist()
        position = passage.metadata["doc_position"]
        rows = rows[max(0, position - _SECTION_REACH) : position + _SECTION_REACH]
        for _, run in groupby(self.fetch(rows, [None] * len(rows)), key=is_within):
            parts = [passage if (part.id, part.text) == (passage.id, passage.text) else part for part in run]
            if any(part is passage for part in parts):
                return parts
        return [passage]

    def matching(self, where: Mapping[str, Any]) -> np.ndarray:
        """The rows whose columns each equal the given value, or one of a list. A list cell matches by any item."""
        if not isinstance(where, Mapping):
            raise InputError(f'where must map columns to values, as in {{"team": "billing"}}, not {where!r:.60}.')
        keep = np.ones(len(self), bool)
        for name, wanted in where.items():
            require_known("column", name, self.table.column_names)
            keep &= self.holds(name, list(wanted) if isinstance(wanted, list | tuple | set | frozenset) else [wanted])
        return np.flatnonzero(keep)

    def holds(self, name: str, values: list[Any]) -> np.ndarray:
        column = self.table[name]
        owners = np.arange(len(self))
        if pa.types.is_list(column.type) or pa.types.is_large_list(column.type):
            owners = pc.list_parent_indices(column).to_numpy()
            column = pc.list_flatten(column)
        try:
            found = pc.is_in(column, pa.array(values).cast(column.type)).to_numpy()
        except (pa.ArrowException, OverflowError):
            raise InputError(f"The column {name!r} holds {column.type}, which {values!r:.60} is not.") from None
        mask = np.zeros(len(self), bool)
        mask[owners[found]] = True
        return mask

    def bm25(self, kind: Keywords) -> BM25:
        """It is built when it is first needed, unless it was saved."""
        with self._lock:
            if kind not in self._bm25:
                if str(kind) not in self.postings:
                    self.postings[str(kind)] = Postings.of(kind, _texts(self.table))
                self._bm25[kind] = BM25(kind, self.postings[str(kind)])
            return self._bm25[kind]

    def with_keywords(self, kinds: Iterable[Keywords]) -> "Corpus":
        for kind in kinds:
            self.bm25(kind)
        return self

    def inherit_keywords(self, old: "Corpus", sources: np.ndarray, kinds: Iterable[Keywords]) -> None:
        """Index only the new passages. `sources` has each row's row in `old`, or -1."""
        for kind in (kind for kind in kinds if str(kind) in old.postings):
            kept = self._in_the_same_file(old, sources) if kind.with_file_names else sources
            new = Postings.of(kind, _texts(_searched_columns(self.table).filter(pa.array(kept < 0))))
            self.postings[str(kind)] = old.postings[str(kind)].rearranged(kept, new)

    def first_of_each_text(self, rows: np.ndarray, count: int) -> list[int]:
        """The places in `rows` of the first `count` that repeat no earlier one's text under the same headings."""
        places: dict[str, int] = {}
        for start in range(0, len(rows), count):
            for place, row in enumerate(self._only_texts.fast_gather(rows[start : start + count]).to_pylist(), start):
                places.setdefault(repr(row), place)
            if len(places) >= count:
                break
        return list(places.values())[:count]

    def was_read_otherwise(self, documents: pa.Table) -> bool:
        """Whether an earlier release made it of these files, whose text reads better today, or of some of them."""
        is_earlier = self.splitting is None or (
            self.splitting["version"] < VERSION and "headings" in self.table.column_names
        )
        if not is_earlier or "file" not in documents.column_names:
            return False
        names = documents["doc_id" if "doc_id" in documents.column_names else "id"]
        return bool(pc.all(pc.is_in(self.table["doc_id"], names.unique())).as_py())

    def _in_the_same_file(self, old: "Corpus", sources: np.ndarray) -> np.ndarray:
        """`sources`, with -1 for the passages whose file has been moved or renamed."""
        before = _files(old.table)
        now = _files(self.table)
        return np.array(
            [row if row >= 0 and before[row] == file else -1 for row, file in zip(sources, now, strict=True)]
        )

    def _neighbors(self, row: int, rule: str, excluded: int | None) -> tuple[str, str]:
        """The previous and the next passage of a hit's article; two on one side, where the other has none."""
        near = range(max(0, row - _REACH), min(len(self), row + _REACH + 1))
        records = dict(zip(near, self.records(near), strict=True))

        def side(direction: int) -> list[int]:
            rows = (row + direction * distance for distance in range(1, _REACH + 1))
            return list(takewhile(lambda other: other in records and _one_article(records[row], records[other]), rows))

        before, after = side(-1), side(1)
        if before and after:
            before, after = before[:1], after[:1]
        elif rule == "original" and len(before) == 1:
            before = []

        def text_of(rows: list[int]) -> str:
            kept = takewhile(lambda other: other != excluded, rows)
            return " ".join(records[other]["text"] for other in sorted(kept))

        return text_of(before), text_of(after)


def _noted(table: pa.Table, name: str) -> Any:
    return json.loads((table.schema.metadata or {}).get(name.encode(), "null"))


def _noted_sources(table: pa.Table) -> Sources:
    """Without a note, all the passages count as those of one source, whose place is not known."""
    noted = _noted(table, "sources")
    return Sources.from_published(noted) if noted else Sources.of(Origin(), len(table))


def _files(table: pa.Table) -> list[Any]:
    return table["file"].to_pylist() if "file" in table.column_names else [None] * len(table)


def _searched_columns(table: pa.Table) -> pa.Table:
    return table.select([name for name in ("title", "text", "file") if name in table.column_names])


def _texts(table: pa.Table) -> Iterator[tuple[str, ...]]:
    for batch in _searched_columns(table).to_batches(5000):
        yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)


def _one_article(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """By `doc_id`, or by title for passages that came already split, as DPR's do."""
    if all(record["doc_id"] in (record["id"], None) for record in (first, second)):
        return bool(first["title"]) and first["title"] == second["title"]
    return bool(first["doc_id"] == second["doc_id"])
