"""Learning from reviews. The preset's span reader marks numbers, so that the right answers are known."""

import logging
import math

import pytest

import feedback_loop
from emdr2_hf import EMDR2ForOpenQA, InputError, learn, restore_previous
from emdr2_hf.data.feedback import FeedbackFile, Mark, question_key
from emdr2_hf.evaluation.calibration import Tally
from emdr2_hf.ranking.terms import terms_of
from emdr2_hf.readers.reviewed import selected, uncovered
from emdr2_hf.storage.digests import weights_digest
from emdr2_hf.training.learning import identity_of, is_held_out, replace_model
from emdr2_hf.training.trainer import EMDR2Trainer
from tiny import write_rows

NAMES = [f"{first}{second}" for first in "bcdfghjklm" for second in ("al", "em", "ir", "ob", "ux", "an", "ek", "it")]
NAMES += [f"{name}o" for name in NAMES[:30]]


@pytest.fixture
def loop(tiny_preset, backbone, tmp_path):
    def make(count, **settings):
        own = {"span_reader": backbone("numbers"), "reranker": None, "max_answer_length": 2, "top_k": 1, "pool_size": 2}
        model = EMDR2ForOpenQA.from_preset("small", **own | settings)
        model.index_passages(
            [{"id": name, "text": f"The fee for {name} is {n + 100}."} for n, name in enumerate(NAMES)]
        )
        model.save_pretrained(tmp_path / "qa")
        file = FeedbackFile.beside(tmp_path / "qa", tmp_path / "feedback.db")
        for passage in model.index.store.corpus.fetch(list(range(count)), [None] * count):
            end = len(passage.text) - 1
            file.decide(selected(f"What is the fee for {passage.id}?", passage, end - 3, end))
        return tmp_path / "qa", file

    return make


def load(folder):
    return EMDR2ForOpenQA.from_pretrained(folder)


def given(model, names=NAMES[-10:]):
    return [answer.text for answer in model.answer([f"What is the fee for {name}?" for name in names])]


def test_a_few_dozen_reviews_teach_a_timid_model_to_answer_and_that_can_be_undone(loop, emdr2):
    folder, file = loop(30)
    timid = load(folder)
    scores = timid.config.choice["scores"]
    scores["sentence"]["bias"] = -50
    sure = timid.answer("What is the fee for bal?", min_confidence=0).confidence
    scores["phrase"]["bias"] -= math.log(sure / (1 - sure)) + 0.5  # to below the threshold
    timid.save_pretrained(folder)
    before = given(timid)
    printed = emdr2("learn", folder, "--feedback", file.path).out
    assert "Learned from 30 reviewed questions" in printed and "The new model has replaced" in printed
    assert ".lesson" not in printed
    after = given(load(folder))
    assert before == [None] * 10
    assert after == [str(n + 100) for n in range(len(NAMES))][-10:]

    synced = load(folder)
    synced.add_passages([{"id": "new", "text": "The fee for zup is 7."}])
    synced.save_pretrained(folder)
    emdr2("learn", folder, "--undo")
    assert load(folder).config.calibration is None and "new" in load(folder).index.dataset["id"]
    restore_previous(folder)
    assert given(load(folder)) == after
    assert [path.name for path in folder.glob(".*")] == [".previous"]


def test_the_networks_train_on_no_row_that_judges_them_and_on_no_unreviewed_one(loop, monkeypatch, caplog):
    folder, file = loop(100)
    file.add([Mark("Is the moon cheese?", "right", "Yes")])
    for question in (f"Who is {name}?" for name in NAMES[:4]):
        file.decide(uncovered(question, load(folder).retrieve(question, 3)))
    start, trained, train = load(folder), [], EMDR2Trainer.train
    monkeypatch.setattr(EMDR2Trainer, "train", lambda self: trained.extend(self.train_dataset) or train(self))
    with caplog.at_level(logging.INFO, "emdr2_hf"):
        lesson = learn(folder, file.path)
    asked = [review.question for review in file.reviews()]
    assert [row["question"] for row in trained] == [question for question in asked if not is_held_out(question)]
    assert any(row["unanswerable"] for row in trained)
    first = lesson.trials[0]
    assert first.learned.startswith("the networks") and "Learning the networks from" in caplog.text
    assert first.new.right + first.new.wrong + first.new.declined == len(asked) - len(trained) > 20
    assert lesson.replaced and len(lesson.trials) == 1
    assert weights_digest(load(folder)) != weights_digest(start) == weights_digest(load(folder / ".previous"))
    assert file.trained() == {question_key(row["question"]) for row in trained}


