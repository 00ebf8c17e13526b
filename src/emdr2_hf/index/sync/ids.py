"""Ids for a source's passages that no other source's have."""

from itertools import count
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from emdr2_hf.data.folders import name_of
from emdr2_hf.data.passages import Loaded
from emdr2_hf.data.tables import rows_of
from emdr2_hf.errors import InputError
from emdr2_hf.index.sync.changes import document_of


def ids_in(passages: pa.Table) -> set[str]:
    """Those of the passages and of their documents."""
    return {key for row in rows_of(passages, ["id", "doc_id"]) for key in row.values() if key}


def row_ids_in(passages: pa.Table) -> set[str]:
    """Those of the passages and of the rows that they were cut from. Two tables of a folder may share a `doc_id`."""
    ids = passages["id"].to_pylist()
    return {*ids, *pc.replace_substring_regex(passages["id"], r"#\d+$", "").unique().to_pylist()}


def given_again(held: pa.Table, loaded: Loaded) -> np.ndarray:
    """A mask of the `held` passages whose documents the source has too. A row's number counts only with its text."""
    rows = zip(rows_of(loaded.table, ["id", "doc_id", "text"]), loaded.numbered, strict=True)
    texts = {document_of(row): row["text"] if numbered else "" for row, numbered in rows}
    again = []
    for row in rows_of(held, ["id", "doc_id", "text"]):
        name = document_of(row)
        again.append(name in texts and (not texts[name] or row["text"] in texts[name]))
    return np.array(again, bool)


def with_free_ids(loaded: Loaded, taken: set[str]) -> pa.Table:
    """Where an id is `taken`, a row gets the lowest free number, and a file's id gets its folder's name in front."""
    table = loaded.table
    own = ids_in(table) if taken else set()
    if taken.isdisjoint(own):
        return table
    numbers = (key for key in map(str, count(loaded.origin.first_id)) if key not in taken and key not in own)
    new_ids = {}
    for row, numbered in zip(rows_of(table, ["id", "doc_id", "file"]), loaded.numbered, strict=True):
        if row["id"] in taken and numbered:
            new_ids[row["id"]] = next(numbers)
        elif row["id"] in taken and row["id"] == row.get("file"):
            new_ids[row["id"]] = _qualified(row["id"], loaded, taken)
        elif clash := next((key for key in (row["id"], document_of(row)) if key in taken), None):
            raise _clash(clash, loaded)
    for name in {"id", "doc_id"} & {*table.column_names}:
        values = [new_ids.get(key, key) for key in table[name].to_pylist()]
        table = table.set_column(table.column_names.index(name), name, pa.array(values, pa.string()))
    return table


def _qualified(name: str, loaded: Loaded, taken: set[str]) -> str:
    """As in "wiki/README.md", or "wiki-2/README.md" if that is taken too. One folder's name gives no path away."""
    if loaded.origin.path is None:
        raise _clash(name, loaded)
    folder = (loaded.origin.path if loaded.account else loaded.origin.path.parent).name
    own = set(loaded.account.documents) if loaded.account else set()
    candidates = (name_of(Path(folder if number == 1 else f"{folder}-{number}", name)) for number in count(1))
    return next(key for key in candidates if key not in taken and key not in own)


def _clash(key: str, loaded: Loaded) -> InputError:
    return InputError(
        f"The id {key!r} in {loaded.origin.place or 'the given rows'} belongs to a passage from elsewhere. "
        "Give the rows other ids, or if they replace that source, remove its passages first. Nothing was changed."
    )
