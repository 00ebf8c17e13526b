"""Text that is raised, struck out or linked in places, and its Markdown."""

import re
from itertools import groupby
from typing import NamedTuple

from emdr2_hf.data.documents import writing
from emdr2_hf.data.documents.pages import raised

HYPHEN = "\ufffe"  # PDFium's mark for a hyphen at a line's end
_BROKEN_WORD = re.compile(rf"\b(\w+){HYPHEN}(\w+)")
_HYPHENATED = {"well", "self", "non", "cross", "half"}


class Span(NamedTuple):
    text: str  # with the white space before it
    raised: bool = False
    struck: bool = False
    target: str = ""


def plain(spans: list[Span]) -> str:
    return "".join(span.text for span in spans)


def after(gap: str, spans: list[Span]) -> list[Span]:
    return [spans[0]._replace(text=gap + spans[0].text), *spans[1:]]


def append(spans: list[Span], gap: str, following: list[Span]) -> None:
    """A word that is broken at the end of `spans` goes on without the gap."""
    if spans and re.search(rf"\w[-{HYPHEN}]$", spans[-1].text[-2:]) and following[0].text[0].isalpha():
        spans[-1] = spans[-1]._replace(text=spans[-1].text[:-1] + HYPHEN)
        gap = ""
    spans.extend(after(gap if spans else "", following))


def cut(spans: list[Span], offset: int) -> tuple[list[Span], list[Span]]:
    head, tail = [], []
    for span in spans:
        if offset > 0:
            head.append(span._replace(text=span.text[:offset]))
        if offset < len(span.text):
            tail.append(span._replace(text=span.text[max(offset, 0) :]))
        offset -= len(span.text)
    return head, tail


def paragraph(spans: list[Span]) -> str:
    if not any(span.target for span in spans):
        return writing.fenced(_marked(spans).strip())
    lines = [line.strip() for line in inline(spans).split("\n")]
    # What would begin a list, or underline a heading.
    lines = [re.sub(r"^(\d+(?=[.)])|(?=[-+=:]))", r"\1\\", line) for line in lines if line]
    return "\\\n".join(lines) + "\n\n"


def inline(spans: list[Span]) -> str:
    """As inline Markdown, with a line for each line."""
    pieces = []
    for target, group in groupby(spans, lambda span: span.target):
        gap, words = _gap_and_words(_marked(list(group)))
        if target:
            pieces.append(gap + writing.link(writing.escaped(words), target))
        else:
            pieces.append(gap + "\n".join(map(writing.escaped, words.split("\n"))))
    return "".join(pieces)


def _marked(spans: list[Span]) -> str:
    """With `^` before what is raised, and `~~` around what is struck out."""
    pieces = []
    for struck, group in groupby(spans, lambda span: span.struck):
        gap, words = _gap_and_words(_with_carets(list(group)))
        pieces.append(f"{gap}~~{words}~~" if struck else gap + words)
    return "".join(pieces)


def _with_carets(spans: list[Span]) -> str:
    pieces = []
    for is_raised, group in groupby(spans, lambda span: span.raised):
        gap, words = _gap_and_words(plain(list(group)))
        pieces.append(gap + (raised(words) if is_raised else words))
    return "".join(pieces)


def _gap_and_words(text: str) -> tuple[str, str]:
    words = text.lstrip()
    return text[: len(text) - len(words)], words


def unbroken(text: str) -> str:
    """A hyphen at a line's end goes, unless the word has it elsewhere, or is of a kind that has one."""
    known = set(re.findall(r"\b\w+-\w+", text.lower()))

    def word(found: re.Match[str]) -> str:
        first, second = found.groups()
        own = f"{first}-{second}".lower() in known or first.lower() in _HYPHENATED
        own = own or not (first[-1].isalpha() and second[0].islower())
        return f"{first}-{second}" if own else first + second

    return _BROKEN_WORD.sub(word, text).replace(HYPHEN, "-")
