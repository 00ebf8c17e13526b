"""The properties that Word's paragraphs and runs have, directly or through their styles."""

import re

from emdr2_hf.data import limits
from emdr2_hf.data.documents.office.elements import (
    Element,
    ancestor,
    attribute,
    find,
    find_all,
    is_on,
    is_true,
    name_of,
    value,
)


class Styles:
    def __init__(self, root: Element) -> None:
        self._by_id = {attribute(style, "styleId"): style for style in find_all(root, "style")}
        self._run_defaults = find_all(root, "docDefaults/rPrDefault/rPr")
        self._chains: dict[str, list[Element]] = {}
        self._default = ""
        for key, style in self._by_id.items():
            if attribute(style, "type") == "paragraph" and is_true(style, "default"):
                self._default = key

    def chain(self, key: str) -> list[Element]:
        """A style, and those that it is based on."""
        if key not in self._chains:
            chain: list[Element] = []
            style = self._by_id.get(key)
            while style is not None and style not in chain and len(chain) < limits.NESTING:
                chain.append(style)
                style = self._by_id.get(value(style, "basedOn"))
            self._chains[key] = chain
        return self._chains[key]

    def of_paragraph(self, paragraph: Element | None) -> list[Element]:
        return self.chain(value(paragraph, "pPr/pStyle", self._default))

    def name(self, paragraph: Element) -> str:
        """Of its style, in lower case. Word stores the names of its own styles in English."""
        key = value(paragraph, "pPr/pStyle")
        return value(self._by_id.get(key), "name", key).lower()

    def paragraph_value(self, paragraph: Element, path: str) -> str:
        values = (value(holder, f"pPr/{path}") for holder in [paragraph, *self.of_paragraph(paragraph)])
        return next(filter(None, values), "")

    def heading_level(self, paragraph: Element) -> int:
        """From 1, or 0 for other text."""
        named = re.fullmatch("heading ?([1-9])", self.name(paragraph))
        if named:
            return int(named[1])
        outline = self.paragraph_value(paragraph, "outlineLvl")
        return int(outline) + 1 if re.fullmatch("[0-8]", outline) else 0

    def hides_mark(self, paragraph: Element) -> bool:
        """The mark that ends a paragraph gives its format to the paragraph's number."""
        return any(is_on(self.run_properties(mark).get("vanish")) for mark in find_all(paragraph, "pPr"))

    def run_properties(self, run: Element) -> dict[str, Element]:
        """By name."""
        styles = [
            *self.chain(value(run, "rPr/rStyle")),
            *self.of_paragraph(ancestor(run, "p")),
            *self.chain(value(ancestor(run, "tbl"), "tblPr/tblStyle")),
        ]
        properties = {}
        for given in reversed([*(find(holder, "rPr") for holder in [run, *styles]), *self._run_defaults]):
            if given is not None:
                properties.update({name_of(child): child for child in given})
        return properties
