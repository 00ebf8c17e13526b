"""Office's equations (OMML) as one line of text, such as "x^2 + (a+b)/2"."""

import re
import unicodedata
from collections.abc import Callable

from emdr2_hf.data.documents.office.elements import Element, find, find_all, is_on, name_of, value
from emdr2_hf.data.documents.office.html_pieces import GAP
from emdr2_hf.data.documents.web.formulas import term

_STYLED_LETTER = re.compile("[\U0001d400-\U0001d7ff\u210e]")


def equation_text(equation: Element) -> str:
    text = _STYLED_LETTER.sub(lambda letter: unicodedata.normalize("NFKC", letter[0]), _text(equation))
    return f"{GAP}{text}{GAP}"


def _text(element: Element | None) -> str:
    if element is None or name_of(element).endswith("Pr"):
        return ""
    if name_of(element) == "t":
        return element.text or ""
    return _LAYOUTS.get(name_of(element), _sequence)(element)


def _sequence(element: Element) -> str:
    """A space keeps a fraction or an exponent from running into its neighbour."""
    text, after_a_run = "", True
    for child in element:
        piece = _text(child)
        if not piece:
            continue
        is_run = name_of(child) in ("r", "t")
        words_meet = text[-1:].isalnum() and piece[0].isalnum()
        is_factor = after_a_run and name_of(child).startswith("sS") and piece[0].isalpha()  # as in 3x^2
        if words_meet and not (is_run and after_a_run) and not is_factor:
            text += " "
        text += piece
        after_a_run = is_run
    return text


def _term(element: Element, name: str) -> str:
    return term(_text(find(element, name)))


def _scripts(element: Element, lower: str = "sub", upper: str = "sup") -> str:
    scripts = [("_", _term(element, lower)), ("^", _term(element, upper))]
    return "".join(sign + script for sign, script in scripts if script)


def _fraction(element: Element) -> str:
    bar = " over " if value(element, "fPr/type") == "noBar" else "/"
    return _term(element, "num") + bar + _term(element, "den")


def _root(element: Element) -> str:
    degree = _term(element, "deg")
    return f"({_text(find(element, 'e'))})^(1/{degree})" if degree else f"√{_term(element, 'e')}"


def _brackets(element: Element) -> str:
    inside = value(element, "dPr/sepChr", "|").join(map(_text, find_all(element, "e")))
    return value(element, "dPr/begChr", "(") + inside + value(element, "dPr/endChr", ")")


def _operator(element: Element) -> str:
    return f"{value(element, 'naryPr/chr', '∫')}{_scripts(element)} {_text(find(element, 'e'))}"


def _phantom(element: Element) -> str:
    shown = find(element, "phantPr/show")
    return _sequence(element) if shown is None or is_on(shown) else " "


def _with_scripts(element: Element) -> str:
    return _term(element, "e") + _scripts(element)


_LAYOUTS: dict[str, Callable[[Element], str]] = {
    "f": _fraction,
    "rad": _root,
    "d": _brackets,
    "nary": _operator,
    "phant": _phantom,
    "sSup": _with_scripts,
    "sSub": _with_scripts,
    "sSubSup": _with_scripts,
    "sPre": lambda element: f" {_scripts(element)} {_term(element, 'e')}",
    "limLow": lambda element: _term(element, "e") + _scripts(element, lower="lim"),
    "limUpp": lambda element: _term(element, "e") + _scripts(element, upper="lim"),
    "acc": lambda element: _term(element, "e") + value(element, "accPr/chr", "\N{COMBINING CIRCUMFLEX ACCENT}"),
    "bar": lambda element: _term(element, "e") + "\N{COMBINING OVERLINE}",
    "m": lambda element: "; ".join(map(_text, find_all(element, "mr"))),
    "mr": lambda element: ", ".join(map(_text, find_all(element, "e"))),
    "eqArr": lambda element: "; ".join(map(_text, find_all(element, "e"))).replace("&", ""),
    "oMathPara": lambda element: "; ".join(map(_text, find_all(element, "oMath"))),
}
