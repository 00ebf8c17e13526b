"""Word documents. Their XML is reduced to what the page shows, and mammoth writes that as HTML."""

import io
import re
import zipfile
from html import unescape
from pathlib import Path

from lxml import etree

from emdr2_hf.core.errors import InputError
from emdr2_hf.data import writing
from emdr2_hf.data.documents.office.package import (
    GAP,
    Element,
    Package,
    ancestor,
    attribute,
    choose_alternatives,
    descendants,
    find,
    find_all,
    is_on,
    is_true,
    item_start,
    margins_html,
    name_of,
    plain_text,
    property_value,
    qualified,
    remove_element,
    replace_element,
    to_markdown,
)
from emdr2_hf.data.documents.office.word_content import (
    HTML_STYLE,
    new_element,
    new_paragraph,
    new_run,
    new_text,
    simplified_part,
)
from emdr2_hf.data.documents.office.word_styles import Numbering, Styles

_STYLE_MAP = "\n".join(
    [
        "p.title => p.title:fresh",
        f"p.{HTML_STYLE} => template:fresh",
        "r.label => label",
        *(f"p.heading{level} => h{min(level, 6)}:fresh" for level in range(1, 10)),
        *(f"p.item{level} => {'ul > li > ' * level}ul > li:fresh" for level in range(9)),
    ]
)
# mammoth reports every element that it does not know. These hold nothing to read.
_HARMLESS = re.compile(r".*(Pr|PrEx|Start|End|Range|[sS]eparator|pgNum|fldData|delText|delInstrText)")


def read_docx(path: Path) -> str:
    """The title is the first paragraph in that style, or else the one in the file's properties."""
    package = Package(path)
    document = _Document(package)
    html = document.margins("header") + document.margins("footer") + document.body()
    title = re.search(r'<p class="title">(.*?)</p>', html)
    if title:
        html = html.replace(title[0], "", 1)
    package.warn_of_unread()
    name = plain_text(title[1]) if title else package.title()
    return writing.titled(name, to_markdown(html, str(path)))


class _Document:
    def __init__(self, package: Package) -> None:
        self._package = package
        self._name = package.related("", "officeDocument") or "word/document.xml"
        self._styles = Styles(package.xml(self._related("styles")))
        self._numbering = package.xml(self._related("numbering"))
        choose_alternatives(self._numbering)
        self._body = find(simplified_part(self._name, package, self._styles), "body")
        if self._body is None:
            raise InputError(f"{package.path} holds no Word document.")
        self._sections = [section for section in descendants(self._body, "sectPr") if _is_in_force(section)]

    def body(self) -> str:
        self._set_roles(self._body)
        self._insert_notes("footnote")
        self._insert_notes("endnote")
        return _html(self._body, self._package)

    def margins(self, kind: str) -> str:
        """A header for first or even pages stays in the file when it is switched off."""
        even_pages = is_on(find(self._package.xml(self._related("settings")), "evenAndOddHeaders"))
        names = []
        for section in self._sections:
            shown = {"first": is_on(find(section, "titlePg")), "even": even_pages}
            references = find_all(section, f"{kind}Reference")
            names += [attribute(one, "id") for one in references if shown.get(attribute(one, "type"), True)]
        lines = []
        for name in dict.fromkeys(names):
            part = simplified_part(name, self._package, self._styles)
            rows = [_as_line(row) for row in find_all(part, "tbl/tr")]
            paragraphs = [new_element("p", *line) for line in [*rows, *map(_as_line, find_all(part, "p"))]]
            lines += re.findall("<p>(.*?)</p>", _html(new_element("body", *paragraphs), self._package), re.DOTALL)
        return margins_html(kind, lines)

    def _related(self, kind: str) -> str:
        return self._package.related(self._name, kind) or f"word/{kind}.xml"

    def _set_roles(self, root: Element) -> None:
        """Gives each paragraph its number, and a style of the style map in place of its own."""
        numbering = Numbering(self._numbering, self._styles)
        for paragraph in descendants(root, "p"):
            name = self._styles.name(paragraph)
            if re.fullmatch("toc ?[1-9]", name):
                remove_element(paragraph)
            elif name != HTML_STYLE:
                in_a_line = root is not self._body or ancestor(paragraph, "tc") is not None
                self._set_role(paragraph, *numbering.count(paragraph), in_a_line)

    def _set_role(self, paragraph: Element, level: int | None, label: str, in_a_line: bool) -> None:
        """A cell or a note becomes one line, where a label is plain text."""
        heading = self._styles.heading_level(paragraph)
        start = new_run(f"{label} ")
        if self._styles.name(paragraph) == "title":
            role = "title"
        elif heading:
            role = f"heading{heading}"
        elif level is None or (label and in_a_line):
            role = "text"
        else:
            role = f"item{level}"
            start = new_element("r", new_element("rPr", new_element("rStyle", val="label")), new_text(label))
        content = _content(paragraph)
        if label and (_has_text(paragraph) or (in_a_line and not self._styles.hides_mark(paragraph))):
            content.insert(0, start)
        paragraph[:] = list(new_paragraph(role, *content))

    def _insert_notes(self, kind: str) -> None:
        """A note takes the place of its mark, so that no cut parts them. One on a heading follows the heading."""
        part = simplified_part(self._related(f"{kind}s"), self._package, self._styles)
        self._set_roles(part)
        notes = {attribute(note, "id"): note for note in part}
        for mark in reversed(descendants(self._body, f"{kind}Reference")):
            run = mark.getparent()
            paragraph = next(mark.iterancestors("{*}p"))
            note = notes.pop(attribute(mark, "id"), None)
            if is_true(mark, "customMarkFollows"):
                run[:] = []
            else:
                remove_element(mark)
            if note is None:
                self._package.unread[kind] += 1
                continue
            words = [new_run(f"{GAP}[{kind}: "), *_as_line(note), new_run(f"]{GAP}")]
            if re.match("title|heading", property_value(paragraph, "pPr/pStyle")):
                paragraph.addnext(new_element("p", *words))
            else:
                outermost = run.getparent() if name_of(run.getparent()) == "hyperlink" else run
                for word in reversed(words):
                    outermost.addnext(word)


