"""The docs' snippets run, against a Hub on loopback that has tiny models under the real names."""

import csv
import re
from pathlib import Path

import pytest

import emdr2_hf
import tiny
from loopback_hub import Hub
from processes import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RUNNER = """
import os, re, shlex, shutil, sys
from pathlib import Path
import huggingface_hub
from emdr2_hf import EMDR2ForOpenQA
from emdr2_hf.cli.main import main
assert huggingface_hub.constants.ENDPOINT.startswith("http://127.0.0.1:")
start, *pages = map(Path, sys.argv[1:])
model = EMDR2ForOpenQA.from_backbones("sentence-transformers/all-MiniLM-L6-v2", "google/flan-t5-small")
model.index_passages(start / "handbook")
for name in ("handbook-qa", "other-run"):
    model.save_pretrained(start / name)
for page in pages:
    os.chdir(shutil.copytree(start, start.parent / page.stem))
    names = {}
    for kind, code in re.findall(r"(?s)```(python|sh)\\n(.*?)```", page.read_text()):
        print("ran", page.name, flush=True)
        if kind == "python":
            exec(compile(code, page.name, "exec"), names)
        for line in re.findall(r"(?m)^emdr2 (.*)", code.replace("\\\\\\n", "")) if kind == "sh" else ():
            assert main(shlex.split(line)) == 0, line
"""


def test_the_snippets_run(backbone, tmp_path):
    hub, start = Hub(), tmp_path / "start"
    folders = {
        "sentence-transformers/all-MiniLM-L6-v2": backbone("minilm"),
        "google/flan-t5-small": backbone("flan"),
        "distilbert/distilbert-base-uncased": backbone("distilbert"),
        "dslim/bert-base-NER": tiny.token_classifier(tmp_path / "ner"),
    }
    for name, folder in folders.items():
        hub.commit(name, {str(p.relative_to(folder)): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()})
    (start / "handbook").mkdir(parents=True)
    for row in tiny.PASSAGES[:4]:
        (start / f"handbook/{row['id']}.md").write_text(row["text"])
    with (start / "questions.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("question", "answer"), *((f"Where is {n}?", "wood") for n in range(104))])
    printed = run_python(RUNNER, start, *PAGES, **hub.variables(tmp_path / "home", "dummy"))
    hub.shutdown()
    assert printed.count("ran ") >= sum(len(re.findall("```(python|sh)\n", page.read_text())) for page in PAGES) > 10


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_reference_has_every_setting_and_public_name():
    text = (ROOT / "docs/reference.md").read_text()
    names = [*emdr2_hf.EMDR2Config.settings, *emdr2_hf.__all__, *emdr2_hf.metrics.__all__]
    assert [name for name in names if f"`{name}`" not in text] == []
