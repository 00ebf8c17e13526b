"""Each format as the passages that a reader of the document would expect."""

import gzip
import zipfile

import docx
import pptx
import pytest
from reportlab.lib.pdfencrypt import StandardEncryption
from reportlab.pdfgen.canvas import Canvas
from reportlab.platypus import Paragraph, SimpleDocTemplate

from emdr2_hf import InputError, document_readers, load_passages
from emdr2_hf.data import text_files
from emdr2_hf.data.splitting import split_documents
from tiny import PASSAGES, QUESTIONS, write_rows


def parts(source, *names):
    rows = split_documents(load_passages(source).data.table, lambda _, texts: [0] * len(texts)).to_pylist()
    return [tuple(row.get(name) for name in ("title", "text", *names)) for row in rows]


def write_pdf(path, pages, **options):
    """A page is a list of lines, each its height on the page, its text and perhaps its size."""
    canvas = Canvas(str(path), **options)
    for lines in pages:
        for y, text, *size in lines:
            canvas.setFont("Helvetica", *size or [10])
            canvas.drawString(60, y, text)
        canvas.showPage()
    canvas.save()
    return path


CASES = [
    ("a.md", "# Terms\nAll.\n## Kettles\nTwo.\n### Lids\nOne.\n## Pans\nSix.", [("Terms", "All."), ("Terms > Kettles", "Two."), ("Terms > Kettles > Lids", "One."), ("Terms > Pans", "Six.")]),
    ("a.md", "![CI](b.svg)\n\nOne\n===\nA.\n\n# Two\nB.", [("One", "CI"), ("One", "A."), ("Two", "B.")]),
    ("a.md", "---\ntitle: Travel\n---\n```sh\n# install\n*a* <b>\n```\n\n***\n\nSoon.", [("Travel", "# install\n*a* <b>\n\nSoon.")]),
    ("a.md", '+++\ntitle = "Travel"\n+++\n## When {#when}\nSoon.', [("Travel > When", "Soon.")]),
    ("a.md", "---\nNo settings\n---\nText.", [("a > No settings", "Text.")]),
    ("a.md", "---\ntitle: T\n---\n{% include x %}See [it]({{ site.url }}/b) and `{% raw %}`.\n{: .note}", [("T", "See it and {% raw %}.")]),
    ("a.md", '# Limits<a name="l"></a>\n1,500 \\(see [Quotas](https://e.org/q)\\)\\. **Use** `a\\_b` &amp; List<String>.', [("Limits", "1,500 (see Quotas). Use a\\_b & List<String>.")]),
    ("a.md", "A ![plan](data:image/svg+xml;base64,AAAA) of 10<sup>6</sup> m<!-- x -->.", [("a", "A plan of 10^6 m.")]),
    ("a.md", "- [One](#one)\n- [Two](#two)\n\n3. Go\n   - left\n4. Stop", [("a", "3. Go\n  - left\n4. Stop")]),
    ("a.md", "<table><tr><th>A<th>B<tr><td>1<td>x|y</table>\n\n<style>p{}</style>", [("a", "| A | B |\n| 1 | x|y |")]),
    ("a.md", "# T\n## Empty\n## Full\nText.", [("T > Full", "Empty\n\nFull\n\nText.")]),
    ("a.md", "# The code is 4711", [("The code is 4711", "The code is 4711")]),
    ("a.md", "## Install\nRun.\n# Licence\nFree.", [("a > Install", "Run."), ("Licence", "Free.")]),
    ("a.md", "So it is. " * 30 + "\n---\nMore.", [("a", "So it is. " * 29 + "So it is.\n\nMore.")]),
    ("a.md", "cp <source> <dest>, <del>20</del> 30[^1]\n\n<your-name>\n\n[^1]: Unpaid.", [("a", "cp <source> <dest>, ~~20~~ 30 [footnote: Unpaid.]\n\n<your-name>")]),
    ("a.md", '!!! warning "Mind"\n    See [it](b.md).\n\n<br>\n## Next\n:::tip\nGo.\n:::', [("a", "warning Mind\n\nSee it."), ("a > Next", "Go.")]),
    ("a.md", '---\na: b\n---\nAsk {% slack_channel "admins" %} for access.{% image "a/b.png" "c" %}{% page "/d" %}', [("a", "Ask admins for access.")]),
    ("a.md", '---\na: b\n---\n{% comment %}No.{% endcomment %}{% include n content="Five days." %}\n{% highlight sh %}\n# go\n{% endhighlight %}', [("a", "Five days.\n\n# go")]),
    ("a.mdx", '<Tab label="Mac">\nBrew.\n</Tab>\n\nIf a <B then stop.\n\nElse a > b.', [("a", "Mac\n\nBrew.\n\nIf a <B then stop.\n\nElse a > b.")]),
    ("a.rst", ".. confval:: wait\n   :default: 30\n\n   See :class:`~Conn` **now**.\n\n.. code-block:: python\n   :caption: C\n\n   go()\n", [("a", "wait\n\ndefault:\n\n30\n\nSee Conn now.\n\ngo()")]),
    ("a.html", "<header><h2>Leave</h2></header><p hidden>No</p><article><code>`x`</code><code>y</code><footer>But sales.</footer></article>", [("a > Leave", "`x`y\n\nBut sales.")]),
    ("a.mdx", "import Tabs from '@theme/Tabs';\n\n# T\n<Tabs id={{a: 1}}>\n    Run `<Tabs>` *now*.\n</Tabs>\n{/* no */}", [("T", "Run <Tabs> now.")]),
    ("my_notes.TXT", "# no *heading*\n    ``` <b>\n\n[ ] 1\\. & more", [("my notes", "# no *heading*\n    ``` <b>\n\n[ ] 1\\. & more")]),
    ("a.rst", "Guide\n=====\n\nSee :ref:`this <x>`, *now*.\n\nSteps\n-----\n\n.. seealso:: The desk.\n\n.. toctree::\n\n   b\n", [("Guide", "See this, now."), ("Guide > Steps", "The desk.")]),
    ("a.html", "<title>T &amp; U</title><style>p{}</style><p>On<b>e</b></p><p>two<script>x()</script><br>three", [("T & U", "One\n\ntwo\nthree")]),
    ("a.html", "<title>Plans | Us</title><header>Logo</header><nav>Home</nav><h1>Plans</h1><p>10<sup>6</sup> on the 1<sup>st</sup><footer>Cookies</footer>", [("Plans | Us", "10^6 on the 1st")]),
    ("a.html", "<div>Side</div><main><p>1. *a* _b_ &lt;c&gt; [d](e) # f\\<p>---<pre>a\n```\n b</pre><ol start=4><li>x<li>y</ol></main>", [("a", "1. *a* _b_ <c> [d](e) # f\\\n\n---\n\na\n```\n b\n\n4. x\n5. y")]),
    ("a.html", "<table><tr><td colspan=2>H<tr><td rowspan=2>a<td><td>c<tr><td>b<td>80<sup>1</sup></table>", [("a", "| H | H |  |\n| a |  | c |\n| a | b | 80^1 |")]),
    ("a.html", "<table><tr><td><h1>T</h1><p>One<td><p>Two</table>", [("T", "One\n\nTwo")]),
]  # fmt: skip


