"""An OpenDocument text as its pages show it."""

import zipfile

import pytest

from emdr2_hf import InputError, load_passages
from emdr2_hf.data.documents import office
from office_files import parts, parts_with_warnings, text

PREFIXES = {"draw": "drawing", "svg": "svg-compatible"}
XMLNS = 'xmlns:xlink="http://www.w3.org/1999/xlink" ' + " ".join(
    f'xmlns:{prefix}="urn:oasis:names:tc:opendocument:xmlns:{PREFIXES.get(prefix, prefix)}:1.0"'
    for prefix in ("office", "text", "style", "table", "draw", "svg", "form", "chart")
)


@pytest.fixture
def write(tmp_path):
    def write(body, styles="", pages="", others=()):
        with zipfile.ZipFile(tmp_path / "a.odt", "w") as file:
            file.writestr("content.xml", content(f"<office:text>{body}</office:text>"))
            shared = f"<office:styles>{styles}</office:styles><office:master-styles>{pages}</office:master-styles>"
            file.writestr("styles.xml", f"<office:document-styles {XMLNS}>{shared}</office:document-styles>")
            for name, xml in others:
                file.writestr(name, xml)
        return tmp_path / "a.odt"

    return write


def content(body):
    return f"<office:document-content {XMLNS}><office:body>{body}</office:body></office:document-content>"


def p(words, name=""):
    return f'<text:p text:style-name="{name}">{words}</text:p>'


def span(words, name):
    return f'<text:span text:style-name="{name}">{words}</text:span>'


def style(name, properties, family="text", parent=""):
    start = f'<style:style style:name="{name}" style:family="{family}" style:parent-style-name="{parent}">'
    return f"{start}<style:text-properties {properties}/></style:style>"


def items(*contents, attributes=""):
    inside = "".join(f"<text:list-item>{one}</text:list-item>" for one in contents)
    return f"<text:list {attributes}>{inside}</text:list>"


def cell(words, attributes=""):
    return f"<table:table-cell {attributes}>{p(words)}</table:table-cell>"


def table(*rows):
    return "<table:table>" + "".join(f"<table:table-row>{row}</table:table-row>" for row in rows) + "</table:table>"


def test_headings_keep_their_numbers_and_notes_their_marks(write):
    outline = '<text:outline-level-style text:level="1" style:num-format="1"/>'
    outline += '<text:outline-level-style text:level="2" style:num-format="1" text:display-levels="2"/>'
    note = f"<text:note><text:note-citation>1</text:note-citation><text:note-body>{p('Or 9.')}</text:note-body>"
    body = p("Terms", "Title")
    for level, heading, words in [(1, "Scope", "All."), (1, "Fees", "Few."), (2, "Canoes", f"15{note}</text:note>.")]:
        body += f'<text:h text:outline-level="{level}">{heading}</text:h>{p(words)}'
    styles = style("Title", "", "paragraph") + f"<text:outline-style>{outline}</text:outline-style>"
    assert parts(write(body, styles)) == [
        ("Terms > 1 Scope", "All."),
        ("Terms > 2 Fees", "Few."),
        ("Terms > 2 Fees > 2.1 Canoes", "15 [footnote: Or 9.]."),
    ]


def test_lists_keep_their_numbers(write):
    levels = '<text:list-level-style-number text:level="1" style:num-format="I" style:num-suffix="."/>'
    levels += '<text:list-level-style-number text:level="2" style:num-format="a" style:num-suffix=")"/>'
    steps = 'text:style-name="Steps"'
    body = items(p("A") + items(p("B"), p("C")), p("D"), attributes=f'{steps} xml:id="first"') + p("Pause.")
    body += items(p("E"), attributes=steps) + items(p("F"), attributes=f'{steps} text:continue-list="first"')
    body += items(p("G"), attributes=f'{steps} text:continue-numbering="true"') + p("Pause.") + items(p("H"))
    path = write(body, f'<text:list-style style:name="Steps">{levels}</text:list-style>')
    assert text(path) == "I. A\n  a) B\n  b) C\nII. D\n\nPause.\n\nI. E\nIII. F\nIV. G\n\nPause.\n\n- H"


