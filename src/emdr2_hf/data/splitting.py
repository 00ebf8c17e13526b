"""Cutting text: into sentences, and documents into passages along their outlines."""

import bisect
import json
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from operator import itemgetter
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import sentencex

from emdr2_hf.core.errors import InputError
from emdr2_hf.data.tables.arrow import BATCH_ROWS, join_tables, rows_table
from emdr2_hf.storage.digests import text_digest

# Finding sentences, and cutting prose at their ends.


Span = tuple[int, int]
_Measure = Callable[[list[Span]], list[float]]  # the share of the room that each span of a text takes

# What stands before an item of a list: a bullet, or a label such as "3.", "b)", "(iv)" or "2.1".
ITEM_LABEL = r"(?:[-*+]|\(?(?:\d+|[A-Za-z]|[ivx]{2,5}|[IVX]{2,5})[.)]|\d+(?:\.\d+)+\.?)"
_FOOTNOTES = re.compile(r"(?: \[(?:footnote|endnote|\^\S{1,4}): (?:[^][]|\[[^][]*\])*+\])+")  # as readers write them
_TARGET = 0.85  # a margin, since parts of equal length do not have equal numbers of tokens


def sentence_spans(text: str, language: str = "en") -> list[Span]:
    unwrapped = re.sub(r"(?<!\n)\n(?!\n)", " ", text)  # one line break does not end a sentence
    ends = [found["end_index"] for found in sentencex.get_sentence_boundaries(language, unwrapped)]
    return trimmed(text, [0, *_past_footnotes(text, ends), len(text)])


def _past_footnotes(text: str, ends: list[int]) -> list[int]:
    """A note belongs to the sentence that has its mark."""
    kept = set(ends)
    for note in _FOOTNOTES.finditer(text):
        kept.difference_update(range(note.start(), note.end()))
        if re.search(r"[.!?\u3002][\"')\u201d]?$", text[max(0, note.start() - 2) : note.start()]):
            kept.add(note.end())
        else:
            kept.difference_update((note.end(), note.end() + 1))
    return sorted(kept)


