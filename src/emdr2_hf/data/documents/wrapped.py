"""Formats that come down to HTML or Markdown: EPUB, e-mail, notebooks and reStructuredText."""

import email
import email.policy
import io
import json
import posixpath
import re
import statistics
import textwrap
from pathlib import Path
from typing import Any
from urllib.parse import unquote
from xml.etree import ElementTree

from selectolax.lexbor import LexborHTMLParser

from emdr2_hf.core.errors import InputError, import_extra, warn
from emdr2_hf.core.words import counted
from emdr2_hf.data import writing
from emdr2_hf.data.documents.markdown import plain_markdown, text_markdown
from emdr2_hf.data.documents.web import pages, shown, styles
from emdr2_hf.data.documents.web.pages import fragment_markdown, move_notes, page_markdown
from emdr2_hf.data.text_files import (
    NESTING,
    TextFile,
    declared_encoding,
    decoded,
    open_zip,
    read_bytes,
    require_row_size,
    too_deep,
    without_terminal_codes,
)

# EPUB books.


_EMPTY_ELEMENT = re.compile(r"<(?!(?:br|hr|img|meta|link|input|col|wbr)\b)([\w:-]++)([^<>]*)/>")
_ANY_HEADING = "h1, h2, h3, h4, h5, h6"


def read_epub(path: Path) -> str:
    """The chapters in reading order. One without a heading gets its name in the table of contents."""
    book = _Book(path)
    chapters = book.chapters()
    move_notes(chapters, str(path))
    names = book.contents() or _own_titles(chapters, book.title)
    for name, chapter in chapters.items():
        shown.remove_unseen(chapter, book.sheets(name, chapter))
        _unlink_inner_links(chapter)
    headings = {name: chapter.css_first(_ANY_HEADING) for name, chapter in chapters.items()}
    level = statistics.mode([int(str(heading.tag)[1]) for heading in headings.values() if heading] or [1])
    unheaded = {name for name, heading in headings.items() if not heading}
    pieces = []
    size = 0
    for name, chapter in chapters.items():
        markdown = pages.content_markdown(chapter.body, str(path))
        if name in unheaded and names.get(name) and markdown.strip():
            markdown = writing.heading(level, names[name]) + markdown
        pieces.append(markdown)
        size += len(markdown)
        require_row_size(str(path), size)
    return writing.titled(book.title, "\n\n".join(pieces))


def _own_titles(chapters: dict[str, LexborHTMLParser], book_title: str) -> dict[str, str]:
    titles = {name: pages.title_of(chapter).strip() for name, chapter in chapters.items()}
    return {name: title for name, title in titles.items() if title != book_title}


def _unlink_inner_links(chapter: LexborHTMLParser) -> None:
    """Like places on the same page, the book's other files are nothing that a reader could open."""
    for link in chapter.css("a[href]"):
        if not re.match(r"\s*[A-Za-z][\w+.-]*:", link.attributes["href"] or ""):
            del link.attrs["href"]


def _linked_file(file: str, address: str | None) -> str:
    """The file that an address in another one leads to."""
    return posixpath.normpath(posixpath.join(posixpath.dirname(file), unquote((address or "").partition("#")[0])))


class _Book:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._zip = open_zip(path, io.BytesIO(read_bytes(path)))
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
        chapters = {}
        unread = 0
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
                    names.setdefault(_linked_file(file, link.attributes.get("href")), link.text())
            elif file in self._files and item.get("media-type") == "application/x-dtbncx+xml":
                for point in self._page(file).css("navpoint"):
                    content = point.css_first("content")
                    label = point.css_first("text")
                    if content and label:
                        names.setdefault(_linked_file(file, content.attributes.get("src")), label.text())
        return names

    def sheets(self, name: str, chapter: LexborHTMLParser) -> list[str]:
        """The style sheets that a chapter links to."""
        found = []
        for link in chapter.css("link[rel=stylesheet]"):
            file = _linked_file(name, link.attributes.get("href"))
            if file in self._files and styles.holds_on_screen(link.attributes.get("media") or "all"):
                if file not in self._sheets:
                    self._sheets[file] = self._zip.read(file).decode("utf-8-sig", "replace")
                found.append(self._sheets[file])
        return found

    def _encrypted(self) -> set[str]:
        if "META-INF/encryption.xml" not in self._files:
            return set()
        references = self._xml("META-INF/encryption.xml").findall(".//{*}CipherReference")
        return {_linked_file("", reference.get("URI")) for reference in references}

    def _file(self, item: ElementTree.Element) -> str:
        return _linked_file(self._root, item.get("href"))

    def _xml(self, name: str) -> ElementTree.Element:
        return ElementTree.fromstring(self._zip.read(name))

    def _page(self, name: str) -> LexborHTMLParser:
        """XHTML may write <title/>, which as HTML would never end."""
        data = self._zip.read(name)
        text = decoded(data, declared_encoding(data) or "utf-8", f"{self._path}, {name}")
        return LexborHTMLParser(_EMPTY_ELEMENT.sub(r"<\1\2></\1>", text))


