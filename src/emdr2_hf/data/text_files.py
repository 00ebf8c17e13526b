"""A file's bytes and text, within limits on its size."""

import gzip
import io
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import chardet
import webencodings
from bs4.dammit import EncodingDetector

from emdr2_hf.core.errors import InputError, warn
from emdr2_hf.core.words import counted

# How large input may be. Real data stays far below these limits; past them, refusing is quicker than trying.


QUESTION_CHARACTERS = 10_000
ROW_CHARACTERS = 100_000_000  # a SQuAD file counts as one row
NESTING = 32
_EXPANSION = 100
_ALWAYS_UNPACKED = 256_000_000


def require_question_length(place: str, question: str) -> None:
    if len(question) > QUESTION_CHARACTERS:
        raise InputError(f"{place} has {len(question):,} characters, above the limit of {QUESTION_CHARACTERS:,}.")


def require_row_size(place: str, characters: int) -> None:
    if characters > ROW_CHARACTERS:
        raise InputError(f"{place}: the row is longer than the limit of {ROW_CHARACTERS:,} characters.")


def require_unpacked_size(path: Path, size: int, packed: int | None = None) -> None:
    """`packed` is how many of the file's bytes gave that size, if not all."""
    if size > _ALWAYS_UNPACKED and size > _EXPANSION * (packed or path.stat().st_size):
        raise InputError(
            f"{path} unpacks to over {_ALWAYS_UNPACKED // 10**6} MB and over {_EXPANSION} times its size, "
            "which is the limit. If it is sound, save it uncompressed."
        )


def too_deep(place: str) -> InputError:
    return InputError(f"{place}: values are nested deeper than the limit of {NESTING} levels.")


def size_of(place: str, value: Any, depth: int = 0) -> int:
    """About how many characters a row holds. Refuses one that is nested too deeply."""
    if isinstance(value, str | bytes):
        return len(value)
    if not isinstance(value, dict | list | tuple):
        return 1
    if depth >= NESTING:
        raise too_deep(place)
    items = value.values() if isinstance(value, dict) else value
    return sum(size_of(place, item, depth + 1) for item in items)


# Reading, whatever the compression, the encoding and the line ends.


_BLOCK = 2**20  # bytes
_JUDGED_BY = 2**23  # bytes
_UNICODE = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_WINDOWS = [*(f"cp{n}" for n in range(1250, 1258)), "cp932", "gb18030", "cp949", "big5"]
# What sets a terminal's colours and cursor, its title or a link, and its character set.
_TERMINAL_CODE = r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\([0B]|[=>78])"


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as probe:
        zipped = probe.read(2) == b"\x1f\x8b"
    file: Any = gzip.open(path) if zipped else path.open("rb")  # noqa: SIM115
    return file


def blocks(path: Path) -> Iterator[bytes]:
    with open_bytes(path) as file:
        for block in iter(lambda: file.read(_BLOCK), b""):
            require_unpacked_size(path, file.tell(), getattr(file, "fileobj", file).tell())
            yield block


def read_bytes(path: Path) -> bytes:
    return b"".join(blocks(path))


def open_zip(path: Path, file: IO[bytes]) -> zipfile.ZipFile:
    """`file` has the bytes of `path`. One that unpacks past the limit is refused."""
    if not zipfile.is_zipfile(file):
        raise InputError(f"{path} is damaged, has a password, or is not in the format that its name says.")
    package = zipfile.ZipFile(file)
    require_unpacked_size(path, sum(entry.file_size for entry in package.infolist()))
    return package


def declared_encoding(markup: bytes) -> str | None:
    """The one that HTML or XML names, if browsers know it."""
    encoding = webencodings.lookup(EncodingDetector.find_declared_encoding(markup, is_html=True) or "")
    # A declaration that can be read byte by byte is not in UTF-16, whatever it says.
    return encoding and re.sub("utf-16..", "utf-8", encoding.name)


def decoded(data: bytes, encoding: str, place: str) -> str:
    """By a declared encoding, as a browser reads it."""
    text = str(webencodings.decode(data, encoding)[0])
    require_row_size(place, len(text))
    invalid = text.count("\ufffd")
    if invalid:
        warn(f"{place}: {counted(invalid, 'character')} cannot be read as {encoding}.")
    return text


def without_terminal_codes(text: str) -> str:
    return re.sub(_TERMINAL_CODE, "", text)


class TextFile:
    """Making one reads the file through once, to refuse one that unpacks past the limit."""

    def __init__(self, path: Path) -> None:
        head = b"".join(block for n, block in enumerate(blocks(path)) if n * _BLOCK < _JUDGED_BY)
        head = re.sub(_TERMINAL_CODE.encode(), b"", head)  # or a log with colours counts as binary
        found = chardet.detect(head, max_bytes=_JUDGED_BY, include_encodings=_UNICODE + _WINDOWS, compat_names=False)
        encoding = found["encoding"]
        if encoding is None:
            raise InputError(f"{path} is not text, Parquet or xlsx. Save it as one of these, such as UTF-8 CSV.")
        if encoding not in _UNICODE:
            warn(f"{path} is not UTF-8, and was read as {encoding}.")
        self.path = path
        self._encoding = encoding.replace("ascii", "utf-8")

    def open(self) -> IO[str]:
        return io.TextIOWrapper(open_bytes(self.path), encoding=self._encoding)

    def lines(self) -> Iterator[str]:
        with self.open() as file:
            for number, line in enumerate(iter(lambda: file.readline(ROW_CHARACTERS + 1), ""), 1):
                if len(line) > ROW_CHARACTERS:
                    require_row_size(f"{self.path}, line {number}", len(line))
                yield line

    def read(self, characters: int | None = None) -> str:
        with self.open() as file:
            text = file.read(characters or ROW_CHARACTERS + 1)
        require_row_size(str(self.path), len(text))
        return without_terminal_codes(text)
