"""Answers whose point is a number. Shared words cannot tell "240" from "hours" when the gold answer is "240 hours"."""

import re
from dataclasses import dataclass

from emdr2_hf.metrics.text import normal_words

_LONGEST = 8  # words. In a longer gold answer, a number may be beside the point.
_SPELLED = "zero one two three four five six seven eight nine ten eleven twelve"
_DIGITS = {word: str(value) for value, word in enumerate(_SPELLED.split())}
_QUANTITY = re.compile(
    rf"""
    (?P<number> (?:(?<!\w)-)? \d+ (?:[.,]\d+)* | \b (?:{"|".join(_DIGITS)}) \b )
    (?: \s+ (?P<scale> hundred | thousand | million | billion ) \b )?
    (?= [\s-]* (?P<unit> [a-z]* ) )
    """,
    re.VERBOSE,
)
_THOUSANDS_COMMA = re.compile(r",(?=\d{3}\b)")


@dataclass(frozen=True)
class _Quantities:
    """A text's numbers, each with the word that follows it, if any; and all its words. None has a plural s."""

    units: dict[str, str]
    words: set[str]

    @classmethod
    def of(cls, text: str) -> "_Quantities":
        units = {}
        for found in _QUANTITY.finditer(text.lower()):
            digits = _THOUSANDS_COMMA.sub("", _DIGITS.get(found["number"], found["number"]))
            units[digits + (found["scale"] or "")] = found["unit"].removesuffix("s")
        words = {word.removesuffix("s") for word in re.findall("[a-z]+", text.lower())}
        return cls(units, words)

    def has_other_unit(self, number: str, other: "_Quantities") -> bool:
        return bool(self.units[number]) and self.units[number] not in other.words


def misstates(text: str, gold: str) -> bool:
    """Whether it lacks the gold answer's numbers, or has another number or unit in the place of one."""
    said, wanted = _Quantities.of(text), _Quantities.of(gold)
    if not wanted.units or len(gold.split()) > _LONGEST:
        return False
    kept = wanted.units.keys() & said.units.keys()
    if not kept:
        return True
    if wanted.units.keys() - kept and said.units.keys() - kept:
        return True
    return any(said.has_other_unit(number, wanted) and wanted.has_other_unit(number, said) for number in kept)


def keeps_the_numbers(text: str, gold: str) -> bool:
    """Whether it is a part of the gold answer that has all its numbers, as "240" is of "up to 240 hours a year"."""
    said, wanted = _Quantities.of(text), _Quantities.of(gold)
    if not wanted.units or len(gold.split()) > _LONGEST:
        return False
    return said.units.keys() == wanted.units.keys() and is_part(text, gold)


def is_part(part: str, whole: str) -> bool:
    """Whether its words stand in the whole, in a row."""
    words = normal_words(part)
    return bool(words) and f" {' '.join(words)} " in f" {' '.join(normal_words(whole))} "
