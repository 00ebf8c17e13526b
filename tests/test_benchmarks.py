"""The benchmarks compare like with like, and run. Their figures are not tested."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import calls
import document_scale
import first_day
import first_stage
import growth
import random_models
import requests_at_once
import speed
import training_run
from contenders import MAX_ANSWER_LENGTH, Ours, Plain
from emdr2_hf import EMDR2ForOpenQA, evaluate_model, load_questions
from emdr2_hf.cli.trials import TINY, Shape, write_backbones, write_data
from processes import ROOT
from runs import logged
from tiny import ASKED, GOLD, write_rows

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture
def flags(backbone, files):
    given = files | {"retriever": backbone("minilm"), "reader": backbone("flan"), "device": "cpu"}
    return [f"--{name}={value}" for name, value in given.items()]


@pytest.mark.parametrize("reader", ["flan", "bart"])
def test_the_baseline_computes_our_loss(make_model, backbone, reader):
    ours = Ours(make_model(reader=reader, prior_weight=0.0, max_answer_length=MAX_ANSWER_LENGTH))
    plain = Plain(backbone("minilm"), backbone(reader))
    example = ASKED[:3], ours.model.retrieve(ASKED[:3], 6), GOLD[:3]
    torch.testing.assert_close(ours.loss(*example), plain.loss(*example))


def test_the_baseline_computes_our_loss_with_the_released_kind_of_reader(tmp_path):
    released = random_models.SHAPES["released"]
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 48}
    smaller = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    shape = Shape(TINY.encoder, released.reader | smaller | {"d_model": 32, "init_std": 0.2}, 200, released.reader_type)
    folders = list(map(str, write_backbones(tmp_path, shape)))
    passages, questions = write_data(tmp_path, shape, 8, (20, 30))
    model = EMDR2ForOpenQA.from_backbones(*folders, prior_weight=0.0)
    model.index_passages(passages, split="never")
    rows = load_questions(questions)[:3]
    example = rows["question"], model.retrieve(rows["question"], 4), [gold[0] for gold in rows["answers"]]
    torch.testing.assert_close(Ours(model).loss(*example), Plain(*folders).loss(*example))


@linux
def test_speed(flags, capsys, tmp_path):
    speed.main([*flags, "--top-k", "2", "3", "--turns=1", f"--plot={tmp_path}/plot.png"])
    assert "2 of 2 answers equal" in capsys.readouterr().out
    assert (tmp_path / "plot.png").stat().st_size


@linux
def test_speed_in_a_loop_times_all_but_the_first_turn_and_reports_no_memory(flags, capsys):
    speed.main([*flags, "--top-k=2", "--turns=2", "--tasks=step", "--no-peers", "--loop"])
    printed = capsys.readouterr().out
    timed = [line.partition(":")[0] for line in printed.splitlines() if line.startswith("K = ")]
    assert timed == ["K = 2, step by plain"] * 2 + ["K = 2, step by ours"] * 2
    assert "| Training step, s |" in printed
    assert "memory" not in printed


def test_a_gpu_would_get_at_most_twice_the_plain_steps_calls():
    plain, ours = calls.counts(8, 8, [80]).values()
    assert ours[0] <= 2 * plain[0]
    assert ours[1] <= 2 * plain[1]


def test_the_first_stage_is_trained_in_both_ways(make_model, files, capsys, tmp_path):
    model = make_model(lexical="bm25", reranker="cross", span_reader="span", rerank_top_k=0)
    model.save_pretrained(folder := tmp_path / "qa")
    data = [f"--questions={files['questions']}", f"--train-questions={files['questions']}", f"--output-dir={tmp_path}"]
    first_stage.main([str(folder), f"--teacher={folder}", "--steps=2", *data])
    recall = 100 * evaluate_model(model, files["questions"]).scores["recall@1"]
    assert f"| Untrained | {recall:.1f} |" in capsys.readouterr().out
    assert all(all(logged(tmp_path / run, "train/retriever_loss").values()) for run in ("answers", "reranker"))


@linux
def test_growth_updates_the_one_page_that_it_edits(capsys, monkeypatch):
    monkeypatch.setattr(growth, "ProcessPoolExecutor", lambda *_, **__: ThreadPoolExecutor(1))
    growth.main(["--files=8"])
    assert "| 8 | " in capsys.readouterr().out


@linux
def test_the_comparison_with_haystack_gives_the_models_outcomes(make_model, backbone, capsys, tmp_path):
    passages = ["The fox is 7.", "The owl is 8.", "The hen is red."]
    model = make_model(span_reader="numbers", passages=passages, top_k=1, lexical="bm25", min_confidence=0.3)
    model.save_pretrained(tmp_path / "qa")
    rows = [{"question": "How old is the fox?", "answer": "7"}, {"question": "How old is the hen?", "kind": "nearmiss"}]
    path = write_rows(tmp_path / "questions.jsonl", rows)
    parts = {"retriever": "minilm", "reranker": "cross", "span-reader": "numbers"}
    flags = [f"--{part}={backbone(name)}" for part, name in parts.items()]
    plot = f"--plot={tmp_path}/plot.png"
    first_day.main([f"{tmp_path}/qa", f"--questions={path}", f"--output-dir={tmp_path}/day", *flags, plot])
    assert evaluate_model(model, path).kinds["all"] == {"right": 1, "wrong": 0, "declined": 1}
    assert "| The preset | 100.0 (1 of 1) | 0.0 (0 of 2) | 100.0 (1 of 1) | 100.0 |" in capsys.readouterr().out
    theirs = [json.loads(line) for line in (tmp_path / "day/Haystack.jsonl").read_text().splitlines()]
    assert [any(record["phrase"] in f". {text}" for text in passages) for record in theirs] == [True, True]


@linux
def test_the_benchmarks_of_answers(files, capsys, monkeypatch):
    monkeypatch.delitem(requests_at_once.SERVERS, "As saved")  # each takes seconds to start
    given = [str(ROOT / "tests/formats/5/model"), f"--questions={files['questions']}", "--count=4"]
    requests_at_once.main(given)
    assert "| Without stopping early |" in capsys.readouterr().out


@linux
def test_the_benchmark_of_documents(saved, capsys, monkeypatch):
    # A new process would import everything again.
    monkeypatch.setattr(document_scale, "ProcessPoolExecutor", lambda *_, **__: ThreadPoolExecutor(1))
    document_scale.main(["--sections=1", f"--model={saved}"])
    assert "| One document |" in capsys.readouterr().out


@linux
def test_a_training_run_is_timed_without_its_first_step_and_ends_with_its_last(train_command, capsys, tmp_path):
    training_run.main(train_command(tmp_path)[1:])
    assert ", of 3)." in capsys.readouterr().out
    assert not (tmp_path / "model.safetensors").exists()
