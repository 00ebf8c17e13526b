"""A passage's links and its rows of a sheet, from a reader's Markdown to the answer."""

# ruff: noqa: E501

from dataclasses import replace

import pyarrow as pa
import pytest

from emdr2_hf import Answer, Passage, load_passages
from emdr2_hf.data import writing
from emdr2_hf.data.documents.parsing import parse
from emdr2_hf.data.splitting import OUTLINE, pack_outline, split_documents, without_outlines
from emdr2_hf.readers.citing import quote_of, sentences_of
from emdr2_hf.readers.wording import answer_text
from emdr2_hf.serving import routes


def document(markdown):
    title, text, sections = parse(markdown, "Prices", "a")
    return pa.table(
        {"id": ["a"], "file": ["a"], "title": [title], "text": [text], OUTLINE: [pack_outline(text, sections)]}
    )


def split(table, room=10**6):
    rows = split_documents(table, lambda _, parts: [len(part) / room for part in parts]).to_pylist()
    return [Passage(id=row.pop("id"), title=row.pop("title"), text=row.pop("text"), metadata=row) for row in rows]


def links(passage):
    found = passage.metadata.get("links") or []
    for link in found:
        is_in_a_heading = link["end"] == 0 and link["text"] in passage.title
        assert is_in_a_heading or passage.text[link["start"] : link["end"]] == link["text"]
    return [(link["text"], link["url"]) for link in found]


LINKS = [
    ("a.md", 'Use  [this\n*form*](f.pdf "T"), [it][r] or <https://e.org/é>.\n\n[r]: /r?a=1&b=2', "Use this form, it or https://e.org/é.", [("this form", "f.pdf"), ("it", "/r?a=1&b=2"), ("https://e.org/é", "https://e.org/é")]),
    ("a.md", '1. Go!<a href="/a b">here</a> [![Logo](l.png)](/l)\n\n|A|B|\n|-|-|\n||[c][r]|\n\n[r]: /r', "1. Go!here Logo\n\n| A | B |\n|  | c |", [("here", "/a b"), ("Logo", "/l"), ("c", "/r")]),
    ("a.md", 'See [a](#a), [b](JavaScript:go()), <a href=" java&#9;script:x">c</a>, [d](data:text/html,x), [e]()', "See a, b, c, d, e", []),
    ("a.md", '[a]({{ site.baseurl }}/a) [b]({% page\n"/b/" %}#c) [c]({{ "/c" | url }}) [d](/u/{{ id }}) [e][e] <a href="{% link "/f" %}">f</a>\n\n[e]: {% link e.md %}', "a b c d e f", [("a", "/a"), ("b", "/b/#c"), ("c", "/c"), ("e", "e.md"), ("f", "/f")]),
    ("a.md", "## [Forms](/forms)\nAll.", "All.", [("Forms", "/forms")]),
    ("a.html", '<p>Go!<a href="a|(1).pdf"> [it] </a>, <code><a href="/c">c</a></code><table><tr><td><a href="/x|y">x</a></table>', "Go! [it] , c\n\n| x |", [("[it]", "a|(1).pdf"), ("c", "/c"), ("x", "/x|y")]),
    ("a.html", '<a href="/card"><h2>Boats</h2><p>For hire.</p><p>Daily.</p></a>', "For hire.\n\nDaily.", [("For hire.", "/card")]),
    ("a.rst", "Use `this <https://e.org/f>`_ or that_.\n\n.. _that: t.html\n", "Use this or that.", [("this", "https://e.org/f"), ("that", "t.html")]),
]  # fmt: skip


@pytest.mark.parametrize(("name", "content", "text", "expected"), LINKS, ids=range(len(LINKS)))
def test_links_are_kept_beside_the_text(tmp_path, name, content, text, expected):
    (tmp_path / name).write_text(content, encoding="utf-8")
    (passage,) = split(load_passages(tmp_path / name).data.table)
    assert (passage.text, links(passage)) == (text, expected)


def test_each_part_has_only_its_own_links():
    rows = [[writing.link(f"form {n}", f"/{n}")] for n in range(20)]
    table = document(writing.table([[writing.link("Forms", "/all")], *rows]))
    parts = split(table, room=60)
    assert len(parts) > 3
    for part in parts:
        own = [(f"form {n}", f"/{n}") for n in range(20) if f"form {n} " in part.text]
        assert links(part) == [("Forms", "/all"), *own]
    whole = without_outlines(document("See [one](/1) now. Then see [two](/2) too."))
    assert [links(part) for part in split(whole, room=25)] == [[("one", "/1")], [("two", "/2")]]


