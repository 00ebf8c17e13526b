"""Plain text, and the dialects of Markdown."""

import re
import textwrap
from collections.abc import Callable
from pathlib import Path

from emdr2_hf.data.documents import front_matter, writing
from emdr2_hf.data.text_files import TextFile

_CODE = r"(?P<code>^[ \t]*(?P<fence>`{3,}|~{3,})[^`\n]*\n(?s:.*?)(?:^[ \t]*(?P=fence)|\Z)|`[^`\n]+`)"
_SHOWS_NO_ARGUMENT = "include|render|image|if|when|case|elsif|unless|extends|layout|block"
_WITHIN_A_PARAGRAPH = r"(?:[^<>{}\n]|\n(?![ \t]*\n)|\{(?:[^{}]|\{[^{}]*\})*\})*"


def _labels(found: re.Match[str]) -> str:
    """What a component or a template shows of its attributes."""
    return "".join(f"{text}\n\n" for _, text in re.findall(r"\b(?:title|label|content)=([\"'])(.*?)\1", found[0]))


def _arguments(found: re.Match[str]) -> str:
    """What a tag such as {% channel "admins" %} shows: the last of its texts that is no path."""
    texts = [text for _, text in re.findall(r"([\"'])(.*?)\1", found[0]) if not re.search(r"/|\.\w{2,4}$", text)]
    return texts[-1] if texts else ""


# What site generators add to Markdown, and the plain Markdown that it becomes.
_Rules = dict[str, str | Callable[[re.Match[str]], str]]
_DIALECTS: _Rules = {
    r"(?<=\]\()[^()\s{]*\{[{%][^\n}]*\}[^()\n]*(?=\))": "",  # an address, as in [a]({{ site.url }}/b)
    r"^import\s[^\n]*?(?:\{[^{}]*\}\s*from\s*)?['\"];?[ \t]*$|^:{3,}\w*": "",
    r"^(?:!!!|\?\?\?\+?|===) (.*)((?:\n(?: {4}.*|[ \t]*$))*)": lambda box: (
        box[1].replace('"', "") + "\n" + textwrap.dedent(box[2])
    ),
    r"^\[(\^[^]\n]+\]:)": r"\n\\[\1",  # a footnote is no link's definition
    r"^((?:</?(?:br|hr|img|div|details)\b[^<>\n]*>|<summary>.*</summary>)+[ \t]*\n)(?=[^\s<])": r"\1\n",
}
_LIQUID: _Rules = {
    r"\{%-? *comment *-?%\}(?s:.*?)(?:\{%-? *endcomment *-?%\}|\Z)": "",
    r"\{%-? *(?:end)?highlight[^\n{}]*%\}": "\n```\n",
    rf"\{{%-? *(?!{_SHOWS_NO_ARGUMENT})\w+(?:,? +(?:\"[^\"\n]*\"|'[^'\n]*'))+ *-?%\}}": _arguments,
    r"\{%[^\n{}]*%\}|\{:[^\n{}]*\}|\{\{[<%][^\n{}]*[>%]\}\}": _labels,
}
_JSX: _Rules = {
    r"^export\s+(?:const|default|function)\b.*(?:\n.+)*|\{/\*[^{}]*\*/\}": "",
    rf"</?[A-Z][\w.]*(?:\s{_WITHIN_A_PARAGRAPH})?/?>": _labels,
    r"^[ \t]{4,}(?=[^\s*+\d`~-])": "",  # MDX has no indented code
}


def read_text(path: Path) -> str:
    paragraphs = re.split(r"\n\s*\n", TextFile(path).read())
    return "".join(writing.fenced(paragraph) for paragraph in paragraphs if paragraph.strip())


def read_markdown(path: Path, more: _Rules | None = None) -> str:
    """Code and front matter stay as they are. A generator reads templates only in a file that has front matter."""
    text = TextFile(path).read()
    start = front_matter.length(text)
    body = text[start:]
    for pattern, new in (_DIALECTS | (_LIQUID if start else {}) | (more or {})).items():
        body = _outside_code(pattern, new, body)
    return text[:start] + body


def read_mdx(path: Path) -> str:
    return read_markdown(path, _JSX)


def _outside_code(pattern: str, new: str | Callable[[re.Match[str]], str], text: str) -> str:
    def replaced(found: re.Match[str]) -> str:
        return found[0] if found["code"] else new(found) if callable(new) else found.expand(new)

    return re.sub(f"(?m){pattern}|{_CODE}", replaced, text)