@pytest.mark.parametrize(("name", "content", "expected"), CASES, ids=range(len(CASES)))
def test_text_formats(tmp_path, name, content, expected):
    (tmp_path / name).write_text(content, encoding="utf-8")
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress(content.replace("\n", "\r\n").encode("utf-8-sig")))
    assert parts(tmp_path / name) == parts(tmp_path / f"{name}.gz") == expected


def test_rst_opens_no_other_file(tmp_path):
    (tmp_path / "secret").write_text("hunter2")
    (tmp_path / "a.rst").write_text(
        f"Text.\n\n.. include:: {tmp_path}/secret\n\n.. csv-table::\n   :file: {tmp_path}/secret\n"
    )
    assert "hunter2" not in str(parts(tmp_path / "a.rst"))


def test_front_matter_is_metadata_whatever_its_types(tmp_path, monkeypatch):
    (tmp_path / "a.md").write_text("---\ntags: hr\nyear: 007\nid: 5\nbody: x\ncontent: y\n---\nOne.")
    (tmp_path / "b.md").write_text("---\ntags: [hr, it]\nyear: soon\nseo: &a {b: c}\ncopy: *a\n---\nTwo.")
    for rows in (5000, 1):
        monkeypatch.setattr("emdr2_hf.data.tables.arrow.BATCH_ROWS", rows)
        assert parts(tmp_path, "id", "tags", "year", "original_id") == [
            ("a", "One.", "a.md", ["hr"], "007", "5"),
            ("b", "Two.", "b.md", ["hr", "it"], "soon", None),
        ]
    (tmp_path / "b.md").write_text("---\ntitle: a: b\n---\nTwo.")
    with pytest.warns(UserWarning, match=r"b\.md: the front matter is not valid"):
        assert "a: b" in load_passages(tmp_path / "b.md")[0]["text"]


