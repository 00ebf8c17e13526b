"""An index's passages as a sync changes them, one source after another. Nothing is embedded here."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np
import pyarrow as pa

from emdr2_hf.core.errors import InputError, warn
from emdr2_hf.data.account import Account, exclusions, pattern_for, printable
from emdr2_hf.data.passages import Loaded, Origin, read_passages
from emdr2_hf.data.records import WHOLE_FOLDER, Source, describe
from emdr2_hf.data.tables.arrow import without_empty_columns
from emdr2_hf.index.corpus import Corpus, Sources
from emdr2_hf.index.editing import Edit, joined_passages, warn_of_copies, warn_of_mixing, without_rows
from emdr2_hf.index.matching import (
    claimed_rows,
    files_held,
    folder_above,
    given_again,
    ids_in,
    is_given_up,
    of_unchanged_files,
    place_in_folder,
    refuse_large_removal,
    require_still_a_table,
    resembles,
    row_ids_in,
    rows_from,
    rows_within,
    sparing_unreadable,
    touched_documents,
    whose_file_is_there,
    with_free_ids,
)

# One step: a corpus in which the passages of one source are new.


# The columns that splitting adds: to every document, and to those that need them.
_ALWAYS_ADDED = ("doc_id", "doc_position", "doc_start", "doc_end", "headings")
_SOMETIMES_ADDED = ("page", "slide", "sheet", "links", "rows")


class _Splitting(Protocol):
    cutting: str  # as an `Origin` has it

    def __call__(self, passages: pa.Table, splitting: str) -> Corpus:
        """Cut documents into passages, in the way that is named."""


def _with_source_renewed(old: Corpus, own: np.ndarray, renewed: np.ndarray, loaded: Loaded, split: _Splitting) -> Edit:
    """`own` marks the source's old passages, and `renewed` those that go. Only those that stay have an old row."""
    by_hand = old.sources.rows_of(None)
    stays = ~renewed
    yielding = stays & (by_hand | own) & ~whose_file_is_there(old, stays & own, loaded)
    stays[yielding] = ~given_again(old.table.filter(yielding), loaded)

    splitting = loaded.origin.split or (old.splitting or {}).get("split", "auto")
    kept = old.table.filter(stays & own)
    taken = ids_in(old.table.filter(stays & ~own)) | row_ids_in(kept)
    fresh = split(with_free_ids(loaded, taken), splitting)
    source = fresh.table
    source_rows = np.full(len(fresh), -1)
    if len(kept):
        source = joined_passages(fresh.table, without_empty_columns(kept))
        order = _order_of_files(source)
        source = _with_columns_in_order(source.take(order), loaded)
        source_rows = np.concatenate([source_rows, np.flatnonzero(stays & own)])[order]
    origin = replace(loaded.origin, split=splitting, cutting=split.cutting)
    origin = replace(origin, digests=_digests(old, stays & own, loaded, origin))

    others = np.flatnonzero(stays & ~own)
    first_own = own.argmax() if own.any() else len(old)
    before, after = np.split(others, [np.searchsorted(others, first_own)])
    table = _joined_without_empty_columns(old.table.take(before), source, old.table.take(after))
    sources = old.sources.take(before) + Sources.of(origin, len(source)) + old.sources.take(after)

    if not own.any():
        warn_of_copies(old.table, fresh.table)
    if stays.any() and (old.splitting or (stays & ~by_hand).any()):
        warn_of_mixing(old, fresh)
    return Corpus(table, fresh.splitting, sources), np.concatenate([before, source_rows, after])


def _digests(old: Corpus, kept: np.ndarray, loaded: Loaded, new: Origin) -> dict[str, str]:
    """Those of the files that were read, and of those whose passages are `kept` and were cut in the `new` way."""
    unreadable = loaded.account.unreadable if loaded.account else {}
    digests = {name: digest for name, digest in new.digests.items() if name not in unreadable}
    for origin in old.sources.origins:
        if (origin.split, origin.cutting) == (new.split, new.cutting):
            files = files_held(old.table.filter(kept & old.sources.rows_of(origin)))
            digests |= {
                file: origin.digests[file] for file in dict.fromkeys(filter(None, files)) if file in origin.digests
            }
    return digests


def _joined_without_empty_columns(*tables: pa.Table) -> pa.Table:
    """A column goes with the last passage that had it."""
    filled = [without_empty_columns(table) for table in tables if len(table)]
    return joined_passages(*filled) if len(filled) > 1 else next(table for table in tables if len(table))


def _order_of_files(passages: pa.Table) -> np.ndarray:
    keys = list(map(place_in_folder, passages["doc_id"].to_pylist(), files_held(passages)))
    return np.array(sorted(range(len(keys)), key=keys.__getitem__))


