"""A page with only what it shows, in the few tags that Markdown has a form for."""

import re
from collections.abc import Sequence

from selectolax.lexbor import LexborHTMLParser, LexborNode

from emdr2_hf.data.documents.web.styles import SHOWN_AS, apply_styles
from emdr2_hf.data.writing import TICKED, UNTICKED, numeral

# A form's fields as what they hold.


_NO_TEXT = ("password", "hidden", "file", "image", "submit", "reset", "button")
# By these, documentation sites switch between tabs and copy their code.
_SWITCHES = ".tabbed-set > input, .sd-tab-set > input, input.md-toggle, pre > input[type=checkbox], pre > button"


def _write_fields(content: LexborNode) -> None:
    for switch in content.css(_SWITCHES):
        switch.decompose()
    for tag, shown in (("input", _input_text), ("select", _selected_text), ("textarea", LexborNode.text)):
        for field in reversed(content.css(tag)):
            field.replace_with(f" {shown(field)} ")


def _input_text(field: LexborNode) -> str:
    attributes = field.attributes
    kind = (attributes.get("type") or "").strip().lower()
    if kind in ("checkbox", "radio"):
        return TICKED if "checked" in attributes else UNTICKED
    if kind in _NO_TEXT or "password" in (attributes.get("autocomplete") or "").lower():
        return ""
    return attributes.get("value") or ""


def _selected_text(field: LexborNode) -> str:
    """A drop-down shows the last option that is marked, or else its first."""
    chosen = field.css("option[selected]")
    if "multiple" not in field.attributes:
        chosen = chosen[-1:] or field.css("option:not([disabled])")[:1]
    return ", ".join(option.attributes.get("label") or option.text().strip() for option in chosen)


# MathML as one line, such as "1/2" or "x^(n+1)".


_SIGNS = {"msup": "^", "msub": "_", "msubsup": "_^", "mover": "^", "munder": "_", "munderover": "_^"}
_INVISIBLE_OPERATORS = dict.fromkeys(range(0x2061, 0x2065), " ")
_ONE_TERM = re.compile(r"[-\u2212]?(?:\d+(?:[.,]\d+)*|[^\W\d_]+|.?)|\([^()]*\)")


def _write_formulas(content: LexborNode) -> None:
    for drawn in reversed(content.css(".katex-mathml + .katex-html")):
        drawn.decompose()
    for formula in reversed(content.css(r"math, m\:math, mml\:math")):
        line = " ".join(_formula_line(formula).split())
        formula.replace_with(f" {line} " if _needs_gaps(formula) else line)


def _needs_gaps(formula: LexborNode) -> bool:
    before = formula.prev.text()[-1:] if formula.prev else ""
    after = formula.next.text()[:1] if formula.next else ""
    return before.isalnum() or after.isalnum() or formula.attributes.get("display") == "block"


def _formula_line(node: LexborNode) -> str:
    name = (node.tag or "").rpartition(":")[2]
    if name in ("annotation", "annotation-xml", "mphantom", "mspace"):
        return " "
    parts = [_formula_line(child) for child in node.iter() if child.is_element_node]
    if not parts:
        return node.text().strip().translate(_INVISIBLE_OPERATORS)
    if name in _SIGNS:
        scripts = [sign + as_one_term(part) for sign, part in zip(_SIGNS[name], parts[1:], strict=False)]
        return f"{as_one_term(parts[0])}{''.join(scripts)} "
    if name == "mfrac":
        has_no_bar = re.fullmatch(r"0[a-z]*", node.attributes.get("linethickness") or "")
        return f" {(' choose ' if has_no_bar else '/').join(map(as_one_term, parts))} "
    if name == "mfenced":
        return f"{node.attributes.get('open', '(') or ''}{', '.join(parts)}{node.attributes.get('close', ')') or ''}"
    return _joined_terms(name, parts)


def _joined_terms(name: str, parts: list[str]) -> str:
    if name == "msqrt":
        return f"√{as_one_term(_side_by_side(parts))} "
    if name == "mroot":
        return f"{as_one_term(parts[0])}^(1/{as_one_term(parts[-1])})"
    if name in ("semantics", "maction"):
        return parts[0]
    separator = {"mtable": "; ", "mtr": ", ", "mlabeledtr": ", ", "mmultiscripts": " "}.get(name)
    return separator.join(part.strip() for part in parts) if separator else _side_by_side(parts)


def _side_by_side(parts: list[str]) -> str:
    """With a gap where two numbers meet."""
    line = ""
    for part in parts:
        if line[-1:].isdigit() and part[:1].isdigit():
            line += " "
        elif re.match(r"[-+\u2212=<>),]", part):
            line = line.rstrip()
        line += part.lstrip() if re.search(r"[-+\u2212=<>(]$", line[-1:]) else part
    return line