def test_a_training_that_does_harm_is_not_served(loop, monkeypatch):
    folder, file = loop(100)
    start, train = load(folder), EMDR2Trainer.train

    def harmful(trainer):
        train(trainer)
        retriever = trainer.model.retriever
        for term in terms_of(retriever.config):  # the tiny encoder ranks alone
            term.log_factor(retriever).data += 20 if term.name == "dense" else -20

    monkeypatch.setattr(EMDR2Trainer, "train", harmful)
    lesson = learn(folder, file.path)
    assert lesson.trials[-1].learned == "the confidence"
    assert weights_digest(load(folder)) == weights_digest(start) and not file.trained()


@pytest.mark.parametrize(
    ("new", "objection"),
    [
        (Tally(20, 10, 10, 0.6), None),
        (Tally(18, 5, 17, 0.6), None),
        (Tally(29, 11, 0, 0.9), "more wrong answers"),
        (Tally(18, 9, 13, 0.6), "too many right answers"),
        (Tally(12, 0, 28, 0.6), "too many right answers"),
        (Tally(25, 5, 10, 0.59), "F1 is lower"),
    ],
)
def test_no_worse_means_in_every_respect(new, objection):
    found = new.objection(Tally(20, 10, 10, 0.6))
    assert found is None if objection is None else objection in found


def test_reviews_that_the_documents_have_outdated_are_left_out(loop):
    folder, file = loop(21)
    model = load(folder)
    file.decide(uncovered("What is the fee for zup?", model.retrieve("What is the fee for zup?")))
    model.remove_passages(NAMES[0])
    model.add_passages(["The fee for zup is 7."])
    model.save_pretrained(folder)
    lesson = learn(folder, file.path)
    assert (lesson.questions, lesson.lapsed) == (20, 2)


def test_an_index_update_during_a_lesson_is_kept_and_a_new_model_is_not_overwritten(loop, monkeypatch):
    folder, file = loop(24)
    changes, train = [lambda model: model.add_passages([{"id": "new", "text": "New."}])], EMDR2Trainer.train

    def meanwhile(trainer):
        other = load(folder)
        changes[-1](other)
        other.save_pretrained(folder)
        train(trainer)

    monkeypatch.setattr(EMDR2Trainer, "train", meanwhile)
    assert learn(folder, file.path).replaced and "new" in load(folder).index.dataset["id"]
    changes.append(lambda model: setattr(model.config, "min_confidence", 0.01))
    with pytest.raises(InputError, match="was changed meanwhile"):
        learn(folder, file.path)
    assert load(folder).config.min_confidence == 0.01


def test_the_benchmark_replays_answers_and_plots(loop, tmp_path, capsys):
    folder, _ = loop(0)
    rows = [{"question": f"What is the fee for {name}?", "answers": [str(n + 100)]} for n, name in enumerate(NAMES)]
    train, dev = write_rows(tmp_path / "train.jsonl", rows), write_rows(tmp_path / "dev.jsonl", rows[:5])
    run = f"--output-dir={tmp_path}/run"
    feedback_loop.main([str(folder), f"--train-questions={train}", f"--questions={dev}", "--counts", "20", "24", run])
    assert "| 24 | the confidence | 100.0 (p = 1.000) | 100.0" in capsys.readouterr().out
    assert FeedbackFile(tmp_path / "run/feedback.db").review_of(rows[0]["question"]) is None
    feedback_loop.main([run, "--plot", f"{tmp_path}/run"])
    assert (tmp_path / "run/feedback-loop.png").read_bytes().startswith(b"\x89PNG")


def test_too_little_to_learn_from_is_said_and_changes_nothing(loop, emdr2):
    folder, file = loop(19)
    config = (folder / "config.json").read_bytes()
    assert "needs 20 reviewed questions" in emdr2("learn", folder, "--feedback", file.path, status=2).err
    assert "no previous model" in emdr2("learn", folder, "--undo", status=2).err
    for passage in load(folder).index.store.corpus.fetch(list(range(25)), [None] * 25):
        file.decide(selected(f"What is the fee for {passage.id}?", passage, 4, 7))
    assert "could only learn to decline" in emdr2("learn", folder, "--feedback", file.path, status=2).err
    assert (folder / "config.json").read_bytes() == config and not list(folder.glob(".*"))


@pytest.mark.parametrize("undoing", [False, True])
def test_a_failure_between_the_two_saves_loses_no_model_that_is_wanted(loop, monkeypatch, undoing):
    folder, _ = loop(0)
    first, second = load(folder), load(folder)
    second.config.min_confidence = 0.9
    if undoing:
        replace_model(folder, second, identity_of(first))
    saves, save = [], EMDR2ForOpenQA.save_pretrained

    def fails_the_second_time(*arguments, **options):
        if saves:
            raise OSError("The disk is full.")
        saves.append(save(*arguments, **options))

    monkeypatch.setattr(EMDR2ForOpenQA, "save_pretrained", fails_the_second_time)
    with pytest.raises(OSError, match="full"):
        restore_previous(folder) if undoing else replace_model(folder, second, identity_of(first))
    assert identity_of(load(folder)) == identity_of(first) == identity_of(load(folder / ".previous"))
