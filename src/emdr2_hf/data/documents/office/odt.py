"""OpenDocument text as Markdown."""

import posixpath
import re
from collections.abc import Iterator
from html import escape
from pathlib import Path

from emdr2_hf.core.errors import InputError
from emdr2_hf.data import writing
from emdr2_hf.data.documents.office.drawings import chart_caption
from emdr2_hf.data.documents.office.package import (
    GAP,
    Element,
    Package,
    TextRun,
    ancestor,
    attribute,
    check_box,
    descendants,
    find,
    find_all,
    html_cell,
    html_table,
    in_unicode,
    integer,
    is_true,
    item_start,
    margins_html,
    name_of,
    picture_description,
    plain_text,
    runs_html,
    to_markdown,
)
from emdr2_hf.data.text_files import NESTING
from emdr2_hf.data.writing import numeral

# Styles, and the numbers that they give to lists and headings.


_LONGEST_AFFIX = 50


class _Styles:
    def __init__(self, *roots: Element) -> None:
        """Where two parts use one name, the later holds."""
        self._styles: dict[tuple[str, str], Element] = {}
        self.lists: dict[str, Element] = {}
        self.outline = find(roots[0], "styles/outline-style")
        for root in roots:
            for style in descendants(root, "style", "list-style"):
                if name_of(style) == "style":
                    self._styles[attribute(style, "family"), attribute(style, "name")] = style
                else:
                    self.lists[attribute(style, "name")] = style

    def chain(self, element: Element, family: str) -> list[Element]:
        """The element's style, and those that it inherits from."""
        chain: list[Element] = []
        style = self._styles.get((family, attribute(element, "style-name")))
        while style is not None and len(chain) < NESTING:
            chain.append(style)
            style = self._styles.get((family, attribute(style, "parent-style-name")))
        return chain

    def text_properties(self, element: Element, family: str) -> dict[str, str]:
        properties = {}
        for style in reversed(self.chain(element, family)):
            for given in find_all(style, "text-properties"):
                properties.update({key.rpartition("}")[2]: value for key, value in given.items()})
        return properties


class _Numbering:
    """The numbers of one list, or of the headings. Levels begin at 1."""

    def __init__(self) -> None:
        self._numbers: dict[int, int] = {}

    def restart(self, level: int) -> None:
        self._numbers.pop(level, None)

    def next_label(self, style: Element | None, level: int, start: str) -> str:
        """Empty for a bullet. `start` is the number that the item asks for, if any."""
        levels = {integer(attribute(rules, "level")): rules for rules in find_all(style, "*")}
        firsts = {above: integer(attribute(levels.get(above), "start-value"), 1) for above in range(1, level + 1)}
        following = self._numbers[level] + 1 if level in self._numbers else firsts[level]
        self._numbers = {above: self._numbers.get(above, first) for above, first in firsts.items()}
        self._numbers[level] = integer(start, following)

        rules = levels.get(level)
        if not attribute(rules, "num-format"):
            return ""
        shown = list(self._numbers)[-max(integer(attribute(rules, "display-levels"), 1), 1) :]
        # A format is its first number, or several, as in "01, 02, 03, ...".
        formats = [attribute(levels.get(above), "num-format").partition(",")[0] for above in shown]
        numerals = [numeral(self._numbers[above], first) for above, first in zip(shown, formats, strict=True)]
        prefix, suffix = (attribute(rules, name)[:_LONGEST_AFFIX] for name in ("num-prefix", "num-suffix"))
        return (prefix + ".".join(filter(None, numerals)) + suffix).strip()


# What stands inside a paragraph.


_NEVER_SHOWN = {
    *("annotation", "tracked-changes", "forms", "script", "binary-data", "event-listeners"),
    *("table-of-content", "note-citation", "number", "index-title-template"),
}
_FIXED = {"s": " ", "tab": " ", "line-break": "\N{LINE SEPARATOR}"}


def _is_hidden(element: Element) -> bool:
    if name_of(element) in _NEVER_SHOWN:
        return True
    if name_of(element) in ("page-number", "page-count"):
        return ancestor(element, "master-page") is not None
    if name_of(element) in ("p", "h"):
        return any(is_true(field, "is-hidden") for field in descendants(element, "hidden-paragraph"))
    switched_off = attribute(element, "display") in ("none", "false") or is_true(element, "is-hidden")
    return switched_off or attribute(element, "visibility") in ("collapse", "filter")


