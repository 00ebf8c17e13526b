"""The commands take the reviewed rows of a feedback file as their questions."""

import json

import pytest

from emdr2_hf import EMDR2ForOpenQA
from emdr2_hf.data.feedback import FeedbackFile, Mark, Review
from emdr2_hf.readers.reviewed import uncovered
from tiny import ASKED, GOLD

UNCOVERED = [f"Who is {number}?" for number in range(8)]


@pytest.fixture
def feedback(model, tmp_path):
    """The tiny model gets the first four right."""
    file = FeedbackFile.beside(None, tmp_path / "feedback.db")
    answers = [answer.text for answer in model.answer(ASKED[:4])] + GOLD[4:]
    for question, answer in zip(ASKED, answers, strict=True):
        file.decide(Review(question=question, outcome="answered", answer=answer, kind="phrase"))
    for question in UNCOVERED:
        file.decide(uncovered(question, []))
    file.decide(Review(question="Hello?", outcome="dismissed"))
    file.add([Mark("Who waits?", "right", "fox")])
    return file.path


def test_evaluate_and_calibrate_take_uncovered_rows_as_unanswerable(emdr2, saved, feedback):
    found = json.loads(emdr2("evaluate", saved, "--questions", feedback, "--json").out)
    assert [entry["question"] for entry in found["answers"]] == ASKED + UNCOVERED
    assert (found["questions"], found["kinds"]["factoid"]["right"]) == (12, 4)
    assert sum(found["kinds"]["unanswerable"].values()) == 8
    assert "unanswerable, %" in emdr2("calibrate", saved, "--questions", feedback).out
    assert len(EMDR2ForOpenQA.from_pretrained(saved).config.calibration["questions"].split()) == 20


def test_check_and_train_take_the_answered_rows(emdr2, train_command, feedback, tmp_path):
    _, *flags = train_command(tmp_path / "run", f"--train-questions {feedback} --max-steps 1")
    checked = emdr2("check", *flags)
    assert "12 train questions" in checked.out and "skipped 8 questions marked as unanswerable" in checked.out
    trained = emdr2("train", *flags)
    assert "Training on 12 examples" in trained.out and "skipped 8 questions" in trained.err
    assert EMDR2ForOpenQA.from_pretrained(tmp_path / "run").answer(ASKED[0]).passages
