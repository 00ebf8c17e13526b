"""The docs' snippets run, against a Hub on loopback that has tiny models under the real names."""

import csv
import doctest
import inspect
import json
import re
import shutil
from pathlib import Path

import pytest
from transformers import GenerationConfig

import emdr2_hf
import tiny
from loopback_hub import Hub
from processes import ROOT, Child

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
READING = ("answer", "log_likelihoods", "identity", "write", "span_scores")  # of a reader, which `Reader` describes
READING += ("training_batch", "likelihoods", "with_answer_length")
RUNNER = """
import os, re, shlex, shutil, sys
from pathlib import Path
import huggingface_hub
from emdr2_hf import EMDR2ForOpenQA
from emdr2_hf.cli.main import main
assert huggingface_hub.constants.ENDPOINT.startswith("http://127.0.0.1:")
start, *pages = map(Path, sys.argv[1:])
if not (start / "other-run").exists():
    model = EMDR2ForOpenQA.from_backbones("sentence-transformers/all-MiniLM-L6-v2", "google/flan-t5-small")
    model.index_passages(start / "handbook")
    for name in ("handbook-qa", "other-run"):
        model.save_pretrained(start / name)
for page in pages:
    os.chdir(shutil.copytree(start, start.parent / page.stem))
    names = {}
    for kind, code in re.findall(r"(?s)```(python|sh)\\n(.*?)```", page.read_text()):
        print("ran a snippet of", page.name, flush=True)
        if kind == "python":
            exec(compile(code, page.name, "exec"), names)
        for line in re.findall(r"(?m)^emdr2 (.*)", code.replace("\\\\\\n", "")) if kind == "sh" else ():
            assert main(shlex.split(line)) == 0, line
"""


@pytest.fixture(scope="module")
def run_pages(backbone, tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("docs")
    hub, start = Hub(), tmp_path / "start"
    brief = shutil.copytree(backbone("flan"), tmp_path / "brief")  # any token ends its answer, which saves a minute
    ends = list(range(1, json.loads((brief / "config.json").read_text())["vocab_size"]))
    GenerationConfig(decoder_start_token_id=0, pad_token_id=0, eos_token_id=ends).save_pretrained(brief)
    folders = {
        "sentence-transformers/all-MiniLM-L6-v2": backbone("minilm"),
        "google/flan-t5-small": brief,
        "cross-encoder/ms-marco-MiniLM-L6-v2": backbone("cross"),
        "deepset/roberta-base-squad2": backbone("span"),
        "distilbert/distilbert-base-uncased": backbone("distilbert"),
        "dslim/bert-base-NER": tiny.token_classifier(tmp_path / "ner"),
    }
    terse = shutil.copytree(backbone("chat"), tmp_path / "terse")
    GenerationConfig(eos_token_id=list(range(258))).save_pretrained(terse)
    for name, folder in (folders | {"HuggingFaceTB/SmolLM2-135M-Instruct": terse}).items():
        hub.commit(name, {str(p.relative_to(folder)): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()})
    (start / "handbook").mkdir(parents=True)
    for row in tiny.PASSAGES[:4]:
        (start / f"handbook/{row['id']}.md").write_text(row["text"])
    shutil.copytree(start / "handbook", start / "docs")
    with (start / "questions.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("question", "answer"), *((f"Where is {n}?", "wood") for n in range(104))])

    def run(*pages):
        """Each page starts in a folder of its own. Returns the number of snippets that ran."""
        return Child(RUNNER, start, *pages, **hub.variables(tmp_path / "home", "dummy")).wait().count("ran a snippet")

    run.hub = hub
    yield run
    hub.shutdown()


def page_of(path, snippets):
    path.write_text("".join(f"```python\n{code}\n```\n" for code in snippets))
    return path


def test_the_snippets_run(run_pages):
    assert run_pages(*PAGES) == sum(len(re.findall("```(python|sh)\n", page.read_text())) for page in PAGES) > 10


def test_the_notebook_runs(run_pages, tmp_path):
    cells = json.loads((ROOT / "examples/quickstart.ipynb").read_text())["cells"]
    code = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    assert run_pages(page_of(tmp_path / "notebook.md", code)) == len(code) > 4


def public_calls():
    """The public functions, and the methods that we wrote of the classes that users call, if they take anything."""
    for name in emdr2_hf.__all__:
        value = getattr(emdr2_hf, name)
        if inspect.isfunction(value):
            yield value
        elif name.startswith(("EMDR2", "PassageIndex", "EvaluationReport")) and not name.endswith("Config"):
            is_reader = issubclass(value, emdr2_hf.Reader)
            for member, method in inspect.getmembers(value, inspect.isroutine):
                ours = (getattr(method, "__module__", None) or "").startswith("emdr2_hf") and member[0] != "_"
                if (
                    ours
                    and "checkpointing" not in member
                    and member not in ("separate_towers", "to_dict", *READING * is_reader)
                ):
                    yield method


def test_every_public_call_has_its_arguments_its_result_and_an_example_that_runs(run_pages, tmp_path):
    snippets = {}
    for call in public_calls():
        signature, text = inspect.signature(call), inspect.getdoc(call)
        for name in set(signature.parameters) - {"self"}:
            assert re.search(rf"(?m)^    \**{name}: ", text), (call, name)
        assert ("Returns:" in text) == (signature.return_annotation is not None), call
        examples = doctest.DocTestParser().get_examples(text)
        assert examples, call
        snippets[call.__qualname__] = "".join(example.source for example in examples if not example.options)
    del snippets["check_machine"]  # which tests/cli/test_doctor.py runs
    start = "from emdr2_hf import *\nmodel = EMDR2ForOpenQA.from_pretrained('handbook-qa')\n"
    trainer = "".join(example.source for example in doctest.DocTestParser().get_examples(emdr2_hf.EMDR2Trainer.__doc__))
    code = [start + trainer * ("trainer." in snippet) + snippet for snippet in snippets.values()]
    assert run_pages(page_of(tmp_path / "docstrings.md", code)) == len(code) > 30
    assert "model.safetensors" in run_pages.hub.files("me/my-qa") and "me/my-qa" in run_pages.hub.private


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
