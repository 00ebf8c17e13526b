"""Commands on a device. Each has a process of its own, since Accelerate keeps one device for each process."""

import math
import re
import signal

import numpy as np
import pytest
import torch

import simulated_device
import tiny
from processes import COMMAND, Child, free_port
from runs import assert_same_run, at_step, logged, results, weights


def start(gpu, *arguments, code=COMMAND):
    """A command in a process that has the device."""
    setup = "import simulated_device; simulated_device.install()" if gpu == simulated_device.NAME else ""
    return Child(f"{setup}\n{code}", *arguments)


def run_on_both(gpu, command, folder):
    """The folders of the same run on the CPU and on the device, in fp32 and without dropout."""
    children = {}
    for device in ("cpu", gpu):
        places = ["--device", device, "--output-dir", folder / device]
        if "--teacher" in command:  # or the device would find the CPU's scores in the cache
            places += ["--cache-dir", folder / f"{device}-cache"]
        children[device] = start(gpu, *command, "--no-dropout", "--precision=fp32", *places)
    for device, child in children.items():
        assert f"on 1 x {device}" in child.wait()
    return [folder / device for device in children]


@pytest.mark.parametrize(
    "flags",
    [
        "--holdout 2",
        "--lexical bm25 --freeze passage_tower",
        "--async-refresh --refresh-devices cpu --max-steps 6",
        "--reranker {cross} --lexical bm25 --rerank-top-k 4 --pool-size 6 --fit-weights 12",
        "--reranker {cross} --freeze reader reranker",
        "--teacher {chat} --freeze reader",
        "--teacher {span} --span-reader {span} --reranker {cross} --lexical bm25 --holdout 2",
    ],
)
def test_a_run_in_fp32_is_the_cpus(gpu, train_command, backbone, tmp_path, flags):
    flags = flags.format(cross=backbone("cross"), chat=backbone("chat"), span=backbone("span"))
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
    ("precision", "flags"),
    [("bf16", "--teacher {span}"), ("bf16", "--async-refresh --low-memory --reader-lora-rank 2"), ("fp16", "")],
)
def test_a_run_in_16_bits_learns_and_saves_fp32(gpu, train_command, backbone, files, tmp_path, precision, flags):
    run = tmp_path / "run"
    long = f"--max-steps 20 --refresh-steps 8 --reader-learning-rate 1e-2 --test-questions {files['questions']}"
    command = train_command(run, f"{long} {flags.format(span=backbone('span'))} --precision {precision}")
    assert f"x {gpu} in {precision}" in start(gpu, *command, "--cache-dir", tmp_path / "cache").wait()
    losses = list(logged(run, "train/reader_loss").values())
    assert np.mean(losses[-5:]) < 0.9 * np.mean(losses[:5])
    assert {value.dtype for value in weights(run).values()} == {torch.float32}
    assert math.isfinite(results(run)["scores"]["test"]["after"]["f1"])


def test_a_killed_run_resumes_with_the_same_dropout(gpu, train_command, tmp_path):
    broken, whole = (train_command(tmp_path / name, "--precision fp32 --checkpoint-steps 1") for name in "ab")
    unbroken = start(gpu, *whole)
    start(gpu, *broken, code=at_step(3, "os.kill(os.getpid(), signal.SIGKILL)")).wait(-signal.SIGKILL)
    assert "Resuming after step 2" in start(gpu, *broken).wait()
    unbroken.wait()
    assert_same_run(tmp_path / "a", tmp_path / "b")


def test_a_launched_process_connects_through_nccl(gpu, train_command, tmp_path):
    if gpu != "cuda":
        pytest.skip("only a real device has a collective library")
    code = """
import sys, torch
from emdr2_hf.cli.main import main
assert main(sys.argv[1:]) == 0
assert torch.distributed.get_backend() == "nccl"
"""
    launcher = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "NCCL_SOCKET_IFNAME": "lo"}
    Child(code, *train_command(tmp_path), RANK=0, LOCAL_RANK=0, WORLD_SIZE=1, LOCAL_WORLD_SIZE=1, **launcher).wait()


def test_a_run_is_estimated_on_the_device(gpu, train_command, tmp_path):
    assert f"Time on one {gpu} process" in start(gpu, "check", *train_command(tmp_path)[1:]).wait()


def test_the_doctor_finds_the_device_and_passes(gpu):
    printed = start(gpu, "doctor").wait()
    assert re.search(f"ok +{gpu}:0 fp32 +refresh", printed)
    assert gpu != "cuda" or "auto is bf16" in printed
