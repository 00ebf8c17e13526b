"""Word documents and PowerPoint presentations."""

import io
import re
import zipfile
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from emdr2_hf.data import limits
from emdr2_hf.data.documents import writing
from emdr2_hf.data.documents.pages import page_markdown
from emdr2_hf.data.text_files import read_bytes
from emdr2_hf.errors import InputError, import_extra

_STYLES = "\n".join(
    ["p[style-name='Title'] => p.title:fresh", *(f"p[style-name='toc {n}'] => !" for n in range(1, 10))]
)
_NO_TITLES = ("PowerPoint Presentation", "Presentation", "Word Document")
_AROUND_A_SLIDE = ("DATE", "FOOTER", "HEADER", "SLIDE_NUMBER")


def read_docx(path: Path) -> str:
    """The title is the first paragraph in that style, or else the one in the file's properties."""
    mammoth, file = import_extra("mammoth", "office", f"Reading {path}"), _package(path)
    options = {"convert_image": mammoth.images.img_element(lambda image: {}), "external_file_access": False}
    html = mammoth.convert_to_html(file, style_map=_STYLES, **options).value
    html, found = re.subn(r'<p class="title">(.*?)</p>', lambda p: _title(re.sub("<[^>]*>", "", p[1])), html, count=1)
    if not found and (properties := zipfile.Path(file, "docProps/core.xml")).exists():
        name = ElementTree.fromstring(properties.read_bytes()).findtext("{*}title") or ""
        html = _title(escape("" if name in _NO_TITLES else name)) + html
    return page_markdown(html, str(path))


def read_pptx(path: Path) -> str:
    """Each slide is a section, with its notes at the end. One that has only a title has that as its text."""
    deck, pieces = import_extra("pptx", "office", f"Reading {path}").Presentation(_package(path)), []
    name = "" if deck.core_properties.title in _NO_TITLES else deck.core_properties.title
    for number, slide in enumerate(deck.slides, 1):
        shape = slide.shapes.title
        title, body = "" if shape is None else shape.text, "".join(_shapes(s for s in slide.shapes if s != shape))
        if slide.has_notes_slide and slide.notes_slide.notes_text_frame is not None:
            body += _frame(slide.notes_slide.notes_text_frame)
        if number == 1 and not name and title and shape.placeholder_format.type.name == "CENTER_TITLE":
            name, title = title, title * (len(deck.slides) == 1 and not body)
        pieces += [writing.mark("slide", number), writing.heading(2, title * bool(body)), body or writing.fenced(title)]
    return writing.titled(name, "".join(pieces))


def _title(html: str) -> str:
    return f"<title>{html}</title>"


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
    return "".join(
        writing.fenced(paragraph.text.replace("\v", "\n")) for paragraph in frame.paragraphs if paragraph.text.strip()
    )


def _package(path: Path) -> io.BytesIO:
    file = io.BytesIO(read_bytes(path))
    if not zipfile.is_zipfile(file):
        raise InputError(f"{path} is damaged, has a password, or is in Office's older format.")
    limits.require_unpacked_size(path, sum(entry.file_size for entry in zipfile.ZipFile(file).infolist()))
    return file
