"""Markdown's footnotes, moved to where their marks are."""

import re

from emdr2_hf.data import limits
from emdr2_hf.data.documents import writing
from emdr2_hf.data.documents.rewriting import rewritten

_LABEL = r"\[\^(?P<label>[^][\s]+)\]"
_MARK = rf"(?<!\\){_LABEL}"
# A note goes on over the lines that start no other block, and over indented paragraphs.
_FURTHER_LINE = r"\n(?![ \t]*$| {0,3}(?:\[[^]\n]+\]:|#+ |[-*+] |\d+[.)] |[>|<]|```|~~~|---)).+"
_FURTHER_PARAGRAPH = r"\n(?:[ \t]*\n)+(?: {4}|\t).+"
_NOTE = rf"^ {{0,3}}{_LABEL}:(?P<note>.*(?:{_FURTHER_LINE}|{_FURTHER_PARAGRAPH})*)"


def with_notes_at_marks(markdown: str, place: str) -> str:
    """A note that no mark in the text leads to comes last."""
    if "[^" not in markdown:
        return markdown
    notes = _Notes(place, len(markdown))
    markdown = rewritten(markdown, {_NOTE: notes.take})
    markdown = rewritten(markdown, {r"^#{1,6} .*\[\^.*": notes.after_heading, _MARK: notes.at_mark})
    return markdown + notes.unused()


class _Notes:
    def __init__(self, place: str, size: int) -> None:
        self._place, self._size = place, size
        self._texts: dict[str, str] = {}
        self._used: set[str] = set()

    def take(self, found: re.Match[str]) -> str:
        label = found["label"].casefold()
        if label in self._texts:
            return f"\n\\{found[0].lstrip()}"  # as text, and not as a link's definition
        self._texts[label] = " ".join(found["note"].split())
        return ""

    def at_mark(self, found: re.Match[str]) -> str:
        label = found["label"].casefold()
        if label not in self._texts:
            return found[0]
        self._used.add(label)
        self._size += len(self._texts[label])
        limits.require_row_size(self._place, self._size)
        return writing.footnote(re.sub(r"(?<!\\)\|", r"\|", self._texts[label]))  # the mark may be in a table

    def after_heading(self, found: re.Match[str]) -> str:
        """A heading titles passages and is not in them, so its marks get a paragraph."""
        heading, marks = found[0], ""
        for mark in re.finditer(_MARK, heading):
            if mark["label"].casefold() in self._texts:
                heading, marks = heading.replace(mark[0], ""), marks + mark[0]
        return f"{heading}\n\n{marks}\n"

    def unused(self) -> str:
        return "".join(f"\n\n\\[^{label}]: {text}" for label, text in self._texts.items() if label not in self._used)
