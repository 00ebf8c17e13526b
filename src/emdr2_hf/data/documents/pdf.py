"""PDF, which has lines on pages, and neither paragraphs nor headings."""

import functools
import re
import statistics
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from emdr2_hf._words import counted
from emdr2_hf.data import limits
from emdr2_hf.data.documents import writing
from emdr2_hf.data.sentences import sentence_spans
from emdr2_hf.data.text_files import read_bytes
from emdr2_hf.errors import import_extra, warn

_PDFIUM = threading.Lock()  # the library is not made for threads
_MARGIN = 0.12  # of the page's height, where running headers and footers stand
_LARGER = 1.15  # a heading's letters, against the body's
_LONGEST_HEADING, _SHORTEST_WRAPPED = 150, 20  # characters
_FRONT_PAGES = 40  # the most by which a page's printed number differs from its place
_NO_TITLE = re.compile(
    r"(?i)untitled.*|\(anonymous\)|microsoft \w+ - .*|.*\.\w{3,4}|(powerpoint )?presentation|document\d*"
)
_BROKEN_WORD = re.compile(r"\b(\w+)\ufffe(\w+)")  # PDFium's mark for a hyphen at a line's end
_HYPHENATED = {"well", "self", "non", "cross", "half"}
_FULL_STOP = re.compile(r"[.!?:。][\"'\u201d\u2019)\]]*$")


@dataclass(frozen=True)
class _Line:
    text: str
    size: int
    top: float  # points above the page's foot
    in_margin: bool


def read_pdf(path: Path) -> str:
    pdfium = import_extra("pypdfium2", "pdf", f"Reading {path}")
    pages, size = [], 0
    with _PDFIUM, closing(pdfium.PdfDocument(read_bytes(path))) as document:
        title = document.get_metadata_value("Title").strip()
        for page in document:
            with closing(page):
                pages.append(list(_lines(page, pdfium.raw)))
            limits.require_row_size(str(path), size := size + sum(len(line.text) for line in pages[-1]))
    pages = _without_running_lines(pages)
    if any(pages) and (blank := [str(number) for number, lines in enumerate(pages, 1) if not lines]):
        warn(f"{path}: {counted(len(blank), 'page has', 'pages have')} no text (a scan needs OCR): {', '.join(blank)}.")
    return writing.titled("" if _NO_TITLE.fullmatch(title) else title, _unbroken("".join(_markdown(pages))))


def _lines(page: Any, raw: Any) -> Iterator[_Line]:
    text, (_, foot, _, head) = page.get_textpage(), page.get_bbox()
    characters = "".join(chr(min(raw.FPDFText_GetUnicode(text, n), 0x10FFFF)) for n in range(text.count_chars()))
    for line in re.finditer(r"\S(?:[^\r\n]*\S)?", characters):
        boxes = [text.get_charbox(n, loose=True) for n in (line.start(), line.end() - 1)]
        share = ((boxes[0][1] + boxes[0][3]) / 2 - foot) / (head - foot or 1)
        marked = re.sub(r"(?<=\w)[0-9]", functools.partial(_digit, text, line.start()), line[0])
        words = marked.replace("\x02", "\ufffe").encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        size = round(min(top - bottom for _, bottom, _, top in boxes))
        yield _Line(words, size, boxes[0][3], not _MARGIN < share < 1 - _MARGIN)


def _digit(text: Any, start: int, found: re.Match[str]) -> str:
    """With a mark if it stands higher than the character before it, and is smaller."""
    index, digit = start + found.start(), found[0]
    (_, low, _, high), (_, bottom, _, top) = (text.get_charbox(n, loose=True) for n in (index - 1, index))
    return f"^{digit}" if bottom - low > 0.2 * (high - low) and top - bottom < 0.95 * (high - low) else digit


def _body_size(pages: list[list[_Line]]) -> int:
    sizes = Counter[int]()
    for line in (line for lines in pages for line in lines):
        sizes[line.size] += len(line.text)
    return max(sizes, key=sizes.__getitem__, default=0)


