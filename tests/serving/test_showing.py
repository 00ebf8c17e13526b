"""Passages, answers and documents as HTML, read back by another library's parser."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from selectolax.lexbor import LexborHTMLParser
from starlette.testclient import TestClient

from emdr2_hf import Answer
from emdr2_hf.data.tables.arrow import rows_table
from emdr2_hf.index.corpus import Corpus
from emdr2_hf.readers.citing import quote_of
from emdr2_hf.serving.pages.library import Library, citation
from emdr2_hf.serving.pages.markup import text_html
from emdr2_hf.serving.pages.site import new_site, render

PIECES = ["- ", "1. ", "b) ", "  ", "\n", "\r\n", "\n\n", "| ", " |", " | ", "~~", "🚣", "<b>", "&amp;", "word", "\0"]


def texts(html, selector):
    return [" ".join(node.text().split()) for node in LexborHTMLParser(str(html)).css(selector)]


def library_of(*rows):
    filled = [{"title": "", "text": "Text.", "doc_id": row["id"]} | row for row in rows]
    return Library(Corpus(rows_table("rows", filled)))


def test_lists_tables_and_struck_words_have_their_elements():
    text = "Do this:\n\n1. Row\n  - left\n  - right\n  Then rest.\nb) Moor\n\n| A | B |\n|  | ~~30~~ 45 |\n\nDone ~ 5."
    html = text_html(text, marks=[(text.index("45"), text.index("45") + 2)])
    assert texts(html, "ol > li > .label") == ["1.", "b)"]
    assert texts(html, "ol ul p") == ["left", "right"] and texts(html, "ol > li > div > p")[1] == "Then rest."
    assert (texts(html, "th"), texts(html, "td")) == (["A", "B"], ["", "30 45"])
    assert (texts(html, "del"), texts(html, "mark")) == (["30"], ["45"])
    assert texts(html, "body > p") == ["Do this:", "Done ~ 5."]


@given(st.lists(st.sampled_from(PIECES), max_size=40).map("".join), st.integers(0, 40), st.integers(0, 80))
def test_every_word_is_shown_once_at_its_offset(text, start, end):
    runs = LexborHTMLParser(str(text_html(text, marks=[(start, end)]))).css("[data-at]")
    for run in runs:
        assert text.replace("\0", "\ufffd").startswith(run.text(), int(run.attributes["data-at"]))
    shown = "".join(run.text() for run in runs)
    assert [shown.count(piece) for piece in ("word", "🚣", "<b>")] == [text.count(p) for p in ("word", "🚣", "<b>")]


@pytest.mark.parametrize(
    ("target", "address"),
    [
        *((target, target) for target in ("https://example.org/a?b", "HTTP://example.org", "mailto:kim@example.org")),
        *((target, None) for target in ("javascript:x", " javascript:x", "java\nscript:x", "data:,", "file:///a/b.md")),
        *((target, None) for target in ("//example.org/a/b.md", "\\\\example.org", "gone.md", "../../a/b.md", "?x")),
        *((target, "document?id=a%2Fb.md#here") for target in ("b.md", "./b.html?x", "/a/b/", "../a/b")),
        ("../c%20d/#Part-1", "document?id=c+d%2Findex.md&section=Part-1#here"),
    ],
)
def test_a_link_leads_to_the_web_a_mail_or_an_indexed_document(target, address):
    library = library_of(*({"id": name, "file": name} for name in ("a/own.md", "a/b.md", "c d/index.md")))
    assert library.address_of(target, library.passage("a/own.md")) == address


def test_the_overview_names_no_path_of_the_machine():
    files = ["/home/kim/a.pdf", "C:\\Users\\kim\\b.pdf", "~/kim/c.pdf", "hr/x/d.md", "hr/e.md", None]
    library = library_of(*({"id": str(n), "file": file, "title": "Boats > Oars"} for n, file in enumerate(files)))
    assert library.overview.names == ["hr/", "a.pdf", "b.pdf", "c.pdf", "Boats"]


def test_an_answer_comes_before_its_sureness_its_evidence_and_other_sources():
    link = {"text": "this form", "url": "https://example.org/form", "start": 6, "end": 15}
    titled = {"id": "b", "title": "Boats > Oars", "file": "b.pdf", "page": 2, "headings": ["Oars"]}
    library = library_of({"id": "a", "text": "- Get this form.\n- Sign it.", "links": [link]}, titled)

    def section(name, **more):
        passage = library.passage(name)
        evidence = [quote_of(passage, (0, len(passage.text)), holds_answer=True)]
        return Answer(text=passage.text, kind="section", score=0, passages=[passage], evidence=evidence, **more)

    answer = section("a", confidence=0.87, alternatives=[section("b")])
    html = render(
        "result.html", library, question="How?", answer=answer, problem="", takes_feedback=False
    ).body.decode()
    assert texts(html, ".said p, .sureness, .evidence, .alternative h3") == [
        *("Get this form.", "Sign it.", "Very likely right (87%).", "From [a]"),
        *("Another source differs", "Text.", "From Boats › Oars b.pdf, page 2"),
    ]
    assert LexborHTMLParser(html).css_first(".said li a").attributes["href"] == link["url"]


def test_a_citation_opens_the_right_part_of_a_huge_document():
    sheet = {"doc_id": "prices.xlsx", "file": "prices.xlsx", "sheet": "Boats"}
    library = library_of(*(sheet | {"id": f"p#{n}", "text": f"Part {n}.", "rows": [n, n + 1]} for n in range(100)))
    libraries = type("Libraries", (), {"current": lambda _: library})()
    client, address = TestClient(new_site(libraries)), citation(library.passage("p#57"), (5, 7))
    html = client.get(address).text
    assert texts(html, "#here .place, #here mark") == ["sheet Boats, rows 57-58", "57"]
    assert texts(html, ".text") == [f"Part {n}." for n in range(40, 80)]
    later = client.get(LexborHTMLParser(html).css_first("[rel=next]").attributes["href"]).text
    assert texts(later, ".text") == [f"Part {n}." for n in range(80, 100)]

    library = library_of({"id": "p#57", "text": "Other words."})
    assert "has changed" in client.get(address).text and not texts(client.get(address).text, "mark")
    assert client.get("document?passage=gone").status_code == 404