def test_a_tables_own_column_of_links_is_kept():
    theirs = pa.table({"id": ["b"], "title": [""], "text": ["Row."], "links": ["none"]})
    ours, row = split(pa.concat_tables([document("[A](/a)"), theirs], promote_options="default"))
    assert (links(ours), row.metadata["original_links"]) == ([("A", "/a")], "none")


def test_an_answer_gives_its_own_links_and_then_its_evidences():
    (passage,) = split(document("## [Top](/top)\nAsk [Kim](/kim) for [this\x9b form](</f\x1b[2J>). See [more](/more)."))
    start = passage.text.index("this")
    passage = replace(passage, answer_offsets=((start, start + 10),))
    quote = quote_of(passage, sentences_of(passage.text)[0], holds_answer=True)
    answer = Answer(text="this form", kind="phrase", score=0.0, passages=[passage], evidence=[quote])
    assert answer.links == [{"text": "this\x9b form", "url": "/f[2J"}, {"text": "Kim", "url": "/kim"}]
    assert routes.Answer(**answer.to_dict()).model_dump()["links"] == answer.links
    assert "   Link: this  form </f[2J>\n   Link: Kim </kim>\n" in answer_text("What?", answer)
    assert [link["url"] for link in replace(answer, kind="section").links] == ["/top", "/kim", "/f[2J", "/more"]
    assert replace(answer, text=None, evidence=[]).links == []
    assert replace(answer, passages=[replace(passage, metadata={"links": ["a"]})]).links == []


def test_links_and_rows_are_saved_with_an_index(make_model, tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/a.md").write_text("The fox fills in [this form](/form).")
    (tmp_path / "docs/b.md").write_text(writing.row_numbers([1, 2]) + writing.table([["owl"], ["eel"]]))
    model = make_model(passages=tmp_path / "docs", lexical="bm25")
    model.save_pretrained(tmp_path / "qa")
    model = type(model).from_pretrained(tmp_path / "qa")
    found = {passage.location: links(passage) for passage in model.retrieve("fox", 2)}
    assert found == {"a.md": [("this form", "/form")], "b.md, rows 1-2": []}
    (tmp_path / "docs/a.md").write_text("The fox fills in [this form](/moved).")
    report = model.sync_passages(tmp_path / "docs")
    assert (report.changed, report.embedded) == (["a.md"], 0)
    assert links(model.retrieve("fox", 1, where={"file": "a.md"})[0]) == [("this form", "/moved")]


def test_a_passage_names_its_sheet_and_its_own_rows():
    name, numbers = "Boats --> & <oars>", [3, 4, 5, 9, 10, 11]
    markdown = writing.sheet(name) + writing.heading(2, name) + writing.row_numbers(numbers)
    markdown += writing.table([[f"r{number:02}"] for number in numbers])
    markdown += writing.sheet("Notes") + writing.heading(2, "Notes") + writing.heading(3, "May") + "Shut."
    assert [(part.text, part.location) for part in split(document(markdown), room=25)] == [
        ("| r03 |\n| r04 |\n| r05 |", f"a, sheet {name}, rows 3-5"),
        ("| r03 |\n| r09 |\n| r10 |", f"a, sheet {name}, rows 9-10"),
        ("| r03 |\n| r11 |", f"a, sheet {name}, row 11"),
        ("Shut.", "a, sheet Notes: May"),
    ]


def test_a_wide_table_of_short_rows_loses_nothing():
    rows = [["h"] * 300, *([f"r{number}"] for number in range(2, 500))]
    parts = split(document(writing.row_numbers(range(1, 500)) + writing.table(rows)))
    lines = [line for part in parts for line in part.text.splitlines()[1:]]
    assert lines == [f"| r{number} |" + "  |" * 299 for number in range(2, 500)]
    assert (parts[0].metadata["rows"][0], parts[-1].metadata["rows"][1]) == (1, 499)


def test_items_with_any_label_count_as_sentences():
    text = "Steps:\na. Row out\nb) Fish\niv. Rest\n2.1 Row back"
    assert [text[start:end] for start, end in sentences_of(text)] == text.splitlines()
