"""A file as one record, by the reader of its suffix."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from emdr2_hf.data import limits
from emdr2_hf.data.documents import books, front_matter, mail, markup, notebooks, office, pages, pdf, rst
from emdr2_hf.data.documents.outline import OUTLINE, packed
from emdr2_hf.data.documents.parsing import parse
from emdr2_hf.data.documents.spreadsheets import read_spreadsheet
from emdr2_hf.errors import InputError
from emdr2_hf.registry import Registry

_OWN: dict[str, Callable[[Path], str]] = {
    ".txt": markup.read_text,
    ".md": markup.read_markdown,
    ".markdown": markup.read_markdown,
    ".mdx": markup.read_mdx,
    ".rst": rst.read_rst,
    ".html": pages.read_html,
    ".htm": pages.read_html,
    ".ipynb": notebooks.read_notebook,
    ".epub": books.read_epub,
    ".eml": mail.read_eml,
    ".csv": read_spreadsheet,
    ".tsv": read_spreadsheet,
    ".xlsx": read_spreadsheet,
    ".xlsm": read_spreadsheet,
    ".pdf": pdf.read_pdf,
    ".docx": office.read_docx,
    ".pptx": office.read_pptx,
    ".odt": office.read_odt,
}
document_readers = Registry("document reader", "document_readers", defaults=_OWN)
_TAKEN = re.compile(r"id|text|file|headings|page|slide|sheet|rows|links|embeddings|doc_.*")


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def readable_suffixes() -> dict[str, str]:
    """Each with the name of its reader, which may have been registered in capitals or without its dot."""
    names = [*_OWN, *sorted({*document_readers.names()} - {*_OWN})]
    return {f".{name.lower().lstrip('.')}": name for name in names}


def read_document(path: Path, name: str, reader: str) -> dict[str, Any]:
    """The title is the document's own, or else its file's name. Its front matter gives further columns."""
    try:
        if not isinstance(markdown := document_readers.get(reader)(path), str):
            raise InputError(f"{path}: the reader of {reader} must return Markdown as a str, not {markdown!r:.60}.")
        limits.require_row_size(str(path), len(markdown))
        settings, body = front_matter.separate(markdown, str(path))
        given = next((settings.pop(key) for key in list(settings) if key.lower() == "title"), "")
        title, text, sections = parse(body, " ".join(given.split() if isinstance(given, str) else given), str(path))
        outline = packed(text, sections)
    except (InputError, OSError):
        raise
    except RecursionError:
        raise limits.too_deep(str(path)) from None
    except Exception as error:  # the parsers of these formats have no common error
        raise InputError(f"{path} cannot be read as {suffix(path)}: {error or repr(error)!s:.200}") from error
    stem = re.sub(r"(?i)\.\w+(\.gz)?$", "", path.name).replace("_", " ")
    metadata = {f"original_{key}" if _TAKEN.fullmatch(key) else key: value for key, value in settings.items()}
    return {"id": name, "title": title or stem, "text": text, "file": name, **metadata, OUTLINE: outline}
