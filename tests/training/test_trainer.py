"""Training from Python."""

import logging
import os
import signal

import pandas as pd
import pytest
import torch
import transformers
from datasets import Dataset
from huggingface_hub import ModelCard

import tiny
from emdr2_hf import (
    EarlyStoppingCallback,
    EMDR2ForOpenQA,
    EMDR2Retriever,
    EMDR2Trainer,
    EMDR2TrainingArguments,
    InputError,
    evaluate_model,
)
from processes import ranks
from runs import assert_fresh_index, assert_same_run, logged, results, weights
from tiny import ASKED, PASSAGES, QUESTIONS

SHORT = {"batch_size": 5, "max_steps": 4, "refresh_steps": 2, "learning_rate": 1e-3}  # as the `train` fixture


@pytest.fixture
def trainer(make_model, tmp_path):
    def make(name="python", model=None, data=QUESTIONS, eval_dataset=None, callbacks=None, **changes):
        args = EMDR2TrainingArguments(tmp_path / name, **SHORT | changes)
        return EMDR2Trainer(model or make_model(max_answer_length=8), args, data, eval_dataset, callbacks)

    return make


class At(transformers.TrainerCallback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            self.action(control)


def stop(control):
    control.should_training_stop = True


def interrupt(_):
    os.kill(os.getpid(), signal.SIGINT)


def scripted(monkeypatch, *scores):
    scores = iter(scores)
    monkeypatch.setattr("emdr2_hf.training.loop.scores_by_stage", lambda *_: {"f1": next(scores)})


def test_lists_frames_and_datasets_give_the_commands_weights(train, trainer, tmp_path):
    train()
    for number, form in enumerate((iter, pd.DataFrame, Dataset.from_list)):
        (run := trainer(str(number), data=form(QUESTIONS))).train()
        assert_same_run(tmp_path / str(number), tmp_path / "run", exact=True)
        torch.testing.assert_close(dict(run.model.state_dict()), dict(saved_state(tmp_path / "run")), rtol=0, atol=0)


def saved_state(folder):
    return EMDR2ForOpenQA.from_pretrained(folder).state_dict()


def test_the_model_ends_ready_and_scores_as_reported(trainer, tmp_path, capsys, caplog):
    run = trainer(eval_dataset=QUESTIONS, metric="recall@1", freeze="question_tower", learning_rate=1e-2)
    with caplog.at_level(logging.INFO, "emdr2_hf"):
        before, found = run.evaluate(), run.train()
    assert capsys.readouterr().out == ""
    assert "4 steps of 5" in caplog.text and "| after" in repr(found)
    assert found.scores == results(tmp_path / "python")["scores"]
    for when, scores in (("before", before), ("after", run.evaluate())):
        assert scores == {f"eval_{name}": value for name, value in found.scores["eval"][when].items()}
    assert evaluate_model(run.model, QUESTIONS).scores == found.scores["eval"]["after"]
    assert set(run.evaluate(QUESTIONS[:2], "test")) >= {"test_f1", "test_recall@1"}
    assert_fresh_index(run.model)
    assert not any(module.training for module in run.model.modules())
    assert all(weight.requires_grad and weight.grad is None for weight in run.model.parameters())

    for folder in (None, tmp_path / "copy"):
        run.save_model(folder)
    assert EMDR2ForOpenQA.from_pretrained(tmp_path / "copy").answer(ASKED[0]) == run.model.answer(ASKED[0])
    assert ModelCard.load(tmp_path / "copy/README.md").data.eval_results[0].dataset_name == "eval questions"


def test_what_the_caller_left_in_the_model_is_dealt_with(trainer, make_model, tmp_path):
    used, fresh = (make_model(max_answer_length=8).bfloat16() for _ in range(2))
    used.train()(**used.prepare(ASKED[0], "wood")).loss.backward()
    for name, model in (("used", used), ("fresh", fresh)):
        kept = model.reader.seq2seq.lm_head.weight.requires_grad_(False)
        before = kept.detach().float().clone()
        trainer(name, model, dropout=False).train()
        assert torch.equal(kept, before) and not kept.requires_grad
    assert_same_run(tmp_path / "used", tmp_path / "fresh", exact=True)
    assert used.dtype == torch.float32


def test_after_ctrl_c_the_same_model_resumes_and_a_finished_run_gives_its_weights(trainer, tmp_path):
    trainer("whole", freeze="passage_tower").train()
    with pytest.raises(KeyboardInterrupt):
        (first := trainer(callbacks=[At(3, interrupt)], freeze="passage_tower")).train()
    assert first.model.answer(ASKED[0]).passages
    (second := trainer(model=first.model, freeze="passage_tower")).train()
    assert_same_run(tmp_path / "python", tmp_path / "whole", exact=True)
    assert [logs["step"] for logs in second.state.log_history if "loss" in logs] == [1, 2, 3, 4]
    for again in (second, trainer(freeze="passage_tower")):
        assert again.train().steps == 4
        torch.testing.assert_close(again.model.state_dict(), saved_state(tmp_path / "whole"), rtol=0, atol=0)
    next(first.model.parameters()).data.mul_(2)
    with pytest.raises(InputError, match=r"differs in: .*starting weights"):
        second.train()


def test_a_failed_attempt_is_undone_when_it_is_tried_again_with_other_settings(trainer, tmp_path):
    failing = trainer(learning_rate=1.0, callbacks=[At(2, lambda _: 1 / 0)])
    with pytest.raises(ZeroDivisionError):
        failing.train()
    trainer(model=failing.model).train(), trainer("clean").train()
    assert_same_run(tmp_path / "python", tmp_path / "clean", exact=True)


def test_a_refused_run_leaves_the_model_fit_for_the_right_one(trainer):
    trainer().train()
    with pytest.raises(InputError, match="differs in: freeze"):
        (wrong := trainer(freeze="passage_tower")).train()
    assert trainer(model=wrong.model).train().steps == 4


def test_a_given_index_serves_a_resumed_run_and_is_not_forced_on_the_model(trainer, saved):
    run = trainer(index=saved, eval_dataset=QUESTIONS, callbacks=[At(1, interrupt)])
    run.model.add_passages(["The new one."])
    run.evaluate()
    assert len(run.model.index) == 13
    with pytest.raises(KeyboardInterrupt), pytest.warns(UserWarning, match=r"other passages \(13\), and now .* \(12\)"):
        run.train()
    assert run.train().steps == 4


def test_the_output_folder_is_guarded_as_any_saved_model_is(trainer, tmp_path):
    (run := trainer(test_questions=tiny.write_rows(tmp_path / "test.jsonl", QUESTIONS))).train()
    other = EMDR2ForOpenQA.from_pretrained(tmp_path / "python")
    next(other.reader.parameters()).data.mul_(2)
    with pytest.warns(UserWarning, match="scores may be of other weights"):
        other.save_pretrained(tmp_path / "python")
    with pytest.raises(InputError, match="has changed"):
        run.save_model()
    with pytest.raises(InputError, match="other weights are in"):
        run.train()
    with pytest.raises(InputError, match="has changed"):
        run.save_model()
    with pytest.raises(InputError, match="belongs to a saved model"):
        evaluate_model(other, QUESTIONS, save_report=tmp_path / "python/results.html")
    run.save_model(overwrite=True)
    assert run.train().steps == 4


def test_evaluate_searches_the_passages_that_the_arguments_name(trainer, files, tmp_path, caplog):
    asked = [row | {"ctxs": ["It is so."]} for row in QUESTIONS]
    (run := trainer(data=asked, eval_dataset=asked, passages=files["passages"], max_steps=1)).train()
    assert run.evaluate()["eval_recall@20"] == 1
    run.args.passages = tiny.write_rows(tmp_path / "few.jsonl", PASSAGES[:3])
    with caplog.at_level("INFO", "emdr2_hf"):
        run.evaluate()
    assert "9 of the 12 questions are left out of recall" in caplog.text


def test_callbacks_see_the_log_and_the_evaluations_and_can_ask_for_more(trainer, tmp_path):
    class Watching(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            losses.update({state.global_step: logs["loss"]} if "loss" in logs else {})

        def on_evaluate(self, args, state, control, metrics, model, **_):
            scores[state.global_step] = metrics["eval_recall@1"]
            assert model.retrieve(ASKED[0])

        def on_epoch_end(self, args, state, control, **_):
            events.append((state.global_step, state.epoch))
            control.should_evaluate = True

        def on_save(self, args, state, control, **_):
            events.append(state.global_step)

        def on_train_end(self, args, state, control, **_):
            events.append((tmp_path / "python/results.json").exists())

    losses, scores, events = {}, {}, []
    asking = [At(1, lambda c: setattr(c, "should_evaluate", True)), At(2, lambda c: setattr(c, "should_save", True))]
    trainer(eval_dataset=QUESTIONS, eval_steps=0, metric="recall@20", callbacks=[Watching, *asking]).train()
    assert losses == logged(tmp_path / "python", "train/loss")
    assert scores == logged(tmp_path / "python", "eval/recall@1") and list(scores) == [0, 1, 3, 4]
    assert events == [0, 2, (3, 1.0), 4, True]


@pytest.mark.parametrize("changes", [{}, {"async_refresh": True, "eval_dataset": QUESTIONS, "eval_steps": 2}])
@pytest.mark.parametrize("step", [2, 3])
def test_a_stopped_run_ends_properly(trainer, tmp_path, changes, step):
    found = (run := trainer(max_steps=9, callbacks=[At(step, stop)], **changes)).train()
    assert found.steps == max(logged(tmp_path / "python", "train/loss")) == step
    assert_fresh_index(EMDR2ForOpenQA.from_pretrained(tmp_path / "python"))
    if changes:
        assert max(logged(tmp_path / "python", "eval/f1")) == step
        assert found.scores["eval"]["after"] == evaluate_model(run.model, QUESTIONS).scores


@pytest.mark.parametrize("kind", [EarlyStoppingCallback, transformers.EarlyStoppingCallback])
@pytest.mark.parametrize("broken_at", [None, 4, 5])
def test_early_stopping_counts_over_a_restart_and_keeps_the_best(trainer, tmp_path, monkeypatch, kind, broken_at):
    scripted(monkeypatch, 0.1, 0.1, 0.5, 0.4, 0.505, 0.3, 0.9)
    settings = {"eval_dataset": QUESTIONS, "max_steps": 9, "eval_steps": 1, "freeze": "passage_tower"}

    class Breaking(transformers.TrainerCallback):
        def on_evaluate(self, args, state, control, **_):
            if state.global_step == broken_at:
                interrupt(control)

    if broken_at:
        with pytest.raises(KeyboardInterrupt):
            trainer(callbacks=[kind(3, 0.01), Breaking], **settings).train()
    found = trainer(callbacks=[kind(3, 0.01)], **settings).train()
    assert (found.steps, found.best_step, found.scores["eval"]["after"]) == (5, 4, {"f1": 0.505})


def test_processes_that_drew_other_adapters_make_one_run_and_stop_together(saved, tmp_path):
    code = """
import os, sys, torch, transformers, tiny
from emdr2_hf import *
rank = int(os.environ.get("RANK", 0))
torch.manual_seed(rank)
class Stop(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = state.global_step == 3
model = EMDR2ForOpenQA.from_pretrained(sys.argv[1], reader_lora_rank=2)
args = EMDR2TrainingArguments(sys.argv[2], max_steps=9, dropout=False, learning_rate=1e-3)
trainer = EMDR2Trainer(model, args, tiny.QUESTIONS, callbacks=[Stop] * (rank == int(os.environ["WORLD_SIZE"]) - 1))
assert trainer.train().steps == 3
torch.testing.assert_close(model.state_dict(), EMDR2ForOpenQA.from_pretrained(sys.argv[2]).state_dict())
assert rank or model.answer("Why?").passages
print(trainer.evaluate(tiny.QUESTIONS))
trainer.save_model(sys.argv[2] + "-copy")
"""
    printed = [child.wait(errors=False) for n in (1, 2) for child in ranks(n, code, saved, tmp_path / str(n))]
    assert_same_run(tmp_path / "1", tmp_path / "2")
    assert len(set(printed)) == 1 and "eval_f1" in printed[0]
    torch.testing.assert_close(weights(tmp_path / "2-copy"), weights(tmp_path / "2"))


def test_ict_trains_a_hybrid_model_on_its_own_passages(make_model, emdr2, backbone, files, tmp_path):
    model = make_model(lexical="bm25")
    model.save_pretrained(tmp_path / "start")
    emdr2("pretrain", "ict", "--model", tmp_path / "start", "--max-steps", 3, "--output-dir", tmp_path / "command")
    EMDR2Trainer(model, EMDR2TrainingArguments(tmp_path / "python", task="ict", max_steps=3)).train()
    assert_same_run(tmp_path / "python", tmp_path / "command", exact=True)

    dense = EMDR2Retriever.from_backbones(backbone("minilm"))
    args = EMDR2TrainingArguments(tmp_path / "dense", task="ict", max_steps=3)
    (alone := EMDR2Trainer(dense, args, pd.DataFrame(PASSAGES), QUESTIONS[:1])).evaluate()
    alone.eval_dataset = None
    alone.train()
    trained, start = (EMDR2ForOpenQA.from_pretrained(tmp_path / name) for name in ("command", "start"))
    torch.testing.assert_close(trained.retriever.passage_tower.state_dict(), dense.passage_tower.state_dict())
    torch.testing.assert_close(trained.reader.state_dict(), start.reader.state_dict())
    assert trained.retriever.score_weights.tolist() == [5, 1]
    assert trained.retrieve(ASKED[0]) == model.retrieve(ASKED[0]) != start.retrieve(ASKED[0])
    assert_fresh_index(trained)

    others = ["--passages", files["passages"], "--max-steps", 1, "--output-dir", tmp_path / "part"]
    emdr2("pretrain", "ict", "--model", tmp_path / "start", *others)
    assert type(transformers.AutoModel.from_pretrained(tmp_path / "part")) is EMDR2Retriever


def test_the_other_pre_training_tasks_take_live_objects(make_model, tmp_path):
    dated = [row | {"text": f"{row['text']} It is so in 19{n}7."} for n, row in enumerate(PASSAGES[:9])]
    labelled = [{"question": ASKED[n], "positive_ctxs": [PASSAGES[n]]} for n in range(4)]
    for task, data, own in (
        ("mss", None, {"tagger": "patterns", "tag_cache": tmp_path / "tags"}),
        ("dpr", labelled, {}),
    ):
        model = make_model(passages=dated)
        before = model.retriever.embed_questions(ASKED[0])
        EMDR2Trainer(model, EMDR2TrainingArguments(tmp_path / task, task=task, max_steps=2, **own), data).train()
        assert not torch.equal(model.retriever.embed_questions(ASKED[0]), before)
        assert_fresh_index(model)


def test_a_check_leaves_the_model_as_it_is(trainer):
    run = trainer(freeze="passage_tower")
    assert "The run has 4 steps of 5" in run.check()
    assert run.model.config.shared_towers and run.model.run_precision is None


def test_transformers_parser_reads_the_arguments():
    parser = transformers.HfArgumentParser(EMDR2TrainingArguments)
    (args,) = parser.parse_args_into_dataclasses(["--output_dir", "run", "--task", "ict", "--no_dropout"])
    assert args == EMDR2TrainingArguments("run", task="ict", dropout=False, batch_size=32, metric="recall@20")
    with pytest.raises(InputError, match="max_steps must be a whole number of at least 1"):
        parser.parse_args_into_dataclasses(["--max_steps", "0"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda make: make(batch_size="8"), "batch_size must be a whole number"),
        (lambda make: make(learning_rate="1e-3"), "learning_rate must be a number"),
        (lambda make: make(dropout="no"), "dropout must be True or False"),
        (lambda make: make(task="icf"), "Did you mean 'ict'"),
        (lambda make: make(task="ict"), "refresh_steps does not apply to the task 'ict'"),
        (lambda make: make(model="folder"), "must be an EMDR2ForOpenQA"),
        (lambda make: make(model_settings={"top_k": 5}), "another top_k"),
        (lambda make: make(reranker="cross"), "has no re-ranker"),
        (lambda make: make(callbacks=[print]), "must be a transformers.TrainerCallback"),
        (lambda make: make(callbacks=[EarlyStoppingCallback()]).train(), "needs an eval_dataset"),
        (lambda make: make(callbacks=[EarlyStoppingCallback(1, 5)]), "a share from 0 to 1"),
        (lambda make: make(data=None).train(), "train_dataset"),
        (lambda make: make(data=[]).train(), "No rows"),
        (lambda make: make(data=pd.DataFrame({"question": ["A?", "B?"], "answer": ["a", None]})).train(), "row 2"),
        (lambda make: make(holdout=2, eval_dataset=QUESTIONS).train(), "not both"),
        (lambda make: make().evaluate(), "nothing to evaluate on"),
        (lambda make: make(model=make().model.retriever).train(), "needs an EMDR2ForOpenQA"),
        (lambda make: make(model=make().model.requires_grad_(False)).train(), "nothing to train"),
        (lambda make: setattr((run := make()).model, "index", None) or run.train(), "There are no passages"),
        (lambda make: setattr((run := make()).args, "max_steps", 0) or run.train(), "max_steps must be"),
        (lambda make: EMDR2Trainer(make().model, transformers.TrainerState()), "must be EMDR2TrainingArguments"),
    ],
)
def test_bad_calls_name_their_cause(trainer, call, message):
    with pytest.raises(InputError, match=message):
        call(trainer)


def test_a_subclass_of_the_arguments_adjusts_them_only_once(model, tmp_path):
    class Doubled(EMDR2TrainingArguments):
        def __post_init__(self):
            super().__post_init__()
            self.learning_rate *= 2

    EMDR2Trainer(model, Doubled(tmp_path, max_steps=1, learning_rate=1e-4), tiny.QUESTIONS).train()
    assert logged(tmp_path, "train/reader_learning_rate") == {1: 2e-4}
