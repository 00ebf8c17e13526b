"""Commands on a CUDA device. Each has a process of its own, since Accelerate keeps one device for each process."""

import math
import signal

import numpy as np
import pytest
import torch

import tiny
from processes import COMMAND, Child, free_port
from runs import assert_same_run, at_step, logged, results, weights


def run_on_both(gpu, command, folder):
    """The folders of the same run on the CPU and on the device, in fp32 and without dropout."""
    devices = {"first": "cpu", "second": gpu}
    children = [
        Child(COMMAND, *command, "--no-dropout", "--precision=fp32", "--device", device, "--output-dir", folder / name)
        for name, device in devices.items()
    ]
    for child, device in zip(children, devices.values(), strict=True):
        assert f"on 1 x {device}" in child.wait()
    return [folder / name for name in devices]


@pytest.mark.parametrize(
    "flags",
    [
        "--holdout 2",
        "--lexical bm25 --freeze passage_tower",
        "--async-refresh --refresh-devices cpu --max-steps 6",
        "--reranker {cross} --lexical bm25 --rerank-top-k 4 --pool-size 6 --fit-weights 12",
        "--reranker {cross} --freeze reader reranker",
        "--teacher {chat} --freeze reader",
    ],
)
def test_a_run_in_fp32_is_the_cpus(gpu, train_command, backbone, tmp_path, flags):
    flags = flags.format(cross=backbone("cross"), chat=backbone("chat"))
    assert_same_run(*run_on_both(gpu, train_command(tmp_path, flags), tmp_path))


@pytest.mark.parametrize("task", ["ict", "mss"])
def test_pretraining_has_the_cpus_losses(gpu, backbone, tmp_path, task):
    rows = [row | {"text": f"{row['text']} It is so."} for row in tiny.PASSAGES]
    flags = f"--retriever {backbone('minilm')} --passages {tiny.write_rows(tmp_path / 'passages.jsonl', rows)}"
    flags += " --max-steps 3 --batch-size 4"
    if task == "mss":
        flags += f" --reader {backbone('flan')} --top-k 4 --tagger-model {tiny.token_classifier(tmp_path / 'tagger')}"
    on_cpu, on_gpu = run_on_both(gpu, ["pretrain", task, *flags.split()], tmp_path)
    assert len(expected := logged(on_cpu, "train/loss")) == 3
    assert logged(on_gpu, "train/loss") == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    "flags", ["", "--async-refresh --low-memory --reader-lora-rank 2 --precision bf16", "--precision fp16"]
)
def test_a_run_in_16_bits_learns_and_saves_fp32(gpu, train_command, files, tmp_path, flags):
    long = f"--max-steps 40 --refresh-steps 10 --reader-learning-rate 1e-2 --test-questions {files['questions']}"
    printed = Child(COMMAND, *train_command(tmp_path, f"{long} {flags}")).wait()
    assert gpu == "cpu" or f"x cuda in {'fp16' if 'fp16' in flags else 'bf16'}" in printed
    losses = list(logged(tmp_path, "train/reader_loss").values())
    assert np.mean(losses[-5:]) < 0.9 * np.mean(losses[:5])
    assert {value.dtype for value in weights(tmp_path).values()} == {torch.float32}
    assert math.isfinite(results(tmp_path)["scores"]["test"]["after"]["f1"])


def test_a_killed_run_resumes_with_the_same_dropout(gpu, train_command, tmp_path):
    broken, whole = (train_command(tmp_path / name, "--precision fp32 --checkpoint-steps 1") for name in "ab")
    unbroken = Child(COMMAND, *whole)
    Child(at_step(3, "os.kill(os.getpid(), signal.SIGKILL)"), *broken).wait(-signal.SIGKILL)
    assert "Resuming after step 2" in Child(COMMAND, *broken).wait()
    unbroken.wait()
    assert_same_run(tmp_path / "a", tmp_path / "b")


def test_a_launched_process_connects_through_nccl(gpu, train_command, tmp_path):
    code = f"""
import sys, torch
from emdr2_hf.cli.main import main
assert main(sys.argv[1:]) == 0
assert torch.distributed.get_backend() == "{"nccl" if gpu == "cuda" else "gloo"}"
"""
    launcher = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "NCCL_SOCKET_IFNAME": "lo"}
    Child(code, *train_command(tmp_path), RANK=0, LOCAL_RANK=0, WORLD_SIZE=1, LOCAL_WORLD_SIZE=1, **launcher).wait()


def test_a_run_is_estimated_on_the_device(gpu, train_command, tmp_path):
    assert f"Time on one {gpu} process" in Child(COMMAND, "check", *train_command(tmp_path)[1:]).wait()
