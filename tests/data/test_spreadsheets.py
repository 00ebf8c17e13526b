"""Workbooks and CSV files as documents, and what they share with tables of passages."""

import datetime

import openpyxl
import pytest
import xlsxwriter
from openpyxl.cell.rich_text import CellRichText, TextBlock
from openpyxl.cell.text import InlineFont
from openpyxl.styles import Font, PatternFill

from emdr2_hf import InputError, document_readers, load_passages, load_questions
from tiny import write_files

BOATS = [["Boat", "Seats", "Price"], ["Canoe", 2, 15], ["Dinghy", 4, 40]]
TABLE = "| Boat | Seats | Price |\n| Canoe | 2 | 15 |\n| Dinghy | 4 | 40 |"
HOURS = ["Hour", "Day", "Hour", "Day"]
TWO_MONTHS = "| Boat | May Hour | May Day | June Hour | June Day |\n| Canoe | 1 | 2 | 3 | 4 |"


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
        ([BOATS[0], [], *BOATS[1:]], TABLE),
        (
            [BOATS[0], [], ["Sailing"], BOATS[2], [], ["Total", 4, 40]],
            "|  | Boat | Seats | Price |\n| Sailing | Dinghy | 4 | 40 |\n|  | Total | 4 | 40 |",
        ),
        ([[None, 2024, 2025], [], ["Sales", 1, 2]], "|  | 2024 | 2025 |\n| Sales | 1 | 2 |"),
        ([["Boat", "May", None, "June"], [None, *HOURS], ["Canoe", 1, 2, 3, 4]], TWO_MONTHS),
        ([[None, "May", None, "June"], ["Boat", *HOURS], ["Canoe", 1, 2, 3, 4]], TWO_MONTHS),
        (
            [["Name", "Monday"], ["Kim", "early"], [], ["Name", "Friday"], ["Kim", "late"]],
            "| Name | Monday |\n| Kim | early |\n\n| Name | Friday |\n| Kim | late |",
        ),
        (
            [["From:", "Oslo", "To:", "Rome"], ["Out:", "May", "Back:", "June"]],
            "From: Oslo, To: Rome\n\nOut: May, Back: June",
        ),
        ([["Date", "Text", "Sum"], ["May", "Rent", 400]], "| Date | Text | Sum |\n| May | Rent | 400 |"),
        ([["Box", "Content"], ["A", "Two oars."], ["B", None]], "| Box | Content |\n| A | Two oars. |\n| B |  |"),
        ([["Boat", "Content"], ["Canoe", "It has two seats."]], "It has two seats."),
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


def test_separators_within_a_quoted_cell_do_not_count(tmp_path):
    (tmp_path / "a.csv").write_text('Boat,Note\nCanoe,"one; two\nthree; four\nfive; six"\n')
    assert load_passages(tmp_path / "a.csv")["text"][0] == "| Boat | Note |\n| Canoe | one; two three; four five; six |"


def test_a_column_of_passwords_stays_out(text):
    with pytest.warns(UserWarning, match="left out the column 'Password'"):
        shown = text(workbook([["User", "Password", "Secretary"], ["kim", "heron", "Lee"]]))
    assert shown == "| User | Secretary |\n| kim | Lee |"


def test_a_header_may_have_three_rows(text):
    rows = [["Boat", 2025], [None, "May", None, "June"], [None, *HOURS], ["Canoe", 1, 2, 3, 4]]
    header = text(workbook(rows, "A1:A3", "B1:E1", "B2:C2", "D2:E2")).splitlines()[0]
    assert header == "| Boat | 2025 May Hour | 2025 May Day | 2025 June Hour | 2025 June Day |"


def test_bold_type_starts_a_table_right_under_another(text):
    book = workbook([*BOATS, ["Lake", "Opens"], ["North", 7]])
    for cell in book.active[4]:
        cell.font = Font(bold=True)
    assert text(book) == f"{TABLE}\n\n| Lake | Opens |\n| North | 7 |"


def test_white_text_needs_a_fill_to_be_read(text):
    book = workbook([["Seen"], ["Secret"]])
    book.active["A1"].font = book.active["A2"].font = Font(color="FFFFFF")
    book.active["A1"].fill = PatternFill("solid", fgColor="000080")
    assert text(book) == "Seen"


def test_the_zero_that_a_program_saves_for_a_formula_is_no_value(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet("Boats")
        for number, row in enumerate([["Boat", "Price"], ["Red\r\ncanoe", 15], ["Punt", 0], ["Total", "=B2+B3"]]):
            sheet.write_row(number, 0, row)
        chart = book.add_chart({"type": "bar"})
        chart.add_series({"values": "=Boats!B2:B3"})
        sheet.insert_chart("D1", chart)
    with pytest.warns(UserWarning, match="1 chart"), pytest.warns(UserWarning, match="1 formula without a saved value"):
        (text,) = load_passages(tmp_path / "a.xlsx")["text"]
    assert text.endswith("| Red canoe | 15 |\n| Punt | 0 |\n| Total |  |")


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
