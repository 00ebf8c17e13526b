"""A page with only what it shows, in the few tags that Markdown has a form for."""

from collections.abc import Sequence

from selectolax.lexbor import LexborHTMLParser, LexborNode

from emdr2_hf.data.documents.web.fields import write_fields
from emdr2_hf.data.documents.web.formulas import write_formulas
from emdr2_hf.data.documents.web.lists import label_items
from emdr2_hf.data.documents.web.looks import SHOWN_AS, apply_styles

_NEVER_SHOWN = "script, style, template, noscript, noembed, noframes, datalist, rp, title, video, audio"
_AROUND_THE_CONTENT = (
    "nav, [role=navigation], [role=contentinfo], [role=search], footer:not(blockquote *, article *, section *), "
    "header:not(main *, article *, section *, :has(h2, h3)), .sidebar:not(main *), "
    ".linenos, .headerlink, .footer, #footer, .navbar, .breadcrumb, .breadcrumbs"
)
_EMBEDDED = "iframe, frame, embed:not(object *), object, svg:has(text)"
_ONLY_TYPE = "font, span, b, strong, i, em, u, big, small, tt, nobr, mark"


def remove_surroundings(page: LexborHTMLParser) -> None:
    """A site's menus, header and footer."""
    for node in reversed(page.css(_AROUND_THE_CONTENT)):
        if node.tag != "body" and not node.css_first("main, [role=main], h1"):
            node.decompose()


def remove_unseen(page: LexborHTMLParser, sheets: Sequence[str] = ()) -> None:
    apply_styles(page, sheets)
    _remove(page, _NEVER_SHOWN)


def simplify(content: LexborNode) -> int:
    """Returns the number of frames, drawings and the like whose text cannot be read."""
    unread = len(content.css(_EMBEDDED))
    _remove(content, "iframe, svg")
    write_fields(content)
    write_formulas(content)
    _write_ruby(content)
    label_items(content)
    _unwrap_type(content)
    return unread


def _remove(content: LexborHTMLParser | LexborNode, selector: str) -> None:
    for node in reversed(content.css(selector)):
        node.decompose()


def _write_ruby(content: LexborNode) -> None:
    """The reading follows the whole word, so that a search finds either."""
    for ruby in reversed(content.css("ruby")):
        readings = ruby.css("rt")
        said = "".join(reading.text() for reading in readings).strip()
        for reading in reversed(readings):
            reading.decompose()
        if said:
            ruby.insert_after(f"({said})")


def _unwrap_type(content: LexborNode) -> None:
    """Old pages open such tags by the hundred and close none, which is no real nesting."""
    for node in content.css(f":is({_ONLY_TYPE}):not([{SHOWN_AS}], [role=main])"):
        node.unwrap(delete_empty=True)
