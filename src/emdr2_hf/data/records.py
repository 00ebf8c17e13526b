"""Any source as a stream of records, each with its place for error messages."""

import json
import os
import re
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, TypeAlias

import datasets
import numpy as np
import pyarrow as pa
from datasets import Dataset
from pyarrow import parquet

from emdr2_hf.core.errors import InputError, readable
from emdr2_hf.core.internals import row_order
from emdr2_hf.core.validation import require_known
from emdr2_hf.data.account import Account, Why, against_any_reading, printable
from emdr2_hf.data.documents.readers import Document, is_spreadsheet, read_document, readable_suffixes, suffix
from emdr2_hf.data.feedback import FeedbackFile
from emdr2_hf.data.tables.cells import Columns, NoHeaderError, TypedFloat, require_distinct
from emdr2_hf.data.tables.delimited import read_delimited
from emdr2_hf.data.text_files import (
    ROW_CHARACTERS,
    TextFile,
    blocks,
    open_bytes,
    require_row_size,
    require_unpacked_size,
    size_of,
    too_deep,
)
from emdr2_hf.storage.files import StrPath

Source: TypeAlias = StrPath | Dataset | Iterable[Any]
Rows = Iterator[tuple[str, Any]]  # as the source has them, each after its place
Record = tuple[str, dict[str, Any]]  # a place, and a row with our names for its columns

# JSON Lines, JSON lists and SQuAD's layout, read a value at a time by the standard library's decoder. Streaming parsers
# such as ijson give no line numbers, refuse the NaN that Python writes, and do not keep a number's spelling.


_BLOCK = 2**20
_VISIBLE = re.compile(r"[^\s\ufeff]")
_BEGINNING = re.compile(r'\s*(?:\{\s*(?:["\'}]|$)|\[\s*(?:[\[{"\]]|$))')
_BEGINNING_OF_ROWS = re.compile(r'\s*(?:\[\s*)?\{\s*"|\s*\[\s*"(?:[^"\\]|\\.)*(?:"\s*(?:,\s*"|\]\s*$)|$)')


def _is_json(file: TextFile, may_be_prose: bool) -> bool:
    beginning = _BEGINNING_OF_ROWS if may_be_prose else _BEGINNING
    return beginning.match(file.read(4096)) is not None


def _read_json_rows(file: TextFile, columns: Columns) -> Rows:
    with file.open() as opened:
        stream = _JsonStream(opened, str(file.path))
        for character in iter(stream.peek, ""):
            values = _list_items(stream) if character == "[" else [stream.value()]
            for place, value in values:
                yield from _unwrapped(place, value, columns)


def _list_items(stream: "_JsonStream") -> Rows:
    stream.take("[")
    number = 0
    while stream.peek() != "]":
        if number:
            stream.take(",")
        place, value = stream.value()
        number += 1
        yield f"{place}, item {number}", value
    stream.take("]")


def _unwrapped(place: str, value: Any, columns: Columns) -> Rows:
    """The rows of `{"data": [...]}`. For SQuAD, these are its paragraphs: `title`, `context` and `qas`."""
    rows = value.get("data", value.get("Data")) if isinstance(value, dict) else None
    if not isinstance(rows, list) or columns.has_main(value):
        yield place, value
        return
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict) or "paragraphs" not in row:
            yield f"{place}, item {number}", row
            continue
        try:
            for index, paragraph in enumerate(row["paragraphs"], 1):
                flat = {"title": row.get("title"), "context": paragraph["context"], "qas": list(paragraph["qas"])}
                yield f"{place}, article {number}, paragraph {index}", flat
        except (KeyError, TypeError) as error:
            raise InputError(f"{place}, article {number}: not in SQuAD's layout ({error!r}).") from None


