import csv
import gzip
import json

import numpy as np
import pandas as pd
import pytest
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st

from emdr2_hf import InputError, load_passages, load_questions

ROWS = [
    {"id": "007", "title": "NA", "text": 'He said "café",\nthen left.'},
    {"id": "1.50", "title": "", "text": "None"},
]
TSV = 'id\ttext\ttitle\n007\t"He said ""café"",\nthen left."\tNA\n1.50\tNone\t\n'
SQUAD = {
    "data": [
        {
            "title": "Red_fox",
            "paragraphs": [
                {
                    "context": "It eats mice.",
                    "qas": [
                        {"id": "q1", "question": "What?", "answers": [{"text": "mice"}, {"text": "mice"}]},
                        {"id": "q2", "question": "Why?", "answers": [], "is_impossible": True},
                    ],
                }
            ],
        }
    ]
}


@pytest.fixture
def write(tmp_path):
    def save(content):
        (tmp_path / "file.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / "file.csv"

    return save


@pytest.mark.parametrize(
    "content",
    [
        TSV,
        TSV.replace("\t", ","),
        TSV.replace("\t", ";"),
        TSV.replace("\n", "\r\n"),
        TSV.replace("id\ttext", "\n ID \tText") + "\t\t\n\n",
        TSV.encode("utf-8-sig"),
        TSV.encode("utf-16"),
        TSV.encode("utf-16-be"),
        TSV.encode("utf-32"),
        TSV.encode("cp1252"),
        TSV.replace("\n", "\r"),
        'Export of "May, 2020\n\n' + TSV.replace("\t", ";"),
        json.dumps({"data": ROWS}),
        "".join(json.dumps(row, indent=1) for row in ROWS),
        gzip.compress(TSV.encode(), mtime=0),
        json.dumps(ROWS, indent=1),
        "\n".join(map(json.dumps, ROWS)).replace('"1.50"', "1.50"),
    ],
    ids=range(17),
)
def test_every_form_gives_the_strings_that_were_typed(write, content):
    assert load_passages(write(content)).to_list() == ROWS


def test_a_first_question_may_open_a_quotation(write):
    assert load_questions(write("\"Who\t['a']\nWhy\t['b']\n"))["question"][:] == ['"Who', "Why"]


def test_rows_in_memory():
    assert load_questions([{"question": "Who?", "answers": np.array(["a", "b"])}])[0]["answers"] == ["a", "b"]
    assert load_passages(ROWS).to_list() == load_passages(Dataset.from_list(ROWS)).to_list() == ROWS
    assert load_passages(["a", "b"])[1] == {"id": "1", "title": "", "text": "b"}


def test_a_column_that_first_appears_late_is_kept():
    passages = load_passages([{"text": "a"}] * 6000 + [{"text": "b", "team": "red"}])
    assert (len(passages), passages[0]["team"], passages[6000]["team"]) == (6001, None, "red")


@pytest.mark.parametrize(
    "content",
    [
        "Who's there?\t['007', \"it's 1.50\"]\n",
        "Our questions\nWho's there?\t['007', \"it's 1.50\"]\t\n",
        'question, answers\nWho\'s there?, "[""007"", ""it\'s 1.50""]"\n',
        'question,answers\nWho\'s there?,"[""007"", ""it\'s 1.50""]"\n',
        '{"question": "Who\'s there?", "answer": ["007", "it\'s 1.50"]}',
        '{"question": "Who\'s there?", "answers": {"text": ["007", "it\'s 1.50"]}}',
    ],
)
def test_question_layouts(write, content):
    assert load_questions(write(content)).to_list() == [{"question": "Who's there?", "answers": ["007", "it's 1.50"]}]


def test_squad_gives_passages_and_questions(write):
    path = write(json.dumps(SQUAD))
    assert load_passages(path).to_list() == [{"id": "Red_fox-0", "title": "Red fox", "text": "It eats mice."}]
    with pytest.warns(UserWarning, match="skipped 1"):
        assert load_questions(path).to_list() == [{"question": "What?", "answers": ["mice"], "id": "q1"}]


def test_a_cell_is_never_run_as_code(write):
    assert load_questions(write("question\tanswer\nWhat?\t[1 + 1]\n"))[0]["answers"] == ["[1 + 1]"]


@pytest.mark.parametrize(
    ("load", "content", "message"),
    [
        (load_passages, "", "No rows"),
        (load_passages, "id\ttext\n", "No rows"),
        (load_passages, "id\ttext\n1\ta\n1\tb\n", "line 3: the id '1' was already used at .*line 2"),
        (load_passages, "id\ttext\n1\ta\n2\n", "line 3: expected 2 cells"),
        (load_passages, 'id\ttext\n1\t"cut', "line 2: broken quoting"),
        (load_passages, '{"id": 1, "prose": "a"}', "no 'text' column"),
        (load_passages, '{"text": "a"}\n{"text": "b', "line 2: not valid JSON"),
        (load_passages, '{"text": "a"}\n{"text": " "}', "line 2: the text is empty"),
        (load_passages, gzip.compress(TSV.encode(), mtime=0)[:-12], "cannot be read"),
        (load_questions, "Who?\t['a']\nWhy?\t['b\n", "line 2: the list of answers is broken"),
        (load_passages, 'id,text\n1,"a, b"\n2,"cut\n', "line 3: broken quoting"),
        (load_passages, "id,text\n1,a,b\n", "line 2: expected 2 cells, found 3"),
        (load_passages, "text,Text\na,b\n", "both 'text' and 'Text' could be the text"),
        (load_passages, "body,content\na,b\n", "both 'body' and 'content'"),
        (load_passages, '{"text": "a", "text": "b"}', "two columns are named 'text'"),
        (load_passages, '[{"text": "a"},\n{"text": "b"}', "line 2: not valid JSON"),
        (load_passages, b"\xd0\xcf\x11\xe0\xa1\xb1" + bytes(600), "is not text"),
        (load_passages, b"PAR1 cut", "damaged or cut-off Parquet"),
        (load_passages, b"PK\x03\x04 cut", "is damaged"),
        (load_questions, "id,question,answer\n1,Who?,a\n1,Why?,b\n", "line 3: the id '1' was already used"),
        (load_questions, "question,answer\n ,a\n", "line 2: the question is empty"),
        (load_questions, '{"question": "Who?", "answer": "a", "ctxs": [{"id": 1}]}', "passage 1: no 'text'"),
        (load_passages, "id,text\n1,a\nid,text\n", "line 3: the header is repeated"),
        (load_passages, "text\nthé ou café".encode()[:-1], "not valid utf-8"),
        (load_questions, "Who?\t['a\nWhy?\t['b']\n", "line 1: no 'question' column"),
        (load_questions, '{"qas": 3}', "no 'question' column"),
        (load_questions, "Who?\t[]\n", "line 1: the question has no answer"),
    ],
)
def test_bad_files_name_the_place_and_cause(write, load, content, message):
    with pytest.raises(InputError, match=message) as caught:
        load(write(content))
    assert "file.csv" in str(caught.value)


@given(
    texts=st.lists(st.text("ab \t\n,;\"'é[{", min_size=1).filter(str.strip), min_size=1, max_size=5),
    delimiter=st.sampled_from("\t,;"),
)
def test_what_the_csv_module_writes_is_read_back(tmp_path_factory, texts, delimiter):
    path = tmp_path_factory.getbasetemp() / "property.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("id", "text"), *enumerate(texts)])
    assert load_passages(path)["text"][:] == texts


@pytest.mark.parametrize(
    ("load", "name", "rows"),
    [
        (load_passages, "sleepqa/corpus.tsv", 7005),
        (load_passages, "squad/dev.json", 2067),
        (load_passages, "wikipedia/passages.tsv.gz", 50_000),
        (load_questions, "sleepqa/train.csv", 4000),
        (load_questions, "squad/dev.json", 10_570),
        (load_questions, "formats/dpr-nq-dev.csv", 8757),
        (load_questions, "formats/nq-open.jsonl", 1800),
        (load_questions, "formats/dpr-biencoder.json", 5),
        (load_questions, "formats/flashrag-questions.jsonl", 17),
        (load_questions, "formats/kilt.jsonl", 3),
        (load_passages, "formats/dpr-psgs_w100.tsv", 751),
        (load_passages, "formats/flashrag-corpus.jsonl", 10),
        (load_passages, "formats/beir-corpus.jsonl", 2),
    ],
)
def test_public_files_load_whole(real_data, load, name, rows):
    assert len(load(real_data / name)) == rows


def test_broken_text_in_a_data_frame_is_refused_by_its_row():
    with pytest.raises(InputError, match="row 2: text is not valid Unicode"):
        load_passages(pd.DataFrame({"text": ["whole", "half \ud83d"]}, dtype=object))


def test_a_data_frame_is_left_as_it_was():
    frame = pd.DataFrame({"question": ["A?", "B?"], "answer": [1990.0, 1991.0]}, index=[7, 7])
    before = frame.copy()
    assert load_questions(frame)["answers"][:] == [["1990"], ["1991"]]
    pd.testing.assert_frame_equal(frame, before)


@pytest.mark.filterwarnings("error::DeprecationWarning", "error::FutureWarning")
def test_a_data_frame_reads_as_the_rows_that_it_was_made_from():
    squad = [{"question": "Why?", "answers": {"text": ["so", "thus"], "answer_start": [0, 3]}}]
    assert load_questions(Dataset.from_list(squad).to_pandas())["answers"][:] == [["so", "thus"]]
    years = pd.DataFrame({"question": ["A?", "B?"], "answer": [1990, None]}).dropna()
    assert load_questions(years)["answers"][:] == [["1990"]]
    frame = pd.DataFrame({"id": ["x", "y"], "title": ["T", None], "text": ["a", "b"], "share": [0.5, None]})
    expected = [
        {"id": "x", "title": "T", "text": "a", "share": 0.5},
        {"id": "y", "title": "", "text": "b", "share": None},
    ]
    assert load_passages(frame).to_list() == load_passages(frame.set_index("id")).to_list() == expected
