"""HTML as Markdown."""

import posixpath
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from markdownify import MarkdownConverter
from selectolax.lexbor import LexborHTMLParser, LexborNode

from emdr2_hf.core.errors import warn
from emdr2_hf.core.words import counted
from emdr2_hf.data import writing
from emdr2_hf.data.documents.web import shown
from emdr2_hf.data.documents.web.shown import ITEM_LABEL_ATTRIBUTE
from emdr2_hf.data.documents.web.styles import SHOWN_AS
from emdr2_hf.data.text_files import TextFile, declared_encoding, decoded, read_bytes, require_row_size
from emdr2_hf.data.writing import link_target, raised

# Footnotes and endnotes, moved to where their marks are.


_NOTE = "data-note"  # the attribute of a mark that has been given its note's content

_NOTE_MARKS = (
    r"a:is([role=doc-noteref], [epub\:type~=noteref], [data-footnote-ref], [rel=footnote], "
    ".footnote, .footnote-ref, .footnote-reference, .footnoteRef), .footnote-ref > a"
)
_NOTES = (
    r"[role=doc-footnote], [role=doc-endnote], [epub\:type~=footnote], [epub\:type~=endnote], [epub\:type~=rearnote], "
    r":is(.footnotes, [role=doc-endnotes], [epub\:type~=endnotes]) li, li[id^=footnote-], li[id^=endnote-]"
)
_WAYS_BACK = (
    r"[role=doc-backlink], [epub\:type~=backlink], [data-footnote-backref], .footnote-backref, .footnote-back, "
    ".reversefootnote, span.label:has(.fn-bracket), span.backrefs, a[href^='#footnote-ref'], a[href^='#endnote-ref'], "
    "a[href^='#fnref']"
)
_HEADINGS = ("h1", "h2", "h3", "h4", "h5", "h6")


def move_notes(pages: Mapping[str, LexborHTMLParser], place: str) -> None:
    """`pages` are by their paths, since a book may keep its notes in a file of their own."""
    pairs = list(_marks_and_notes(pages))
    notes = {note.mem_id: note for _, note in pairs}
    # A mark within a note stays as it is, and so does a note that only such marks lead to.
    pairs = [(mark, note) for mark, note in pairs if not _is_within(mark, notes)]
    notes = {note.mem_id: note for _, note in pairs}
    contents = {key: _note_content(note) for key, note in notes.items()}
    require_row_size(place, sum(len(contents[note.mem_id]) for _, note in pairs))
    outermost = [note for note in notes.values() if not _is_within(note, notes)]
    for mark, note in pairs:
        _fill_mark(mark, contents[note.mem_id])
    for note in outermost:
        note.decompose()


def _marks_and_notes(pages: Mapping[str, LexborHTMLParser]) -> Iterator[tuple[LexborNode, LexborNode]]:
    """Either end of a link may say that it is to a note."""
    targets = {(path, node.id): node for path, page in pages.items() for node in page.css("[id]")}
    notes = {node.mem_id for page in pages.values() for node in page.css(_NOTES)}
    for path, page in pages.items():
        marks = {node.mem_id for node in page.css(_NOTE_MARKS)}
        for link in page.css("a[href*='#']"):
            file, _, name = unquote(link.attributes["href"] or "").partition("#")
            linked = posixpath.normpath(posixpath.join(posixpath.dirname(path), file)) if file else path
            target = targets.get((linked, name))
            if target is None:
                continue
            is_block = target.tag in ("aside", "li", "p", "div", "dd")
            if target.mem_id in notes or (link.mem_id in marks and is_block):
                yield link, target


def _ancestors(node: LexborNode) -> Iterator[LexborNode]:
    parent = node.parent
    while parent:
        yield parent
        parent = parent.parent


def _is_within(node: LexborNode, notes: Mapping[int, LexborNode]) -> bool:
    return any(ancestor.mem_id in notes for ancestor in _ancestors(node))


def _note_content(note: LexborNode) -> str:
    copy = LexborHTMLParser(f"<body>{note.inner_html}")
    for way_back in reversed(copy.css(_WAYS_BACK)):
        way_back.decompose()
    return (copy.body and copy.body.inner_html) or ""


