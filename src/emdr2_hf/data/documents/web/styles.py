"""What CSS does to a page's text."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tinycss2
from selectolax.lexbor import LexborHTMLParser, LexborNode, SelectolaxError

# The cascade: which value of a CSS property holds for an element, on a wide screen.


_Style = dict[str, str]

_PROPERTIES = re.compile(
    r"display|(content-)?visibility|opacity|color|font(-size)?|(max-)?(height|width)|overflow(-[xy])?|clip(-path)?|"
    r"position|left|top|text-indent|transform|transition.*|animation.*|.*background-clip|"
    r"text-decoration(-line)?|vertical-align|list-style(-type)?"
)
_SCREEN_WIDTH = 1280  # pixels
_EM = 16  # pixels
_POINTED_AT = r":(?:hover|focus(?:-within|-visible)?|checked|target)\b|\[open\]|\[aria-expanded=\"?true\"?\]"
_OPEN_CLASS = r"\.(?:is-)?(?:active|open|expanded|selected)(?![\w-])"
_ANY_ELEMENT = ":nth-child(n)"


@dataclass(frozen=True)
class _CssRule:
    selector: str
    specificity: tuple[int, int, int]
    declarations: tuple[tuple[str, str, bool], ...]  # the property, its value, and whether it is important


_HIDDEN_ATTRIBUTE = _CssRule(
    "[hidden]:not([hidden=until-found i]), dialog:not([open])", (-1, 0, 0), (("display", "none", False),)
)


def sheets_of(page: LexborHTMLParser) -> list[str]:
    """The page's own style sheets that hold on a screen."""
    nodes = page.css("style:not(noscript *)")
    return [node.text() for node in nodes if holds_on_screen(node.attributes.get("media") or "all")]


def _rules_of(sheets: Iterable[str]) -> list[_CssRule]:
    """The weakest first."""
    rules = [rule for sheet in sheets for rule in _parsed_sheet(sheet)]
    return sorted([_HIDDEN_ATTRIBUTE, *rules], key=lambda rule: rule.specificity)


def _when_opened(rule: _CssRule) -> _CssRule:
    """The rule as it holds once a reader has pointed at, ticked or opened whatever it waits for."""
    if rule is _HIDDEN_ATTRIBUTE:
        return rule
    selector = re.sub(_POINTED_AT, _ANY_ELEMENT, rule.selector)
    selector = re.sub(rf"(\.[\w-]+){_OPEN_CLASS}", r"\1", selector)
    return replace(rule, selector=selector)


def _computed_styles(page: LexborHTMLParser, rules: list[_CssRule]) -> dict[int, _Style]:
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
def _parsed_sheet(sheet: str) -> list[_CssRule]:
    return list(_rules_in(tinycss2.parse_stylesheet(sheet, skip_comments=True)))


def _rules_in(nodes: list[Any]) -> Iterator[_CssRule]:
    for node in nodes:
        if node.type == "qualified-rule":
            declarations = _declarations(node.content)
            if declarations:
                for selector in _selectors(node.prelude):
                    yield _CssRule(selector, _specificity(selector), declarations)
        elif node.type == "at-rule" and node.content and _applies(node):
            yield from _rules_in(tinycss2.parse_rule_list(node.content, skip_comments=True))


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


# What styles do to a page's text: they hide it, strike it out, raise it or set it apart.


SHOWN_AS = "data-shown-as"  # the attribute that names the tag, such as "del", which an element looks like

_ZERO = re.compile(r"0*\.?0+[a-z%]*")
_FAR_AWAY = re.compile(r"-(?:\d{4,}|999)[.\d]*[a-z]+|-\d{3,}r?em")
_CLIPPED = re.compile(r"rect\((?:[01](?:px)?[, ]*){4}\)|inset\((?:50|100)%\)")
_APART = ("block", "flex", "grid", "list-item", "table", "table-row", "table-cell")
_DRAWN_WHOLE = ("img", "input", "select", "textarea", "math")
# A page that is hidden as a whole waits for its script. KaTeX draws a formula, and hides the form that can be read.
_ALWAYS_READ = "html, body, .katex-mathml"
_PANELS = (
    "[role=tabpanel], [aria-expanded] + *, :has(> [aria-expanded]:only-child) + *, "
    "button.accordion + *, button.collapsible + *"
)
_PANEL_CLASS = re.compile(
    r"(?i)(?:(?<![a-z])(?:tabs?[-_]*(?:panel?|content|item)|tabbed-block|collaps(?:e|ed|ible)|accordion)"
    r"(?:[-_]*(?:content|body|panel))?|(?<!\S)tab)(?!\S)"
)
_TABS = "a[role=tab], a[data-toggle], a[data-bs-toggle], :is([role=tablist], .tabs, .nav-tabs) a"
_OPENERS = ("aria-controls", "data-target", "data-bs-target", "popovertarget", "commandfor", "onclick")


def apply_styles(page: LexborHTMLParser, sheets: Sequence[str] = ()) -> None:
    """Remove what is hidden, and turn the other styles into attributes. `sheets` hold beside the page's own."""
    rules = _rules_of([*sheets, *sheets_of(page)])
    at_first = _computed_styles(page, rules)
    if not at_first:
        return
    opened_rules = [_when_opened(rule) for rule in rules]
    opened = at_first if opened_rules == rules else _computed_styles(page, opened_rules)
    readable = _readable(page)
    hidden = _hidden(page, at_first, readable)
    if opened is not at_first:
        hidden &= _hidden(page, opened, readable)
    code = {node.mem_id for node in page.css("pre, pre *")}
    for node in reversed(_nodes(page)):
        style = at_first.get(node.mem_id)
        if node.mem_id in hidden:
            _remove(node, style or {})
        elif style is not None:
            _mark(node, style)
            if node.mem_id not in code:
                _set_apart(node, style)


