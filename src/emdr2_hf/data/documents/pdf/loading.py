"""A file as pages of phrases."""

import threading
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import pypdfium2 as pdfium
from pypdfium2 import raw

from emdr2_hf.data import limits
from emdr2_hf.data.documents.pdf.annotations import annotations_of
from emdr2_hf.data.documents.pdf.characters import Characters
from emdr2_hf.data.documents.pdf.drawings import THIN, Drawings, rules
from emdr2_hf.data.documents.pdf.fields import field_runs, with_labels_above
from emdr2_hf.data.documents.pdf.layout import Box, Page, Run
from emdr2_hf.data.documents.pdf.marking import marked
from emdr2_hf.data.documents.pdf.phrases import phrases_of
from emdr2_hf.data.documents.pdf.visibility import is_picture, shown_runs
from emdr2_hf.data.text_files import read_bytes
from emdr2_hf.errors import warn

_PDFIUM = threading.Lock()  # the library is not made for threads


def load(path: Path) -> tuple[str, list[Page]]:
    """The title that the file states, and its pages."""
    pages, size = [], 0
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
                pages.append(_page(page, form))
            size += sum(len(phrase.text) for phrase in pages[-1].phrases)
            limits.require_row_size(str(path), size)
        return document.get_metadata_value("Title").strip(), pages


def _page(page: Any, form: Any) -> Page:
    box = Box(*page.get_bbox())
    characters, drawings, annotations = Characters(page), Drawings(page), annotations_of(page, form)
    by_angle: dict[int, list[Run]] = {characters.angle: []}
    for run in shown_runs(page, characters, drawings):
        by_angle.setdefault(run.angle, []).append(run)
    phrases = []
    for angle, runs in by_angle.items():
        shapes = [shape.turned(angle) for shape in drawings.shapes]
        lines = [_middle(shape) for shape in shapes if shape.height <= THIN and shape.height < shape.width]
        marks = [(mark.turned(angle), target) for mark, target in annotations.marks]
        runs = marked(runs, characters.letters, lines, marks)
        if angle == characters.angle:
            runs += field_runs(annotations.texts, runs, angle)
        phrases.extend(with_labels_above(phrases_of(runs)))
    has_drawings = bool(drawings.pictures or drawings.shapes)
    edges = rules(drawings, characters.angle)
    return Page(box, characters.angle, phrases, edges, has_drawings, is_picture(box, drawings))


def _middle(line: Box) -> Box:
    height = (line.bottom + line.top) / 2
    return line._replace(bottom=height, top=height)
