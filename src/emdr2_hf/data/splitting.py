"""Cutting long documents into passages, at sentence ends where there are any. Passages do not overlap."""

import bisect
import math
import re
from collections.abc import Callable, Iterator
from itertools import pairwise

import pyarrow as pa
import pyarrow.compute as pc
import sentencex

from emdr2_hf.data.tables import BATCH_ROWS, join_tables
from emdr2_hf.errors import InputError

Span = tuple[int, int]
# For titles and texts, the share of the available room that each text takes.
Fullness = Callable[[list[str], list[str]], list[float]]

_TARGET = 0.85  # a margin, since parts of equal length do not have equal numbers of tokens
_LONGEST_MEASURED = 50_000  # characters


def sentence_spans(text: str, language: str = "en") -> list[Span]:
    unwrapped = re.sub(r"(?<!\n)\n(?!\n)", " ", text)  # one line break does not end a sentence
    ends = [found["end_index"] for found in sentencex.get_sentence_boundaries(language, unwrapped)]
    return _trimmed(text, [0, *ends, len(text)])


def split_documents(passages: pa.Table, fullness: Fullness) -> pa.Table:
    """Split what does not fit. A part has the id "<id>#<n>", `doc_id`, and its place in the text that it came from."""
    cuts: dict[int, list[Span]] = {}
    for start in range(0, len(passages), 512):
        titles, texts = (passages[name].slice(start, 512).to_pylist() for name in ("title", "text"))
        for row, share in enumerate(_shares(fullness, titles, texts)):
            if share > 1:
                cuts[start + row] = list(_parts(titles[row], texts[row], (0, len(texts[row])), share, fullness))
    if not cuts:
        return passages
    batches = (_split_batch(passages, start, cuts) for start in range(0, len(passages), BATCH_ROWS))
    table = join_tables("the split passages", batches).data.table
    counts = pc.value_counts(table["id"])
    if repeated := counts.field("values").filter(pc.greater(counts.field("counts"), 1)).to_pylist():
        raise InputError(f"A part of a split document would get the id {repeated[0]!r}, which another passage has.")
    return table


def _shares(fullness: Fullness, titles: list[str], texts: list[str]) -> list[float]:
    measured = fullness(titles, [text[:_LONGEST_MEASURED] for text in texts])
    return [
        share if len(text) <= _LONGEST_MEASURED else max(share, 1) * len(text) / _LONGEST_MEASURED
        for share, text in zip(measured, texts, strict=True)
    ]


def _parts(title: str, text: str, span: Span, share: float, fullness: Fullness) -> Iterator[Span]:
    piece = text[span[0] : span[1]]
    if share <= 1 or len(piece) == 1:
        yield span
        return
    ((first, last),) = _trimmed(piece, [0, len(piece)])
    places = [start for start, _ in sentence_spans(piece)[1:]]
    places = places or [match.start() for match in re.finditer(r"(?<=\s)\S", piece) if match.start() > first]
    count = math.ceil(share / _TARGET)
    ideal = [first + (last - first) * n // count for n in range(1, count)]
    chosen = sorted({_nearest(places, place) for place in ideal} if places else set(ideal))
    spans = [(span[0] + start, span[0] + end) for start, end in _trimmed(piece, [0, *chosen, len(piece)])]
    shares = _shares(fullness, [title] * len(spans), [text[start:end] for start, end in spans])
    for part, part_share in zip(spans, shares, strict=True):
        yield from _parts(title, text, part, part_share, fullness)


def _nearest(places: list[int], place: int) -> int:
    after = bisect.bisect(places, place)
    return min(places[max(0, after - 1) : after + 1], key=lambda other: abs(other - place))


def _trimmed(text: str, cuts: list[int]) -> list[Span]:
    """The spans between cuts, without white space at their ends."""
    pieces = ((start, text[start:end]) for start, end in pairwise(cuts))
    return [(start + len(p) - len(p.lstrip()), start + len(p.rstrip())) for start, p in pieces if p.strip()]


def _split_batch(passages: pa.Table, start: int, cuts: dict[int, list[Span]]) -> pa.Table:
    batch = passages.slice(start, BATCH_ROWS)
    sources, parts = [], []
    known = [name for name in ("id", "text", "doc_id") if name in batch.column_names]
    for row, record in enumerate(batch.select(known).to_pylist()):
        for number, (first, last) in enumerate(cuts.get(start + row, [(0, len(record["text"]))])):
            sources.append(row)
            parts.append(
                {
                    "id": f"{record['id']}#{number}" if start + row in cuts else record["id"],
                    "text": record["text"][first:last],
                    "doc_id": record.get("doc_id") or record["id"],
                    "doc_position": number,
                    "doc_start": first,
                    "doc_end": last,
                }
            )
    new = pa.Table.from_pylist(parts)
    kept = batch.select([name for name in batch.column_names if name not in new.column_names]).take(sources)
    columns = {name: table[name] for table in (kept, new) for name in table.column_names}
    return pa.table({name: columns[name] for name in dict.fromkeys([*batch.column_names, *columns])})
