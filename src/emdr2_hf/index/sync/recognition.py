"""Telling a source by its content, where it has moved or the index was never told its place."""

import os
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa

from emdr2_hf.data.account import with_parents
from emdr2_hf.data.documents.outline import OUTLINE
from emdr2_hf.data.documents.readers import suffix
from emdr2_hf.data.folders import TABLE_SUFFIXES, name_of
from emdr2_hf.data.origins import Origin
from emdr2_hf.data.passages import Loaded
from emdr2_hf.data.tables import rows_of
from emdr2_hf.index.corpus import Corpus
from emdr2_hf.index.sync.changes import document_of
from emdr2_hf.index.sync.owners import files_held, is_from_a_table, is_one_document, place_in_folder

_FEW_FILES = 2  # so few may be found in a folder by chance
_ROWS_COMPARED, _CHARACTERS_COMPARED = 10, 40


def folder_above(path: Path, corpus: Corpus, own: np.ndarray) -> Path | None:
    """The folder that `path` is a part of, if most files of the `own` passages are there."""
    files = set(filter(None, files_held(corpus.table.filter(own))))
    if files == {path.name} and path.is_file():  # it was indexed alone
        return None
    names = {name for file in files for name in with_parents(file)}
    for folder in path.parents:
        if len(files) > _FEW_FILES or name_of(path.relative_to(folder)) in names:
            present = sum(os.path.lexists(folder / file) for file in files)
            if 2 * present > len(files):
                return folder
    return None


def resembles(loaded: Loaded, corpus: Corpus, origin: Origin) -> bool:
    """Whether these are the passages of `origin`, which has moved or never had a place: most documents are in both.

    Two tables can have the same ids, and two folders the same names, so some text must be the same too. Only files
    whose place was never known go by their names alone, since an earlier release may have read them differently. If
    only one source lacks its place, one file with the same name and text is enough.
    """
    held = corpus.table.filter(corpus.sources.rows_of(origin))
    if origin.place is None and _has_its_rows_as_a_document(loaded, held):
        return True
    unplaced = [other for other in corpus.sources.origins if other.place is None]
    one_file_will_do = unplaced == [origin] and loaded.account is not None
    first_texts: dict[str, str] = {}
    for row in rows_of(held, ["id", "doc_id", "text"]):
        first_texts.setdefault(document_of(row), row["text"])
    texts = set(first_texts.values())
    shared, is_proven = set(), False
    for row, numbered in zip(rows_of(loaded.table, ["id", "doc_id", "text", "file"]), loaded.numbered, strict=True):
        name = document_of(row)
        same_text = name in first_texts and first_texts[name] in row["text"]
        same_name = name in first_texts and not numbered
        if same_text and one_file_will_do and name == row.get("file"):
            return True
        if numbered and row["text"] in texts:  # a row's number shifts when another row goes
            same_text = True
        if same_text or same_name:
            shared.add(name)
        is_proven = is_proven or same_text or (same_name and origin.place is None and name == row.get("file"))
    return is_proven and 2 * len(shared) > min(len(first_texts), len(loaded.table))


def claimed_rows(loaded: Loaded, corpus: Corpus, origin: Origin) -> np.ndarray:
    """A mask of the passages of `origin` that are taken to have come from what it resembles.

    If its place was never known, it may be a mix of sources. A document then claims only its own passages, and a folder
    only those of files, unless no passage names one.
    """
    own = corpus.sources.rows_of(origin)
    if origin.place or loaded.origin.in_memory:
        return own
    files = files_held(corpus.table)
    if loaded.account is None:
        name = loaded.table["id"][0].as_py() if is_one_document(loaded) else None
        matching = own & np.array([file == name for file in files])
        return matching if matching.any() else own
    has_file = np.array([file is not None for file in files])
    # In an index of format 1, the rows of a folder's tables have no file.
    if not (own & has_file).any() or (loaded.account.tables and corpus.splitting is None):
        return own
    return has_file & rows_from(Path(loaded.account.place), corpus, origin)


def rows_from(folder: Path, corpus: Corpus, origin: Origin) -> np.ndarray:
    """A mask of the passages of `origin`, without those that an earlier release has read from another folder.

    It did not note where one ends. But a folder is read in order, so a step back in that order begins the next.
    """
    own = corpus.sources.rows_of(origin)
    if origin.split is not None:
        return own
    filed = own & np.array([file is not None for file in files_held(corpus.table)])
    if not filed.any():
        return own
    held = corpus.table.filter(filed)
    files = files_held(held)
    places = map(place_in_folder, held["doc_id"].to_pylist(), files)
    runs = np.cumsum([False, *(second < first for first, second in pairwise(places))])
    present = {file for file in set(files) if os.path.lexists(folder / str(file))}
    own[filed] = np.isin(runs, runs[[file in present for file in files]])
    return own


def _has_its_rows_as_a_document(loaded: Loaded, held: pa.Table) -> bool:
    """A table is read as a document if its header is broken, or if its text column was named and is not now."""
    first = rows_of(held[:_ROWS_COMPARED], ["doc_id", "file", "text"])
    starts = [row["text"][:_CHARACTERS_COMPARED] for row in first if is_from_a_table(row["doc_id"], row.get("file"))]
    for row in rows_of(loaded.table, ["id", "text", OUTLINE]):
        is_spreadsheet = row.get(OUTLINE) and suffix(Path(row["id"])) in TABLE_SUFFIXES
        if is_spreadsheet and 2 * sum(start in row["text"] for start in starts) > len(starts):
            return True
    return False
