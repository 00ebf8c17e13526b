import signal

import pytest

from emdr2_hf import EMDR2ForOpenQA
from processes import COMMAND, Child, ranks
from runs import assert_same_run, at_step, results

KILL = "os.kill(os.getpid(), signal.SIGKILL)"
LONG = "--max-steps 10 --refresh-steps 3 --checkpoint-steps 1"


@pytest.mark.parametrize(
    "flags",
    [
        "--holdout 2 --eval-steps 4",
        "--async-refresh",
        "--lexical bm25 --low-memory --reranker {cross} --rerank-top-k 4 --pool-size 6 --fit-weights 12",
        "--freeze question_tower --reader-lora-rank 2",
    ],
)
def test_a_run_killed_between_refreshes_ends_as_an_unbroken_one(train, train_command, backbone, tmp_path, flags):
    flags = flags.format(cross=backbone("cross"))
    command = train_command(tmp_path / "broken", f"{LONG} {flags}")
    for step in (5, 9):
        Child(at_step(step, KILL), *command).wait(-signal.SIGKILL)
    assert len(list((tmp_path / "broken/checkpoints").iterdir())) <= 5  # two, the newest, the best and the first
    assert "Resuming after step 8" in train(f"{LONG} {flags}", "broken").out
    train(f"{LONG} {flags}", "whole")
    assert_same_run(tmp_path / "broken", tmp_path / "whole", exact=True)
    assert results(tmp_path / "broken")["scores"] == results(tmp_path / "whole")["scores"]


@pytest.mark.parametrize(
    "target", ["optimizer.Optimizer.save", "refresh.Refresher._join", "workspace.Checkpoints.publish"]
)
def test_a_kill_while_writing_loses_nothing(train, train_command, tmp_path, target):
    last = 1 if "publish" in target else 3
    patch = f"""
import os, signal, emdr2_hf.training.trainer, emdr2_hf.training as t
original, calls = t.{target}, []
def dying(*arguments):
    calls.append(1)
    return original(*arguments) if len(calls) < {last} else {KILL}
t.{target} = dying
"""
    Child(patch + COMMAND, *train_command(tmp_path / "broken", LONG)).wait(-signal.SIGKILL)
    for checkpoint in (tmp_path / "broken/checkpoints").iterdir():
        assert len(EMDR2ForOpenQA.from_pretrained(checkpoint).index) == 12
    assert "Resuming" in train(LONG, "broken").out
    train(LONG, "whole")
    assert_same_run(tmp_path / "broken", tmp_path / "whole", exact=True)


@pytest.mark.parametrize("target", ["refresh.Refresher.start", "refresh.Refresher._join", "workspace.Checkpoints.save"])
def test_a_full_disk_stops_the_run_with_its_cause_and_loses_nothing(train, train_command, tmp_path, target):
    """A limit on the size of files fails writes as a full disk does. It would fail the child's own output too."""
    code = f"""
import contextlib, io, resource, signal, sys, emdr2_hf.training.trainer, emdr2_hf.training as t
from emdr2_hf.cli.main import main
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
original, calls = t.{target}, []
def filling(*arguments, **options):
    calls.append(1)
    if len(calls) == 3:
        resource.setrlimit(resource.RLIMIT_FSIZE, (200, resource.RLIM_INFINITY))
    return original(*arguments, **options)
t.{target} = filling
with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as said:
    status = main(sys.argv[1:])
resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
print(said.getvalue().splitlines()[-1])
sys.exit(status)
"""
    assert "File too large" in Child(code, *train_command(tmp_path / "broken", LONG)).wait(1)
    assert "Resuming" in train(LONG, "broken").out
    train(LONG, "whole")
    assert_same_run(tmp_path / "broken", tmp_path / "whole", exact=True)


def test_sigterm_saves_first_and_the_process_count_may_change(train, train_command, tmp_path):
    flags = "--max-steps 8 --refresh-steps 3 --no-dropout"
    command = train_command(tmp_path / "broken", flags)
    one_is_told = "self._ranks.rank == 1 and os.kill(os.getpid(), signal.SIGTERM)"
    printed = [child.wait(128 + signal.SIGTERM) for child in ranks(2, at_step(4, one_is_told), *command)]
    assert "Stopped after step 4" in printed[0]
    printed = [child.wait() for child in ranks(3, COMMAND, *command)]
    assert "Resuming after step 4" in printed[0]
    train(flags, "whole")
    assert_same_run(tmp_path / "broken", tmp_path / "whole")


def test_disk_use_does_not_grow_with_refreshes(train_command, tmp_path):
    counts = []
    for step in (8, 16):
        flags = "--max-steps 20 --refresh-steps 2 --checkpoint-steps 1 --async-refresh"
        settled = f"self._refresher._job.seconds.result(); {KILL}"
        Child(at_step(step, settled), *train_command(tmp_path, flags)).wait(-signal.SIGKILL)
        counts.append(sum(path.is_file() for path in tmp_path.rglob("*")))
    assert counts[0] == counts[1]
