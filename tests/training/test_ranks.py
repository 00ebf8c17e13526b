"""Real gloo processes on loopback."""

import json
import signal
import subprocess
import sys

import numpy as np
import pytest

from processes import COMMAND, ROOT, environment, free_port, ranks
from runs import assert_same_run, at_step, logged, results
from tiny import QUESTIONS, UNANSWERABLE, write_rows

MODES = {
    "shared": "--eval-questions {questions} --eval-steps 2 --metric recall@1",
    "separate": "--no-shared-towers --micro-batch-size 1 --low-memory --objective emdr2_token",
    "reader": "--freeze reader --index-dtype float16",
    "question": "--freeze question_tower",
    "passage": "--freeze passage_tower",
    "retriever": "--freeze question_tower passage_tower",
    "hybrid": "--lexical bm25 --async-refresh --max-steps 6 --neighbor-padding",
    "reranker": "--reranker {cross} --rerank-top-k 4 --pool-size 6 --fit-weights 12 --holdout 2 --max-steps 2",
    "span": "--span-reader {span} --train-questions {mixed} --holdout 0 --lexical bm25",
}
COUNTS = {2: ["shared", "ict"], 3: [*MODES, "ict"]}
EACH = """
import json, sys, torch
from emdr2_hf.cli.main import main
assert not any(main(command) for command in json.loads(sys.argv[1]))
assert torch.distributed.get_world_size() == int(sys.argv[2])
"""


@pytest.fixture(scope="module")
def commands(train_command, backbone, files, tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    mixed = write_rows(root / "mixed.jsonl", QUESTIONS + UNANSWERABLE)
    names = files | {"cross": backbone("cross"), "span": backbone("span"), "mixed": mixed}

    def command(mode, count):
        folder = root / f"{mode}-{count}"
        if mode == "ict":
            flags = f"--retriever {backbone('minilm')} --passages {files['passages']} --batch-size 5 --max-steps 3"
            return folder, ["pretrain", "ict", *flags.split(), "--no-dropout", "--output-dir", str(folder)]
        return folder, train_command(folder, f"--no-dropout {MODES[mode].format(**names)}")

    for count, modes in COUNTS.items():
        for child in ranks(count, EACH, json.dumps([command(mode, count)[1] for mode in modes]), count):
            child.wait()
    return command


@pytest.mark.parametrize("mode", [*MODES, "ict"])
def test_one_two_and_three_processes_make_the_same_run(commands, emdr2, mode):
    """The third batch has two questions, so one of three processes has none. So has one of them in evaluation."""
    alone, command = commands(mode, 1)
    emdr2(*command)
    for count in (count for count, modes in COUNTS.items() if mode in modes):
        folder = commands(mode, count)[0]
        assert_same_run(alone, folder)
        assert results(folder)["scores"] == results(alone)["scores"]
        if mode == "reader":
            assert np.load(folder / "index/embeddings.npy").dtype == np.float16


def test_sharded_search_equals_a_stable_sort():
    code = """
import numpy as np, torch
from accelerate import Accelerator
from emdr2_hf.training.ranks import Ranks
from emdr2_hf.training.refresh import ShardedSearch
ranks, random = Ranks(Accelerator(cpu=True)), np.random.default_rng(0)
for count, k in ((100, 40), (100, 3), (2, 2)):
    vectors, queries = (random.integers(-1, 2, (n, 4)).astype("float32") for n in (count, 5))  # many ties
    search = ShardedSearch(vectors, ranks)
    assert len(search._search._matrix(torch.device("cpu"))) <= -(-count // 3)
    expected = np.argsort(-queries @ vectors.T, kind="stable")[:, :k]
    assert search(torch.from_numpy(queries), k)[1].tolist() == expected.tolist()
"""
    for child in ranks(3, code):
        child.wait()


def on_rank_one(action):
    """Code that does `action` in the second process's second refresh."""
    return f"""
import os, time
from emdr2_hf.training import refresh
original, calls = refresh.embed_rows, []
def embed(*arguments):
    calls.append(1)
    if os.environ["RANK"] == "1" and len(calls) == 2:
        {action}
    return original(*arguments)
refresh.embed_rows = embed
{COMMAND}"""


def test_a_refresh_may_outlast_the_time_out(train_command, tmp_path):
    for child in ranks(2, on_rank_one("time.sleep(7)"), *train_command(tmp_path, "--timeout 5")):
        child.wait()
    assert list(logged(tmp_path, "index/refresh_seconds")) == [0, 2, 4]


def test_an_error_in_the_indexing_worker_ends_all(train_command, tmp_path):
    command = train_command(tmp_path, "--async-refresh --max-steps 8")
    for child in ranks(2, on_rank_one("raise ValueError('bad batch')"), *command):
        assert "The indexing worker failed with ValueError: bad batch" in child.wait(1)


@pytest.mark.parametrize(
    ("action", "status", "message"),
    [("1 / 0", 1, "process 1 failed: ZeroDivisionError"), ("os.kill(os.getpid(), 9)", -signal.SIGKILL, "has died")],
)
def test_the_end_of_one_process_ends_all(train_command, tmp_path, action, status, message):
    first, second = ranks(2, at_step(2, f"self._ranks.rank and {action}"), *train_command(tmp_path))
    second.wait(status)
    assert message in first.wait(1)


def test_a_launch_as_two_machines(train, train_command, tmp_path):
    launch = f"-m torch.distributed.run --nnodes 2 --master_addr 127.0.0.1 --master_port {free_port()} --node_rank"
    script = [str(ROOT / "examples/train.py"), *train_command(tmp_path / "two", "--no-dropout")[1:]]
    options = {
        "env": environment(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES=""),
        "stdout": subprocess.PIPE,
        "text": True,
    }
    machines = [subprocess.Popen([sys.executable, *launch.split(), rank, *script], **options) for rank in "01"]
    try:
        printed = [machine.communicate(timeout=240)[0] for machine in machines]
    finally:
        for machine in machines:
            machine.terminate()
    assert [machine.returncode for machine in machines] == [0, 0]
    assert "on 2 x cpu" in printed[0]
    train("--no-dropout")
    assert_same_run(tmp_path / "two", tmp_path / "run")
