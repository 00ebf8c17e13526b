"""Matching what a source gives now with the passages that an index holds."""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from emdr2_hf.core.errors import InputError
from emdr2_hf.core.words import counted
from emdr2_hf.data.account import Account, Rules, first_of, with_parents
from emdr2_hf.data.documents.readers import readable_suffixes, suffix
from emdr2_hf.data.folders import files_of
from emdr2_hf.data.passages import Loaded, Origin
from emdr2_hf.data.records import TABLE_SUFFIXES, WHOLE_FOLDER, entry_name
from emdr2_hf.data.splitting import OUTLINE
from emdr2_hf.data.tables.arrow import rows_of
from emdr2_hf.data.tables.cells import how_to_name
from emdr2_hf.index.corpus import Corpus
from emdr2_hf.storage.digests import long_text_digest

# What has changed between an index's passages and those that its sources give now.


# A sync is refused if it loses more than half of a source's documents, or more than a third and at least so many.
_MANY = 5
_NAMES_SHOWN = 50


@dataclass(frozen=True)
class Changes:
    """What `sync_passages` did, as lists of document ids.

    Attributes:
        unreadable: why a file or folder could not be read, by its relative path. Its old passages were kept.
        embedded: the number of passages that had to be embedded.
        account: in words, what was read of each folder and what was left out.
    """

    added: list[str]
    changed: list[str]
    removed: list[str]
    unreadable: dict[str, str]
    embedded: int
    account: str = field(default="", repr=False)

    def __str__(self) -> str:
        counts = (f"{len(getattr(self, name)):,} {name}" for name in ("added", "changed", "removed", "unreadable"))
        return f"Documents: {', '.join(counts)}. Passages embedded: {self.embedded:,}."


def same_passages(old: pa.Table, new: pa.Table, untouched: np.ndarray) -> np.ndarray:
    """For each new row, an old one of its own with the same title and text, or -1. `untouched` has those known."""

    def keys(table: pa.Table, rows: np.ndarray) -> Iterator[bytes]:
        return map(_digest, rows_of(table.select(["title", "text"]).take(rows), ["title", "text"]))

    free = np.flatnonzero(_gone(old, untouched))
    unknown = np.flatnonzero(untouched < 0)
    rows = defaultdict[bytes, list[int]](list)
    for row, key in reversed(list(zip(free.tolist(), keys(old, free), strict=True))):
        rows[key].append(row)
    old_rows = untouched.copy()
    old_rows[unknown] = [rows[key].pop() if rows.get(key) else -1 for key in keys(new, unknown)]
    return old_rows


def touched_documents(
    old: pa.Table, new: pa.Table, untouched: np.ndarray, among: np.ndarray | None = None
) -> tuple[pa.Table, pa.Table]:
    """The old and the new passages of each document that has any which are not `untouched`.

    `among` marks the only old ones that count.
    """
    among = np.ones(len(old), bool) if among is None else among
    lost = _document_ids(old).filter(_gone(old, untouched) & among)
    gained = _document_ids(new).filter(untouched < 0)
    names = pa.chunked_array([*lost.chunks, *gained.chunks], pa.string()).unique()
    before = np.asarray(pc.is_in(_document_ids(old), names)) & among
    after = np.asarray(pc.is_in(_document_ids(new), names)) & ((untouched < 0) | among[untouched])
    return old.filter(before), new.filter(after)


def differences(old: pa.Table, new: pa.Table) -> tuple[list[str], list[str], list[str]]:
    """The documents that were added, changed and removed."""
    before = _document_digests(old, _compared_columns(old))
    after = _document_digests(new, _compared_columns(new))
    added = [name for name in after if name not in before]
    changed = [name for name, digest in after.items() if before.get(name, digest) != digest]
    removed = [name for name in before if name not in after]
    return added, changed, removed


