"""The styles of an OpenDocument text, and the numbers that they give to its lists and headings."""

from emdr2_hf.data import limits
from emdr2_hf.data.documents.numerals import numeral
from emdr2_hf.data.documents.office.elements import Element, attribute, descendants, find, find_all, integer, name_of

_LONGEST_AFFIX = 50


class Styles:
    def __init__(self, *roots: Element) -> None:
        """Where two parts use one name, the later holds."""
        self._styles: dict[tuple[str, str], Element] = {}
        self.lists: dict[str, Element] = {}
        self.outline = find(roots[0], "styles/outline-style")
        for root in roots:
            for style in descendants(root, "style", "list-style"):
                if name_of(style) == "style":
                    self._styles[attribute(style, "family"), attribute(style, "name")] = style
                else:
                    self.lists[attribute(style, "name")] = style

    def chain(self, element: Element, family: str) -> list[Element]:
        """The element's style, and those that it inherits from."""
        chain: list[Element] = []
        style = self._styles.get((family, attribute(element, "style-name")))
        while style is not None and len(chain) < limits.NESTING:
            chain.append(style)
            style = self._styles.get((family, attribute(style, "parent-style-name")))
        return chain

    def text_properties(self, element: Element, family: str) -> dict[str, str]:
        properties = {}
        for style in reversed(self.chain(element, family)):
            for given in find_all(style, "text-properties"):
                properties.update({key.rpartition("}")[2]: value for key, value in given.items()})
        return properties


class Count:
    """The numbers of one list, or of the headings. Levels begin at 1."""

    def __init__(self) -> None:
        self._numbers: dict[int, int] = {}

    def restart(self, level: int) -> None:
        self._numbers.pop(level, None)

    def next_label(self, style: Element | None, level: int, start: str) -> str:
        """Empty for a bullet. `start` is the number that the item asks for, if any."""
        levels = {integer(attribute(rules, "level")): rules for rules in find_all(style, "*")}
        firsts = {above: integer(attribute(levels.get(above), "start-value"), 1) for above in range(1, level + 1)}
        following = self._numbers[level] + 1 if level in self._numbers else firsts[level]
        self._numbers = {above: self._numbers.get(above, first) for above, first in firsts.items()}
        self._numbers[level] = integer(start, following)

        rules = levels.get(level)
        if not attribute(rules, "num-format"):
            return ""
        shown = list(self._numbers)[-max(integer(attribute(rules, "display-levels"), 1), 1) :]
        # A format is its first number, or several, as in "01, 02, 03, ...".
        formats = [attribute(levels.get(above), "num-format").partition(",")[0] for above in shown]
        numerals = [numeral(self._numbers[above], first) for above, first in zip(shown, formats, strict=True)]
        prefix, suffix = (attribute(rules, name)[:_LONGEST_AFFIX] for name in ("num-prefix", "num-suffix"))
        return (prefix + ".".join(filter(None, numerals)) + suffix).strip()
