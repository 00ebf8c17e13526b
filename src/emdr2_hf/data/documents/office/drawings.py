"""What Word and PowerPoint store alike: equations, text in shapes, charts and SmartArt."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator
from html import escape

from openpyxl.styles.numbers import is_date_format
from openpyxl.utils.datetime import from_excel

from emdr2_hf.data.documents.office.package import (
    GAP,
    Element,
    Package,
    Paragraph,
    TextRun,
    attribute,
    choose_alternatives,
    find,
    find_all,
    html_cell,
    html_table,
    in_unicode,
    integer,
    is_on,
    name_of,
    paragraphs_html,
    property_value,
    runs_html,
)
from emdr2_hf.data.documents.web.shown import as_one_term
from emdr2_hf.data.tables.workbooks import CellFormats

# Office's equations (OMML) as one line of text, such as "x^2 + (a+b)/2".


_STYLED_LETTER = re.compile("[\U0001d400-\U0001d7ff\u210e]")


def equation_text(equation: Element) -> str:
    text = _STYLED_LETTER.sub(lambda letter: unicodedata.normalize("NFKC", letter[0]), _equation_text(equation))
    return f"{GAP}{text}{GAP}"


def _equation_text(element: Element | None) -> str:
    if element is None or name_of(element).endswith("Pr"):
        return ""
    if name_of(element) == "t":
        return element.text or ""
    return _LAYOUTS.get(name_of(element), _sequence)(element)


def _sequence(element: Element) -> str:
    """A space keeps a fraction or an exponent from running into its neighbour."""
    text = ""
    after_a_run = True
    for child in element:
        piece = _equation_text(child)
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
    return as_one_term(_equation_text(find(element, name)))


def _scripts(element: Element, lower: str = "sub", upper: str = "sup") -> str:
    scripts = [("_", _term(element, lower)), ("^", _term(element, upper))]
    return "".join(sign + script for sign, script in scripts if script)


def _fraction(element: Element) -> str:
    bar = " over " if property_value(element, "fPr/type") == "noBar" else "/"
    return _term(element, "num") + bar + _term(element, "den")


def _root(element: Element) -> str:
    degree = _term(element, "deg")
    return f"({_equation_text(find(element, 'e'))})^(1/{degree})" if degree else f"√{_term(element, 'e')}"


def _brackets(element: Element) -> str:
    inside = property_value(element, "dPr/sepChr", "|").join(map(_equation_text, find_all(element, "e")))
    return property_value(element, "dPr/begChr", "(") + inside + property_value(element, "dPr/endChr", ")")


def _operator(element: Element) -> str:
    return f"{property_value(element, 'naryPr/chr', '∫')}{_scripts(element)} {_equation_text(find(element, 'e'))}"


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
    "acc": lambda element: (
        _term(element, "e") + property_value(element, "accPr/chr", "\N{COMBINING CIRCUMFLEX ACCENT}")
    ),
    "bar": lambda element: _term(element, "e") + "\N{COMBINING OVERLINE}",
    "m": lambda element: "; ".join(map(_equation_text, find_all(element, "mr"))),
    "mr": lambda element: ", ".join(map(_equation_text, find_all(element, "e"))),
    "eqArr": lambda element: "; ".join(map(_equation_text, find_all(element, "e"))).replace("&", ""),
    "oMathPara": lambda element: "; ".join(map(_equation_text, find_all(element, "oMath"))),
}


# The text of DrawingML, which slides, charts and SmartArt share.


def paragraph_html(paragraph: Element, address: Callable[[Element], str] = lambda link: "") -> str:
    """`address` gives the target of an <a:hlinkClick>."""
    return runs_html(run for run in _paragraph_runs(paragraph, address) if run.html).strip()


def _paragraph_runs(paragraph: Element, address: Callable[[Element], str]) -> Iterator[TextRun]:
    for child in paragraph:
        if name_of(child) in ("r", "fld"):
            properties = find(child, "rPr")
            struck = attribute(properties, "strike", "noStrike") != "noStrike"
            yield TextRun(escape(_run_text(child)), address(find(properties, "hlinkClick")), struck, _shift(properties))
        elif name_of(child) == "br":
            yield TextRun("<br>")
        elif name_of(child) in ("m", "oMath", "oMathPara"):
            equation = child[0] if name_of(child) == "m" and len(child) else child
            yield TextRun(escape(equation_text(equation)))


def _run_text(run: Element) -> str:
    text = in_unicode(run.findtext("{*}t") or "", attribute(find(run, "rPr/latin"), "typeface"))
    symbols = attribute(find(run, "rPr/sym"), "typeface")  # the font of the characters for private use
    return "".join(in_unicode(one, symbols) if "\uf000" <= one <= "\uf0ff" else one for one in text)


def _shift(properties: Element | None) -> str:
    baseline = attribute(properties, "baseline").removesuffix("%")
    if not integer(baseline):
        return ""
    return "sub" if baseline.startswith("-") else "sup"


# A chart's data as a table, from the copy of its values that the chart keeps.


_LAST_DAY = 2_900_000  # near the year 9999
_DAYS_FROM_1900_TO_1904 = 1462


def _chart_html(root: Element, package: Package) -> str:
    """A row for each category and a column for each series. Without values, the chart counts as unread."""
    plot = find(root, "chart/plotArea")
    epoch = _DAYS_FROM_1900_TO_1904 if is_on(find(root, "date1904")) else 0
    all_series = [series for kind in find_all(plot, "*") for series in find_all(kind, "ser")]
    rows: dict[tuple[int, str], dict[int, str]] = {}
    for column, series in enumerate(all_series):
        categories = _points(_either(series, "cat", "xVal"), epoch)
        sizes = _points(find(series, "bubbleSize"), epoch)
        for index, shown in _points(_either(series, "val", "yVal"), epoch).items():
            row = rows.setdefault((index, categories.get(index, "")), {})
            row[column] = f"{shown} (size {sizes[index]})" if index in sizes else shown
    if not rows:
        package.unread["chart"] += 1
        return ""
    package.count_text(len(rows) * len(all_series) * len(html_cell("")))

    axes = [axis for axis in find_all(plot, "*") if name_of(axis).endswith("Ax")]
    axes.sort(key=lambda axis: name_of(axis) == "valAx")
    corner, *units = [_chart_label(find(axis, "title/tx")) for axis in axes] or [""]
    lines = [[corner, *(_chart_label(find(series, "tx")) for series in all_series)]]
    for (_, category), row in rows.items():
        lines.append([category, *(row.get(column, "") for column in range(len(all_series)))])
    title = ", ".join(filter(None, [_chart_label(find(root, "chart/title/tx")), *units]))
    return chart_caption(title) + html_table(map(html_cell, line) for line in lines)


def chart_caption(title: str) -> str:
    return f"<p>Chart: {title}</p>" if title else "<p>Chart:</p>"


def _either(series: Element, name: str, other: str) -> Element | None:
    return next(iter(find_all(series, name) + find_all(series, other)), None)


def _chart_label(text: Element | None) -> str:
    """A title or a name, which is typed or comes from cells."""
    typed = [paragraph_html(paragraph) for paragraph in find_all(text, "rich/p")]
    return " ".join(typed or [escape(cell.text or "") for cell in find_all(text, ".//v")])


def _points(data: Element | None, epoch: int) -> dict[int, str]:
    points: dict[int, str] = {}
    formats = CellFormats()
    code = find(data, ".//formatCode")
    levels = find_all(data, ".//lvl")
    for point in find_all(levels[0] if levels else data, ".//pt"):
        text = point.findtext("{*}v") or ""
        if name_of(point.getparent()).startswith("num"):
            series_code = "" if code is None else code.text or ""
            text = _shown_number(text, attribute(point, "formatCode", series_code), epoch, formats)
        points[integer(attribute(point, "idx"))] = escape(text)
    for level in levels[1:]:  # such as years over quarters; each holds until the next
        names = {integer(attribute(point, "idx")): point.findtext("{*}v") or "" for point in find_all(level, "pt")}
        name = ""
        for index in sorted(points):
            name = names.get(index, name)
            points[index] = f"{escape(name):.200} {points[index]}"
    return points


def _shown_number(text: str, code: str, epoch: int, formats: CellFormats) -> str:
    """Dates and percentages are stored as plain numbers."""
    if not re.fullmatch(r"-?[0-9]+(\.[0-9]*)?([eE][-+]?[0-9]+)?", text):
        return text
    number = float(text)
    is_date = is_date_format(code) and 0 <= number < _LAST_DAY
    return formats.shown(from_excel(number + epoch) if is_date else number, code)


# Finding a chart or SmartArt, each of which is in a part of its own.


GRAPHICS = ("chart", "relIds")  # the elements that refer to such a part
_DEEPEST_LEVEL = 8


def graphic_html(reference: Element, part: Callable[[str], Element], package: Package) -> str:
    """`part` gives the XML that a relationship leads to."""
    is_chart = name_of(reference) == "chart"
    root = part(attribute(reference, "id" if is_chart else "dm"))
    choose_alternatives(root)
    if is_chart:
        return _chart_html(root, package)
    if name_of(root) != "dataModel":
        package.unread["diagram"] += 1
    return paragraphs_html(_diagram_paragraphs(root))


def _diagram_paragraphs(diagram: Element) -> Iterator[Paragraph]:
    """SmartArt is a tree, which the program's own text pane shows as a nested list."""
    points = {point.get("modelId"): point for point in find_all(diagram, "ptLst/pt")}
    children = defaultdict(list)
    for edge in sorted(find_all(diagram, "cxnLst/cxn"), key=lambda edge: integer(attribute(edge, "srcOrd"))):
        if edge.get("type", "parOf") == "parOf":
            children[edge.get("srcId")].append(edge.get("destId"))
    roots = [key for key, point in points.items() if point.get("type") == "doc"]
    waiting = [(key, 0) for key in reversed([*roots, *points])]  # what the tree lacks comes last
    while waiting:
        key, level = waiting.pop()
        if key not in points:
            continue
        html = " ".join(map(paragraph_html, find_all(points.pop(key), "t/p"))).strip()
        if html:
            yield Paragraph(html, level)
            level = min(level + 1, _DEEPEST_LEVEL)
        waiting += [(child, level) for child in reversed(children[key])]
