"""A corpus in which the passages of one source are new."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pyarrow as pa

from emdr2_hf.data.passages import Loaded
from emdr2_hf.data.tables import without_empty_columns
from emdr2_hf.index.corpus import Corpus
from emdr2_hf.index.editing import joined, warn_of_copies, warn_of_mixing
from emdr2_hf.index.sources import Sources
from emdr2_hf.index.sync.ids import given_again, ids_in, row_ids_in, with_free_ids
from emdr2_hf.index.sync.owners import files_held, place_in_folder, whose_file_is_there

Splitter = Callable[[pa.Table, str], Corpus]  # cuts documents into passages, in the way that is named


def merged(
    old: Corpus, own: np.ndarray, renewed: np.ndarray, loaded: Loaded, split: Splitter
) -> tuple[Corpus, pa.Table]:
    """The new corpus, and the source's passages in it. `own` marks its old ones, and `renewed` those that go."""
    by_hand = old.sources.rows_of(None)
    stays = ~renewed
    yielding = stays & (by_hand | own) & ~whose_file_is_there(old, stays & own, loaded)
    stays[yielding] = ~given_again(old.table.filter(yielding), loaded)

    origin = replace(loaded.origin, split=loaded.origin.split or (old.splitting or {}).get("split", "auto"))
    taken = ids_in(old.table.filter(stays & ~own)) | row_ids_in(old.table.filter(stays & own))
    fresh = split(with_free_ids(loaded, taken), str(origin.split))
    source = fresh.table
    if (stays & own).any():
        source = _in_order_of_files(_joined(source, old.table.filter(stays & own)))

    others = np.flatnonzero(stays & ~own)
    before, after = np.split(others, [np.searchsorted(others, own.argmax() if own.any() else len(old))])
    table = _joined(old.table.take(before), source, old.table.take(after))
    sources = old.sources.take(before) + Sources.of(origin, len(source)) + old.sources.take(after)

    if not own.any():
        warn_of_copies(old.table, fresh.table)
    if stays.any() and (old.splitting or (stays & ~by_hand).any()):
        warn_of_mixing(old, fresh)
    return Corpus(table, fresh.splitting, sources), source


def _joined(*tables: pa.Table) -> pa.Table:
    """A column goes with the last passage that had it."""
    filled = [without_empty_columns(table) for table in tables if len(table)]
    return joined(*filled) if len(filled) > 1 else next(table for table in tables if len(table))


def _in_order_of_files(passages: pa.Table) -> pa.Table:
    keys = list(map(place_in_folder, passages["doc_id"].to_pylist(), files_held(passages)))
    return passages.take(sorted(range(len(keys)), key=keys.__getitem__))