def _nodes(page: LexborHTMLParser) -> list[LexborNode]:
    """Each before its children."""
    return list(page.root.traverse(include_text=True)) if page.root else []


def _readable(page: LexborHTMLParser) -> set[int]:
    """The elements that are read though they may start out hidden: above all, those that a reader can open."""
    names = {(tab.attributes.get("href") or "").removeprefix("#") for tab in page.css(_TABS)}
    for attribute in _OPENERS:
        for opener in page.css(f"[{attribute}]"):
            value = opener.attributes[attribute] or ""
            names.update(re.findall(r"['\"]#?([\w-]+)['\"]" if attribute == "onclick" else r"[^\s#]+", value))
    nodes = page.css(f"{_ALWAYS_READ}, {_PANELS}")
    around_main = page.css_first("main:not([hidden])")
    while around_main:
        nodes.append(around_main)
        around_main = around_main.parent
    nodes += [node for node in page.css("[id]") if node.id and node.id in names]
    nodes += [node for node in page.css("[class]") if _PANEL_CLASS.search(node.attributes["class"] or "")]
    return {node.mem_id for node in nodes}


def _hidden(page: LexborHTMLParser, own_styles: dict[int, _Style], readable: set[int]) -> set[int]:
    gone: set[int] = set()
    blanked: dict[int, frozenset[str]] = {}  # the inherited properties by which an element's text is not drawn
    for node in _nodes(page):
        key = node.mem_id
        parent = node.parent.mem_id if node.parent else 0
        style = {} if key in readable else own_styles.get(key, {})
        if parent in gone or (style and _hides_all(node, style)):
            gone.add(key)
        elif style or parent in blanked:
            causes = _blanking(node, style, blanked.get(parent, frozenset()))
            if causes and (node.tag in _DRAWN_WHOLE or not node.is_element_node):
                gone.add(key)
            elif causes:
                blanked[key] = causes
    return gone


def _hides_all(node: LexborNode, style: _Style) -> bool:
    """Whether nothing within the element can be seen."""
    if style.get("display") == "none" or style.get("content-visibility") == "hidden":
        return True
    fades_in = any(name.startswith(("transition", "animation")) for name in style)
    if fades_in or node.tag == "input":  # a check box is often drawn by its label instead
        return False
    is_cut = "hidden" in (style.get("overflow"), style.get("overflow-x"), style.get("overflow-y"))
    has_no_room = any(_ZERO.fullmatch(style.get(name, "")) for name in ("height", "max-height", "width", "max-width"))
    offsets = ("text-indent",) if style.get("position", "static") == "static" else ("text-indent", "left", "top")
    return bool(
        (is_cut and has_no_room)
        or _ZERO.fullmatch(style.get("opacity", ""))
        or style.get("transform") == "scale(0)"
        or any(_FAR_AWAY.fullmatch(style.get(name, "")) for name in offsets)
        or any(_CLIPPED.fullmatch(style.get(name, "")) for name in ("clip", "clip-path"))
    )


def _blanking(node: LexborNode, style: _Style, inherited: frozenset[str]) -> frozenset[str]:
    causes = set(inherited)
    if "font" in style or (node.is_element_node and "class" in node.attributes):
        causes.discard("font-size")  # layouts set it to 0, and back in a sheet that may be elsewhere
    is_painted = any(name.endswith("background-clip") for name in style)
    blanks = {
        "visibility": style.get("visibility") in ("hidden", "collapse"),
        "font-size": bool(_ZERO.fullmatch(style.get("font-size", ""))),
        "color": style.get("color") == "transparent" and not is_painted,
    }
    for name, is_blank in blanks.items():
        if is_blank:
            causes.add(name)
        elif style.get(name, "inherit") != "inherit":
            causes.discard(name)
    return frozenset(causes)


def _remove(node: LexborNode, style: _Style) -> None:
    """What is merely not drawn keeps its room: a text leaves a gap, and a cell or an item stays empty."""
    if style.get("display") == "none":
        node.decompose()
    elif node.tag not in ("td", "th", "li"):
        node.replace_with(" ")


def _mark(node: LexborNode, style: _Style) -> None:
    """The attributes that were obeyed go, since a part of the page may be read again without the rest."""
    if "line-through" in style.get("text-decoration", "") + style.get("text-decoration-line", ""):
        node.attrs[SHOWN_AS] = "del"
    elif style.get("vertical-align") in ("super", "sub") and node.tag in ("span", "font", "a", "small", "i", "b"):
        node.attrs[SHOWN_AS] = style["vertical-align"][:3]
    elif node.tag == "span" and "font-size" in style and re.fullmatch(r"-0?\.[3-9]\d*em", style.get("top", "")):
        node.attrs[SHOWN_AS] = "sup"  # as in LibreOffice's books
    counter = style.get("list-style-type") or style.get("list-style", "")
    found = re.search(r"(lower|upper)-(alpha|latin|roman)|decimal", counter)
    if found and node.tag in ("ol", "ul", "li"):
        letter = {"roman": "i", None: "1"}.get(found[2], "a")
        node.attrs["type"] = letter.upper() if found[1] == "upper" else letter
    for name in ("style", "hidden"):
        if name in node.attributes:
            del node.attrs[name]


def _set_apart(node: LexborNode, style: _Style) -> None:
    """The words of two boxes do not run together."""
    display = style.get("display", "")
    boxes = list(node.iter()) if display.endswith(("flex", "grid")) else []
    if display in _APART and node.tag != "html":
        boxes.append(node)
    for box in boxes:
        box.insert_before(" ")
        box.insert_after(" ")
