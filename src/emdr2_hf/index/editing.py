"""A new index from an old one, with passages added or removed. No kept passage is embedded again."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from emdr2_hf.errors import InputError
from emdr2_hf.index import faiss_search
from emdr2_hf.index.build import PassageEncoder, embed_rows
from emdr2_hf.index.corpus import Corpus
from emdr2_hf.index.store import SCANNED_AT_ONCE, IndexStore
from emdr2_hf.index.vectors import Vectors


def next_id(index: IndexStore) -> int:
    """The first number that is free for a passage that comes without an id."""
    ids = pa.chunked_array([*index.corpus.table["id"].chunks, *index.corpus.table["doc_id"].chunks])
    numbers = ids.filter(pc.match_substring_regex(ids, r"^[0-9]{1,15}$")).cast(pa.int64())
    return int(max(index.manifest.next_id, pc.max(numbers).as_py() + 1 if len(numbers) else 0))


def require_new_ids(index: IndexStore, new: pa.Table) -> None:
    for known in index.corpus.table.select(["id", "doc_id"]).columns:
        if taken := new["id"].filter(pc.is_in(new["id"], known)).to_pylist():
            raise InputError(f"The index already holds {taken[0]!r}. To replace a passage, remove it first.")


def with_passages(index: IndexStore, new: Corpus, encoder: PassageEncoder) -> IndexStore:
    require_new_ids(index, new.table)
    try:
        table = pa.concat_tables([index.corpus.table, new.table], promote_options="permissive")
    except pa.ArrowException as error:
        raise InputError(f"A column of the new passages has another type than in the index ({error}).") from None
    added = embed_rows(new.table, encoder, index.manifest.dtype, 0, progress=True)
    return _rebuilt(index, table, chain(_stored(index, np.arange(len(index))), added))


def without_passages(index: IndexStore, ids: list[str]) -> IndexStore:
    """An id names a passage, or all the passages of a document."""
    corpus = index.corpus
    gone = corpus.holds("id", ids) | corpus.holds("doc_id", ids)
    found = {row[name] for row in corpus.records(np.flatnonzero(gone).tolist()) for name in ("id", "doc_id")}
    if unknown := [key for key in ids if key not in found]:
        raise InputError(f"The index holds no passage or document {unknown[0]!r}. Nothing was removed.")
    if gone.all():
        raise InputError("That would remove every passage. To drop the index, set model.index = None.")
    return _rebuilt(index, corpus.table.filter(pa.array(~gone)), _stored(index, np.flatnonzero(~gone)))


def _stored(index: IndexStore, rows: np.ndarray) -> Iterator[np.ndarray]:
    return (index.vectors_of(rows[start : start + SCANNED_AT_ONCE]) for start in range(0, len(rows), SCANNED_AT_ONCE))


def _rebuilt(old: IndexStore, table: pa.Table, blocks: Iterable[np.ndarray]) -> IndexStore:
    corpus = Corpus(table)
    manifest = replace(old.manifest, count=len(corpus), corpus=corpus.digest, next_id=next_id(old))
    if old.vectors:
        return IndexStore(corpus, manifest, Vectors.collect(blocks, manifest.shape, manifest.dtype))
    approximate = faiss_search.emptied(old.content)
    for block in blocks:
        approximate.add(block.astype(np.float32, copy=False))
    return IndexStore(corpus, manifest, approximate)
