"""A call imports only what it needs, and transformers still finds our classes. Each needs a new interpreter."""

from processes import run_python


def test_help_and_light_calls_import_no_large_library_and_the_registrations_follow_later(saved):
    code = """
import contextlib, sys
def absent(*names):
    assert not set(names) & set(sys.modules), set(names) & set(sys.modules)
import emdr2_hf
from emdr2_hf.cli.main import main
commands = "train index evaluate calibrate ask serve export check demo doctor".split()
for command in ("", "pretrain mss", "convert rag", *commands):
    with contextlib.suppress(SystemExit):
        main([*command.split(), "--help"])
with contextlib.suppress(SystemExit):
    main(["train", "--help-all"])
assert emdr2_hf.metrics.f1("a fox", "fox") == 1 and emdr2_hf.EMDR2TrainingArguments("run").batch_size == 8
absent("torch", "transformers", "datasets", "numpy", "pyarrow", "huggingface_hub")
assert len(emdr2_hf.load_questions([{"question": "Why?", "answer": "so"}])) == 1
absent("transformers", "emdr2_hf.modeling")
import transformers
assert transformers.AutoModel.from_pretrained(sys.argv[1]).answer("Why?").passages
absent("evaluate", "matplotlib", "peft", "emdr2_hf.training.loop", "emdr2_hf.evaluation.predictions")
absent("loky", "markdown_it", "markdownify", "selectolax", "pypdfium2")
assert transformers.pipeline("open-qa", model=sys.argv[1])("Why?")["passages"]
"""
    assert run_python(code, saved).count("usage: emdr2") == 14


def test_bad_flags_are_refused_before_any_large_library_is_imported(tmp_path):
    (tmp_path / "file").touch()
    code = """
import sys
from emdr2_hf.cli.main import main
folder = sys.argv[1]
for arguments in (
    ["index", "--passages", folder],
    ["index", "--update", "--preset", "small"],
    ["ask", folder, "--max-requests", "2"],
    ["questions", folder, "--output", folder],
    ["train", "--batch-size", "0"],
    ["pretrain", "ict", "--config", f"{folder}/absent.yaml"],
    ["calibrate", f"{folder}/absent", "--questions", folder],
    ["convert", "fid", folder, "--output-dir", folder],
):
    sys.argv[1:] = arguments
    assert main() == 2, arguments
assert not {"torch", "transformers", "datasets"} & set(sys.modules)
"""
    run_python(code, tmp_path)


def test_without_the_serve_extra_the_servers_import_and_name_it():
    code = """
import sys
sys.modules.update(dict.fromkeys(["fastapi", "starlette", "uvicorn"]))
from emdr2_hf import InputError, review_feedback, serve_model
for start in (lambda: serve_model("absent"), lambda: review_feedback("absent", "absent.db")):
    try:
        start()
    except InputError as error:
        print(error)
"""
    assert run_python(code).count("with its 'serve' extra") == 2


def test_the_registrations_also_reach_a_transformers_that_came_first(saved):
    code = """
import sys
from transformers import AutoModel, pipeline
import emdr2_hf
for model in (pipeline("open-qa", model=sys.argv[1]).model, AutoModel.from_pretrained(sys.argv[1])):
    print(type(model).__name__)
"""
    assert run_python(code, saved).split() == ["EMDR2ForOpenQA"] * 2
