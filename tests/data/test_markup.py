"""HTML, Markdown and plain text say what their readers see."""

# ruff: noqa: E501

import pytest

from emdr2_hf import load_passages
from emdr2_hf.data.splitting import sentence_spans, split_documents


def texts(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    table = split_documents(load_passages(folder / name).data.table, lambda _, parts: [0] * len(parts))
    return table["text"].to_pylist()


def styled(sheet, body):
    return f"<style>{sheet}</style>\n\n{body}"


HIDING = [
    "display: none",
    "DISPLAY:NONE !important; display: block",
    "visibility:hidden",
    "opacity:0.0",
    "font-size:0px",
    "color:transparent",
    "max-height:0;overflow:hidden",
    "position:absolute;left:-9999px",
    "position:absolute;clip:rect(0, 0, 0, 0)",
]


@pytest.mark.parametrize("name", ["a.html", "a.md"])
@pytest.mark.parametrize("style", HIDING)
def test_what_a_style_hides_stays_out(tmp_path, name, style):
    for page in (
        f'Pay <span style="{style}"><b>80</b> or </span>120.',
        styled(f"h6, .old {{ {style} }}", 'Pay <span class="old">80 or </span>120.'),
        f'<div style="{style}">\n\n## Old\n\n- Pay 80.\n\n|a|\n|-|\n|80|\n\n<p>80</p>\n\n</div>\n\nPay 120.',
    ):
        assert texts(tmp_path, name, page) == ["Pay 120."]


IN_BOTH = [
    ('Pay <span style="display:none">0000</span>120.', "Pay 120."),
    ('Pay 1<span style="visibility:hidden">0</span>20.', "Pay 1 20."),
    ('<div style="visibility:hidden">No <b style="visibility:visible">Yes</b></div>', "Yes"),
    ('<p hidden>No</p><p hidden="until-found">Found</p><dialog>No</dialog>', "Found"),
    (styled("#a{display:block} .x{display:none}", '<p id=a class=x>Yes<p class=x>No<p class=x style="display:block">Too'), "Yes\n\nToo"),
    (styled("@media print{p{display:none}} @media(max-width:600px){p{display:none}} p::after{display:none}", "<p>Yes"), "Yes"),
    (styled(".m{display:none} @media screen and (min-width:40em){.m{display:block} .s{display:none}}", "<p class=m>Wide<p class=s>Small"), "Wide"),
    (styled(".tab-pane,.collapse,[role=tabpanel]{display:none}", "<div class=tab-pane>A<i hidden>No</i></div><div class=collapse>B</div><div role=tabpanel hidden>C</div>"), "A\n\nB\n\nC"),
    ('<div><button aria-controls="x">Q</button><hr><p id="x" style="display:none">A</p></div>', "Q\n\nA"),
    (styled(".a,.b,.c{display:none} .q:hover .a,.b.open{display:block}", "<div class=q><p class=a>A<p class=b>B<p class=c>C</div>"), "A\n\nB"),
    ('<table><tr><th>A<th>B<tr><td style="opacity:0">1<td>2</table>', "| A | B |\n|  | 2 |"),
    ('<pre><span style="display:flex"><b>go</b><b>()</b></span></pre>', "go()"),
    ('Pay <x-old hidden>80</x-old> 120.', "Pay 120."),
    ('<ol type="a">\n<li>x</li>\n\n<li>y</li>\n</ol>', "a. x\nb. y"),
    ("<details><summary>Q</summary><p>A</p></details>", "Q\n\nA"),
    ("<ol reversed><li>c<li hidden>x<li>b<li>a</ol>", "3. c\n2. b\n1. a"),
    ('<ol type="a" start="26"><li>x<li>y<ol type="I" start="4"><li>z</ol></ol>', "z. x\naa. y\n  IV. z"),
    ('<ol><li>a<li value="7">b<li><li>c</ol><ol style="list-style: lower-roman"><li>d</ol>', "1. a\n7. b\n9. c\ni. d"),
    ("Pay <strike>30</strike>60, <s>1</s><del>2</del>3.", "Pay ~~30~~60, ~~1~~~~2~~3."),
    (styled(".was{text-decoration:red line-through}", 'Pay <span class="was">30</span>45.'), "Pay ~~30~~45."),
    ('<div style="text-decoration:line-through">\n\nPay 30.\n\n</div>\n\nPay 45.', "~~Pay 30.~~\n\nPay 45."),
    ("Is 10<sup>-3</sup>, 2<sup>n+1</sup>, 10<sup>6</sup>5, H<sub>2</sub>O, 101<sub>2</sub>", "Is 10^-3, 2^(n+1), 10^6 5, H2O, 101_2"),
    ('Is 3<sup>1</sup>/<sub>2</sub>, 10<span style="vertical-align:super">6</span>', "Is 3 1/2, 10^6"),
    ('Is <span style="display:flex"><b>30</b><b>45</b></span>', "Is 30 45"),
    ("Is 3<math><mfrac><mn>1</mn><mn>2</mn></mfrac></math> cups", "Is 3 1/2 cups"),
    ("Is <math><semantics><mrow><msup><mi>x</mi><mn>2</mn></msup><mo>=</mo><mfrac><mrow><mi>a</mi><mo>+</mo><mn>1</mn></mrow><msqrt><mn>2</mn></msqrt></mfrac></mrow><annotation>tex</annotation></semantics></math>.", "Is x^2=(a+1)/(√2)."),
    ('Name <input value="Kim"> <input type="PASSWORD" value="no"><input type="hidden" value="no"><input type="checkbox" checked>Oars <input type="radio">Sail', "Name Kim [x] Oars [ ] Sail"),
    ("Boat <select><option>Skiff<option selected>Canoe</select> Note <textarea>Late</textarea>", "Boat Canoe Note Late"),
    ("At <ruby>東<rp>(</rp><rt>とう</rt><rp>)</rp>京<rt>きょう</rt></ruby>", "At 東京(とうきょう)"),
    ("<p>" + '<font size="2">a ' * 400, "a " * 399 + "a"),
]  # fmt: skip


@pytest.mark.parametrize("name", ["a.html", "a.md"])
@pytest.mark.parametrize(("page", "expected"), IN_BOTH, ids=range(len(IN_BOTH)))
def test_html_reads_as_in_a_browser(tmp_path, name, page, expected):
    assert texts(tmp_path, name, page) == [expected]


NOTES = [
    ("a.md", "# Canoes\nTen.[^a] Not `[^a]`.\n# Oars\nTwo.\n\n[^a]: A *day*,\n  or less.\n\n    Cash.\n[^b]: Stray.", ["Ten. [footnote: A day, or less. Cash.] Not [^a].", "Two.\n\n[^b]: Stray."]),
    ("a.md", "# Canoes[^1]\n|a|\n|-|\n|10[^1]|\n\n[^1]: x|y", ["[footnote: x|y]\n\n| a |\n| 10 [footnote: x|y] |"]),
    ("a.rst", "Canoes\n======\n\nTen. [#]_\n\nOars\n====\n\nb) Two.\n\n.. [#] A day.\n", ["Ten. [footnote: A day.]", "b. Two."]),
    ("a.html", '<h2>Canoes</h2><p>10<sup><a href="#n" class="footnote-ref">1</a></sup>.<h2>Oars</h2>Two.<footer><ol><li id="n"><p>A day. <a class="footnote-back" href="#r">↩</a></ol></footer>', ["10 [footnote: A day.].", "Two."]),
    ("a.html", '<h2>Canoes<a href="#n">*</a></h2><p>Ten.<h2>Oars</h2>Two.<aside hidden id="n" role="doc-footnote">A day.</aside>', ["[footnote: A day.]\n\nTen.", "Two."]),
]  # fmt: skip


@pytest.mark.parametrize(("name", "content", "expected"), NOTES, ids=range(len(NOTES)))
def test_a_footnote_stays_with_its_mark(tmp_path, name, content, expected):
    assert texts(tmp_path, name, content) == expected


def test_no_sentence_ends_between_a_mark_and_the_end_of_its_note():
    sentences = ["It is ten. [footnote: A day. Or less.]", "Oars [footnote: See [2]. Wood.] Ltd has two.", "Go."]
    text = " ".join(sentences)
    assert [text[start:end] for start, end in sentence_spans(text)] == sentences


TEMPLATES = [
    ('Ask {% slack_channel "admins" %} or {{< team "Ops" >}} or {% who Kim %}.', "Ask admins or Ops or Kim."),
    ('{% alert "Mind the gap", "warning" %}\nStep up.\n{% endalert %}', "Mind the gap Step up."),
    ('Ask {% channel\n  "a" "A and/or B" %}.{% comment %}No.{% endcomment %}', "Ask A and/or B."),
    ('Use `{% a "b" %}`, <code>{% a "b" %}</code>, {% raw %}{% a "b" %}{% endraw %}', 'Use {% a "b" %}, {% a "b" %}, {% a "b" %}'),
    ('So:\n\n    {% a "b" %}\n\n```\n{% a "b" %}\n```', 'So:\n\n{% a "b" %}\n\n{% a "b" %}'),
]  # fmt: skip


@pytest.mark.parametrize("top", ["", "---\na: b\n---\n"])
@pytest.mark.parametrize(("content", "expected"), TEMPLATES, ids=range(len(TEMPLATES)))
def test_template_tags_leave_their_words(tmp_path, top, content, expected):
    assert texts(tmp_path, "a.md", top + content) == [expected]


def test_a_page_about_templates_keeps_their_syntax(tmp_path):
    prose = "Write {% if user %} and {% endif %} around {{ user }}, or open a {% comment %} or a {% raw %} block."
    assert texts(tmp_path, "a.md", prose) == [prose]


@pytest.mark.parametrize(
    ("declaration", "encoding", "text"),
    [
        ('<meta charset="iso-8859-2">', "iso-8859-2", "Łódź śpi"),
        ('<meta http-equiv="Content-Type" content="text/html; charset=koi8-r">', "koi8-r", "Лодка"),
        ('<?xml version="1.0" encoding="EUC-JP"?>', "euc-jp", "東京"),
        ('<meta charset="latin1">', "cp1252", "5 €"),
        ('<meta charset="latin1">', "utf-8-sig", "5 €"),
        ('<meta charset="utf-16">', "utf-8", "5 €"),
    ],
)
def test_a_declared_encoding(tmp_path, declaration, encoding, text):
    assert texts(tmp_path, "a.html", f"{declaration}<p>{text}".encode(encoding)) == [text]


def test_what_cannot_be_read_is_counted(tmp_path):
    with pytest.warns(UserWarning, match="1 character cannot be read as utf-8"):
        texts(tmp_path, "a.html", b'<meta charset="utf-8">caf\xe9 noir')
    with pytest.warns(UserWarning, match="skipped 2 embedded frames or drawings"):
        texts(tmp_path, "a.html", "A<iframe></iframe><iframe hidden></iframe><svg><text>9</text></svg><svg></svg>")


def test_a_terminals_codes_stay_out(tmp_path):
    log = "\x1b[1;31mERROR\x1b(B\x1b[m disk \x1b]8;;file:///a\x07full\x1b]8;;\x07\x1b[K\n"
    assert texts(tmp_path, "build.txt", log * 2) == ["ERROR disk full\nERROR disk full"]


def test_a_table_in_a_cell_leaves_the_rows_around_it(tmp_path):
    page = "<table><tr><td>Boat<td>Price<tr><td>Canoe<td><table><tr><td>15<td>20</table><tr><td>Punt<td>9</table>"
    assert texts(tmp_path, "a.html", page) == ["| Boat | Price |\n| Canoe | 15 20 |\n| Punt | 9 |"]


def test_small_type_that_is_moved_up_is_a_superscript(tmp_path):
    page = '<p>10<span style="font-size: 0.58em; position: relative; top: -0.33em">6</span></p>'
    assert texts(tmp_path, "a.html", page) == ["10^6"]
