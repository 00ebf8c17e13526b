"""Which passages of an index a source that is read again has a say in."""

import os
from pathlib import Path

import numpy as np
import pyarrow as pa

from emdr2_hf.data.account import with_parents
from emdr2_hf.data.columns import how_to_name
from emdr2_hf.data.documents.outline import OUTLINE
from emdr2_hf.data.documents.readers import readable_suffixes, suffix
from emdr2_hf.data.folder_passages import files_of
from emdr2_hf.data.folders import WHOLE_FOLDER, name_of
from emdr2_hf.data.origins import Origin
from emdr2_hf.data.passages import Loaded
from emdr2_hf.data.tables import rows_of
from emdr2_hf.errors import InputError
from emdr2_hf.index.corpus import Corpus
from emdr2_hf.index.sync.changes import document_of


def files_held(passages: pa.Table) -> list[str | None]:
    """The file that each passage came from. An index of format 1 tells that only by a document's id."""
    suffixes = readable_suffixes()
    files = files_of(passages).to_pylist()
    for number, document in enumerate(passages["doc_id"].to_pylist()):
        if files[number] is None and suffix(Path(document or "")) in suffixes:
            files[number] = document
    return list(files)


def is_from_a_table(document: str | None, file: str | None) -> bool:
    return not (file and document and document.endswith(file))


def within(corpus: Corpus, part: Path) -> np.ndarray:
    """A mask of the passages whose file is that entry of a folder, or lies in it."""
    if part == WHOLE_FOLDER:
        return np.ones(len(corpus), bool)
    return np.array([bool(file) and name_of(part) in with_parents(file or "") for file in files_held(corpus.table)])


def sparing_unreadable(loaded: Loaded, corpus: Corpus, renewed: np.ndarray) -> tuple[Loaded, np.ndarray]:
    """What was read of a folder, and the passages that it replaces, both without the files that have come to harm."""
    account = loaded.account
    assert account is not None
    held = corpus.table.filter(renewed)
    files = files_held(held)
    account.expect(filter(None, dict.fromkeys(files)))
    documents = zip(held["doc_id"].to_pylist(), files, strict=True)
    tables = {file for document, file in documents if file and is_from_a_table(document, file)}
    for name in tables.intersection(account.documents):
        account.fail(name, _lost_its_column(Path(account.place, name)))
    failed = {file for file in set(files) if account.failed_at(file or ".")}
    if corpus.splitting is None and account.unreadable:  # in an index of format 1, a table's rows have no file
        failed.add(None)
    renewed = renewed.copy()
    renewed[renewed] = [file not in failed for file in files]
    return loaded.without_unreadable(), renewed


def require_still_a_table(loaded: Loaded, corpus: Corpus, origin: Origin) -> None:
    """Without its header, a single file of passages would be read as one document."""
    if loaded.account is None and origin.path and _is_one_document(loaded):
        first = corpus.records([int(corpus.sources.rows_of(origin).argmax())])[0]
        if is_from_a_table(first["doc_id"], first.get("file")):
            raise _lost_its_column(origin.path)


def folder_above(path: Path, corpus: Corpus, own: np.ndarray) -> Path | None:
    """The folder that `path` is a part of, if most files of the `own` passages are there, and some are in that part."""
    files = set(filter(None, files_held(corpus.table.filter(own))))
    names = {name for file in files for name in with_parents(file)}
    for folder in path.parents:
        if name_of(path.relative_to(folder)) in names:
            present = sum(os.path.lexists(folder / file) for file in files)
            if 2 * present > len(files):
                return folder
    return None


def resembles(loaded: Loaded, corpus: Corpus, origin: Origin) -> bool:
    """Whether these are the passages of `origin`, which has moved or never had a place: most documents are in both.

    Two tables can have the same ids, and two folders the same names, so some text must be the same too. Only files
    whose place was never known go by their names alone, since an earlier release may have read them differently.
    """
    held = corpus.table.filter(corpus.sources.rows_of(origin))
    first_texts: dict[str, str] = {}
    for row in rows_of(held, ["id", "doc_id", "text"]):
        first_texts.setdefault(document_of(row), row["text"])
    texts = set(first_texts.values())
    shared, is_proven = set(), False
    for row, numbered in zip(rows_of(loaded.table, ["id", "doc_id", "text", "file"]), loaded.numbered, strict=True):
        name = document_of(row)
        same_text = name in first_texts and first_texts[name] in row["text"]
        same_name = name in first_texts and not numbered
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
        name = loaded.table["id"][0].as_py() if _is_one_document(loaded) else None
        matching = own & np.array([file == name for file in files])
        return matching if matching.any() else own
    has_file = np.array([file is not None for file in files])
    # In an index of format 1, the rows of a folder's tables have no file.
    if not (own & has_file).any() or (loaded.account.tables and corpus.splitting is None):
        return own
    return own & has_file


def _is_one_document(loaded: Loaded) -> bool:
    return len(loaded.table) == 1 and OUTLINE in loaded.table.column_names


def _lost_its_column(path: Path) -> InputError:
    return InputError(
        f"{path} was a table of passages, and has no text column any more. Restore its header, or name the column: "
        + how_to_name("text", "NAME")
    )
