"""JSON Lines, JSON lists and SQuAD's layout, read a value at a time."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from emdr2_hf.data import limits
from emdr2_hf.data.cells import TypedFloat
from emdr2_hf.data.columns import Columns, require_distinct
from emdr2_hf.data.text_files import TextFile
from emdr2_hf.errors import InputError

_BLOCK = 2**20
_VISIBLE = re.compile(r"[^\s\ufeff]")
_BEGINNING = re.compile(r'\s*(?:\{\s*(?:["\'}]|$)|\[\s*(?:[\[{"\]]|$))')
_BEGINNING_OF_ROWS = re.compile(r'\s*(?:\[\s*)?\{\s*"|\s*\[\s*"(?:[^"\\]|\\.)*(?:"\s*(?:,\s*"|\]\s*$)|$)')


def is_json(file: TextFile, may_be_prose: bool) -> bool:
    return (_BEGINNING_OF_ROWS if may_be_prose else _BEGINNING).match(file.read(4096)) is not None


def read_json_rows(file: TextFile, columns: Columns) -> Iterator[tuple[str, Any]]:
    with file.open() as opened:
        stream = _Stream(opened, str(file.path))
        while character := stream.peek():
            for place, value in _items(stream) if character == "[" else [stream.value()]:
                yield from _unwrapped(place, value, columns)


def _items(stream: "_Stream") -> Iterator[tuple[str, Any]]:
    stream.take("[")
    number = 0
    while stream.peek() != "]":
        if number:
            stream.take(",")
        place, value = stream.value()
        number += 1
        yield f"{place}, item {number}", value
    stream.take("]")


def _unwrapped(place: str, value: Any, columns: Columns) -> Iterator[tuple[str, Any]]:
    """The rows of `{"data": [...]}`. For SQuAD, these are its paragraphs: `title`, `context` and `qas`."""
    rows = value.get("data", value.get("Data")) if isinstance(value, dict) else None
    if not isinstance(rows, list) or columns.has_main(value):
        yield place, value
        return
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict) or "paragraphs" not in row:
            yield f"{place}, item {number}", row
            continue
        try:
            for index, paragraph in enumerate(row["paragraphs"], 1):
                flat = {"title": row.get("title"), "context": paragraph["context"], "qas": list(paragraph["qas"])}
                yield f"{place}, article {number}, paragraph {index}", flat
        except (KeyError, TypeError) as error:
            raise InputError(f"{place}, article {number}: not in SQuAD's layout ({error!r}).") from None


class _Stream:
    """JSON values from a file, of which only the present block is held."""

    def __init__(self, file: IO[str], name: str) -> None:
        self._file, self._name = file, name
        self._text, self._position, self._line = "", 0, 1
        self._decoder = json.JSONDecoder(parse_float=TypedFloat, object_pairs_hook=self._object)

    @property
    def _place(self) -> str:
        return f"{self._name}, line {self._line}"

    def peek(self) -> str:
        """The next character that is not white space; "" at the end."""
        while (found := _VISIBLE.search(self._text, self._position)) is None:
            self._advance(len(self._text))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def take(self, character: str) -> None:
        if self.peek() != character:
            raise InputError(f"{self._place}: not valid JSON (expected {character!r}, or the list is cut off).")
        self._position += 1

    def value(self) -> tuple[str, Any]:
        self.peek()
        place = self._place
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                line = self._line + self._text.count("\n", self._position, error.pos)
                ran_out = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if ran_out and self._read_more():
                    continue
                where = f", at line {line}" if line != self._line else ""
                raise InputError(f"{place}: not valid JSON ({error.msg.removesuffix(' at')}{where}).") from None
            except RecursionError:
                raise limits.too_deep(place) from None
            except InputError:
                raise
            except ValueError as error:
                raise InputError(f"{place}: unusable JSON ({error}).") from None
            self._advance(end)
            return place, value

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(row := dict(pairs)) < len(pairs):
            require_distinct(self._place, [name for name, _ in pairs])
        return row

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        held = len(self._text) - self._position
        limits.require_row_size(self._place, held)
        more = self._file.read(max(_BLOCK, min(held, limits.ROW_CHARACTERS + 1 - held)))
        self._text, self._position = self._text[self._position :] + more, 0
        return bool(more)
