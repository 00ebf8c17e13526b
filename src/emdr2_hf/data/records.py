"""Any source as a stream of records, each with its place for error messages. A file is judged by its content."""

import os
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from datasets import Dataset

from emdr2_hf._files import StrPath
from emdr2_hf._words import counted
from emdr2_hf.data import documents, limits
from emdr2_hf.data.binary_files import read_parquet, read_workbook
from emdr2_hf.data.columns import Columns, require_distinct
from emdr2_hf.data.dataset_sources import is_saved_dataset, open_dataset
from emdr2_hf.data.delimited import read_delimited
from emdr2_hf.data.grids import NoHeaderError
from emdr2_hf.data.json_files import is_json, read_json_rows
from emdr2_hf.data.text_files import TextFile, blocks, open_bytes
from emdr2_hf.errors import InputError, warn
from emdr2_hf.internals import row_order

Source: TypeAlias = StrPath | Dataset | Iterable[Any]
Record = tuple[str, dict[str, Any]]
_Rows = Iterator[tuple[str, Any]]

_BINARY_READERS = {b"PAR1": read_parquet, b"PK\x03\x04": read_workbook}
_TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".xlsx")


def describe(source: Source) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "the given rows"


def with_split(source: Source, split: str | None) -> Source:
    if split is None:
        return source
    if not isinstance(source, str | os.PathLike) or Path(source).is_file():
        raise InputError("split chooses a part of a Hub data set or of a saved DatasetDict.")
    return f"{os.fspath(source)}:{split}"


def read_records(source: Source, columns: Columns | None = None) -> Iterator[Record]:
    columns = columns or Columns({})
    for place, row in _rows(source, columns):
        row = {columns.main: row} if isinstance(row, str) else row
        if not isinstance(row, Mapping):
            raise InputError(f"{place}: expected named fields or a string, not {row!r:.60}.")
        named = columns.named(place, row)
        if not isinstance(source, str | os.PathLike):  # pandas and numpy give arrays for lists
            limits.size_of(place, named)  # which refuses what is nested too deeply to convert
            named = _without_arrays(named)
        limits.require_row_size(place, limits.size_of(place, named))
        yield place, named


def _rows(source: Source, columns: Columns) -> _Rows:
    prefix = ""
    if isinstance(source, str | os.PathLike):
        if not os.fspath(source) or len(os.fspath(source)) > 1000 or "\n" in os.fspath(source):
            raise InputError(f"{source!r:.60} is not the name of a file. Give texts as a list, even if there is one.")
        if (path := Path(source).expanduser()).is_file():
            return _file(path, columns)
        if path.is_dir() and not is_saved_dataset(path):
            return _folder(path, columns)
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
    frame = (frame.reset_index(named) if named else frame).convert_dtypes(convert_string=False)
    return list(frame.astype(object).where(frame.notna(), None).to_dict("records"))


def _without_arrays(value: Any) -> Any:
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, dict):
        return {name: _without_arrays(item) for name, item in value.items()}
    return list(map(_without_arrays, value)) if isinstance(value, list) else value


@contextmanager
def _readable(path: Path) -> Iterator[None]:
    try:
        yield
    except (EOFError, OSError, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {error}") from None


def _file(path: Path, columns: Columns) -> _Rows:
    prose = columns.main == "text" and documents.is_document(path)
    with _readable(path):
        with open_bytes(path) as file:
            reader = _BINARY_READERS.get(file.read(4))
        if reader:
            with tempfile.TemporaryFile() if hasattr(file, "fileobj") else path.open("rb") as unpacked:
                if unpacked.writable():
                    unpacked.writelines(blocks(path))
                yield from reader(path, unpacked, columns)
            return
        if not prose or documents.suffix(path) == ".txt":
            text = TextFile(path)
            try:
                yield from read_json_rows(text, columns) if is_json(text) else read_delimited(text, columns, prose)
                return
            except NoHeaderError:
                if not prose:
                    raise
        yield str(path), documents.read_document(path, path.name)


def _folder(folder: Path, columns: Columns) -> _Rows:
    """Its documents; or, if it has none, its tables one after another. Hidden files are left out."""
    files = list(_visible(folder))
    wanted = [path for path in files if path.is_file() and documents.is_document(path) and columns.main == "text"]
    tables = [] if wanted else [path for path in files if path.is_file() and documents.suffix(path) in _TABLE_SUFFIXES]
    _report(folder, sorted(set(files) - {*wanted, *tables}), "of another kind than .txt, .md, .html or .pdf")
    for path in tables:
        yield from _file(path, columns)
    empty = []
    for path in wanted:
        with _readable(path):
            document = documents.read_document(path, path.relative_to(folder).as_posix())
        if document["text"]:
            yield str(path), document
        else:
            empty.append(path)
    _report(folder, empty, "with no text (a scan needs OCR first)")


def _visible(folder: Path) -> Iterator[Path]:
    with _readable(folder):
        entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    for entry in entries:
        yield from _visible(entry) if entry.is_dir() and not entry.is_symlink() else [entry]


def _report(folder: Path, skipped: list[Path], reason: str) -> None:
    if skipped:
        names = ", ".join(str(path.relative_to(folder)) for path in skipped[:5])
        entries = counted(len(skipped), "entry", "entries")
        warn(f"{folder}: skipped {entries} {reason}, such as {names}.")
