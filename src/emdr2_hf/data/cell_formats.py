"""Values as Excel shows them. IronCalc lays out digits and dates, but gets much of a whole format wrong."""

import operator
import re
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from typing import Any

import ironcalc

_ESCAPED = r'"[^"]*"|[\\_*].|\[[^]]*\]'  # quoted text, a literal character, padding, or a colour or currency
_WORDS = rf"(?:{_ESCAPED}|(?!General|\.[0#?])[^0#?])*+"
_NUMBER = re.compile(rf"(?P<before>{_WORDS})(?P<digits>General|[^/]*\?/[1-9]\d*|.*?)(?P<scale>,*)(?P<after>{_WORDS})")
_FRACTION = re.compile(r'(?P<whole>[#0,]+(?:\\? |" "))?[?#0]+/(?:(?P<fixed>[1-9]\d*)|(?P<places>[?#0]+))')
_CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=)(-?\d+\.?\d*)\]")
_TESTS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "=": operator.eq, "<>": operator.ne}
# Dates that depend on the reader's country, and parts of a second, are given in ISO's form.
_PLAIN_TIME = re.compile(r"General|^mm-dd-yy$|^m/d/yy h:mm$|s\.0")
_SECONDS = 86_400


class CellFormats:
    def __init__(self) -> None:
        self._scratch = ironcalc.create("formats")

    def shown(self, value: Any, form: str | None) -> str:
        """A format has sections for positive and negative numbers, zero and text. An empty one, as in ";;;", hides."""
        form = re.sub("(?i)^general", "General", form or "General")
        form = form.replace(")_(", ");_(")  # openpyxl's accounting format lacks its semicolons
        sections = re.findall(rf"((?:{_ESCAPED}|[^;])*);", f"{form};")
        if isinstance(value, bool):
            return str(value).upper()
        if isinstance(value, str):
            has_a_section = len(sections) > 3 or "@" in re.sub(_ESCAPED, "", sections[-1])
            return _literal(sections[-1], value) if has_a_section else value
        if isinstance(value, int | float):
            return self._number(*_section_for(value, sections))
        return self._time(value, sections[0]) if sections[0] else ""

    def _number(self, number: float, section: str) -> str:
        parts, codes = _NUMBER.fullmatch(section), re.sub(_ESCAPED, "", section)
        if parts is None or section == "General" or re.search("(?i)@|yy|dd|h:m", codes):  # of a text or a date
            return _general(number)
        percent = 100 if "%" in codes else 1
        size = Decimal(_general(abs(number))) * percent / 1000 ** len(parts["scale"])
        digits = self._digits(size, parts["digits"]) if parts["digits"] else ""
        sign = "-" if number < 0 and re.search("[1-9]", digits) else ""
        return " ".join((sign + _literal(parts["before"]) + digits + _literal(parts["after"])).split())

    def _digits(self, size: Decimal, form: str) -> str:
        if form == "General":
            return _general(float(size))
        if fraction := _FRACTION.fullmatch(form):
            return _fraction(Fraction(size), fraction)
        decimals = re.search(r"\.([0#?]+)", form)
        places = len(decimals[1]) if decimals else 0
        if re.search("[eE][+-]", form):
            return f"{float(size):.{places}E}"
        rounded = size.quantize(Decimal(10) ** -places, ROUND_HALF_UP, Context(400))  # IronCalc does not carry
        text = self._by_ironcalc(float(rounded), form)
        return _general(float(size)) if text == "#VALUE!" else text

    def _time(self, value: Any, form: str) -> str:
        from openpyxl.utils.datetime import to_excel

        plain = str(value).removesuffix(" 00:00:00")
        if _PLAIN_TIME.search(form):
            return plain
        seconds = round(to_excel(value) * _SECONDS)
        form = re.sub(r"\[\$-[^]]*\]", "", form)  # a language
        form = re.sub(r"^m+(?=:s)", "[mm]", form)  # or it is taken for a month
        text = self._by_ironcalc((abs(seconds) + 0.001) / _SECONDS, form)  # or 8:20 may be shown as 8:19
        if text in ("", "#VALUE!"):
            return plain
        return f"-{text}" if seconds < 0 else text

    def _by_ironcalc(self, number: float, form: str) -> str:
        self._scratch.update_cell_with_number(0, 1, 1, number)
        self._scratch.set_cell_style(0, 1, 1, self._scratch.get_cell_style(0, 1, 1) | {"num_fmt": form})
        return str(self._scratch.get_formatted_cell_value(0, 1, 1)).strip()


def _section_for(number: float, sections: list[str]) -> tuple[float, str]:
    """A section for negative numbers writes their sign itself, so they are given without it."""
    if _CONDITION.search(sections[0]):
        for section in sections:
            condition = _CONDITION.search(section)
            if not condition or _TESTS[condition[1]](number, float(condition[2])):
                return (abs(number) if re.search("[-(]", _literal(section)[:2]) else number), section
        return number, "General"
    if number < 0 and len(sections) > 1 and sections[1] != "@":
        return -number, sections[1]
    return number, sections[2 if number == 0 and len(sections) > 2 and sections[2] != "@" else 0]


def _literal(form: str, text: str = "") -> str:
    """What a part of a format without digits shows. `text` stands for its "@"."""

    def shown(found: re.Match[str]) -> str:
        piece = found[0]
        if piece.startswith("[$"):
            return piece[2:-1].partition("-")[0]
        return {'"': piece[1:-1], "\\": piece[1:], "@": text}.get(piece[0], "")

    return re.sub(f"{_ESCAPED}|@", shown, form)


def _fraction(size: Fraction, form: re.Match[str]) -> str:
    if form["fixed"]:
        denominator = int(form["fixed"])
    else:
        denominator = size.limit_denominator(10 ** len(form["places"]) - 1).denominator
    numerator = round(size * denominator)
    if not form["whole"]:
        return f"{numerator}/{denominator}"
    whole, rest = divmod(numerator, denominator)
    return f"{whole or ''} {rest}/{denominator}".strip() if rest else str(whole)


def _general(number: float) -> str:
    text = f"{number:.15g}" if isinstance(number, float) else str(number)
    return f"{Decimal(text):f}" if 1e-9 <= abs(number) < 1e21 else text
