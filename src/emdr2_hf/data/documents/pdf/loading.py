"""A file as pages of phrases, with their links, strikes and the values of their fields."""

import bisect
import ctypes
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pypdfium2 as pdfium
from pypdfium2 import raw

from emdr2_hf.core.errors import warn
from emdr2_hf.data.documents.pdf.characters import Characters, phrases_of
from emdr2_hf.data.documents.pdf.layout import (
    Box,
    DrawnRun,
    Page,
    Phrase,
    body_size,
    box_around,
    plain_text,
    rows_by_baseline,
    with_gap,
)
from emdr2_hf.data.documents.pdf.visibility import THIN, Drawings, is_picture, level_rules, shown_runs
from emdr2_hf.data.text_files import read_bytes, require_row_size
from emdr2_hf.data.writing import TICKED, UNTICKED

# What lies over a page: form fields, typed notes, links, and marks that strike text out.


_HIDDEN = raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW
_PASSWORD = raw.FPDF_FORMFLAG_TEXT_PASSWORD
_BOXES = (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON)
_CHOSEN = (raw.FPDF_FORMFIELD_COMBOBOX, raw.FPDF_FORMFIELD_LISTBOX)


@dataclass
class _Annotations:
    texts: list[tuple[Box, str]] = field(default_factory=list)
    marks: list[tuple[Box, str]] = field(default_factory=list)  # links with their targets, and strikes with none


def _annotations_of(page: Any, form: Any) -> _Annotations:
    found = _Annotations()
    bounds = Box(*page.get_bbox())
    for number in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, number)
        kind = raw.FPDFAnnot_GetSubtype(annotation)
        box = _rectangle(annotation)
        if raw.FPDFAnnot_GetFlags(annotation) & _HIDDEN or not box.area or not box.overlaps(bounds):
            pass
        elif kind == raw.FPDF_ANNOT_LINK:
            target = _link_target(page.pdf, annotation)
            if target:
                found.marks.extend((part, target) for part in _annotation_boxes(annotation))
        elif kind == raw.FPDF_ANNOT_STRIKEOUT:
            found.marks.extend((part, "") for part in _annotation_boxes(annotation))
        elif kind == raw.FPDF_ANNOT_FREETEXT:
            found.texts.append((box, _string(raw.FPDFAnnot_GetStringValue, annotation, b"Contents")))
        elif kind == raw.FPDF_ANNOT_WIDGET and raw.FPDFAnnot_GetFormFieldType(form, annotation) in _BOXES:
            found.texts.append((box, TICKED if raw.FPDFAnnot_IsChecked(form, annotation) else UNTICKED))
        elif kind == raw.FPDF_ANNOT_WIDGET:
            found.texts.append((box, _field_value(form, annotation)))
        raw.FPDFPage_CloseAnnot(annotation)
    return found


def _field_value(form: Any, widget: Any) -> str:
    kind = raw.FPDFAnnot_GetFormFieldType(form, widget)
    if kind in _CHOSEN:
        options = range(raw.FPDFAnnot_GetOptionCount(form, widget))
        chosen = [number for number in options if raw.FPDFAnnot_IsOptionSelected(form, widget, number)]
        if chosen:
            return ", ".join(_string(raw.FPDFAnnot_GetOptionLabel, form, widget, number) for number in chosen)
    elif kind != raw.FPDF_FORMFIELD_TEXTFIELD or raw.FPDFAnnot_GetFormFieldFlags(form, widget) & _PASSWORD:
        return ""
    return _string(raw.FPDFAnnot_GetFormFieldValue, form, widget)


def _link_target(document: Any, link: Any) -> str:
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
    return box_around([(rect.left, rect.bottom), (rect.right, rect.top)])


def _annotation_boxes(annotation: Any) -> list[Box]:
    """One that spans several lines has a box for each."""
    boxes = []
    quad = raw.FS_QUADPOINTSF()
    for number in range(raw.FPDFAnnot_CountAttachmentPoints(annotation)):
        raw.FPDFAnnot_GetAttachmentPoints(annotation, number, quad)
        boxes.append(box_around([(quad.x1, quad.y1), (quad.x2, quad.y2), (quad.x3, quad.y3), (quad.x4, quad.y4)]))
    return boxes or [_rectangle(annotation)]


# Which letters a line strikes out, and which belong to a link.


# Of the type's size above the baseline, where a line strikes through.
_LOWEST = 0.17
_HIGHEST = 0.55
_OVERHANG = 1.5  # of the type's size; a line that reaches further past the runs belongs to a chart or a table


def _with_marks(
    runs: list[DrawnRun], letters: Callable[[DrawnRun], list[DrawnRun]], lines: list[Box], marks: list[tuple[Box, str]]
) -> list[DrawnRun]:
    """`marks` are links with their targets, and strikes with none. A run that has a mark is split into letters."""
    by_height = sorted(runs, key=lambda run: run.base)
    largest = max((run.size for run in runs), default=0)

    def touched(box: Box) -> list[DrawnRun]:
        first = bisect.bisect_left(by_height, box.bottom - _HIGHEST * largest, key=lambda run: run.base)
        last = bisect.bisect_right(by_height, box.top, key=lambda run: run.base)
        return [run for run in by_height[first:last] if _touches(box, run)]

    strikes = [(line, "") for line in lines if _fits(line, touched(line))]
    own: dict[DrawnRun, list[tuple[Box, str]]] = defaultdict(list)
    for box, target in [*marks, *strikes]:
        for run in touched(box):
            own[run].append((box, target))
    found = []
    for run in runs:
        found.extend(_marked_letters(letters(run), own[run]) if run in own else [run])
    return found


