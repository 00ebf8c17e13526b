"""What lies over a page: form fields, typed notes, links, and marks that strike text out."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pypdfium2 import raw

from emdr2_hf.data.documents.pdf.layout import Box, around
from emdr2_hf.data.documents.writing import TICKED, UNTICKED

_HIDDEN = raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW
_PASSWORD = raw.FPDF_FORMFLAG_TEXT_PASSWORD
_BOXES = (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON)
_CHOSEN = (raw.FPDF_FORMFIELD_COMBOBOX, raw.FPDF_FORMFIELD_LISTBOX)


@dataclass
class Annotations:
    texts: list[tuple[Box, str]] = field(default_factory=list)
    marks: list[tuple[Box, str]] = field(default_factory=list)  # links with their targets, and strikes with none


def annotations_of(page: Any, form: Any) -> Annotations:
    found, bounds = Annotations(), Box(*page.get_bbox())
    for number in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, number)
        kind, box = raw.FPDFAnnot_GetSubtype(annotation), _rectangle(annotation)
        if raw.FPDFAnnot_GetFlags(annotation) & _HIDDEN or not box.area or not box.overlaps(bounds):
            pass
        elif kind == raw.FPDF_ANNOT_LINK and (target := _target(page.pdf, annotation)):
            found.marks.extend((part, target) for part in _parts(annotation))
        elif kind == raw.FPDF_ANNOT_STRIKEOUT:
            found.marks.extend((part, "") for part in _parts(annotation))
        elif kind == raw.FPDF_ANNOT_FREETEXT:
            found.texts.append((box, _string(raw.FPDFAnnot_GetStringValue, annotation, b"Contents")))
        elif kind == raw.FPDF_ANNOT_WIDGET and raw.FPDFAnnot_GetFormFieldType(form, annotation) in _BOXES:
            found.texts.append((box, TICKED if raw.FPDFAnnot_IsChecked(form, annotation) else UNTICKED))
        elif kind == raw.FPDF_ANNOT_WIDGET:
            found.texts.append((box, _value(form, annotation)))
        raw.FPDFPage_CloseAnnot(annotation)
    return found


def _value(form: Any, widget: Any) -> str:
    kind = raw.FPDFAnnot_GetFormFieldType(form, widget)
    if kind in _CHOSEN:
        options = range(raw.FPDFAnnot_GetOptionCount(form, widget))
        chosen = [number for number in options if raw.FPDFAnnot_IsOptionSelected(form, widget, number)]
        if chosen:
            return ", ".join(_string(raw.FPDFAnnot_GetOptionLabel, form, widget, number) for number in chosen)
    elif kind != raw.FPDF_FORMFIELD_TEXTFIELD or raw.FPDFAnnot_GetFormFieldFlags(form, widget) & _PASSWORD:
        return ""
    return _string(raw.FPDFAnnot_GetFormFieldValue, form, widget)


def _target(document: Any, link: Any) -> str:
    action = raw.FPDFLink_GetAction(raw.FPDFAnnot_GetLink(link))
    buffer = ctypes.create_string_buffer(raw.FPDFAction_GetURIPath(document, action, None, 0))
    raw.FPDFAction_GetURIPath(document, action, buffer, len(buffer))
    return buffer.value.decode(errors="replace")


def _string(getter: Callable[..., int], *arguments: Any) -> str:
    size = getter(*arguments, None, 0)
    buffer = (ctypes.c_ushort * (size // 2))()
    getter(*arguments, buffer, size)
    return bytes(buffer).decode("utf-16-le", "replace").rstrip("\0")


def _rectangle(annotation: Any) -> Box:
    rect = raw.FS_RECTF()
    raw.FPDFAnnot_GetRect(annotation, rect)
    return around([(rect.left, rect.bottom), (rect.right, rect.top)])


def _parts(annotation: Any) -> list[Box]:
    """One that spans several lines has a box for each."""
    boxes, quad = [], raw.FS_QUADPOINTSF()
    for number in range(raw.FPDFAnnot_CountAttachmentPoints(annotation)):
        raw.FPDFAnnot_GetAttachmentPoints(annotation, number, quad)
        boxes.append(around([(quad.x1, quad.y1), (quad.x2, quad.y2), (quad.x3, quad.y3), (quad.x4, quad.y4)]))
    return boxes or [_rectangle(annotation)]