def _with_columns_in_order(passages: pa.Table, loaded: Loaded) -> pa.Table:
    """As a fresh build has them: the files' own and then those of splitting, each from the first row that has it."""
    added = {*_ALWAYS_ADDED, *_SOMETIMES_ADDED} - {*loaded.table.column_names}

    def place(name: str) -> tuple[bool, int]:
        first_row = 0 if name in _ALWAYS_ADDED else int(np.argmax(passages[name].is_valid()))
        return name in added, first_row

    return passages.select(sorted(passages.column_names, key=place))


# Which sources to read, and what to do when one has moved or cannot be read.


@dataclass(frozen=True, kw_only=True)
class Request:
    """The options of `sync_passages`. For each None, a source's own holds."""

    split: str | None = None
    columns: Mapping[str, str] | None = None
    exclude: Iterable[str] | None = None
    strict: bool = False
    allow_removal: bool = False

    def applied_to(self, origin: Origin) -> Origin:
        """Patterns to exclude are added to a source's own, so that none lapses by being forgotten."""
        exclude = origin.exclude
        if self.exclude is not None:
            added = exclusions(self.exclude, origin.path or Path())
            exclude = (*(pattern for pattern in exclude or () if pattern not in added), *added)
        columns = origin.columns if self.columns is None else self.columns
        return replace(origin, split=self.split or origin.split, columns=columns, exclude=exclude)


