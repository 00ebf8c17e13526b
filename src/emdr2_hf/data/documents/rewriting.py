"""Replacing patterns in Markdown, but not in its code."""

import re
from collections.abc import Callable

Replacement = str | Callable[[re.Match[str]], str]
Rules = dict[str, Replacement]

_FENCED = r"^[ \t]*(?P<fence>`{3,}|~{3,})[^`\n]*\n(?s:.*?)(?:^[ \t]*(?P=fence)|\Z)"
_SPAN = r"``[^`\n](?:[^`\n]|`(?!`))*``|`[^`\n]+`"
_TAGGED = r"<(?P<tag>pre|code)\b[^<>]*>(?s:(?!<(?P=tag)\b).)*?</(?P=tag)>"
_CODE = f"(?P<code>{_FENCED}|{_SPAN}|{_TAGGED})"


def rewritten(markdown: str, rules: Rules) -> str:
    """By one rule after the other."""
    for pattern, new in rules.items():
        markdown = _outside_code(pattern, new, markdown)
    return markdown


def _outside_code(pattern: str, new: Replacement, markdown: str) -> str:
    def replaced(found: re.Match[str]) -> str:
        if found["code"]:
            return found[0]
        return new(found) if callable(new) else found.expand(new)

    return re.sub(f"(?m){pattern}|{_CODE}", replaced, markdown)
