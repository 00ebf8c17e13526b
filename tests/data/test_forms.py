import datetime
import gzip
import json
from decimal import ROUND_HALF_UP, Decimal

import openpyxl
import pytest
from datasets import Dataset, DatasetDict
from hypothesis import given
from hypothesis import strategies as st

from emdr2_hf import InputError, load_passages, load_questions
from emdr2_hf.data.tables.workbooks import CellFormats
from tiny import PASSAGES, QUESTIONS, write_rows


def test_parquet_zipped_or_not_and_saved_data_sets(tmp_path):
    rows = Dataset.from_list(PASSAGES)
    rows.to_parquet(tmp_path / "rows.parquet")
    (tmp_path / "rows.gz").write_bytes(gzip.compress((tmp_path / "rows.parquet").read_bytes()))
    rows.save_to_disk(tmp_path / "one")
    DatasetDict(a=rows.take(1), b=rows).save_to_disk(tmp_path / "two")
    for name in ("rows.parquet", "rows.gz", "one", "two:b"):
        assert load_passages(tmp_path / name).to_list() == PASSAGES
    assert len(load_passages(tmp_path / "two", split="a")) == 1
    with pytest.raises(InputError, match="has the splits a, b"):
        load_passages(tmp_path / "two")


def test_a_workbooks_cells_are_read_as_shown(tmp_path):
    book, day = openpyxl.Workbook(), datetime.date(2021, 6, 9)
    cells = [
        (7, "000", "007"),
        (1.5, "0.00", "1.50"),
        (0.15, "0%", "15%"),
        (2020.0, "General", "2020"),
        (0.1 + 0.2, "General", "0.3"),
        (1234567890123, "General", "1234567890123"),
        (1250, '"$"#,##0.00', "$1,250.00"),
        (48000, "#,##0", "48,000"),
        (-5, "#,##0;(#,##0)", "(5)"),
        (1234.5, "#,##0.00 [$€-407]", "1,234.50 €"),
        (datetime.time(9, 30), "h:mm", "9:30"),
        (datetime.time(14, 5), "h:mm AM/PM", "2:05 PM"),
        (day, "d.m.yy", "9.6.21"),
        (day, "d mmmm yyyy", "9 June 2021"),
        (day, "[$-409]d-mmm-yy;@", "9-Jun-21"),
        (day, "mm-dd-yy", "2021-06-09"),
        (0.999, "0.00", "1.00"),
        (0.0099, "0.0%", "1.0%"),
        (2.5, "0", "3"),
        (-1, "#,##0", "-1"),
        (datetime.time(0, 3, 4), "mm:ss", "03:04"),
        (1.5, "# ?/?", "1 1/2"),
        (1.5, '#" "?/?', "1 1/2"),
        (7, "GENERAL", "7"),
        (2.25, "# ?/8", "2 2/8"),
        (0.375, "# ??/??", "3/8"),
        (1234.5, "£#,##0", "£1,235"),
        (-1234.5, openpyxl.styles.numbers.BUILTIN_FORMATS[44], "$(1,234.50)"),
        (12.5, 'General "kg"', "12.5 kg"),
        (1234567, '0.0,,"M"', "1.2M"),
        (1234567, "0.00E+00", "1.23E+06"),
        (5551234567, "[<=9999999]###-####;(###) ###-####", "(555) 123-4567"),
        (-0.25, "[h]:mm", "-6:00"),
        ("A1", '"No. "@', "No. A1"),
        (True, "General", "TRUE"),
    ]
    for row in (["Our questions"], [], [None, " Question", "ANSWER "], *([None, "Why?", cell[0]] for cell in cells)):
        book.active.append(row)
    for row, (_, form, _) in enumerate(cells, 4):
        book.active.cell(row, 3).number_format = form
    book.create_sheet("Notes").append(["by the way"])
    for name in ("More", "Old"):
        book.create_sheet(name).append(["question", "answers"])
        book[name].append(["How?", "NA"])
    book["Old"].sheet_state = "hidden"
    book.save(tmp_path / "book.xlsx")
    with pytest.warns(UserWarning) as caught:
        answers = [gold[0] for gold in load_questions(tmp_path / "book.xlsx")["answers"]]
    assert answers == [*(shown for _, _, shown in cells), "NA"]
    said = " ".join(str(warning.message) for warning in caught)
    assert all(words in said for words in ("above the table", "sheet 'Notes'", "1 hidden sheet: 'Old'"))


