"""A file's bytes and text, whatever its compression, encoding and line ends."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import charset_normalizer

from emdr2_hf.data import limits
from emdr2_hf.errors import InputError, warn

_BLOCK = 2**20
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_CODE_PAGES = ["cp1252", "cp1250", "cp1251", *(f"cp{n}" for n in range(1253, 1258)), "cp932", "gbk", "cp949", "cp950"]
_SAMPLE_BYTES = 2**16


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


class TextFile:
    """Making one reads the file through once, to find its encoding and to refuse what is not text."""

    def __init__(self, path: Path) -> None:
        self.path = path
        head = next(blocks(path), b"")
        self._encoding = next((name for mark, name in _MARKS.items() if head.startswith(mark)), None) or _wide(head)
        if self._encoding is None and len(re.findall(rb"[\0-\x08\x0e-\x1a]", head[:512])) > max(
            2, len(head[:512]) // 20
        ):
            raise InputError(f"{path} is not text, Parquet or xlsx. Save it as one of these, such as UTF-8 CSV.")
        self._encoding = self._encoding or "utf-8-sig"
        line, non_ascii = self._first_bad_line()
        if line and self._encoding == "utf-8-sig" and not non_ascii and (guess := _code_page(path)):
            self._encoding = guess
            if not (line := self._first_bad_line()[0]):
                warn(f"{path} is not UTF-8, and was read as {guess}.")
        if line:
            name = self._encoding.removesuffix("-sig")
            raise InputError(f"{path}, line {line}: not valid {name} text. It is cut off, or mixes encodings.")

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
        return text

    def _first_bad_line(self) -> tuple[int, bool]:
        """Its number, or 0; and whether sound text beyond ASCII came before it, which rules other encodings out."""
        decoder, line, non_ascii = codecs.getincrementaldecoder(str(self._encoding))(), 1, False
        try:
            for block in blocks(self.path):
                text = decoder.decode(block)
                line, non_ascii = line + text.count("\n"), non_ascii or not text.isascii()
            decoder.decode(b"", final=True)
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(str(self._encoding), "ignore")
            whole_words = re.search(r"[^\0-\x7f][\0-\x7f]", before) is not None
            rest = error.object[error.start :]  # a last byte alone may be a code page's letter, but hardly these two
            cut = error.reason == "unexpected end of data" and (len(rest) > 1 or rest in (b"\xc2", b"\xc3"))
            return line + before.count("\n"), non_ascii or whole_words or cut
        return 0, non_ascii


def _wide(head: bytes) -> str | None:
    """UTF-16 without a mark shows by the zero bytes of its ASCII characters."""
    even, odd = head[:512:2].count(0), head[1:512:2].count(0)
    if max(even, odd) < max(3, len(head[:512]) // 32) or min(even, odd) > max(even, odd) // 8:
        return None
    return "utf-16-be" if even > odd else "utf-16-le"


def _code_page(path: Path) -> str | None:
    sample = b""
    for block in blocks(path):
        sample += b"\n".join(line for line in block.splitlines() if not line.isascii())
        if len(sample) > _SAMPLE_BYTES:
            sample = sample[:_SAMPLE_BYTES].rpartition(b" ")[0] or sample
            break
    # A few accents amid ASCII say too little about the language, and the Western page is by far the most common.
    runs = re.findall(rb"[\x80-\xff]+", sample)
    western = sample.decode("cp1252", "replace")
    if sum(map(len, runs)) < 1.5 * len(runs) and not re.search(
        r"[a-z][³¹¿¾¼¥£¯]|[³¹¾¼¥£¯][a-z]|[ýþðìø\ufffd]", western
    ):
        return "cp1252"
    best = charset_normalizer.from_bytes(sample, cp_isolation=_CODE_PAGES, threshold=0.5).best()
    if best is None:
        return None if "\ufffd" in western else "cp1252"
    return "cp1252" if "cp1252" in best.could_be_from_charset else best.encoding