def _touches(box: Box, run: DrawnRun) -> bool:
    level = run.base + _LOWEST * run.size <= box.top and box.bottom <= run.base + _HIGHEST * run.size
    return level and box.left < run.right and run.left < box.right


def _fits(line: Box, runs: list[DrawnRun]) -> bool:
    starts = any(run.left - _OVERHANG * run.size < line.left for run in runs)
    return starts and any(line.right < run.right + _OVERHANG * run.size for run in runs)


def _marked_letters(letters: list[DrawnRun], marks: list[tuple[Box, str]]) -> list[DrawnRun]:
    for letter in letters:
        targets = [target for box, target in marks if box.left <= (letter.left + letter.right) / 2 <= box.right]
        letter.struck = "" in targets
        letter.target = max(targets, default="")
    return letters


# Where a field's value stands among the page's text.


_AFTER_THE_PAGE = 10**9  # in the order of drawing
_FARTHEST_LABEL = 15  # of the type's size


def _field_runs(values: list[tuple[Box, str]], runs: list[DrawnRun], angle: int) -> list[DrawnRun]:
    """Each value is one line. That of a tall field stands level with its label, or else at its top."""
    found = []
    size = body_size(runs)
    for place, value in values:
        box = place.turned(angle)
        text = " ".join(value.split())
        base = box.top - min(box.height / 2, 1.2 * size) - 0.3 * size
        if box.height > 2.4 * size:
            beside = [run for run in runs if box.bottom < run.base < box.top]
            labels = [run for run in beside if 0 <= box.left - run.right < _FARTHEST_LABEL * size]
            base = min((label.base for label in labels), default=base)
        right = min(box.right, box.left + 0.5 * size * len(text))
        if text:
            found.append(DrawnRun(text, box.left, right, base, size, angle, _AFTER_THE_PAGE, is_field=True))
    return found


def _with_labels_above(phrases: list[Phrase]) -> list[Phrase]:
    """In a lone row of nothing but values, each moves up behind the label that stands over it."""
    if not any(phrase.is_field for phrase in phrases):
        return phrases
    downwards = rows_by_baseline(phrases)
    moved = set()
    for above, row, below in zip(downwards, downwards[1:], [*downwards[2:], []], strict=False):
        if not _only_values(row) or _only_values(below):
            continue
        for value in row:
            label = next((phrase for phrase in above if _stands_over(phrase, value)), None)
            if label:
                label.spans += with_gap(" ", value.spans)
                label.text = plain_text(label.spans)
                moved.add(value)
    return [phrase for phrase in phrases if phrase not in moved]


def _only_values(row: list[Phrase]) -> bool:
    return bool(row) and all(phrase.is_field and not phrase.text.startswith((TICKED, UNTICKED)) for phrase in row)


def _stands_over(label: Phrase, value: Phrase) -> bool:
    near = abs(label.left - value.left) < label.size and label.base - value.base < 3 * label.size
    return near and not label.is_field


# Opening the file, and putting each page together.


_PDFIUM = threading.Lock()  # the library is not made for threads


def load_pages(path: Path) -> tuple[str, list[Page]]:
    """The title that the file states, and its pages."""
    pages = []
    size = 0
    with _PDFIUM, closing(pdfium.PdfDocument(read_bytes(path))) as document, ExitStack() as stack:
        if document.get_formtype() == raw.FORMTYPE_XFA_FULL:
            warn(f"{path} is an XFA form, whose fields cannot be read. Print it to a new PDF.")
        # The library's own init_forms() passes over a merged file, which has fields on its pages and no list of them.
        settings = raw.FPDF_FORMFILLINFO(version=2)
        form = raw.FPDFDOC_InitFormFillEnvironment(document, settings)
        stack.callback(raw.FPDFDOC_ExitFormFillEnvironment, form)
        for page in document:
            with closing(page), ExitStack() as page_stack:
                raw.FORM_OnAfterLoadPage(page, form)
                page_stack.callback(raw.FORM_OnBeforeClosePage, page, form)
                pages.append(_read_page(page, form))
            size += sum(len(phrase.text) for phrase in pages[-1].phrases)
            require_row_size(str(path), size)
        return document.get_metadata_value("Title").strip(), pages


def _read_page(page: Any, form: Any) -> Page:
    box = Box(*page.get_bbox())
    characters = Characters(page)
    drawings = Drawings(page)
    annotations = _annotations_of(page, form)
    by_angle: dict[int, list[DrawnRun]] = {characters.angle: []}
    for run in shown_runs(page, characters, drawings):
        by_angle.setdefault(run.angle, []).append(run)
    phrases = []
    for angle, runs in by_angle.items():
        shapes = [shape.turned(angle) for shape in drawings.shapes]
        lines = [_middle(shape) for shape in shapes if shape.height <= THIN and shape.height < shape.width]
        marks = [(mark.turned(angle), target) for mark, target in annotations.marks]
        runs = _with_marks(runs, characters.letters, lines, marks)
        if angle == characters.angle:
            runs += _field_runs(annotations.texts, runs, angle)
        phrases.extend(_with_labels_above(phrases_of(runs)))
    has_drawings = bool(drawings.pictures or drawings.shapes)
    edges = level_rules(drawings, characters.angle)
    return Page(box, characters.angle, phrases, edges, has_drawings, is_picture(box, drawings))


def _middle(line: Box) -> Box:
    height = (line.bottom + line.top) / 2
    return line._replace(bottom=height, top=height)
