"""PDF, which has characters at places on pages, and no lines, columns, paragraphs or headings.

`loading` asks PDFium for each page: `characters` joins them into runs and phrases, and `visibility` keeps those that
can be seen. Then `columns` puts the phrases in the order of reading, and `paragraphs` takes out running lines, places
footnotes and joins the rest. `layout` has the types that they share.
"""

import re
from pathlib import Path

from emdr2_hf.core.errors import InputError, warn
from emdr2_hf.core.words import counted
from emdr2_hf.data import writing
from emdr2_hf.data.documents.pdf.layout import UNREADABLE, Page, body_size, unbroken
from emdr2_hf.data.documents.pdf.paragraphs import drop_running_lines, paragraphs_by_page

_NO_TITLE = re.compile(
    r"(?i)untitled.*|\(anonymous\)|microsoft \w+ - .*|.*\.\w{3,4}|(powerpoint )?presentation|document\d*"
)
_ADVICE = 'Plug an OCR tool in with document_readers.register(".pdf"), as docs/documents.md shows.'


def read_pdf(path: Path) -> str:
    from emdr2_hf.data.documents.pdf.loading import load_pages  # it imports PDFium

    title, pages = load_pages(path)
    body = body_size(phrase for page in pages for phrase in page.phrases)
    drop_running_lines(pages, body)
    _report_pages_without_text(path, pages)
    pieces = []
    for number, paragraphs in enumerate(paragraphs_by_page(pages, body), 1):
        pieces.append(writing.mark("page", number))
        pieces.extend(paragraph.markdown() for paragraph in paragraphs)
    markdown = unbroken("".join(pieces))
    count = markdown.count(UNREADABLE)
    if count:
        warn(f"{path}: {counted(count, 'character')} could not be read, since a font does not say what it draws.")
    return writing.titled("" if _NO_TITLE.fullmatch(title) else title, markdown)


def _report_pages_without_text(path: Path, pages: list[Page]) -> None:
    """A scan may have a stamp or a number in its margin, which is text, and does not make it readable."""
    numbers = []
    for number, page in enumerate(pages, 1):
        if not page.phrases or (page.is_picture and all(map(page.in_margin, page.phrases))):
            numbers.append(str(number))
    if len(numbers) == len(pages):
        if any(page.has_drawings for page in pages):
            raise InputError(f"{path} has pictures and no text: a scan needs OCR. {_ADVICE}")
    elif numbers:
        count = counted(len(numbers), "page has", "pages have")
        warn(f"{path}: {count} no text (a scan needs OCR): {', '.join(numbers)}. {_ADVICE}")
