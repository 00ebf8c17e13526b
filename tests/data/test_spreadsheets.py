"""Workbooks and CSV files as documents, and what they share with tables of passages."""

import datetime

import openpyxl
import pytest
from openpyxl.cell.rich_text import CellRichText, TextBlock
from openpyxl.cell.text import InlineFont
from openpyxl.styles import Font

from emdr2_hf import InputError, document_readers, load_passages, load_questions
from tiny import write_files

BOATS = [["Boat", "Seats", "Price"], ["Canoe", 2, 15], ["Dinghy", 4, 40]]
TABLE = "| Boat | Seats | Price |\n| Canoe | 2 | 15 |\n| Dinghy | 4 | 40 |"


def workbook(rows, *merged):
    book = openpyxl.Workbook()
    book.active.title = "Boats"
    for row in rows:
        book.active.append(row)
    for area in merged:
        book.active.merge_cells(area)
    return book


@pytest.fixture
def passages(tmp_path, make_model):
    def of(book):
        book.save(tmp_path / "prices.xlsx")
        corpus = make_model(passages=tmp_path / "prices.xlsx").index.store.corpus
        return corpus.fetch(list(range(len(corpus))), [None] * len(corpus))

    return of


@pytest.fixture
def text(tmp_path):
    def of(book):
        book.save(tmp_path / "prices.xlsx")
        return "\n".join(load_passages(tmp_path / "prices.xlsx")["text"]).removeprefix("Boats\n\n")

    return of


def test_each_part_of_a_long_table_has_its_title_its_header_and_its_rows(passages):
    book = workbook([["Summer prices"], [], BOATS[0], *([f"Boat {n}", n, 3 * n] for n in range(4, 60))], "A1:C1")
    book.create_sheet("Crew").append(["Ask Kim."])
    *parts, crew = passages(book)
    assert len(parts) > 2 and {part.title for part in parts} == {"prices > Boats > Summer prices"}
    seen = []
    for part in parts:
        header, *lines = part.text.splitlines()
        numbers = [int(line.split(" | ")[1]) for line in lines]
        assert header == "| Boat | Seats | Price |" and part.metadata["rows"][1] == numbers[-1]
        seen += numbers
    assert seen == list(range(4, 60))
    first, last = parts[1].metadata["rows"]
    assert parts[1].text.splitlines()[1].startswith(f"| Boat {first} |")
    assert parts[1].location == f"prices.xlsx, sheet Boats, rows {first}-{last}: Summer prices"
    assert (crew.text, crew.location) == ("Ask Kim.", "prices.xlsx, sheet Crew, row 1")


@pytest.mark.parametrize("header", [["Boat", "Note"], ["title", "text"]])
def test_what_is_hidden_stays_out_of_documents_and_tables(tmp_path, header):
    book = workbook([[*header, "Cost", "Margin", "Blank"], ["Canoe", "Open", 7, 8, 9], ["Old", "Secret"], ["Thin"]])
    sheet = book.active
    sheet.row_dimensions.group(3, 4, hidden=True)
    sheet.column_dimensions.group("C", "D", hidden=True)
    sheet["E2"].number_format = ";;;"
    for state in ("hidden", "veryHidden"):
        book.create_sheet(state).append(["Secret"])
        book[state].sheet_state = state
    book.save(tmp_path / "a.xlsx")
    with pytest.warns(UserWarning, match="2 rows that Excel hides"):
        (row,) = load_passages(tmp_path / "a.xlsx").to_list()
    row.pop("doc_outline", None)
    assert "Open" in row["text"]
    assert not [word for word in ("Secret", "Old", "Thin", "Cost", "Margin", "7", "8", "9") if word in str(row)]


def test_merged_labels_are_repeated(text, tmp_path):
    rows = [["Boat", "Price", None], [None, "Weekday", "Weekend"], ["Canoe", 15, 20], [None, "Free", None]]
    lines = ["| Boat | Price Weekday | Price Weekend |", "| Canoe | 15 | 20 |", "| Canoe | Free | Free |"]
    assert text(workbook(rows, "A1:A2", "B1:C1", "A3:A4", "B4:C4")).splitlines() == lines
    workbook([["title", "text"], ["Canoes", "One."], [None, "Two."]], "A2:A3").save(tmp_path / "rows.xlsx")
    assert list(load_passages(tmp_path / "rows.xlsx")["title"]) == ["Canoes", "Canoes"]
    workbook([["question", "answer"], ["Who?", "Kim"], ["Whom?"]], "B2:B3").save(tmp_path / "asked.xlsx")
    assert list(load_questions(tmp_path / "asked.xlsx")["answers"]) == [["Kim"], ["Kim"]]


