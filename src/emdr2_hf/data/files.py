"""The rows of one file. A table is judged by its content, and a document by its suffix."""

import re
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from emdr2_hf.data.binary_files import read_feedback, read_parquet, read_workbook
from emdr2_hf.data.columns import Columns
from emdr2_hf.data.delimited import read_delimited
from emdr2_hf.data.documents.readers import is_spreadsheet, read_document, suffix
from emdr2_hf.data.grids import NoHeaderError
from emdr2_hf.data.json_files import is_json, read_json_rows
from emdr2_hf.data.text_files import TextFile, blocks, open_bytes
from emdr2_hf.errors import InputError, readable

Rows = Iterator[tuple[str, Any]]
_NAMED_FOR_QUESTIONS = re.compile(r"(?i)(?<![a-z])(?<!asked.)(questions|train|dev|test|eval)(?![a-z])")
_BINARY_READERS = {b"PAR1": read_parquet, b"PK\x03\x04": read_workbook, b"SQLi": read_feedback}


def file_rows(path: Path, columns: Columns, reader: str | None = None) -> Rows:
    """With the name of a `reader` it is one document, unless it is a text or a spreadsheet that holds a table."""
    if reader is None or suffix(path) == ".txt" or is_spreadsheet(reader):
        try:
            with readable(path):
                yield from _table_rows(path, columns, may_be_prose=suffix(path) == ".txt" and reader is not None)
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


def _table_rows(path: Path, columns: Columns, may_be_prose: bool) -> Rows:
    with open_bytes(path) as file:
        reader = _BINARY_READERS.get(file.read(4))
    if reader:
        with tempfile.TemporaryFile() if hasattr(file, "fileobj") else path.open("rb") as unpacked:
            if unpacked.writable():
                unpacked.writelines(blocks(path))
            yield from reader(path, unpacked, columns)
    elif is_json(text := TextFile(path), may_be_prose):
        yield from read_json_rows(text, columns)
    else:
        yield from read_delimited(text, columns, may_be_prose)
