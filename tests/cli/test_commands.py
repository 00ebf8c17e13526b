import io
import json
import re
import signal
import sys

import pytest

import tiny
from emdr2_hf import EMDR2ForOpenQA, PassageIndex
from emdr2_hf.core.words import duration
from emdr2_hf.index.build import size_text


@pytest.fixture
def backbones(backbone):
    return ["--retriever", backbone("minilm"), "--reader", backbone("flan")]


def test_ask_without_a_question_takes_one_line_after_another(emdr2, model, saved, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{tiny.ASKED[0]}\n\n{'x' * 10_001}\n{tiny.ASKED[1]}"))
    printed = emdr2("ask", saved, "--json", status=2)
    expected = [{"question": question} | model.answer(question).to_dict() for question in tiny.ASKED[:2]]
    assert list(map(json.loads, printed.out.splitlines())) == expected
    assert "above the limit" in printed.err and "1 of the lines" in printed.err
    assert json.loads(emdr2("ask", saved, "--json", tiny.ASKED[0]).out) == expected[0]


def test_index_then_ask_gives_the_apis_answer(emdr2, backbones, model, tmp_path):
    rows = [{"key": row["id"], "Title": row["title"], "prose": row["text"]} for row in tiny.PASSAGES]
    source = ["--passages", tiny.write_rows(tmp_path / "rows.jsonl", rows), "--passage-columns", "text=prose", "id=key"]
    emdr2("index", *backbones, *source, "--output-dir", tmp_path / "qa", "--top-k", 3, "--max-answer-length", 12)
    record = json.loads(emdr2("ask", tmp_path / "qa", tiny.ASKED[0], "--json").out)
    assert record == {"question": tiny.ASKED[0]} | model.answer(tiny.ASKED[0]).to_dict()
    assert "A: Not found in the documents" in emdr2("ask", tmp_path / "qa", tiny.ASKED[0], "--min-score", 0).out
    assert "already holds a model" in emdr2("index", *backbones, *source, "--output-dir", tmp_path / "qa", status=2).err
    emdr2("index", "--model", tmp_path / "qa", *source, "--output-dir", tmp_path / "alone", "--index-only")
    assert len(PassageIndex.from_pretrained(tmp_path / "alone")) == 12


@pytest.mark.parametrize("settings", [{}, {"lexical": "bm25", "neighbor_padding": True}])
def test_written_predictions_and_hits_read_back_to_the_same_scores(emdr2, make_model, tmp_path, settings):
    model = make_model(**settings)
    model.save_pretrained(tmp_path / "qa")
    said = [answer.text for answer in model.answer(tiny.ASKED)]
    rows = [
        row | {"answers": [*row["answers"], *[text] * (n % 2)]}
        for n, (row, text) in enumerate(zip(tiny.QUESTIONS, said, strict=True))
    ]
    answers, hits = tmp_path / "answers.jsonl", tmp_path / "hits.json"

    def scores(*arguments):
        return json.loads(emdr2("evaluate", *arguments, "--json").out)["scores"]

    asked = tiny.write_rows(tmp_path / "asked.jsonl", rows)
    first = scores(tmp_path / "qa", "--questions", asked, "--save-predictions", answers, "--save-retrieval", hits)
    assert first["exact_match"] == 0.5
    assert scores("--predictions", answers) == {name: first[name] for name in ("exact_match", "f1")}
    model.save_pretrained(tmp_path / "bare", with_index=False)
    assert scores(tmp_path / "bare", "--questions", hits) == first
    assert {"id", "title", "text", "score", "has_answer"} <= set(json.loads(hits.read_text())[0]["ctxs"][0])
    assert (
        "name of their own"
        in emdr2("evaluate", tmp_path / "qa", "--questions", hits, "--save-retrieval", hits, status=2).err
    )


def test_check_and_training_report_the_same_problems(emdr2, backbones, train, files, tmp_path):
    faulty = [
        tiny.QUESTIONS[0] | {"question": tiny.ASKED[0].upper()},
        {"question": "What is absent?", "answers": ["so mice"]},
        {"question": "What is long?", "answers": ["eats mice. It is so. It is so. It is so."]},
        {"question": "What is foreign?", "answers": ["{"]},
    ]
    asked = tiny.write_rows(tmp_path / "asked.jsonl", tiny.QUESTIONS + faulty)
    passages = tiny.write_rows(tmp_path / "passages.jsonl", [*tiny.PASSAGES, tiny.PASSAGES[0] | {"id": "copy"}])
    flags = (
        f"--passages {passages} --train-questions {asked} --eval-questions {files['questions']} --max-answer-length 8"
    )
    checked, trained = emdr2("check", *backbones, *flags.split()).out, train(flags).err
    for problem in (
        "1 of the 13 passages repeat",
        "2 of the 16 train questions are asked more than once",
        "12 of the 12 eval questions are also training questions",
        "have no answer that occurs in the passages, such as 'What is absent?'",
        "1 of the 16 train questions have only answers longer",
        "1 of the 16 train questions have only answers with characters that the reader cannot write",
    ):
        assert problem in checked
        assert problem in trained
    assert "Memory: about" in checked and "process: roughly" in checked


def test_small_estimates_get_small_units():
    assert list(map(duration, (2.2, 61, 610, 9000))) == ["2 s", "61 s", "10 min", "2.5 h"]
    assert list(map(size_text, (32_256, 10_800_000, 1.6e9))) == ["32.3 kB", "10.8 MB", "1.6 GB"]


def test_a_missing_extra_names_the_file_that_needs_it(emdr2, tmp_path, monkeypatch):
    for name in ("docutils", *(name for name in sys.modules if name.startswith("docutils."))):
        monkeypatch.setitem(sys.modules, name, None)
    (tmp_path / "travel.rst").write_text("Go by train.")
    printed = emdr2("check", "--passages", tmp_path, status=2)
    assert re.search(r"travel\.rst needs docutils.*its 'rst' extra", printed.out + printed.err)


@pytest.mark.parametrize("kind", ["passages", "questions"])
def test_check_takes_one_file_alone(emdr2, backbones, files, kind):
    flags = ["--passages", files[kind]] if kind == "passages" else ["--train-questions", files[kind]]
    assert "Found no problems" in emdr2("check", *backbones, *flags).out


def test_check_names_a_bad_row_of_each_file_before_any_model_loads(emdr2, tmp_path):
    (tmp_path / "p.csv").write_text("id,text\n1,a\n1,b\n")
    (tmp_path / "q.csv").write_text("question,answer\n,a\n")
    flags = f"--passages {tmp_path}/p.csv --train-questions {tmp_path}/q.csv --retriever /absent --reader /absent"
    printed = emdr2("check", *flags.split(), status=2).err
    assert "p.csv, line 3: the id '1'" in printed
    assert "q.csv, line 2: the question is empty" in printed


def test_the_demo_trains_saves_and_answers(emdr2, backbones, tmp_path):
    printed = emdr2("demo", *backbones, "--output-dir", tmp_path).out
    assert all(words in printed for words in ("model-written", "| before", "| after", "Q: ", "A: "))
    assert printed.index(".md") < printed.index("| before") < printed.rindex(".md")
    assert EMDR2ForOpenQA.from_pretrained(tmp_path).answer("Why?").passages


def test_an_interrupted_demo_promises_nothing(emdr2, backbones, monkeypatch):
    monkeypatch.setattr("emdr2_hf.training.plan.Forecast.after_step", lambda *_: signal.raise_signal(signal.SIGINT))
    printed = emdr2("demo", *backbones, status=130).out
    assert "Stopped after step" in printed
    assert "nothing is kept" in printed
    assert "resume" not in printed