def _fill_mark(mark: LexborNode, content: str) -> None:
    """A heading's note follows the heading, which titles passages and is not in them."""
    mark.inner_html = content
    mark.attrs[_NOTE] = ""
    heading = next((ancestor for ancestor in _ancestors(mark) if ancestor.tag in _HEADINGS), None)
    if heading:
        heading.insert_after(mark)
        mark.decompose()


# Pages and fragments, through markdownify.


_Library: Any = MarkdownConverter  # its type stubs lack the methods that we extend
_WIDEST_SPAN = 1000  # as in browsers
_BLOCKS = [*_HEADINGS, "p", "div", "li", "table", "pre", "blockquote", "section", "article", "figure", "dl", "hr"]
_BLOCKS += ["address", "aside", "details", "header", "footer", "center", "form", "fieldset"]
_STRUCK = {"del", "s", "strike"}
_WORDS = re.compile(r"(?s)\S(?:.*\S)?")  # a text without the white space around it
_SLASHES = ("/", "\u2044")


def read_html(path: Path) -> str:
    data = read_bytes(path)
    encoding = declared_encoding(data)
    html = decoded(data, encoding, str(path)) if encoding else TextFile(path).read()
    return page_markdown(html, str(path))


def page_markdown(html: str, place: str) -> str:
    """A whole page: its title, and its content without menus and footers."""
    page = LexborHTMLParser(html)
    title = title_of(page)
    move_notes({"": page}, place)
    shown.remove_unseen(page)
    shown.remove_surroundings(page)
    content = page.css_first("main, [role=main]") or page.body or page.root
    return writing.titled(title, content_markdown(content, place))


def fragment_markdown(html: str, place: str, sheets: Sequence[str] = ()) -> str:
    """All that a piece of HTML shows, under its own style sheets and the given ones."""
    page = LexborHTMLParser(f"<body>{html}")
    move_notes({"": page}, place)
    shown.remove_unseen(page, sheets)
    return content_markdown(page.body, place)


def title_of(page: LexborHTMLParser) -> str:
    title = page.css_first("title:not(svg *)")
    return title.text() if title else ""


def content_markdown(content: LexborNode | None, place: str) -> str:
    """Of a page from which what is unseen has been removed."""
    if content is None:
        return ""
    unread = shown.simplify(content)
    if unread:
        warn(f"{place}: skipped {counted(unread, 'embedded frame or drawing', 'embedded frames or drawings')}.")
    return str(_Converter(place).convert(content.html or ""))