def _without_running_lines(pages: list[list[_Line]]) -> list[list[_Line]]:
    """Such a line stands in a margin of two pages in five, in the same place, and differs only in the page's number."""

    def forms(line: _Line, page: int) -> set[Any]:
        numbers = [n for n in re.finditer(r"[0-9]{1,5}", line.text) if abs(int(n[0]) - page) <= _FRONT_PAGES][:8]
        counting = ((line.text[: n.start()], int(n[0]) - page, line.text[n.end() :]) for n in numbers)
        return (
            {(round(line.top), form) for form in (line.text, *counting)}
            if line.in_margin and line.size <= largest
            else set()
        )

    largest = _LARGER * _body_size(pages)
    seen = Counter(form for n, lines in enumerate(pages) for line in lines for form in forms(line, n))
    often = max(2, 0.4 * len(pages))
    kept = [
        [line for line in lines if all(seen[form] < often for form in forms(line, n))] for n, lines in enumerate(pages)
    ]
    return kept if any(kept) else pages


def _markdown(pages: list[list[_Line]]) -> Iterator[str]:
    """A sentence that runs on to the next page stays with the page where it began."""
    sizes, body = {line.size for lines in pages for line in lines}, _body_size(pages)
    levels = {size: n for n, size in enumerate(sorted((s for s in sizes if s > _LARGER * body), reverse=True), 1)}
    full = 0.7 * statistics.median([len(line.text) for lines in pages for line in lines] or [0])
    blocks = [list(_blocks(lines, levels, full)) for lines in pages]
    for number, (own, following) in enumerate(pairwise([*blocks, []])):
        prose = own and following and not (own[-1][0] or following[0][0] or _FULL_STOP.search(own[-1][1]))
        if prose and _wraps(pages[number][-1].text, text := following[0][1], full):
            end = sentence_spans(text)[0][1]
            own[-1], following[0] = (0, _joined(own[-1][1], text[:end], " ")), (0, text[end:].strip())
        yield writing.mark("page", number + 1)
        yield from (writing.heading(level, text) if level else writing.fenced(text) for level, text in own)


def _blocks(lines: list[_Line], levels: dict[int, int], full: float) -> Iterator[tuple[int, str]]:
    """A page's paragraphs, each with its level as a heading, or 0."""
    usual = statistics.median([abs(above.top - line.top) for above, line in pairwise(lines)] or [0])
    text = lines[0].text if lines else ""
    for above, line in pairwise([*lines, None] if lines else []):
        assert above is not None
        level = levels.get(above.size, 0)
        if (
            line
            and level == levels.get(line.size, 0)
            and (above.top - line.top < 1.3 * usual or line.text[0].islower())
        ):
            text = _joined(text, line.text, " " if _wraps(above.text, line.text, full) else "\n")
        else:
            yield level if len(text) <= _LONGEST_HEADING else 0, text
            text = line.text if line else ""


def _wraps(line: str, following: str, full: float) -> bool:
    """Whether a line ended only because there was no more room."""
    broken = len(line) >= _SHORTEST_WRAPPED or "^" in line[-4:]  # PDFium ends a line at a superscript
    return (broken and following[:1].islower()) or (len(line) >= max(full, 40) and following[:1].isalpha())


def _joined(first: str, second: str, gap: str) -> str:
    if re.search(r"\w[-\ufffe]$", first[-2:]) and second[:1].isalpha():
        return f"{first[:-1]}\ufffe{second}"
    return first + gap + second


def _unbroken(text: str) -> str:
    """A hyphen at a line's end goes, unless the word has it elsewhere, or is of a kind that has one."""
    known = set(re.findall(r"\b\w+-\w+", text.lower()))

    def word(found: re.Match[str]) -> str:
        first, second = found.groups()
        own = f"{first}-{second}".lower() in known or first.lower() in _HYPHENATED
        own = own or not (first[-1].isalpha() and second[0].islower())
        return f"{first}-{second}" if own else first + second

    return _BROKEN_WORD.sub(word, text).replace("\ufffe", "-")
