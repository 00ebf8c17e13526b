"""The pieces of Markdown that readers write. What goes in comes out of the parser as the same text."""

import html
import re
import textwrap
from collections.abc import Iterable

import yaml

VERBATIM = "paragraph"  # the language of a fenced block that holds prose
TICKED, UNTICKED = "[x]", "[ ]"


def titled(title: str, markdown: str) -> str:
    return f"---\n{yaml.safe_dump({'title': title})}---\n\n{markdown}"


def escaped(text: str) -> str:
    """As one line of inline Markdown."""
    return re.sub(r"[\\`*_\[\]<>&#|!~]", r"\\\g<0>", " ".join(text.split()))


def heading(level: int, text: str) -> str:
    return f"{'#' * min(level, 6)} {escaped(text)}\n\n"


def paragraph(markdown: str) -> str:
    """Of escaped text and links. A start such as "1." or "-" does not make it a list."""
    return re.sub(r"^(\d*)([-+.)])", r"\1\\\2", markdown) + "\n\n"


def fenced(text: str, language: str = VERBATIM) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}\n\n"


def link(markdown: str, target: str) -> str:
    """Inline Markdown that leads to an address."""
    address = re.sub(r"[\\<>&|]", r"\\\g<0>", " ".join(target.split()))
    return f"[{markdown}](<{address}>)"


def footnote(markdown: str) -> str:
    """A note, to stand in place of its mark. Its brackets are entities, which hold in HTML within Markdown too."""
    line = " ".join(markdown.split())
    return f" &#91;footnote: {line}&#93;" if line else ""


def item(label: str, markdown: str) -> str:
    """An item of a list that shows its own label, such as "b)" or "2.1", which Markdown's lists cannot."""
    comment = f"<!-- label {html.escape(' '.join(label.split()))} -->"
    return f"- {comment}\n{textwrap.indent(markdown.strip(), '  ')}\n"


def table(rows: list[list[str]]) -> str:
    """The cells are inline Markdown. The first row is the header, and is as wide as the widest."""
    if not (width := max(map(len, rows), default=0)):
        return ""
    lines = [rows[0] + [""] * (width - len(rows[0])), ["-"] * width, *rows[1:]]
    cells = ([re.sub(r"(?<!\\)\|", r"\|", " ".join(cell.split())) for cell in line] for line in lines)
    return "".join(f"| {' | '.join(line)} |\n" for line in cells) + "\n"


def mark(unit: str, number: int) -> str:
    """What follows is on this page or slide."""
    return f"<!-- {unit} {number} -->\n\n"


def sheet(name: str) -> str:
    """What follows is on this sheet of a workbook."""
    return f"<!-- sheet {html.escape(' '.join(name.split()))} -->\n\n"


def rows(numbers: Iterable[int]) -> str:
    """The lines of the table that follows, from its header on, are these rows of a sheet. A paragraph is one row."""
    return f"<!-- rows {' '.join(map(str, numbers))} -->\n\n"
