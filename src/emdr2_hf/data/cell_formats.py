"""A workbook's cells as Excel shows them, by IronCalc."""

import re
from decimal import ROUND_HALF_UP, Context, Decimal
from typing import Any

import ironcalc

# These depend on the column's width or the reader's country, or IronCalc gets them wrong: fractions, exponents, scaled
# thousands, and minutes without hours. Their values are given whole.
_PLAIN = re.compile(r"General|^@$|^mm-dd-yy$|^m/d/yy h:mm$|[?#0]/[?#1-9]|[0#][eE][+-]|[0#],+(?![0#?,])|s\.0|^m+:s")
_SECONDS = 86_400


class CellFormats:
    def __init__(self) -> None:
        self._scratch = ironcalc.create("formats")

    def shown(self, value: Any, form: str | None) -> str:
        if form and _is_blanked(value, form):
            return ""
        if value is None or isinstance(value, str | bool):
            return str(value).upper() if isinstance(value, bool) else value or ""
        if form and not _PLAIN.search(form):
            form = re.sub(r"\[\$([^]-]*)[^]]*\]", r'"\1"', form)  # IronCalc puts any currency first
            number = _rounded(value, form)
            sign = "-" * (number < 0 and ";" not in form)  # which it loses for -1 and -0.1
            self._scratch.update_cell_with_number(0, 1, 1, -number if sign else number)
            self._scratch.set_cell_style(0, 1, 1, self._scratch.get_cell_style(0, 1, 1) | {"num_fmt": form})
            if (text := self._scratch.get_formatted_cell_value(0, 1, 1).strip()) and text != "#VALUE!":
                return f"{sign}{text}"
        return f"{value:.15g}" if isinstance(value, float) else str(value).removesuffix(" 00:00:00")


def _is_blanked(value: Any, form: str) -> bool:
    """A format has parts for positive and negative numbers, zero and text. An empty one, as in ";;;", hides."""
    sections = re.sub(r'"[^"]*"|\\.', "x", form).split(";")
    if isinstance(value, int | float):
        number = 1 if value < 0 else 2 if value == 0 else 0
    else:
        number = 3 if isinstance(value, str) else 0
    return number < len(sections) and not sections[number]


def _rounded(value: Any, form: str) -> float:
    """To what the format shows. IronCalc does not carry, and would show 0.999 as 0.00 and 8:20 as 8:19."""
    from openpyxl.utils.datetime import to_excel

    if not isinstance(value, int | float):
        return float(round(to_excel(value) * _SECONDS) + 0.001) / _SECONDS
    sections = re.sub(r'"[^"]*"|\\.', "", form).split(";")
    section = sections[value < 0 and len(sections) > 1]
    places = len("".join(re.findall(r"\.([0#?]+)", section)[:1])) + 2 * section.count("%")
    return float(Decimal(f"{value:.15g}").quantize(Decimal(10) ** -places, ROUND_HALF_UP, Context(400)))
