import json

import evaluate
import pytest

from emdr2_hf import InputError, load_questions, metrics


@pytest.mark.parametrize(
    ("prediction", "answers", "exact", "f1"),
    [
        ("The  U.S.!", ["us"], 1, 1),
        ("then", ["n"], 0, 0),
        ("cat cat dog", ["a cat", "bird"], 0, 0.5),
        ("red fox", ["fox", "big red fox"], 0, 0.8),
        ("", ["cat"], 0, 0),
        ("a", ["the"], 1, 1),
    ],
)
def test_worked_examples(prediction, answers, exact, f1):
    assert (metrics.exact_match(prediction, answers), metrics.f1(prediction, answers)) == (exact, f1)


def test_composed_and_decomposed_accents_match():
    assert metrics.exact_match("Caf\u00e9", ["cafe\u0301"]) == 1
    assert metrics.exact_match("Caf\u00e9", ["cafe"]) == 0


@pytest.mark.parametrize(
    ("text", "answer", "found"),
    [("a party", "art", False), ("Modern ART.", "art", True), ("the U . S . navy", "U.S.", True), ("a b", " ", False)],
)
def test_an_answer_is_found_as_whole_tokens(text, answer, found):
    assert metrics.has_answer(text, [answer]) is found


def test_metric_classes_average_over_questions():
    gold, f1 = [["red fox", "fox"], ["barn owl"]], metrics.F1()
    assert isinstance(f1, evaluate.Metric)
    assert metrics.ExactMatch().compute(predictions=["The fox", "owl"], references=gold) == {"exact_match": 0.5}
    f1.add(prediction="The fox", reference=gold[0])
    f1.add_batch(predictions=["owl"], references=["barn owl"])
    assert f1.compute() == {"f1": pytest.approx(5 / 6)}
    ranked = [["a hen", "a fox"], ["an owl"]]
    assert metrics.RecallAtK().compute(predictions=ranked, references=gold, k=[1, 2]) == {
        "recall@1": 0,
        "recall@2": 0.5,
    }


@pytest.mark.parametrize(("predictions", "references"), [(["a", 7], [["a"], ["7"]]), (["a", "b"], [["a"], []])])
def test_a_bad_later_row_is_refused(predictions, references):
    with pytest.raises(InputError):
        metrics.ExactMatch().compute(predictions=predictions, references=references)


@pytest.mark.parametrize(("system", "correct"), [("dpr", 1477), ("fid", 1678), ("ance-plus-fid", 1707)])
def test_published_nq_counts(real_data, system, correct):
    rows = [json.loads(line) for line in (real_data / f"predictions/nq-{system}.jsonl").read_text().splitlines()]
    assert sum(metrics.exact_match(row["prediction"], row["answer"]) for row in rows) == correct
    scores = metrics.ExactMatch().compute(
        predictions=[row["prediction"] for row in rows], references=[row["answer"] for row in rows]
    )
    assert scores["exact_match"] == pytest.approx(correct / 3610)


def test_published_squad_score(real_data):
    questions = load_questions(real_data / "squad/dev.json")[:]
    answers = json.loads((real_data / "predictions/squad-dev-bert-ensemble.json").read_text())
    scores = metrics.ExactMatch().compute(
        predictions=[answers[key] for key in questions["id"]], references=questions["answers"]
    )
    assert round(100 * scores["exact_match"], 1) == 86.2