def _is_contents(item: ElementTree.Element) -> bool:
    return "nav" in item.get("properties", "").split()


# E-mail messages.


_SIGNATURES = ("application/pgp-signature", "application/pkcs7-signature", "application/x-pkcs7-signature")


def read_eml(path: Path) -> str:
    """The subject is the title, and the sender and the date stand above the body."""
    message = email.message_from_bytes(read_bytes(path).removeprefix(b"\xef\xbb\xbf"), policy=email.policy.default)
    if not message.keys():
        raise InputError(f"{path} is damaged, or is no e-mail: it has no headers.")
    body, attachments = _read_mail_part(message, str(path), 0)
    if attachments:
        warn(f"{path}: skipped {counted(len(attachments), 'attachment')}, such as {attachments[0]!r:.80}.")
    headers = [f"{name}: {message[name]}" for name in ("From", "Date") if message[name]]
    return writing.titled(str(message["Subject"] or ""), writing.fenced("\n".join(headers)) + body)


def _read_mail_part(part: Any, place: str, depth: int) -> tuple[str, list[str]]:
    """A part as Markdown, and the names of its attachments."""
    if depth > NESTING:
        raise too_deep(place)
    kind = part.get_content_type()
    if kind.startswith("multipart/") and part.is_multipart():
        inner = [_read_mail_part(child, place, depth + 1) for child in part.iter_parts()]
        bodies = [body for body, _ in inner if body.strip()]
        if kind == "multipart/alternative":
            bodies = bodies[-1:]  # the sender's best comes last
        return "\n\n".join(bodies), [name for _, names in inner for name in names]
    if kind in _SIGNATURES:
        return "", []
    if part.is_attachment() or kind not in ("text/plain", "text/html"):
        return "", [part.get_filename() or kind]
    data = part.get_payload(decode=True)
    if kind == "text/plain":
        return text_markdown(decoded(data, part.get_content_charset("utf-8"), place)), []
    encoding = part.get_content_charset() or declared_encoding(data) or "utf-8"
    return fragment_markdown(decoded(data, encoding, place), place), []


# Jupyter notebooks.


_QUARTO_PARTS = {"include": "cell", "echo": "input", "output": "output"}


def read_notebook(path: Path) -> str:
    notebook = json.loads(TextFile(path).read())
    if not isinstance(notebook, dict) or "cells" not in notebook:
        raise InputError(f"{path} is no notebook of format 4. Open it in Jupyter and save it.")
    pieces = []
    unread = 0
    for cell in notebook["cells"]:
        hidden = _hidden_parts(cell)
        if not hidden & {"cell", "input"}:
            pieces.append(_cell_source(cell, str(path)))
        if not hidden & {"cell", "output"}:
            outputs = [_cell_output(output, str(path)) for output in cell.get("outputs", [])]
            unread += outputs.count(None)
            pieces += filter(None, outputs)
    if unread:
        warn(f"{path}: skipped {counted(unread, 'output')} without text, such as a plot.")
    markdown = "\n\n".join(pieces)
    title = notebook.get("metadata", {}).get("title")
    return writing.titled(str(title), markdown) if title else markdown


