"""A Word document as its pages show it."""

import zipfile

import docx
import pytest
from pptx.chart.data import CategoryChartData
from pptx.enum.chart import XL_CHART_TYPE

from emdr2_hf import InputError, load_passages
from emdr2_hf.data.documents import office
from office_files import NAMESPACES, OOXML, XMLNS, math, parts, parts_with_warnings, smart_art, term, text


@pytest.fixture
def write(tmp_path):
    def write(body, links=(), prolog="", **others):
        """Each further part is given by its kind, which is its id too. Styles and their like lack their root."""
        path = tmp_path / "a.docx"
        with zipfile.ZipFile(path, "w") as file:
            main = "application/vnd.openxmlformats-officedocument.wordprocessingml.document.main+xml"
            types = '<Default Extension="xml" ContentType="application/xml"/>'
            types += f'<Override PartName="/word/document.xml" ContentType="{main}"/>'
            file.writestr("[Content_Types].xml", f'<Types xmlns="{OOXML}/package/2006/content-types">{types}</Types>')
            file.writestr("_rels/.rels", relationships([("main", "officeDocument", "word/document.xml")]))
            file.writestr("word/document.xml", f"{prolog}<w:document {XMLNS}><w:body>{body}</w:body></w:document>")
            for kind, xml in others.items():
                root = {"header": "hdr", "footer": "ftr"}.get(kind, kind)
                file.writestr(f"word/{kind}.xml", xml if "xmlns" in xml else f"<w:{root} {XMLNS}>{xml}</w:{root}>")
            targets = [(kind, kind, f"{kind}.xml") for kind in others]
            for part, key, address in links:
                if part == "document":
                    targets.append((key, "hyperlink", address))
                else:
                    file.writestr(f"word/_rels/{part}.xml.rels", relationships([(key, "hyperlink", address)]))
            file.writestr("word/_rels/document.xml.rels", relationships(targets))
        return path

    return write


def relationships(targets):
    rows = (f'<Relationship Id="{key}" Type="{NAMESPACES["r"]}/{kind}" Target="{to}"/>' for key, kind, to in targets)
    return f'<Relationships xmlns="{OOXML}/package/2006/relationships">{"".join(rows)}</Relationships>'


def tag(name, value):
    return f'<w:{name} w:val="{value}"/>'


def r(words, properties=""):
    return f'<w:r><w:rPr>{properties}</w:rPr><w:t xml:space="preserve">{words}</w:t></w:r>'


def p(*pieces, properties=""):
    runs = "".join(piece if piece.startswith("<") else r(piece) for piece in pieces)
    return f"<w:p><w:pPr>{properties}</w:pPr>{runs}</w:p>"


def style(key, inside, kind="paragraph"):
    return f'<w:style w:type="{kind}" w:styleId="{key}">{inside}</w:style>'


def row(*cells, properties=""):
    inside = "".join(f"<w:tc>{cell if cell.startswith('<') else p(cell)}</w:tc>" for cell in cells)
    return f"<w:tr><w:trPr>{properties}</w:trPr>{inside}</w:tr>"


def field(code, shown="", form=""):
    start = f'<w:r><w:fldChar w:fldCharType="begin">{form}</w:fldChar></w:r>'
    code = code if code.startswith("<") else f"<w:r><w:instrText>{code}</w:instrText></w:r>"
    middle = '<w:r><w:fldChar w:fldCharType="separate"/></w:r>' + r(shown) if shown else ""
    return f'{start}{code}{middle}<w:r><w:fldChar w:fldCharType="end"/></w:r>'


def drawing(content, properties=""):
    graphic = f"<a:graphic><a:graphicData>{content}</a:graphicData></a:graphic>"
    return f'<w:drawing><wp:inline><wp:docPr id="1" {properties}/>{graphic}</wp:inline></w:drawing>'


