"""Plain text, and the dialects of Markdown."""

import re
import textwrap
from pathlib import Path

from emdr2_hf.data.documents import front_matter, templates, writing
from emdr2_hf.data.documents.footnotes import with_notes_at_marks
from emdr2_hf.data.documents.rewriting import Rules, rewritten
from emdr2_hf.data.text_files import TextFile

_WITHIN_A_PARAGRAPH = r"(?:[^<>{}\n]|\n(?![ \t]*\n)|\{(?:[^{}]|\{[^{}]*\})*\})*"

# What site generators add to Markdown, and the plain Markdown that it becomes.
_DIALECTS: Rules = {
    r"^import\s[^\n]*?(?:\{[^{}]*\}\s*from\s*)?['\"];?[ \t]*$|^:{3,}\w*": "",
    r"^(?:!!!|\?\?\?\+?|===) (.*)((?:\n(?: {4}.*|[ \t]*$))*)": lambda box: (
        box[1].replace('"', "") + "\n" + textwrap.dedent(box[2])
    ),
    r"^((?:</?(?:br|hr|img|div|details)\b[^<>\n]*>|<summary>.*</summary>)+[ \t]*\n)(?=[^\s<])": r"\1\n",
}
_JSX: Rules = {
    r"^export\s+(?:const|default|function)\b.*(?:\n.+)*|\{/\*[^{}]*\*/\}": "",
    rf"</?[A-Z][\w.]*(?:\s{_WITHIN_A_PARAGRAPH})?/?>": templates.labels,
    r"style=\{\{([^{}]*)\}\}": lambda style: 'style="' + re.sub("[\"']", "", style[1]).replace(",", ";") + '"',
    r"^[ \t]{4,}(?=[^\s*+\d`~-])": "",  # MDX has no indented code
}


def read_text(path: Path) -> str:
    return text_markdown(TextFile(path).read())


def text_markdown(text: str) -> str:
    paragraphs = re.split(r"\n\s*\n", text)
    return "".join(writing.fenced(paragraph) for paragraph in paragraphs if paragraph.strip())


def read_markdown(path: Path) -> str:
    return plain_markdown(TextFile(path).read(), str(path))


def read_mdx(path: Path) -> str:
    return plain_markdown(TextFile(path).read(), str(path), _JSX)


def plain_markdown(text: str, place: str, more: Rules | None = None) -> str:
    """Code and front matter stay as they are."""
    start = front_matter.length(text)
    body = rewritten(text[start:], _DIALECTS | (more or {}))
    body = templates.rendered(body, has_front_matter=bool(start))
    return text[:start] + with_notes_at_marks(body, place)
