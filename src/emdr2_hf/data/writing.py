"""The pieces of Markdown and plain text that readers write. What goes in comes out of the parser as the same text."""

import html
import re
import textwrap
from collections.abc import Iterable
from string import ascii_lowercase

import yaml

VERBATIM = "paragraph"  # the language of a fenced block that holds prose
TICKED = "[x]"
UNTICKED = "[ ]"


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
    width = max(map(len, rows), default=0)
    if not width:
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


def row_numbers(numbers: Iterable[int]) -> str:
    """The lines of the table that follows, from its header on, are these rows of a sheet. A paragraph is one row."""
    return f"<!-- rows {' '.join(map(str, numbers))} -->\n\n"


# Superscripts and the numbers of lists, in plain text.


def raised(text: str) -> str:
    """A superscript, which must not run into the number before it."""
    if re.fullmatch(r"st|nd|rd|th|[®™©]|\s*", text):
        return text
    is_compound = re.fullmatch(r"[^[(]*\w\s*\\?[-+\u2212*/]\s*\w[^])]*", text)
    return f"^({text.strip()})" if is_compound else f"^{text}"


_ROMAN = {"m": 1000, "cm": 900, "d": 500, "cd": 400, "c": 100, "xc": 90, "l": 50, "xl": 40}
_ROMAN |= {"x": 10, "ix": 9, "v": 5, "iv": 4, "i": 1}
_ALPHABETS = {
    "a": ascii_lowercase,
    "\N{CYRILLIC SMALL LETTER A}": "абвгдежзиклмнопрстуфхцчшщыэюя",
}
_CHINESE = ["", *"一二三四五六七八九"]
_LARGEST = 3999  # above it, every style gives digits


def numeral(number: int, first: str) -> str:
    """A style is named by its first number: "1", "01", "1st", "a", "A", "i", "I" and so on. An unknown one is "1"."""
    if not first:
        return ""
    if first == "01":
        return f"{number:02}"
    if not 0 < number <= _LARGEST:
        return str(number)
    shown = _in_lower_case(number, first.lower())
    return shown.upper() if first.isupper() else shown


def _in_lower_case(number: int, first: str) -> str:
    if first in _ALPHABETS:
        rounds, position = divmod(number - 1, len(_ALPHABETS[first]))
        return _ALPHABETS[first][position] * (rounds + 1)  # y, z, aa, bb
    if first == "i":
        return _roman(number)
    if first == "1st":
        endings = {} if number % 100 in (11, 12, 13) else {1: "st", 2: "nd", 3: "rd"}
        return f"{number}{endings.get(number % 10, 'th')}"
    if first == "①" and number <= 20:
        return chr(ord(first) + number - 1)
    if first == "一" and number < 100:
        tens, ones = divmod(number, 10)
        return {0: "", 1: "十"}.get(tens, f"{_CHINESE[tens]}十") + _CHINESE[ones]
    return str(number)


def _roman(number: int) -> str:
    shown = ""
    for letters, worth in _ROMAN.items():
        times, number = divmod(number, worth)
        shown += letters * times
    return shown


# Where a link leads.


TEMPLATE_TAG = r"\{\{[^{}]*\}\}|\{%[^{}]*%\}"
_LEADS_NOWHERE = re.compile(r"#|$|(?:javascript|vbscript|data):", re.IGNORECASE)


def link_target(address: str) -> str:
    """As it was written. Empty for a place on the same page, a script, or what only a site's generator knows."""
    address = re.sub(r"[\x00-\x1f\x7f-\x9f]", "", without_tags(address)).strip()
    return "" if _LEADS_NOWHERE.match(address) else address


def without_tags(address: str) -> str:
    """Both {{ site.url }}/a and {% page "/a" %} give /a. With any other variable in it, the address is unknown."""
    address = re.sub(TEMPLATE_TAG, _path, address.strip())
    address = re.sub(r"^(?:\{\{[^{}]*\}\}(?=/|\{\{)|\{\{\s*site\.(?:base_?)?url\s*\}\})+", "", address)
    return "" if re.search(TEMPLATE_TAG, address) else address


def _path(tag: re.Match[str]) -> str:
    """The path that a tag names, or else the tag."""
    quoted = re.match(r"\{[{%][-<%]?\s*(?:\w+\s+)?([\"'])(.*?)\1", tag[0])
    if quoted:
        return quoted[2]
    bare = re.fullmatch(r"\{%-?\s*(?:link|post_url)\s+(\S+)\s*-?%\}", tag[0])
    return bare[1] if bare else tag[0]
