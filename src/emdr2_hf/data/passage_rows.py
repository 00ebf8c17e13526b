"""Records as passages: the columns that they need, and the layouts of well-known data sets."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import xxhash

from emdr2_hf.data.cells import optional_text, required_text
from emdr2_hf.data.columns import Columns
from emdr2_hf.data.documents.readers import Document
from emdr2_hf.data.records import Record

_USUAL = {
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
        self.columns = Columns(_USUAL, chosen)
        self._paragraphs = Counter[str]()  # of SQuAD, by their article's title
        self._seen = set[bytes]()

    def of(self, records: Iterable[Record]) -> Iterator[Record]:
        for place, record in records:
            if (row := self._in_our_layout(place, record)) is not None:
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
        title, text = optional_text(place, row, "title"), required_text(place, row, "text")
        key = xxhash.xxh3_128_digest(f"{title}\0{text}".encode())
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
