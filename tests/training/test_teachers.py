"""A frozen reader teaches the retriever."""

import copy

import pytest
import torch

from emdr2_hf import EMDR2Trainer, EMDR2TrainingArguments, EndpointReader, InputError, evaluate_model
from endpoints import Scripted, chat
from tiny import ASKED, GOLD, QUESTIONS


def train(model, folder, teacher, **options):
    options = {"max_steps": 2, "learning_rate": 1e-3, "dropout": False, "freeze": ["reader"]} | options
    return EMDR2Trainer(model, EMDR2TrainingArguments(folder, **options), QUESTIONS, teacher=teacher).train()


@pytest.mark.parametrize(("reader", "settings"), [("flan", {}), ("chat", {"reranker": "cross", "pool_size": 6})])
def test_a_teacher_teaches_as_it_would_as_the_frozen_reader(make_model, backbone, tmp_path, reader, settings):
    own, taught = make_model(reader=reader, **settings), make_model(reader="t5", **settings)
    start = copy.deepcopy(taught.state_dict())
    train(own, tmp_path / "own", None), train(taught, tmp_path / "taught", backbone(reader))
    scores = [
        model(**model.prepare(ASKED, GOLD)).retrieval_log_probs for model in (own, taught, make_model(**settings))
    ]
    torch.testing.assert_close(scores[0], scores[1], atol=0.02, rtol=0)
    assert not torch.allclose(scores[0], scores[2], atol=0.1)
    assert all(torch.equal(start[name], value) for name, value in taught.state_dict().items() if "reader" in name)


def test_the_models_own_reader_goes_on_learning_beside_a_teacher(model, backbone, tmp_path):
    before = next(model.reader.parameters()).clone()
    train(model, tmp_path, backbone("chat"), freeze=None)
    assert not torch.equal(before, next(model.reader.parameters()))


def test_nothing_is_judged_twice_but_for_another_teacher_or_prompt(make_model, tmp_path, monkeypatch):
    judged, teacher = [], make_model(reader="chat", passages=None)
    judge = teacher.reader.log_likelihoods
    monkeypatch.setattr(teacher.reader, "log_likelihoods", lambda examples: judged.extend(examples) or judge(examples))
    options = {"batch_size": 12, "cache_dir": tmp_path / "cache"}
    train(make_model(top_k=12), tmp_path / "a", teacher, **options)
    assert len(judged) == 144
    (file,) = (tmp_path / "cache").rglob("*.jsonl")
    file.write_bytes(file.read_bytes()[:-9])  # as a kill leaves it
    train(make_model(top_k=12), tmp_path / "b", teacher, **options)
    assert len(judged) == 145
    teacher.config.reader_prompt = "{question} {passages}"
    with pytest.raises(InputError, match="differs in: teacher"):
        train(make_model(top_k=12), tmp_path / "b", teacher, **options)
    train(make_model(top_k=2), tmp_path / "c", teacher, max_steps=1, **options)
    assert len(judged) == 145 + 24


def test_recall_is_learned_from_a_servers_answers_alone(make_model, tmp_path):
    def reply(prompt):
        gold = GOLD[ASKED.index(prompt.rpartition(": ")[2])]
        return chat(gold if gold in prompt else "no idea")

    model = make_model(top_k=12, max_answer_length=2)
    before = evaluate_model(model, QUESTIONS).scores["recall@1"]
    with Scripted(reply) as server:
        train(model, tmp_path, EndpointReader(server.url, "m"), max_steps=40, batch_size=12, learning_rate=5e-3)
    assert evaluate_model(model, QUESTIONS).scores["recall@1"] >= max(0.9, before + 0.3)


def test_what_cannot_be_taught_is_refused(make_model, model, tmp_path):
    for student, options, message in [
        (make_model(objective="rag_token"), {}, "cannot learn from a teacher"),
        (model, {"freeze": ["question_tower", "passage_tower"]}, "trains neither"),
        (model, {"freeze": None}, "A teacher stays frozen"),
    ]:
        with pytest.raises(InputError, match=message):
            train(student, tmp_path, model, **options)