def level(number, kind, pattern, more=""):
    rules = tag("start", 1) + tag("numFmt", kind) + more + tag("lvlText", pattern)
    return f'<w:lvl w:ilvl="{number}">{rules}</w:lvl>'


def definition(key, *levels):
    return f'<w:abstractNum w:abstractNumId="{key}">{"".join(levels)}</w:abstractNum>'


def num(key, defined_by, overrides=""):
    return f'<w:num w:numId="{key}">{tag("abstractNumId", defined_by)}{overrides}</w:num>'


def item(words, key=1, depth=0, more=""):
    return p(words, properties=f"<w:numPr>{tag('ilvl', depth)}{tag('numId', key)}</w:numPr>{more}")


HIDDEN = "<w:vanish/>"
RAISED = tag("vertAlign", "superscript")
STEPS = definition(1, level(0, "decimal", "%1."), level(1, "lowerLetter", "%2)"), level(2, "lowerRoman", "(%3)"))


def test_hidden_and_deleted_text_stays_out(write):
    styles = style("Secret", f"<w:rPr>{HIDDEN}</w:rPr>") + style("Draft", tag("basedOn", "Secret"))
    styles += style("Key", f"<w:rPr>{HIDDEN}</w:rPr>", "character")
    body = p("It costs ", r("99", HIDDEN), r("88", tag("rStyle", "Key")), "<w:del>" + r("77") + "</w:del>", "120.")
    body += p("Unseen. ", r("Seen.", tag("vanish", 0)), properties=tag("pStyle", "Draft"))
    body += p("One ", properties="<w:rPr><w:del/></w:rPr>") + p(f"<w:ins>{r('line.')}</w:ins>")
    body += p(f"<w:moveFrom>{r('Moved')}</w:moveFrom>", "<w:r>" + drawing("", 'hidden="1" descr="Old"') + "</w:r>")
    rows = row("A", "B") + row("1", "2", properties="<w:hidden/>") + row("3", "4", properties="<w:del/>")
    body += f"<w:tbl>{rows}{row('6', properties=tag('gridBefore', 1))}</w:tbl>"
    assert text(write(body, styles=styles)) == "It costs 120.\n\nSeen.\n\nOne line.\n\n| A | B |\n|  | 6 |"


def test_a_hidden_row_passes_no_label_on(write):
    starts, goes_on = f"<w:tcPr>{tag('vMerge', 'restart')}</w:tcPr>", "<w:tcPr><w:vMerge/></w:tcPr><w:p/>"
    rows = row(starts + p("North"), "1") + row(goes_on, "2") + row(starts + p("South"), "3", properties="<w:hidden/>")
    assert text(write(f"<w:tbl>{rows}{row(goes_on, '4')}</w:tbl>")) == "| North | 1 |\n| North | 2 |\n|  | 4 |"


def test_lists_keep_their_numbers(write):
    """A hidden item uses up its number, as in LibreOffice, and a deleted one does not."""
    restart = f'<w:lvlOverride w:ilvl="0">{tag("startOverride", 7)}</w:lvlOverride>'
    roman = f'<w:lvlOverride w:ilvl="0">{level(0, "upperRoman", "Part %1")}</w:lvlOverride>'
    numbering = STEPS + definition(2, level(0, "bullet", "o")) + num(1, 1) + num(2, 1, restart) + num(3, 1, roman)
    body = item("A") + item("B", depth=1) + item("C", depth=2) + item("D", depth=2) + p("Pause.")
    body += item(f"<w:del>{r('Deleted')}</w:del>", more="<w:rPr><w:del/></w:rPr>")
    body += item(r("Hidden", HIDDEN), more=f"<w:rPr>{HIDDEN}</w:rPr>") + item("E") + item("F", depth=1)
    body += item("G", 2) + item("H", 2) + item("I", 3) + item("J", 4) + item("K", 0)
    assert text(write(body, numbering=numbering + num(4, 2))).splitlines() == [
        *["1. A", "  a) B", "    (i) C", "    (ii) D", "", "Pause.", ""],
        *["3. E", "  a) F", "7. G", "8. H", "Part IX I", "- J", "", "K"],
    ]


