"""Reading many documents: on all cores, and without those that are as an index last saw them."""

import hashlib
import multiprocessing
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from emdr2_hf.data.documents.readers import Document, is_our_own, read_document
from emdr2_hf.errors import InputError, warn

# Starting the processes takes about as long as reading so much does.
_FILES_FOR_ALL_CORES, _BYTES_FOR_ALL_CORES = 500, 2_000_000
_TURNS_OF_A_PROCESS = 100
_NEW_DIGEST: Any = xxhash.xxh3_64  # it has hashlib's methods, but not its type


@dataclass(frozen=True)
class DocumentFile:
    """`name` is its path within its folder, and `reader` the name of the document reader for it."""

    name: str
    path: Path
    reader: str


def content_digests(files: list[DocumentFile]) -> dict[str, str]:
    """By name. A file that a plug-in reads has none, since the plug-in may have changed."""
    digests = {}
    for file in files:
        if is_our_own(file.reader):
            with suppress(OSError), file.path.open("rb", buffering=0) as stream:  # reading it will say what is wrong
                digests[file.name] = hashlib.file_digest(stream, _NEW_DIGEST).hexdigest()
    return digests


def unchanged_names(files: list[DocumentFile], digests: Mapping[str, str], known: Mapping[str, str]) -> set[str]:
    """Those that need no reading. The smallest is read in any case, to give a table the columns that documents have."""
    unchanged = [file for file in files if file.name in digests and digests[file.name] == known.get(file.name)]
    return {file.name for file in sorted(unchanged, key=_size)[1:]}


def read_documents(files: list[DocumentFile]) -> Iterator[Document | InputError]:
    """In order, each one's row or why it cannot be read. Plug-ins exist only in this process, so they read here."""
    shared = [file for file in files if is_our_own(file.reader)]
    processes = _processes_for(shared)
    if processes < 2:
        yield from map(_read, files)
        return
    import loky  # unlike multiprocessing, it does not run the user's script again

    pool = loky.ProcessPoolExecutor(processes)
    try:
        results = pool.map(_read_elsewhere, shared, chunksize=1 + len(shared) // (_TURNS_OF_A_PROCESS * processes))
        for file in files:
            row, remarks = next(results) if is_our_own(file.reader) else (_read(file), [])
            for message, category in remarks:
                warn(message, category)
            yield row
    finally:
        pool.shutdown(kill_workers=True)  # a process that multiprocessing has started would wait for them at its end


def _processes_for(files: list[DocumentFile]) -> int:
    is_much = len(files) >= _FILES_FOR_ALL_CORES or sum(map(_size, files)) >= _BYTES_FOR_ALL_CORES
    if not is_much or multiprocessing.current_process().daemon:  # a daemon may start none
        return 1
    import loky

    return min(int(loky.cpu_count()), len(files))


def _read(file: DocumentFile) -> Document | InputError:
    try:
        return read_document(file.path, file.name, file.reader)
    except InputError as error:
        return error


def _read_elsewhere(file: DocumentFile) -> tuple[Document | InputError, list[tuple[str, type[Warning]]]]:
    with warnings.catch_warnings(record=True, action="always") as caught:
        row = _read(file)
    return row, [(str(warning.message), warning.category) for warning in caught or ()]


def _size(file: DocumentFile) -> int:
    try:
        return file.path.stat().st_size
    except OSError:
        return 0
