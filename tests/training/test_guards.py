import itertools
import math
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import tiny
from emdr2_hf import EMDR2ForOpenQA
from emdr2_hf.backbones import chunks
from emdr2_hf.training.plan import Forecast, Plan
from emdr2_hf.training.tasks import CollapseWatch, QuestionAnswering
from processes import Child
from runs import at_step, results, weights


def test_the_start_states_steps_refreshes_and_memory(train):
    printed = train().out
    assert "4 steps of 5, 3 passages each, 2 index refreshes" in printed
    assert "Memory per process: about" in printed and "--low-memory" not in printed


def test_a_run_that_would_not_fit_saves_memory_by_itself_and_learns_the_same(train, tmp_path, monkeypatch):
    train(name="roomy")
    recomputed, checkpoint = [], chunks.checkpoint
    monkeypatch.setattr(chunks, "checkpoint", lambda *args, **more: recomputed.append(1) or checkpoint(*args, **more))
    monkeypatch.setattr("emdr2_hf.training.memory.available_ram", lambda: 1000)
    assert "Add --low-memory" in train("--no-low-memory", name="told").err and not recomputed
    assert "so it uses --low-memory" in train().out and recomputed
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "roomy"))
    assert not EMDR2ForOpenQA.from_pretrained(tmp_path / "run").config.low_memory


def test_the_time_ahead_is_told_once_from_what_has_been_timed(train, monkeypatch):
    clock = itertools.count(step=10)  # so each step, refresh and evaluation takes 10 s
    monkeypatch.setattr("emdr2_hf.training.plan.time", SimpleNamespace(monotonic=lambda: next(clock)))
    printed = train("--max-steps 7 --refresh-steps 6 --holdout 2 --eval-steps 0").out
    assert printed.count("A step takes") == 1
    assert "A step takes 10.0 s, so the rest of the run should take about 60 s." in printed  # 3 + 2 + 1 of them


def test_a_forecast_names_what_it_could_not_time():
    forecast = Forecast()
    for _ in range(4):
        with forecast.timing("step"):
            pass
    assert forecast.after_step(4, Plan(9, 0, 5, 0), True, set()).endswith(", besides 2 index refreshes.")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--top-k 1", "no gradient"),
        ("--freeze reader question_tower passage_tower", "nothing to train"),
        ("--freeze raeder", "Did you mean 'reader'"),
        ("--batch-size 0", "batch_size must be"),
        ("--learning-rate nan", "learning_rate must be"),
        ("--holdout 12", "leaves none"),
        ("--objective emdr", "Known: attention"),
        ("--device cuda:99", "not available"),
        ("--metric bleu", "Unknown metric"),
        ("--log-with nothing", "Unknown tracker"),
        ("--passages /absent.tsv --reader /absent", "absent.tsv: no such file"),
    ],
)
def test_bad_settings_are_refused_and_leave_no_folder(train, tmp_path, flags, message):
    assert message in train(flags, status=2).err
    assert not (tmp_path / "run").exists()


def test_repeated_non_finite_losses_stop_the_run_and_spare_the_checkpoints(train_command, tmp_path):
    poison = "self._model.reader.seq2seq.lm_head.weight.data[0] = float('nan')"
    command = train_command(tmp_path, "--max-steps 9 --checkpoint-steps 1 --keep-checkpoints 1")
    assert "not finite in the 3 steps up to step 5" in Child(at_step(3, poison), *command).wait(2)
    newest = max((tmp_path / "checkpoints").iterdir())
    assert newest.name == "step-2"
    assert all(value.isfinite().all() for value in weights(newest).values())


def test_one_non_finite_step_is_skipped(train, tmp_path, monkeypatch):
    backward, calls = QuestionAnswering.backward, []

    def once(task, *arguments):
        losses = backward(task, *arguments)
        calls.append(None)
        if len(calls) == 2:
            next(task.model.parameters()).grad.fill_(math.inf)
        return losses

    monkeypatch.setattr(QuestionAnswering, "backward", once)
    train()
    assert all(value.isfinite().all() for value in weights(tmp_path / "run").values())