def _runs_of(element: Element, styles: _Styles, inherited: dict[str, str]) -> Iterator[TextRun | Element]:
    """Yields notes and drawings as they are, for the caller to read."""
    family = "paragraph" if name_of(element) in ("p", "h") else "text"
    properties = inherited | styles.text_properties(element, family)
    if name_of(element) == "a":
        properties["href"] = attribute(element, "href")
    shown = properties.get("display") != "none"
    if shown and element.text:
        yield _run(element.text, properties)
    for child in element:
        if not _is_hidden(child):
            yield from _runs_of_child(child, styles, properties, shown)
        if shown and child.tail:
            yield _run(child.tail, properties)


def _runs_of_child(
    child: Element, styles: _Styles, properties: dict[str, str], shown: bool
) -> Iterator[TextRun | Element]:
    """Where the parent's text is not `shown`, a span in it may still have a style that is."""
    name = name_of(child)
    if name == "note" or ("drawing" in child.tag and name != "a"):
        if shown:
            yield child
    elif name in _FIXED or name == "fieldmark":
        if shown:
            yield _run(_FIXED.get(name) or _form_field(child), properties)
    elif name == "ruby-text":
        if shown:
            yield TextRun(f"({escape(child.text or '')})")
    else:
        yield from _runs_of(child, styles, properties)


def _control_text(control: Element | None) -> str:
    """What a control of a form shows."""
    if control is None:
        return ""
    label = attribute(control, "label")
    if name_of(control) in ("checkbox", "radio"):
        ticked = attribute(control, "current-state") == "checked" or is_true(control, "current-selected")
        return check_box(ticked) + label
    chosen = [attribute(one, "label") for one in descendants(control, "option") if is_true(one, "current-selected")]
    typed = "" if name_of(control) == "password" else attribute(control, "current-value")
    return ", ".join(chosen) or typed or label or " ".join(one.text or "" for one in descendants(control, "p"))


def _form_field(field: Element) -> str:
    """A check box or a drop-down list that came from Word."""
    settings = [(attribute(one, "name"), attribute(one, "value")) for one in descendants(field, "param")]
    if attribute(field, "type").endswith("FORMCHECKBOX"):
        return check_box(("Checkbox_Checked", "true") in settings)
    entries = [given for name, given in settings if name == "Dropdown_ListEntry"]
    by_number = {str(number): entry for number, entry in enumerate(entries)}
    return by_number.get(dict(settings).get("Dropdown_Selected", "0"), "")


def _run(text: str, properties: dict[str, str]) -> TextRun:
    html = escape(in_unicode(text, properties.get("font-name", ""))).replace(_FIXED["line-break"], "<br>")
    position = properties.get("text-position", "0")  # such as "super 58%" or "-33% 58%"
    shift = ""
    if re.match("super|[1-9]", position):
        shift = "sup"
    elif re.match("sub|-[1-9]", position):
        shift = "sub"
    target = properties.get("href", "")
    struck = properties.get("text-line-through-style", "none") != "none"
    return TextRun(html, "" if target.startswith("#") else target, struck, shift)


# The whole document: its margins, paragraphs, lists, tables and drawings.


_MOST_REPEATS = 1000


def read_odt(path: Path) -> str:
    """The title is the first paragraph in that style, or else the one in the file's properties."""
    package = Package(path)
    if b"encryption-data" in package.read("META-INF/manifest.xml"):
        raise InputError(f"{path} has a password.")
    shared = package.xml("styles.xml")
    content = package.xml("content.xml")
    body = find(content, "body/text")
    if body is None:
        raise InputError(f"{path} holds no OpenDocument text.")
    reader = _Reader(package, _Styles(shared, content), body)
    html = _margins(package, shared, content) + reader.blocks(body)
    package.warn_of_unread()
    return writing.titled(reader.title or package.title(), to_markdown(html, str(path)))