def _prose_parts(text: str, span: Span, share: float, measure: _Measure) -> Iterator[tuple[Span, float]]:
    """Parts of about equal length that fit, with their shares. Cuts fall at sentence ends, at spaces, or anywhere."""
    piece = text[span[0] : span[1]]
    if share <= 1 or len(piece) == 1:
        yield span, share
        return
    ((first, last),) = trimmed(piece, [0, len(piece)])
    places = [start for start, _ in sentence_spans(piece)[1:]]
    places = places or [match.start() for match in re.finditer(r"(?<=\s)\S", piece) if match.start() > first]
    count = math.ceil(share / _TARGET)
    ideal = [first + (last - first) * n // count for n in range(1, count)]
    chosen = sorted({_nearest(places, place) for place in ideal} if places else set(ideal))
    spans = [(span[0] + start, span[0] + end) for start, end in trimmed(piece, [0, *chosen, len(piece)])]
    for part, part_share in zip(spans, measure(spans), strict=True):
        yield from _prose_parts(text, part, part_share, measure)


def trimmed(text: str, cuts: list[int]) -> list[Span]:
    """The spans between cuts, without white space at their ends."""
    pieces = ((start, text[start:end]) for start, end in pairwise(cuts))
    return [(start + len(p) - len(p.lstrip()), start + len(p.rstrip())) for start, p in pieces if p.strip()]


def _nearest(places: list[int], place: int) -> int:
    after = bisect.bisect(places, place)
    return min(places[max(0, after - 1) : after + 1], key=lambda other: abs(other - place))


# A document's outline: where its text has its sections, and where it may best be cut.


OUTLINE = "doc_outline"  # the column that carries it from loading to splitting
Link = tuple[int, int, str, str]  # its start, its end, its words and its target


@dataclass
class Section:
    """A span of the text under one heading and on one page. The heading itself is not in it."""

    start: int
    end: int
    headings: list[str] = field(default_factory=list)
    titled: bool = True  # whether the document's title comes before the headings
    place: dict[str, int | str] = field(default_factory=dict)  # its "page", "slide" or "sheet"
    cuts: list[tuple[int, int]] = field(default_factory=list)  # offsets, in order, with ranks; the lowest is the best
    tables: list[tuple[int, int, int]] = field(default_factory=list)  # the start, the header's end, and the end
    rows: list[tuple[int, int, int]] = field(default_factory=list)  # of a sheet: each one's start, end and number
    links: list[Link] = field(default_factory=list)  # in order
    heading_links: list[Link] = field(default_factory=list)  # with offsets in their heading


def pack_outline(text: str, sections: list[Section]) -> str:
    return json.dumps([text_digest(text), [vars(section) for section in sections]], separators=(",", ":"))


def _unpack_outline(text: str, outline: str | None) -> list[Section] | None:
    """None if there is no outline, or if someone has edited the text since."""
    if not isinstance(outline, str) or not outline.startswith(f'["{text_digest(text)}"'):
        return None
    return [Section(**values) for values in json.loads(outline)[1]]


# What a part of a document holds beside its text: its links, and its rows of a sheet.


_LINKS_TYPE = pa.list_(pa.struct({"text": pa.string(), "url": pa.string(), "start": pa.int64(), "end": pa.int64()}))
_COLUMN_TYPES = {"links": _LINKS_TYPE, "rows": pa.list_(pa.int64()), "sheet": pa.string()}


def _links_within(links: list[Link], span: Span, offset: int = 0) -> list[dict[str, Any]]:
    """With their places in a passage in which this span starts at `offset`. A link that is cut is in both parts."""
    first = bisect.bisect(links, span[0], key=itemgetter(1))
    last = bisect.bisect_left(links, span[1], key=itemgetter(0))
    shift = offset - span[0]
    return [
        {"text": text, "url": url, "start": max(start, span[0]) + shift, "end": min(end, span[1]) + shift}
        for start, end, text, url in links[first:last]
    ]


def _heading_links(section: Section) -> list[dict[str, Any]]:
    """They have no place in the text."""
    return [{"text": text, "url": url, "start": 0, "end": 0} for _, _, text, url in section.heading_links]


def _all_links(sections: list[Section]) -> list[dict[str, Any]]:
    links = []
    for section in sections:
        links += _heading_links(section) + _links_within(section.links, (0, section.end))
    return links


def _with_links_column(passages: pa.Table, links: list[list[dict[str, Any]]]) -> pa.Table:
    """A passage for which none are given keeps those that it has."""
    if not any(links):
        return passages
    passages = _with_room_for(passages, {"links"})
    if "links" in passages.column_names:
        links = [new or old for new, old in zip(links, passages["links"].to_pylist(), strict=True)]
        passages = passages.drop_columns(["links"])
    return passages.append_column("links", pa.array([own or None for own in links], _LINKS_TYPE))


def _stored_links(passages: pa.Table, row: int) -> list[Link]:
    """Those of a passage that came from an index, which may be split again."""
    if "links" not in passages.column_names or passages["links"].type != _LINKS_TYPE:
        return []
    links = passages["links"][row].as_py() or []
    return sorted((link["start"], max(link["end"], 1), link["text"], link["url"]) for link in links)


def _rows_within(section: Section, span: Span) -> list[int] | None:
    """The numbers of the first and the last row that the span has some of."""
    first = max(0, bisect.bisect(section.rows, span[0], key=itemgetter(0)) - 1)
    last = bisect.bisect_left(section.rows, span[1], key=itemgetter(0))
    numbers = [number for _, end, number in section.rows[first:last] if end > span[0]]
    return [min(numbers), max(numbers)] if numbers else None


def _with_room_for(passages: pa.Table, columns: set[str]) -> pa.Table:
    """A table's own column of one of these names, if it is of another type, gets the prefix `original_`."""
    present = columns & {*_COLUMN_TYPES} & {*passages.column_names}
    taken = [name for name in present if passages[name].type not in (_COLUMN_TYPES[name], pa.null())]
    return passages.rename_columns({name: f"original_{name}" for name in taken}) if taken else passages


# Cutting documents into passages: at every section, and within one where it is too long. Passages do not overlap.


# For titles and texts, the share of the available room that each text takes.
Fullness = Callable[[list[str], list[str]], list[float]]

VERSION = 4  # of the way in which documents are read and cut, which an index records
_LONGEST_MEASURED = 50_000  # characters
_MEASURED_AT_ONCE = 512
_NO_SECTIONS: list[Any] = [None]
_LONGEST_HEADER = 0.5  # of the room; a table's parts do not repeat a longer one


@dataclass(frozen=True)
class _Part:
    title: str
    span: Span
    header: str = ""  # of the table that it begins in, with a line break
    columns: dict[str, Any] = field(default_factory=dict)  # those that its place in the document gives


def split_documents(passages: pa.Table, fullness: Fullness) -> pa.Table:
    """A part has the id "<id>#<n>", `doc_id`, and its place in the text that it came from."""
    parts: dict[int, list[_Part]] = {}
    for start in range(0, len(passages), _MEASURED_AT_ONCE):
        known = [name for name in ("title", "text", OUTLINE) if name in passages.column_names]
        rows = passages.slice(start, _MEASURED_AT_ONCE).select(known).to_pylist()
        cutters = [
            (number, _Cutter(row["title"], row["text"], section, fullness))
            for number, row in enumerate(rows, start)
            for section in _unpack_outline(row["text"], row.get(OUTLINE)) or _NO_SECTIONS
        ]
        shares = _shares(fullness, [cutter.title for _, cutter in cutters], [cutter.whole for _, cutter in cutters])
        for (number, cutter), share in zip(cutters, shares, strict=True):
            if cutter.section:
                parts.setdefault(number, []).extend(cutter.parts(share))
            elif share > 1:
                parts[number] = _parts_with_links(cutter.parts(share), _stored_links(passages, number))
    filled = {name for own in parts.values() for part in own for name in part.columns}
    passages = _with_room_for(_drop_outlines(passages), filled)
    if not parts:
        return passages
    batches = (_split_batch(passages, start, parts, filled) for start in range(0, len(passages), BATCH_ROWS))
    table = join_tables("the split passages", batches).data.table
    counts = pc.value_counts(table["id"])
    repeated = counts.field("values").filter(pc.greater(counts.field("counts"), 1)).to_pylist()
    if repeated:
        raise InputError(f"A part of a split document would get the id {repeated[0]!r}, which another passage has.")
    return table


def without_outlines(passages: pa.Table) -> pa.Table:
    """Documents that stay whole keep their links."""
    if OUTLINE not in passages.column_names:
        return passages
    links = []
    for text, outline in zip(passages["text"], passages[OUTLINE], strict=True):
        sections = _unpack_outline(text.as_py(), outline.as_py()) if outline.is_valid else None
        links.append(_all_links(sections or []))
    return _with_links_column(_drop_outlines(passages), links)


def _drop_outlines(passages: pa.Table) -> pa.Table:
    return passages.drop_columns([OUTLINE]) if OUTLINE in passages.column_names else passages


def _parts_with_links(parts: list[_Part], links: list[Link]) -> list[_Part]:
    if not links:
        return parts
    return [replace(part, columns={"links": _links_within(links, part.span) or None}) for part in parts]


class _Cutter:
    """Cuts one section, or a text that has none."""

    def __init__(self, title: str, text: str, section: Section | None, fullness: Fullness) -> None:
        self.section = section
        self._text = text
        self._fullness = fullness
        self._own = section or Section(0, len(text))
        titles = [title, *self._own.headings] if self._own.titled else self._own.headings
        self.title = " > ".join(filter(None, titles))
        self._headers: dict[int, float] = {}  # the share of each table's, by the table's start

    @property
    def whole(self) -> str:
        return self._text[self._own.start : self._own.end]

    def parts(self, share: float) -> list[_Part]:
        spans = [(self._own.start, self._own.end)]
        if share > 1:
            units = list(self._units(spans[0], share))
            spans = self._packed(units) if self._own.cuts else [span for span, _ in units]
        return [self._part(span, is_first=not number) for number, span in enumerate(spans)]

    def _part(self, span: Span, is_first: bool) -> _Part:
        if not self.section:
            return _Part(self.title, span)
        header = self._header(span[0])[0]
        links = _heading_links(self.section) if is_first else []
        if header:
            start = self._table_at(span[0])[0]
            links += _links_within(self.section.links, (start, start + len(header)))
        links += _links_within(self.section.links, span, len(header))
        held = {"links": links, "rows": _rows_within(self.section, span)}
        columns = {"headings": self.section.headings or None, **self.section.place}
        return _Part(self.title, span, header, columns | {name: value for name, value in held.items() if value})

    def _units(self, span: Span, share: float) -> Iterator[tuple[Span, float]]:
        """The largest paragraphs, lists, items and rows that fit."""
        cuts = self._own.cuts
        first = bisect.bisect(cuts, span[0], key=itemgetter(0))
        last = bisect.bisect_left(cuts, span[1], key=itemgetter(0))
        inside = cuts[first:last]
        if share <= 1 or not inside:
            yield from _prose_parts(self._text, span, share, self._measure)
            return
        best = min(rank for _, rank in inside)
        spans = trimmed(self._text, [span[0], *(offset for offset, rank in inside if rank == best), span[1]])
        for inner, inner_share in zip(spans, self._measure(spans), strict=True):
            yield from self._units(inner, inner_share)

    def _packed(self, units: list[tuple[Span, float]]) -> list[Span]:
        """As many units together as fit."""
        groups: list[list[Span]] = []
        total = 0.0
        for span, share in units:
            total += share - self._header(span[0])[1]
            if not groups or total > 1 + 1e-9:
                groups.append([])
                total = share
            groups[-1].append(span)
        return self._fitting(groups)

    def _fitting(self, groups: list[list[Span]]) -> list[Span]:
        """With some tokenizers, a whole has more tokens than its pieces."""
        spans = [(group[0][0], group[-1][1]) for group in groups]
        fitting = []
        for group, span, share in zip(groups, spans, self._measure(spans), strict=True):
            half = len(group) // 2
            fitting += self._fitting([group[:half], group[half:]]) if share > 1 and half else [span]
        return fitting

    def _measure(self, spans: list[Span]) -> list[float]:
        texts = [self._header(start)[0] + self._text[start:end] for start, end in spans]
        return _shares(self._fullness, [self.title] * len(spans), texts)

    def _header(self, offset: int) -> tuple[str, float]:
        """What a part that begins here repeats, and its share of the room."""
        start, header_end, end = self._table_at(offset)
        if not header_end < offset < end:
            return "", 0.0
        header = self._text[start : header_end + 1]
        if start not in self._headers:
            (self._headers[start],) = _shares(self._fullness, [self.title], [header])
        return (header, self._headers[start]) if self._headers[start] <= _LONGEST_HEADER else ("", 0.0)

    def _table_at(self, offset: int) -> tuple[int, int, int]:
        tables = self._own.tables
        return tables[bisect.bisect(tables, offset, key=itemgetter(0)) - 1] if tables else (0, 0, 0)


def _shares(fullness: Fullness, titles: list[str], texts: list[str]) -> list[float]:
    measured = []
    for start in range(0, len(texts), _MEASURED_AT_ONCE):
        some = slice(start, start + _MEASURED_AT_ONCE)
        measured += fullness(titles[some], [text[:_LONGEST_MEASURED] for text in texts[some]])
    return [
        share if len(text) <= _LONGEST_MEASURED else max(share, 1) * len(text) / _LONGEST_MEASURED
        for share, text in zip(measured, texts, strict=True)
    ]


def _split_batch(passages: pa.Table, start: int, parts: dict[int, list[_Part]], filled: set[str]) -> pa.Table:
    """`filled` names the columns to which some part gives a value."""
    batch = passages.slice(start, BATCH_ROWS)
    sources = []
    rows = list[dict[str, Any]]()
    known = [name for name in batch.column_names if name in ("id", "title", "text", "doc_id") or name in filled]
    for row, record in enumerate(batch.select(known).to_pylist()):
        own = parts.get(start + row) or [_Part(record["title"], (0, len(record["text"])))]
        for number, part in enumerate(own):
            sources.append(row)
            rows.append(
                record
                | {
                    "id": f"{record['id']}#{number}" if len(own) > 1 else record["id"],
                    "title": part.title,
                    "text": part.header + record["text"][slice(*part.span)],
                    "doc_id": record.get("doc_id") or record["id"],
                    "doc_position": number,
                    "doc_start": part.span[0],
                    "doc_end": part.span[1],
                }
                | part.columns
            )
    new = rows_table("the split passages", rows)
    kept = batch.select([name for name in batch.column_names if name not in new.column_names]).take(sources)
    columns = {name: table[name] for table in (kept, new) for name in table.column_names}
    return pa.table({name: columns[name] for name in dict.fromkeys([*batch.column_names, *columns])})