class _JsonStream:
    """JSON values from a file, of which only the present block is held."""

    def __init__(self, file: IO[str], name: str) -> None:
        self._file = file
        self._name = name
        self._text = ""
        self._position = 0
        self._line = 1
        self._decoder = json.JSONDecoder(parse_float=TypedFloat, object_pairs_hook=self._object)

    @property
    def _place(self) -> str:
        return f"{self._name}, line {self._line}"

    def peek(self) -> str:
        """The next character that is not white space; "" at the end."""
        while True:
            found = _VISIBLE.search(self._text, self._position)
            if found:
                self._advance(found.start())
                return found[0]
            self._advance(len(self._text))
            if not self._read_more():
                return ""

    def take(self, character: str) -> None:
        if self.peek() != character:
            raise InputError(f"{self._place}: not valid JSON (expected {character!r}, or the list is cut off).")
        self._position += 1

    def value(self) -> tuple[str, Any]:
        self.peek()
        place = self._place
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                line = self._line + self._text.count("\n", self._position, error.pos)
                ran_out = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if ran_out and self._read_more():
                    continue
                where = f", at line {line}" if line != self._line else ""
                raise InputError(f"{place}: not valid JSON ({error.msg.removesuffix(' at')}{where}).") from None
            except RecursionError:
                raise too_deep(place) from None
            except InputError:
                raise
            except ValueError as error:
                raise InputError(f"{place}: unusable JSON ({error}).") from None
            self._advance(end)
            return place, value

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        row = dict(pairs)
        if len(row) < len(pairs):
            require_distinct(self._place, [name for name, _ in pairs])
        return row

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        held = len(self._text) - self._position
        require_row_size(self._place, held)
        more = self._file.read(max(_BLOCK, min(held, ROW_CHARACTERS + 1 - held)))
        self._text = self._text[self._position :] + more
        self._position = 0
        return bool(more)


# Parquet files, Excel workbooks and feedback files.


def _read_parquet(path: Path, file: IO[bytes], columns: Columns) -> Rows:
    try:
        metadata = parquet.read_metadata(file)
        require_unpacked_size(path, sum(metadata.row_group(n).total_byte_size for n in range(metadata.num_row_groups)))
        schema = metadata.schema.to_arrow_schema()
        number = 0
        size = 0
        require_distinct(str(path), schema.names)
        # As dictionaries, repeated texts take their full size only a few rows at a time.
        texts = [field.name for field in schema if field.type in (pa.string(), pa.large_string())]
        table = parquet.ParquetFile(file, read_dictionary=texts, buffer_size=2**20, pre_buffer=False)
        for batch in table.iter_batches(1024, use_threads=False):
            for row in (row for start in range(0, len(batch), 16) for row in batch.slice(start, 16).to_pylist()):
                number += 1
                place = f"{path}, row {number}"
                size += size_of(place, row)
                require_unpacked_size(path, size)
                yield place, row
    except pa.ArrowException as error:
        raise InputError(f"{path} is a damaged or cut-off Parquet file: {error}") from None


def _read_feedback(path: Path, file: IO[bytes], columns: Columns) -> Rows:
    """The reviewed questions of a feedback file. What only askers have said is never read."""
    reviews = FeedbackFile(path).reviews()
    if columns.main != "question":
        raise InputError(f"{path} is a feedback file, which holds questions and no passages.")
    if not reviews:
        raise InputError(f"{path} has no reviewed questions yet. Review some with `emdr2 review`.")
    return ((f"{path}, review {number}", review.as_question()) for number, review in enumerate(reviews, 1))


def _read_workbook(path: Path, file: IO[bytes], columns: Columns) -> Rows:
    from emdr2_hf.data.tables.workbooks import workbook_rows  # openpyxl takes a while to import

    return workbook_rows(path, file, columns)


# The rows of one file. A table is judged by its content, and a document by its suffix.


_NAMED_FOR_QUESTIONS = re.compile(r"(?i)(?<![a-z])(?<!asked.)(questions|train|dev|test|eval)(?![a-z])")
_BINARY_READERS = {b"PAR1": _read_parquet, b"PK\x03\x04": _read_workbook, b"SQLi": _read_feedback}


