"""A PDF's text is what its pages show, in the order in which they are read."""

import io
import random
import re
import textwrap

import pypdfium2
import pytest
from PIL import Image, ImageDraw
from reportlab.lib.pagesizes import A4
from reportlab.lib.styles import ParagraphStyle
from reportlab.lib.utils import ImageReader
from reportlab.pdfbase import pdfmetrics
from reportlab.pdfbase.cidfonts import UnicodeCIDFont
from reportlab.pdfgen.canvas import Canvas
from reportlab.platypus import Paragraph, SimpleDocTemplate, Table

from emdr2_hf import InputError, load_passages
from emdr2_hf.data.documents.parsing import parse
from emdr2_hf.data.documents.pdf import read_pdf

PROSE = [
    "Canoes may be hired from the north jetty on every day of the week, and the deposit for one is 50 euros.",
    "Dinghies are kept at the south jetty and need a sailing licence, which the warden will ask to see first.",
    "Punts lie in the boathouse through the winter and come out in May, when the water is low enough for a pole.",
    "Rafts are built by the members themselves from barrels and planks that lie behind the shed by the gate.",
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.pdf"


@pytest.fixture
def canvas(path):
    return Canvas(str(path), pagesize=A4, initialFontSize=10)


def text_of(path):
    return parse(read_pdf(path).split("---\n\n", 1)[1], "", "a.pdf")[1]


def draw(canvas, pieces):
    """A piece is its place, its text and perhaps its size."""
    for x, y, text, *size in pieces:
        canvas.setFont("Helvetica", *size or [10])
        canvas.drawString(x, y, text)


def read(canvas, path, *pages):
    for pieces in pages:
        draw(canvas, pieces)
        canvas.showPage()
    canvas.save()
    return text_of(path)


def column(x, top, text, width=32):
    return [(x, top - 13 * number, line) for number, line in enumerate(textwrap.wrap(text, width))]


def flat(text):
    return " ".join(text.split())


def picture():
    image = Image.new("L", (300, 420), 250)
    ImageDraw.Draw(image).text((30, 70), "The deposit is 50 euros.")
    return ImageReader(image)


def write_raw(path, content, page="", catalog="", objects=()):
    """One page, for what reportlab cannot write. Further objects are numbered from 5."""
    font = "/Font <</F <</Type /Font /Subtype /Type1 /BaseFont /Helvetica>>>>"
    resources = f"{font} /Properties <</A 5 0 R /B 6 0 R>> /XObject <</X 7 0 R>>"
    bodies = [
        f"<</Type /Catalog /Pages 2 0 R {catalog}>>",
        "<</Type /Pages /Kids [3 0 R] /Count 1>>",
        f"<</Type /Page /Parent 2 0 R /MediaBox [0 0 595 842] /Contents 4 0 R /Resources <<{resources}>> {page}>>",
        stream(content),
        *objects,
    ]
    numbered = "".join(f"{number} 0 obj\n{body}\nendobj\n" for number, body in enumerate(bodies, 1))
    path.write_text(f"%PDF-1.7\n{numbered}trailer <</Root 1 0 R>>\n%%EOF")
    return path


def stream(content, entries=""):
    return f"<</Length {len(content)} {entries}>>\nstream\n{content}\nendstream"


def shown(x, y, text):
    return f"BT /F 10 Tf {x} {y} Td ({text}) Tj ET "


ORDERS = {
    "as read": list,
    "by row": lambda pieces: sorted(pieces, key=lambda piece: (-piece[1], piece[0])),
    "by column": lambda pieces: sorted(pieces, key=lambda piece: (piece[0], -piece[1])),
    "backwards": lambda pieces: pieces[::-1],
    "shuffled": lambda pieces: random.Random(0).sample(pieces, len(pieces)),
}
TITLE = "The boats of the club, where they lie, and what a member pays for each of them"
TABLE = [(60, 620, "Canoe"), (320, 620, "50"), (60, 607, "Dinghy"), (320, 607, "200")]
LAYOUTS = {
    "two": [*column(60, 700, PROSE[0]), *column(320, 700, PROSE[1])],
    "three": [*column(50, 700, PROSE[0]), *column(220, 700, PROSE[1]), *column(390, 700, PROSE[2])],
    "uneven baselines": [*column(60, 700, PROSE[0]), *column(320, 694, PROSE[1])],
    "a short second": [*column(60, 700, PROSE[0] + " It is paid"), (320, 700, "back on the same day.")],
    "headed": [
        (60, 722, "Canoes", 14),
        *column(60, 700, PROSE[0]),
        (320, 722, "Dinghies", 14),
        *column(320, 700, PROSE[1]),
    ],
    "spanned": [
        (60, 730, TITLE, 13),
        *column(60, 700, PROSE[0]),
        *column(320, 700, PROSE[1]),
        (60, 640, TITLE),
        *column(60, 620, PROSE[2]),
        *column(320, 620, PROSE[3]),
    ],
    "a table below": [*column(60, 685, PROSE[0]), *column(320, 685, PROSE[1]), *TABLE],
    "a heading below": [*column(60, 700, PROSE[0]), *column(320, 700, PROSE[1]), (60, 635, "Fees"), (60, 620, TITLE)],
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_columns_are_read_by_position(canvas, path, layout, order):
    pieces = LAYOUTS[layout]
    assert flat(read(canvas, path, ORDERS[order](pieces))) == " ".join(piece[2] for piece in pieces)


def test_a_figure_across_the_columns_ends_them(canvas, path):
    canvas.drawImage(picture(), 60, 640, 450, 14)
    places = [(60, 700), (320, 700), (60, 628), (320, 628)]
    pieces = [piece for place, text in zip(places, PROSE, strict=True) for piece in column(*place, text)]
    assert flat(read(canvas, path, ORDERS["by column"](pieces))) == " ".join(PROSE)


@pytest.mark.parametrize("rotation", [0, 90, 180, 270])
@pytest.mark.parametrize("angle", [0, 90, 180, 270])
def test_turned_pages(canvas, path, angle, rotation):
    canvas.setPageSize((842, 842))
    canvas.setPageRotation(rotation)
    canvas.translate(421, 421), canvas.rotate(angle), canvas.translate(-421, -421)
    canvas.setFillGray(0.7)
    draw(canvas, ORDERS["by row"](LAYOUTS["two"]))
    canvas.setFillGray(1)
    assert flat(read(canvas, path, [(60, 500, "Hidden.")])) == " ".join(PROSE[:2])


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("step", [12, 20])
@pytest.mark.parametrize(
    "table",
    [
        [["Boat", "Jetty", "Fee"], ["Canoe", "North", "50"], ["Dinghy", "", "200"], ["Punt", "South", "90"]],
        [["Name of the boat:", "Blue Heron"], ["Berth:", ""], ["Owner:", "Ann Lee"]],
        [["hire of a canoe", "50"], ["hire of a dinghy", "200"], ["hire of a punt", "90"]],
        [["Canoe", "kept at the north jetty all year"], ["Punt", "kept in the boathouse in winter"]],
        [["What is the deposit for a canoe?", "It is fifty euros for each day of hire."]] * 3,
    ],
    ids=range(5),
)
def test_tables_and_labels_are_read_row_by_row(canvas, path, table, step, order):
    cells = [(60 + 180 * x, 700 - step * y, text) for y, row in enumerate(table) for x, text in enumerate(row) if text]
    lines = read(canvas, path, ORDERS[order](cells)).split("\n")
    expected = [flat(" ".join(cell or "-" for cell in row)).removesuffix(" -") for row in table]
    assert [line for line in lines if line] == expected


@pytest.mark.parametrize("style", [[], [("GRID", (0, 0), (-1, -1), 0.5, "black")]], ids=["open", "ruled"])
@pytest.mark.parametrize("alignment", ["TOP", "MIDDLE", "BOTTOM"])
def test_a_wrapped_cell_is_read_to_its_end(path, style, alignment):
    table = [["Canadian Touring Canoe", *PROSE[:2], "50"], ["Punt", *PROSE[2:], "90"]]
    cells = [[Paragraph(text) for text in row] for row in table]
    styles = [*style, ("VALIGN", (0, 0), (-1, -1), alignment)]
    SimpleDocTemplate(str(path)).build([Table(cells, [70, 160, 160, 40], style=styles)])
    assert [line for line in text_of(path).split("\n") if line] == [" ".join(row) for row in table]


def test_a_tables_header_close_under_a_paragraph_is_one_row(canvas, path):
    table = [(60, 687, "Canoe"), (120, 687, "Punt"), (60, 674, "50"), (120, 674, "90")]
    assert read(canvas, path, [(60, 700, "These are the fees:"), *table]) == "These are the fees:\nCanoe Punt\n50 90"


def sheets(lines, y):
    return [[(60, y, line), (60, 600, f"The {name} lies here.")] for line, name in zip(lines, "abcdef", strict=False)]


@pytest.mark.parametrize("y", [800, 30])
@pytest.mark.parametrize(
    "lines",
    [
        ["Example Ltd"] * 3,
        ["Annual Report 2026"] * 2,
        ["Handbook", "Example Ltd"] * 3,
        *([form.format(n) for n in (3, 4, 5)] for form in ("{}", "- {} -", "Page {} of 9", "{}/9", "Fees | {}")),
    ],
    ids=lambda lines: lines[0],
)
def test_running_lines_are_dropped(canvas, path, lines, y):
    assert flat(read(canvas, path, *sheets(lines, y))) == " ".join(page[1][2] for page in sheets(lines, y))


@pytest.mark.parametrize("y", [800, 30])
@pytest.mark.parametrize(
    "lines",
    [
        ["Deposit: 50 euros"] * 3,
        ["Deposit 2000 euros"] * 3,
        ["Warden: Ann Lee"] * 3,
        ["Dogs must stay on the lead."] * 3,
        ["No pets", "Pets allowed", "Pets allowed"],
        *([form.format(n) for n in (1, 2, 3)] for form in ("Berth {}", "Deposit: {} euros", "Boat A-{}", "Berth - {}")),
    ],
    ids=lambda lines: lines[0],
)
def test_a_repeated_line_that_is_content_stays(canvas, path, lines, y):
    assert [line for line in read(canvas, path, *sheets(lines, y)).split("\n\n") if "lies here" not in line] == lines


def test_a_tables_repeated_header_and_a_counting_value_stay(canvas, path):
    tables = [[(60, 800, "Boat"), (200, 800, "Jetty"), (60, 786, name), (200, 786, "North")] for name in "AB"]
    assert read(canvas, path, *tables).count("Boat Jetty") == 2
    berths = [[(60, 800, "Berth"), (150, 800, number), (60, 600, "It is free.")] for number in "12"]
    assert flat(read(Canvas(str(path)), path, *berths)) == "Berth 1 It is free. Berth 2 It is free."


def test_fields_stand_beside_their_labels(canvas, path):
    form, labels = canvas.acroForm, ["Boat:", "Berth:", "PIN:", "Code:", "Jetty:", "Days:", "Notes:"]
    at = [{"x": 160, "y": 695 - 30 * number, "height": 18} for number in range(len(labels))]
    form.textfield(value="Blue Héron", **at[0])
    form.textfield(value="", **at[1])
    form.textfield(value="1234", fieldFlags="password", **at[2])
    form.textfield(value="secret", annotationFlags="hidden", **at[3])
    form.choice(value="n", options=[("North", "n"), ("South", "s")], **at[4])
    form.listbox(value="Monday", options=["Sunday", "Monday"], fontSize=6, **at[5])
    form.textfield(value="Leaks\na little", fieldFlags="multiline", x=160, y=480, height=66)
    form.checkbox(checked=True, x=60, y=447, size=12), form.checkbox(checked=False, x=160, y=447, size=12)
    for x, name in ((120, "Cash"), (200, "Card")):
        form.radio(name="pay", value=name, selected=name == "Card", x=x, y=417, size=12)
    form.textfield(value="Ann", x=60, y=360, height=18), form.textfield(value="Lee", x=260, y=360, height=18)
    form.textfield(value="3", x=98, y=326, width=20, height=14)
    pieces = [(60, 700 - 30 * number, label) for number, label in enumerate(labels)]
    pieces += [(78, 450, "Oars"), (178, 450, "Sail"), (60, 420, "Pay by"), (138, 420, "cash"), (218, 420, "card")]
    pieces += [(60, 383, "First name"), (260, 383, "Last name"), (60, 330, "We are ____ people.")]
    assert [line for line in read(canvas, path, pieces).split("\n") if line] == [
        *("Boat: Blue Héron", "Berth:", "PIN:", "Code:", "Jetty: North", "Days: Monday", "Notes: Leaks a little"),
        *("[x] Oars [ ] Sail", "Pay by [ ] cash [x] card", "First name Ann Last name Lee", "We are ____ 3 people."),
    ]


def test_annotations(path):
    annotations = [
        "/Subtype /FreeText /Rect [60 640 300 660] /Contents (Closed in May.)",
        "/Subtype /FreeText /Rect [60 600 300 620] /Contents (Hidden.) /F 2",
        "/Subtype /Text /Rect [60 560 80 580] /Contents (A closed comment.)",
        "/Subtype /StrikeOut /Rect [0 0 595 842] /QuadPoints [82 709 93 709 82 698 93 698]",
        "/Subtype /Widget /FT /Tx /T (a) /V (47) /Rect [100 675 200 690]",  # in no list of fields, as after a merge
    ]
    entries = " ".join(f"{number} 0 R" for number in range(5, 10))
    content = shown(60, 700, "Fee: 3045 euros.") + shown(60, 680, "Berth:")
    write_raw(path, content, f"/Annots [{entries}]", objects=[f"<</Type /Annot {one}>>" for one in annotations])
    assert flat(text_of(path)) == "Fee: ~~30~~ 45 euros. Berth: 47 Closed in May."


@pytest.mark.parametrize(
    ("markup", "expected"),
    [
        ("Up to 10<super>6</super> or 10<super>-3</super> m<super>2</super>.", "Up to 10^6 or 10^-3 m^2."),
        ("2<super>n+1</super> or 10<super>12</super>5 on the 1<super>st</super>", "2^(n+1) or 10^12 5 on the 1st"),
        ("Water is H<sub>2</sub>O, and five is 101<sub>2</sub>.", "Water is H2O, and five is 101 2."),
        ("It costs <strike>30</strike>45 euros.", "It costs ~~30~~ 45 euros."),
        ("We <strike>close in May and</strike> stay <u>open</u>.", "We ~~close in May and~~ stay open."),
        ("It costs 1<b>2</b>0 <font color='red'>eu</font>ros.", "It costs 120 euros."),
    ],
)
def test_numbers_keep_their_values(path, markup, expected):
    SimpleDocTemplate(str(path)).build([Paragraph(markup)])
    assert text_of(path) == expected


def test_a_value_typed_a_little_above_its_line_is_no_superscript(canvas, path):
    assert read(canvas, path, [(60, 700, "Berth:"), (93, 703, "47", 9)]) == "Berth: 47"


def test_a_charts_line_strikes_nothing(canvas, path):
    canvas.line(20, 703, 500, 703)
    assert read(canvas, path, [(200, 700, "45 euros")]) == "45 euros"


def test_a_footnote_stays_with_its_mark(canvas, path):
    body = [(60, 700, "Canoes"), (94, 704, "1", 7), (101, 700, "cost 50 euros. Punts cost 90.")]
    body += [(60, 650, "Fees", 16), (60, 630, "Pay the warden.")]
    note = [(60, 84, "1", 6), (65, 80, "Only in summer, and only for", 8), (60, 70, "those who swim.", 8)]
    assert read(canvas, path, body + note).split("\n\n") == [
        "Canoes^1 cost 50 euros. [^1: Only in summer, and only for those who swim.] Punts cost 90.",
        "Fees",
        "Pay the warden.",
    ]


def test_links_keep_their_targets(path):
    address = "https://example.org/form"
    markup = f'1. Use a *form*: <a href="{address}">submit this [long] form</a>, then wait.<br/>- Thanks'
    SimpleDocTemplate(str(path)).build([Paragraph(markup, ParagraphStyle("narrow", rightIndent=320))])
    assert f"[submit this \\[long\\] form](<{address}>)" in read_pdf(path)
    assert flat(text_of(path)) == "1. Use a *form*: submit this [long] form, then wait. - Thanks"


SECRET = shown(60, 600, "Secret 99")
CURLY = r"\252quoted\272"  # in the standard encoding
LAYERS = {
    "catalog": "/OCProperties <</OCGs [5 0 R 6 0 R] /D <</OFF [6 0 R]>>>>",
    "objects": [
        "<</Type /OCG /Name (On)>>",
        "<</Type /OCG /Name (Off)>>",
        stream(SECRET, "/Subtype /Form /BBox [0 0 595 842] /OC 6 0 R"),
    ],
}


@pytest.mark.parametrize(
    "hidden",
    [
        shown(60, 20, "Cropped"),
        shown(700, 600, "Off the page"),
        f"1 g {SECRET}",
        f"0 0 0 0 k {SECRET}",
        f"1 g {shown(62, 700, 'White under black')}",
        f"3 Tr {SECRET}",
        f"1 Tr 1 G {SECRET}",
        f"50 590 200 30 re f {SECRET}",
        f"{SECRET} 1 g 50 590 200 30 re f",
        f"{shown(60, 700, 'Painted over')} 1 g 50 690 200 30 re f",
        f"0 0 10 10 re W n {SECRET}",
        f"/OC /B BDC {SECRET} EMC",
        f"/OC /B BDC {shown(60, 700, 'Another language')} EMC",
        f"/OC /B BDC {shown(60, 600, CURLY)} EMC",
        "/X Do",
    ],
)
def test_hidden_text_stays_out(path, hidden):
    content = f"q {hidden} Q /OC /A BDC {shown(60, 700, 'The fee is 50 euros.')} EMC"
    assert text_of(write_raw(path, content, "/CropBox [30 50 595 842]", **LAYERS)) == "The fee is 50 euros."


def test_text_that_is_only_unusual_is_read(canvas, path):
    canvas.rect(50, 690, 200, 30, fill=1)
    canvas.setFillGray(1), draw(canvas, [(60, 700, "White on black.")])
    canvas.setFillGray(0.85), draw(canvas, [(60, 650, "Pale , small .", 6)])
    canvas.setFillGray(0), draw(canvas, [(60, 600, "Under a highlight.")])
    pdfmetrics.registerFont(UnicodeCIDFont("STSong-Light"))  # not embedded, so perhaps not to be drawn here
    canvas.setFont("STSong-Light", 10), canvas.drawString(60, 550, "押金五十欧元")
    canvas.setFillColor("yellow", alpha=0.4), canvas.rect(50, 540, 200, 80, fill=1)
    assert flat(read(canvas, path, [])) == "White on black. Pale , small . Under a highlight. 押金五十欧元"


@pytest.mark.parametrize("behind", [False, True])
def test_the_text_that_ocr_adds_to_a_scan_is_read(canvas, path, behind):
    if not behind:
        canvas.drawImage(picture(), 0, 0, *A4)
    canvas.drawString(60, 690, "The deposit is 50 euros.", mode=0 if behind else 3)
    if behind:
        canvas.drawImage(picture(), 0, 0, *A4)
    assert read(canvas, path, []) == "The deposit is 50 euros."


def test_invisible_text_on_a_pages_backdrop_is_no_ocr(canvas, path):
    canvas.drawImage(picture(), 0, 0, *A4)
    draw(canvas, [(60, 500, "The fee is 50 euros.")])
    canvas.drawString(60, 400, "Secret 99", mode=3)
    assert read(canvas, path, []) == "The fee is 50 euros."


@pytest.mark.parametrize("stamp", [[], [(60, 20, "Scanned on the third floor")]], ids=["bare", "stamped"])
def test_a_scan_asks_for_ocr(canvas, path, stamp):
    advice = r'document_readers\.register\("\.pdf"\).*docs/documents\.md'
    canvas.drawImage(picture(), 0, 0, *A4)
    with pytest.raises(InputError, match=advice):
        read(canvas, path, stamp)
    mixed, typed = path.with_name("b.pdf"), io.BytesIO()
    other = Canvas(typed)
    draw(other, [(60, 700, "Typed.")]), other.save()
    document = pypdfium2.PdfDocument(typed.getvalue())
    document.import_pages(pypdfium2.PdfDocument(path.read_bytes())), document.save(mixed)
    with pytest.warns(UserWarning) as caught:
        assert list(load_passages(path.parent)["file"]) == ["b.pdf"]
    for start in (r"b\.pdf: 1 page has no text \(a scan needs OCR\): 2\.", r"a\.pdf has .* a scan needs OCR"):
        assert any(re.search(f"{start}.*{advice}", str(warning.message)) for warning in caught)


def test_characters_without_a_meaning_are_counted(path):
    with pytest.warns(UserWarning, match="2 characters could not be read"):
        assert text_of(write_raw(path, shown(60, 700, r"Fee \005\006 euros"))) == "Fee \ufffd\ufffd euros"
