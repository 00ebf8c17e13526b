"""A form's fields as what they hold."""

from selectolax.lexbor import LexborNode

from emdr2_hf.data.documents.writing import TICKED, UNTICKED

_NO_TEXT = ("password", "hidden", "file", "image", "submit", "reset", "button")
# By these, documentation sites switch between tabs and copy their code.
_SWITCHES = ".tabbed-set > input, .sd-tab-set > input, input.md-toggle, pre > input[type=checkbox], pre > button"


def write_fields(content: LexborNode) -> None:
    for switch in content.css(_SWITCHES):
        switch.decompose()
    for tag, shown in (("input", _input), ("select", _selected), ("textarea", LexborNode.text)):
        for field in reversed(content.css(tag)):
            field.replace_with(f" {shown(field)} ")


def _input(field: LexborNode) -> str:
    attributes = field.attributes
    kind = (attributes.get("type") or "").strip().lower()
    if kind in ("checkbox", "radio"):
        return TICKED if "checked" in attributes else UNTICKED
    if kind in _NO_TEXT or "password" in (attributes.get("autocomplete") or "").lower():
        return ""
    return attributes.get("value") or ""


def _selected(field: LexborNode) -> str:
    """A drop-down shows the last option that is marked, or else its first."""
    chosen = field.css("option[selected]")
    if "multiple" not in field.attributes:
        chosen = chosen[-1:] or field.css("option:not([disabled])")[:1]
    return ", ".join(option.attributes.get("label") or option.text().strip() for option in chosen)