def _hidden_parts(cell: dict[str, Any]) -> set[str]:
    """Which of "cell", "input" and "output" Jupyter, Jupyter Book, nbconvert or Quarto is told to leave out."""
    metadata = cell.get("metadata", {})
    parts = set()
    for tag in metadata.get("tags", []):
        found = re.fullmatch(r"(?:remove|hide|hidden)d?(?:[-_](cell|input|output)s?)?", tag)
        if found:
            parts.add(found[1] or "cell")
    if metadata.get("jupyter", {}).get("source_hidden") or metadata.get("hide_input"):
        parts.add("input")
    if metadata.get("jupyter", {}).get("outputs_hidden"):
        parts.add("output")
    for option in re.findall(r"(?m)^#\| *(include|echo|output): *false", _notebook_text(cell.get("source", ""))):
        parts.add(_QUARTO_PARTS[option])
    return parts


def _cell_source(cell: dict[str, Any], place: str) -> str:
    source = _notebook_text(cell.get("source", ""))
    return plain_markdown(source, place) if cell["cell_type"] == "markdown" else writing.fenced(source, "")


def _cell_output(output: dict[str, Any], place: str) -> str | None:
    """None if it is a picture or a widget, whose plain form only names its class."""
    if output["output_type"] == "stream":
        return writing.fenced(_notebook_text(output["text"]), "")
    if output["output_type"] == "error":
        return writing.fenced(_notebook_text(f"{output['ename']}: {output['evalue']}"), "")
    data = output.get("data", {})
    if "text/markdown" in data:
        return plain_markdown(_notebook_text(data["text/markdown"]), place)
    if "text/html" in data:
        return fragment_markdown(_notebook_text(data["text/html"]), place).strip() or None
    if "text/latex" in data:
        return writing.fenced(_notebook_text(data["text/latex"]), "")
    if "application/json" in data:
        return writing.fenced(json.dumps(data["application/json"], ensure_ascii=False), "")
    return writing.fenced(_notebook_text(data["text/plain"]), "") if set(data) == {"text/plain"} else None


def _notebook_text(lines: str | list[str]) -> str:
    return without_terminal_codes("".join(lines))


# reStructuredText. No other file is opened.


_SAFE_RST = {"file_insertion_enabled": False, "raw_enabled": False, "_disable_config": True}
_PLAIN_RST = {"report_level": 5, "halt_level": 5, "doctitle_xform": False, "syntax_highlight": "none"}
_WRITTEN_RST = {"initial_header_level": 1, "embed_stylesheet": False, "math_output": "LaTeX"}
_RST_SETTINGS = _SAFE_RST | _PLAIN_RST | _WRITTEN_RST


def read_rst(path: Path) -> str:
    core, nodes = (import_extra(f"docutils.{name}", "rst", f"Reading {path}") for name in ("core", "nodes"))
    tree = _rst_tree(TextFile(path).read(), core, nodes)
    tree.attributes.setdefault("title", " ")  # or docutils makes one up
    html = core.publish_from_doctree(tree, writer="html5", settings_overrides=_RST_SETTINGS)
    return page_markdown(html.decode(), str(path))


def _rst_tree(text: str, core: Any, nodes: Any) -> Any:
    """Sphinx's own roles and directives, which docutils does not know, leave their text."""
    tree = core.publish_doctree(text, settings_overrides=_RST_SETTINGS | {"line_length_limit": len(text) + 10_000})
    for node in list(tree.findall(nodes.problematic)):
        words = re.sub(r"(?s)^:[\w:.-]+:`[~!]?(.*?)\s*(<[^<>]*>)?`$", r"\1", node.astext())
        node.parent.replace(node, nodes.Text(words))
    for message in list(tree.findall(nodes.system_message)):
        refused = [block.astext() for block in message.findall(nodes.literal_block) if message["level"] > 2]
        message.parent.replace(
            message, [node for source in refused for node in _directive_content(source, core, nodes)]
        )
    return tree


def _directive_content(source: str, core: Any, nodes: Any) -> list[Any]:
    directive = re.match(r"\.\. +([\w:-]+)::(.*)", source)
    if not directive:
        return [nodes.literal_block(text=source)]
    name = directive[1]
    body = textwrap.dedent(source[directive.end() :])
    if "code" in name or name == "doctest":
        return [nodes.literal_block(text=re.sub(r"\A(\n:[\w-]+:.*)*", "", body))]
    if name in ("raw", "toctree", "include", "literalinclude", "index"):
        return []
    return list(_rst_tree(f"{directive[2].strip()}\n\n{body}", core, nodes).children)
