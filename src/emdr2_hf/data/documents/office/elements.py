"""Finding and changing XML elements. A path names elements without a namespace, as in "pPr/numPr"."""

import re
from functools import cache
from typing import Any, TypeAlias

Element: TypeAlias = Any  # lxml's, which has no annotations

_NAMESPACES = {
    "w": "http://schemas.openxmlformats.org/wordprocessingml/2006/main",
    "r": "http://schemas.openxmlformats.org/officeDocument/2006/relationships",
}


def qualified(name: str) -> str:
    """A name such as "w:p", with its namespace in full."""
    prefix, _, local = name.partition(":")
    return f"{{{_NAMESPACES[prefix]}}}{local}"


def name_of(element: Element) -> str:
    return str(element.tag).rpartition("}")[2]


def find(element: Element | None, path: str) -> Element | None:
    return None if element is None else element.find(_in_any_namespace(path))


def find_all(element: Element | None, path: str) -> list[Element]:
    return [] if element is None else element.findall(_in_any_namespace(path))


def descendants(element: Element, *names: str) -> list[Element]:
    """In the order of the document."""
    return list(element.iterdescendants(*map(_in_any_namespace, names)))


def ancestor(element: Element, name: str) -> Element | None:
    return next(element.iterancestors(_in_any_namespace(name)), None)


def attribute(element: Element | None, name: str, default: str = "") -> str:
    """In whichever namespace."""
    pairs = [] if element is None else element.items()
    return next((given for key, given in pairs if key.rpartition("}")[2] == name), default)


def value(element: Element | None, path: str, default: str = "") -> str:
    """Office states most properties in an attribute `val`."""
    return attribute(find(element, path), "val", default)


def is_on(element: Element | None) -> bool:
    """A property such as <w:vanish/> holds unless its value denies it."""
    return element is not None and attribute(element, "val") not in ("0", "false", "off")


def is_true(element: Element | None, name: str) -> bool:
    return attribute(element, name) in ("1", "true")


def integer(text: str, default: int = 0) -> int:
    return int(text) if re.fullmatch("-?[0-9]{1,18}", text) else default


def replace(element: Element, others: list[Element]) -> None:
    for other in others:
        element.addprevious(other)
    remove(element)


def remove(element: Element) -> None:
    element.getparent().remove(element)


def choose_alternatives(root: Element) -> None:
    """Office stores newer content twice. The form for older programs is often only a picture of it."""
    for alternatives in reversed(descendants(root, "AlternateContent")):
        chosen = find(alternatives, "Choice")
        fallback = find(alternatives, "Fallback")
        if chosen is None or (fallback is not None and not descendants(chosen, "graphicData", "txBody", "oMath")):
            chosen = fallback
        replace(alternatives, find_all(chosen, "*"))


@cache
def _in_any_namespace(path: str) -> str:
    return re.sub(r"[A-Za-z][\w-]*", r"{*}\g<0>", path)
