"""The indexed passages as documents: what there is, where a link leads, and one page of a document's text."""

import functools
import math
import posixpath
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import TypeVar
from urllib.parse import unquote, urlencode

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from emdr2_hf.core.outputs import Passage
from emdr2_hf.data.splitting import Span
from emdr2_hf.index.corpus import Corpus
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.modeling.parts import require_index
from emdr2_hf.readers.reviewed import digest_of

_EXTERNAL = re.compile(r"(?i)https?://|mailto:")
_NOT_A_PATH = re.compile(r"[^/]*:|//")
_SUFFIX = re.compile(r"(?i)\.(?:html?|mdx?|markdown|rst)$")
_INDEX_PAGE = re.compile(r"(?i)(?:^|/)(?:_?index|readme)$")
_NAMES_SHOWN = 8
_NAMES_READ = 100_000
_PAGE_PASSAGES = 40

_Row = TypeVar("_Row")


@dataclass(frozen=True)
class _Overview:
    """`names` are the largest top-level folders and files, or else titles."""

    documents: int
    passages: int
    names: list[str]
    has_more: bool


class Library:
    def __init__(self, corpus: Corpus) -> None:
        self.corpus = corpus

    @functools.cached_property
    def overview(self) -> _Overview:
        table = self.corpus.table
        sample = table.slice(0, _NAMES_READ)
        files = sample["file"].to_pylist() if self._has_files else [None] * len(sample)
        counts = Counter(filter(None, map(_top_name, files, sample["title"].to_pylist())))
        names = [name for name, _ in counts.most_common(_NAMES_SHOWN)]
        documents = pc.count_distinct(table["doc_id"]).as_py() + table["doc_id"].null_count
        return _Overview(documents, len(table), names, len(counts) > len(names))

    def rows_with(self, column: str, value: str) -> list[int]:
        return list(np.flatnonzero(self.corpus.holds(column, [value])).tolist())

    def passages(self, rows: list[int]) -> list[Passage]:
        return self.corpus.fetch(rows, [None] * len(rows))

    def passage(self, identifier: str) -> Passage | None:
        return next(iter(self.passages(self.rows_with("id", identifier))), None)

    def address_of(self, target: str, source: Passage) -> str | None:
        """Where a link in that passage may lead: to the web, to a mail, to an indexed document, or nowhere."""
        if _EXTERNAL.match(target):
            return target
        if _NOT_A_PATH.match(target):
            return None
        reference, _, section = target.partition("#")
        path = unquote(reference.partition("?")[0])
        if not path:
            return None
        folder = posixpath.dirname(str(source.metadata.get("file") or ""))
        name = posixpath.normpath(posixpath.join(folder, path)).lstrip("/")
        document = self._documents.get(name) or self._documents.get(_page_name(name))
        if document is None:
            return None
        query = {"id": document, "section": unquote(section)} if section else {"id": document}
        return f"document?{urlencode(query)}#here"

    @property
    def _has_files(self) -> bool:
        return "file" in self.corpus.table.column_names and self.corpus.table["file"].type == pa.string()

    @functools.cached_property
    def _documents(self) -> dict[str, str]:
        """The id of each file that is one document, by its name and by that of its page on a site."""
        if not self._has_files:
            return {}
        grouped = self.corpus.table.group_by("file").aggregate([("doc_id", "min"), ("doc_id", "max")])
        rows = [row for row in grouped.to_pylist() if row["file"] and row["doc_id_min"] == row["doc_id_max"]]
        by_file = {row["file"]: row["doc_id_min"] for row in rows}
        return {_page_name(file): by_file[file] for file in sorted(by_file)} | by_file


class Libraries:
    """The library of whichever model is being served."""

    def __init__(self, current: Callable[[], EMDR2ForOpenQA]) -> None:
        self._current = current
        self._library_of = functools.lru_cache(maxsize=1)(Library)

    def current(self) -> Library:
        return self._library_of(require_index(self._current()).corpus)


def citation(passage: Passage, span: Span | None = None) -> str:
    """The address of its document, opened at it. `seen` shows later whether the passage has changed."""
    query: dict[str, object] = {"passage": passage.id, "seen": digest_of(passage)}
    if span:
        query |= {"start": span[0], "end": span[1]}
    return f"document?{urlencode(query)}#here"


def _page_name(file: str) -> str:
    """A site shows "a/b.md" and "a/b/index.md" as "a/b.html" or "a/b/"."""
    return _INDEX_PAGE.sub("", _SUFFIX.sub("", file)) or "."


def _top_name(file: str | None, title: str) -> str:
    """A table of passages may give a file's whole path, of which only the last part is for askers."""
    name = file or title.partition(" > ")[0]
    path = PureWindowsPath(name)  # which knows both kinds of slash
    if path.anchor or name.startswith(("~", "..")):
        return path.name
    if not file or not path.parts:
        return name
    return path.parts[0] + ("/" if len(path.parts) > 1 else "")


@dataclass(frozen=True)
class DocumentPage:
    """`here` is the id of the passage that was asked for. Pages count from 1."""

    passages: list[Passage]
    here: str | None
    number: int
    pages: int

    @property
    def title(self) -> str:
        first = self.passages[0]
        return first.title.partition(" > ")[0] or str(first.metadata.get("file") or first.id)

    def address(self, number: int) -> str:
        return f"document?{urlencode({'id': self.passages[0].metadata['doc_id'], 'page': number})}"

    def parts(self) -> list[tuple[Passage, str, str]]:
        """Each passage, with its heading and its place where these differ from those of the one before."""
        parts = []
        last_heading = ""
        last_place = ""
        for passage in self.passages:
            heading = passage.title.partition(" > ")[2]
            place = place_without(passage, "file", "headings")
            parts.append((passage, heading if heading != last_heading else "", place if place != last_place else ""))
            last_heading = heading
            last_place = place
        return parts


def page_at_passage(library: Library, identifier: str) -> DocumentPage | None:
    own = library.rows_with("id", identifier)
    if not own:
        return None
    document = library.passages(own)[0].metadata["doc_id"]
    rows = library.rows_with("doc_id", document) if document else own
    return _document_page(library, rows, rows.index(own[0]) // _PAGE_PASSAGES + 1, identifier)


def page_of_document(library: Library, document: str, number: int, section: str) -> DocumentPage | None:
    """At the `section` that a link's fragment names, if there is one, and otherwise at that page."""
    rows = library.rows_with("doc_id", document)
    if not rows:
        return None
    if section:
        for row in library.corpus.table.select(["id", "title"]).take(rows).to_pylist():
            if _letters(row["title"].rpartition(" > ")[2]) == _letters(section):
                return page_at_passage(library, row["id"])
    return _document_page(library, rows, number, None)


def _document_page(library: Library, rows: list[int], number: int, here: str | None) -> DocumentPage:
    shown, number, pages = one_page(rows, number, _PAGE_PASSAGES)
    return DocumentPage(library.passages(shown), here, number, pages)


def one_page(rows: list[_Row], number: int, size: int) -> tuple[list[_Row], int, int]:
    """The rows on the page nearest to that `number`, its own number, and how many pages there are."""
    pages = max(1, math.ceil(len(rows) / size))
    number = min(max(number, 1), pages)
    return rows[(number - 1) * size : number * size], number, pages


def place_without(passage: Passage, *omitted: str) -> str:
    """Its location without some of its parts, such as "file" and "headings"."""
    metadata = {name: value for name, value in passage.metadata.items() if name not in omitted}
    return Passage(id="", title="", text="", metadata=metadata).location


def _letters(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.casefold())