def _margins(package: Package, shared: Element, content: Element) -> str:
    """The headers and footers of the kinds of page that the text uses."""
    pages = find_all(shared, "master-styles/master-page")
    used = {attribute(style, "master-page-name") for style in descendants(content, "style")} - {""} or {"Standard"}
    used |= {attribute(page, "next-style-name") for page in pages if attribute(page, "name") in used}
    reader = _Reader(package, _Styles(shared), shared)
    lines: dict[str, list[str]] = {"header": [], "footer": []}
    for page in pages:
        if attribute(page, "name") not in used:
            continue
        for margin in page:
            kind = name_of(margin).partition("-")[0]
            if kind in lines and not _is_hidden(margin):
                lines[kind] += [_as_line(reader.block(child)) for child in margin]
    return "".join(margins_html(kind, found) for kind, found in lines.items())


def _as_line(html: str) -> str:
    html = re.sub('<li [^>]*="([^"]*)">', r" \1 ", html)
    return re.sub(r"</?(p|h\d|ul|li|table|tr|td)\b[^>]*>", GAP, html).strip(f"{GAP} ")


class _Reader:
    """Writes elements as HTML. It counts lists and headings, so it takes them in order."""

    def __init__(self, package: Package, styles: _Styles, root: Element) -> None:
        self.title = ""
        self._package = package
        self._styles = styles
        self._controls = {attribute(one, "id"): one for one in find_all(root, "forms//*")}
        self._headings = _Numbering()
        self._counts_by_id: dict[str, _Numbering] = {}
        self._counts_by_style: dict[str, _Numbering] = {}

    def blocks(self, parent: Element | None) -> str:
        return "".join(map(self.block, find_all(parent, "*")))

    def block(self, element: Element, label: str = "") -> str:
        if _is_hidden(element):
            return ""
        if name_of(element) in ("p", "h"):
            return self._paragraph(element, label)
        if name_of(element) == "list":
            return self._list(element, self._count(element), None, 1)
        if name_of(element) == "table":
            return self._table(element)
        if "drawing" in element.tag:
            words, blocks = self._drawing(element)
            return f"<p>{words}</p>{blocks}"
        return self.blocks(element)

    def _paragraph(self, element: Element, label: str) -> str:
        parents = [attribute(style, "parent-style-name") for style in self._styles.chain(element, "paragraph")]
        is_title = "Title" in [attribute(element, "style-name"), *parents[:1]]
        is_heading = name_of(element) == "h"
        html, after = self._line(element, notes_follow=is_title or is_heading)
        level = min(max(integer(attribute(element, "outline-level")), 1), 10)
        if is_heading and ancestor(element, "list") is None and not is_true(element, "is-list-header"):
            label = self._heading_label(element, level)
        if label and (html or not is_heading):
            html = f"{escape(label)} {html}"
        if is_title and not self.title:
            self.title = plain_text(html)
            return after
        tag = f"h{min(level, 6)}" if is_heading else "p"
        return f"<{tag}>{html}</{tag}>{after}" if html else after

    def _heading_label(self, element: Element, level: int) -> str:
        """A style switches the numbers off by naming an empty list style."""
        names = [attribute(style, "list-style-name", "?") for style in self._styles.chain(element, "paragraph")]
        if next((name for name in names if name != "?"), None) == "":
            return ""
        if is_true(element, "restart-numbering"):
            self._headings.restart(level)
        return self._headings.next_label(self._styles.outline, level, attribute(element, "start-value"))

    def _line(self, paragraph: Element, notes_follow: bool) -> tuple[str, str]:
        """Its own words, and the blocks that follow it. A note takes the place of its mark."""
        runs = []
        after = ""
        for piece in _runs_of(paragraph, self._styles, {}):
            if isinstance(piece, TextRun):
                runs.append(piece)
            elif name_of(piece) == "note":
                kind = "endnote" if attribute(piece, "note-class") == "endnote" else "footnote"
                note = f"{GAP}[{kind}: {_as_line(self.blocks(piece))}]{GAP}"
                if notes_follow:
                    after += f"<p>{note}</p>"
                else:
                    runs.append(TextRun(note))
            else:
                words, blocks = self._drawing(piece)
                runs.append(TextRun(words, attribute(piece.getparent(), "href")))
                after += blocks
        return runs_html(runs).strip(), after

    def _count(self, element: Element) -> _Numbering:
        """A list may go on from the one that it names, or from the last of its style."""
        style = attribute(element, "style-name")
        count = self._counts_by_id.get(attribute(element, "continue-list") or "?")
        if count is None and is_true(element, "continue-numbering"):
            count = self._counts_by_style.get(style)
        count = count or _Numbering()
        self._counts_by_id[attribute(element, "id")] = self._counts_by_style[style] = count
        return count

    def _list(self, element: Element, count: _Numbering, style: Element | None, level: int) -> str:
        """Numbered headings are stored as lists too, and must not stay inside one."""
        style = self._styles.lists.get(attribute(element, "style-name"), style)
        as_paragraphs = bool(descendants(element, "h")) or ancestor(element, "table-cell") is not None
        items = []
        for item in element:
            children = [child for child in item if name_of(child) != "soft-page-break"]
            label = ""
            if name_of(item) == "list-item" and children and name_of(children[0]) != "list":
                own = self._styles.lists.get(attribute(item, "style-override"), style)
                label = count.next_label(own, level, attribute(item, "start-value"))
            html = ""
            for child in children:
                if name_of(child) == "list":
                    html += self._list(child, count, style, level + 1)
                else:
                    html += self.block(child, label if as_paragraphs and child is children[0] else "")
            items.append(html if as_paragraphs else f"{item_start(label)}{html}</li>")
        return "".join(items) if as_paragraphs else f"<ul>{''.join(items)}</ul>"

    def _table(self, table: Element) -> str:
        if any(_is_hidden(one) for style in self._styles.chain(table, "table")[:1] for one in style):
            return ""
        return html_table(self._rows(table))

    def _rows(self, group: Element) -> Iterator[list[str]]:
        for row in group:
            if _is_hidden(row):
                continue
            if name_of(row) != "table-row":
                yield from self._rows(row)
                continue
            cells = []
            for cell in find_all(row, "table-cell"):
                spans = [integer(attribute(cell, f"number-{axis}-spanned"), 1) for axis in ("rows", "columns")]
                cells += self._repeated(html_cell(self.blocks(cell), *spans), cell, "columns")
            yield from ([line] for line in self._repeated("".join(cells), row, "rows"))

    def _repeated(self, html: str, element: Element, axis: str) -> list[str]:
        times = min(max(integer(attribute(element, f"number-{axis}-repeated")), 1), _MOST_REPEATS)
        self._package.count_text(len(html) * (times - 1))
        return [html] * times

    def _drawing(self, shape: Element) -> tuple[str, str]:
        """The words that stand in its place, and the blocks that follow its paragraph."""
        if name_of(shape) == "control":
            return GAP + escape(_control_text(self._controls.get(attribute(shape, "control")))) + GAP, ""
        if find(shape, "object") is not None:
            return self._object(find(shape, "object"))
        if any(name_of(child) in ("object-ole", "plugin", "applet", "floating-frame") for child in shape):
            self._package.unread["embedded object"] += 1
        blocks = self.blocks(shape)
        if plain_text(blocks):
            return GAP, blocks
        return escape(picture_description(shape.findtext("{*}desc") or shape.findtext("{*}title") or "")), ""

    def _object(self, reference: Element) -> tuple[str, str]:
        """An equation or a chart, which is a document of its own in the package."""
        root = self._package.xml(posixpath.normpath(f"{attribute(reference, 'href')}/content.xml"))
        if name_of(root) == "math":
            return GAP + _mathml(root) + GAP, ""
        chart = find(root, "body/chart/chart")
        if find(chart, "table") is None:
            self._package.unread["embedded object"] += 1
            return GAP, ""
        title = ", ".join(_as_line(self.blocks(one)) for one in find_all(chart, ".//title"))
        return GAP, chart_caption(title) + self._table(find(chart, "table"))


def _mathml(element: Element) -> str:
    """Without namespaces, as HTML has it."""
    if name_of(element).startswith("annotation"):
        return ""
    name = name_of(element) if name_of(element).startswith("m") else "mrow"
    looks = [key for key in ("open", "close", "separators", "linethickness") if key in element.attrib]
    attributes = "".join(f' {key}="{escape(element.get(key))}"' for key in looks)
    inside = escape((element.text or "").strip()) + "".join(map(_mathml, element))
    return f"<{name}{attributes}>{inside}</{name}>"
