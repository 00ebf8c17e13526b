"""The examples for masked salient spans: from a tagger, through a cache on disk, or from a pre-tagged file."""

import functools
import json
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from datasets import Dataset
from huggingface_hub import cached_assets_path

from emdr2_hf._files import make_folder, reading
from emdr2_hf._progress import progress_bar
from emdr2_hf.components.taggers import span_taggers
from emdr2_hf.data.cells import required_text
from emdr2_hf.data.records import read_records
from emdr2_hf.data.sentences import sentence_spans
from emdr2_hf.data.tables import as_dataset, build_dataset, read_table, write_tables
from emdr2_hf.errors import InputError
from emdr2_hf.index.corpus import Corpus
from emdr2_hf.training.arguments import RunArguments
from emdr2_hf.training.ranks import Ranks

_SCHEMA = pa.schema({"row": pa.int64(), "sentence": pa.string(), "spans": pa.list_(pa.list_(pa.int64()))})
_FILE_ROWS, _TAGGED_AT_ONCE = 4096, 128  # passages
_SENTENCE_WORDS = range(4, 81)  # a shorter sentence gives no clue, and a longer one leaves a passage no room


def tagged_sentences(corpus: Corpus, args: RunArguments, ranks: Ranks) -> Dataset:
    table = _from_file(args.tagged, corpus) if args.tagged else _from_tagger(corpus, args, ranks)
    if not len(table):
        raise InputError("No sentence of the passages has a span to mask. Try another --tagger.")
    return as_dataset(table)


def _from_tagger(corpus: Corpus, args: RunArguments, ranks: Ranks) -> pa.Table:
    make_tagger = span_taggers.get(args.tagger)
    tagger = functools.cache(lambda: make_tagger(args.tagger_model, ranks.accelerator.device))
    wanted = args.tag_passages or (args.max_steps * args.batch_size if args.max_steps else len(corpus))
    rows = np.random.default_rng(0).permutation(len(corpus))[:wanted].tolist()
    key = xxhash.xxh3_64_hexdigest(json.dumps([corpus.digest, args.tagger, args.tagger_model, args.language]).encode())
    folder = Path(args.tag_cache or cached_assets_path("emdr2_hf", "spans")) / key
    make_folder(folder)

    def tag(part: list[int]) -> pa.Table:
        texts = zip(part, (record["text"] for record in corpus.records(part)), strict=True)
        found = [(row, text[start:end]) for row, text in texts for start, end in sentence_spans(text, args.language)]
        found = [(row, sentence) for row, sentence in found if len(sentence.split()) in _SENTENCE_WORDS]
        spans = tagger()([sentence for _, sentence in found]) if found else []
        bar.update(len(part) * ranks.count)
        tagged = zip(found, spans, strict=True)
        return pa.Table.from_pylist(
            [{"row": row, "sentence": text, "spans": _apart(own)} for (row, text), own in tagged if own], _SCHEMA
        )

    def cached(start: int) -> Path:
        block = rows[start : start + _FILE_ROWS]
        path = folder / f"{start}-{len(block)}.arrow"
        if not path.exists():
            parts = [tag(block[n : n + _TAGGED_AT_ONCE]) for n in range(0, len(block), _TAGGED_AT_ONCE)]
            write_tables(unfinished := folder / f".{uuid.uuid4().hex}", parts, _SCHEMA)
            unfinished.replace(path)
        return path

    starts, tables = range(0, len(rows), _FILE_ROWS), []
    with progress_bar(ranks.is_main, total=len(rows), desc="Tagging", unit="passage", leave=False, delay=1) as bar:
        list(ranks.map(cached, starts))
        for path in map(cached, starts):  # tags again only on a machine that does not share the cache
            with reading(path):
                tables.append(read_table(path))
    return pa.concat_tables(tables)


def _from_file(path: str, corpus: Corpus) -> pa.Table:
    def examples() -> Iterator[dict[str, Any]]:
        for place, record in read_records(path):
            sentence = required_text(place, record, "sent_text")
            if not isinstance(entities := record.get("linguistic_ent"), list):
                raise InputError(f"{place}: linguistic_ent must be a list of [text, type, start, end].")
            if spans := [_entity_span(place, sentence, entity) for entity in entities]:
                yield {"id": required_text(place, record, "doc_id"), "sentence": sentence, "spans": _apart(spans)}

    table = build_dataset(path, examples()).data.table
    rows = pc.index_in(table["id"], corpus.table["id"])
    if rows.null_count:
        unknown = table["id"].filter(pc.is_null(rows))[0].as_py()
        raise InputError(
            f"{path}: doc_id {unknown!r} is no passage's id. If that passage was split, use --split never."
        )
    return table.drop_columns("id").append_column("row", rows)


def _entity_span(place: str, sentence: str, entity: Any) -> tuple[int, int]:
    match entity:
        case [str(text), _, int(start), int(end)] if text.strip() and text in sentence:
            if start < 0 or sentence[start:end] != text:  # the offsets count from the passage's start, or count tokens
                start = sentence.index(text)
            return start, start + len(text)
    raise InputError(f"{place}: {entity!r:.80} is not the [text, type, start, end] of an entity in the sentence.")


def _apart(spans: Iterable[tuple[int, int]]) -> list[list[int]]:
    """Sorted, with overlapping spans joined."""
    joined: list[list[int]] = []
    for start, end in sorted(spans):
        if joined and start < joined[-1][1]:
            joined[-1][1] = max(joined[-1][1], int(end))
        else:
            joined.append([int(start), int(end)])
    return joined
