"""The cascade: which value of a CSS property holds for an element, on a wide screen."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import tinycss2
from selectolax.lexbor import LexborHTMLParser, SelectolaxError

Style = dict[str, str]

_PROPERTIES = re.compile(
    r"display|(content-)?visibility|opacity|color|font(-size)?|(max-)?(height|width)|overflow(-[xy])?|clip(-path)?|"
    r"position|left|top|text-indent|transform|transition.*|animation.*|.*background-clip|"
    r"text-decoration(-line)?|vertical-align|list-style(-type)?"
)
_SCREEN_WIDTH, _EM = 1280, 16  # pixels
_POINTED_AT = r":(?:hover|focus(?:-within|-visible)?|checked|target)\b|\[open\]|\[aria-expanded=\"?true\"?\]"
_OPEN_CLASS = r"\.(?:is-)?(?:active|open|expanded|selected)(?![\w-])"
_ANY_ELEMENT = ":nth-child(n)"


@dataclass(frozen=True)
class Rule:
    selector: str
    specificity: tuple[int, int, int]
    declarations: tuple[tuple[str, str, bool], ...]  # the property, its value, and whether it is important


_HIDDEN_ATTRIBUTE = Rule(
    "[hidden]:not([hidden=until-found i]), dialog:not([open])", (-1, 0, 0), (("display", "none", False),)
)


def sheets_of(page: LexborHTMLParser) -> list[str]:
    """The page's own style sheets that hold on a screen."""
    nodes = page.css("style:not(noscript *)")
    return [node.text() for node in nodes if holds_on_screen(node.attributes.get("media") or "all")]


def rules_of(sheets: Iterable[str]) -> list[Rule]:
    """The weakest first."""
    rules = [rule for sheet in sheets for rule in _parsed(sheet)]
    return sorted([_HIDDEN_ATTRIBUTE, *rules], key=lambda rule: rule.specificity)


def when_opened(rule: Rule) -> Rule:
    """The rule as it holds once a reader has pointed at, ticked or opened whatever it waits for."""
    if rule is _HIDDEN_ATTRIBUTE:
        return rule
    selector = re.sub(_POINTED_AT, _ANY_ELEMENT, rule.selector)
    selector = re.sub(rf"(\.[\w-]+){_OPEN_CLASS}", r"\1", selector)
    return replace(rule, selector=selector)


def computed(page: LexborHTMLParser, rules: list[Rule]) -> dict[int, Style]:
    """The elements' own styles, without inherited values, by their `mem_id`."""
    declared = defaultdict[int, list[tuple[str, str, bool]]](list)
    for rule in rules:
        try:
            nodes = page.css(rule.selector)
        except SelectolaxError:  # such as "p::before", which styles no element
            continue
        for node in nodes:
            declared[node.mem_id] += rule.declarations
    for node in page.css("[style]"):
        declared[node.mem_id] += _declarations(node.attributes["style"] or "")
    styles = {}
    for element, declarations in declared.items():
        important_last = sorted(declarations, key=lambda declaration: declaration[2])
        styles[element] = {name: value for name, value, _ in important_last}
    return styles


def holds_on_screen(media: str) -> bool:
    """Whether one of these media queries does."""
    for query in media.lower().split(","):
        words = query.strip().removeprefix("only ")
        conditions = re.split(r"\s+and\s*", words.removeprefix("not "))
        if all(map(_is_met, conditions)) != words.startswith("not "):
            return True
    return False


def _is_met(condition: str) -> bool:
    found = re.fullmatch(r"\(\s*(min-width\s*:|max-width\s*:|width\s*[<>]=?)\s*(\d+\.?\d*)(px|r?em)?\s*\)", condition)
    if not found:
        return condition in ("", "all", "screen")
    pixels = float(found[2]) * (_EM if found[3] in ("em", "rem") else 1)
    is_lower_bound = "min" in found[1] or ">" in found[1]
    return pixels <= _SCREEN_WIDTH if is_lower_bound else pixels >= _SCREEN_WIDTH


@functools.lru_cache(maxsize=8)  # a book's chapters share their sheets
def _parsed(sheet: str) -> list[Rule]:
    return list(_rules(tinycss2.parse_stylesheet(sheet, skip_comments=True)))


def _rules(nodes: list[Any]) -> Iterator[Rule]:
    for node in nodes:
        if node.type == "qualified-rule":
            declarations = _declarations(node.content)
            for selector in _selectors(node.prelude) if declarations else []:
                yield Rule(selector, _specificity(selector), declarations)
        elif node.type == "at-rule" and node.content and _applies(node):
            yield from _rules(tinycss2.parse_rule_list(node.content, skip_comments=True))


def _applies(group: Any) -> bool:
    condition = tinycss2.serialize(group.prelude).strip()
    if group.lower_at_keyword == "media":
        return holds_on_screen(condition)
    return group.lower_at_keyword in ("layer", "supports") and not condition.startswith("not ")


def _selectors(tokens: list[Any]) -> list[str]:
    groups: list[list[Any]] = [[]]
    for token in tokens:
        if token == ",":
            groups.append([])
        else:
            groups[-1].append(token)
    return [tinycss2.serialize(group).strip() for group in groups]


def _specificity(selector: str) -> tuple[int, int, int]:
    """The numbers of ids, of classes and their like, and of tag names."""
    plain = re.sub(r"\\.|:where\([^()]*\)|:(?:not|is|has)(?=\()", "", selector)
    plain = re.sub(r"\[[^]]*\]", "[]", plain)
    return plain.count("#"), len(re.findall(r"[.:[]", plain)), len(re.findall(r"(?:^|[\s>+~(])[A-Za-z]", plain))


def _declarations(block: str | list[Any]) -> tuple[tuple[str, str, bool], ...]:
    found = []
    for node in tinycss2.parse_blocks_contents(block, skip_comments=True):
        if node.type == "declaration" and _PROPERTIES.fullmatch(node.lower_name):
            found.append((node.lower_name, tinycss2.serialize(node.value).strip().lower(), node.important))
    return tuple(found)