def test_a_text_that_was_edited_after_loading_is_split_as_plain_text(tmp_path):
    (tmp_path / "a.md").write_text("# A\nOne.\n# B\nTwo.")
    assert parts([row | {"text": row["text"].lower()} for row in load_passages(tmp_path)]) == [
        ("A", "a\n\none.\n\nb\n\ntwo.")
    ]
    assert parts([row | {"team": "hr"} for row in load_passages(tmp_path)], "team") == [
        ("A", "One.", "hr"),
        ("B", "Two.", "hr"),
    ]


def test_word(tmp_path):
    document = docx.Document()
    document.add_heading("Leave policy", 0), document.add_heading("Parents", 1), document.add_paragraph("26 *weeks*.")
    document.add_heading("Study", 1), document.add_paragraph("Ask", style="List Number")
    document.sections[0].footer.paragraphs[0].text = "Internal"
    table = document.add_table(2, 2)
    table.cell(0, 0).text, table.cell(0, 1).text, table.cell(1, 1).text = "Grade", "Days", "25"
    document.save(tmp_path / "leave.docx")
    plain = docx.Document()
    plain.core_properties.title = "Q&A"
    plain.add_heading("Start", 1), plain.add_paragraph("Here."), plain.save(tmp_path / "plain.docx")
    assert parts(tmp_path / "plain.docx") == [("Q&A > Start", "Here.")]
    assert parts(tmp_path / "leave.docx") == [
        ("Leave policy > Parents", "26 *weeks*."),
        ("Leave policy > Study", "1. Ask\n\n| Grade | Days |\n|  | 25 |"),
    ]


def test_powerpoint(tmp_path):
    deck = pptx.Presentation()
    cover, first, second, last = (deck.slides.add_slide(deck.slide_layouts[layout]) for layout in (0, 1, 6, 5))
    cover.shapes.title.text, last.shapes.title.text = "Plan", "We close in May"
    first.shapes.title.text, first.placeholders[1].text = "Spring #1", "Ships in April"
    first.notes_slide.notes_text_frame.text = "Or May."
    second.shapes.add_group_shape().shapes.add_textbox(0, 0, 9, 9).text = "Grouped"
    table = second.shapes.add_table(2, 1, 0, 0, 9, 9).table
    table.cell(0, 0).text, table.cell(1, 0).text = "Cost", "<b>"
    deck.save(tmp_path / "plan.pptx")
    assert parts(tmp_path, "slide") == [
        ("Plan > Spring #1", "- Ships in April\n\nSpeaker's notes: Or May.", 2),
        ("Plan", "Grouped\n\n| Cost |\n| <b> |", 3),
        ("Plan", "We close in May", 4),
    ]


def test_pdf(tmp_path):
    bodies = [
        [(740, "Money", 16), (720, "The board approved a reim-"), (708, "bursement for well-"), (696, "known firms. The site is")],
        [(720, "in Tartu. The office opens at nine.")],
        [],
        [(740, "Audits", 16), (720, "They cost 4 euros.")],
    ]  # fmt: skip
    pages = [[(810, "Example Ltd"), *body, (30, f"Page {n} of 4")] for n, body in enumerate(bodies, 1)]
    path = write_pdf(tmp_path / "a.pdf", pages, encrypt=StandardEncryption("", "owner", canCopy=0))
    with pytest.warns(UserWarning, match=r"a\.pdf: 1 page has no text .*: 3\."):
        assert parts(path, "page") == [
            ("Money", "The board approved a reimbursement for well-known firms. The site is in Tartu.", 1),
            ("Money", "The office opens at nine.", 2),
            ("Audits", "They cost 4 euros.", 4),
        ]
    alike = [[(815, "Bills", 20), (790, f"Invoice {n}."), (400, "It was paid in full.")] for n in (1001, 1002, 1003)]
    assert all(title == "Bills" and "Invoice" in text for title, text in parts(write_pdf(tmp_path / "b.pdf", alike)))
    SimpleDocTemplate(str(tmp_path / "d.pdf")).build([Paragraph("Up to 10<super>6</super> for 80 euros.")])
    assert parts(tmp_path / "d.pdf") == [("d", "Up to 10^6 for 80 euros.")]
    with pytest.raises(InputError, match="password"):
        load_passages(write_pdf(tmp_path / "c.pdf", pages, encrypt="secret"))


