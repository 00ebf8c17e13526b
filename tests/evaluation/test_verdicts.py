"""Which answers the report calls right, and what it calls the others."""

import json

import pytest
from selectolax.lexbor import LexborHTMLParser

from emdr2_hf import Answer, EndpointReader, Passage, evaluate_model
from emdr2_hf.evaluation.grading import error_of, is_right
from endpoints import Scripted, chat
from tiny import PASSAGES, write_rows

MISREAD, BADLY_CUT = "retrieved but misread", "too short or too long"


@pytest.mark.parametrize(
    ("said", "gold", "verdict"),
    [
        ("240", "240 hours", "right"),
        ("240", "up to 240 hours a year", "right"),
        ("up to 240 hours", "240 hours", "right"),
        ("You may carry 240 hours of leave into 2025, and no more than that.", "240 hours", "right"),
        ("$1000", "1,000 dollars a month at most", "right"),
        ("2 weeks", "two weeks", "right"),
        ("3 days", "3 business days", "right"),
        ("1972", "December 14, 1972", "right"),
        ("manager", "the duty manager", "right"),
        ("240", "240小时", "right"),
        ("24", "240 hours", MISREAD),
        ("hours", "240 hours", MISREAD),
        ("24 hours", "240 hours", MISREAD),
        ("2.40 hours", "240 hours", MISREAD),
        ("240 days", "240 hours", MISREAD),
        ("5 g", "5 mg", MISREAD),
        ("three weeks", "two weeks", MISREAD),
        ("5 degrees", "-5 degrees", MISREAD),
        ("5", "5 million", MISREAD),
        ("December 15, 1972", "December 14, 1972", MISREAD),
        ("the cook", "the duty manager", MISREAD),
        ("", "240 hours", MISREAD),
        ("form", "a signed form from your own supervisor", BADLY_CUT),
        ("240 hours" + " and so on" * 20, "240 hours", BADLY_CUT),
    ],
)
def test_boundaries_are_no_misreading_and_another_number_is(said, gold, verdict):
    row = {"question": "What is the limit?", "answers": [gold]}
    read = [Passage(id="1", title="", text=f"It is {gold}.")]
    answer = Answer(text=said, phrase=said, score=0, passages=read)
    assert ("right" if is_right(said, row) else error_of(answer, read, row)) == verdict


def test_the_page_the_tables_and_the_json_agree(make_model, tmp_path):
    leave = {"id": "leave", "title": "Leave", "text": "You keep 240 hours.", "file": "hr/leave.md"}
    model = make_model(passages=[leave, *PASSAGES[:2]])
    said = {"Alpha?": "240 hours", "Beta?": "240", "Gamma?": "24", "Delta?": "hours", "Omega?": "7"}
    rows = [{"question": question, "answer": "240 hours", "unanswerable": question == "Omega?"} for question in said]

    def reply(request):
        return chat(next(text for question, text in said.items() if question in str(request)))

    with Scripted(reply) as server:
        report = evaluate_model(model, rows, reader=EndpointReader(server.url, "m"), save_report=tmp_path / "r.html")
    assert (report.scores["exact_match"], report.scores["f1"]) == pytest.approx((1 / 4, (1 + 2 / 3 + 2 / 3) / 4))
    assert report.kinds["factoid"] == {"right": 2, "wrong": 2, "declined": 0}
    assert [example["prediction"] for example in report.errors[MISREAD]["examples"]] == ["24", "hours"]
    assert sum(found["count"] for found in report.errors.values()) == 2
    assert "1 answer is right without being an exact match" in str(report) and "Beta?" not in str(report)

    saved = json.loads((tmp_path / "r.json").read_text())["answers"]
    assert [entry["error"] for entry in saved] == [None, None, MISREAD, MISREAD, "should have declined"]
    listed = LexborHTMLParser((tmp_path / "r.html").read_text()).css("article")
    assert [node.css_first("h3").text() for node in listed] == list(said)
    assert [node.css_first(".verdict b").text() for node in listed] == ["Right", "Right", "Wrong", "Wrong", "Wrong"]
    assert listed[1].css_first("cite").text() == "hr/leave.md"
    assert "hr/leave.md (a right passage)" in [node.text() for node in listed[2].css("li")]


def test_a_declined_question_shows_what_was_withheld(make_model):
    model = make_model(max_answer_length=2)
    best = model.answer("What does the fox eat?").text
    model.config.min_relevance = 1e6
    report = evaluate_model(model, [{"question": "What does the fox eat?", "answer": best}])
    (entry,) = report.answers
    assert (entry["outcome"], entry["answer"], entry["withheld"], entry["error"]) == ("declined", None, best, None)
    assert report.scores["exact_match"] == 1


def test_unanswerable_questions_are_listed_without_an_index_too(make_model):
    rows = [{"question": "Who?", "answer": "fox", "ctxs": ["The fox."]}, {"question": "Why?", "unanswerable": True}]
    with pytest.warns(UserWarning, match="skipped 1 question"):
        report = evaluate_model(make_model(passages=None, max_answer_length=2), rows)
    assert (report.answers[1]["question"], report.answers[1]["outcome"]) == ("Why?", "not asked")
    assert list(report.kinds) == ["factoid"]


def test_a_file_of_predictions_gives_its_confidences_and_sources(tmp_path):
    rows = [
        {"question": "Why?", "unanswerable": True, "prediction": None, "confidence": "low", "sources": 3},
        {"question": "Who?", "answer": "fox", "prediction": "fox", "confidence": 0.8, "sources": ["fox-home"]},
    ]
    first, second = evaluate_model(predictions=write_rows(tmp_path / "answers.jsonl", rows)).answers
    assert (first["outcome"], first["confidence"], first["passages"][0]["location"]) == ("right", 0.8, "fox-home")
    assert (second["outcome"], second["confidence"], second["passages"]) == ("declined", None, [])
