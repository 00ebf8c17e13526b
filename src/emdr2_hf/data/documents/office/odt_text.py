"""What stands inside a paragraph of an OpenDocument text."""

import re
from collections.abc import Iterator
from html import escape

from emdr2_hf.data.documents.office import html_pieces
from emdr2_hf.data.documents.office.elements import Element, ancestor, attribute, descendants, is_true, name_of
from emdr2_hf.data.documents.office.html_pieces import Run
from emdr2_hf.data.documents.office.odt_styles import Styles

_NEVER_SHOWN = {
    *("annotation", "tracked-changes", "forms", "script", "binary-data", "event-listeners"),
    *("table-of-content", "note-citation", "number", "index-title-template"),
}
_FIXED = {"s": " ", "tab": " ", "line-break": "\N{LINE SEPARATOR}"}


def is_hidden(element: Element) -> bool:
    if name_of(element) in _NEVER_SHOWN:
        return True
    if name_of(element) in ("page-number", "page-count"):
        return ancestor(element, "master-page") is not None
    if name_of(element) in ("p", "h"):
        return any(is_true(field, "is-hidden") for field in descendants(element, "hidden-paragraph"))
    switched_off = attribute(element, "display") in ("none", "false") or is_true(element, "is-hidden")
    return switched_off or attribute(element, "visibility") in ("collapse", "filter")


def runs(element: Element, styles: Styles, inherited: dict[str, str]) -> Iterator[Run | Element]:
    """Yields notes and drawings as they are, for the caller to read."""
    family = "paragraph" if name_of(element) in ("p", "h") else "text"
    properties = inherited | styles.text_properties(element, family)
    if name_of(element) == "a":
        properties["href"] = attribute(element, "href")
    shown = properties.get("display") != "none"
    if shown and element.text:
        yield _run(element.text, properties)
    for child in element:
        name = name_of(child)
        if is_hidden(child):
            pass
        elif name == "note" or ("drawing" in child.tag and name != "a"):
            yield from [child] if shown else []
        elif name in _FIXED or name == "fieldmark":
            yield from [_run(_FIXED.get(name) or _form_field(child), properties)] if shown else []
        elif name == "ruby-text":
            yield from [Run(f"({escape(child.text or '')})")] if shown else []
        else:
            yield from runs(child, styles, properties)
        if shown and child.tail:
            yield _run(child.tail, properties)


def control_text(control: Element | None) -> str:
    """What a control of a form shows."""
    if control is None:
        return ""
    label = attribute(control, "label")
    if name_of(control) in ("checkbox", "radio"):
        ticked = attribute(control, "current-state") == "checked" or is_true(control, "current-selected")
        return html_pieces.check_box(ticked) + label
    chosen = [attribute(one, "label") for one in descendants(control, "option") if is_true(one, "current-selected")]
    typed = "" if name_of(control) == "password" else attribute(control, "current-value")
    return ", ".join(chosen) or typed or label or " ".join(one.text or "" for one in descendants(control, "p"))


def _form_field(field: Element) -> str:
    """A check box or a drop-down list that came from Word."""
    settings = [(attribute(one, "name"), attribute(one, "value")) for one in descendants(field, "param")]
    if attribute(field, "type").endswith("FORMCHECKBOX"):
        return html_pieces.check_box(("Checkbox_Checked", "true") in settings)
    entries = [given for name, given in settings if name == "Dropdown_ListEntry"]
    by_number = {str(number): entry for number, entry in enumerate(entries)}
    return by_number.get(dict(settings).get("Dropdown_Selected", "0"), "")


def _run(text: str, properties: dict[str, str]) -> Run:
    html = escape(html_pieces.in_unicode(text, properties.get("font-name", ""))).replace(_FIXED["line-break"], "<br>")
    position = properties.get("text-position", "0")  # such as "super 58%" or "-33% 58%"
    shift = ""
    if re.match("super|[1-9]", position):
        shift = "sup"
    elif re.match("sub|-[1-9]", position):
        shift = "sub"
    target = properties.get("href", "")
    struck = properties.get("text-line-through-style", "none") != "none"
    return Run(html, "" if target.startswith("#") else target, struck, shift)
