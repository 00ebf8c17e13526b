"""HTML as Markdown."""

import re
import textwrap
from pathlib import Path
from typing import Any

from markdownify import MarkdownConverter
from selectolax.lexbor import LexborHTMLParser

from emdr2_hf.data import limits
from emdr2_hf.data.documents import writing
from emdr2_hf.data.text_files import TextFile

LABEL = "data-shown-label"  # the attribute by which a reader that writes HTML says what stands before an <li>
_UNSEEN = ["script", "style", "template", "noscript", "svg", "iframe", "select", "title"]
_AROUND_THE_CONTENT = (
    "nav, [role=navigation], [role=contentinfo], [role=search], footer:not(blockquote *, article *, section *), "
    "header:not(main *, article *, section *, :has(h2, h3)), [hidden]:not([role=tabpanel]), .sidebar:not(main *), "
    ".linenos, .headerlink, .footer, #footer, .navbar, .breadcrumb, .breadcrumbs"
)
_WIDEST_SPAN = 1000  # as in browsers


def read_html(path: Path) -> str:
    return page_markdown(TextFile(path).read(), str(path))


def page_markdown(html: str, place: str) -> str:
    """A whole page: its title, and its content without menus and footers."""
    page = LexborHTMLParser(html)
    title = page.css_first("title:not(svg *)")
    name = title.text() if title else ""
    for node in reversed(page.css(_AROUND_THE_CONTENT)):
        if node.tag != "body" and not node.css_first("main, [role=main], h1"):
            node.decompose()
    page.strip_tags(_UNSEEN, recursive=True)
    content = page.css_first("main:not([hidden]), [role=main]") or page.body
    return writing.titled(name, _Converter(place).convert(content.html or "") if content else "")


def fragment_markdown(html: str, place: str) -> str:
    page = LexborHTMLParser(f"<body>{html}")
    page.strip_tags(_UNSEEN, recursive=True)
    return str(_Converter(place).convert(page.html or ""))


def raised(text: str) -> str:
    """A superscript, which must not run into the number before it."""
    return text if re.fullmatch(r"st|nd|rd|th|[®™©]|\s*", text) else f"^{text}"


class _Converter(MarkdownConverter):
    """Without links and emphasis. The library's tables lose the columns after a cell that spans rows."""

    def __init__(self, place: str) -> None:
        plain = ["a", "b", "strong", "i", "em", "video", "tr"]
        super().__init__(heading_style="atx", escape_misc=True, strip=plain)
        self._place, self._size = place, 0

    def convert_soup(self, soup: Any) -> Any:
        for table in soup.find_all("table"):
            if table.find(["table", "h1", "h2"]) or (table.pre and len(_rows(table)) == 1):  # it lays out the page
                for part in [table, *(cell for row in _rows(table) for cell in (row, *_cells(row)))]:
                    part.name = "div"
        return super().convert_soup(soup)

    def convert_block(self, el: Any, text: str, parent_tags: set[str]) -> str:
        return f"\n\n{text.strip()}\n\n"

    convert_address = convert_aside = convert_details = convert_summary = convert_figure = convert_block
    convert_header = convert_footer = convert_dd = convert_dt = convert_legend = convert_center = convert_block

    def convert_img(self, el: Any, text: str, parent_tags: set[str]) -> str:
        return f" {writing.escaped(el.get('alt') or '')} "

    def convert_code(self, el: Any, text: str, parent_tags: set[str]) -> str:
        return text if "_noformat" in parent_tags else writing.escaped(text)

    convert_kbd = convert_samp = convert_code

    def convert_sup(self, el: Any, text: str, parent_tags: set[str]) -> str:
        return raised(text)

    def convert_pre(self, el: Any, text: str, parent_tags: set[str]) -> str:
        return writing.escaped(text) if "_inline" in parent_tags else "\n\n" + writing.fenced(text.strip("\n"), "")

    def convert_li(self, el: Any, text: str, parent_tags: set[str]) -> str:
        """The parser counts a list's items. The library would count them again for each one."""
        if el.get(LABEL) and text.strip():
            return writing.item(el[LABEL], text)
        start = str(el.parent.get("start", "1"))
        marker = f"{start if re.fullmatch('[0-9]{1,9}', start) else 1}. " if el.parent.name == "ol" else "- "
        return f"{marker}{textwrap.indent(text.strip(), ' ' * len(marker)).lstrip()}\n" if text.strip() else ""

    def convert_td(self, el: Any, text: str, parent_tags: set[str]) -> str:
        el["data-markdown"] = text
        return ""

    convert_th = convert_td

    def convert_table(self, el: Any, text: str, parent_tags: set[str]) -> str:
        """`text` is the caption. A cell is repeated in each row that it spans, and a header's in each column too."""
        rows = _rows(el)
        grid: list[dict[int, str]] = [{} for _ in rows]
        for number, row in enumerate(rows):
            column = 0
            for cell in _cells(row):
                while column in grid[number]:
                    column += 1
                own, width = cell.get("data-markdown", ""), _span(cell, "colspan")
                for line in grid[number : number + _span(cell, "rowspan")]:
                    self._size += width * (len(own) + 32)
                    limits.require_row_size(self._place, self._size)
                    line |= {column + n: own if not n or not number else "" for n in range(width)}
        cells = [[line.get(n, "") for n in range(max(line) + 1)] for line in grid if line]
        return f"\n\n{text.strip()}\n\n{writing.table(cells)}"


def _rows(table: Any) -> list[Any]:
    groups = [table, *table.find_all(["thead", "tbody", "tfoot"], recursive=False)]
    return [row for group in groups for row in group.find_all("tr", recursive=False)]


def _cells(row: Any) -> list[Any]:
    return list(row.find_all(["td", "th"], recursive=False))


def _span(cell: Any, name: str) -> int:
    given = str(cell.get(name, ""))
    return min(max(int(given), 1), _WIDEST_SPAN) if re.fullmatch("[0-9]{1,9}", given) else 1
