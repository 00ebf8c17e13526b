"""Saves that are interrupted, and folders that cannot be trusted."""

import json
import shutil
import signal

import httpx
import pytest

from emdr2_hf import EMDR2ForOpenQA, InputError, PassageIndex
from emdr2_hf.storage.hub import as_code
from processes import COMMAND, Child
from servers import eventually, serving
from tiny import ASKED, write_rows

CHANGE = """
import os, resource, signal, sys
from emdr2_hf import EMDR2ForOpenQA
model = EMDR2ForOpenQA.from_pretrained(sys.argv[1], top_k=2)
next(model.parameters()).data.mul_(2)
model.remove_passages("fox-home")
model.refresh_index()
"""
DIE_AT_RENAME = """
left = [int(sys.argv[2])]
def hook(event, arguments):
    left[0] -= event == "os.rename"
    if event == "os.rename" and left[0] < 0:
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(hook)
model.save_pretrained(sys.argv[1])
"""


def version(folder):
    """Loading checks that the index fits the weights."""
    model = EMDR2ForOpenQA.from_pretrained(folder)
    return len(model.answer(ASKED[0]).passages), len(model.index)


def test_a_kill_at_any_rename_leaves_the_old_or_the_new_model_whole(saved, tmp_path):
    found = []
    for renames in range(40):
        folder = shutil.copytree(saved, tmp_path / str(renames))
        child = Child(CHANGE + DIE_AT_RENAME, folder, renames)
        child.process.join(120)
        found.append(version(folder))
        EMDR2ForOpenQA.from_pretrained(folder).save_pretrained(folder)
        assert version(folder) == found[-1]
        assert not list(folder.glob(".*"))
        if child.process.exitcode != -signal.SIGKILL:
            break
    child.wait()
    assert set(found) == {(3, 12), (2, 11)}
    assert found == sorted(found, reverse=True)


@pytest.mark.parametrize("flags", [[], ["--index-only"]])
def test_a_second_build_into_a_folder_is_refused_while_the_first_runs(saved, files, tmp_path, emdr2, flags):
    """The first one is held up after loading its model, before it has written anything."""
    waiting = f"""
import pathlib, time
from emdr2_hf import EMDR2ForOpenQA
run_on = EMDR2ForOpenQA.run_on
def wait(*arguments):
    (gate := pathlib.Path("{tmp_path}/gate")).touch()
    while gate.exists():
        time.sleep(0.01)
    return run_on(*arguments)
EMDR2ForOpenQA.run_on = wait
"""
    build = ["index", "--model", saved, "--output-dir", tmp_path / "qa", *flags, "--passages"]
    first = Child(waiting + COMMAND, *build, files["passages"])
    eventually((tmp_path / "gate").exists)
    other = write_rows(tmp_path / "other.jsonl", [{"text": "Another."}])
    try:
        assert "Another run is using" in emdr2(*build, other, status=2).err
    finally:
        (tmp_path / "gate").unlink()
    first.wait()
    assert len(PassageIndex.from_pretrained(tmp_path / "qa")) == 12
    assert not list((tmp_path / "qa").glob(".*"))


def test_a_server_takes_up_a_save_that_was_killed_just_after_its_commit(saved):
    die = """
def hook(event, arguments):
    if event == "os.link" and os.path.exists(sys.argv[1] + "/.pending"):
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(hook)
model.save_pretrained(sys.argv[1])
"""

    def served():
        return len(httpx.post(f"{url}/retrieve", json={"question": "Why?", "top_k": 99}, timeout=60).json()["passages"])

    with serving(saved) as (url, _):
        assert served() == 12
        Child(CHANGE + die, saved).wait(-signal.SIGKILL)
        assert json.loads((saved / "index/index.json").read_text())["count"] == 12
        eventually(lambda: served() == 11)


@pytest.mark.parametrize("limit", [0, 2000, 50_000])
def test_a_full_disk_leaves_the_previous_model(saved, limit):
    """A limit on the size of files fails writes as a full disk does."""
    code = f"""
import pytest
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))
with pytest.raises(OSError):
    model.save_pretrained(sys.argv[1])
if {limit} < 500:
    with pytest.raises(OSError):
        model.refresh_index(path=sys.argv[1] + "/index")
"""
    Child(CHANGE + code, saved).wait()
    assert version(saved) == (3, 12)


@pytest.mark.parametrize("write", ['save_pretrained(".")', 'refresh_index(path="index")', 'refresh_index(path="new")'])
def test_a_read_only_folder_is_left_as_it_was(saved, write):
    code = f"""
import pytest
os.chdir(sys.argv[1])
for folder in (".", "index"):
    os.chmod(folder, 0o555)
if os.getuid() == 0:
    os.setuid(65534)
with pytest.raises(PermissionError):
    model.{write}
"""
    Child(CHANGE + code, saved).wait()
    for folder in (saved, saved / "index"):
        folder.chmod(0o755)
    assert version(saved) == (3, 12)


@pytest.mark.parametrize(
    "name", ["model.safetensors", "reader_tokenizer", "index", "index/passages.arrow", "README.md"]
)
def test_a_link_out_of_the_folder_is_not_followed(saved, tmp_path, name):
    (saved / name).symlink_to((saved / name).rename(tmp_path / "outside"))
    with pytest.raises(InputError, match="link to a place outside"):
        EMDR2ForOpenQA.from_pretrained(saved)


def test_a_pending_save_that_is_a_link_is_not_followed(saved, tmp_path):
    (saved / ".pending").symlink_to(shutil.copytree(saved, tmp_path / "outside"))
    with pytest.raises(InputError, match="link to a place outside"):
        EMDR2ForOpenQA.from_pretrained(saved)


@pytest.mark.parametrize(
    ("name", "addition"),
    [
        ("config.json", {"auto_map": {"AutoModel": "code.Model"}}),
        ("config.json", {"transformers_weights": "../other.safetensors"}),
        ("reader_tokenizer/tokenizer_config.json", {"vocab_file": "../../other.model"}),
        ("reader_tokenizer/tokenizer_config.json", {"auto_map": {"AutoTokenizer": ["code.Tokenizer", None]}}),
    ],
)
def test_a_config_that_names_code_or_files_is_refused(saved, name, addition):
    (saved / name).write_text(json.dumps(json.loads((saved / name).read_text()) | addition))
    with pytest.raises(InputError, match="refers to code or files outside"):
        EMDR2ForOpenQA.from_pretrained(saved)


@pytest.mark.parametrize(
    "template", ["{question.__class__} {text}", "{question} {text:{question.upper}}", "{question} {text:>999999999}"]
)
def test_a_template_can_only_place_its_fields(saved, template):
    with pytest.raises(InputError, match="reader_template"):
        EMDR2ForOpenQA.from_pretrained(saved, reader_template=template)


def test_a_name_in_a_card_stays_text():
    assert as_code("a`<b>|\n# c") == "`a <b>\\| # c`"
