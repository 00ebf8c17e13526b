"""Loading passages, and noting where they came from."""

import os
import warnings
from array import array
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

from emdr2_hf.core.errors import InputError
from emdr2_hf.data.account import Account, Rules, exclusions
from emdr2_hf.data.folders import PassageRows, files_of, folder_passages
from emdr2_hf.data.records import (
    WHOLE_FOLDER,
    Record,
    Source,
    describe,
    files_in,
    is_folder,
    is_on_the_hub,
    read_records,
    with_split,
)
from emdr2_hf.data.tables.arrow import as_dataset, build_dataset, without_empty_columns


@dataclass(frozen=True, eq=False, kw_only=True)
class Origin:
    """All that it takes to read a source again. Two that look alike are still two sources.

    Attributes:
        place: an absolute path or a Hub data set's name. It is None for rows in memory, and in a published index.
        in_memory: whether the source was given as rows.
        columns: the user's names for ours.
        exclude: the user's patterns. None stands for some that are not known, since they are never published.
        split: how its texts were split, if that is known.
        first_id: the number from which its rows without ids are counted.
        digests: of the files of a folder's documents, by name, as they were when they gave their passages.
        cutting: a digest of all that decided where those were cut.
    """

    place: str | None = None
    in_memory: bool = False
    columns: Mapping[str, str] | None = None
    exclude: tuple[str, ...] | None = ()
    split: str | None = None
    first_id: int = 0
    digests: Mapping[str, str] = field(default_factory=dict, repr=False)
    cutting: str | None = None

    @classmethod
    def of(
        cls, source: Source, columns: Mapping[str, str] | None = None, exclude: Iterable[str] = (), first_id: int = 0
    ) -> "Origin":
        place = _place_of(source)
        patterns = exclusions(exclude, Path(place or ""))
        return cls(place=place, in_memory=place is None, columns=columns, exclude=patterns, first_id=first_id)

    @property
    def path(self) -> Path | None:
        """Its place, if that is on this machine."""
        return Path(self.place) if self.place and Path(self.place).is_absolute() else None

    @property
    def is_missing(self) -> bool:
        return self.path is not None and not _exists(str(self.path))

    def part_at(self, other: "Origin") -> Path | None:
        """Where the other lies within this source, by name or by where links lead. For the same source that is "."."""
        if self.path is None or other.path is None:
            return Path() if self.place and self.place == other.place else None
        for inner, outer in ((other.path, self.path), (_resolved(other.path), _resolved(self.path))):
            if inner.is_relative_to(outer):
                return inner.relative_to(outer)
        return None


def _place_of(source: Source) -> str | None:
    if not isinstance(source, str | os.PathLike):
        return None
    name = os.path.expanduser(source)  # noqa: PTH111, since a Path would rewrite a Hub data set's name
    return name if is_on_the_hub(name) and not _exists(name) else os.path.abspath(name)  # noqa: PTH100


def _exists(name: str) -> bool:
    """The name of a saved data set may end in that of a split."""
    return any(map(os.path.exists, (name, name.rpartition(":")[0])))


