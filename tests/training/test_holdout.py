"""What judges a run that is given no eval questions."""

import copy
import json
import signal

import pytest
import torch
from transformers import TrainerCallback

from emdr2_hf import EMDR2ForOpenQA, EMDR2Trainer, EMDR2TrainingArguments, InputError, calibrate
from emdr2_hf.training.run import default_holdout
from runs import assert_fresh_index, logged
from tiny import ASKED, PASSAGES, QUESTIONS, UNANSWERABLE


def many(count):
    return [row | {"question": f"{row['question']} {n}"} for n, row in zip(range(count), QUESTIONS * 99, strict=False)]


@pytest.mark.parametrize(("count", "aside"), [(99, 0), (100, 30), (200, 40), (4000, 200)])
def test_the_holdout_follows_the_size_of_the_file(count, aside):
    assert default_holdout(count) == aside


def test_a_run_that_does_harm_hands_back_the_model_that_it_began_with(make_model, tmp_path):
    model = make_model(lexical="bm25", top_k=2)
    start = {name: weight.clone() for name, weight in model.state_dict().items()}
    model.config.objective = "uniform"  # the control, which ruins a retriever
    args = EMDR2TrainingArguments(tmp_path, max_steps=4, metric="recall@5", learning_rate=0.1, calibrate=False)
    with pytest.warns(UserWarning, match="No step beat step 0"):
        results = EMDR2Trainer(model, args, many(100)).train()
    assert results.questions == {"train": 70, "eval": 30}
    assert list(logged(tmp_path, "eval/f1")) == [0, 4]
    torch.testing.assert_close(EMDR2ForOpenQA.from_pretrained(tmp_path).state_dict(), start)


def test_keep_start_gives_that_mix_of_the_starting_and_the_trained_weights_but_for_the_ranking(make_model, tmp_path):
    settings = {"lexical": "bm25", "reranker": "cross", "span_reader": "span"}
    start, trained, mixed = (make_model(**settings) for _ in range(3))
    options = {"max_steps": 4, "holdout": 0, "learning_rate": 0.01, "checkpoint_steps": 1, "keep_checkpoints": 1}
    EMDR2Trainer(trained, EMDR2TrainingArguments(tmp_path / "trained", **options), QUESTIONS).train()
    EMDR2Trainer(mixed, EMDR2TrainingArguments(tmp_path / "mixed", keep_start=0.25, **options), QUESTIONS).train()
    before, after = start.state_dict(), trained.state_dict()
    saved = EMDR2ForOpenQA.from_pretrained(tmp_path / "mixed")
    spared = {name for name in before if name.startswith(("retriever.reranker", "retriever.mixture", "retriever.term"))}
    expected = {name: after[name] if name in spared else 0.25 * before[name] + 0.75 * after[name] for name in before}
    torch.testing.assert_close(saved.state_dict(), expected)
    assert_fresh_index(saved)
    with pytest.raises(InputError, match="keep_start must be below 1"):
        EMDR2TrainingArguments(keep_start=1)


def test_a_run_that_began_with_no_holdout_goes_on_without(make_model, tmp_path):
    first = EMDR2Trainer(make_model(), EMDR2TrainingArguments(tmp_path, max_steps=1, holdout=0), many(100)).train()
    again = EMDR2Trainer(make_model(), EMDR2TrainingArguments(tmp_path, max_steps=1), many(100)).train()
    assert again.questions == first.questions == {"train": 100}


@pytest.mark.parametrize("judged", [{"weights_only": True}, {"eval_questions": "questions"}])
def test_a_run_that_holds_nothing_out_is_recorded_as_earlier_releases_did(make_model, files, tmp_path, judged):
    options = {name: files.get(value, value) for name, value in judged.items()}
    args = EMDR2TrainingArguments(tmp_path, max_steps=1, **options)
    EMDR2Trainer(make_model(lexical="bm25"), args, QUESTIONS).train()
    assert json.loads((tmp_path / "run.json").read_text())["holdout"] == 0


def test_the_starting_model_competes_and_comes_back_as_it_was_even_after_an_interruption(make_model, tmp_path):
    class Interrupt(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 1:
                signal.raise_signal(signal.SIGINT)

    model = make_model(span_reader="span", max_answer_length=2)
    calibrate(model, many(40))
    start = copy.deepcopy(model.config)
    args = EMDR2TrainingArguments(tmp_path, max_steps=2, metric="recall@20")  # which is 1 for any model
    trainer = EMDR2Trainer(model, args, QUESTIONS, many(24), callbacks=[Interrupt()])
    scores = trainer.evaluate()
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert trainer.train().scores["eval"]["before"]["f1"] == scores["eval_f1"]
    saved = EMDR2ForOpenQA.from_pretrained(tmp_path).config
    assert (saved.calibration, saved.choice) == (start.calibration, start.choice)


@pytest.mark.parametrize("count", [6, 24])
def test_too_few_to_judge_change_no_weight_of_a_model_that_has_a_confidence(make_model, tmp_path, count):
    model = make_model(span_reader="span", passages=None)
    start = {name: weight.clone() for name, weight in model.state_dict().items()}
    (tmp_path / "passages.json").write_text(json.dumps(PASSAGES))
    args = EMDR2TrainingArguments(tmp_path / "run", passages=tmp_path / "passages.json", fit_weights=10)
    with pytest.warns(UserWarning, match=f"No network is trained: {count} questions with answers"):
        results = EMDR2Trainer(model, args, many(count) + UNANSWERABLE).train()
    saved = EMDR2ForOpenQA.from_pretrained(tmp_path / "run")
    torch.testing.assert_close(saved.state_dict(), start)
    assert saved.answer(ASKED[0]).passages
    assert "No network is trained" in str(results)
    assert (saved.config.calibration is not None) == (count + len(UNANSWERABLE) >= 20)


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        ([row | {"ctxs": PASSAGES[:2]} for row in QUESTIONS], {}, "Fewer than 100 questions"),
        (QUESTIONS, {"generate_questions": 200}, "real ones must judge the run"),
        (UNANSWERABLE, {}, "every question is marked as unanswerable"),
        ([row | {"generated": True, "document": "one"} for row in many(100)], {}, "Give --eval-questions"),
        ([row | {"generated": True} for row in QUESTIONS], {"holdout": 0}, "real ones must judge the run"),
        ([row | {"generated": True} for row in QUESTIONS], {"holdout": 4}, "real ones must judge the run"),
    ],
)
def test_a_run_that_nothing_can_judge_is_refused(make_model, tmp_path, rows, options, cause):
    with pytest.raises(InputError, match=cause):
        EMDR2Trainer(make_model(span_reader="span"), EMDR2TrainingArguments(tmp_path, **options), rows).train()
