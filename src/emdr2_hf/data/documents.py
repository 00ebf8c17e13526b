"""Text, Markdown, HTML and PDF files, each as one record."""

import io
import re
from pathlib import Path

from selectolax.lexbor import LexborHTMLParser

from emdr2_hf.data import limits
from emdr2_hf.data.text_files import TextFile, blocks
from emdr2_hf.errors import InputError, import_extra

_BLOCKS = (
    "address, article, aside, blockquote, br, caption, dd, div, dt, figcaption, footer, h1, h2, h3, h4, h5, h6, "
    "header, hr, li, main, nav, p, pre, section, tr"
)
_BREAK = "\u2029"


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_document(path: Path) -> bool:
    return suffix(path) in _READERS


def read_document(path: Path, name: str) -> dict[str, str]:
    """The title is the document's own, or else its file's name."""
    title, text = _READERS[suffix(path)](path)
    stem = re.sub(r"(?i)\.\w+(\.gz)?$", "", path.name)
    return {"id": name, "title": " ".join(title.split()) or stem.replace("_", " "), "text": text.strip()}


def _plain(path: Path) -> tuple[str, str]:
    return "", TextFile(path).read()


def _markdown(path: Path) -> tuple[str, str]:
    text = TextFile(path).read()
    heading = re.match(r"(?s:---\n.*?\n---\n)?\s*# +(.+)", text)
    return heading[1].rstrip("# ") if heading else "", text


def _html(path: Path) -> tuple[str, str]:
    page = LexborHTMLParser(TextFile(path).read())
    page.strip_tags(["script", "style", "template", "noscript"])
    heading = page.css_first("title") or page.css_first("h1")
    title = heading.text() if heading else ""
    for selector, gap in ((_BLOCKS, _BREAK), ("td, th", " ")):
        for node in page.css(selector):
            node.insert_before(gap)
            node.insert_after(gap)
    paragraphs = (" ".join(part.split()) for part in (page.body.text() if page.body else "").split(_BREAK))
    return title, "\n\n".join(filter(None, paragraphs))


def _pdf(path: Path) -> tuple[str, str]:
    pypdf = import_extra("pypdf", "pdf", f"Reading {path}")
    try:
        reader = pypdf.PdfReader(io.BytesIO(b"".join(blocks(path))))
        pages, size = [], 0
        for page in reader.pages:
            pages.append(page.extract_text())
            limits.require_row_size(str(path), size := size + len(pages[-1]))
        return str((reader.metadata and reader.metadata.title) or ""), "\n".join(pages)
    except (pypdf.errors.PyPdfError, pypdf.errors.DependencyError, KeyError, TypeError) as error:
        raise InputError(f"{path} is a damaged or encrypted PDF: {error}") from None


_READERS = {".txt": _plain, ".md": _markdown, ".markdown": _markdown, ".html": _html, ".htm": _html, ".pdf": _pdf}
