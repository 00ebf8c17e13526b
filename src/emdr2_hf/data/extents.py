"""What a part of a document holds beside its text: its links, and its rows of a sheet."""

import bisect
from operator import itemgetter
from typing import Any

import pyarrow as pa

from emdr2_hf.data.documents.outline import Link, Section
from emdr2_hf.data.sentences import Span

_LINKS = pa.list_(pa.struct({"text": pa.string(), "url": pa.string(), "start": pa.int64(), "end": pa.int64()}))
_TYPES = {"links": _LINKS, "rows": pa.list_(pa.int64()), "sheet": pa.string()}


def links_within(links: list[Link], span: Span, offset: int = 0) -> list[dict[str, Any]]:
    """With their places in a passage in which this span starts at `offset`. A link that is cut is in both parts."""
    first = bisect.bisect(links, span[0], key=itemgetter(1))
    last = bisect.bisect_left(links, span[1], key=itemgetter(0))
    shift = offset - span[0]
    return [
        {"text": text, "url": url, "start": max(start, span[0]) + shift, "end": min(end, span[1]) + shift}
        for start, end, text, url in links[first:last]
    ]


def heading_links(section: Section) -> list[dict[str, Any]]:
    """They have no place in the text."""
    return [{"text": text, "url": url, "start": 0, "end": 0} for _, _, text, url in section.heading_links]


def all_links(sections: list[Section]) -> list[dict[str, Any]]:
    links = []
    for section in sections:
        links += heading_links(section) + links_within(section.links, (0, section.end))
    return links


def with_links(passages: pa.Table, links: list[list[dict[str, Any]]]) -> pa.Table:
    """A passage for which none are given keeps those that it has."""
    if not any(links):
        return passages
    passages = with_room_for(passages, {"links"})
    if "links" in passages.column_names:
        links = [new or old for new, old in zip(links, passages["links"].to_pylist(), strict=True)]
        passages = passages.drop_columns(["links"])
    return passages.append_column("links", pa.array([own or None for own in links], _LINKS))


def stored_links(passages: pa.Table, row: int) -> list[Link]:
    """Those of a passage that came from an index, which may be split again."""
    if "links" not in passages.column_names or passages["links"].type != _LINKS:
        return []
    links = passages["links"][row].as_py() or []
    return sorted((link["start"], max(link["end"], 1), link["text"], link["url"]) for link in links)


def rows_within(section: Section, span: Span) -> list[int] | None:
    """The numbers of the first and the last row that the span has some of."""
    first = max(0, bisect.bisect(section.rows, span[0], key=itemgetter(0)) - 1)
    last = bisect.bisect_left(section.rows, span[1], key=itemgetter(0))
    numbers = [number for _, end, number in section.rows[first:last] if end > span[0]]
    return [min(numbers), max(numbers)] if numbers else None


def with_room_for(passages: pa.Table, columns: set[str]) -> pa.Table:
    """A table's own column of one of these names, if it is of another type, gets the prefix `original_`."""
    present = columns & {*_TYPES} & {*passages.column_names}
    taken = [name for name in present if passages[name].type not in (_TYPES[name], pa.null())]
    return passages.rename_columns({name: f"original_{name}" for name in taken}) if taken else passages
