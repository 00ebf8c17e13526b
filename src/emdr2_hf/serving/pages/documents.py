"""One page of a document's text, opened at a place."""

import math
import re
from dataclasses import dataclass
from urllib.parse import urlencode

from emdr2_hf.outputs import Passage
from emdr2_hf.serving.pages.library import Library

PAGE_PASSAGES = 40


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
        parts, before = [], ("", "")
        for passage in self.passages:
            heading, place = passage.title.partition(" > ")[2], place_without(passage, "file", "headings")
            parts.append((passage, heading if heading != before[0] else "", place if place != before[1] else ""))
            before = heading, place
        return parts


def page_at_passage(library: Library, identifier: str) -> DocumentPage | None:
    own = library.rows_with("id", identifier)
    if not own:
        return None
    document = library.passages(own)[0].metadata["doc_id"]
    rows = library.rows_with("doc_id", document) if document else own
    return _page(library, rows, rows.index(own[0]) // PAGE_PASSAGES + 1, identifier)


def page_of_document(library: Library, document: str, number: int, section: str) -> DocumentPage | None:
    """At the `section` that a link's fragment names, if there is one, and otherwise at that page."""
    rows = library.rows_with("doc_id", document)
    if not rows:
        return None
    if section:
        for row in library.corpus.table.select(["id", "title"]).take(rows).to_pylist():
            if _letters(row["title"].rpartition(" > ")[2]) == _letters(section):
                return page_at_passage(library, row["id"])
    return _page(library, rows, number, None)


def _page(library: Library, rows: list[int], number: int, here: str | None) -> DocumentPage:
    pages = math.ceil(len(rows) / PAGE_PASSAGES)
    number = min(max(number, 1), pages)
    passages = library.passages(rows[(number - 1) * PAGE_PASSAGES : number * PAGE_PASSAGES])
    return DocumentPage(passages, here, number, pages)


def place_without(passage: Passage, *omitted: str) -> str:
    """Its location without some of its parts, such as "file" and "headings"."""
    metadata = {name: value for name, value in passage.metadata.items() if name not in omitted}
    return Passage(id="", title="", text="", metadata=metadata).location


def _letters(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.casefold())
