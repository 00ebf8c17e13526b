"""The tags of Liquid, Jinja and Hugo in Markdown, as the words that they show."""

import functools
import re

from emdr2_hf.data.documents import addresses
from emdr2_hf.data.documents.rewriting import Rules, rewritten
from emdr2_hf.data.documents.syntax import indented_code

# The languages' own tags. Any other was made for the site, and shows its arguments.
_KEYWORD = re.compile(
    r"(?:end)?(?:if|elif|elsif|else|unless|case|when|for|empty|break|continue|cycle|tablerow|assign|capture|set|with|"
    r"increment|decrement|include\w*|render|extends|layout|block|macro|call|import|from|filter|load|url|static|"
    r"csrf_token|autoescape|liquid|echo|raw|verbatim|comment|highlight)"
)
_INSIDE = r"(?:[^{}\n]|\n(?![ \t]*\n)|\{\{[^{}\n]*\}\})*?"
_TAG = rf"(?:\{{%-?|\{{\{{[<%])\s*(?P<name>/?[\w.-]*+)(?P<arguments>{_INSIDE})(?:-?%\}}\}}?|>\}}\}})"
_ADDRESS = rf"[^()\s{{}}]*+(?:(?:{addresses.TEMPLATE_TAG})[^()\s{{}}]*+)+"
_COMMENT = r"\{%-? *comment *-?%\}(?s:.*?)"
_RAW = r"\{%-? *(?:raw|verbatim) *-?%\}(?P<raw>(?s:.*?))(?:\{%-? *end(?:raw|verbatim) *-?%\}|\Z)"
_QUOTED = re.compile(r"(?s)(?P<named>[=:] ?)?([\"'])(?P<text>.*?)\2")
_SHIELD = "\0"  # after an opening brace, it keeps a tag from being read as one


def rendered(markdown: str, has_front_matter: bool) -> str:
    """A file without front matter may be about templates, so the languages' own tags stay in it."""
    if not re.search(r"\{[{%:]", markdown):
        return markdown
    first: Rules = {_RAW: lambda found: _raw(found, has_front_matter)}
    first[_COMMENT + r"(?:\{%-? *endcomment *-?%\}|(?P<open>\Z))"] = lambda found: _comment(found, has_front_matter)
    if has_front_matter:
        first[r"\{%-? *highlight[^\n{}]*%\}((?s:.*?))(?:\{%-? *endhighlight *-?%\}|\Z)"] = r"\n```\n\1\n```\n"
    markdown = _with_indented_code_shielded(rewritten(markdown, first))
    closed = set(re.findall(r"(?:\{%-?\s*end|\{\{[<%]\s*/)([\w.-]+)", markdown))
    then: Rules = {
        rf"(?<=\]\(){_ADDRESS}(?=\)|\s+[\"'])": lambda found: _destination(found[0]),
        rf"^( {{0,3}}\[[^]^\n]+\]:)[ \t]*({_ADDRESS})": lambda found: f"{found[1]} {_destination(found[2])}",
        rf"(?<=href=[\"'])[^\s\"'{{}}]*+(?:{addresses.TEMPLATE_TAG})": lambda found: _href(found[0]),
        _TAG: functools.partial(_shown, closed=closed, keeps_keywords=not has_front_matter),
    }
    if has_front_matter:
        then[r"\{:[^\n{}]*\}"] = labels
    return rewritten(markdown, then).replace("{" + _SHIELD, "{")


def labels(found: re.Match[str]) -> str:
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
    for first, end in indented_code(markdown):
        lines[first:end] = map(_shielded, lines[first:end])
    return "\n".join(lines)


def _destination(address: str) -> str:
    address = addresses.without_tags(address)
    return address if re.fullmatch(r"[^\s()]+", address) else f"<{address}>"


def _href(start: str) -> str:
    """Up to its first tag, whose quotation marks would end the attribute. A variable is dealt with later."""
    return addresses.without_tags(start) or start


def _shown(tag: re.Match[str], closed: set[str], keeps_keywords: bool) -> str:
    name, arguments = tag["name"], tag["arguments"]
    if not name.strip(".") or _KEYWORD.fullmatch(name):
        return tag[0] if keeps_keywords else labels(tag)
    if named := labels(tag):
        return named if name in closed else named.replace("\n\n", " ").strip()
    texts = [found["text"] for found in _QUOTED.finditer(arguments) if not found["named"]]
    if not texts and name not in closed and re.fullmatch(r"[\w\s#@-]+", arguments):
        return " ".join(arguments.split())
    return _words(name, texts)


def _words(name: str, texts: list[str]) -> str:
    """Of a tag's texts, the last that reads like prose, or else the last that is no path."""
    texts = [text for text in texts if text and not re.fullmatch(r"(?!https?:)\S*(?:/\S*|\.[a-z]\w{1,3})", text)]
    prose = [text for text in texts if " " in text or text[0].isupper()]
    if name.startswith(("image", "img")):
        texts = []
    return (prose or texts or [""])[-1]