class _Converter(_Library):
    """The library's tables lose the columns after a cell that spans rows."""

    def __init__(self, place: str) -> None:
        plain = ["b", "strong", "i", "em", "tr", *_STRUCK]
        super().__init__(heading_style="atx", escape_misc=True, strip=plain)
        self._place = place
        self._size = 0

    def convert_soup(self, soup: Any) -> Any:
        for table in soup.find_all("table"):
            if _lays_out_the_page(table):
                _dissolve(table)
            else:
                for inner in table.find_all("table"):
                    _dissolve(inner)
        for code in soup.find_all(["code", "kbd", "samp"]):
            code.name = "span"  # its text is escaped like any other, and may hold links
        for link in soup.find_all("a", href=True):
            if not link.has_attr(_NOTE) and link.find(_BLOCKS):
                _link_first_words(link, soup)
        return super().convert_soup(soup)

    def process_tag(self, node: Any, parent_tags: Any = None) -> str:
        look = node.get(SHOWN_AS)
        if node.has_attr(_NOTE):
            node.name = "span"
            return writing.footnote(super().process_tag(node, (parent_tags - _STRUCK) | {"_inline"}))
        if look in ("sup", "sub"):
            node.name = look
        return str(super().process_tag(node, parent_tags | {"del"} if look == "del" else parent_tags))

    def process_text(self, el: Any, parent_tags: Any = None) -> str:
        """Each piece is struck out alone, since what is struck may be rows or whole paragraphs."""
        text = str(super().process_text(el, parent_tags))
        return _WORDS.sub(r"~~\g<0>~~", text) if parent_tags & _STRUCK else text

    def escape(self, text: str, parent_tags: set[str]) -> str:
        return str(super().escape(text, parent_tags)).replace("!", r"\!")  # before a link, it would make a picture

    def convert_block(self, el: Any, text: str, parent_tags: set[str]) -> str:
        return f"\n\n{text.strip()}\n\n"

    convert_address = convert_aside = convert_details = convert_summary = convert_figure = convert_block
    convert_header = convert_footer = convert_dd = convert_dt = convert_legend = convert_center = convert_block
    convert_form = convert_fieldset = convert_nav = convert_main = convert_dialog = convert_block

    def convert_button(self, el: Any, text: str, parent_tags: set[str]) -> str:
        return f" {text} "

    def convert_a(self, el: Any, text: str, parent_tags: set[str]) -> str:
        target = link_target(el.get("href") or "")
        if not target or "_noformat" in parent_tags:
            return text
        return _WORDS.sub(lambda words: writing.link(re.sub(r"\n\s*\n", "\n", words[0]), target), text)

    def convert_img(self, el: Any, text: str, parent_tags: set[str]) -> str:
        return f" {writing.escaped(el.get('alt') or '')} "

    def convert_sup(self, el: Any, text: str, parent_tags: set[str]) -> str:
        if el.find(attrs={_NOTE: True}):
            return text
        after = _text_of(el.next_sibling)
        if after.strip() in _SLASHES and getattr(el.next_sibling.next_sibling, "name", "") == "sub":
            return f" {text}"  # a fraction's numerator
        return _apart_from(raised(text), after)

    def convert_sub(self, el: Any, text: str, parent_tags: set[str]) -> str:
        """H2O is sought as it is typed, so only a subscript that would run into a number gets a sign."""
        follows_a_number = _text_of(el.previous_sibling)[-1:].isdigit() and text[:1].isalnum()
        return _apart_from(f"_{text}" if follows_a_number else text, _text_of(el.next_sibling))

    def convert_pre(self, el: Any, text: str, parent_tags: set[str]) -> str:
        return writing.escaped(text) if "_inline" in parent_tags else "\n\n" + writing.fenced(text.strip("\n"), "")

    def convert_li(self, el: Any, text: str, parent_tags: set[str]) -> str:
        label = el.get(ITEM_LABEL_ATTRIBUTE)
        if not text.strip():
            return ""
        if label and "_inline" in parent_tags:
            return f"{writing.escaped(label)} {text.strip()}\n"
        return writing.item(label, text) if label else f"- {textwrap.indent(text.strip(), '  ').lstrip()}\n"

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
                own = cell.get("data-markdown", "")
                width = _span(cell, "colspan")
                for line in grid[number : number + _span(cell, "rowspan")]:
                    self._size += width * (len(own) + 32)
                    require_row_size(self._place, self._size)
                    line |= {column + n: own if not n or not number else "" for n in range(width)}
        cells = [[line.get(n, "") for n in range(max(line) + 1)] for line in grid if line]
        return f"\n\n{text.strip()}\n\n{writing.table(cells)}"


def _lays_out_the_page(table: Any) -> bool:
    """One that holds another table may still be data, if it has several rows and no cell has most of its text."""
    rows = _rows(table)
    if table.find(["h1", "h2"]) or (table.pre and len(rows) == 1):
        return True
    if not table.table:
        return False
    sizes = [len(cell.get_text()) for row in rows for cell in _cells(row)]
    return len(rows) < 3 or 2 * max(sizes, default=0) > sum(sizes)


def _dissolve(table: Any) -> None:
    for part in [table, *(cell for row in _rows(table) for cell in (row, *_cells(row)))]:
        part.name = "div"


def _link_first_words(link: Any, soup: Any) -> None:
    """Markdown has no link around blocks, as on a card. Its first words outside a heading get the link."""
    link.name = "div"
    texts = [text for text in link.strings if text.strip()]
    if texts:
        first = next((text for text in texts if text.parent.name not in _HEADINGS), texts[0])
        first.wrap(soup.new_tag("a", href=link["href"]))


def _text_of(node: Any) -> str:
    return "" if node is None else str(node.get_text())


def _apart_from(text: str, after: str) -> str:
    return f"{text} " if text[-1:].isdigit() and re.match(r"[.,]?\d", after) else text


def _rows(table: Any) -> list[Any]:
    groups = [table, *table.find_all(["thead", "tbody", "tfoot"], recursive=False)]
    return [row for group in groups for row in group.find_all("tr", recursive=False)]


def _cells(row: Any) -> list[Any]:
    return list(row.find_all(["td", "th"], recursive=False))


def _span(cell: Any, name: str) -> int:
    given = str(cell.get(name, ""))
    return min(max(int(given), 1), _WIDEST_SPAN) if re.fullmatch("[0-9]{1,9}", given) else 1
