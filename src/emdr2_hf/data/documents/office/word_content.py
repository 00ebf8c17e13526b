"""A Word document's XML, reduced to what its pages show."""

import re
from dataclasses import dataclass

from lxml import etree

from emdr2_hf.data.documents.office.drawings import GRAPHICS, equation_text, graphic_html
from emdr2_hf.data.documents.office.package import (
    GAP,
    Element,
    Package,
    ancestor,
    attribute,
    check_box,
    choose_alternatives,
    descendants,
    find,
    find_all,
    in_unicode,
    integer,
    is_on,
    is_true,
    name_of,
    picture_description,
    property_value,
    qualified,
    remove_element,
    replace_element,
)
from emdr2_hf.data.documents.office.word_styles import Styles

# New elements.


def new_element(name: str, *children: Element, val: str | None = None) -> Element:
    element = etree.Element(qualified(f"w:{name}"), {} if val is None else {qualified("w:val"): val})
    element.extend(children)
    return element


def new_text(text: str) -> Element:
    element = new_element("t")
    element.text = text
    return element


def new_run(text: str) -> Element:
    return new_element("r", new_text(text))


def new_paragraph(style: str, *children: Element) -> Element:
    return new_element("p", new_element("pPr", new_element("pStyle", val=style)), *children)


def _new_link(target: str, *children: Element) -> Element:
    link = new_element("hyperlink", *children)
    link.set(qualified("r:id"), target)
    return link


# Taking out what the pages do not show, with all tracked changes accepted.


_CONTENT = ("t", "sym", "drawing", "pict", "object", "ffData", "footnoteReference", "endnoteReference")


def _remove_hidden(root: Element, styles: Styles) -> None:
    _remove_rows_and_cells(root)
    for change in descendants(root, "del", "moveFrom"):
        if not name_of(change.getparent()).endswith("Pr"):
            remove_element(change)
    is_plain_paper = not descendants(root, "background", "anchor", "pict") and name_of(root) == "document"
    for run in descendants(root, "r"):
        properties = styles.run_properties(run)
        if is_on(properties.get("vanish")) or (is_plain_paper and _is_white_on_white(run, properties, styles)):
            _empty(run)
    for shape in descendants(root, "anchor", "inline", "wsp", "grpSp", "pic", "shape", "rect", "roundrect", "group"):
        if _is_hidden_shape(shape):
            remove_element(shape)
    for paragraph in descendants(root, "p"):
        if find_all(paragraph, "pPr/rPr/del") or find_all(paragraph, "pPr/rPr/moveFrom"):
            _join_with_next(paragraph)


def _is_white_on_white(run: Element, properties: dict[str, Element], styles: Styles) -> bool:
    """Not in a table, whose cells have many ways to get a colour."""
    if attribute(properties.get("color"), "val").upper() != "FFFFFF" or ancestor(run, "tc") is not None:
        return False
    paragraph = ancestor(run, "p")
    is_shaded = any(find(holder, "pPr/shd") is not None for holder in [paragraph, *styles.of_paragraph(paragraph)])
    return not is_shaded and properties.keys().isdisjoint({"shd", "highlight", "textOutline", "textFill"})


def _remove_rows_and_cells(root: Element) -> None:
    for row in descendants(root, "tr"):
        if is_on(find(row, "trPr/hidden")) or find(row, "trPr/del") is not None:
            _restart_merged_cells(row)
            remove_element(row)
    for cell in descendants(root, "tc"):
        if find(cell, "tcPr/cellDel") is not None:
            remove_element(cell)


def _restart_merged_cells(row: Element) -> None:
    """A merged cell that starts in this row must not give way to the label of the row before."""
    own = _by_column(row)
    for column, below in _by_column(next(row.itersiblings("{*}tr"), None)).items():
        continues = find(below, "tcPr/vMerge") is not None and property_value(below, "tcPr/vMerge") != "restart"
        if continues and property_value(own.get(column), "tcPr/vMerge") == "restart":
            replace_element(below, [new_element("tc", *find_all(own[column], "tcPr"))])


def _by_column(row: Element | None) -> dict[int, Element]:
    cells = {}
    column = 0
    for cell in find_all(row, "tc"):
        cells[column] = cell
        column += integer(property_value(cell, "tcPr/gridSpan"), 1)
    return cells


def _empty(run: Element) -> None:
    """The marks around a field stay, since the rest of the field may be visible."""
    for child in list(run):
        if name_of(child) == "fldChar":
            child[:] = []
        elif name_of(child) != "instrText":
            remove_element(child)


def _is_hidden_shape(shape: Element) -> bool:
    properties = [find(shape, path) for path in ("docPr", "cNvPr", "nvPicPr/cNvPr")]
    style = attribute(shape, "style").replace(" ", "")
    return any(is_true(one, "hidden") for one in properties) or "visibility:hidden" in style


