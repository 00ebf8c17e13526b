"""Word documents and PowerPoint presentations."""

import io
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from emdr2_hf.data import limits
from emdr2_hf.data.documents import writing
from emdr2_hf.data.documents.pages import page_markdown
from emdr2_hf.data.text_files import read_bytes
from emdr2_hf.errors import InputError, import_extra

_STYLES = "\n".join(["p[style-name='Title'] => title", *(f"p[style-name='toc {n}'] => !" for n in range(1, 10))])
_AROUND_A_SLIDE = ("DATE", "FOOTER", "HEADER", "SLIDE_NUMBER")


def read_docx(path: Path) -> str:
    mammoth = import_extra("mammoth", "office", f"Reading {path}")
    options = {"convert_image": mammoth.images.img_element(lambda image: {}), "external_file_access": False}
    return page_markdown(mammoth.convert_to_html(_package(path), style_map=_STYLES, **options).value, str(path))


def read_pptx(path: Path) -> str:
    """Each slide is a section, with its notes at the end."""
    deck, pieces = import_extra("pptx", "office", f"Reading {path}").Presentation(_package(path)), []
    for number, slide in enumerate(deck.slides, 1):
        title = slide.shapes.title
        pieces += [writing.mark("slide", number), writing.heading(2, title.text if title is not None else "")]
        pieces += _shapes(shape for shape in slide.shapes if shape != title)
        if slide.has_notes_slide and slide.notes_slide.notes_text_frame is not None:
            pieces.append(_frame(slide.notes_slide.notes_text_frame))
    name = deck.core_properties.title
    return writing.titled("" if name in ("PowerPoint Presentation", "Presentation") else name, "".join(pieces))


def _shapes(shapes: Any) -> Iterator[str]:
    for shape in shapes:
        if shape.is_placeholder and shape.placeholder_format.type.name in _AROUND_A_SLIDE:
            continue
        if hasattr(shape, "shapes"):
            yield from _shapes(shape.shapes)
        elif getattr(shape, "has_table", False):
            yield writing.table([[writing.escaped(cell.text) for cell in row.cells] for row in shape.table.rows])
        elif shape.has_text_frame:
            yield _frame(shape.text_frame)


def _frame(frame: Any) -> str:
    return "".join(writing.fenced(paragraph.text.replace("\v", "\n")) for paragraph in frame.paragraphs)


def _package(path: Path) -> io.BytesIO:
    file = io.BytesIO(read_bytes(path))
    if not zipfile.is_zipfile(file):
        raise InputError(f"{path} is damaged, has a password, or is in Office's older format.")
    limits.require_unpacked_size(path, sum(entry.file_size for entry in zipfile.ZipFile(file).infolist()))
    return file
