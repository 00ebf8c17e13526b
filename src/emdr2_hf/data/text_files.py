"""A file's bytes and text, whatever its compression, encoding and line ends."""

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

from emdr2_hf._words import counted
from emdr2_hf.data import limits
from emdr2_hf.errors import InputError, warn

_BLOCK, _JUDGED_BY = 2**20, 2**23  # bytes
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
        while block := file.read(_BLOCK):
            limits.require_unpacked_size(path, file.tell(), getattr(file, "fileobj", file).tell())
            yield block


def read_bytes(path: Path) -> bytes:
    return b"".join(blocks(path))


def open_zip(path: Path, file: IO[bytes]) -> zipfile.ZipFile:
    """`file` has the bytes of `path`. One that unpacks past the limit is refused."""
    if not zipfile.is_zipfile(file):
        raise InputError(f"{path} is damaged, has a password, or is not in the format that its name says.")
    package = zipfile.ZipFile(file)
    limits.require_unpacked_size(path, sum(entry.file_size for entry in package.infolist()))
    return package


def declared_encoding(markup: bytes) -> str | None:
    """The one that HTML or XML names, if browsers know it."""
    encoding = webencodings.lookup(EncodingDetector.find_declared_encoding(markup, is_html=True) or "")
    # A declaration that can be read byte by byte is not in UTF-16, whatever it says.
    return encoding and re.sub("utf-16..", "utf-8", encoding.name)


def decoded(data: bytes, encoding: str, place: str) -> str:
    """By a declared encoding, as a browser reads it."""
    text = str(webencodings.decode(data, encoding)[0])
    limits.require_row_size(place, len(text))
    if invalid := text.count("\ufffd"):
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
        if (encoding := found["encoding"]) is None:
            raise InputError(f"{path} is not text, Parquet or xlsx. Save it as one of these, such as UTF-8 CSV.")
        if encoding not in _UNICODE:
            warn(f"{path} is not UTF-8, and was read as {encoding}.")
        self.path, self._encoding = path, encoding.replace("ascii", "utf-8")

    def open(self) -> IO[str]:
        return io.TextIOWrapper(open_bytes(self.path), encoding=self._encoding)

    def lines(self) -> Iterator[str]:
        with self.open() as file:
            for number, line in enumerate(iter(lambda: file.readline(limits.ROW_CHARACTERS + 1), ""), 1):
                if len(line) > limits.ROW_CHARACTERS:
                    limits.require_row_size(f"{self.path}, line {number}", len(line))
                yield line

    def read(self, characters: int | None = None) -> str:
        with self.open() as file:
            text = file.read(characters or limits.ROW_CHARACTERS + 1)
        limits.require_row_size(str(self.path), len(text))
        return without_terminal_codes(text)
