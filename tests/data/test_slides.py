"""A presentation as its audience sees it."""

import datetime
import io
import random
import zipfile

import pptx
import pytest
from PIL import Image
from pptx.chart.data import CategoryChartData, XyChartData
from pptx.enum.chart import XL_CHART_TYPE
from pptx.opc.package import Part
from pptx.opc.packuri import PackURI
from pptx.oxml import parse_xml
from pptx.util import Cm

from emdr2_hf import InputError, load_passages
from emdr2_hf.data.documents import office
from office_files import NAMESPACES, XMLNS, math, parts, parts_with_warnings, smart_art, text


@pytest.fixture
def deck():
    return pptx.Presentation()


@pytest.fixture
def slide(deck):
    return deck.slides.add_slide(deck.slide_layouts[6])


@pytest.fixture
def saved(deck, tmp_path):
    def saved():
        deck.save(tmp_path / "a.pptx")
        return tmp_path / "a.pptx"

    return saved


def box(parent, words, left=1, top=1, width=8, height=1):
    shape = parent.shapes.add_textbox(Cm(left), Cm(top), Cm(width), Cm(height))
    shape.text = words
    return shape


def add_paragraphs(shape, *contents):
    for content in contents:
        shape.element.txBody.append(parse_xml(f"<a:p {XMLNS}>{content}</a:p>"))


def r(words, properties=""):
    return f"<a:r><a:rPr {properties}/><a:t>{words}</a:t></a:r>"


def test_what_is_hidden_stays_out_and_notes_say_what_they_are(deck, saved):
    hidden, shown = (deck.slides.add_slide(deck.slide_layouts[5]) for _ in range(2))
    hidden.shapes.title.text = hidden.notes_slide.notes_text_frame.text = "Old"
    hidden.element.set("show", "0")
    shown.shapes.title.text = "Fees"
    shown.notes_slide.notes_text_frame.text = "Or 9."
    box(shown, "Pay 15.")
    box(shown, "Parked", left=-20)
    group = shown.shapes.add_group_shape()
    box(group, "In a hidden group")
    for shape in (group, box(shown, "Hidden")):
        shape.element.xpath("*/p:cNvPr")[0].set("hidden", "1")
    assert parts(saved(), "slide") == [("a > Fees", "Pay 15.\n\nSpeaker's notes: Or 9.", 2)]


@pytest.mark.parametrize(
    "boxes",
    [
        [("North", 1, 2), ("At 07:30", 1, 3), ("South", 1, 8), ("At 11:00", 1, 9)],
        [("North", 1, 2), ("At 07:30", 1, 5), ("South", 10, 2), ("At 11:00", 10, 5)],
        [("North", 1, 2), ("At 07:30", 15, 2.1), ("South", 1, 3), ("At 11:00", 15, 2.9)],
        [("Owner:", 1, 2), ("Kim", 15, 2), ("Deputy:", 1, 3), ("Bo", 15, 3)],
        [("Both", 1, 0, 22), ("Pros", 1, 2), ("Cheap", 1, 3), ("Cons", 12, 2), ("Slow", 12, 3), ("End", 1, 9, 22)],
        [("Card", 0, 0, 24, 15), ("Pros", 1, 2), ("Cheap\nLight", 1, 4, 8, 5), ("Cons", 12, 2), ("Slow\nWet", 12, 4)],
    ],
)
def test_shapes_are_read_by_position(slide, saved, boxes):
    for arguments in random.Random(0).sample(boxes, len(boxes)):
        box(slide, *arguments)
    assert text(saved()).split() == " ".join(words for words, *_ in boxes).split()


def test_a_group_moves_and_scales_its_members(slide, saved):
    group = slide.shapes.add_group_shape()
    box(group, "Second", top=0)
    box(group, "Fourth", top=1)
    group.top, group.height = Cm(4), Cm(12)
    box(slide, "Third", top=9.5)
    box(slide, "First", top=2)
    assert text(saved()).split() == ["First", "Second", "Third", "Fourth"]


def test_placeholders_inherit_their_places_and_bullets(deck, saved):
    slide = deck.slides.add_slide(deck.slide_layouts.get_by_name("Comparison"))
    for shape, words in zip(slide.placeholders, ["Lakes", "North", "Cold\nDeep", "South", "Warm"], strict=True):
        shape.text = words
    slide.placeholders[2].text_frame.paragraphs[1].level = 1
    slide.shapes.element.append(slide.placeholders[1].element)
    assert parts(saved()) == [("a > Lakes", "North\n\n- Cold\n  - Deep\n\nSouth\n\n- Warm")]


