"""A user's own `Reader`."""

import math

import pytest

from emdr2_hf import (
    EMDR2Trainer,
    EMDR2TrainingArguments,
    Example,
    InputError,
    Passage,
    Reader,
    Reading,
    evaluate_model,
    generate_questions,
)
from runs import logged
from tiny import ASKED, PASSAGES, QUESTIONS


class Matching(Reader):
    """It has no network: it answers with the best passage, and an answer is likely if a passage holds it."""

    def __init__(self, penalty=-5.0):
        self.penalty = penalty

    def answer(self, examples):
        return [Reading(example.passages[0].text, score=example.log_priors[0]) for example in examples]

    def log_likelihoods(self, examples):
        return [[0.0 if e.answer in p.text else self.penalty for p in e.passages] for e in examples]


class Saying(Reader):
    def __init__(self, replies):
        self.replies = replies

    def answer(self, examples):
        return self.replies


def test_it_answers_and_teaches(model, tmp_path):
    model.config.top_k = 12
    settings = {"max_steps": 25, "batch_size": 12, "learning_rate": 1e-2, "dropout": False, "freeze": "reader"}
    args = EMDR2TrainingArguments(tmp_path, **settings)
    scores = EMDR2Trainer(model, args, QUESTIONS, test_dataset=QUESTIONS, teacher=Matching()).train().scores
    assert scores["test"]["before"]["recall@1"] < 0.5 < 0.9 < scores["test"]["after"]["recall@1"]
    answer = model.answer(ASKED[0], reader=Matching())
    assert answer.text == PASSAGES[0]["text"] and -1 < answer.score < 0
    assert evaluate_model(model, QUESTIONS, reader=Matching()).kinds["factoid"]["right"] >= 11


def test_the_scores_of_one_instance_are_not_taken_for_anothers(make_model, tmp_path):
    for name, penalty in (("mild", -1.0), ("harsh", -9.0)):
        args = EMDR2TrainingArguments(tmp_path / name, max_steps=1, freeze="reader")
        EMDR2Trainer(make_model(), args, QUESTIONS, teacher=Matching(penalty)).train()
    assert logged(tmp_path / "mild", "train/loss")[1] < logged(tmp_path / "harsh", "train/loss")[1] - 1


def test_a_span_reader_teaches_by_name(model, backbone, tmp_path):
    args = EMDR2TrainingArguments(
        tmp_path, max_steps=25, dropout=False, batch_size=12, learning_rate=1e-2, freeze="reader"
    )
    model.config.top_k = 12
    scores = EMDR2Trainer(model, args, QUESTIONS, test_dataset=QUESTIONS, teacher=backbone("span")).train().scores
    assert scores["test"]["after"]["recall@1"] > scores["test"]["before"]["recall@1"] + 0.3


def test_one_that_only_answers_judges_a_passage_by_the_f1_of_its_answer():
    passages = [Passage(id=name, title="", text=name) for name in "abc"]
    (found,) = Saying(["duty manager", "manager", None]).log_likelihoods(
        [Example("Who?", passages, "the duty manager")]
    )
    assert found == pytest.approx([0, math.log(2 / 3), math.log(0.01)])


@pytest.mark.parametrize("replies", ["wood", None, [], [7], ["a", "b"]])
def test_a_reply_of_the_wrong_shape_is_named(model, replies):
    with pytest.raises(InputError, match=r"Saying\.answer must give a list"):
        model.answer(ASKED[0], reader=Saying(replies))


def test_what_it_cannot_do_is_named(model, tmp_path):
    with pytest.raises(InputError, match="Matching cannot write questions"):
        generate_questions(model, Matching(), count=1)
    with pytest.raises(InputError, match="subclass of Reader"):
        model.answer(ASKED[0], reader=Matching)
    with pytest.raises(InputError, match=r"Matching\.log_likelihoods must give"):
        EMDR2Trainer(model, EMDR2TrainingArguments(tmp_path, max_steps=1), QUESTIONS, teacher=Matching(None)).train()