def file_rows(path: Path, columns: Columns, reader: str | None = None) -> Rows:
    """With the name of a `reader` it is one document, unless it is a text or a spreadsheet that holds a table."""
    if reader is None or suffix(path) == ".txt" or is_spreadsheet(reader):
        try:
            with readable(path):
                yield from _rows_by_content(path, columns, may_be_prose=suffix(path) == ".txt" and reader is not None)
            return
        except NoHeaderError:
            if reader is None or (is_spreadsheet(reader) and (columns.main_is_named or holds_questions(path))):
                raise
    yield str(path), read_document(path, path.name, reader)


def holds_questions(path: Path) -> bool:
    """Whether a spreadsheet is for training or testing, by its name and its header. Others may be lists of FAQs."""
    if not _NAMED_FOR_QUESTIONS.search(path.name):
        return False
    try:
        with warnings.catch_warnings(action="ignore"):
            return next(file_rows(path, Columns({"question": ("questions", "query")})), None) is not None
    except InputError:
        return False


def _rows_by_content(path: Path, columns: Columns, may_be_prose: bool) -> Rows:
    with open_bytes(path) as file:
        reader = _BINARY_READERS.get(file.read(4))
        is_compressed = hasattr(file, "fileobj")
    if reader:
        with tempfile.TemporaryFile() if is_compressed else path.open("rb") as unpacked:
            if is_compressed:
                unpacked.writelines(blocks(path))
            yield from reader(path, unpacked, columns)
        return
    text = TextFile(path)
    if _is_json(text, may_be_prose):
        yield from _read_json_rows(text, columns)
    else:
        yield from read_delimited(text, columns, may_be_prose)


# The files of a folder, at any depth.


TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".xlsx", ".xlsm")
WHOLE_FOLDER = Path()


def files_in(
    root: Path, against: Callable[[Path], Why | None], account: Account, part: Path = WHOLE_FOLDER
) -> dict[str, Path]:
    """By their names, in order. `against` says why to leave an entry out, and `part` is the only one to look in."""

    def walk(name: Path) -> Iterator[tuple[str, Path]]:
        path = root / name
        try:
            with readable(path):
                why = None if name == WHOLE_FOLDER else against(name)
                if why:
                    account.left_out[entry_name(name)] = why
                elif path.is_file():
                    yield entry_name(name), path
                elif path.is_dir():
                    for child in sorted(os.listdir(path), key=os.path.normcase):  # noqa: PTH208
                        entry = name / child
                        if part == WHOLE_FOLDER or entry.is_relative_to(part) or part.is_relative_to(entry):
                            yield from walk(entry)
                else:
                    raise InputError(f"{path} is a broken link, a pipe or a device.")
        except InputError as error:
            account.fail(entry_name(name), error)

    return dict(walk(WHOLE_FOLDER))


def _folder_rows(folder: Path, columns: Columns) -> Rows:
    """The rows of every table in a folder, such as one of questions. Any fault is an error."""
    account = Account(str(folder))
    files = files_in(folder, lambda name: against_any_reading(folder / name), account)
    tables = {name: path for name, path in files.items() if suffix(path) in TABLE_SUFFIXES}
    account.left_out |= {name: Why.NO_READER for name in files if name not in tables}
    account.require_all_readable()
    account.report()
    for path in tables.values():
        yield from file_rows(path, columns)


def entry_name(relative: Path) -> str:
    """What passages and accounts call an entry of a folder."""
    return printable(relative.as_posix())


# Saved `datasets` folders and data sets on the Hub. After the name may come `:split` or `:config:split`.


_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[\w.\[\]%+-]+){0,2}|\w[\w-]*(:[\w.\[\]%+-]+){1,2}")
_FILE_NAME = re.compile(
    r"(?i)\.([ct]sv|jsonl?|parquet|xls[xm]?|txt|mdx?|rst|html?|pdf|docx|pptx|odt|ipynb|epub|eml|gz|arrow|db)$"
)


def _is_saved_dataset(path: Path) -> bool:
    has_splits = (path / "dataset_dict.json").is_file()
    return has_splits or ((path / "state.json").is_file() and (path / "dataset_info.json").is_file())


