"""Reading many documents: on all cores, and without those that are as an index last saw them."""

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import xxhash

from emdr2_hf.data.documents.readers import Document, is_our_own, read_document
from emdr2_hf.errors import InputError, warn

# Starting the processes takes about as long as reading so much does.
_FILES_FOR_ALL_CORES, _BYTES_FOR_ALL_CORES = 500, 2_000_000
_BLOCK_BYTES = 2**16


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
                digest = xxhash.xxh3_64()
                while block := stream.read(_BLOCK_BYTES):
                    digest.update(block)
                digests[file.name] = digest.hexdigest()
    return digests


def unchanged_names(files: list[DocumentFile], digests: Mapping[str, str], known: Mapping[str, str]) -> set[str]:
    """Those that need no reading. The smallest is read in any case, to give a table the columns that documents have."""
    unchanged = [file for file in files if file.name in digests and digests[file.name] == known.get(file.name)]
    return {file.name for file in sorted(unchanged, key=_size)[1:]}


def read_documents(files: list[DocumentFile]) -> Iterator[Document | InputError]:
    """In order, each one's row or why it cannot be read. Plug-ins exist only in this process, so they read here."""
    shared = [file for file in files if is_our_own(file.reader)]
    if len(shared) < 2 or (len(shared) < _FILES_FOR_ALL_CORES and sum(map(_size, shared)) < _BYTES_FOR_ALL_CORES):
        yield from map(_read, files)
        return
    from joblib import Parallel, delayed  # unlike multiprocessing, it does not run the user's script again

    results = Parallel(-1, return_as="generator")(delayed(_read_elsewhere)(file, Path.cwd()) for file in shared)
    for file in files:
        row, remarks = next(results) if is_our_own(file.reader) else (_read(file), [])
        for message, category in remarks:
            warn(message, category)
        yield row


def _read(file: DocumentFile) -> Document | InputError:
    try:
        return read_document(file.path, file.name, file.reader)
    except InputError as error:
        return error


def _read_elsewhere(
    file: DocumentFile, working_folder: Path
) -> tuple[Document | InputError, list[tuple[str, type[Warning]]]]:
    os.chdir(working_folder)  # a worker outlives the call that started it
    with warnings.catch_warnings(record=True, action="always") as caught:
        row = _read(file)
    return row, [(str(warning.message), warning.category) for warning in caught or ()]


def _size(file: DocumentFile) -> int:
    try:
        return file.path.stat().st_size
    except OSError:
        return 0
