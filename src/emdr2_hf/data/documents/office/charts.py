"""A chart's data as a table, from the copy of its values that the chart keeps."""

import re
from html import escape

from emdr2_hf.data.cell_formats import CellFormats
from emdr2_hf.data.documents.office import html_pieces
from emdr2_hf.data.documents.office.drawn_text import paragraph_html
from emdr2_hf.data.documents.office.elements import Element, attribute, find, find_all, integer, is_on, name_of
from emdr2_hf.data.documents.office.package import Package

_LAST_DAY = 2_900_000  # near the year 9999
_DAYS_FROM_1900_TO_1904 = 1462


def chart_html(root: Element, package: Package) -> str:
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
    package.count_text(len(rows) * len(all_series) * len(html_pieces.cell("")))

    axes = [axis for axis in find_all(plot, "*") if name_of(axis).endswith("Ax")]
    axes.sort(key=lambda axis: name_of(axis) == "valAx")
    corner, *units = [_words(find(axis, "title/tx")) for axis in axes] or [""]
    lines = [[corner, *(_words(find(series, "tx")) for series in all_series)]]
    for (_, category), row in rows.items():
        lines.append([category, *(row.get(column, "") for column in range(len(all_series)))])
    title = ", ".join(filter(None, [_words(find(root, "chart/title/tx")), *units]))
    return caption(title) + html_pieces.table(map(html_pieces.cell, line) for line in lines)


def caption(title: str) -> str:
    return f"<p>Chart: {title}</p>" if title else "<p>Chart:</p>"


def _either(series: Element, name: str, other: str) -> Element | None:
    return next(iter(find_all(series, name) + find_all(series, other)), None)


def _words(text: Element | None) -> str:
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
            text = _number(
                text, attribute(point, "formatCode", "" if code is None else code.text or ""), epoch, formats
            )
        points[integer(attribute(point, "idx"))] = escape(text)
    for level in levels[1:]:  # such as years over quarters; each holds until the next
        names = {integer(attribute(point, "idx")): point.findtext("{*}v") or "" for point in find_all(level, "pt")}
        name = ""
        for index in sorted(points):
            name = names.get(index, name)
            points[index] = f"{escape(name):.200} {points[index]}"
    return points


def _number(text: str, code: str, epoch: int, formats: CellFormats) -> str:
    """Dates and percentages are stored as plain numbers."""
    from openpyxl.styles.numbers import is_date_format
    from openpyxl.utils.datetime import from_excel

    if not re.fullmatch(r"-?[0-9]+(\.[0-9]*)?([eE][-+]?[0-9]+)?", text):
        return text
    number = float(text)
    is_date = is_date_format(code) and 0 <= number < _LAST_DAY
    return formats.shown(from_excel(number + epoch) if is_date else number, code)
