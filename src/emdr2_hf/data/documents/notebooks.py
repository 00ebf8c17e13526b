"""Jupyter notebooks."""

import json
import re
from pathlib import Path
from typing import Any

from emdr2_hf._words import counted
from emdr2_hf.data.documents import writing
from emdr2_hf.data.documents.markup import plain_markdown
from emdr2_hf.data.documents.pages import fragment_markdown
from emdr2_hf.data.text_files import TextFile, without_terminal_codes
from emdr2_hf.errors import InputError, warn

_QUARTO_PARTS = {"include": "cell", "echo": "input", "output": "output"}


def read_notebook(path: Path) -> str:
    notebook = json.loads(TextFile(path).read())
    if not isinstance(notebook, dict) or "cells" not in notebook:
        raise InputError(f"{path} is no notebook of format 4. Open it in Jupyter and save it.")
    pieces, unread = [], 0
    for cell in notebook["cells"]:
        hidden = _hidden_parts(cell)
        if not hidden & {"cell", "input"}:
            pieces.append(_source(cell, str(path)))
        if not hidden & {"cell", "output"}:
            outputs = [_output(output, str(path)) for output in cell.get("outputs", [])]
            unread += outputs.count(None)
            pieces += filter(None, outputs)
    if unread:
        warn(f"{path}: skipped {counted(unread, 'output')} without text, such as a plot.")
    markdown = "\n\n".join(pieces)
    title = notebook.get("metadata", {}).get("title")
    return writing.titled(str(title), markdown) if title else markdown


def _hidden_parts(cell: dict[str, Any]) -> set[str]:
    """Which of "cell", "input" and "output" Jupyter, Jupyter Book, nbconvert or Quarto is told to leave out."""
    metadata = cell.get("metadata", {})
    parts = set()
    for tag in metadata.get("tags", []):
        if found := re.fullmatch(r"(?:remove|hide|hidden)d?(?:[-_](cell|input|output)s?)?", tag):
            parts.add(found[1] or "cell")
    if metadata.get("jupyter", {}).get("source_hidden") or metadata.get("hide_input"):
        parts.add("input")
    if metadata.get("jupyter", {}).get("outputs_hidden"):
        parts.add("output")
    for option in re.findall(r"(?m)^#\| *(include|echo|output): *false", _text(cell.get("source", ""))):
        parts.add(_QUARTO_PARTS[option])
    return parts


def _source(cell: dict[str, Any], place: str) -> str:
    source = _text(cell.get("source", ""))
    return plain_markdown(source, place) if cell["cell_type"] == "markdown" else writing.fenced(source, "")


def _output(output: dict[str, Any], place: str) -> str | None:
    """None if it is a picture or a widget, whose plain form only names its class."""
    if output["output_type"] == "stream":
        return writing.fenced(_text(output["text"]), "")
    if output["output_type"] == "error":
        return writing.fenced(_text(f"{output['ename']}: {output['evalue']}"), "")
    data = output.get("data", {})
    if "text/markdown" in data:
        return plain_markdown(_text(data["text/markdown"]), place)
    if "text/html" in data:
        return fragment_markdown(_text(data["text/html"]), place).strip() or None
    if "text/latex" in data:
        return writing.fenced(_text(data["text/latex"]), "")
    if "application/json" in data:
        return writing.fenced(json.dumps(data["application/json"], ensure_ascii=False), "")
    return writing.fenced(_text(data["text/plain"]), "") if set(data) == {"text/plain"} else None


def _text(lines: str | list[str]) -> str:
    return without_terminal_codes("".join(lines))
