"""Which passages of an index a source that is read again has a say in."""

import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from emdr2_hf.data.account import Account, with_parents
from emdr2_hf.data.columns import how_to_name
from emdr2_hf.data.documents.outline import OUTLINE
from emdr2_hf.data.documents.readers import readable_suffixes, suffix
from emdr2_hf.data.folder_passages import files_of
from emdr2_hf.data.folders import WHOLE_FOLDER, name_of
from emdr2_hf.data.ignoring import Rules
from emdr2_hf.data.origins import Origin
from emdr2_hf.data.passages import Loaded
from emdr2_hf.errors import InputError
from emdr2_hf.index.corpus import Corpus
from emdr2_hf.index.sync.ids import row_ids_in


def files_held(passages: pa.Table) -> list[str | None]:
    """The file that each passage came from. An index of format 1 tells that only by a document's id."""
    files = files_of(passages).to_pylist()
    if None not in files:
        return list(files)
    suffixes = readable_suffixes()
    for number, document in enumerate(passages["doc_id"].to_pylist()):
        if files[number] is None and suffix(document or "") in suffixes:
            files[number] = document
    return list(files)


def is_from_a_table(document: str | None, file: str | None) -> bool:
    return not (file and document and document.endswith(file))


def place_in_folder(document: str | None, file: str | None) -> tuple[bool, tuple[str, ...]]:
    """The key that sorts passages as a folder is read: its tables, and then its documents."""
    return not is_from_a_table(document, file), tuple(file.split("/") if file else ())


def whose_file_is_there(corpus: Corpus, rows: np.ndarray, loaded: Loaded) -> np.ndarray:
    """A mask of those `rows` whose file is still in the folder that was read."""
    there = np.zeros(len(corpus), bool)
    if loaded.account:
        files = files_held(corpus.table.filter(rows))
        others = set(filter(None, files)) - loaded.account.unchanged
        present = loaded.account.unchanged | {f for f in others if os.path.lexists(Path(loaded.account.place, f))}
        there[rows] = [file in present for file in files]
    return there


def is_given_up(corpus: Corpus, origin: Origin, part: Path) -> bool:
    """Whether each file that has given passages in this part of a folder is deleted or left out by a rule."""
    if origin.path is None or not origin.path.is_dir():
        return False
    rules = Rules(origin.path, origin.exclude or ())
    files = set(files_held(corpus.table.filter(corpus.sources.rows_of(origin) & within(corpus, part))))
    gone = [file and not (os.path.lexists(origin.path / file) and rules.reaches(Path(file))) for file in files]
    return bool(gone) and all(gone)


def within(corpus: Corpus, part: Path) -> np.ndarray:
    """A mask of the passages whose file is that entry of a folder, or lies in it."""
    if part == WHOLE_FOLDER:
        return np.ones(len(corpus), bool)
    return np.array([bool(file) and name_of(part) in with_parents(file or "") for file in files_held(corpus.table)])


def of_unchanged_files(corpus: Corpus, loaded: Loaded) -> np.ndarray:
    """A mask of the passages whose files have the names of those that needed no reading."""
    names = pa.array(list(loaded.account.unchanged if loaded.account else ()), pa.string())
    return np.asarray(pc.is_in(files_of(corpus.table), names))


def sparing_unreadable(
    loaded: Loaded, corpus: Corpus, own: np.ndarray, renewed: np.ndarray
) -> tuple[Loaded, np.ndarray]:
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
    stays = own & ~_without_failed(corpus, renewed, account)
    _fail_tables_with_held_ids(loaded, corpus.table.filter(whose_file_is_there(corpus, stays, loaded)), account)
    return loaded.without_unreadable(), _without_failed(corpus, renewed, account)


def _without_failed(corpus: Corpus, rows: np.ndarray, account: Account) -> np.ndarray:
    files = files_held(corpus.table.filter(rows))
    failed = {file for file in set(files) if account.failed_at(file or ".")}
    if corpus.splitting is None and account.unreadable:  # in an index of format 1, a table's rows have no file
        failed.add(None)
    sound = rows.copy()
    sound[rows] = [file not in failed for file in files]
    return sound


def _fail_tables_with_held_ids(loaded: Loaded, held: pa.Table, account: Account) -> None:
    """A table does not displace the rows of another one, whose passages stay."""
    taken = row_ids_in(held)
    if not taken:
        return
    rows = zip(loaded.table["id"].to_pylist(), files_of(loaded.table).to_pylist(), loaded.numbered, strict=True)
    for key, file, numbered in rows:
        if key in taken and not numbered and file not in account.unreadable:
            problem = f"the id {key!r} belongs to a passage of another file in the folder"
            account.fail(file, InputError(f"{Path(account.place, file)}: {problem}."))


def require_still_a_table(loaded: Loaded, corpus: Corpus, origin: Origin) -> None:
    """Without its header, a single file of passages would be read as one document."""
    if loaded.account is None and loaded.origin.path and is_one_document(loaded):
        held = corpus.table.filter(corpus.sources.rows_of(origin))
        if all(map(is_from_a_table, held["doc_id"].to_pylist(), files_held(held))):
            raise _lost_its_column(loaded.origin.path)


def is_one_document(loaded: Loaded) -> bool:
    return len(loaded.table) == 1 and OUTLINE in loaded.table.column_names


def _lost_its_column(path: Path) -> InputError:
    return InputError(
        f"{path} was a table of passages, and has no text column any more. Restore its header, or name the column: "
        + how_to_name("text", "NAME")
    )
