import json
import re

import pytest
import torch
from huggingface_hub import ModelCard

import tiny
from emdr2_hf import EMDR2ForOpenQA, EMDR2TrainingArguments
from emdr2_hf.data.questions import load_questions
from emdr2_hf.training.plan import Plan, global_batch
from emdr2_hf.training.run import Run, hold_out
from processes import COMMAND, Child
from runs import assert_fresh_index, assert_same_run, logged, results, weights


def changed(before, after):
    pairs = zip(before.parameters(), after.parameters(), strict=True)
    return any(not torch.equal(*pair) for pair in pairs)


def test_joint_training_learns_and_the_folder_reproduces_its_scores(train, emdr2, files, tmp_path):
    asked, run = files["questions"], tmp_path / "run"
    flags = "--max-steps 60 --batch-size 6 --refresh-steps 10 --eval-steps 30 --top-k 6 --reader-learning-rate 2e-2"
    printed = train(f"--eval-questions {asked} --no-dropout {flags}")
    before, after = results(run)["scores"]["eval"].values()
    assert after["f1"] > before["f1"] + 0.3
    assert re.search(r"recall@20.*\n.*\n\| before .*\n\| after ", printed.out)
    assert list(logged(run, "eval/f1")) == [0, 30, 60]
    assert json.loads(emdr2("evaluate", run, "--questions", asked, "--json").out)["scores"] == after
    assert_fresh_index(EMDR2ForOpenQA.from_pretrained(run))

    card = ModelCard.load(run / "README.md")
    assert {r.metric_type: r.metric_value for r in card.data.eval_results}["f1"] == round(100 * after["f1"], 1)
    assert str(tmp_path) not in card.content