def test_values_are_as_excel_shows_them(text):
    raised = CellRichText("10", TextBlock(InlineFont(vertAlign="superscript"), "6"))
    struck = CellRichText(TextBlock(InlineFont(strike=True), "30"), "45")
    values = [1250, 0.125, datetime.date(2026, 6, 9), 7, raised, struck, 30, "*a* <b> | `c`", "=A2*2"]
    book = workbook([list("ABCDEFGHI"), values])
    for column, form in zip("ABCD", ('"$"#,##0.00', "0.0%", "d mmm yyyy", "000"), strict=True):
        book.active[f"{column}2"].number_format = form
    book.active["G2"].font = Font(strike=True)
    with pytest.warns(UserWarning, match="cannot read 1 formula without a saved value"):
        shown = text(book).splitlines()[1]
    assert shown == "| $1,250.00 | 12.5% | 9 Jun 2026 | 007 | 10^6 | ~~30~~45 | ~~30~~ | *a* <b> | `c` |  |"


def test_a_cells_link_stays_with_its_passage(passages):
    book = workbook([["Need", "Where"], ["Leave", "This form"]])
    book.active["B2"].hyperlink = "https://example.com/form?a=1&b=2"
    (passage,) = passages(book)
    assert "example" not in passage.text
    assert [(link["text"], link["url"]) for link in passage.metadata["links"]] == [
        ("This form", "https://example.com/form?a=1&b=2")
    ]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([*BOATS[:2], [], BOATS[2]], TABLE),
        ([[], [None, *BOATS[0]], *([None, *row] for row in BOATS[1:])], TABLE),
        (
            [["Valid until:", "June"], *BOATS, [], ["1. VAT is included."]],
            f"Valid until: June\n\n{TABLE}\n\n1. VAT is included.",
        ),
        (
            [*BOATS, [], ["Lakes"], ["Lake", "Opens"], ["North", 7]],
            f"{TABLE}\n\nLakes\n\n| Lake | Opens |\n| North | 7 |",
        ),
        ([["Berth", 47], ["Name:", "Blue Heron"]], "Berth: 47\n\nName: Blue Heron"),
        (
            [BOATS[0], BOATS[1], [], ["Sailing"], BOATS[2]],
            "|  | Boat | Seats | Price |\n|  | Canoe | 2 | 15 |\n| Sailing | Dinghy | 4 | 40 |",
        ),
        ([["Field", "Type"], ["note", "text"], ["car", "Body"]], "| Field | Type |\n| note | text |\n| car | Body |"),
    ],
)
def test_layouts_are_read_alike_in_a_workbook_and_a_csv_file(text, tmp_path, rows, expected):
    assert text(workbook(rows)) == expected
    for delimiter in ",;\t":
        lines = [delimiter.join("" if cell is None else str(cell) for cell in row) for row in rows]
        (tmp_path / "a.csv").write_text("\r\n".join(lines), encoding="utf-8-sig")
        assert load_passages(tmp_path / "a.csv")["text"][0] == expected


def test_a_csv_file_keeps_decimal_commas_and_counts_rows_as_excel_does(tmp_path, make_model):
    (tmp_path / "a.csv").write_text('sep=;\nBoat;Price\n"Canoe,\nred";1,50\nDinghy;4,00\n')
    (hit,) = make_model(passages=tmp_path / "a.csv").retrieve("Canoe?")
    assert (hit.text, hit.location) == ("| Boat | Price |\n| Canoe, red | 1,50 |\n| Dinghy | 4,00 |", "a.csv, rows 1-3")


def test_a_sheet_of_contents_does_not_hide_the_others(text):
    book = workbook(BOATS)
    contents = book.create_sheet("Contents", 0)
    contents.append(["Contents"]), contents.append(["Boats"])
    assert TABLE in text(book)


def test_a_folder_reads_its_spreadsheets_but_not_its_questions(tmp_path, monkeypatch):
    pairs = "Question,Answer\nWho approves?,Kim\n"
    write_files(tmp_path, {"faq.csv": pairs, "dev-questions.csv": pairs, "test-results.csv": "Part,Result\nA,good\n"})
    workbook(BOATS).save(tmp_path / "prices.xlsx")
    with pytest.warns(UserWarning, match=r"1 entry of questions: dev-questions\.csv"):
        assert list(load_passages(tmp_path)["id"]) == ["faq.csv", "prices.xlsx", "test-results.csv"]
    with pytest.raises(InputError, match="no 'text' column"):
        load_passages(tmp_path / "dev-questions.csv")
    with pytest.raises(InputError, match="name the column"):
        load_passages(tmp_path / "faq.csv", columns={"text": "Reply"})
    monkeypatch.setattr(document_readers, "_entries", {})
    document_readers.register(".csv")(lambda path: "Mine.")
    assert load_passages(write_files(tmp_path, {"a.csv": "text\nOurs.\n"}) / "a.csv")["text"][0] == "Mine."


def test_a_merge_of_a_whole_sheet_costs_nothing(text):
    book = workbook([["All of it."]])
    book.active.merged_cells.ranges = {openpyxl.worksheet.cell_range.CellRange("A1:XFD1048576")}
    assert text(book) == "All of it."
