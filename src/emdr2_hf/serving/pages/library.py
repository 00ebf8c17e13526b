"""The indexed passages as documents: what there is, and where a link leads."""

import functools
import posixpath
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PureWindowsPath
from urllib.parse import unquote, urlencode

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from emdr2_hf.data.sentences import Span
from emdr2_hf.index.corpus import Corpus
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.outputs import Passage
from emdr2_hf.persistence.indexes import require_index
from emdr2_hf.readers.reviewed import digest_of

_EXTERNAL = re.compile(r"(?i)https?://|mailto:")
_NOT_A_PATH = re.compile(r"[^/]*:|//")
_SUFFIX = re.compile(r"(?i)\.(?:html?|mdx?|markdown|rst)$")
_INDEX_PAGE = re.compile(r"(?i)(?:^|/)(?:_?index|readme)$")
_NAMES_SHOWN, _NAMES_READ = 8, 100_000


@dataclass(frozen=True)
class Overview:
    """`names` are the largest top-level folders and files, or else titles."""

    documents: int
    passages: int
    names: list[str]
    has_more: bool


class Library:
    def __init__(self, corpus: Corpus) -> None:
        self.corpus = corpus

    @functools.cached_property
    def overview(self) -> Overview:
        table = self.corpus.table
        sample = table.slice(0, _NAMES_READ)
        files = sample["file"].to_pylist() if self._has_files else [None] * len(sample)
        counts = Counter(filter(None, map(_top_name, files, sample["title"].to_pylist())))
        names = [name for name, _ in counts.most_common(_NAMES_SHOWN)]
        documents = pc.count_distinct(table["doc_id"]).as_py() + table["doc_id"].null_count
        return Overview(documents, len(table), names, len(counts) > len(names))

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