def _join_with_next(paragraph: Element) -> None:
    """A paragraph whose mark is deleted runs on into the next, and takes no number of its own."""
    following = paragraph.getnext()
    if following is not None and name_of(following) == "p":
        start = len(find_all(following, "pPr"))
        following[start:start] = [child for child in paragraph if name_of(child) != "pPr"]
    if not descendants(paragraph, *_CONTENT):
        remove_element(paragraph)


# Word's fields and content controls as the text that they show.


_PAGE_NUMBERS = ("PAGE", "NUMPAGES", "SECTIONPAGES")
# These show something, and need not store it.
_COMPUTED = ("EQ", "AUTONUM", "AUTONUMLGL", "AUTONUMOUT", "LISTNUM", "SYMBOL", "DATE", "TIME", "REF", "SEQ", "=")


@dataclass
class _Field:
    """In the runs, a field is a mark, its code, a second mark, the value that was last shown, and a third mark."""

    form: Element | None
    code: str = ""
    in_code: bool = True
    has_value: bool = False

    @property
    def kind(self) -> str:
        return "".join(self.code.upper().split()[:1])

    @property
    def target(self) -> str:
        address = re.match(r'\s*HYPERLINK\s+(?:"([^"]*)"|([^\\\s]\S*))', self.code, re.IGNORECASE)
        if not address:
            return ""
        place = re.search(r'\\l\s+"([^"]*)"', self.code)
        return (address[1] or address[2] or "").replace("\\\\", "\\") + (f"#{place[1]}" if place else "")


def _write_out_controls(root: Element) -> None:
    for control in reversed(descendants(root, "sdt")):
        box = find(control, "sdtPr/checkbox")
        if box is not None:
            for sign in descendants(control, "t", "sym")[:1]:
                replace_element(sign, [new_text(check_box(is_on(find(box, "checked"))))])
        replace_element(control, find_all(control, "sdtContent/*"))


def _write_out_fields(root: Element, package: Package) -> None:
    for simple in descendants(root, "fldSimple"):
        code = new_element("instrText")
        code.text = attribute(simple, "instr")
        start = new_element("r", _new_mark("begin"), code, _new_mark("separate"))
        replace_element(simple, [start, *simple, new_element("r", _new_mark("end"))])
    _remove_unclosed(root)
    in_margin = name_of(root) in ("hdr", "ftr")
    fields: list[_Field] = []
    for piece in find_all(root, ".//r/*"):
        if name_of(piece) == "fldChar":
            _follow_mark(piece, fields, package)
        elif name_of(piece) == "instrText":
            if fields:
                fields[-1].code += piece.text or ""
            remove_element(piece)
        elif fields and name_of(piece) != "rPr":
            _show(piece, fields, in_margin)


def _new_mark(kind: str) -> Element:
    mark = new_element("fldChar")
    mark.set(qualified("w:fldCharType"), kind)
    return mark


def _remove_unclosed(root: Element) -> None:
    """The code of a field that never ends would take all the text after it."""
    starts = []
    for mark in descendants(root, "fldChar"):
        if attribute(mark, "fldCharType") == "begin":
            starts.append(mark)
        elif attribute(mark, "fldCharType") == "end" and starts:
            starts.pop()
    for mark in starts:
        remove_element(mark)


def _follow_mark(mark: Element, fields: list[_Field], package: Package) -> None:
    kind = attribute(mark, "fldCharType")
    if kind == "begin":
        fields.append(_Field(find(mark, "ffData")))
    elif kind == "separate" and fields:
        fields[-1].in_code = False
    elif kind == "end" and fields:
        field = fields.pop()
        if not field.has_value and not any(outer.in_code for outer in fields):
            mark.addprevious(new_text(_unstored_value(field, package)))
    remove_element(mark)


def _show(piece: Element, fields: list[_Field], in_margin: bool) -> None:
    """The value of a field in another's code is not shown. A page's number means nothing away from its page."""
    if any(field.in_code or (in_margin and field.kind in _PAGE_NUMBERS) for field in fields):
        remove_element(piece)
        return
    run = piece.getparent()
    for field in fields:
        field.has_value = True
        if field.target and name_of(run.getparent()) != "hyperlink":
            link = _new_link(field.target)
            run.addprevious(link)
            link.append(run)


def _unstored_value(field: _Field, package: Package) -> str:
    box = find(field.form, "checkBox")
    choices = find(field.form, "ddList")
    if box is not None:
        state = find(box, "checked")
        return check_box(is_on(find(box, "default") if state is None else state))
    if choices is not None:
        entries = {number: attribute(entry, "val") for number, entry in enumerate(find_all(choices, "listEntry"))}
        return entries.get(integer(property_value(choices, "result") or property_value(choices, "default")), "")
    if field.kind in ("MACROBUTTON", "GOTOBUTTON"):
        return "".join(field.code.split(maxsplit=2)[2:])
    if field.kind in _COMPUTED:
        package.unread["field"] += 1
        return GAP
    return ""


