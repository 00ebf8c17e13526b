"""A CUDA device against the CPU. Run with `pytest --gpu tests/gpu`.

Training commands have processes of their own, since Accelerate keeps one device for each process.
"""

import math
import signal

import numpy as np
import pytest
import torch

from emdr2_hf import EMDR2ForOpenQA
from processes import COMMAND, Child, free_port
from runs import assert_same_run, at_step, logged, results, weights
from synthetic import clustered, index_of, rows_found
from tiny import ASKED, GOLD, PASSAGES

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs --gpu and a CUDA device")
KINDS = [
    {},
    {"low_memory": True},
    {"fast_path": False},
    {"retriever": "bert", "reader": "bart"},
    {"reader": "t5", "lexical": "bm25", "neighbor_padding": True},
    {"objective": "attention"},
    {"objective": "rag_token"},
    {"gradient_mass": 0.999, "reranker": "cross"},
]


def step(model):
    """The loss, and all gradients as one vector on the CPU."""
    loss = model(**model.prepare(ASKED[:3], GOLD[:3], top_k=[3, 2, 5])).loss
    loss.backward()
    return loss.item(), torch.cat([p.grad.flatten().cpu() for p in model.parameters()])


@pytest.mark.parametrize("settings", KINDS, ids=str)
@pytest.mark.parametrize(("precision", "error"), [("fp32", 1e-3), ("bf16", 0.35)])
def test_a_step_gives_the_cpus_loss_and_gradients(make_model, settings, precision, error):
    loss, gradient = step(make_model(**settings))
    model = make_model(**settings).cuda()
    model.config.precision = precision
    found_loss, found = step(model)
    assert found_loss == pytest.approx(loss, rel=error / 5)
    assert (found - gradient).norm() < error * gradient.norm()


@pytest.mark.parametrize("settings", [{}, {"fast_path": False}, {"reader": "bart"}], ids=str)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_low_memory_recomputes_with_the_same_dropout(make_model, settings, precision):
    def seeded(low_memory):
        model = make_model(low_memory=low_memory, precision=precision, **settings).cuda().train()
        torch.manual_seed(0)
        return step(model)

    (loss, gradient), (low_loss, low) = seeded(False), seeded(True)
    assert low_loss == pytest.approx(loss, rel=1e-4)
    assert (low - gradient).norm() < 0.02 * gradient.norm()


@pytest.mark.parametrize("reader", ["flan", "bart"])
@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 2}, {"decoding": "marginal"}, {"decoding": "marginal_token"}], ids=str
)
def test_answers_are_the_cpus(make_model, reader, options):
    model = make_model(reader=reader, lexical="bm25")
    on_cpu, on_gpu = model.answer(ASKED, **options), model.cuda().answer(ASKED, **options)
    assert [(a.text, a.passages[0].id) for a in on_gpu] == [(a.text, a.passages[0].id) for a in on_cpu]
    assert [a.score for a in on_gpu] == pytest.approx([a.score for a in on_cpu], abs=1e-2)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_exact_search_gives_the_cpus_rows(dtype):
    vectors = clustered(140_000)
    index, queries = index_of(vectors, dtype=dtype), torch.from_numpy(vectors[::5000])
    assert rows_found(index, queries.cuda(), 50) == rows_found(index, queries, 50)


@pytest.mark.parametrize("kind", [{"dtype": "float32"}, {"dtype": "float16"}, {"factory": "hnsw"}], ids=str)
def test_what_a_gpu_saves_opens_on_a_cpu(make_model, tmp_path, kind):
    model = make_model(passages=None).cuda()
    model.index_passages(PASSAGES, **kind)
    expected = [(a.text, a.passages[0].id) for a in model.answer(ASKED)]
    model.save_pretrained(tmp_path)
    for device_map in (None, "cuda"):
        loaded = EMDR2ForOpenQA.from_pretrained(tmp_path, device_map=device_map)
        assert loaded.device.type == (device_map or "cpu")
        assert [(a.text, a.passages[0].id) for a in loaded.answer(ASKED)] == expected


@pytest.mark.parametrize(
    "flags",
    ["--holdout 2", "--lexical bm25 --freeze passage_tower", "--async-refresh --refresh-devices cpu --max-steps 6"],
)
def test_a_run_in_fp32_is_the_cpus(train_command, tmp_path, flags):
    flags += " --no-dropout --precision fp32 --device"
    children = [Child(COMMAND, *train_command(tmp_path / name, f"{flags} {name}")) for name in ("cpu", "cuda:0")]
    assert ["on 1 x cuda" in child.wait() for child in children] == [False, True]
    assert_same_run(tmp_path / "cpu", tmp_path / "cuda:0")


@pytest.mark.parametrize("flags", ["", "--async-refresh --low-memory --reader-lora-rank 2", "--precision fp16"])
def test_a_run_in_16_bits_learns_and_saves_fp32(train_command, files, tmp_path, flags):
    long = f"--max-steps 40 --refresh-steps 10 --reader-learning-rate 1e-2 --test-questions {files['questions']}"
    printed = Child(COMMAND, *train_command(tmp_path, f"{long} {flags}")).wait()
    assert f"x cuda in {'fp16' if 'fp16' in flags else 'bf16'}" in printed
    losses = list(logged(tmp_path, "train/reader_loss").values())
    assert np.mean(losses[-5:]) < 0.9 * np.mean(losses[:5])
    assert {value.dtype for value in weights(tmp_path).values()} == {torch.float32}
    assert math.isfinite(results(tmp_path)["scores"]["test"]["after"]["f1"])


def test_a_killed_run_resumes_with_the_same_dropout(train_command, tmp_path):
    broken, whole = (train_command(tmp_path / name, "--precision fp32 --checkpoint-steps 1") for name in "ab")
    unbroken = Child(COMMAND, *whole)
    Child(at_step(3, "os.kill(os.getpid(), signal.SIGKILL)"), *broken).wait(-signal.SIGKILL)
    assert "Resuming after step 2" in Child(COMMAND, *broken).wait()
    unbroken.wait()
    assert_same_run(tmp_path / "a", tmp_path / "b")


def test_a_launched_process_connects_through_nccl(train_command, tmp_path):
    code = """
import sys, torch
from emdr2_hf.cli.main import main
assert main(sys.argv[1:]) == 0
assert torch.distributed.get_backend() == "nccl"
"""
    launcher = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "NCCL_SOCKET_IFNAME": "lo"}
    Child(code, *train_command(tmp_path), RANK=0, LOCAL_RANK=0, WORLD_SIZE=1, LOCAL_WORLD_SIZE=1, **launcher).wait()


def test_bm25_leaves_jax_and_the_gpus_memory_alone():
    code = """
import sys
from emdr2_hf.index.lexical import BM25
BM25(["The fox."], "english")
assert "jax" not in sys.modules
"""
    Child(code).wait()
