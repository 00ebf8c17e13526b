"""Footnotes and endnotes, moved to where their marks are."""

import posixpath
from collections.abc import Iterator, Mapping
from urllib.parse import unquote

from selectolax.lexbor import LexborHTMLParser, LexborNode

from emdr2_hf.data import limits

NOTE = "data-note"  # the attribute of a mark that has been given its note's content

_MARKS = (
    r"a:is([role=doc-noteref], [epub\:type~=noteref], [data-footnote-ref], [rel=footnote], "
    ".footnote, .footnote-ref, .footnote-reference, .footnoteRef), .footnote-ref > a"
)
_NOTES = (
    r"[role=doc-footnote], [role=doc-endnote], [epub\:type~=footnote], [epub\:type~=endnote], [epub\:type~=rearnote], "
    r":is(.footnotes, [role=doc-endnotes], [epub\:type~=endnotes]) li, li[id^=footnote-], li[id^=endnote-]"
)
_WAYS_BACK = (
    r"[role=doc-backlink], [epub\:type~=backlink], [data-footnote-backref], .footnote-backref, .footnote-back, "
    ".reversefootnote, span.label:has(.fn-bracket), span.backrefs, a[href^='#footnote-ref'], a[href^='#endnote-ref'], "
    "a[href^='#fnref']"
)
_HEADINGS = ("h1", "h2", "h3", "h4", "h5", "h6")


def move_notes(pages: Mapping[str, LexborHTMLParser], place: str) -> None:
    """`pages` are by their paths, since a book may keep its notes in a file of their own."""
    pairs = list(_marks_and_notes(pages))
    notes = {note.mem_id: note for _, note in pairs}
    # A mark within a note stays as it is, and so does a note that only such marks lead to.
    pairs = [(mark, note) for mark, note in pairs if not _is_within(mark, notes)]
    notes = {note.mem_id: note for _, note in pairs}
    contents = {key: _content(note) for key, note in notes.items()}
    limits.require_row_size(place, sum(len(contents[note.mem_id]) for _, note in pairs))
    outermost = [note for note in notes.values() if not _is_within(note, notes)]
    for mark, note in pairs:
        _fill(mark, contents[note.mem_id])
    for note in outermost:
        note.decompose()


def _marks_and_notes(pages: Mapping[str, LexborHTMLParser]) -> Iterator[tuple[LexborNode, LexborNode]]:
    """Either end of a link may say that it is to a note."""
    targets = {(path, node.id): node for path, page in pages.items() for node in page.css("[id]")}
    notes = {node.mem_id for page in pages.values() for node in page.css(_NOTES)}
    for path, page in pages.items():
        marks = {node.mem_id for node in page.css(_MARKS)}
        for link in page.css("a[href*='#']"):
            file, _, name = unquote(link.attributes["href"] or "").partition("#")
            linked = posixpath.normpath(posixpath.join(posixpath.dirname(path), file)) if file else path
            target = targets.get((linked, name))
            if target is None:
                continue
            is_block = target.tag in ("aside", "li", "p", "div", "dd")
            if target.mem_id in notes or (link.mem_id in marks and is_block):
                yield link, target


def _ancestors(node: LexborNode) -> Iterator[LexborNode]:
    parent = node.parent
    while parent:
        yield parent
        parent = parent.parent


def _is_within(node: LexborNode, notes: Mapping[int, LexborNode]) -> bool:
    return any(ancestor.mem_id in notes for ancestor in _ancestors(node))


def _content(note: LexborNode) -> str:
    copy = LexborHTMLParser(f"<body>{note.inner_html}")
    for way_back in reversed(copy.css(_WAYS_BACK)):
        way_back.decompose()
    return (copy.body and copy.body.inner_html) or ""


def _fill(mark: LexborNode, content: str) -> None:
    """A heading's note follows the heading, which titles passages and is not in them."""
    mark.inner_html = content
    mark.attrs[NOTE] = ""
    heading = next((ancestor for ancestor in _ancestors(mark) if ancestor.tag in _HEADINGS), None)
    if heading:
        heading.insert_after(mark)
        mark.decompose()