def test_what_is_hidden_stays_out(write):
    styles = style("Key", 'text:display="none"') + style("Secret", 'text:display="none"', "paragraph")
    styles += style("Draft", "", "paragraph", "Secret")
    body = f"<text:tracked-changes><text:deletion>{p('Deleted')}</text:deletion></text:tracked-changes>"
    body += p(f"It {span('never ', 'Key')}costs<office:annotation>{p('Why?')}</office:annotation> 120.")
    body += p("Draft", "Draft") + f'<text:section text:display="none">{p("Old")}</text:section>'
    body += p('<text:hidden-paragraph text:is-hidden="true"/>Unseen')
    body += p('<text:hidden-text text:is-hidden="true">Unseen</text:hidden-text>')
    assert text(write(f"{body}<text:section>{p('New.')}</text:section>", styles)) == "It costs 120.\n\nNew."


def test_what_a_line_shows(write):
    styles = style("Up", 'style:text-position="super 58%"') + style("Out", 'style:text-line-through-style="solid"')
    forms = '<office:forms><form:checkbox xml:id="c" form:current-state="checked" form:label="Paid"/></office:forms>'
    frame = f"<draw:frame><draw:text-box>{p('In the box.')}</draw:text-box></draw:frame>"
    body = p(f'10{span(6, "Up")}<text:s text:c="999999999"/>{span(30, "Out")} 45{frame}')
    body += p('<draw:control draw:control="c"/> on <text:date>3 May</text:date>')
    assert text(write(forms + body, styles)) == "10^6 ~~30~~ 45\n\nIn the box.\n\n[x] Paid on 3 May"


def test_an_equation(write):
    half = "<mfrac><mn>1</mn><mn>2</mn></mfrac><annotation>1 over 2</annotation>"
    math = f'<math xmlns="http://www.w3.org/1998/Math/MathML"><semantics>{half}</semantics></math>'
    body = p('Add 3<draw:frame><draw:object xlink:href="./Half"/></draw:frame> cups.')
    assert text(write(body, others=[("Half/content.xml", math)])) == "Add 3 1/2 cups."


def test_tables_and_charts(write):
    merged = cell("North", 'table:number-rows-spanned="2"') + cell(1)
    body = table(cell("Fee", 'table:number-columns-repeated="2"'), merged, "<table:covered-table-cell/>" + cell(2))
    chart = f"<chart:title>{p('Hires')}</chart:title>{table(cell('') + cell('Boats'), cell('May') + cell(12))}"
    others = [("Object 1/content.xml", content(f"<office:chart><chart:chart>{chart}</chart:chart></office:chart>"))]
    body += p('<draw:frame><draw:object xlink:href="./Object 1"/></draw:frame>')
    assert text(write(body, others=others)).split("\n\n") == [
        "| Fee | Fee |\n| North | 1 |\n| North | 2 |",
        "Chart: Hires",
        "|  | Boats |\n| May | 12 |",
    ]


def test_a_header_is_read_if_it_says_something(write):
    margins = f"<style:header>{p('Valid from 2026')}</style:header>"
    margins += f"<style:footer>{p('Page <text:page-number>1</text:page-number>')}</style:footer>"
    pages = f'<style:master-page style:name="Standard">{margins}</style:master-page>'
    pages += f'<style:master-page style:name="Unused"><style:header>{p("From 1999")}</style:header></style:master-page>'
    assert text(write(p("One."), pages=pages)) == "Page header: Valid from 2026\n\nOne."


def test_links_keep_their_targets(write):
    path = write(p('<text:a xlink:href="https://example.org/a">form</text:a>'))
    assert "[form](<https://example.org/a>)" in office.read_odt(path)


def test_what_cannot_be_read_is_named(write):
    with pytest.warns(UserWarning, match=r"could not read 1 embedded object\.$"):
        assert parts_with_warnings(write(p("Text.<draw:frame><draw:object-ole/></draw:frame>"))) == [("a", "Text.")]
    with pytest.raises(InputError, match="has a password"):
        load_passages(write("", others=[("META-INF/manifest.xml", "<manifest><encryption-data/></manifest>")]))