# All the steps in order, and the rewriting of what mammoth would drop or misread as plain runs and paragraphs.


HTML_STYLE = "emdr2-html"  # of a paragraph whose text is finished HTML
_WRAPPERS = ("customXml", "smartTag", "dir", "bdo", "ins", "moveTo")
_WITHOUT_TEXT = ("bookmarkStart", "bookmarkEnd", "commentReference", "footnoteRef", "endnoteRef")
_UNREAD = {
    "OLEObject": "embedded object",
    "objectEmbed": "embedded object",
    "objectLink": "embedded object",
    "control": "ActiveX control",
    "altChunk": "inserted file",
    "subDoc": "inserted file",
    "contentPart": "ink drawing",
}


def simplified_part(name: str, package: Package, styles: Styles) -> Element:
    root = package.linked_xml(name)
    choose_alternatives(root)
    _write_out_controls(root)
    _remove_hidden(root, styles)
    for wrapper in descendants(root, *_WRAPPERS):
        replace_element(wrapper, [child for child in wrapper if not name_of(child).endswith("Pr")])
    for equation in descendants(root, "oMathPara") + find_all(root, ".//oMath"):
        if ancestor(equation, "oMathPara") is None and ancestor(equation, "oMath") is None:
            replace_element(equation, [new_run(equation_text(equation))])
    _write_out_fields(root, package)
    for element in descendants(root, *_UNREAD):
        package.unread[_UNREAD[name_of(element)]] += 1
    for element in descendants(root, *_UNREAD, *_WITHOUT_TEXT):
        remove_element(element)
    for run in descendants(root, "r"):
        _simplify_run(run, styles)
    for ruby in descendants(root, "ruby"):
        replace_element(ruby, [*find_all(ruby, "rubyBase/*"), new_text("("), *find_all(ruby, "rt/*"), new_text(")")])
    for drawing in reversed(descendants(root, "drawing", "pict", "object")):
        _write_out_drawing(drawing, package)
    for row in descendants(root, "tr"):
        _fill_start(row)
    return root


def _simplify_run(run: Element, styles: Styles) -> None:
    """Of its format, only what changes the meaning stays. mammoth does not look into styles."""
    properties = styles.run_properties(run)
    kept = new_element("rPr", new_element("vertAlign", val=attribute(properties.get("vertAlign"), "val")))
    if is_on(properties.get("strike")) or is_on(properties.get("dstrike")):
        kept.append(new_element("strike"))
    for child in list(run):
        if name_of(child) == "rPr":
            remove_element(child)
        elif name_of(child) in ("br", "cr"):  # mammoth joins the words around a page break
            replace_element(child, [new_element("br")])
        elif name_of(child) == "ptab":
            replace_element(child, [new_element("tab")])
        elif name_of(child) == "t" and GAP not in (child.text or ""):
            child.text = in_unicode(child.text or "", attribute(properties.get("rFonts"), "ascii"))
    run.insert(0, kept)


def _write_out_drawing(drawing: Element, package: Package) -> None:
    """Text boxes, charts and diagrams follow the paragraph that holds them. A picture leaves its description."""
    blocks = []
    for content in descendants(drawing, "txbxContent", "txBody", "textpath", *GRAPHICS):
        if name_of(content) == "txbxContent":
            blocks += list(content)
        elif name_of(content) == "txBody":  # a shape that was pasted from a slide
            blocks += [new_element("p", new_run("".join(line.itertext("{*}t")))) for line in find_all(content, "p")]
        elif name_of(content) in GRAPHICS:
            blocks.append(new_paragraph(HTML_STYLE, new_run(graphic_html(content, package.xml, package))))
        elif attribute(content, "string"):  # WordArt
            blocks.append(new_element("p", new_run(attribute(content, "string"))))
    paragraph = ancestor(drawing, "p")
    for block in reversed(blocks):
        (drawing if paragraph is None else paragraph).addnext(block)

    properties = find(drawing, "*/docPr")
    described = attribute(properties, "descr") or attribute(properties, "title")
    described = described or attribute(find(drawing, "shape"), "alt")
    words = new_text(picture_description("" if blocks else described))
    replace_element(drawing, [_new_link(attribute(find(properties, "hlinkClick"), "id"), words)])


def _fill_start(row: Element) -> None:
    """A row may begin in a later column."""
    skipped = integer(property_value(row, "trPr/gridBefore"))
    if skipped > 0:
        row.insert(0, new_element("tc", new_element("tcPr", new_element("gridSpan", val=str(skipped)))))
