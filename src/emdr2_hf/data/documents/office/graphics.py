"""Charts and SmartArt, which Word and PowerPoint store alike, in parts of their own."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from emdr2_hf.data.documents.office import html_pieces
from emdr2_hf.data.documents.office.charts import chart_html
from emdr2_hf.data.documents.office.drawn_text import paragraph_html
from emdr2_hf.data.documents.office.elements import Element, attribute, choose_alternatives, find_all, integer, name_of
from emdr2_hf.data.documents.office.html_pieces import Paragraph
from emdr2_hf.data.documents.office.package import Package

GRAPHICS = ("chart", "relIds")  # the elements that refer to such a part
_DEEPEST_LEVEL = 8


def graphic_html(reference: Element, part: Callable[[str], Element], package: Package) -> str:
    """`part` gives the XML that a relationship leads to."""
    is_chart = name_of(reference) == "chart"
    root = part(attribute(reference, "id" if is_chart else "dm"))
    choose_alternatives(root)
    if is_chart:
        return chart_html(root, package)
    if name_of(root) != "dataModel":
        package.unread["diagram"] += 1
    return html_pieces.blocks(_outline(root))


def _outline(diagram: Element) -> Iterator[Paragraph]:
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
