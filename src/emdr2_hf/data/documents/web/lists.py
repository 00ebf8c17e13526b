"""The numbers and letters that a browser puts before a list's items."""

import re

from selectolax.lexbor import LexborNode

from emdr2_hf.data.documents.numerals import numeral

LABEL = "data-shown-label"  # the attribute by which a reader that writes HTML says what stands before an <li>

_TYPES = ("1", "a", "A", "i", "I")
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
        if kind := _type(owner, "1" if owner.tag == "ol" else ""):
            _count(owner, items, kind)


def _count(owner: LexborNode, items: list[LexborNode], kind: str) -> None:
    is_reversed = "reversed" in owner.attributes
    number = _integer(owner, "start", len(items) if is_reversed else 1)
    for item in items:
        number = _integer(item, "value", number)
        if LABEL not in item.attributes:
            item.attrs[LABEL] = f"{_written(number, _type(item, kind))}."
        number += -1 if is_reversed else 1


def _type(node: LexborNode, default: str) -> str:
    given = node.attributes.get("type") or ""
    if given in _TYPES:
        return given
    classes = (node.attributes.get("class") or "").split()
    return next((_DOCUTILS_TYPES[name] for name in classes if name in _DOCUTILS_TYPES), default)


def _integer(node: LexborNode, attribute: str, default: int) -> int:
    found = re.match(r"\s*([-+]?[0-9]{1,9})", node.attributes.get(attribute) or "")
    return int(found[1]) if found else default


def _written(number: int, kind: str) -> str:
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
