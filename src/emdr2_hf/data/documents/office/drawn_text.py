"""The text of DrawingML, which slides, charts and SmartArt share."""

from collections.abc import Callable, Iterator
from html import escape

from emdr2_hf.data.documents.office import html_pieces
from emdr2_hf.data.documents.office.elements import Element, attribute, find, integer, name_of
from emdr2_hf.data.documents.office.equations import equation_text
from emdr2_hf.data.documents.office.html_pieces import Run


def paragraph_html(paragraph: Element, address: Callable[[Element], str] = lambda link: "") -> str:
    """`address` gives the target of an <a:hlinkClick>."""
    return html_pieces.joined(run for run in _runs(paragraph, address) if run.html).strip()


def _runs(paragraph: Element, address: Callable[[Element], str]) -> Iterator[Run]:
    for child in paragraph:
        if name_of(child) in ("r", "fld"):
            properties = find(child, "rPr")
            struck = attribute(properties, "strike", "noStrike") != "noStrike"
            yield Run(escape(_text(child)), address(find(properties, "hlinkClick")), struck, _shift(properties))
        elif name_of(child) == "br":
            yield Run("<br>")
        elif name_of(child) in ("m", "oMath", "oMathPara"):
            equation = child[0] if name_of(child) == "m" and len(child) else child
            yield Run(escape(equation_text(equation)))


def _text(run: Element) -> str:
    text = html_pieces.in_unicode(run.findtext("{*}t") or "", attribute(find(run, "rPr/latin"), "typeface"))
    symbols = attribute(find(run, "rPr/sym"), "typeface")  # the font of the characters for private use
    return "".join(html_pieces.in_unicode(one, symbols) if "\uf000" <= one <= "\uf0ff" else one for one in text)


def _shift(properties: Element | None) -> str:
    baseline = attribute(properties, "baseline").removesuffix("%")
    if not integer(baseline):
        return ""
    return "sub" if baseline.startswith("-") else "sup"