@given(
    number=st.decimals(1, 10**7, places=4),
    moment=st.datetimes(datetime.datetime(1901, 1, 1), datetime.datetime(2100, 1, 1)),
)
def test_numbers_and_times_are_shown_as_python_formats_them(number, moment):
    shown, moment = CellFormats().shown, moment.replace(microsecond=0)
    assert shown(float(number), "#,##0.00") == f"{number.quantize(Decimal('0.01'), ROUND_HALF_UP):,}"
    assert shown(moment, "yyyy-mm-dd hh:mm:ss") == str(moment)


@pytest.mark.parametrize(
    ("cells", "answers"),
    [
        (["[0, 1]", "0.5", "Kim"], [["[0, 1]"], ["0.5"], ["Kim"]]),
        (["[0, 1]", "[2]"], [["0", "1"], ["2"]]),
        (["[0, 1]", "['a', 'b']", "['c']", "Kim"], [["0", "1"], ["a", "b"], ["c"], ["Kim"]]),
        (["['a', 'b']", "Kim", "Sam"], [["a", "b"], ["Kim"], ["Sam"]]),
    ],
)
def test_numbers_in_brackets_are_a_list_only_in_a_column_of_lists(cells, answers):
    assert load_questions([{"question": "Why?", "answer": cell} for cell in cells])["answers"][:] == answers


def test_a_folder_of_tables_is_read_in_order(tmp_path):
    write_rows(tmp_path / "1.jsonl", QUESTIONS[:5]), write_rows(tmp_path / "2.jsonl", QUESTIONS[5:])
    assert load_questions(tmp_path).to_list() == QUESTIONS


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "The rules say that Müller’s “new” café charges 5 € – and no more."),
        ("cp1252", "Søren bor på Nørrebro og spiser rødgrød med fløde."),
        ("cp1252", "¿Dónde está el niño? Está en São Paulo, coração."),
        ("cp1250", "Zażółć gęślą jaźń. Łódź leży w środkowej Polsce i była stolicą przemysłu."),
        ("cp1250", "Příliš žluťoučký kůň úpěl ďábelské ódy. Praha je hlavní město České republiky."),
        ("cp1251", "Москва является столицей России и крупнейшим городом страны."),
        ("cp1253", "Η Αθήνα είναι η πρωτεύουσα και η μεγαλύτερη πόλη της Ελλάδας."),
        ("cp932", "東京は日本の首都であり、とても大きな都市です。たくさんの人が住んでいます。"),
    ],
)
def test_windows_code_pages(tmp_path, encoding, text):
    (tmp_path / "file").write_bytes(f"id\ttext\r\n1\t{text}\r\n".encode(encoding))
    with pytest.warns(UserWarning, match="is not UTF-8"):
        assert load_passages(tmp_path / "file")["text"][:] == [text]


@pytest.mark.parametrize(
    "texts",
    [
        ['"Hello" she said', "b"],
        ['"Hello', "b"],
        ['"Hello', "b", 'bye"'],
        ['"Whole"', 'a 5" nail'],
        ["a", '"Last" one'],
    ],
)
def test_a_file_without_quoting_keeps_its_quotation_marks(tmp_path, texts):
    (tmp_path / "file").write_text("id\ttext\n" + "".join(f"{n}\t{text}\n" for n, text in enumerate(texts)))
    assert load_passages(tmp_path / "file")["text"][:] == texts


@pytest.mark.parametrize(
    ("row", "extra"),
    [
        ({"id": 7, "input": "Who?", "output": [{"answer": "a"}, {"provenance": []}, {"answer": "b"}]}, {"id": "7"}),
        ({"question": "Who?", "golden_answers": ["a", "b"]}, {}),
        ({"url": "u", "question": "Who?", "answers": ["a", "b"]}, {}),
        ({"question": "Who?", "answer": {"value": "a", "aliases": ["b", "a"], "type": "x"}}, {"target": "a"}),
        ({"question": "Who?", "context": "c", "answers": {"text": ["a", "b", "a"], "answer_start": [0, 1, 0]}}, {}),
        ({"question": "Who?", "answers": ["a", "b"], "positive_ctxs": [{"text": "c"}]}, {}),
    ],
    ids=["kilt", "flashrag", "webquestions", "triviaqa", "squad", "dpr"],
)
def test_question_layouts(row, extra):
    assert load_questions(Dataset.from_list([row])).to_list() == [{"question": "Who?", "answers": ["a", "b"]} | extra]


