"""What Word, PowerPoint and OpenDocument files share: a zip file of XML, which is written as HTML."""

import io
import posixpath
import re
from collections import Counter
from collections.abc import Iterable
from functools import cache
from html import escape, unescape
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import unquote

from lxml import etree

from emdr2_hf.core.errors import InputError, warn
from emdr2_hf.core.words import counted
from emdr2_hf.data.documents.web.pages import fragment_markdown
from emdr2_hf.data.documents.web.shown import ITEM_LABEL_ATTRIBUTE
from emdr2_hf.data.text_files import open_zip, read_bytes, require_row_size, require_unpacked_size
from emdr2_hf.data.writing import TICKED, UNTICKED, raised

# Finding and changing XML elements. A path names elements without a namespace, as in "pPr/numPr".


Element: TypeAlias = Any  # lxml's, which has no annotations

_NAMESPACES = {
    "w": "http://schemas.openxmlformats.org/wordprocessingml/2006/main",
    "r": "http://schemas.openxmlformats.org/officeDocument/2006/relationships",
}


def qualified(name: str) -> str:
    """A name such as "w:p", with its namespace in full."""
    prefix, _, local = name.partition(":")
    return f"{{{_NAMESPACES[prefix]}}}{local}"


def name_of(element: Element) -> str:
    return str(element.tag).rpartition("}")[2]


def find(element: Element | None, path: str) -> Element | None:
    return None if element is None else element.find(_in_any_namespace(path))


def find_all(element: Element | None, path: str) -> list[Element]:
    return [] if element is None else element.findall(_in_any_namespace(path))


def descendants(element: Element, *names: str) -> list[Element]:
    """In the order of the document."""
    return list(element.iterdescendants(*map(_in_any_namespace, names)))


def ancestor(element: Element, name: str) -> Element | None:
    return next(element.iterancestors(_in_any_namespace(name)), None)


def attribute(element: Element | None, name: str, default: str = "") -> str:
    """In whichever namespace."""
    pairs = [] if element is None else element.items()
    return next((given for key, given in pairs if key.rpartition("}")[2] == name), default)


def property_value(element: Element | None, path: str, default: str = "") -> str:
    """Office states most properties in an attribute `val`."""
    return attribute(find(element, path), "val", default)


def is_on(element: Element | None) -> bool:
    """A property such as <w:vanish/> holds unless its value denies it."""
    return element is not None and attribute(element, "val") not in ("0", "false", "off")


def is_true(element: Element | None, name: str) -> bool:
    return attribute(element, name) in ("1", "true")


def integer(text: str, default: int = 0) -> int:
    return int(text) if re.fullmatch("-?[0-9]{1,18}", text) else default


def replace_element(element: Element, others: list[Element]) -> None:
    for other in others:
        element.addprevious(other)
    remove_element(element)


def remove_element(element: Element) -> None:
    element.getparent().remove(element)


def choose_alternatives(root: Element) -> None:
    """Office stores newer content twice. The form for older programs is often only a picture of it."""
    for alternatives in reversed(descendants(root, "AlternateContent")):
        chosen = find(alternatives, "Choice")
        fallback = find(alternatives, "Fallback")
        if chosen is None or (fallback is not None and not descendants(chosen, "graphicData", "txBody", "oMath")):
            chosen = fallback
        replace_element(alternatives, find_all(chosen, "*"))


@cache
def _in_any_namespace(path: str) -> str:
    return re.sub(r"[A-Za-z][\w-]*", r"{*}\g<0>", path)


# A zip file of XML parts, and the count of what a reader could not read in it.


_STRICT_NAMESPACE = re.compile(rb"http://purl\.oclc\.org/ooxml/(\w+)/")
_NO_TITLES = ("PowerPoint Presentation", "Presentation", "Word Document")


class Package:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.file = io.BytesIO(read_bytes(path))
        self._zip = open_zip(path, self.file)
        self._names = {name.lower(): name for name in self._zip.namelist()}
        self._unpacked = 0
        self._written = 0
        self.unread: Counter[str] = Counter()

    def read(self, name: str) -> bytes:
        """A part that is missing is an empty element."""
        return self._zip.read(self._names[name.lower()]) if name.lower() in self._names else b"<missing/>"

    def xml(self, name: str) -> Element:
        return self.parsed(self.read(name))

    def parsed(self, xml: bytes) -> Element:
        self._unpacked += len(xml)  # a part counts each time that it is used
        require_unpacked_size(self.path, self._unpacked)
        xml = _STRICT_NAMESPACE.sub(rb"http://schemas.openxmlformats.org/\1/2006/", xml)
        root = etree.fromstring(xml, etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True))
        self.refuse_entities(root)
        return root

    def refuse_entities(self, root: Element) -> None:
        declarations = root.getroottree().docinfo.internalDTD
        if declarations is not None and declarations.entities():
            raise InputError(f"{self.path} declares XML entities, which no office program writes.")

    def related(self, name: str, kind: str) -> str:
        """The name of the part of this kind, such as "styles", that a part uses. The package itself is named ""."""
        return next((target for _, found, target in self._relationships(name) if found == kind), "")

    def linked_xml(self, name: str) -> Element:
        """A part in which each id of a relationship is replaced by its target: an address, or a part's name."""
        root = self.xml(name)
        targets = {key: target for key, _, target in self._relationships(name)}
        for reference in map(qualified, ("r:id", "r:dm")):
            for element in root.iterfind(f".//*[@{reference}]"):
                element.set(reference, targets.get(element.get(reference), ""))
        return root

    def title(self) -> str:
        """The one in the file's properties, unless it is what a program gives to every file."""
        title = self.xml(self.related("", "core-properties") or "meta.xml").findtext(".//{*}title") or ""
        return "" if title in _NO_TITLES else title

    def count_text(self, characters: int) -> None:
        """For text that can be far longer than the XML that asks for it."""
        self._written += characters
        require_row_size(str(self.path), self._written)

    def warn_of_unread(self) -> None:
        if self.unread:
            things = ", ".join(counted(count, thing) for thing, count in self.unread.items())
            warn(f"{self.path}: could not read {things:.300}.")

    def _relationships(self, name: str) -> list[tuple[str, str, str]]:
        """Each as its id, its kind and its target."""
        folder, file = posixpath.split(name)
        found = []
        for entry in self.xml(posixpath.join(folder, "_rels", f"{file}.rels")):
            target = entry.get("Target", "")
            kind = posixpath.basename(entry.get("Type", ""))
            if kind != "hyperlink":
                target = posixpath.normpath(posixpath.join(folder, unquote(target))).lstrip("/")
            found.append((entry.get("Id"), kind, target))
        return found