def test_collapse_is_warned_of(train, tmp_path):
    same = tiny.write_rows(tmp_path / "same.jsonl", [{"question": "Where?", "answers": ["wood"]}] * 12)
    assert "Retrieval has collapsed" in train(f"--train-questions {same} --freeze question_tower passage_tower").err


@pytest.mark.parametrize("refresh", [96, 16], ids="every {} questions".format)
@pytest.mark.parametrize(("favourites", "warnings"), [(8, 1), (40, 0)])
def test_a_collapse_whose_favourites_change_at_each_refresh_is_warned_of(favourites, warnings, refresh):
    said = []
    watch = CollapseWatch(288, SimpleNamespace(warn=said.append))
    for question in range(288):
        index = SimpleNamespace(count=2000, encoder=question // refresh)
        watch.note([[100 * index.encoder + (4 * question + k) % favourites for k in range(4)]], index)
    assert len(said) == warnings


def test_no_gain_is_warned_of_and_keeps_the_first_model(train, files, tmp_path, model):
    printed = train(f"--eval-questions {files['questions']} --metric recall@20")  # 100% from the start
    assert "No step beat step 0" in printed.err
    assert results(tmp_path / "run")["best_step"] == 0
    torch.testing.assert_close(EMDR2ForOpenQA.from_pretrained(tmp_path / "run").state_dict(), model.state_dict())


def test_running_out_of_memory_names_the_settings(train, monkeypatch):
    monkeypatch.setattr(QuestionAnswering, "backward", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    assert "Out of memory. Add --low-memory or set --micro-batch-size 1" in train(status=2).err


def test_other_files_and_other_runs_are_never_overwritten(train, saved, tmp_path):
    assert "is not empty" in train(name="saved", status=2).err
    train()
    before = weights(tmp_path / "run")
    assert "differs in: seed" in train("--seed 1", status=2).err
    assert "has finished already" in train().out
    torch.testing.assert_close(weights(tmp_path / "run"), before)


def test_two_runs_cannot_share_a_folder(train, train_command, tmp_path):
    second = f"os.write(1, b'status %d' % main(sys.argv[1:])); os.kill(os.getpid(), {int(signal.SIGKILL)})"
    printed = Child(at_step(1, second), *train_command(tmp_path / "run")).wait(-signal.SIGKILL)
    assert "Another run is using" in printed
    assert "status 2" in printed
    assert "Saved to" in train().out  # the lock ended with its process


@pytest.mark.parametrize("steps", [1, 9])
def test_a_trainable_weight_without_a_gradient_is_an_error(train, monkeypatch, steps):
    backward = QuestionAnswering.backward

    def forgetful(task, *arguments):
        losses = backward(task, *arguments)
        task.model.reader.seq2seq.lm_head.weight.grad = None
        return losses

    monkeypatch.setattr(QuestionAnswering, "backward", forgetful)
    assert (
        "1 trainable weight gets no gradient, such as reader.seq2seq.lm_head"
        in train(f"--max-steps {steps}", status=2).err
    )


def test_a_readers_fixed_positions_are_not_trainable(train, backbone, tmp_path):
    train(f"--reader {backbone('pegasus')}")
    before, after = weights(Path(backbone("pegasus"))), weights(tmp_path / "run")
    same = [name for name in before if torch.equal(before[name], after[f"reader.seq2seq.{name}"])]
    assert same == ["final_logits_bias", *(f"model.{half}.embed_positions.weight" for half in ("decoder", "encoder"))]


@pytest.mark.parametrize(
    ("launched", "flags", "expected"), [("bf16", "", "bf16"), ("bf16", "--precision fp32", "fp32"), ("no", "", "fp32")]
)
def test_the_launchers_precision_counts_unless_a_flag_is_given(train, monkeypatch, launched, flags, expected):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", launched)
    assert f"on 1 x cpu in {expected}" in train(f"--max-steps 1 --device cpu {flags}").out


@pytest.mark.parametrize("name", ["DeepSpeed", "FSDP"])
def test_sharded_weights_are_refused(train, monkeypatch, name):
    monkeypatch.setenv(f"ACCELERATE_USE_{name.upper()}", "true")
    assert f"{name} is not supported" in train(status=2).err
