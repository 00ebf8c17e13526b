"""Takes out of a Word document what its pages do not show, with all tracked changes accepted."""

from emdr2_hf.data.documents.office.elements import (
    Element,
    ancestor,
    attribute,
    descendants,
    find,
    find_all,
    integer,
    is_on,
    is_true,
    name_of,
    remove,
    replace,
    value,
)
from emdr2_hf.data.documents.office.word_styles import Styles
from emdr2_hf.data.documents.office.word_xml import new

_CONTENT = ("t", "sym", "drawing", "pict", "object", "ffData", "footnoteReference", "endnoteReference")


def remove_hidden(root: Element, styles: Styles) -> None:
    _remove_rows_and_cells(root)
    for change in descendants(root, "del", "moveFrom"):
        if not name_of(change.getparent()).endswith("Pr"):
            remove(change)
    is_plain_paper = not descendants(root, "background", "anchor", "pict") and name_of(root) == "document"
    for run in descendants(root, "r"):
        properties = styles.run_properties(run)
        if is_on(properties.get("vanish")) or (is_plain_paper and _is_white_on_white(run, properties, styles)):
            _empty(run)
    for shape in descendants(root, "anchor", "inline", "wsp", "grpSp", "pic", "shape", "rect", "roundrect", "group"):
        if _is_hidden_shape(shape):
            remove(shape)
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
            remove(row)
    for cell in descendants(root, "tc"):
        if find(cell, "tcPr/cellDel") is not None:
            remove(cell)


def _restart_merged_cells(row: Element) -> None:
    """A merged cell that starts in this row must not give way to the label of the row before."""
    own = _by_column(row)
    for column, below in _by_column(next(row.itersiblings("{*}tr"), None)).items():
        continues = find(below, "tcPr/vMerge") is not None and value(below, "tcPr/vMerge") != "restart"
        if continues and value(own.get(column), "tcPr/vMerge") == "restart":
            replace(below, [new("tc", *find_all(own[column], "tcPr"))])


def _by_column(row: Element | None) -> dict[int, Element]:
    cells, column = {}, 0
    for cell in find_all(row, "tc"):
        cells[column] = cell
        column += integer(value(cell, "tcPr/gridSpan"), 1)
    return cells


def _empty(run: Element) -> None:
    """The marks around a field stay, since the rest of the field may be visible."""
    for child in list(run):
        if name_of(child) == "fldChar":
            child[:] = []
        elif name_of(child) != "instrText":
            remove(child)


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
        remove(paragraph)