def _resolved(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises at a loop of links


@dataclass(frozen=True)
class Loaded:
    """A source's passages, and how they were read. `numbered` marks those that came without an id."""

    passages: Dataset
    numbered: np.ndarray
    origin: Origin
    account: Account | None = None  # of a folder

    @property
    def table(self) -> pa.Table:
        return self.passages.data.table

    def reported(self, strict: bool = False) -> "Loaded":
        """Warn of what was left out. If `strict`, an unreadable file is an error."""
        if self.account and strict:
            self.account.require_all_readable()
        if self.account:
            self.account.report()
        return self

    def without_unreadable(self) -> "Loaded":
        """Without the rows of the files that the account has found fault with since they were read."""
        if not (self.account and self.account.unreadable):
            return self
        faulty = pc.is_in(files_of(self.table), pa.array(list(self.account.unreadable))).to_numpy()
        if faulty.all():
            raise self.account.nothing_read()
        if not faulty.any():
            return self
        # Slices copy nothing, so a table that is mapped from a file stays out of memory.
        edges = [0, *(np.flatnonzero(np.diff(faulty)) + 1), len(faulty)]
        sound = pa.concat_tables(self.table[start:end] for start, end in pairwise(edges) if not faulty[start])
        return replace(self, passages=as_dataset(without_empty_columns(sound)), numbered=self.numbered[~faulty])


def load_passages(
    source: Source,
    *,
    columns: Mapping[str, str] | None = None,
    split: str | None = None,
    strict: bool = False,
    exclude: Iterable[str] = (),
) -> Dataset:
    """Read and check passages or documents.

    Args:
        source: a file, a folder, a Hub data set's name, a `Dataset`, a `DataFrame`, or a list of dicts or strings.
            A passage without an id gets its row number, counted from 0.
        columns: your names for `text`, `title` and `id`, where they are not usual ones.
        split: which part of a Hub data set or of a saved `DatasetDict` to read.
        strict: refuse a folder that has an unreadable file. By default it is left out, with a warning.
        exclude: patterns, as in .gitignore, for what to leave out of a folder.

    Returns:
        A `Dataset` with the string columns `id`, `title` and `text`, then the source's other columns. A document
        is one row of plain text, with its `file`, its front matter, and the `doc_outline` that splitting follows.

    Example:
        >>> passages = load_passages([{"key": "a", "prose": "Ask Kim."}], columns={"id": "key", "text": "prose"})
    """
    source = with_split(source, split)
    return read_passages(source, Origin.of(source, columns, exclude)).reported(strict).passages


def read_passages(
    source: Source, origin: Origin, part: Path = WHOLE_FOLDER, known: Mapping[str, str] | None = None
) -> Loaded:
    """Read a source as `origin` says. The caller reports its account.

    Of a folder, only `part` is read, and no document whose file has the digest that is `known` for it.
    """
    if is_folder(source):
        return _read_folder(Path(describe(source)).expanduser(), origin, part, known or {})
    if isinstance(source, Iterator):
        source = list(source)  # reporting a repeated id reads the source again

    def records() -> Iterator[Record]:
        rows = PassageRows(origin.columns)
        return rows.of(read_records(source, rows.columns))

    ids = _Ids(origin.first_id)
    passages = build_dataset(describe(source), (row for _, row in ids.given_to(records())))
    suspects = ids.suspects()
    if suspects:
        with warnings.catch_warnings(action="ignore"):
            places = ((place, row["id"]) for place, row in _Ids(origin.first_id).given_to(records()))
            for _, error in _repeated_ids(places, suspects):
                raise error
    return Loaded(passages, np.array(ids.numbered, bool), origin)


def _read_folder(folder: Path, origin: Origin, part: Path, known: Mapping[str, str]) -> Loaded:
    account = Account(str(folder))
    ids = _Ids(origin.first_id)
    files = files_in(folder, Rules(folder, origin.exclude or ()).against, account, part)

    def rows() -> Iterator[dict[str, Any]]:
        for _, row in ids.given_to(folder_passages(files, PassageRows(origin.columns), account, known)):
            yield row
        if not ids.numbered:
            raise account.nothing_read()

    passages = build_dataset(str(folder), rows(), mixed=True)
    loaded = Loaded(passages, np.array(ids.numbered, bool), origin, account).without_unreadable()
    suspects = ids.suspects()
    if suspects:
        places = zip(files_of(loaded.table).to_pylist(), loaded.table["id"].to_pylist(), strict=True)
        for name, error in _repeated_ids(places, suspects):
            if name not in account.unreadable:
                account.fail(name, InputError(f"In {folder}, {error}"))
    digests = {name: account.digests[name] for name in account.documents if name in account.digests}
    return replace(loaded.without_unreadable(), origin=replace(origin, digests=digests))


class _Ids:
    """Numbers the rows that have no id. It keeps only hashes, since the ids of a large corpus would fill the memory."""

    def __init__(self, first: int) -> None:
        self.numbered = bytearray()
        self._first = first
        self._hashes = array("q")

    def given_to(self, records: Iterable[Record]) -> Iterator[Record]:
        for number, (place, row) in enumerate(records, self._first):
            self.numbered.append(row["id"] is None)
            if row["id"] is None:
                row["id"] = str(number)
            if "doc_id" in row and row["doc_id"] is None:
                row["doc_id"] = row["id"]
            self._hashes.append(hash(row["id"]))
            yield place, row

    def suspects(self) -> set[int]:
        """The hashes that came twice."""
        ordered = np.sort(np.frombuffer(self._hashes, dtype=np.int64))
        return set(ordered[1:][ordered[1:] == ordered[:-1]].tolist())


def _repeated_ids(places_and_ids: Iterable[tuple[str, str]], suspects: set[int]) -> Iterator[tuple[str, InputError]]:
    first_seen: dict[str, str] = {}
    for place, key in places_and_ids:
        if key in first_seen:
            yield place, InputError(f"{place}: the id {key!r} was already used at {first_seen[key]}.")
        elif hash(key) in suspects:
            first_seen[key] = place
