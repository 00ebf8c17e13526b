"""Questions whose answer is yes, no or a paraphrase."""

import pytest

from emdr2_hf import EndpointReader, evaluate_model
from endpoints import Scripted, chat
from tiny import ASKED


def test_a_named_source_decides_recall_and_other_such_questions_are_left_out(model):
    first, second = (hit.id for hit in model.retrieve(ASKED[0], 2))
    literal = model.retrieve(ASKED[0], 1)[0].text.split(".")[0]
    rows = [
        {"answer": "among trees", "passage_id": first},
        {"answer": literal, "document": second},
        {"answer": literal, "document": "another-corpus.md"},
        {"answer": "among trees"},
        {"answer": "No"},
    ]
    with pytest.warns(UserWarning, match="1 question names a source that the index lacks"):
        report = evaluate_model(
            model, [{"question": ASKED[0]} | row for row in rows], recall_at=[1, 2], baselines=["bm25"]
        )
    assert (report.scores["recall@1"], report.scores["recall@2"]) == (pytest.approx(2 / 3), 1)
    assert "2 of the 5 questions are left out of recall" in str(report) and "left out" in report._repr_html_()
    assert (report.errors["not retrieved"]["count"], report.errors["right passage unknown"]["count"]) == (0, 2)


@pytest.mark.parametrize(
    ("row", "said", "score"),
    [
        ({"answer": "Yes."}, "Yes,it does.", 1),
        ({"answer": "It supports tags", "yes_no": "yes"}, "yes", 1),
        ({"answer": "It supports tags", "yes_no": "yes"}, "No, it supports tags", 0),
        ({"answer": "no"}, "There is no way to know", 0),
        ({"answer": "no entry", "yes_no": ""}, "no entry", 1),
    ],
)
def test_a_yes_no_question_is_scored_by_the_first_word(model, row, said, score):
    with Scripted(lambda _: chat(said)) as server:
        report = evaluate_model(model, [{"question": "Does it?"} | row], reader=EndpointReader(server.url, "m"))
    assert report.scores == {"exact_match": score, "f1": score}
