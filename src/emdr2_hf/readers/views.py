"""A passage as an extractive reader sees it: after its title, and with the rows of its tables spelled out.

Such a reader has learned from prose. It cannot tell which header a cell stands under, so it gets "Part: KV-41. Shelf:
532." in place of "| KV-41 | 532 |". Every piece of the view remembers its place in the passage.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

from emdr2_hf.data.splitting import Span, trimmed
from emdr2_hf.readers.citing import codes_in, find_offsets

_TABLE = re.compile(r"(?m)(?:^[ \t]*\|[ :-].*\|$\n?){2,}")
_RULE = re.compile(r"[\s|:-]+")
_NO_NAMES = {"the", "and", "for", "per", "what", "who", "how", "when", "where", "you", "can", "ye", "not", "all"}
_YEAR = re.compile(r"(?<![\w-])(?:19|20)\d\d\b(?![-\u2013]\d)")
_AS_A_DATE = re.compile(r"(?i)\b(?:in|during|fy|year) ?(?:19|20)\d\d\b|\b(?:for|of) (?:19|20)\d\d(?=[?,]|$)")
_SHORT_CELL = 6  # words
Row = list[Span]


@dataclass(frozen=True)
class Piece:
    """The characters from `start` to `end` of a view, which stand `shift` further on in the passage's text."""

    start: int
    end: int
    shift: int


@dataclass
class View:
    """An answer lies within one of the `pieces`: a run of prose, or a cell."""

    text: str = ""
    pieces: list[Piece] = field(default_factory=list)
    looked_up: Span | None = None  # in the passage, the one short cell whose row and column the question names

    def add_words(self, words: str) -> None:
        self.text += words

    def add_piece(self, source: str, span: Span) -> None:
        start = len(self.text)
        self.text += source[span[0] : span[1]]
        self.pieces.append(Piece(start, len(self.text), span[0] - start))


def view_of(question: str, title: str, text: str) -> View:
    view = View(f"{title}. " if title.strip() else "")
    if _is_of_another_year(question, title, text):
        view.add_piece(text, (0, 0))
        return view
    position = 0
    for table in _TABLE.finditer(text):
        view.add_piece(text, (position, table.start()))
        header, *rows = _rows(text, table.span())
        rows = _rows_of_the_code(question, text, rows)
        found = _looked_up(question, text, header, rows)
        for row, answering in found or [(row, set(range(len(row)))) for row in rows]:
            _add_row(view, text, header, row, answering)
        view.looked_up = view.looked_up or _only_cell(question, text, header, found)
        position = table.end()
    view.add_piece(text, (position, len(text)))
    return view


def _is_of_another_year(question: str, title: str, text: str) -> bool:
    """Whether the title names a year, and the question another one that the passage does not speak of."""
    asked = {found[0][-4:] for found in _AS_A_DATE.finditer(question)}
    return bool(asked and _YEAR.search(title) and not asked & set(_YEAR.findall(f"{title} {text}")))


def _only_cell(question: str, text: str, header: Row, found: list[tuple[Row, set[int]]]) -> Span | None:
    """The question must have its whole header: "the weekend price" does not ask for "Weekday price"."""
    cells = [(header[column], row[column]) for row, columns in found for column in columns if column < len(row)]
    if len(cells) != 1:
        return None
    name, value = (text[start:end] for start, end in cells[0])
    is_named = _singulars(name.partition("(")[0]) <= _singulars(question)
    return cells[0][1] if is_named and 0 < len(value.split()) <= _SHORT_CELL else None


def _rows(text: str, table: Span) -> Iterator[Row]:
    """Each row's cells. An empty cell has an empty span. The rule under a Markdown header is no row."""
    for number, line in enumerate(re.compile(r".+").finditer(text, *table)):
        if number and _RULE.fullmatch(line[0]):
            continue
        bars = [line.start() + bar.start() for bar in re.finditer(r"(?<!\S)\|(?!\S)", line[0])]
        cells = pairwise(bars)
        yield [next(iter(trimmed(text, [left + 1, right])), (right, right)) for left, right in cells]


def _rows_of_the_code(question: str, text: str, rows: list[Row]) -> list[Row]:
    """A reader confuses KV-4107 with KV-4170, so a code of a kind that the table lists selects its rows exactly."""
    row_codes = [{code for start, end in row for code in codes_in(text[start:end])} for row in rows]
    listed_shapes = {_shape(code) for codes in row_codes for code in codes}
    asked = {code for code in codes_in(question) if code[0].isalpha() and _shape(code) in listed_shapes}
    if asked:
        return [row for row, codes in zip(rows, row_codes, strict=True) if codes & asked]
    return rows


def _shape(code: str) -> str:
    """The kinds of its first characters, as in "a-9" for both "kv-4107" and "vk-12-b"."""
    return re.sub(r"\d+", "9", re.sub(r"[^\W\d]+", "a", code))[:3]


def _looked_up(question: str, text: str, header: Row, rows: list[Row]) -> list[tuple[Row, set[int]]]:
    """If the question names a cell and the header of another column: the rows that it names best, and such columns."""
    asked = _singulars(question)
    named = {column for column, (start, end) in enumerate(header) if _singulars(text[start:end]) & asked}
    found: list[tuple[int, Row, set[int]]] = []
    for row in rows:
        keys = {column: end - start for column, (start, end) in enumerate(row) if _is_key(text[start:end], question)}
        if keys and named - keys.keys():
            found.append((sum(keys.values()), row, named - keys.keys()))
    longest = max((length for length, _, _ in found), default=0)
    return [(row, columns) for length, row, columns in found if length == longest]


def _singulars(text: str) -> set[str]:
    return {word.removesuffix("s") for word in re.findall(r"\w{3,}", text.casefold())} - _NO_NAMES


def _is_key(cell: str, question: str) -> bool:
    is_telling = bool(_singulars(cell) or codes_in(cell))
    return is_telling and codes_in(cell) <= codes_in(question) and bool(find_offsets(cell, question))


def _add_row(view: View, text: str, header: Row, row: Row, answering: set[int]) -> None:
    """Only the cells of the `answering` columns can be the answer."""
    for column, cell in enumerate(row):
        if cell[0] == cell[1]:
            continue
        if column < len(header) and header[column][0] < header[column][1]:
            view.add_words(text[header[column][0] : header[column][1]] + ": ")
        if column in answering:
            view.add_piece(text, cell)
        else:
            view.add_words(text[cell[0] : cell[1]])
        view.add_words(". ")
    view.add_words("\n")
