"""Markdown's syntax: its parser, and the readers that bring its dialects and plain text to what that understands."""

import functools
import re
import textwrap
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml
from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_block.table import escapedSplit, getLine, table

from emdr2_hf.core.errors import warn
from emdr2_hf.data import writing
from emdr2_hf.data.text_files import NESTING, TextFile, require_row_size
from emdr2_hf.data.writing import TEMPLATE_TAG, without_tags

# The parser: CommonMark with GitHub's tables.


class _Parser(MarkdownIt):
    """Nothing is rendered, so every kind of address counts as one, and none needs encoding."""

    def validateLink(self, url: str) -> bool:
        return True

    def normalizeLink(self, url: str) -> str:
        return url


def _table_rule(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    """One token, with the source of its lines.

    The library's rule makes four tokens of each cell, and ends a table whose rows are often shorter than its header.
    """
    if not table(state, first, end, silent=True):
        return False
    if silent:
        return True
    parent = state.parentType
    state.parentType = "table"
    line = first + 2
    while line < end and not _ends_a_table(state, line, end):
        line += 1
    lines = [getLine(state, number) for number in (first, *range(first + 2, line))]
    state.push("table", "", 0).content = "\n".join(lines)
    state.parentType = parent
    state.line = line
    return True


def _ends_a_table(state: StateBlock, line: int, end: int) -> bool:
    if state.sCount[line] < state.blkIndent or state.isEmpty(line) or state.is_code_block(line):
        return True
    return any(starts(state, line, end, True) for starts in state.md.block.ruler.getRules("blockquote"))


# Below its own limit on nesting, the parser drops text. Ours comes first.
PARSER = _Parser("commonmark", {"maxNesting": 3 * NESTING}).enable("table")
PARSER.block.ruler.at("table", _table_rule, {"alt": ["paragraph", "reference"]})


def table_cells(line: str) -> list[str]:
    """Those of a table's line, as inline Markdown."""
    found = escapedSplit(line.strip())
    if found and not found[0]:
        del found[0]
    if found and not found[-1]:
        del found[-1]
    return [cell.strip() for cell in found]


def _indented_code(markdown: str) -> list[list[int]]:
    """For each block of it, its first line and the line after its last."""
    return [token.map for token in PARSER.parse(markdown) if token.type == "code_block" and token.map]


# Replacing patterns in Markdown, but not in its code.


_Replacement = str | Callable[[re.Match[str]], str]
_Rewrites = dict[str, _Replacement]

_FENCED = r"^[ \t]*(?P<fence>`{3,}|~{3,})[^`\n]*\n(?s:.*?)(?:^[ \t]*(?P=fence)|\Z)"
_SPAN = r"``[^`\n](?:[^`\n]|`(?!`))*``|`[^`\n]+`"
_TAGGED = r"<(?P<tag>pre|code)\b[^<>]*>(?s:(?!<(?P=tag)\b).)*?</(?P=tag)>"
_CODE = f"(?P<code>{_FENCED}|{_SPAN}|{_TAGGED})"


def _rewritten(markdown: str, rules: _Rewrites) -> str:
    """By one rule after the other."""
    for pattern, new in rules.items():
        markdown = _outside_code(pattern, new, markdown)
    return markdown


def _outside_code(pattern: str, new: _Replacement, markdown: str) -> str:
    def replaced(found: re.Match[str]) -> str:
        if found["code"]:
            return found[0]
        return new(found) if callable(new) else found.expand(new)

    return re.sub(f"(?m){pattern}|{_CODE}", replaced, markdown)


# The YAML or TOML at the top of a Markdown file.


# What follows the first line must look like a setting, since a rule and an underlined heading look the same.
_FRONT_MATTER = re.compile(
    r"\s*(---|\+\+\+)[ \t]*\n(?P<settings>(?:[ \t]*(?:#.*)?\n)*(?:[\"']?[\w .-]+[\"']?(?::\s|[ \t]*=)(?s:.*?))??)"
    r"^(?:\1|\.\.\.)[ \t]*$",
    re.MULTILINE,
)


class _FrontMatterLoader(yaml.BaseLoader):
    """Values stay as they were typed. Aliases are empty, since a few can stand for gigabytes."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        if not self.check_event(yaml.AliasEvent):
            return super().compose_node(parent, index)
        self.get_event()
        return yaml.ScalarNode("tag:yaml.org,2002:str", "")


def _front_matter_length(markdown: str) -> int:
    found = _FRONT_MATTER.match(markdown)
    return found.end() if found else 0


def split_front_matter(markdown: str, place: str) -> tuple[dict[str, str | list[str]], str]:
    """The settings that are a text or a list of texts, and the rest of the document."""
    found = _FRONT_MATTER.match(markdown)
    if not found:
        return {}, markdown
    try:
        settings = (
            tomllib.loads(found["settings"]) if found[1] == "+++" else yaml.load(found["settings"], _FrontMatterLoader)
        )
        values = {str(name): _setting_value(value) for name, value in dict(settings or {}).items()}
    except (yaml.YAMLError, ValueError) as error:
        warn(f"{place}: the front matter is not valid, and is read as text ({' '.join(str(error).split()):.120}).")
        return {}, markdown
    return {name: value for name, value in values.items() if value}, markdown[found.end() :]


def _setting_value(value: Any) -> str | list[str]:
    if isinstance(value, list):
        return [str(item) for item in value if not isinstance(item, list | dict)]
    return "" if isinstance(value, dict) else str(value)


# Markdown's footnotes, moved to where their marks are.


_NOTE_LABEL = r"\[\^(?P<label>[^][\s]+)\]"
_NOTE_MARK = rf"(?<!\\){_NOTE_LABEL}"
# A note goes on over the lines that start no other block, and over indented paragraphs.
_FURTHER_LINE = r"\n(?![ \t]*$| {0,3}(?:\[[^]\n]+\]:|#+ |[-*+] |\d+[.)] |[>|<]|```|~~~|---)).+"
_FURTHER_PARAGRAPH = r"\n(?:[ \t]*\n)+(?: {4}|\t).+"
_NOTE = rf"^ {{0,3}}{_NOTE_LABEL}:(?P<note>.*(?:{_FURTHER_LINE}|{_FURTHER_PARAGRAPH})*)"


def _with_notes_at_marks(markdown: str, place: str) -> str:
    """A note that no mark in the text leads to comes last."""
    if "[^" not in markdown:
        return markdown
    notes = _Notes(place, len(markdown))
    markdown = _rewritten(markdown, {_NOTE: notes.take})
    markdown = _rewritten(markdown, {r"^#{1,6} .*\[\^.*": notes.after_heading, _NOTE_MARK: notes.at_mark})
    return markdown + notes.unused()


class _Notes:
    def __init__(self, place: str, size: int) -> None:
        self._place = place
        self._size = size
        self._texts: dict[str, str] = {}
        self._used: set[str] = set()

    def take(self, found: re.Match[str]) -> str:
        label = found["label"].casefold()
        if label in self._texts:
            return f"\n\\{found[0].lstrip()}"  # as text, and not as a link's definition
        self._texts[label] = " ".join(found["note"].split())
        return ""

    def at_mark(self, found: re.Match[str]) -> str:
        label = found["label"].casefold()
        if label not in self._texts:
            return found[0]
        self._used.add(label)
        self._size += len(self._texts[label])
        require_row_size(self._place, self._size)
        return writing.footnote(re.sub(r"(?<!\\)\|", r"\|", self._texts[label]))  # the mark may be in a table

    def after_heading(self, found: re.Match[str]) -> str:
        """A heading titles passages and is not in them, so its marks get a paragraph."""
        heading = found[0]
        marks = ""
        for mark in re.finditer(_NOTE_MARK, heading):
            if mark["label"].casefold() in self._texts:
                heading = heading.replace(mark[0], "")
                marks = marks + mark[0]
        return f"{heading}\n\n{marks}\n"

    def unused(self) -> str:
        return "".join(f"\n\n\\[^{label}]: {text}" for label, text in self._texts.items() if label not in self._used)


# The tags of Liquid, Jinja and Hugo in Markdown, as the words that they show.


# The languages' own tags. Any other was made for the site, and shows its arguments.
_KEYWORD = re.compile(
    r"(?:end)?(?:if|elif|elsif|else|unless|case|when|for|empty|break|continue|cycle|tablerow|assign|capture|set|with|"
    r"increment|decrement|include\w*|render|extends|layout|block|macro|call|import|from|filter|load|url|static|"
    r"csrf_token|autoescape|liquid|echo|raw|verbatim|comment|highlight)"
)
_INSIDE = r"(?:[^{}\n]|\n(?![ \t]*\n)|\{\{[^{}\n]*\}\})*?"
_TAG = rf"(?:\{{%-?|\{{\{{[<%])\s*(?P<name>/?[\w.-]*+)(?P<arguments>{_INSIDE})(?:-?%\}}\}}?|>\}}\}})"
_ADDRESS = rf"[^()\s{{}}]*+(?:(?:{TEMPLATE_TAG})[^()\s{{}}]*+)+"
_COMMENT = r"\{%-? *comment *-?%\}(?s:.*?)"
_RAW = r"\{%-? *(?:raw|verbatim) *-?%\}(?P<raw>(?s:.*?))(?:\{%-? *end(?:raw|verbatim) *-?%\}|\Z)"
_QUOTED = re.compile(r"(?s)(?P<named>[=:] ?)?([\"'])(?P<text>.*?)\2")
_SHIELD = "\0"  # after an opening brace, it keeps a tag from being read as one


def _with_templates_rendered(markdown: str, has_front_matter: bool) -> str:
    """A file without front matter may be about templates, so the languages' own tags stay in it."""
    if not re.search(r"\{[{%:]", markdown):
        return markdown
    first: _Rewrites = {_RAW: lambda found: _raw(found, has_front_matter)}
    first[_COMMENT + r"(?:\{%-? *endcomment *-?%\}|(?P<open>\Z))"] = lambda found: _comment(found, has_front_matter)
    if has_front_matter:
        first[r"\{%-? *highlight[^\n{}]*%\}((?s:.*?))(?:\{%-? *endhighlight *-?%\}|\Z)"] = r"\n```\n\1\n```\n"
    markdown = _with_indented_code_shielded(_rewritten(markdown, first))
    closed = set(re.findall(r"(?:\{%-?\s*end|\{\{[<%]\s*/)([\w.-]+)", markdown))
    then: _Rewrites = {
        rf"(?<=\]\(){_ADDRESS}(?=\)|\s+[\"'])": lambda found: _destination(found[0]),
        rf"^( {{0,3}}\[[^]^\n]+\]:)[ \t]*({_ADDRESS})": lambda found: f"{found[1]} {_destination(found[2])}",
        rf"(?<=href=[\"'])[^\s\"'{{}}]*+(?:{TEMPLATE_TAG})": lambda found: _href(found[0]),
        _TAG: functools.partial(_tag_text, closed=closed, keeps_keywords=not has_front_matter),
    }
    if has_front_matter:
        then[r"\{:[^\n{}]*\}"] = _attribute_labels
    return _rewritten(markdown, then).replace("{" + _SHIELD, "{")


def _attribute_labels(found: re.Match[str]) -> str:
    """What a component or a template shows of its attributes."""
    named = re.findall(r"\b(?:title|label|content|text|caption)=([\"'])(.*?)\1", found[0])
    return "".join(f"{text}\n\n" for _, text in named)


def _shielded(code: str) -> str:
    return code.replace("{", "{" + _SHIELD)


def _raw(found: re.Match[str], has_front_matter: bool) -> str:
    is_closed = found.end("raw") < found.end()
    return _shielded(found["raw"] if is_closed or has_front_matter else found[0])


def _comment(found: re.Match[str], has_front_matter: bool) -> str:
    is_only_mentioned = found["open"] is not None and not has_front_matter
    return found[0] if is_only_mentioned else ""


def _with_indented_code_shielded(markdown: str) -> str:
    lines = markdown.split("\n")
    for first, end in _indented_code(markdown):
        lines[first:end] = map(_shielded, lines[first:end])
    return "\n".join(lines)


def _destination(address: str) -> str:
    address = without_tags(address)
    return address if re.fullmatch(r"[^\s()]+", address) else f"<{address}>"


def _href(start: str) -> str:
    """Up to its first tag, whose quotation marks would end the attribute. A variable is dealt with later."""
    return without_tags(start) or start


def _tag_text(tag: re.Match[str], closed: set[str], keeps_keywords: bool) -> str:
    name = tag["name"]
    arguments = tag["arguments"]
    if not name.strip(".") or _KEYWORD.fullmatch(name):
        return tag[0] if keeps_keywords else _attribute_labels(tag)
    named = _attribute_labels(tag)
    if named:
        return named if name in closed else named.replace("\n\n", " ").strip()
    texts = [found["text"] for found in _QUOTED.finditer(arguments) if not found["named"]]
    if not texts and name not in closed and re.fullmatch(r"[\w\s#@-]+", arguments):
        return " ".join(arguments.split())
    return _best_text(name, texts)


def _best_text(name: str, texts: list[str]) -> str:
    """Of a tag's texts, the last that reads like prose, or else the last that is no path."""
    texts = [text for text in texts if text and not re.fullmatch(r"(?!https?:)\S*(?:/\S*|\.[a-z]\w{1,3})", text)]
    prose = [text for text in texts if " " in text or text[0].isupper()]
    if name.startswith(("image", "img")):
        texts = []
    return (prose or texts or [""])[-1]


# The readers of .txt, .md and .mdx files.


_WITHIN_A_PARAGRAPH = r"(?:[^<>{}\n]|\n(?![ \t]*\n)|\{(?:[^{}]|\{[^{}]*\})*\})*"

# What site generators add to Markdown, and the plain Markdown that it becomes.
_DIALECTS: _Rewrites = {
    r"^import\s[^\n]*?(?:\{[^{}]*\}\s*from\s*)?['\"];?[ \t]*$|^:{3,}\w*": "",
    r"^(?:!!!|\?\?\?\+?|===) (.*)((?:\n(?: {4}.*|[ \t]*$))*)": lambda box: (
        box[1].replace('"', "") + "\n" + textwrap.dedent(box[2])
    ),
    r"^((?:</?(?:br|hr|img|div|details)\b[^<>\n]*>|<summary>.*</summary>)+[ \t]*\n)(?=[^\s<])": r"\1\n",
}
_JSX: _Rewrites = {
    r"^export\s+(?:const|default|function)\b.*(?:\n.+)*|\{/\*[^{}]*\*/\}": "",
    rf"</?[A-Z][\w.]*(?:\s{_WITHIN_A_PARAGRAPH})?/?>": _attribute_labels,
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


def plain_markdown(text: str, place: str, more: _Rewrites | None = None) -> str:
    """Code and front matter stay as they are."""
    start = _front_matter_length(text)
    body = _rewritten(text[start:], _DIALECTS | (more or {}))
    body = _with_templates_rendered(body, has_front_matter=bool(start))
    return text[:start] + _with_notes_at_marks(body, place)