def is_on_the_hub(source: str) -> bool:
    """Whether it looks like the name of a data set there, and not like a mistyped path."""
    name = source.partition(":")[0]
    return bool(_HUB_NAME.fullmatch(source)) and not (_FILE_NAME.search(name) or Path(name.partition("/")[0]).exists())


def _open_dataset(source: str) -> datasets.Dataset:
    """For a source that is no file, and no folder of files."""
    folder, _, split = (source, "", "") if Path(source).exists() else source.rpartition(":")
    if folder and _is_saved_dataset(Path(folder)):
        try:
            return _chosen_split(source, datasets.load_from_disk(folder), split)
        except InputError:
            raise
        except (OSError, ValueError, KeyError) as error:
            raise InputError(f"{folder} is a damaged data set: {error}") from None
    if not is_on_the_hub(source):
        raise InputError(f"{source}: no such file or folder.")
    name, *rest = source.split(":")
    try:
        loaded = datasets.load_dataset(name, *rest[:-1], split=rest[-1] if rest else None)
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise InputError(f"{source}: no such file or folder, and it does not load from the Hub: {error}") from None
    return _chosen_split(source, loaded, "")


def _chosen_split(source: str, loaded: Any, split: str) -> datasets.Dataset:
    if not isinstance(loaded, datasets.DatasetDict):
        if split:
            raise InputError(f"{source}: this data set has no splits.")
        return loaded
    if not split and len(loaded) > 1:
        raise InputError(f"{source} has the splits {', '.join(loaded)}. Name one, as in {source}:{next(iter(loaded))}.")
    split = split or next(iter(loaded))
    require_known("split", split, loaded)
    return loaded[split]


# Telling the kinds of source apart, and giving their columns our names.


def describe(source: Source) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "the given rows"


def is_folder(source: Source) -> bool:
    """Whether it is a folder of files."""
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        return False
    path = Path(source).expanduser()
    return os.path.isdir(path) and not _is_saved_dataset(path)  # noqa: PTH112, which would raise for a long text


def with_split(source: Source, split: str | None) -> Source:
    if split is None:
        return source
    if not isinstance(source, str | os.PathLike) or Path(source).is_file():
        raise InputError("split chooses a part of a Hub data set or of a saved DatasetDict.")
    return f"{os.fspath(source)}:{split}"


def read_records(source: Source, columns: Columns | None = None) -> Iterator[Record]:
    columns = columns or Columns({})
    return named_records(_source_rows(source, columns), columns, in_memory=not isinstance(source, str | os.PathLike))


def named_records(rows: Rows, columns: Columns, in_memory: bool = False) -> Iterator[Record]:
    """The rows with our names for their columns."""
    for place, row in rows:
        row = {columns.main: row} if isinstance(row, str) else row
        if not isinstance(row, Mapping):
            raise InputError(f"{place}: expected named fields or a string, not {row!r:.60}.")
        named = row if isinstance(row, Document) else columns.named(place, row)
        if in_memory:  # pandas and numpy give arrays for lists
            size_of(place, named)  # which refuses what is nested too deeply to convert
            named = _without_arrays(named)
        require_row_size(place, size_of(place, named))
        yield place, named


def _source_rows(source: Source, columns: Columns) -> Rows:
    prefix = ""
    if isinstance(source, str | os.PathLike):
        if not os.fspath(source) or len(os.fspath(source)) > 1000 or "\n" in os.fspath(source):
            raise InputError(f"{source!r:.60} is not the name of a file. Give texts as a list, even if there is one.")
        readers = readable_suffixes() if columns.main == "text" else {}
        path = Path(source).expanduser()
        if path.is_file():
            return file_rows(path, columns, readers.get(suffix(path)))
        if is_folder(path):
            return _folder_rows(path, columns)
        if path.exists() and not path.is_dir():
            raise InputError(f"{path} is a pipe or a device. Save its content to a file first.")
        prefix = f"{os.fspath(source)}, "
        source = _open_dataset(os.path.expanduser(source))  # noqa: PTH111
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
