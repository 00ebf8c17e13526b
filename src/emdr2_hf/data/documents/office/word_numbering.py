"""The numbers that Word shows before paragraphs. The file holds only the rules for counting them."""

import re
from collections import defaultdict

from emdr2_hf.data.documents.numerals import numeral
from emdr2_hf.data.documents.office.elements import Element, attribute, find, find_all, integer, is_on, value
from emdr2_hf.data.documents.office.word_styles import Styles
from emdr2_hf.data.documents.writing import TICKED, UNTICKED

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
            restart = value(overrides.get(above), "startOverride")
            start = integer(restart or value(levels.get(above), "start"))
            if above not in counts or (restart and (key, above) not in self._begun):
                counts[above] = start
            elif above == level:
                counts[above] += 1
            self._begun.add((key, above))
        for below in [other for other in counts if other > level]:
            if level < integer(value(levels.get(below), "lvlRestart"), below):
                del counts[below]

        if value(levels[level], "numFmt") == "bullet":
            return level, _CHECK_BOXES.get(value(levels[level], "lvlText"), "")
        label = _label(levels, level, counts)
        return (level, label) if label else (None, "")

    def _definition(self, key: str) -> Element | None:
        """One may stand for a list style, whose own list has the real one."""
        definition = self._definitions.get(value(self._lists.get(key), "abstractNumId"))
        for style in self._styles.chain(value(definition, "numStyleLink"))[:1]:
            linked = self._lists.get(value(style, "pPr/numPr/numId"))
            return self._definitions.get(value(linked, "abstractNumId"))
        return definition

    def _level(self, paragraph: Element, levels: dict[int, Element]) -> int:
        """The paragraph's own, or the level that is tied to its style, or the one that its style states."""
        tied = {value(rules, "pStyle"): level for level, rules in levels.items()}
        for holder in [paragraph, *self._styles.of_paragraph(paragraph)]:
            if holder is not paragraph and attribute(holder, "styleId") in tied:
                return tied[attribute(holder, "styleId")]
            if value(holder, "pPr/numPr/ilvl"):
                return integer(value(holder, "pPr/numPr/ilvl"))
        return 0


def _by_level(elements: list[Element]) -> dict[int, Element]:
    return {integer(attribute(element, "ilvl")) % 9: element for element in elements}


def _label(levels: dict[int, Element], level: int, counts: dict[int, int]) -> str:
    """In a pattern such as "%1.%2", each digit stands for the count of that level."""
    only_digits = is_on(find(levels[level], "isLgl"))

    def shown(found: re.Match[str]) -> str:
        wanted = int(found[1]) - 1
        first = _FIRST_NUMBERS.get(value(levels.get(wanted), "numFmt"), "1")
        if wanted not in counts:
            return ""
        return numeral(counts[wanted], "1" if only_digits and first != "01" else first)

    return re.sub("%([1-9])", shown, value(levels[level], "lvlText")[:_LONGEST_PATTERN]).strip()
