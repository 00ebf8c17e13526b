"""reStructuredText. No other file is opened."""

import re
import textwrap
from pathlib import Path
from typing import Any

from emdr2_hf.data.documents.pages import page_markdown
from emdr2_hf.data.text_files import TextFile
from emdr2_hf.errors import import_extra

_SAFE_RST = {"file_insertion_enabled": False, "raw_enabled": False, "_disable_config": True}
_PLAIN_RST = {"report_level": 5, "halt_level": 5, "doctitle_xform": False, "syntax_highlight": "none"}
_WRITTEN_RST = {"initial_header_level": 1, "embed_stylesheet": False, "math_output": "LaTeX"}
_SETTINGS = _SAFE_RST | _PLAIN_RST | _WRITTEN_RST


def read_rst(path: Path) -> str:
    core, nodes = (import_extra(f"docutils.{name}", "rst", f"Reading {path}") for name in ("core", "nodes"))
    tree = _parsed(TextFile(path).read(), core, nodes)
    tree.attributes.setdefault("title", " ")  # or docutils makes one up
    html = core.publish_from_doctree(tree, writer="html5", settings_overrides=_SETTINGS)
    return page_markdown(html.decode(), str(path))


def _parsed(text: str, core: Any, nodes: Any) -> Any:
    """Sphinx's own roles and directives, which docutils does not know, leave their text."""
    tree = core.publish_doctree(text, settings_overrides=_SETTINGS | {"line_length_limit": len(text) + 10_000})
    for node in list(tree.findall(nodes.problematic)):
        shown = re.sub(r"(?s)^:[\w:.-]+:`[~!]?(.*?)\s*(<[^<>]*>)?`$", r"\1", node.astext())
        node.parent.replace(node, nodes.Text(shown))
    for message in list(tree.findall(nodes.system_message)):
        refused = [block.astext() for block in message.findall(nodes.literal_block) if message["level"] > 2]
        message.parent.replace(message, [node for source in refused for node in _content(source, core, nodes)])
    return tree


def _content(source: str, core: Any, nodes: Any) -> list[Any]:
    if not (directive := re.match(r"\.\. +([\w:-]+)::(.*)", source)):
        return [nodes.literal_block(text=source)]
    name, body = directive[1], textwrap.dedent(source[directive.end() :])
    if "code" in name or name in ("doctest", "raw"):
        return [nodes.literal_block(text=re.sub(r"\A(\n:[\w-]+:.*)*", "", body))] * (name != "raw")
    if name in ("toctree", "include", "literalinclude", "index"):
        return []
    return list(_parsed(f"{directive[2].strip()}\n\n{body}", core, nodes).children)
