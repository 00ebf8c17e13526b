"""The passages of a folder: the rows of its tables, and then its documents."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc

from emdr2_hf.data.account import Account, Why
from emdr2_hf.data.columns import Columns
from emdr2_hf.data.documents.readers import Document, is_spreadsheet, readable_suffixes, suffix
from emdr2_hf.data.files import file_rows, holds_questions
from emdr2_hf.data.folder_documents import DocumentFile, content_digests, read_documents, unchanged_names
from emdr2_hf.data.folders import TABLE_SUFFIXES
from emdr2_hf.data.grids import NoHeaderError
from emdr2_hf.data.passage_rows import PassageRows
from emdr2_hf.data.records import Record, named_records
from emdr2_hf.errors import InputError

_TABLE = "doc_table"  # the file of a row whose table has a `file` column of its own
_PAGE_SUFFIXES = (".md", ".markdown", ".mdx", ".rst", ".html", ".htm")
_PICTURE_SUFFIX = re.compile(r"\.(?i:png|jpe?g|gif|svg|webp)\b")
_PICTURE = re.compile(rf"(?<![\w%@.-])[\w%@.-]+{_PICTURE_SUFFIX.pattern}")
_SECRET = re.compile(
    r"(?i)pass(wd|word|phrase)|pwd|secret(?!ar)|credential|^authorization$|(api|access|private)[\W_]?key|token$"
)
_DESCRIBES_A_TEXT = re.compile(
    r"(?i)id|title|text|doc_id|file|url|source|section|topic|category|tags?|lang(uage)?|date|year|version|product|"
    r"team|department"
)


def folder_passages(
    files: dict[str, Path], rows: PassageRows, account: Account, known: Mapping[str, str]
) -> Iterator[Record]:
    """A table that turns out to be broken has given some rows by then: `account.unreadable` says whose to drop.

    A document gives none if its file has the digest that is `known` for it.
    """
    by_suffix = readable_suffixes()
    readers = {name: by_suffix[suffix(path)] for name, path in files.items() if suffix(path) in by_suffix}
    documents = {name for name, reader in readers.items() if not is_spreadsheet(reader)}
    tables = {name: path for name, path in files.items() if suffix(path) in TABLE_SUFFIXES and name not in documents}
    beside_documents = bool(documents)
    account.left_out |= {name: Why.NO_READER for name in files if name not in documents and name not in tables}
    for name, path in tables.items():
        try:
            yield from _table_passages(name, path, rows, account, beside_documents)
        except NoHeaderError:
            if name not in readers:
                account.left_out[name] = Why.NO_PASSAGES
            elif holds_questions(path):
                account.left_out[name] = Why.QUESTIONS
            else:
                documents.add(name)
        except InputError as error:
            account.fail(name, error)
    in_order = [DocumentFile(name, path, readers[name]) for name, path in files.items() if name in documents]
    yield from _documents(in_order, rows, account, known)
    account.left_out |= dict.fromkeys(_illustrations(files, account), Why.ILLUSTRATION)


def files_of(passages: pa.Table) -> pa.ChunkedArray:
    """The file of a folder that each passage came from, or null."""
    names = [name for name in (_TABLE, "file") if name in passages.column_names]
    columns = [passages[name] for name in names if passages[name].type == pa.string()]
    return pc.coalesce(*columns, pa.chunked_array([pa.nulls(len(passages), pa.string())]))


def _table_passages(
    name: str, path: Path, rows: PassageRows, account: Account, beside_documents: bool
) -> Iterator[Record]:
    found = file_rows(path, rows.columns)
    head = list(islice(found, 2))
    if why := _against_table(path, head, rows.columns, beside_documents):
        account.left_out[name] = why
        return
    for place, row in rows.of(named_records(chain(head, found), rows.columns)):
        kept = _searchable(row, rows.columns.origin("text"), account)
        yield place, kept | {_TABLE if "file" in kept else "file": name}
    account.tables.append(name)


def _against_table(path: Path, head: list[tuple[str, Any]], columns: Columns, beside_documents: bool) -> Why | None:
    """Judged by its first rows, as they stand in the file. Questions often have a column such as `context` too."""
    if not head:
        return Why.NO_TEXT
    place, first = head[0]
    if not isinstance(first, Mapping):
        return None if isinstance(first, str) and not beside_documents else Why.NO_PASSAGES
    if Columns({"question": ()}).has_main(first) and (beside_documents or not columns.has_main(first)):
        return Why.QUESTIONS
    if not columns.has_main(first):
        return Why.NO_PASSAGES
    columns.named(place, first)
    if suffix(path) == ".json" and len(head) == 1 and columns.origin("text") not in (None, "text"):
        return Why.SINGLE_RECORD  # settings, more likely than not
    return None


def _documents(
    files: list[DocumentFile], rows: PassageRows, account: Account, known: Mapping[str, str]
) -> Iterator[Record]:
    account.digests = content_digests(files)
    account.unchanged = unchanged_names(files, account.digests, known)
    account.documents += [file.name for file in files if file.name in account.unchanged]
    changed = [file for file in files if file.name not in account.unchanged]
    for file, document in zip(changed, read_documents(changed), strict=True):
        try:
            if isinstance(document, InputError):
                raise document
            yield from _document(file.name, file.path, document, rows, account)
        except InputError as error:
            account.fail(file.name, error)
    afterwards = content_digests(changed)
    for file in changed:
        if account.digests.get(file.name) != afterwards.get(file.name):  # its rows may be of either version
            account.digests.pop(file.name, None)


def _document(name: str, path: Path, document: Document, rows: PassageRows, account: Account) -> Iterator[Record]:
    if not document["text"].strip():
        account.left_out[name] = Why.NO_TEXT
        return
    for place, row in rows.of([(str(path), document)]):
        yield place, _searchable(row, "text", account)
    account.documents.append(name)


def _illustrations(files: dict[str, Path], account: Account) -> list[str]:
    """The unread pictures that a page names. Any other may be a scan, which its owner expects to be read."""
    pictures = [name for name, why in account.left_out.items() if why is Why.NO_READER and _PICTURE.search(name)]
    if not pictures:
        return []
    named = set[str]()
    for page in (files[name] for name in account.documents if suffix(files[name]) in _PAGE_SUFFIXES):
        with suppress(OSError):  # it has gone since it was read
            lines = filter(_PICTURE_SUFFIX.search, page.read_text("utf-8", "replace").splitlines())
            named.update(unquote(name) for line in lines for name in _PICTURE.findall(line))
    return [name for name in pictures if files[name].name in named]


def _searchable(row: dict[str, Any], text_column: str | None, account: Account) -> dict[str, Any]:
    """The columns that someone could expect to search or filter by. `text_column` is None if the user named it."""
    row.pop("embeddings", None)  # another program's vectors, under the name that the index gives to its own
    if text_column is None:
        return row
    kept = {}
    for column, value in row.items():
        meant_for_us = text_column == "text" or _DESCRIBES_A_TEXT.fullmatch(column)
        if meant_for_us and _is_flat(value) and not _SECRET.search(column):
            kept[column] = value
        else:
            account.left_out_columns[column] += 1
    return kept


def _is_flat(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return not any(isinstance(item, dict | list) for item in items)