class Draft:
    """`corpus` is the result so far, and `untouched` has the old row of each of its passages that was not read again.

    `next_id` is the first number that no passage has had.
    """

    def __init__(self, corpus: Corpus, request: Request, split: _Splitting, next_id: int) -> None:
        self.corpus = corpus
        self.untouched = np.arange(len(corpus))
        self.accounts: list[Account] = []
        self.unreadable: dict[str, str] = {}
        self._request = request
        self._split = split
        self._next_id = next_id

    def follow_all(self) -> None:
        """Read each source again. One that fails keeps its passages, and it is an error if all do."""
        placed = [origin for origin in self._origins if origin.place]
        if not placed:
            raise InputError(
                "This index does not know where its passages came from: they were given as rows, it was downloaded, "
                "or an earlier release saved it. Name the source once, as --passages or to sync_passages."
            )
        failures = self._follow_each(placed)
        if len(failures) == len(placed):
            raise InputError("\n".join(failures.values()))
        self._keep(failures)
        if len(placed) < len(self._origins):
            warn("The index does not know where some of its passages came from, so those stay as they are.")

    def follow(self, source: Source) -> None:
        """Read a source again, or a part of one, or else add it. Sources that lie inside it are read again too."""
        source = list(source) if isinstance(source, Iterator) else source
        given = Origin.of(source, first_id=self._next_id)
        known, part = self.corpus.sources.holding(given)
        inside = self._inside(given)
        if known is None:
            self._follow_unknown(source, given)
        elif given.is_missing and self._request.allow_removal:
            self._drop(known, part)
        elif given.is_missing:
            raise _missing(describe(source))
        else:
            self._follow_known(known, part)
        self._keep(self._follow_each([origin for origin in inside if origin in self._origins]))

    @property
    def _origins(self) -> list[Origin]:
        return self.corpus.sources.origins

    def _inside(self, outer: Origin) -> list[Origin]:
        return [origin for origin in self._origins if outer.part_at(origin) not in (None, WHOLE_FOLDER)]

    def _follow_known(self, origin: Origin, part: Path) -> None:
        try:
            loaded = self._read_again(origin, part)
        except InputError as error:
            if not is_given_up(self.corpus, origin, part):
                raise
            if not self._request.allow_removal:
                raise InputError(
                    f"{error}\nTo remove its passages, give --allow-removal or allow_removal=True."
                ) from None
            self._drop(origin, part)
        else:
            own = self._rows_of(origin, loaded) if part == WHOLE_FOLDER else self.corpus.sources.rows_of(origin)
            self._merge(loaded, own, part)

    def _rows_of(self, origin: Origin, loaded: Loaded) -> np.ndarray:
        """Its passages. An earlier release's may be among them, if the source was unmounted when first named."""
        own = self.corpus.sources.rows_of(origin)
        for other in self._origins:
            if other.split is None and resembles(loaded, self.corpus, other):
                own |= claimed_rows(loaded, self.corpus, other)
        return own

    def _follow_each(self, origins: list[Origin]) -> dict[str, str]:
        """Returns why some could not be read, by their places."""
        failures = {}
        for origin in origins:
            try:
                loaded = self._read_again(origin, WHOLE_FOLDER)
            except InputError as error:
                if self._request.strict:
                    raise
                failures[printable(str(origin.place))] = printable(str(error))
            else:
                self._merge(loaded, self._rows_of(origin, loaded))
        return failures

    def _keep(self, failures: dict[str, str]) -> None:
        self.unreadable |= failures
        for place, cause in failures.items():
            warn(f"The passages from {place} stay as they were. {cause}")

    def _follow_unknown(self, source: Source, given: Origin) -> None:
        """It may be a source that has moved, or one whose place the index was never told, or a part of that."""
        for origin in self._origins:
            own = self.corpus.sources.rows_of(origin)
            is_lost = origin.place is None or origin.is_missing
            root = folder_above(given.path, self.corpus, own) if is_lost and given.path else None
            if root and given.path:
                part = given.path.relative_to(root)
                own = rows_from(root, self.corpus, origin)
                return self._merge(self._read(root, origin, part), own, part)
            if is_lost or given.in_memory:
                loaded = self._try(source, _moved(origin, given))
                if loaded and resembles(loaded, self.corpus, origin):
                    require_still_a_table(loaded, self.corpus, origin)
                    return self._merge(loaded, claimed_rows(loaded, self.corpus, origin))
        earlier_rows = [origin for origin in self._origins if origin.in_memory and given.in_memory]
        origin = earlier_rows[0] if earlier_rows else given
        return self._merge(self._read(source, origin), self.corpus.sources.rows_of(origin))

    def _try(self, source: Source, origin: Origin) -> Loaded | None:
        try:
            return self._read(source, origin)
        except InputError:
            return None

    def _read_again(self, origin: Origin, part: Path) -> Loaded:
        if origin.is_missing:
            raise _missing(str(origin.place))
        loaded = self._read(str(origin.place), origin, part, self._trusted_digests(origin))
        require_still_a_table(loaded, self.corpus, origin)
        return loaded

    def _trusted_digests(self, origin: Origin) -> Mapping[str, str]:
        """Empty if the files would now be cut otherwise, or if their text must tell which passages are theirs."""
        is_cut_alike = origin.cutting == self._split.cutting and self._request.split in (None, origin.split)
        if not is_cut_alike or not all(other.split for other in self._origins):
            return {}
        return origin.digests

    def _read(
        self, source: Source, origin: Origin, part: Path = WHOLE_FOLDER, known: Mapping[str, str] | None = None
    ) -> Loaded:
        """A folder leaves out what is a source of its own."""
        origin = self._request.applied_to(origin)
        others = [pattern_for(origin.part_at(inner) or WHOLE_FOLDER) for inner in self._inside(origin)]
        loaded = read_passages(source, replace(origin, exclude=(*(origin.exclude or ()), *others)), part, known)
        return replace(loaded, origin=replace(loaded.origin, exclude=origin.exclude))

    def _merge(self, loaded: Loaded, own: np.ndarray, part: Path = WHOLE_FOLDER) -> None:
        """Let what was read of `part` take the place of that part of the `own` passages."""
        old = self.corpus
        origin = loaded.origin
        if origin.exclude is None:
            raise InputError(
                "This source was indexed with patterns to exclude, which are never published. Give them again, as "
                "--exclude or exclude=, or give that option with none."
            )
        renewed = own & rows_within(old, part) & ~of_unchanged_files(old, loaded)
        account = loaded.account
        if account:
            loaded, renewed = sparing_unreadable(loaded, old, own, renewed)
            loaded.reported(self._request.strict)
            self.accounts.append(account)
            self.unreadable |= account.unreadable
        self.corpus, old_rows = _with_source_renewed(old, own, renewed, loaded, self._split)
        self.untouched = np.where(old_rows < 0, -1, self.untouched[old_rows])
        if not self._request.allow_removal:
            before, after = touched_documents(old.table, self.corpus.table, old_rows, own)
            count = len(old.table["doc_id"].filter(own).unique())
            refuse_large_removal(printable(origin.place or "the source"), before, after, count)

    def _drop(self, origin: Origin, part: Path) -> None:
        gone = self.corpus.sources.rows_of(origin) & rows_within(self.corpus, part)
        if not gone.any():
            raise InputError(f"{Path(str(origin.place), part)}: no such file or folder.")
        self.corpus = without_rows(self.corpus, gone)
        self.untouched = self.untouched[~gone]


def _moved(origin: Origin, given: Origin) -> Origin:
    return replace(origin, place=given.place, in_memory=given.in_memory)


def _missing(name: str) -> InputError:
    problem = "a broken link" if os.path.lexists(name) else "no such file or folder"
    return InputError(
        f"{name}: {problem}. If it has moved, name its new place. To remove its passages, name it with "
        "--allow-removal or allow_removal=True."
    )
