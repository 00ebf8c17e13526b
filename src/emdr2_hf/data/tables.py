"""Rows to Arrow tables, a batch at a time, so that a corpus never has to fit in memory."""

import functools
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
from datasets import Dataset
from datasets.table import InMemoryTable, MemoryMappedTable

from emdr2_hf.data.cells import TypedFloat, as_text
from emdr2_hf.errors import InputError

BATCH_ROWS = 5000


def as_dataset(table: pa.Table) -> Dataset:
    # Without a fingerprint, Dataset would read the whole table to make one.
    return Dataset(InMemoryTable(table.replace_schema_metadata(None)), fingerprint=uuid.uuid4().hex)


@contextmanager
def no_progress_bars() -> Iterator[None]:
    """Silence the bars of `datasets`, which it shows even for no work."""
    shown = not datasets.are_progress_bars_disabled()
    if shown:
        datasets.disable_progress_bars()
    try:
        yield
    finally:
        if shown:
            datasets.enable_progress_bars()


def build_dataset(name: str, rows: Iterable[dict[str, Any]]) -> Dataset:
    """A dataset with every column that any row has. Beyond one batch of rows it is mapped from a temporary file."""
    return join_tables(name, _batches(name, iter(rows)))


def join_tables(name: str, batches: Iterator[pa.Table]) -> Dataset:
    first = next(batches, None)
    if first is None:
        raise InputError(f"No rows found in {name}.")
    try:
        if (second := next(batches, None)) is None:
            return as_dataset(first)
        # A later batch may bring a new column or a wider type, so the schema is known only at the end.
        parts = [_spill([batch], batch.schema) for batch in chain([first, second], batches)]
        schema = pa.unify_schemas([read_table(part).schema for part in parts], promote_options="permissive")
        path = _spill(_widened(parts, schema), schema)
        for part in parts:
            part.unlink()
    except pa.ArrowException as error:
        raise InputError(f"{name}: a column holds values that cannot be stored together ({error}).") from None
    return Dataset(MemoryMappedTable.from_file(str(path)), fingerprint=uuid.uuid4().hex)


def read_table(path: Path) -> pa.Table:
    """Memory-map an Arrow stream file."""
    with pa.memory_map(str(path)) as file:
        return pa.ipc.open_stream(file).read_all()


def write_tables(path: Path, tables: Iterable[pa.Table], schema: pa.Schema) -> None:
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_stream(file, schema) as writer:
        for table in tables:
            writer.write_table(table)


def _batches(name: str, rows: Iterator[dict[str, Any]]) -> Iterator[pa.Table]:
    while batch := list(islice(rows, BATCH_ROWS)):
        columns = {}
        for column in dict.fromkeys(key for row in batch for key in row):
            try:
                columns[column] = _array([row.get(column) for row in batch])
            except (pa.ArrowException, OverflowError, UnicodeError) as error:
                raise InputError(f"{name}: the values of column {column!r} are not of one type ({error}).") from None
        yield pa.table(columns)


def _array(values: list[Any]) -> pa.Array:
    """A column that mixes text and numbers, as JSON may, holds them all as typed."""
    kinds = set(map(type, values)) - {type(None)}
    if len(kinds) > 1 and str in kinds and kinds <= {str, int, float, TypedFloat}:
        values = [None if value is None or value != value else as_text("", "", value) for value in values]
    return pa.array(values)


def _widened(parts: list[Path], schema: pa.Schema) -> Iterator[pa.Table]:
    for part in parts:
        yield pa.concat_tables([schema.empty_table(), read_table(part)], promote_options="permissive")


def _spill(tables: Iterable[pa.Table], schema: pa.Schema) -> Path:
    path = Path(_scratch().name) / f"{uuid.uuid4().hex}.arrow"
    write_tables(path, tables, schema)
    return path


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="emdr2-", ignore_cleanup_errors=True)