def test_the_hubs_squad_gives_each_paragraph_once_and_counts_the_unanswerable():
    answers = [{"text": ["a"], "answer_start": [0]}, {"text": [], "answer_start": []}]
    rows = [
        {"id": str(n), "title": "A_b", "context": "c", "question": "Who?", "answers": a} for n, a in enumerate(answers)
    ]
    assert load_passages(rows).to_list() == [{"id": "A_b-0", "title": "A b", "text": "c"}]
    with pytest.warns(UserWarning, match="skipped 1 question marked"):
        assert len(load_questions(rows)) == 1


@pytest.mark.parametrize("row", [{"id": 3, "contents": '"T"\nx\ny'}, {"_id": "3", "title": "T", "text": "x\ny"}])
def test_flashrags_and_beirs_passages(row):
    assert load_passages([row]).to_list() == [{"id": "3", "title": "T", "text": "x\ny"}]


def test_the_users_names_win_and_no_column_is_lost():
    found = load_passages(
        [{"Text": "a", "Prose": "b", "doc_id": 5, "size": 1}, {"Prose": "c", "size": "L"}], columns={"text": "prose"}
    )
    assert found[0] == {"id": "0", "title": "", "text": "b", "doc_id": "5", "Text": "a", "size": "1"}
    assert load_passages([{"text": "a", "b": "c"}], columns={"text": "b"})[0]["original_text"] == "a"


@pytest.mark.parametrize("name", ["absent", "absent.csv", "data/absent.csv", "./absent/folder"])
def test_a_mistyped_path_is_not_taken_for_a_hub_name(name):
    with pytest.raises(InputError, match=r"no such file or folder\.$"):
        load_passages(name)


@given(
    texts=st.lists(st.text(min_size=1).filter(str.strip), min_size=1, max_size=6),
    indent=st.sampled_from([None, 1]),
    as_list=st.booleans(),
    block=st.integers(1, 30),
)
def test_json_is_read_back_wherever_its_blocks_end(tmp_path_factory, texts, indent, as_list, block):
    rows, path = [{"text": text, "n": 1e-7} for text in texts], tmp_path_factory.getbasetemp() / "property.json"
    path.write_text("\n".join(json.dumps(value, indent=indent) for value in ([rows] if as_list else rows)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("emdr2_hf.data.records._BLOCK", block)
        assert load_passages(path).select_columns(["text", "n"]).to_list() == rows


@pytest.mark.parametrize(
    "text",
    [
        "Notes\n\nContent\n\nIt is so.",
        "Notes\nFirst, context, then text\nIt is so.",
        "[1] A source.",
        "[ ] Order toner\n[x] Book",
    ],
)
def test_prose_that_resembles_a_table_stays_one_document(tmp_path, text):
    (tmp_path / "notes.txt").write_text(text)
    assert load_passages(tmp_path / "notes.txt")["text"][:] == [text]


@pytest.mark.parametrize(
    "row", ["Who approves, and when?,Kim", "Who approves,and when?,Kim", "Where?,Paris, France", "How many?,1,000"]
)
def test_a_comma_that_may_be_text_names_its_row(tmp_path, row):
    (tmp_path / "a.csv").write_text(f"question,answer,notes\nWho?,Kim,\n{row}\n")
    with pytest.raises(InputError, match=r"a\.csv, line 3: the comma in .* may be part of the text"):
        load_questions(tmp_path / "a.csv")


def test_commas_that_are_plain_are_not_doubted(tmp_path):
    rows = [
        '"Who approves, and when?",Kim,',
        "Who?, Kim, a note",
        "who is it, Kim,",
        "How many?,12,345",
        "Who?,Kim,Sure?",
    ]
    (tmp_path / "a.csv").write_text("\n".join(["question,answer,notes", *rows]))
    assert [gold.strip() for (gold,) in load_questions(tmp_path / "a.csv")["answers"]] == ["Kim"] * 3 + ["12", "Kim"]