# The pieces of HTML that the three readers share, and their way to Markdown.


GAP = "\ufdd0"  # a space, except beside another or before punctuation; Unicode keeps this code for such private use
_NEEDLESS_GAP = re.compile(rf"(?<=[\s({GAP}]){GAP}|{GAP}(?=[\s.,;:!?)\]])")
_FILE_NAME = re.compile(r"(?i).*\.(png|jpe?g|gif|bmp|tiff?|svg|[ew]mf|webp)")
_FEWEST_WORDS_IN_A_MARGIN = 3


class Paragraph(NamedTuple):
    html: str
    level: int | None = None  # from 0, if it is an item of a list
    label: str = ""  # such as "2.1"; an item without one has a bullet


class TextRun(NamedTuple):
    html: str
    target: str = ""
    struck: bool = False
    shift: str = ""  # "sup" or "sub"


def to_markdown(html: str, place: str) -> str:
    return fragment_markdown(_with_gaps(html), place).strip() + "\n\n"


def plain_text(html: str) -> str:
    """As one line of text, for a title."""
    html = re.sub("<sup>(.*?)</sup>", lambda found: raised(found[1]), _with_gaps(html))
    html = re.sub("</?s>", "~~", html)
    html = re.sub("<(br|/p|/li|/td)[^>]*>", " ", html)
    return " ".join(unescape(re.sub("<[^>]*>", "", html)).split())


def runs_html(runs: Iterable[TextRun]) -> str:
    """Neighbours of one format share their tags, so that an exponent or a link is not cut in two."""
    pieces = []
    for (target, struck, shift), alike in groupby(runs, lambda run: run[1:]):
        html = "".join(run.html for run in alike)
        if shift:
            html = f"<{shift}>{html}</{shift}>"
        if struck:
            html = f"<s>{html}</s>"
        pieces.append(html_link(html, target))
    return "".join(pieces)


def html_link(html: str, target: str) -> str:
    return f'<a href="{escape(target)}">{html}</a>' if target else html


def paragraphs_html(paragraphs: Iterable[Paragraph]) -> str:
    """Paragraphs and nested lists."""
    pieces = []
    open_levels: list[int] = []
    for html, level, label in [*paragraphs, Paragraph("")]:
        while open_levels and (level is None or level < open_levels[-1]):
            pieces.append("</li></ul>")
            open_levels.pop()
        if level is None:
            pieces.append(f"<p>{html}</p>" if html else "")
            continue
        if level in open_levels:
            pieces.append("</li>")
        else:
            pieces.append("<ul>")
            open_levels.append(level)
        pieces.append(item_start(label) + html)
    return "".join(pieces)


def item_start(label: str) -> str:
    return f'<li {ITEM_LABEL_ATTRIBUTE}="{escape(label)}">' if label else "<li>"


def html_cell(html: str, rows: int = 1, columns: int = 1) -> str:
    return f'<td rowspan="{rows}" colspan="{columns}">{html}</td>'


def html_table(rows: Iterable[Iterable[str]]) -> str:
    """Each row is made of what `html_cell` gives."""
    return "<table>" + "".join(f"<tr>{''.join(row)}</tr>" for row in rows) + "</table>"


def margins_html(kind: str, lines: Iterable[str]) -> str:
    """What a document's headers or footers say, once. A mere tag such as "Draft" or "Page" is left out."""
    by_text = {plain_text(line): line for line in lines}
    kept = [
        line
        for text, line in by_text.items()
        if re.search(r"[\d@]", text) or len(re.findall(r"\w+", text)) >= _FEWEST_WORDS_IN_A_MARGIN
    ]
    return f"<p>Page {kind}: {'<br>'.join(kept)}</p>" if kept else ""


def check_box(ticked: bool) -> str:
    return f"{GAP}{TICKED if ticked else UNTICKED}{GAP}"


def picture_description(text: str) -> str:
    """A picture's. Some programs put the name of its file there."""
    return GAP if _FILE_NAME.fullmatch(text.strip()) else f"{GAP}{text.strip()}{GAP}"


def in_unicode(text: str, font: str) -> str:
    """In the font Symbol, an "m" shows as a Greek mu. Wingdings and its like are no different."""
    from mammoth.docx.dingbats import dingbats

    if (font, ord("m")) not in dingbats:
        return text
    codes = (ord(character) - 0xF000 if "\uf000" <= character <= "\uf0ff" else ord(character) for character in text)
    return "".join(chr(dingbats.get((font, code), code)) for code in codes)


def _with_gaps(html: str) -> str:
    return _NEEDLESS_GAP.sub("", html).replace(GAP, " ")