def test_steps_equal_a_plain_training_loop(train, make_model, tmp_path):
    rates = "--warmup-ratio 0 --reader-learning-rate 2e-3 --weight-decay 0"
    train(f"--no-dropout --batch-size 12 --max-steps 3 --refresh-steps 1 {rates}")
    model = make_model(max_answer_length=8)
    parts = [(model.retriever, 1e-3), (model.reader, 2e-3)]
    optimizer = torch.optim.AdamW([{"params": part.parameters(), "lr": rate} for part, rate in parts], weight_decay=0)
    schedule, losses = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 3), {}
    for step in (1, 2, 3):
        loss = model(**model.prepare(tiny.ASKED, tiny.GOLD)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step(), schedule.step(), optimizer.zero_grad(), model.refresh_index()
        losses[step] = loss.item()
    assert logged(tmp_path / "run", "train/loss") == pytest.approx(losses, rel=1e-4)
    trained = EMDR2ForOpenQA.from_pretrained(tmp_path / "run")
    torch.testing.assert_close(trained.reader.state_dict(), model.reader.state_dict(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("frozen", ["reader", "question_tower", "passage_tower", "question_tower passage_tower"])
def test_frozen_parts_stay_and_the_others_move(train, model, tmp_path, frozen):
    train(f"--freeze {frozen}")
    trained = EMDR2ForOpenQA.from_pretrained(tmp_path / "run")
    moved = {
        name: changed(getattr(model.retriever, name), getattr(trained.retriever, name))
        for name in ("question_tower", "passage_tower")
    }
    moved["reader"] = changed(model.reader, trained.reader)
    assert {name for name in moved if not moved[name]} == set(frozen.split())
    assert list(logged(tmp_path / "run", "index/refresh_seconds")) == ([0] if "passage" in frozen else [0, 2, 4])


@pytest.mark.parametrize(
    ("flags", "ages"),
    [("", [0, 1, 0, 1, 0, 1, 0, 1]), ("--async-refresh --refresh-devices cpu", [0, 1, 2, 3, 2, 3, 2, 3])],
)
def test_refreshes_keep_their_schedule_and_repeat_exactly(train, tmp_path, flags, ages):
    for name in "ab":
        train(f"--max-steps 8 {flags}", name)
    assert list(logged(tmp_path / "a", "index/age").values()) == ages
    assert_same_run(tmp_path / "a", tmp_path / "b", exact=True)
    assert_fresh_index(EMDR2ForOpenQA.from_pretrained(tmp_path / "a"))


def test_an_earlier_best_model_is_kept_with_its_own_index(train, files, tmp_path, monkeypatch):
    f1 = iter([0.1, 0.9, 0.2, 0.3])
    monkeypatch.setattr("emdr2_hf.training.loop.scores_by_stage", lambda *_: {"f1": next(f1)})
    constant = (
        "--warmup-ratio 1 --max-steps 3 --eval-steps 1 --refresh-steps 1 --checkpoint-steps 1 --keep-checkpoints 1"
    )
    train(f"--eval-questions {files['questions']} {constant} --learning-rate 3e-3", "best")
    train("--warmup-ratio 1 --max-steps 1 --learning-rate 1e-3", "one")
    assert results(tmp_path / "best")["best_step"] == 1
    torch.testing.assert_close(weights(tmp_path / "best"), weights(tmp_path / "one"))
    assert_fresh_index(EMDR2ForOpenQA.from_pretrained(tmp_path / "best"))


def test_closed_book_needs_no_passages(train, files, tmp_path):
    train(f"--top-k 0 --eval-questions {files['questions']}", passages=False)
    assert set(results(tmp_path / "run")["scores"]["eval"]["after"]) == {"exact_match", "f1"}
    assert EMDR2ForOpenQA.from_pretrained(tmp_path / "run").answer(tiny.ASKED[0]).passages == []


def test_fid_on_retrieved_contexts_equals_fid_on_the_index(train, emdr2, saved, files, tmp_path):
    emdr2("evaluate", saved, "--questions", files["questions"], "--save-retrieval", tmp_path / "ctxs.json")
    train(f"--train-questions {tmp_path}/ctxs.json --no-dropout", "contexts", passages=False)
    train("--freeze question_tower passage_tower --no-dropout", "index")
    assert_same_run(tmp_path / "contexts", tmp_path / "index")
    assert not (tmp_path / "contexts/index").exists()


def test_hybrid_weights_are_learned_and_saved(train, tmp_path):
    train("--lexical bm25")
    learned = [logged(tmp_path / "run", f"train/{name}_weight")[4] for name in ("dense", "bm25")]
    assert EMDR2ForOpenQA.from_pretrained(tmp_path / "run").retriever.score_weights.tolist() == learned
    assert learned[0] != 5 and learned[1] != 1


def test_lora_trains_the_adapters_alone(train, model, tmp_path):
    train("--retriever-lora-rank 2 --reader-lora-rank 2")
    trained = EMDR2ForOpenQA.from_pretrained(tmp_path / "run").state_dict()
    base = {name.replace(".base_layer", ""): value for name, value in trained.items() if "lora_" not in name}
    torch.testing.assert_close(base, dict(model.state_dict()), rtol=0, atol=0)
    assert all(value.any() for name, value in trained.items() if "lora_B" in name and "DecAttention" in name)
    assert {name.split(".")[0] for name, value in trained.items() if "lora_B" in name and value.any()} == {
        "retriever",
        "reader",
    }


def test_training_goes_on_from_a_saved_model_and_its_index(train, saved, tmp_path):
    train(f"--model {saved}", "from-saved", passages=False)
    train()
    assert_same_run(tmp_path / "from-saved", tmp_path / "run", exact=True)
    assert 0 not in logged(tmp_path / "from-saved", "index/refresh_seconds")


def test_bf16_follows_fp32_and_saves_fp32_weights(train, train_command, tmp_path):
    Child(COMMAND, *train_command(tmp_path / "half", "--no-dropout --max-steps 1 --precision bf16")).wait()
    train("--no-dropout --max-steps 1 --precision fp32")
    half, full = (logged(tmp_path / name, "train/reader_loss")[1] for name in ("half", "run"))
    assert full != half == pytest.approx(full, rel=0.1)
    assert {value.dtype for value in weights(tmp_path / "half").values()} == {torch.float32}


def test_flags_override_a_recipe(train, tmp_path):
    (tmp_path / "recipe.yaml").write_text("top_k: 7\nreader_learning_rate: 5e-1\nseed: 007\nprior-weight: 0.5\n")
    train(f"--config {tmp_path}/recipe.yaml")
    saved = results(tmp_path / "run")
    assert (saved["config"]["top_k"], saved["config"]["prior_weight"], saved["arguments"]["seed"]) == (3, 0.5, 7)
    assert max(logged(tmp_path / "run", "train/reader_learning_rate").values()) == 1e-3


def test_a_short_run_refreshes_by_default(make_model):
    args, model = EMDR2TrainingArguments(batch_size=64, epochs=10), make_model(top_k=50)
    plan = Plan.make(Run(args=args, model=model, ranks=None, questions={}, unanswerable={}, corpus=range(50_000)), 2000)
    assert plan.steps == 320
    assert 2 <= plan.steps // plan.refresh_steps <= 10


def test_an_epoch_has_each_question_once_in_a_new_order():
    first, second = (
        [row for step in steps for row in global_batch(12, step, 5, 0)[0]] for steps in ((1, 2, 3), (4, 5, 6))
    )
    assert sorted(first) == sorted(second) == list(range(12))
    assert first != second


def test_respelt_copies_of_held_out_questions_are_not_trained_on():
    rows = [*tiny.QUESTIONS, *(row | {"question": row["question"].upper()} for row in tiny.QUESTIONS)]
    kept, aside = hold_out(load_questions(rows), 3, 0)
    assert len(aside) == 3
    assert not {text.lower() for text in kept["question"]} & {text.lower() for text in aside["question"]}
