"""The scripts that users copy run on tiny models, and need nothing internal. test_docs.py runs the notebook."""

import ast
import json
import re

import pytest

import emdr2_hf
from emdr2_hf import EMDR2ForOpenQA
from processes import ROOT, Child
from runs import assert_fresh_index, assert_same_run, logged, weights

EXAMPLES = ROOT / "examples"


def script(name, *arguments):
    return Child(f"import runpy; runpy.run_path({str(EXAMPLES / name)!r}, run_name='__main__')", *arguments)


@pytest.mark.parametrize("path", [*EXAMPLES.glob("*.py"), EXAMPLES / "quickstart.ipynb"], ids=lambda path: path.name)
def test_only_public_names_are_used(path):
    text = path.read_text()
    if path.suffix == ".ipynb":
        text = "\n".join("".join(cell["source"]) for cell in json.loads(text)["cells"] if cell["cell_type"] == "code")
    ours = [node for node in ast.walk(ast.parse(text)) if (getattr(node, "module", "") or "").startswith("emdr2_hf")]
    assert {node.module for node in ours} == {"emdr2_hf"}
    assert {name.name for node in ours for name in node.names} <= set(emdr2_hf.__all__)


def test_train_takes_the_commands_flags_and_gives_its_weights(train, train_command, saved, tmp_path):
    (tmp_path / "recipe.yaml").write_text("reader_lora_rank: 2\nholdout: 2\n")
    flags = f"--config {tmp_path}/recipe.yaml --model {saved} --lexical bm25"
    assert "| after" in script("train.py", *train_command(tmp_path / "script", flags)[1:]).wait(errors=False)
    train(flags)
    assert_same_run(tmp_path / "script", tmp_path / "run", exact=True)
    assert "error: batch_size must be" in script("train.py", "--batch-size", 0).wait(2)


def test_own_loop(saved, files, tmp_path):
    data = ["--train", files["questions"], "--test", files["questions"], "--output-dir", tmp_path / "tuned"]
    assert re.search(r"f1: \S+ before, \S+ after", script("own_loop.py", saved, *data).wait())
    before, after = weights(saved), weights(tmp_path / "tuned")
    assert {name.split(".")[0] for name in before if not before[name].equal(after[name])} == {"retriever", "reader"}
    assert_fresh_index(EMDR2ForOpenQA.from_pretrained(tmp_path / "tuned"))


def test_new_objective(saved, files, tmp_path):
    data = ["--train", files["questions"], "--test", files["questions"], "--output-dir", tmp_path, "--max-steps", 2]
    assert re.search(r"Gain over.*\n.*\n\| emdr2 ", script("new_objective.py", saved, *data).wait())
    new, paper = (logged(tmp_path / name, "train/retriever_loss")[1] for name in ("reader_choice", "emdr2"))
    assert 0 < new != paper
