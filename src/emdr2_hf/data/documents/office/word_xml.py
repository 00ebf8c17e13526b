"""New elements for a Word document."""

from lxml import etree

from emdr2_hf.data.documents.office.elements import Element, qualified


def new(name: str, *children: Element, val: str | None = None) -> Element:
    element = etree.Element(qualified(f"w:{name}"), {} if val is None else {qualified("w:val"): val})
    element.extend(children)
    return element


def new_text(text: str) -> Element:
    element = new("t")
    element.text = text
    return element


def new_run(text: str) -> Element:
    return new("r", new_text(text))


def new_paragraph(style: str, *children: Element) -> Element:
    return new("p", new("pPr", new("pStyle", val=style)), *children)


def new_link(target: str, *children: Element) -> Element:
    link = new("hyperlink", *children)
    link.set(qualified("r:id"), target)
    return link
