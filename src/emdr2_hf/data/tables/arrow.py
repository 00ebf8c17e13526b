"""Rows to Arrow tables, a batch at a time, so that a corpus never has to fit in memory."""

import functools
import json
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

from emdr2_hf.core.errors import InputError
from emdr2_hf.data.tables.cells import TypedFloat, as_text

BATCH_ROWS = 5000
_TEXTS = pa.list_(pa.string())
_WRITTEN_BY_US = {"links", "rows", "page", "slide", "doc_position", "doc_start", "doc_end"}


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


def build_dataset(name: str, rows: Iterable[dict[str, Any]], mixed: bool = False) -> Dataset:
    """A dataset with every column that any row has. Beyond one batch of rows it is mapped from a temporary file.

    `mixed` rows come from several files, which need not agree on a column's type. It is then held as text.
    """
    tables = (rows_table(name, batch, mixed) for batch in batched(rows, BATCH_ROWS))
    return join_tables(name, tables)


def join_tables(name: str, batches: Iterator[pa.Table]) -> Dataset:
    first = next(batches, None)
    if first is None:
        raise InputError(f"No rows found in {name}.")
    try:
        second = next(batches, None)
        if second is None:
            return as_dataset(first)
        # A later batch may bring a new column or a wider type, so the schema is known only at the end.
        parts = [_spill([batch], batch.schema) for batch in chain([first, second], batches)]
        schema = concatenated([read_table(part).schema.empty_table() for part in parts]).schema
        path = _spill((concatenated([schema.empty_table(), read_table(part)]) for part in parts), schema)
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
    """Empty chunks are left out, since each would cost a reader memory, and time in every slice."""
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_stream(file, schema) as writer:
        for table in tables:
            for batch in filter(len, table.to_batches()):
                writer.write_batch(batch)


def rows_table(name: str, rows: list[dict[str, Any]], mixed: bool = False) -> pa.Table:
    columns = {}
    for column in dict.fromkeys(key for row in rows for key in row):
        values = [row.get(column) for row in rows]
        try:
            columns[column] = _array(values)
        except (pa.ArrowException, OverflowError, UnicodeError, TypeError) as error:
            if not mixed:
                raise InputError(f"{name}: the values of column {column!r} are not of one type ({error}).") from None
            columns[column] = _text_array(values, as_lists=any(isinstance(value, list) for value in values))
    return pa.table(columns)


def batched(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    rest = iter(items)
    return iter(lambda: list(islice(rest, size)), [])


def rows_of(table: pa.Table, names: list[str]) -> Iterator[dict[str, Any]]:
    """With those of the columns that the table has."""
    present = table.select([name for name in names if name in table.column_names])
    return (row for batch in present.to_batches(BATCH_ROWS) for row in batch.to_pylist())


def without_empty_columns(table: pa.Table) -> pa.Table:
    return table.select([name for name in table.column_names if table[name].null_count < len(table)])


def concatenated(tables: list[pa.Table]) -> pa.Table:
    """With every column that any of them has.

    One on whose type they disagree is held as text. A text becomes a list where the others have lists of texts.
    """
    for name in {name for table in tables for name in table.column_names} - _WRITTEN_BY_US:
        if not _have_a_common_type(tables, name):
            tables = [_with_text_column(table, name) for table in tables]
    listed = {field.name for table in tables for field in table.schema if field.type == _TEXTS}

    def promoted(table: pa.Table) -> pa.Table:
        for number, field in enumerate(table.schema):
            if field.name in listed and field.type == pa.string():
                values = [text if text is None else [text] for text in table[number].to_pylist()]
                table = table.set_column(number, field.name, pa.array(values, _TEXTS))
        return table

    return pa.concat_tables(map(promoted, tables), promote_options="permissive")


def _have_a_common_type(tables: list[pa.Table], name: str) -> bool:
    schemas = [table.select([name]).schema for table in tables if name in table.column_names]
    try:
        pa.unify_schemas(schemas, promote_options="permissive")
    except pa.ArrowException:
        return False
    return True


def _with_text_column(table: pa.Table, name: str) -> pa.Table:
    if name not in table.column_names or table[name].type in (pa.string(), _TEXTS):
        return table
    texts = _text_array(table[name].to_pylist(), as_lists=pa.types.is_list(table[name].type))
    return table.set_column(table.column_names.index(name), name, texts)


def _text_array(values: list[Any], as_lists: bool) -> pa.Array:
    if not as_lists:
        return pa.array(map(_text, values), pa.string())
    lists = [value if value is None or isinstance(value, list) else [value] for value in values]
    return pa.array([items and list(map(_text, items)) for items in lists], _TEXTS)


def _text(value: Any) -> str | None:
    if value is None:
        return None
    text = json.dumps(value, default=str, ensure_ascii=False) if isinstance(value, bool | dict | list) else str(value)
    return text.encode(errors="backslashreplace").decode()


def _array(values: list[Any]) -> pa.Array:
    """A column that mixes text and numbers, as JSON may, holds them all as typed. Among lists, a text is one too."""
    kinds = set(map(type, values)) - {type(None)}
    if len(kinds) > 1 and str in kinds and kinds <= {str, int, float, TypedFloat, bool}:
        values = [str(value).lower() if isinstance(value, bool) else value for value in values]
        values = [None if value is None or value != value else _as_typed(value) for value in values]
    elif kinds == {str, list}:
        values = [[value] if isinstance(value, str) else value for value in values]
    return pa.array(values)


def _as_typed(value: str | float) -> str:
    return value if isinstance(value, str) else as_text("", "", value)


def _spill(tables: Iterable[pa.Table], schema: pa.Schema) -> Path:
    path = Path(_scratch().name) / f"{uuid.uuid4().hex}.arrow"
    write_tables(path, tables, schema)
    return path


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="emdr2-", ignore_cleanup_errors=True)
