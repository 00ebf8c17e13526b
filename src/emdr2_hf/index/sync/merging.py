"""A corpus in which the passages of one source are new."""

from dataclasses import replace
from typing import Protocol

import numpy as np
import pyarrow as pa

from emdr2_hf.data.origins import Origin
from emdr2_hf.data.passages import Loaded
from emdr2_hf.data.tables import without_empty_columns
from emdr2_hf.index.corpus import Corpus
from emdr2_hf.index.editing import Edit, joined, warn_of_copies, warn_of_mixing
from emdr2_hf.index.sources import Sources
from emdr2_hf.index.sync.ids import given_again, ids_in, row_ids_in, with_free_ids
from emdr2_hf.index.sync.owners import files_held, place_in_folder, whose_file_is_there

# The columns that splitting adds: to every document, and to those that need them.
_ALWAYS_ADDED = ("doc_id", "doc_position", "doc_start", "doc_end", "headings")
_SOMETIMES_ADDED = ("page", "slide", "sheet", "links", "rows")


class Splitter(Protocol):
    cutting: str  # as an `Origin` has it

    def __call__(self, passages: pa.Table, splitting: str) -> Corpus:
        """Cut documents into passages, in the way that is named."""


def merged(old: Corpus, own: np.ndarray, renewed: np.ndarray, loaded: Loaded, split: Splitter) -> Edit:
    """`own` marks the source's old passages, and `renewed` those that go. Only those that stay have an old row."""
    by_hand = old.sources.rows_of(None)
    stays = ~renewed
    yielding = stays & (by_hand | own) & ~whose_file_is_there(old, stays & own, loaded)
    stays[yielding] = ~given_again(old.table.filter(yielding), loaded)

    splitting = loaded.origin.split or (old.splitting or {}).get("split", "auto")
    kept = old.table.filter(stays & own)
    taken = ids_in(old.table.filter(stays & ~own)) | row_ids_in(kept)
    fresh = split(with_free_ids(loaded, taken), splitting)
    source, source_rows = fresh.table, np.full(len(fresh), -1)
    if len(kept):
        source = joined(fresh.table, without_empty_columns(kept))
        order = _order_of_files(source)
        source = _with_columns_in_order(source.take(order), loaded)
        source_rows = np.concatenate([source_rows, np.flatnonzero(stays & own)])[order]
    origin = replace(loaded.origin, split=splitting, cutting=split.cutting)
    origin = replace(origin, digests=_digests(old, stays & own, loaded, origin))

    others = np.flatnonzero(stays & ~own)
    before, after = np.split(others, [np.searchsorted(others, own.argmax() if own.any() else len(old))])
    table = _joined(old.table.take(before), source, old.table.take(after))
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


def _joined(*tables: pa.Table) -> pa.Table:
    """A column goes with the last passage that had it."""
    filled = [without_empty_columns(table) for table in tables if len(table)]
    return joined(*filled) if len(filled) > 1 else next(table for table in tables if len(table))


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