def test_numbers_in_a_table_and_through_a_list_style(write):
    numbering = STEPS + definition(2, tag("numStyleLink", "Steps")) + num(1, 1) + num(2, 2)
    styles = style("Steps", f"<w:pPr><w:numPr>{tag('numId', 1)}</w:numPr></w:pPr>", "numbering")
    rows = row("No.", "Task") + row(item("", 2), "Rinse") + row(item("", 2), item("Lock", 1, 1))
    path = write(f"<w:tbl>{rows}</w:tbl>", numbering=numbering, styles=styles)
    assert text(path) == "| No. | Task |\n| 1. | Rinse |\n| 2. | a) Lock |"


def test_headings_are_numbered_through_their_styles(write):
    second = level(1, "decimal", "%1.%2", tag("pStyle", "Clause") + "<w:isLgl/>")
    numbering = definition(1, level(0, "upperRoman", "%1", tag("pStyle", "Titre1")), second) + num(1, 1)
    numbered = f"<w:numPr>{tag('numId', 1)}</w:numPr>"
    styles = style("Titre1", f"{tag('name', 'heading 1')}<w:pPr>{numbered}</w:pPr>")
    styles += style("Clause", f"<w:pPr>{numbered}{tag('outlineLvl', 1)}</w:pPr>")
    body = p("Terms", properties=tag("pStyle", "Title"))
    for key, words in [("Titre1", "Scope"), ("Titre1", "Fees"), ("Clause", "Boats")]:
        body += p(words, properties=tag("pStyle", key)) + p("Text.")
    titles = [title for title, _ in parts(write(body, numbering=numbering, styles=styles))]
    assert titles == ["Terms > I Scope", "Terms > II Fees", "Terms > II Fees > 2.1 Boats"]


def test_steps_go_on_in_words_own_template(tmp_path):
    document = docx.Document()
    for words, name in [("Count", "List Number"), ("Mind the step.", "Normal"), ("Lock", "List Number")]:
        document.add_paragraph(words, name)
    document.save(tmp_path / "a.docx")
    assert text(tmp_path / "a.docx") == "1. Count\n\nMind the step.\n\n2. Lock"


def test_a_note_stays_with_its_mark(write):
    def mark(kind, key):
        return f'<w:r><w:rPr>{RAISED}</w:rPr><w:{kind}Reference w:id="{key}"/></w:r>'

    own_mark = '<w:r><w:footnoteReference w:customMarkFollows="1" w:id="3"/><w:t>7</w:t></w:r>'
    notes = f'<w:footnote w:id="1">{p("<w:r><w:footnoteRef/></w:r>", " Or 9.", r("Or 0.", HIDDEN))}{p("Ask.")}'
    notes += f'</w:footnote><w:footnote w:id="2">{p("Since May.")}</w:footnote>'
    notes += f'<w:footnote w:id="3">{p("Net.")}</w:footnote>'
    heading = tag("pStyle", "Heading2")
    body = p("Canoes", mark("footnote", 2), properties=heading)
    body += p("Pay 15", mark("footnote", 1), mark("endnote", 1), ".")
    body += p("Boats", properties=heading) + p("Pay 40", own_mark)
    assert parts(write(body, footnotes=notes, endnotes=f'<w:endnote w:id="1">{p("Cash.")}</w:endnote>')) == [
        ("a > Canoes", "[footnote: Since May.]\n\nPay 15 [footnote: Or 9. Ask.] [endnote: Cash.]."),
        ("a > Boats", "Pay 40 [footnote: Net.]"),
    ]


def check_box(state):
    return field("FORMCHECKBOX", form=f"<w:ffData><w:checkBox>{tag('default', 0)}{state}</w:checkBox></w:ffData>")


