"""Rewrites what mammoth would drop or misread in a Word document as plain runs and paragraphs."""

from emdr2_hf.data.documents.office import html_pieces
from emdr2_hf.data.documents.office.elements import (
    Element,
    ancestor,
    attribute,
    choose_alternatives,
    descendants,
    find,
    find_all,
    integer,
    is_on,
    name_of,
    remove,
    replace,
    value,
)
from emdr2_hf.data.documents.office.equations import equation_text
from emdr2_hf.data.documents.office.graphics import GRAPHICS, graphic_html
from emdr2_hf.data.documents.office.package import Package
from emdr2_hf.data.documents.office.word_fields import write_out_controls, write_out_fields
from emdr2_hf.data.documents.office.word_hidden import remove_hidden
from emdr2_hf.data.documents.office.word_styles import Styles
from emdr2_hf.data.documents.office.word_xml import new, new_link, new_paragraph, new_run, new_text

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
    write_out_controls(root)
    remove_hidden(root, styles)
    for wrapper in descendants(root, *_WRAPPERS):
        replace(wrapper, [child for child in wrapper if not name_of(child).endswith("Pr")])
    for equation in descendants(root, "oMathPara") + find_all(root, ".//oMath"):
        if ancestor(equation, "oMathPara") is None and ancestor(equation, "oMath") is None:
            replace(equation, [new_run(equation_text(equation))])
    write_out_fields(root, package)
    for element in descendants(root, *_UNREAD):
        package.unread[_UNREAD[name_of(element)]] += 1
    for element in descendants(root, *_UNREAD, *_WITHOUT_TEXT):
        remove(element)
    for run in descendants(root, "r"):
        _simplify_run(run, styles)
    for ruby in descendants(root, "ruby"):
        replace(ruby, [*find_all(ruby, "rubyBase/*"), new_text("("), *find_all(ruby, "rt/*"), new_text(")")])
    for drawing in reversed(descendants(root, "drawing", "pict", "object")):
        _write_out_drawing(drawing, package)
    for row in descendants(root, "tr"):
        _fill_start(row)
    return root


def _simplify_run(run: Element, styles: Styles) -> None:
    """Of its format, only what changes the meaning stays. mammoth does not look into styles."""
    properties = styles.run_properties(run)
    kept = new("rPr", new("vertAlign", val=attribute(properties.get("vertAlign"), "val")))
    if is_on(properties.get("strike")) or is_on(properties.get("dstrike")):
        kept.append(new("strike"))
    for child in list(run):
        if name_of(child) == "rPr":
            remove(child)
        elif name_of(child) in ("br", "cr"):  # mammoth joins the words around a page break
            replace(child, [new("br")])
        elif name_of(child) == "ptab":
            replace(child, [new("tab")])
        elif name_of(child) == "t" and html_pieces.GAP not in (child.text or ""):
            child.text = html_pieces.in_unicode(child.text or "", attribute(properties.get("rFonts"), "ascii"))
    run.insert(0, kept)


def _write_out_drawing(drawing: Element, package: Package) -> None:
    """Text boxes, charts and diagrams follow the paragraph that holds them. A picture leaves its description."""
    blocks = []
    for content in descendants(drawing, "txbxContent", "txBody", "textpath", *GRAPHICS):
        if name_of(content) == "txbxContent":
            blocks += list(content)
        elif name_of(content) == "txBody":  # a shape that was pasted from a slide
            blocks += [new("p", new_run("".join(line.itertext("{*}t")))) for line in find_all(content, "p")]
        elif name_of(content) in GRAPHICS:
            blocks.append(new_paragraph(HTML_STYLE, new_run(graphic_html(content, package.xml, package))))
        elif attribute(content, "string"):  # WordArt
            blocks.append(new("p", new_run(attribute(content, "string"))))
    paragraph = ancestor(drawing, "p")
    for block in reversed(blocks):
        (drawing if paragraph is None else paragraph).addnext(block)

    properties = find(drawing, "*/docPr")
    described = attribute(properties, "descr") or attribute(properties, "title")
    described = described or attribute(find(drawing, "shape"), "alt")
    words = new_text(html_pieces.description("" if blocks else described))
    replace(drawing, [new_link(attribute(find(properties, "hlinkClick"), "id"), words)])


def _fill_start(row: Element) -> None:
    """A row may begin in a later column."""
    skipped = integer(value(row, "trPr/gridBefore"))
    if skipped > 0:
        row.insert(0, new("tc", new("tcPr", new("gridSpan", val=str(skipped)))))