def test_numbered_paragraphs(slide, saved):
    step = '<a:pPr><a:buAutoNum type="arabicPeriod" startAt="3"/></a:pPr>'
    part = '<a:pPr lvl="1"><a:buAutoNum type="alphaLcParenR"/></a:pPr>'
    lines = [step + r("A"), part + r("B"), part + r("C"), step, step + r("D"), part + r("E"), r("1. F"), step + r("G")]
    add_paragraphs(box(slide, ""), *lines)
    assert text(saved()) == "3. A\n  a) B\n  b) C\n4. D\n  a) E\n\n1. F\n\n3. G"


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (r(10) + r("-", 'baseline="30000"') + r(3, 'baseline="30000" b="1"'), "10^-3"),
        (r(30, 'strike="sngStrike"') + r(" 45", 'strike="noStrike" baseline="0"'), "~~30~~ 45"),
        (r("Slide ") + '<a:fld type="slidenum"><a:t>#</a:t></a:fld><a:br/>' + r("*of* &lt;b&gt;"), "Slide 1\n*of* <b>"),
        (r(3) + f"<a14:m><m:oMath>{math('f', num='1', den='𝑥')}</m:oMath></a14:m>", "3 1/x"),
        ('<a:r><a:rPr><a:sym typeface="Symbol"/></a:rPr><a:t>\uf0b15 m</a:t></a:r>', "±5 m"),
    ],
)
def test_what_a_line_shows(slide, saved, content, expected):
    add_paragraphs(box(slide, ""), content)
    assert text(saved()) == expected


def test_alternate_content_is_read_once(slide, saved):
    both = parse_xml(f"<mc:AlternateContent {XMLNS}><mc:Choice/><mc:Fallback/></mc:AlternateContent>")
    both[0].append(box(slide, "New").element)
    both[1].append(box(slide, "Old").element)
    slide.shapes.element.append(both)
    assert text(saved()) == "New"


def test_merged_cells_repeat_their_label(slide, saved):
    table = slide.shapes.add_table(3, 2, 0, 0, Cm(9), Cm(9)).table
    table.cell(1, 0).merge(table.cell(2, 0))
    for cell, words in zip(table.iter_cells(), ["Lake", "Fee", "North", "1\n2", "Covered", "a|b"], strict=True):
        cell.text = words
    assert text(saved()) == "| Lake | Fee |\n| North | 1 2 |\n| North | a|b |"


def test_charts_are_tables(slide, saved):
    shares = CategoryChartData(number_format="0%")
    shares.categories = [datetime.date(2026, 5, 1), datetime.date(2026, 6, 1)]
    shares.add_series("North", [0.07, None])
    shares.add_series("South", [0.5, 1])
    chart = slide.shapes.add_chart(XL_CHART_TYPE.LINE, 0, 0, Cm(9), Cm(4), shares).chart
    chart.chart_title.text_frame.text = "Boats hired"
    chart.category_axis.axis_title.text_frame.text = "Day"
    points = XyChartData()
    points.add_series("Depth").add_data_point(1.5, 20)
    slide.shapes.add_chart(XL_CHART_TYPE.XY_SCATTER, 0, Cm(9), Cm(9), Cm(4), points)
    assert text(saved()).split("\n\n") == [
        "Chart: Boats hired",
        "| Day | North | South |\n| 2026-05-01 | 7% | 50% |\n| 2026-06-01 |  | 100% |",
        "Chart:",
        "|  | Depth |\n| 1.5 | 20 |",
    ]


def test_smart_art_and_pictures(slide, saved):
    part = Part(PackURI("/ppt/diagrams/data1.xml"), "application/xml", slide.part.package, smart_art().encode())
    key = slide.part.relate_to(part, f"{NAMESPACES['r']}/diagramData")
    graphic = f'<a:graphic><a:graphicData><dgm:relIds r:dm="{key}"/></a:graphicData></a:graphic>'
    slide.shapes.element.append(parse_xml(f"<p:graphicFrame {XMLNS}>{graphic}</p:graphicFrame>"))
    picture = io.BytesIO()
    Image.new("RGB", (9, 9)).save(picture, "PNG")
    slide.shapes.add_picture(picture, 0, Cm(2))  # described only by its file's name
    slide.shapes.add_picture(picture, 0, Cm(5)).element.xpath("*/p:cNvPr")[0].set("descr", "A red buoy")
    assert text(saved()) == "- Kim\n  - Ada\n  - Bo\n\nA red buoy"


def test_links_keep_their_targets(slide, saved):
    box(slide, "form").text_frame.paragraphs[0].runs[0].hyperlink.address = "https://example.org/a"
    box(slide, "map", top=5).click_action.hyperlink.address = "https://example.org/b"
    markdown = office.read_pptx(saved())
    assert "[form](<https://example.org/a>)" in markdown
    assert "[map](<https://example.org/b>)" in markdown


def test_a_warning_counts_what_was_not_read(slide, saved):
    box(slide, "Text.")
    for _ in range(2):
        slide.shapes.add_ole_object(io.BytesIO(b"data"), "Other.Program", 0, 0, 9, 9)
    with pytest.warns(UserWarning, match=r"a\.pptx: could not read 2 embedded objects\.$"):
        assert parts_with_warnings(saved()) == [("a", "Text.")]


def test_entities_are_refused(slide, saved, tmp_path):
    box(slide, "Text.")
    with zipfile.ZipFile(saved()) as sound, zipfile.ZipFile(tmp_path / "b.pptx", "w") as changed:
        for name in sound.namelist():
            xml = sound.read(name).replace(b"<p:sld ", b'<!DOCTYPE d [<!ENTITY e "More">]><p:sld ')
            changed.writestr(name, xml.replace(b"Text.", b"&e;"))
    with pytest.raises(InputError, match="declares XML entities"):
        load_passages(tmp_path / "b.pptx")