def as_one_term(line: str) -> str:
    """In brackets, if it is more than one number or name."""
    line = line.strip()
    return line if _ONE_TERM.fullmatch(line) else f"({line})"


# The numbers and letters that a browser puts before a list's items.


ITEM_LABEL_ATTRIBUTE = (
    "data-shown-label"  # the attribute by which a reader that writes HTML says what stands before an <li>
)

_LIST_TYPES = ("1", "a", "A", "i", "I")
_DOCUTILS_TYPES = {"loweralpha": "a", "upperalpha": "A", "lowerroman": "i", "upperroman": "I"}


def label_items(content: LexborNode) -> None:
    owned: dict[int, tuple[LexborNode, list[LexborNode]]] = {}
    for item in content.css("li"):
        owner = item.parent
        while owner and owner.tag not in ("ol", "ul", "menu"):
            owner = owner.parent
        if owner:
            owned.setdefault(owner.mem_id, (owner, []))[1].append(item)
    for owner, items in owned.values():
        kind = _list_type(owner, "1" if owner.tag == "ol" else "")
        if kind:
            _number_items(owner, items, kind)


def _number_items(owner: LexborNode, items: list[LexborNode], kind: str) -> None:
    is_reversed = "reversed" in owner.attributes
    number = _integer(owner, "start", len(items) if is_reversed else 1)
    for item in items:
        number = _integer(item, "value", number)
        if ITEM_LABEL_ATTRIBUTE not in item.attributes:
            item.attrs[ITEM_LABEL_ATTRIBUTE] = f"{_item_numeral(number, _list_type(item, kind))}."
        number += -1 if is_reversed else 1


def _list_type(node: LexborNode, default: str) -> str:
    given = node.attributes.get("type") or ""
    if given in _LIST_TYPES:
        return given
    classes = (node.attributes.get("class") or "").split()
    return next((_DOCUTILS_TYPES[name] for name in classes if name in _DOCUTILS_TYPES), default)


def _integer(node: LexborNode, attribute: str, default: int) -> int:
    found = re.match(r"\s*([-+]?[0-9]{1,9})", node.attributes.get(attribute) or "")
    return int(found[1]) if found else default


def _item_numeral(number: int, kind: str) -> str:
    """After z, a browser counts aa, ab, where Word counts aa, bb."""
    if kind not in "aA" or number < 1:
        return numeral(number, kind)
    return _alphabetic(number).upper() if kind == "A" else _alphabetic(number)


def _alphabetic(number: int) -> str:
    letters = ""
    while number:
        number, place = divmod(number - 1, 26)
        letters = chr(ord("a") + place) + letters
    return letters


# The steps over a whole page.


_NEVER_SHOWN = "script, style, template, noscript, noembed, noframes, datalist, rp, title, video, audio"
_AROUND_THE_CONTENT = (
    "nav, [role=navigation], [role=contentinfo], [role=search], footer:not(blockquote *, article *, section *), "
    "header:not(main *, article *, section *, :has(h2, h3)), .sidebar:not(main *), "
    ".linenos, .headerlink, .footer, #footer, .navbar, .breadcrumb, .breadcrumbs"
)
_EMBEDDED = "iframe, frame, embed:not(object *), object, svg:has(text)"
_ONLY_TYPE = "font, span, b, strong, i, em, u, big, small, tt, nobr, mark"


def remove_surroundings(page: LexborHTMLParser) -> None:
    """A site's menus, header and footer."""
    for node in reversed(page.css(_AROUND_THE_CONTENT)):
        if node.tag != "body" and not node.css_first("main, [role=main], h1"):
            node.decompose()


def remove_unseen(page: LexborHTMLParser, sheets: Sequence[str] = ()) -> None:
    apply_styles(page, sheets)
    _remove(page, _NEVER_SHOWN)


def simplify(content: LexborNode) -> int:
    """Returns the number of frames, drawings and the like whose text cannot be read."""
    unread = len(content.css(_EMBEDDED))
    _remove(content, "iframe, svg")
    _write_fields(content)
    _write_formulas(content)
    _write_ruby(content)
    label_items(content)
    _unwrap_type(content)
    return unread


def _remove(content: LexborHTMLParser | LexborNode, selector: str) -> None:
    for node in reversed(content.css(selector)):
        node.decompose()


def _write_ruby(content: LexborNode) -> None:
    """The reading follows the whole word, so that a search finds either."""
    for ruby in reversed(content.css("ruby")):
        readings = ruby.css("rt")
        said = "".join(reading.text() for reading in readings).strip()
        for reading in reversed(readings):
            reading.decompose()
        if said:
            ruby.insert_after(f"({said})")


def _unwrap_type(content: LexborNode) -> None:
    """Old pages open such tags by the hundred and close none, which is no real nesting."""
    for node in content.css(f":is({_ONLY_TYPE}):not([{SHOWN_AS}], [role=main])"):
        node.unwrap(delete_empty=True)
