"""The passages of a folder: the rows of its tables, and then its documents."""

import hashlib
import multiprocessing
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from emdr2_hf.core.errors import InputError, warn
from emdr2_hf.data.account import Account, Why
from emdr2_hf.data.documents.readers import (
    Document,
    is_our_own,
    is_spreadsheet,
    read_document,
    readable_suffixes,
    suffix,
)
from emdr2_hf.data.records import TABLE_SUFFIXES, Record, file_rows, holds_questions, named_records
from emdr2_hf.data.tables.cells import Columns, NoHeaderError, may_name_a_secret, optional_text, required_text
from emdr2_hf.storage.digests import long_text_digest

# One record as a passage, in a folder or not: the columns that it needs, and the layouts of well-known data sets.


_USUAL_NAMES = {
    "text": (
        "contents",
        "content",
        "passage",
        "passage_text",
        "context",
        "body",
        "document",
        "paragraph",
        "page_content",
    ),
    "title": ("heading", "headline", "doc_title", "document_title"),
    "id": ("_id", "passage_id", "pid", "docid"),
}


class PassageRows:
    """Reads the records of one source, in order. A row that has no id of its own gets None."""

    def __init__(self, chosen: Mapping[str, str] | None) -> None:
        self.columns = Columns(_USUAL_NAMES, chosen)
        self._paragraphs = Counter[str]()  # of SQuAD, by their article's title
        self._seen = set[bytes]()

    def of(self, records: Iterable[Record]) -> Iterator[Record]:
        for place, record in records:
            row = self._in_our_layout(place, record)
            if row is not None:
                yield place, clean_passage(place, row, None)

    def _in_our_layout(self, place: str, row: dict[str, Any]) -> dict[str, Any] | None:
        origin = None if isinstance(row, Document) else self.columns.origin("text")
        if origin == "context" and ("qas" in row or {"question", "answers"} <= set(row)):
            return self._paragraph_of_squad(place, row)
        if origin == "contents" and "title" not in row:
            return _passage_of_flashrag(place, row)
        return row

    def _paragraph_of_squad(self, place: str, row: dict[str, Any]) -> dict[str, Any] | None:
        """The Hub's layout repeats a paragraph for each of its questions."""
        title = optional_text(place, row, "title")
        text = required_text(place, row, "text")
        key = long_text_digest(f"{title}\0{text}")
        if key in self._seen and "qas" not in row:
            return None
        self._seen.add(key)
        identifier = f"{title}-{self._paragraphs[title]}".removeprefix("-")
        self._paragraphs[title] += 1
        return {"id": identifier, "title": title.replace("_", " "), "text": text}


def clean_passage(place: str, row: dict[str, Any], default_id: str | None) -> dict[str, Any]:
    text = required_text(place, row, "text")
    identifier = default_id if row.get("id") is None else required_text(place, row, "id")
    core = {"id": identifier, "title": optional_text(place, row, "title"), "text": text}
    if "doc_id" in row:
        core["doc_id"] = optional_text(place, row, "doc_id") or identifier
    return core | {name: value for name, value in row.items() if name not in core}


def _passage_of_flashrag(place: str, row: dict[str, Any]) -> dict[str, Any]:
    """Its text begins with a quoted title and a line break."""
    title, _, text = required_text(place, row, "text").partition("\n")
    if text.strip() and len(title) > 1 and title[0] == title[-1] == '"':
        return row | {"title": title[1:-1], "text": text}
    return row


# Reading many documents: on all cores, and without those that are as an index last saw them.


# Starting the processes takes about as long as reading so much does.
_FILES_FOR_ALL_CORES = 500
_BYTES_FOR_ALL_CORES = 2_000_000
_TURNS_OF_A_PROCESS = 100
_NEW_DIGEST: Any = xxhash.xxh3_64  # it has hashlib's methods, but not its type


@dataclass(frozen=True)
class _DocumentFile:
    """`name` is its path within its folder, and `reader` the name of the document reader for it."""

    name: str
    path: Path
    reader: str


def _content_digests(files: list[_DocumentFile]) -> dict[str, str]:
    """By name. A file that a plug-in reads has none, since the plug-in may have changed."""
    digests = {}
    for file in files:
        if is_our_own(file.reader):
            with suppress(OSError), file.path.open("rb", buffering=0) as stream:  # reading it will say what is wrong
                digests[file.name] = hashlib.file_digest(stream, _NEW_DIGEST).hexdigest()
    return digests


def _unchanged_names(files: list[_DocumentFile], digests: Mapping[str, str], known: Mapping[str, str]) -> set[str]:
    """Those that need no reading. The smallest is read in any case, to give a table the columns that documents have."""
    unchanged = [file for file in files if file.name in digests and digests[file.name] == known.get(file.name)]
    return {file.name for file in sorted(unchanged, key=_file_size)[1:]}


