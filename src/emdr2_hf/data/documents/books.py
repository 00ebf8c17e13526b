"""EPUB books."""

import io
import posixpath
import re
import statistics
from pathlib import Path
from urllib.parse import unquote
from xml.etree import ElementTree

from selectolax.lexbor import LexborHTMLParser

from emdr2_hf._words import counted
from emdr2_hf.data import limits
from emdr2_hf.data.documents import pages, writing
from emdr2_hf.data.documents.web import shown, styles
from emdr2_hf.data.documents.web.notes import move_notes
from emdr2_hf.data.text_files import declared_encoding, decoded, open_zip, read_bytes
from emdr2_hf.errors import InputError, warn

_EMPTY_ELEMENT = re.compile(r"<(?!(?:br|hr|img|meta|link|input|col|wbr)\b)([\w:-]++)([^<>]*)/>")
_HEADING = "h1, h2, h3, h4, h5, h6"


def read_epub(path: Path) -> str:
    """The chapters in reading order. One without a heading gets its name in the table of contents."""
    book = _Book(path)
    chapters = book.chapters()
    move_notes(chapters, str(path))
    names = book.contents() or _own_titles(chapters, book.title)
    for name, chapter in chapters.items():
        shown.remove_unseen(chapter, book.sheets(name, chapter))
        _unlink_inner_links(chapter)
    headings = {name: chapter.css_first(_HEADING) for name, chapter in chapters.items()}
    level = statistics.mode([int(str(heading.tag)[1]) for heading in headings.values() if heading] or [1])
    unheaded = {name for name, heading in headings.items() if not heading}
    pieces, size = [], 0
    for name, chapter in chapters.items():
        markdown = pages.content_markdown(chapter.body, str(path))
        if name in unheaded and names.get(name) and markdown.strip():
            markdown = writing.heading(level, names[name]) + markdown
        pieces.append(markdown)
        size += len(markdown)
        limits.require_row_size(str(path), size)
    return writing.titled(book.title, "\n\n".join(pieces))


def _own_titles(chapters: dict[str, LexborHTMLParser], book_title: str) -> dict[str, str]:
    titles = {name: pages.title_of(chapter).strip() for name, chapter in chapters.items()}
    return {name: title for name, title in titles.items() if title != book_title}


def _unlink_inner_links(chapter: LexborHTMLParser) -> None:
    """Like places on the same page, the book's other files are nothing that a reader could open."""
    for link in chapter.css("a[href]"):
        if not re.match(r"\s*[A-Za-z][\w+.-]*:", link.attributes["href"] or ""):
            del link.attrs["href"]


def _resolved(file: str, address: str | None) -> str:
    """The file that an address in another one leads to."""
    return posixpath.normpath(posixpath.join(posixpath.dirname(file), unquote((address or "").partition("#")[0])))


class _Book:
    def __init__(self, path: Path) -> None:
        self._path, self._zip = path, open_zip(path, io.BytesIO(read_bytes(path)))
        self._files = set(self._zip.namelist())
        self._root = self._xml("META-INF/container.xml").findall(".//{*}rootfile")[0].attrib["full-path"]
        self._package = self._xml(self._root)
        self._items = {item.get("id"): item for item in self._package.findall("{*}manifest/{*}item")}
        self._sheets: dict[str, str] = {}
        self.title = (self._package.findtext("{*}metadata//{*}title") or "").strip()

    def chapters(self) -> dict[str, LexborHTMLParser]:
        """By their files' names, without the table of contents."""
        spine = dict.fromkeys(entry.get("idref") for entry in self._package.findall("{*}spine/{*}itemref"))
        locked = self._encrypted()
        chapters, unread = {}, 0
        for item in (self._items.get(key, ElementTree.Element("item")) for key in spine):
            name = self._file(item)
            if name in locked:
                raise InputError(f"{self._path} is encrypted (DRM).")
            if name not in self._files or "html" not in item.get("media-type", ""):
                unread += 1
            elif name not in chapters and not _is_contents(item):
                chapters[name] = self._page(name)
        if unread:
            warn(f"{self._path}: skipped {counted(unread, 'chapter')} whose file is missing or is not HTML.")
        return chapters

    def contents(self) -> dict[str, str]:
        """Each file's first name in the table of contents, of EPUB 3 or 2."""
        names: dict[str, str] = {}
        for item in self._items.values():
            file = self._file(item)
            if file in self._files and _is_contents(item):
                for link in self._page(file).css(r"nav:not([epub\:type=page-list], [epub\:type=landmarks]) a"):
                    names.setdefault(_resolved(file, link.attributes.get("href")), link.text())
            elif file in self._files and item.get("media-type") == "application/x-dtbncx+xml":
                for point in self._page(file).css("navpoint"):
                    content, label = point.css_first("content"), point.css_first("text")
                    if content and label:
                        names.setdefault(_resolved(file, content.attributes.get("src")), label.text())
        return names

    def sheets(self, name: str, chapter: LexborHTMLParser) -> list[str]:
        """The style sheets that a chapter links to."""
        found = []
        for link in chapter.css("link[rel=stylesheet]"):
            file = _resolved(name, link.attributes.get("href"))
            if file in self._files and styles.holds_on_screen(link.attributes.get("media") or "all"):
                if file not in self._sheets:
                    self._sheets[file] = self._zip.read(file).decode("utf-8-sig", "replace")
                found.append(self._sheets[file])
        return found

    def _encrypted(self) -> set[str]:
        if "META-INF/encryption.xml" not in self._files:
            return set()
        references = self._xml("META-INF/encryption.xml").findall(".//{*}CipherReference")
        return {_resolved("", reference.get("URI")) for reference in references}

    def _file(self, item: ElementTree.Element) -> str:
        return _resolved(self._root, item.get("href"))

    def _xml(self, name: str) -> ElementTree.Element:
        return ElementTree.fromstring(self._zip.read(name))

    def _page(self, name: str) -> LexborHTMLParser:
        """XHTML may write <title/>, which as HTML would never end."""
        data = self._zip.read(name)
        text = decoded(data, declared_encoding(data) or "utf-8", f"{self._path}, {name}")
        return LexborHTMLParser(_EMPTY_ELEMENT.sub(r"<\1\2></\1>", text))


def _is_contents(item: ElementTree.Element) -> bool:
    return "nav" in item.get("properties", "").split()