def control(properties, content):
    return f"<w:sdt><w:sdtPr>{properties}</w:sdtPr><w:sdtContent>{content}</w:sdtContent></w:sdt>"


CHOICES = f"<w:ffData><w:ddList>{tag('result', 1)}{tag('listEntry', 'Oar')}{tag('listEntry', 'Sail')}</w:ddList>"
TICKED = '<w14:checkbox><w14:checked w14:val="1"/></w14:checkbox>'
RUBY = f"<w:r><w:ruby><w:rubyPr/><w:rt>{r('とう')}</w:rt><w:rubyBase>{r('東')}</w:rubyBase></w:ruby></w:r>"
HALF = math("f", num="1", den="2")
SQUARE = math("sSup", e="x", sup="2")


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        (["Due ", f'<w:fldSimple w:instr="DATE">{r("3 May")}</w:fldSimple>'], "Due 3 May"),
        ([field("<w:r><w:instrText>IF </w:instrText></w:r>" + field("REF x", "unseen"), "Yes")], "Yes"),
        ([field("FORMTEXT", "Blue Heron"), field('XE "boats"')], "Blue Heron"),
        ([field("FORMDROPDOWN", form=f"{CHOICES}</w:ffData>")], "Sail"),
        ([check_box("<w:checked/>"), "Oars", check_box(""), " Sail"], "[x] Oars [ ] Sail"),
        ([control(TICKED, r("☒")), " Paid by ", control("<w:dropDownList/>", r("card"))], "[x] Paid by card"),
        (['<w:r><w:fldChar w:fldCharType="begin"/></w:r>', "Never closed"], "Never closed"),
        ([RUBY, "京"], "東(とう)京"),
        (['<w:r><w:sym w:font="Symbol" w:char="F0B1"/></w:r>', "5 ", r("W", '<w:rFonts w:ascii="Symbol"/>')], "±5 Ω"),
        ([r("30", "<w:dstrike/>"), " 45"], "~~30~~ 45"),
        (["10", r("-", RAISED + "<w:b/>"), r("3", RAISED)], "10^-3"),
        (["10", r("6", tag("rStyle", "Up"))], "10^6"),
        (["12", '<w:r><w:br w:type="page"/></w:r>', "34", "<w:r><w:ptab/></w:r>", "56"], "12\n34 56"),
        (["Add 3", f"<m:oMath>{HALF}</m:oMath>", "."], "Add 3 1/2."),
        ([f"<m:oMathPara><m:oMath>{term(3)}{HALF}{term(4)}</m:oMath></m:oMathPara>"], "3 1/2 4"),
        ([f"<m:oMath>{term(3)}{SQUARE}{term(5)}</m:oMath>"], "3x^2 5"),
        ([f"<m:oMath>{math('f', num='a+b', den=math('rad', e='2x'))}</m:oMath>"], "(a+b)/(√(2x))"),
        ([f"<m:oMath>{math('func', fName='log', e='2')}{math('box', e='3')}</m:oMath>"], "log 2 3"),
        ([f"<m:oMath>{math('nary', sub='0', sup='1', e=math('d', e='x'))}</m:oMath>"], "∫_0^1 (x)"),
        (["See", "<w:r>" + drawing("", 'descr="a red &lt;buoy&gt;"') + "</w:r>", "."], "See a red <buoy>."),
    ],
)
def test_what_a_line_shows(write, pieces, expected):
    assert text(write(p(*pieces), styles=style("Up", f"<w:rPr>{RAISED}</w:rPr>", "character"))) == expected


def test_a_text_box_is_read_once(write):
    content = f"<w:txbxContent>{p('In the box.')}</w:txbxContent>"
    modern = drawing(f"<wps:wsp><wps:txbx>{content}</wps:txbx></wps:wsp>")
    older = f"<w:pict><v:oval><v:textbox>{content}</v:textbox></v:oval></w:pict>"
    both = f"<mc:AlternateContent><mc:Choice>{modern}</mc:Choice><mc:Fallback>{older}</mc:Fallback>"
    for box in (modern, older, f"{both}</mc:AlternateContent>"):
        assert text(write(p("Before", f"<w:r>{box}</w:r>", " it.") + p("End."))) == "Before it.\n\nIn the box.\n\nEnd."