def _read_documents(files: list[_DocumentFile]) -> Iterator[Document | InputError]:
    """In order, each one's row or why it cannot be read. Plug-ins exist only in this process, so they read here."""
    shared = [file for file in files if is_our_own(file.reader)]
    processes = _processes_for(shared)
    if processes < 2:
        yield from map(_document_or_error, files)
        return
    import loky  # unlike multiprocessing, it does not run the user's script again

    pool = loky.ProcessPoolExecutor(processes)
    try:
        files_per_turn = 1 + len(shared) // (_TURNS_OF_A_PROCESS * processes)
        results = pool.map(_read_in_a_worker, shared, chunksize=files_per_turn)
        for file in files:
            if not is_our_own(file.reader):
                yield _document_or_error(file)
                continue
            row, remarks = next(results)
            for message, category in remarks:
                warn(message, category)
            yield row
    finally:
        pool.shutdown(kill_workers=True)  # a process that multiprocessing has started would wait for them at its end


def _processes_for(files: list[_DocumentFile]) -> int:
    is_much = len(files) >= _FILES_FOR_ALL_CORES or sum(map(_file_size, files)) >= _BYTES_FOR_ALL_CORES
    if not is_much or multiprocessing.current_process().daemon:  # a daemon may start none
        return 1
    import loky

    return min(int(loky.cpu_count()), len(files))


def _document_or_error(file: _DocumentFile) -> Document | InputError:
    try:
        return read_document(file.path, file.name, file.reader)
    except InputError as error:
        return error


def _read_in_a_worker(file: _DocumentFile) -> tuple[Document | InputError, list[tuple[str, type[Warning]]]]:
    with warnings.catch_warnings(record=True, action="always") as caught:
        row = _document_or_error(file)
    return row, [(str(warning.message), warning.category) for warning in caught or ()]


def _file_size(file: _DocumentFile) -> int:
    try:
        return file.path.stat().st_size
    except OSError:
        return 0


# Which files are tables and which are documents, and what is kept of each.


_TABLE_COLUMN = "doc_table"  # the file of a row whose table has a `file` column of its own
_PAGE_SUFFIXES = (".md", ".markdown", ".mdx", ".rst", ".html", ".htm")
_PICTURE_SUFFIX = re.compile(r"\.(?i:png|jpe?g|gif|svg|webp)\b")
_PICTURE = re.compile(rf"(?<![\w%@.-])[\w%@.-]+{_PICTURE_SUFFIX.pattern}")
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
    in_order = [_DocumentFile(name, path, readers[name]) for name, path in files.items() if name in documents]
    yield from _passages_of_documents(in_order, rows, account, known)
    account.left_out |= dict.fromkeys(_illustrations(files, account), Why.ILLUSTRATION)


def files_of(passages: pa.Table) -> pa.ChunkedArray:
    """The file of a folder that each passage came from, or null."""
    names = [name for name in (_TABLE_COLUMN, "file") if name in passages.column_names]
    columns = [passages[name] for name in names if passages[name].type == pa.string()]
    return pc.coalesce(*columns, pa.chunked_array([pa.nulls(len(passages), pa.string())]))


def _table_passages(
    name: str, path: Path, rows: PassageRows, account: Account, beside_documents: bool
) -> Iterator[Record]:
    found = file_rows(path, rows.columns)
    head = list(islice(found, 2))
    why = _against_table(path, head, rows.columns, beside_documents)
    if why:
        account.left_out[name] = why
        return
    for place, row in rows.of(named_records(chain(head, found), rows.columns)):
        kept = _searchable(row, rows.columns.origin("text"), account)
        file_column = _TABLE_COLUMN if "file" in kept else "file"
        yield place, kept | {file_column: name}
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


def _passages_of_documents(
    files: list[_DocumentFile], rows: PassageRows, account: Account, known: Mapping[str, str]
) -> Iterator[Record]:
    account.digests = _content_digests(files)
    account.unchanged = _unchanged_names(files, account.digests, known)
    account.documents += [file.name for file in files if file.name in account.unchanged]
    changed = [file for file in files if file.name not in account.unchanged]
    for file, document in zip(changed, _read_documents(changed), strict=True):
        try:
            if isinstance(document, InputError):
                raise document
            yield from _passages_of_document(file.name, file.path, document, rows, account)
        except InputError as error:
            account.fail(file.name, error)
    afterwards = _content_digests(changed)
    for file in changed:
        if account.digests.get(file.name) != afterwards.get(file.name):  # its rows may be of either version
            account.digests.pop(file.name, None)


def _passages_of_document(
    name: str, path: Path, document: Document, rows: PassageRows, account: Account
) -> Iterator[Record]:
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
        if meant_for_us and _is_flat(value) and not may_name_a_secret(column):
            kept[column] = value
        else:
            account.left_out_columns[column] += 1
    return kept


def _is_flat(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return not any(isinstance(item, dict | list) for item in items)