def refuse_large_removal(place: str, old: pa.Table, new: pa.Table, total: int) -> None:
    """`old` and `new` are passages of a source that had `total` documents. One that has only moved is no loss."""
    before = _document_digests(old, ["text"])
    after = _document_digests(new, ["text"])
    arrived = {digest for name, digest in after.items() if name not in before}
    lost = [name for name, digest in before.items() if name not in after and digest not in arrived]
    share = len(lost) / max(total, 1)
    if share > 1 / 2 or (share > 1 / 3 and len(lost) >= _MANY):
        listed = "".join(f"\n  {name}" for name in first_of(lost, _NAMES_SHOWN))
        raise InputError(
            f"This would remove {len(lost):,} of the {counted(total, 'document')} from {place}:{listed}\n"
            "Nothing was changed. If they are meant to go, give --allow-removal or allow_removal=True."
        )


def _document_id(row: dict[str, Any]) -> str:
    return str(row.get("doc_id") or row["id"])


def _document_ids(passages: pa.Table) -> pa.ChunkedArray:
    return pc.coalesce(passages["doc_id"].cast(pa.string()), passages["id"].cast(pa.string()))


def _gone(old: pa.Table, untouched: np.ndarray) -> np.ndarray:
    gone = np.ones(len(old), bool)
    gone[untouched[untouched >= 0]] = False
    return gone


def _compared_columns(passages: pa.Table) -> list[str]:
    return sorted({*passages.column_names} - {"doc_position", "doc_start", "doc_end"})


def _document_digests(passages: pa.Table, columns: list[str]) -> dict[str, bytes]:
    """A digest of each one's passages, whatever columns the other documents have brought."""
    digests = defaultdict[str, bytes](bytes)
    for row in rows_of(passages, list({"id", "doc_id", *columns})):
        filled = {name: row[name] for name in columns if row[name] is not None}
        own = {name: value if isinstance(value, list) else [value] for name, value in filled.items()}
        digests[_document_id(row)] = _digest([digests[_document_id(row)], own])
    return dict(digests)


def _digest(value: object) -> bytes:
    return long_text_digest(repr(value))


# Ids for a source's passages that no other source's have.


def ids_in(passages: pa.Table) -> set[str]:
    """Those of the passages and of their documents."""
    return {key for row in rows_of(passages, ["id", "doc_id"]) for key in row.values() if key}


def row_ids_in(passages: pa.Table) -> set[str]:
    """Those of the passages and of the rows that they were cut from. Two tables of a folder may share a `doc_id`."""
    ids = passages["id"].to_pylist()
    return {*ids, *pc.replace_substring_regex(passages["id"], r"#\d+$", "").unique().to_pylist()}


def given_again(held: pa.Table, loaded: Loaded) -> np.ndarray:
    """A mask of the `held` passages whose documents the source has too. A row's number counts only with its text."""
    rows = zip(rows_of(loaded.table, ["id", "doc_id", "text"]), loaded.numbered, strict=True)
    texts = {_document_id(row): row["text"] if numbered else "" for row, numbered in rows}
    again = []
    for row in rows_of(held, ["id", "doc_id", "text"]):
        name = _document_id(row)
        again.append(name in texts and (not texts[name] or row["text"] in texts[name]))
    return np.array(again, bool)


def with_free_ids(loaded: Loaded, taken: set[str]) -> pa.Table:
    """Where an id is `taken`, a row gets the lowest free number, and a file's id gets its folder's name in front."""
    table = loaded.table
    own = ids_in(table) if taken else set()
    if taken.isdisjoint(own):
        return table
    numbers = (key for key in map(str, count(loaded.origin.first_id)) if key not in taken and key not in own)
    new_ids = {}
    for row, numbered in zip(rows_of(table, ["id", "doc_id", "file"]), loaded.numbered, strict=True):
        if row["id"] in taken and numbered:
            new_ids[row["id"]] = next(numbers)
        elif row["id"] in taken and row["id"] == row.get("file"):
            new_ids[row["id"]] = _qualified(row["id"], loaded, taken)
        elif row["id"] in taken:
            raise _clash(row["id"], loaded)
        elif _document_id(row) in taken:
            raise _clash(_document_id(row), loaded)
    for name in {"id", "doc_id"} & {*table.column_names}:
        values = [new_ids.get(key, key) for key in table[name].to_pylist()]
        table = table.set_column(table.column_names.index(name), name, pa.array(values, pa.string()))
    return table


