"""Word's fields and content controls as the text that they show."""

import re
from dataclasses import dataclass

from emdr2_hf.data.documents.office import html_pieces
from emdr2_hf.data.documents.office.elements import (
    Element,
    attribute,
    descendants,
    find,
    find_all,
    integer,
    is_on,
    name_of,
    qualified,
    remove,
    replace,
    value,
)
from emdr2_hf.data.documents.office.package import Package
from emdr2_hf.data.documents.office.word_xml import new, new_link, new_text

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


def write_out_controls(root: Element) -> None:
    for control in reversed(descendants(root, "sdt")):
        box = find(control, "sdtPr/checkbox")
        if box is not None:
            for sign in descendants(control, "t", "sym")[:1]:
                replace(sign, [new_text(html_pieces.check_box(is_on(find(box, "checked"))))])
        replace(control, find_all(control, "sdtContent/*"))


def write_out_fields(root: Element, package: Package) -> None:
    for simple in descendants(root, "fldSimple"):
        code = new("instrText")
        code.text = attribute(simple, "instr")
        start = new("r", _new_mark("begin"), code, _new_mark("separate"))
        replace(simple, [start, *simple, new("r", _new_mark("end"))])
    _remove_unclosed(root)
    in_margin = name_of(root) in ("hdr", "ftr")
    fields: list[_Field] = []
    for piece in find_all(root, ".//r/*"):
        if name_of(piece) == "fldChar":
            _follow_mark(piece, fields, package)
        elif name_of(piece) == "instrText":
            if fields:
                fields[-1].code += piece.text or ""
            remove(piece)
        elif fields and name_of(piece) != "rPr":
            _show(piece, fields, in_margin)


def _new_mark(kind: str) -> Element:
    mark = new("fldChar")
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
        remove(mark)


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
    remove(mark)


def _show(piece: Element, fields: list[_Field], in_margin: bool) -> None:
    """The value of a field in another's code is not shown. A page's number means nothing away from its page."""
    if any(field.in_code or (in_margin and field.kind in _PAGE_NUMBERS) for field in fields):
        remove(piece)
        return
    run = piece.getparent()
    for field in fields:
        field.has_value = True
        if field.target and name_of(run.getparent()) != "hyperlink":
            link = new_link(field.target)
            run.addprevious(link)
            link.append(run)


def _unstored_value(field: _Field, package: Package) -> str:
    box, choices = find(field.form, "checkBox"), find(field.form, "ddList")
    if box is not None:
        state = find(box, "checked")
        return html_pieces.check_box(is_on(find(box, "default") if state is None else state))
    if choices is not None:
        entries = {number: attribute(entry, "val") for number, entry in enumerate(find_all(choices, "listEntry"))}
        return entries.get(integer(value(choices, "result") or value(choices, "default")), "")
    if field.kind in ("MACROBUTTON", "GOTOBUTTON"):
        return "".join(field.code.split(maxsplit=2)[2:])
    if field.kind in _COMPUTED:
        package.unread["field"] += 1
        return html_pieces.GAP
    return ""
