"""The styles and the numbering of a Word document."""

import re
from collections import defaultdict

from emdr2_hf.data.documents.office.package import (
    Element,
    ancestor,
    attribute,
    find,
    find_all,
    integer,
    is_on,
    is_true,
    name_of,
    property_value,
)
from emdr2_hf.data.text_files import NESTING
from emdr2_hf.data.writing import TICKED, UNTICKED, numeral

# The properties that Word's paragraphs and runs have, directly or through their styles.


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
            while style is not None and style not in chain and len(chain) < NESTING:
                chain.append(style)
                style = self._by_id.get(property_value(style, "basedOn"))
            self._chains[key] = chain
        return self._chains[key]

    def of_paragraph(self, paragraph: Element | None) -> list[Element]:
        return self.chain(property_value(paragraph, "pPr/pStyle", self._default))

    def name(self, paragraph: Element) -> str:
        """Of its style, in lower case. Word stores the names of its own styles in English."""
        key = property_value(paragraph, "pPr/pStyle")
        return property_value(self._by_id.get(key), "name", key).lower()

    def paragraph_value(self, paragraph: Element, path: str) -> str:
        values = (property_value(holder, f"pPr/{path}") for holder in [paragraph, *self.of_paragraph(paragraph)])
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
            *self.chain(property_value(run, "rPr/rStyle")),
            *self.of_paragraph(ancestor(run, "p")),
            *self.chain(property_value(ancestor(run, "tbl"), "tblPr/tblStyle")),
        ]
        properties = {}
        for given in reversed([*(find(holder, "rPr") for holder in [run, *styles]), *self._run_defaults]):
            if given is not None:
                properties.update({name_of(child): child for child in given})
        return properties


# The numbers that Word shows before paragraphs. The file holds only the rules for counting them.


_LONGEST_PATTERN = 100
_CHECK_BOXES = {"☐": UNTICKED, "☑": TICKED, "☒": TICKED}  # as bullets
_FIRST_NUMBERS = {
    "none": "",
    "bullet": "",
    "decimalZero": "01",
    "ordinal": "1st",
    "ordinalText": "1st",
    "lowerLetter": "a",
    "upperLetter": "A",
    "lowerRoman": "i",
    "upperRoman": "I",
    "russianLower": "\N{CYRILLIC SMALL LETTER A}",
    "russianUpper": "\N{CYRILLIC CAPITAL LETTER A}",
    "decimalEnclosedCircle": "①",
    "decimalEnclosedCircleChinese": "①",
    "chineseCounting": "一",
    "chineseCountingThousand": "一",
    "japaneseCounting": "一",
    "taiwaneseCountingThousand": "一",
}


class Numbering:
    """A paragraph names a list, and a list names a definition. Lists of one definition share their count."""

    def __init__(self, root: Element, styles: Styles) -> None:
        self._styles = styles
        self._lists = {attribute(one, "numId"): one for one in find_all(root, "num")}
        self._definitions = {attribute(one, "abstractNumId"): one for one in find_all(root, "abstractNum")}
        self._counts: dict[Element, dict[int, int]] = defaultdict(dict)
        self._begun: set[tuple[str, int]] = set()

    def count(self, paragraph: Element) -> tuple[int | None, str]:
        """The level and the label of the next paragraph. A bullet has no label, and plain text has no level."""
        key = self._styles.paragraph_value(paragraph, "numPr/numId")
        definition = self._definition(key)
        if definition is None:
            return None, ""
        overrides = _by_level(find_all(self._lists[key], "lvlOverride"))
        levels = _by_level(find_all(definition, "lvl") + find_all(self._lists[key], "lvlOverride/lvl"))
        level = self._level(paragraph, levels)
        if level not in levels:
            return None, ""

        counts = self._counts[definition]
        for above in range(level + 1):
            restart = property_value(overrides.get(above), "startOverride")
            start = integer(restart or property_value(levels.get(above), "start"))
            if above not in counts or (restart and (key, above) not in self._begun):
                counts[above] = start
            elif above == level:
                counts[above] += 1
            self._begun.add((key, above))
        for below in [other for other in counts if other > level]:
            if level < integer(property_value(levels.get(below), "lvlRestart"), below):
                del counts[below]

        if property_value(levels[level], "numFmt") == "bullet":
            return level, _CHECK_BOXES.get(property_value(levels[level], "lvlText"), "")
        label = _label(levels, level, counts)
        return (level, label) if label else (None, "")

    def _definition(self, key: str) -> Element | None:
        """One may stand for a list style, whose own list has the real one."""
        definition = self._definitions.get(property_value(self._lists.get(key), "abstractNumId"))
        for style in self._styles.chain(property_value(definition, "numStyleLink"))[:1]:
            linked = self._lists.get(property_value(style, "pPr/numPr/numId"))
            return self._definitions.get(property_value(linked, "abstractNumId"))
        return definition

    def _level(self, paragraph: Element, levels: dict[int, Element]) -> int:
        """The paragraph's own, or the level that is tied to its style, or the one that its style states."""
        tied = {property_value(rules, "pStyle"): level for level, rules in levels.items()}
        for holder in [paragraph, *self._styles.of_paragraph(paragraph)]:
            if holder is not paragraph and attribute(holder, "styleId") in tied:
                return tied[attribute(holder, "styleId")]
            if property_value(holder, "pPr/numPr/ilvl"):
                return integer(property_value(holder, "pPr/numPr/ilvl"))
        return 0


def _by_level(elements: list[Element]) -> dict[int, Element]:
    return {integer(attribute(element, "ilvl")) % 9: element for element in elements}


def _label(levels: dict[int, Element], level: int, counts: dict[int, int]) -> str:
    """In a pattern such as "%1.%2", each digit stands for the count of that level."""
    only_digits = is_on(find(levels[level], "isLgl"))

    def shown(found: re.Match[str]) -> str:
        wanted = int(found[1]) - 1
        first = _FIRST_NUMBERS.get(property_value(levels.get(wanted), "numFmt"), "1")
        if wanted not in counts:
            return ""
        return numeral(counts[wanted], "1" if only_digits and first != "01" else first)

    return re.sub("%([1-9])", shown, property_value(levels[level], "lvlText")[:_LONGEST_PATTERN]).strip()