def _is_in_force(section: Element) -> bool:
    return name_of(section.getparent()) != "sectPrChange"


def _has_text(paragraph: Element) -> bool:
    return bool("".join(paragraph.itertext()).strip() or descendants(paragraph, "sym"))


def _content(paragraph: Element) -> list[Element]:
    return [child for child in paragraph if name_of(child) != "pPr"]


def _as_line(element: Element) -> list[Element]:
    """The runs of all its paragraphs."""
    runs = []
    for paragraph in element.iter("{*}p"):
        content = _content(paragraph)
        if property_value(paragraph, "pPr/pStyle") == HTML_STYLE:
            content = [new_run(plain_text("".join(paragraph.itertext())))]
        runs += [new_run(GAP), *content]
    return runs[1:]


def _html(body: Element, package: Package) -> str:
    import mammoth

    for mark in descendants(body, "footnoteReference", "endnoteReference"):  # in a note or a header
        package.unread["footnote"] += 1
        remove_element(mark)
    result = mammoth.convert_to_html(_as_file(body), style_map=_STYLE_MAP, include_default_style_map=False)
    for message in result.messages:
        unknown = re.fullmatch(r"An unrecognised element was ignored: .*?(\w+)", message.message)
        if unknown and not _HARMLESS.fullmatch(unknown[1]):
            package.unread[f"<{unknown[1]}> element"] += len(descendants(body, unknown[1]))
        elif message.message.startswith("A w:sym element"):
            package.unread["symbol"] += 1
    html = re.sub("<li><label>(.*?)</label>", lambda found: item_start(unescape(found[1])), result.value)
    return re.sub("<template>(.*?)</template>", lambda found: unescape(found[1]), html, flags=re.DOTALL)


def _as_file(body: Element) -> io.BytesIO:
    """A Word file with nothing but this text and its links."""
    namespace = "{http://schemas.openxmlformats.org/package/2006/relationships}"
    relationships = etree.Element(f"{namespace}Relationships")
    for link in descendants(body, "hyperlink"):
        target = link.get(qualified("r:id"))
        if target:
            etree.SubElement(relationships, f"{namespace}Relationship", Id=target, Target=target, Type="hyperlink")
        else:
            replace_element(link, list(link))
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("word/document.xml", etree.tostring(new_element("document", body)))
        archive.writestr("word/_rels/document.xml.rels", etree.tostring(relationships))
    return file
