"""A new index from an old one, with passages added or removed. No kept passage is embedded again."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from emdr2_hf.core.errors import InputError, warn
from emdr2_hf.data.account import Rules
from emdr2_hf.data.passages import Loaded, Origin, read_passages
from emdr2_hf.data.records import WHOLE_FOLDER, Source
from emdr2_hf.data.tables.arrow import concatenated
from emdr2_hf.index import faiss_search
from emdr2_hf.index.bm25 import Keywords
from emdr2_hf.index.build import PassageEncoder, embed_rows
from emdr2_hf.index.corpus import Corpus, Sources
from emdr2_hf.index.matching import files_held
from emdr2_hf.index.store import SCANNED_AT_ONCE, IndexStore
from emdr2_hf.index.vectors import Vectors

Edit = tuple[Corpus, np.ndarray]  # the new passages, and for each its row in the old index, or -1


def next_id(index: IndexStore) -> int:
    """The first number that is free for a passage that comes without an id."""
    ids = pa.chunked_array([*index.corpus.table["id"].chunks, *index.corpus.table["doc_id"].chunks])
    numbers = ids.filter(pc.match_substring_regex(ids, r"^[0-9]{1,15}$")).cast(pa.int64())
    past_the_highest = pc.max(numbers).as_py() + 1 if len(numbers) else 0
    return int(max(index.manifest.next_id, past_the_highest))


def require_new_ids(index: IndexStore, new: pa.Table) -> None:
    for known in index.corpus.table.select(["id", "doc_id"]).columns:
        taken = new["id"].filter(pc.is_in(new["id"], known)).to_pylist()
        if taken:
            raise InputError(f"The index already holds {taken[0]!r}. To replace a passage, remove it first.")


def warn_of_copies(old: pa.Table, new: pa.Table) -> None:
    """A file's id is its path within what was indexed, so one file may come again under another id."""
    added = set(filter(None, files_held(new)))
    if not added:
        return
    names = {Path(file).name for file in added}
    held = set(filter(None, files_held(old)))
    for name in sorted(file for file in held if Path(file).name in names):
        twin = next((file for file in sorted(added) if file.endswith(f"/{name}") or name.endswith(f"/{file}")), None)
        if twin:
            warn(
                f"{twin!r} is added beside {name!r}. If they are one file, both versions will now be retrieved: "
                "remove the old one, or use sync_passages(folder), which replaces what has changed."
            )
            return


def warn_of_mixing(old: Corpus, new: Corpus) -> None:
    """An index that does not say how it was split has cut a table's rows as we do, but not documents."""
    if old.splitting != new.splitting and (old.splitting or "file" in new.table.column_names):
        warn(
            f"The index now mixes two ways of splitting: {old.splitting or 'that of an earlier release'}, and "
            f"{new.splitting}. Index all its sources again to have one."
        )


def joined_passages(*tables: pa.Table) -> pa.Table:
    try:
        return concatenated(list(tables))
    except pa.ArrowException as error:
        raise InputError(f"A column of the new passages has another type than in the index ({error}).") from None


def read_addition(index: IndexStore, source: Source) -> Loaded:
    """A file or a subfolder of an indexed folder is read as a part of that, so that a sync knows it again."""
    given = Origin.of(source, first_id=next_id(index))
    known, part = _holder(index.corpus, given)
    if known is None or part == WHOLE_FOLDER or given.is_missing:
        return read_passages(source, given)
    return read_passages(str(known.place), replace(known, first_id=given.first_id), part)


def with_passages(index: IndexStore, new: Corpus) -> Edit:
    require_new_ids(index, new.table)
    sources = index.corpus.sources + Sources.of(_owner(index.corpus, new.sources.origins[0]), len(new))
    corpus = Corpus(joined_passages(index.corpus.table, new.table), index.corpus.splitting, sources)
    warn_of_copies(index.corpus.table, new.table)
    warn_of_mixing(index.corpus, new)
    return corpus, np.concatenate([np.arange(len(index)), np.full(len(new), -1)])


def _owner(corpus: Corpus, given: Origin) -> Origin | None:
    """The source that added passages count to. Rows count to none, so no sync removes them."""
    if given.in_memory:
        return None
    return _holder(corpus, given)[0] or given


def _holder(corpus: Corpus, given: Origin) -> tuple[Origin | None, Path]:
    """The source that `given` is a part of, unless it leaves that out; and the part."""
    known, part = corpus.sources.holding(given)
    is_read = known and Rules(known.path or Path(), known.exclude or ()).reaches(part)
    return (known if is_read else None), part


def without_passages(index: IndexStore, ids: list[str]) -> Edit:
    """An id names a passage, or all the passages of a document."""
    corpus = index.corpus
    gone = corpus.holds("id", ids) | corpus.holds("doc_id", ids)
    found = {row[name] for row in corpus.records(np.flatnonzero(gone).tolist()) for name in ("id", "doc_id")}
    unknown = [key for key in ids if key not in found]
    if unknown:
        raise InputError(f"The index holds no passage or document {unknown[0]!r}. Nothing was removed.")
    return without_rows(corpus, gone), np.flatnonzero(~gone)


def without_rows(corpus: Corpus, gone: np.ndarray) -> Corpus:
    """`gone` is a mask of the passages. The next sync reads their files again."""
    rest = corpus.without(gone)
    for origin in rest.sources.origins:
        files = files_held(corpus.table.filter(gone & corpus.sources.rows_of(origin)))
        rest.sources = rest.sources.forgetting(origin, set(filter(None, files)))
    return rest


def edited(old: IndexStore, edit: Edit, kinds: list[Keywords], encoder: PassageEncoder | None = None) -> IndexStore:
    """`encoder` embeds the new passages, if there are any."""
    corpus, sources = edit
    content: dict[str, Any] = {
        "count": len(corpus),
        "corpus": corpus.digest,
        "columns": corpus.table.column_names,
        "splitting": corpus.splitting,
        "next_id": next_id(old),
    }
    manifest = replace(old.manifest, **content)
    added = corpus.table.filter(pa.array(sources < 0))
    embedded = embed_rows(added, encoder, manifest.dtype, 0, progress=True) if encoder else ()
    new = chain.from_iterable(embedded)

    def blocks() -> Iterator[np.ndarray]:
        for start in range(0, len(sources), SCANNED_AT_ONCE):
            rows = sources[start : start + SCANNED_AT_ONCE]
            block = np.array(old.vectors_of(np.maximum(rows, 0)))
            for place in np.flatnonzero(rows < 0):
                block[place] = next(new)
            yield block

    corpus.inherit_keywords(old.corpus, sources, kinds)
    if old.vectors:
        return IndexStore(corpus, manifest, Vectors.collect(blocks(), manifest.shape, manifest.dtype))
    approximate = faiss_search.emptied(old.content)
    for block in blocks():
        faiss_search.add(approximate, block)
    return IndexStore(corpus, manifest, approximate)
