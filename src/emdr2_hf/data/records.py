"""Any source as a stream of records, each with its place for error messages."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from datasets import Dataset

from emdr2_hf._files import StrPath
from emdr2_hf.data import limits
from emdr2_hf.data.columns import Columns, require_distinct
from emdr2_hf.data.dataset_sources import is_saved_dataset, open_dataset
from emdr2_hf.data.documents.readers import Document, readable_suffixes, suffix
from emdr2_hf.data.files import Rows, file_rows
from emdr2_hf.data.folders import table_rows
from emdr2_hf.errors import InputError
from emdr2_hf.internals import row_order

Source: TypeAlias = StrPath | Dataset | Iterable[Any]
Record = tuple[str, dict[str, Any]]


def describe(source: Source) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "the given rows"


def is_folder(source: Source) -> bool:
    """Whether it is a folder of files."""
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        return False
    path = Path(source).expanduser()
    return os.path.isdir(path) and not is_saved_dataset(path)  # noqa: PTH112, which would raise for a long text


def with_split(source: Source, split: str | None) -> Source:
    if split is None:
        return source
    if not isinstance(source, str | os.PathLike) or Path(source).is_file():
        raise InputError("split chooses a part of a Hub data set or of a saved DatasetDict.")
    return f"{os.fspath(source)}:{split}"


def read_records(source: Source, columns: Columns | None = None) -> Iterator[Record]:
    columns = columns or Columns({})
    return named_records(_rows(source, columns), columns, in_memory=not isinstance(source, str | os.PathLike))


def named_records(rows: Rows, columns: Columns, in_memory: bool = False) -> Iterator[Record]:
    """The rows with our names for their columns."""
    for place, row in rows:
        row = {columns.main: row} if isinstance(row, str) else row
        if not isinstance(row, Mapping):
            raise InputError(f"{place}: expected named fields or a string, not {row!r:.60}.")
        named = row if isinstance(row, Document) else columns.named(place, row)
        if in_memory:  # pandas and numpy give arrays for lists
            limits.size_of(place, named)  # which refuses what is nested too deeply to convert
            named = _without_arrays(named)
        limits.require_row_size(place, limits.size_of(place, named))
        yield place, named


def _rows(source: Source, columns: Columns) -> Rows:
    prefix = ""
    if isinstance(source, str | os.PathLike):
        if not os.fspath(source) or len(os.fspath(source)) > 1000 or "\n" in os.fspath(source):
            raise InputError(f"{source!r:.60} is not the name of a file. Give texts as a list, even if there is one.")
        readers = readable_suffixes() if columns.main == "text" else {}
        if (path := Path(source).expanduser()).is_file():
            return file_rows(path, columns, readers.get(suffix(path)))
        if is_folder(path):
            return table_rows(path, columns)
        if path.exists() and not path.is_dir():
            raise InputError(f"{path} is a pipe or a device. Save its content to a file first.")
        prefix, source = f"{os.fspath(source)}, ", open_dataset(os.path.expanduser(source))  # noqa: PTH111
    if isinstance(source, Mapping | bytes) or not isinstance(source, Iterable):
        raise InputError(
            f"Expected a file name, a Dataset, a DataFrame or a list of rows, not a {type(source).__name__}."
        )
    if hasattr(source, "to_records"):
        source = _frame_rows(source)
    if isinstance(source, Dataset):
        source = Dataset(source.data, indices_table=row_order(source), fingerprint="plain")  # no format, and no index
    return ((f"{prefix}row {number}", row) for number, row in enumerate(source, 1))


def _frame_rows(frame: Any) -> list[dict[str, Any]]:
    """A DataFrame has NaN in empty cells, which turns whole numbers into floats. A named index is a column."""
    require_distinct("the given rows", list(map(str, frame.columns)))
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(named) if named else frame.copy()
    for name, column in list(frame.items()):
        if not any(isinstance(value, str) for value in column):  # pandas would refuse broken text, but name no row
            frame[name] = column.convert_dtypes()
    return list(frame.astype(object).where(frame.notna(), None).to_dict("records"))


def _without_arrays(value: Any) -> Any:
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, dict):
        return {name: _without_arrays(item) for name, item in value.items()}
    return list(map(_without_arrays, value)) if isinstance(value, list) else value
