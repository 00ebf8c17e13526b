"""Plain text, the dialects of Markdown, and reStructuredText."""

import re
from pathlib import Path
from typing import Any

from emdr2_hf.data.documents import front_matter, writing
from emdr2_hf.data.documents.pages import page_markdown
from emdr2_hf.data.text_files import TextFile
from emdr2_hf.errors import import_extra

_CODE = r"(?P<code>^[ \t]*(?P<fence>`{3,}|~{3,})[^`\n]*\n(?s:.*?)(?:^[ \t]*(?P=fence)|\Z)|`[^`\n]+`)"
# Site generators fill these in before they parse: a link's address, as in [a]({{ site.url }}/b), and statements.
_TEMPLATED_ADDRESS = r"(?<=\]\()[^()\s{]*\{[{%][^\n}]*\}[^()\n]*(?=\))"
_STATEMENT = r"\{%[^\n{}]*%\}|\{:[^\n{}]*\}|\{\{[<%][^\n{}]*[>%]\}\}"
_JSX = (
    r"^(?:import\s[^\n]*?(?:\{[^{}]*\}\s*from\s*)?['\"];?[ \t]*$|export\s+(?:const|default|function)\b.*(?:\n.+)*)"
    r"|\{/\*[^{}]*\*/\}|</?[A-Z][\w.]*(?:\s(?:[^<>{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)?/?>|^:{3,}\w*"
    r"|^[ \t]{4,}(?=[^\s*+\d`~-])"  # MDX has no indented code
)
_SAFE_RST = {"file_insertion_enabled": False, "raw_enabled": False, "_disable_config": True}
_PLAIN_RST = {"report_level": 5, "halt_level": 5, "doctitle_xform": False, "syntax_highlight": "none"}
_WRITTEN_RST = {"initial_header_level": 1, "embed_stylesheet": False, "math_output": "LaTeX"}


def read_text(path: Path) -> str:
    paragraphs = re.split(r"\n\s*\n", TextFile(path).read())
    return "".join(writing.fenced(paragraph) for paragraph in paragraphs if paragraph.strip())


def read_markdown(path: Path, *syntax: str) -> str:
    """Without the `syntax`, wherever that is neither code nor front matter."""
    text = TextFile(path).read()
    start = front_matter.length(text)
    unwanted = "|".join([_CODE, _TEMPLATED_ADDRESS, *[_STATEMENT] * bool(start), *syntax])
    return text[:start] + re.sub(unwanted, lambda found: found["code"] or "", text[start:], flags=re.MULTILINE)


def read_mdx(path: Path) -> str:
    return read_markdown(path, _JSX)


def read_rst(path: Path) -> str:
    """No other file is opened. Sphinx's own roles and directives, which docutils does not know, leave their text."""
    core, nodes = (import_extra(f"docutils.{name}", "rst", f"Reading {path}") for name in ("core", "nodes"))
    settings, text = _SAFE_RST | _PLAIN_RST | _WRITTEN_RST, TextFile(path).read()
    tree = core.publish_doctree(text, settings_overrides=settings | {"line_length_limit": len(text) + 10_000})
    tree.attributes.setdefault("title", " ")  # or docutils makes one up
    for node in list(tree.findall(nodes.problematic)):
        node.parent.replace(node, nodes.Text(re.sub(r"^:[\w:.-]+:`[~!]?(.*?)\s*(<[^<>]*>)?`$", r"\1", node.astext())))
    for message in list(tree.findall(nodes.system_message)):
        refused = (_directive_text(block) for block in message.findall(nodes.literal_block) if message["level"] > 2)
        message.parent.replace(message, [nodes.literal_block(text=kept) for kept in refused if kept])
    return page_markdown(
        core.publish_from_doctree(tree, writer="html5", settings_overrides=settings).decode(), str(path)
    )


def _directive_text(block: Any) -> str:
    syntax = r"\A\.\. toctree::(?s:.*)|\A\.\. [\w:-]+::|^[ \t]+:[\w-]+:(?: .*)?$"
    return re.sub(syntax, "", block.astext(), flags=re.MULTILINE).strip()