def test_a_folder_is_read_past_its_bad_files_and_nothing_is_left_out_in_silence(tmp_path):
    files = {"README.md": "Read it.", "empty.txt": " ", "logo.png": "x", ".hidden.txt": "x", "~$a.docx": "x"}
    for name, content in (files | {"bad.pdf": "%PDF-1.4", "bad.docx": "PK", "package.json": '{"name": "a"}'}).items():
        (tmp_path / name).write_text(content)
    (tmp_path / "gone.md").symlink_to("nowhere")
    write_rows(tmp_path / "corpus.jsonl", PASSAGES[:1]), write_rows(tmp_path / "twice.jsonl", PASSAGES[:2])
    (tmp_path / "torn.jsonl").write_text('{"text": "a"}\n{"te')
    (tmp_path / "qa/question_tokenizer").mkdir(parents=True), (tmp_path / "qa/README.md").write_text("A card.")
    write_rows(tmp_path / "questions.jsonl", [QUESTIONS[0] | {"context": "No passage."}])
    with pytest.warns(UserWarning) as caught:
        assert parts(tmp_path, "file") == [
            ("fox", PASSAGES[0]["text"], "corpus.jsonl"),
            ("README", "Read it.", "README.md"),
        ]
    said = " ".join(str(warning.message) for warning in caught)
    assert all(
        name in said
        for name in (
            "empty.txt",
            "logo.png",
            "bad.pdf",
            "bad.docx",
            "gone.md",
            "twice",
            "torn",
            "package",
            "questions.",
        )
    )
    assert "~$" not in said and "hidden" not in said
    with pytest.raises(InputError, match=r"torn\.jsonl, line 2"):
        load_passages(tmp_path, strict=True)


def test_a_reader_of_ones_own(tmp_path, monkeypatch):
    monkeypatch.setattr(document_readers, "_entries", {})
    (tmp_path / "scan.TIFF").write_text("x"), (tmp_path / "a.pdf").write_text("x")
    document_readers.register("tiff")(lambda path: f"One.\n\n<!-- page 2 -->\n\n{path.name}")
    document_readers.register(".pdf")(lambda path: "# Scan\nSeen.")
    assert parts(tmp_path, "page") == [("Scan", "Seen.", None), ("scan", "One.", None), ("scan", "scan.TIFF", 2)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.md", ">" * 5000 + " a"),
        ("a.mdx", "- " * 40 + "a"),
        ("a.md", "---\na: " + "[" * 5000 + "\n---\nb"),
        ("a.html", "<div>" * 5000 + "a"),
        ("a.html", "<ul><li>" * 40 + "a"),
        ("a.rst", "".join(f"{' ' * n}a\n\n" for n in range(40))),
    ],
    ids=range(6),
)
def test_the_limit_on_nesting(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match="nested deeper than the limit"):
        load_passages(tmp_path / name)


@pytest.mark.parametrize("kind", ["docx", "pptx"])
def test_the_limit_on_unpacking(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(text_files, "_ALWAYS_UNPACKED", 10**6)
    with zipfile.ZipFile(tmp_path / f"a.{kind}", "w", zipfile.ZIP_DEFLATED) as package:
        package.writestr("word/document.xml", " " * 2 * 10**6)
    with pytest.raises(InputError, match="unpacks to over"):
        load_passages(tmp_path / f"a.{kind}")


def test_the_limit_on_a_documents_size(tmp_path, monkeypatch):
    text, document, deck = "a" * 1500, docx.Document(), pptx.Presentation()
    for kind in ("txt", "md", "mdx", "rst", "html"):
        (tmp_path / f"a.{kind}").write_text(text)
    (tmp_path / "spans.html").write_text("<table><tr><td colspan=1000>a</table>")
    document.add_paragraph(text), document.save(tmp_path / "a.docx")
    deck.slides.add_slide(deck.slide_layouts[1]).placeholders[1].text = text
    deck.save(tmp_path / "a.pptx"), write_pdf(tmp_path / "a.pdf", [[(400, text[:50])]] * 30)
    monkeypatch.setattr(text_files, "ROW_CHARACTERS", 1000)
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match="longer than the limit"):
            load_passages(path)