def test_charts_and_smart_art(write):
    data = CategoryChartData()
    data.categories = ["May", "June"]
    data.add_series("Hires <all>", [12, 30.5])
    body = p("<w:r>" + drawing('<c:chart r:id="chart"/>') + drawing('<dgm:relIds r:dm="diagramData"/>') + "</w:r>")
    path = write(body, chart=data.xml_bytes(XL_CHART_TYPE.PIE).decode(), diagramData=smart_art())
    assert text(path) == "Chart:\n\n|  | Hires <all> |\n| May | 12 |\n| June | 30.5 |\n\n- Kim\n  - Ada\n  - Bo"


def test_links_keep_their_targets(write):
    body = p(f'<w:hyperlink r:id="one">{r("form")}</w:hyperlink>', '<w:r><w:footnoteReference w:id="1"/></w:r>')
    body += p(field(r'HYPERLINK "https://example.org/b" \l "top" \o "A tip"', "map"))
    notes = f'<w:footnote w:id="1"><w:p><w:hyperlink r:id="one">{r("rules")}</w:hyperlink></w:p></w:footnote>'
    links = [("document", "one", "https://example.org/a"), ("footnotes", "one", "https://example.org/c")]
    markdown = office.read_docx(write(body, links, footnotes=notes))
    for words, page in [("form", "a"), ("map", "b#top"), ("rules", "c")]:
        assert f"[{words}](<https://example.org/{page}>)" in markdown


def test_headers_and_footers_are_read_once_if_they_say_something(write):
    section = '<w:sectPr><w:headerReference w:type="{}" r:id="header"/><w:footerReference r:id="footer"/></w:sectPr>'
    margins = {"header": p("Valid from 2026"), "footer": p("Page ", field("PAGE", "1"))}
    body = p("One.", properties=section.format("default")) + p("Two.") + section.format("default")
    assert text(write(body, **margins)) == "Page header: Valid from 2026\n\nOne.\n\nTwo."
    assert text(write(p("One.") + section.format("first"), **margins)) == "One."


def test_one_warning_counts_what_was_not_read(write):
    embedded = "<w:r><w:object><v:shape/><o:OLEObject/></w:object></w:r>"
    body = p("Text.", embedded, embedded, "<w:novelty/><w:novelty/><w:permStart/>", properties=tag("pStyle", "Odd"))
    with pytest.warns(UserWarning, match="could not read") as caught:
        assert parts_with_warnings(write(body + "<w:altChunk/>")) == [("a", "Text.")]
    [warning] = caught
    assert str(warning.message).endswith("could not read 2 embedded objects, 1 inserted file, 2 <novelty> elements.")


def test_entities_and_deep_nesting_are_refused(write, tmp_path):
    (tmp_path / "private").write_text("secret")
    prolog = f'<!DOCTYPE d [<!ENTITY e SYSTEM "{(tmp_path / "private").as_uri()}">]>'
    with pytest.raises(InputError, match="declares XML entities"):
        load_passages(write(p("&e;"), prolog=prolog))
    with pytest.raises(InputError, match="depth"):
        load_passages(write("<w:tbl><w:tr><w:tc>" * 500 + "</w:tc></w:tr></w:tbl>" * 500))


def test_white_text_needs_shading_to_be_read(write):
    white = tag("color", "FFFFFF")
    runs = [(white + '<w:shd w:fill="000080"/>', "Seen"), (white, "Secret")]
    body = "".join(f"<w:p><w:r><w:rPr>{look}</w:rPr><w:t>{words}</w:t></w:r></w:p>" for look, words in runs)
    assert load_passages(write(body))["text"][0] == "Seen"
