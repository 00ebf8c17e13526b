"""A file as one record, by the reader of its suffix."""

import os
import pkgutil
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from emdr2_hf.core.errors import InputError, readable
from emdr2_hf.core.registry import Registry
from emdr2_hf.data.account import printable
from emdr2_hf.data.splitting import OUTLINE, pack_outline
from emdr2_hf.data.text_files import require_row_size, too_deep


@dataclass(frozen=True)
class _OwnReader:
    """It is imported when a file needs it, so that answering waits for no parser."""

    place: str

    def __call__(self, path: Path) -> str:
        markdown: str = pkgutil.resolve_name(f"{__package__}.{self.place}")(path)
        return markdown


_SPREADSHEET = _OwnReader("spreadsheets:read_spreadsheet")
_OWN = {
    ".txt": _OwnReader("markdown:read_text"),
    ".md": _OwnReader("markdown:read_markdown"),
    ".markdown": _OwnReader("markdown:read_markdown"),
    ".mdx": _OwnReader("markdown:read_mdx"),
    ".rst": _OwnReader("wrapped:read_rst"),
    ".html": _OwnReader("web.pages:read_html"),
    ".htm": _OwnReader("web.pages:read_html"),
    ".ipynb": _OwnReader("wrapped:read_notebook"),
    ".epub": _OwnReader("wrapped:read_epub"),
    ".eml": _OwnReader("wrapped:read_eml"),
    ".csv": _SPREADSHEET,
    ".tsv": _SPREADSHEET,
    ".xlsx": _SPREADSHEET,
    ".xlsm": _SPREADSHEET,
    ".pdf": _OwnReader("pdf:read_pdf"),
    ".docx": _OwnReader("office:read_docx"),
    ".pptx": _OwnReader("office:read_pptx"),
    ".odt": _OwnReader("office:read_odt"),
}
document_readers: Registry[Any] = Registry("document reader", "document_readers", defaults=_OWN)
_TAKEN = re.compile(r"id|text|file|headings|page|slide|sheet|rows|links|embeddings|doc_.*")


class Document(dict[str, Any]):
    """A row whose columns have our names already."""


def suffix(path: Path | str) -> str:
    name = path.rpartition("/")[2] if isinstance(path, str) else path.name
    return os.path.splitext(name.lower().removesuffix(".gz"))[1].removesuffix(".")  # noqa: PTH122, which is slower


def is_our_own(reader: str) -> bool:
    return document_readers.get(reader) is _OWN.get(reader)


def is_spreadsheet(reader: str | None) -> bool:
    """Whether it is our own reader of those, which gives way to a table of passages. A user's does not."""
    return reader is not None and document_readers.get(reader) is _SPREADSHEET


def readable_suffixes() -> dict[str, str]:
    """Each with the name of its reader, which may have been registered in capitals or without its dot."""
    names = [*_OWN, *sorted({*document_readers.names()} - {*_OWN})]
    return {f".{name.lower().lstrip('.')}": name for name in names}


def read_document(path: Path, name: str, reader: str) -> Document:
    """The title is the document's own, or else its file's name. Its front matter gives further columns."""
    with readable(path):
        document = Document(_columns_of(path, printable(name), reader))
    document["title"] = printable(document["title"])
    return document


def _columns_of(path: Path, name: str, reader: str) -> dict[str, Any]:
    from emdr2_hf.data.documents.markdown import split_front_matter  # the parsers take a while to import
    from emdr2_hf.data.documents.parsing import parse

    try:
        markdown = document_readers.get(reader)(path)
        if not isinstance(markdown, str):
            raise InputError(f"{path}: the reader of {reader} must return Markdown as a str, not {markdown!r:.60}.")
        require_row_size(str(path), len(markdown))
        settings, body = split_front_matter(markdown, str(path))
        given = next((settings.pop(key) for key in list(settings) if key.lower() == "title"), "")
        title_words = given.split() if isinstance(given, str) else given
        title, text, sections = parse(body, " ".join(title_words), str(path))
        outline = pack_outline(text, sections)
    except (InputError, OSError):
        raise
    except RecursionError:
        raise too_deep(str(path)) from None
    except Exception as error:  # the parsers of these formats have no common error
        raise InputError(f"{path} cannot be read as {suffix(path)}: {error or repr(error)!s:.200}") from error
    stem = re.sub(r"(?i)\.\w+(\.gz)?$", "", path.name).replace("_", " ")
    metadata = {f"original_{key}" if _TAKEN.fullmatch(key) else key: value for key, value in settings.items()}
    return {"id": name, "title": title or stem, "text": text, "file": name, **metadata, OUTLINE: outline}