def _qualified(name: str, loaded: Loaded, taken: set[str]) -> str:
    """As in "wiki/README.md", or "wiki-2/README.md" if that is taken too. One folder's name gives no path away."""
    if loaded.origin.path is None:
        raise _clash(name, loaded)
    folder = (loaded.origin.path if loaded.account else loaded.origin.path.parent).name
    own = set(loaded.account.documents) if loaded.account else set()
    candidates = (entry_name(Path(folder if number == 1 else f"{folder}-{number}", name)) for number in count(1))
    return next(key for key in candidates if key not in taken and key not in own)


def _clash(key: str, loaded: Loaded) -> InputError:
    return InputError(
        f"The id {key!r} in {loaded.origin.place or 'the given rows'} belongs to a passage from elsewhere. "
        "Give the rows other ids, or if they replace that source, remove its passages first. Nothing was changed."
    )


# Which passages of an index a source that is read again has a say in.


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


def _is_from_a_table(document: str | None, file: str | None) -> bool:
    return not (file and document and document.endswith(file))


def place_in_folder(document: str | None, file: str | None) -> tuple[bool, tuple[str, ...]]:
    """The key that sorts passages as a folder is read: its tables, and then its documents."""
    return not _is_from_a_table(document, file), tuple(file.split("/") if file else ())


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
    files = set(files_held(corpus.table.filter(corpus.sources.rows_of(origin) & rows_within(corpus, part))))
    gone = [file and not (os.path.lexists(origin.path / file) and rules.reaches(Path(file))) for file in files]
    return bool(gone) and all(gone)


def rows_within(corpus: Corpus, part: Path) -> np.ndarray:
    """A mask of the passages whose file is that entry of a folder, or lies in it."""
    if part == WHOLE_FOLDER:
        return np.ones(len(corpus), bool)
    return np.array([bool(file) and entry_name(part) in with_parents(file or "") for file in files_held(corpus.table)])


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
    tables = {file for document, file in documents if file and _is_from_a_table(document, file)}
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
    if loaded.account is None and loaded.origin.path and _is_one_document(loaded):
        held = corpus.table.filter(corpus.sources.rows_of(origin))
        if all(map(_is_from_a_table, held["doc_id"].to_pylist(), files_held(held))):
            raise _lost_its_column(loaded.origin.path)


def _is_one_document(loaded: Loaded) -> bool:
    return len(loaded.table) == 1 and OUTLINE in loaded.table.column_names


def _lost_its_column(path: Path) -> InputError:
    return InputError(
        f"{path} was a table of passages, and has no text column any more. Restore its header, or name the column: "
        + how_to_name("text", "NAME")
    )


# Telling a source by its content, where it has moved or the index was never told its place.


_FEW_FILES = 2  # so few may be found in a folder by chance
_ROWS_COMPARED = 10
_CHARACTERS_COMPARED = 40


def folder_above(path: Path, corpus: Corpus, own: np.ndarray) -> Path | None:
    """The folder that `path` is a part of, if most files of the `own` passages are there."""
    files = set(filter(None, files_held(corpus.table.filter(own))))
    if files == {path.name} and path.is_file():  # it was indexed alone
        return None
    names = {name for file in files for name in with_parents(file)}
    for folder in path.parents:
        if len(files) > _FEW_FILES or entry_name(path.relative_to(folder)) in names:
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
        first_texts.setdefault(_document_id(row), row["text"])
    texts = set(first_texts.values())
    shared = set()
    is_proven = False
    for row, numbered in zip(rows_of(loaded.table, ["id", "doc_id", "text", "file"]), loaded.numbered, strict=True):
        name = _document_id(row)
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
        name = loaded.table["id"][0].as_py() if _is_one_document(loaded) else None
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
    starts = [row["text"][:_CHARACTERS_COMPARED] for row in first if _is_from_a_table(row["doc_id"], row.get("file"))]
    for row in rows_of(loaded.table, ["id", "text", OUTLINE]):
        is_spreadsheet = row.get(OUTLINE) and suffix(Path(row["id"])) in TABLE_SUFFIXES
        if is_spreadsheet and 2 * sum(start in row["text"] for start in starts) > len(starts):
            return True
    return False
