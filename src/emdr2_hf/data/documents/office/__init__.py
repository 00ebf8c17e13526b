"""Word, PowerPoint and OpenDocument files. Each reader writes what the page shows as HTML, which becomes Markdown."""

from emdr2_hf.data.documents.office.odt import read_odt
from emdr2_hf.data.documents.office.slides import read_pptx
from emdr2_hf.data.documents.office.word import read_docx

__all__ = ["read_docx", "read_odt", "read_pptx"]
