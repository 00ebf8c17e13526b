"""The real huggingface_hub client against a server on loopback."""

import json
import re

import pytest
from huggingface_hub import ModelCard

from loopback_hub import Hub
from processes import run_python
from tiny import ASKED, QUESTIONS

PREAMBLE = """
import json, sys, huggingface_hub, pytest, torch, transformers
from emdr2_hf import *
from emdr2_hf.cli.main import main
assert huggingface_hub.constants.ENDPOINT.startswith("http://127.0.0.1:")
"""
PUSH = """
folder = sys.argv[1]
model = EMDR2ForOpenQA.from_pretrained(folder)
model.push_to_hub("me/whole", with_index=True)
model.push_to_hub("me/bare")
model.save_pretrained(folder + "-again", push_to_hub=True, repo_id="me/saved")
model.retriever.push_to_hub("me/retriever")
model.reader.save_pretrained(folder + "-reader", push_to_hub=True, repo_id="me/reader")
model.index.push_to_hub("me/index")
model.config.top_k = 5
model.push_to_hub("me/secret", with_index=True, private=True, revision="other")
assert main(sys.argv[2:]) == 0
"""


@pytest.fixture(scope="module")
def hub(make_model, train_command, files, tmp_path_factory):
    folder, server = tmp_path_factory.mktemp("hub"), Hub()

    def run(code, *arguments, token=""):
        server.downloads.clear()
        return run_python(PREAMBLE + code, *arguments, **server.variables(tmp_path_factory.mktemp("home"), token))

    make_model().save_pretrained(folder / "model")
    flags = f"--push-to-hub --hub-model-id me/trained --test-questions {files['questions']}"
    server.printed, server.run = run(PUSH, folder / "model", *train_command(folder / "run", flags), token="dummy"), run
    yield server
    server.shutdown()


def test_passages_are_uploaded_only_on_request(hub):
    with_passages = {
        name for name, branch in hub.heads if any(b"fox lives" in data for data in hub.files(name, branch).values())
    }
    assert with_passages == {"me/whole", "me/index", "me/secret"}
    assert "were not uploaded; --with-index uploads them" in hub.printed
    assert not {"log.jsonl", "results.json", "run.json"} & set(hub.files("me/trained"))


def test_everything_loads_with_an_empty_cache_and_the_cards_snippets_run(hub, model):
    cards = [
        ModelCard(hub.files(f"me/{name}")["README.md"].decode()) for name in ("trained", "whole", "retriever", "reader")
    ]
    assert cards[0].data.eval_results[0].dataset_name == "questions.jsonl"
    snippets = [re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1] for card in cards]
    code = """
with pytest.raises(InputError, match="no index. Build one"):
    EMDR2ForOpenQA.from_pretrained("me/saved").answer("Why?")
models = [EMDR2ForOpenQA.from_pretrained("me/bare", index=index) for index in ("me/index", "me/whole")]
models += [transformers.AutoModel.from_pretrained("me/whole"), transformers.pipeline("open-qa", model="me/whole").model]
print(json.dumps([model.answer(sys.argv[1]).to_dict() for model in models]))
"""
    found = json.loads(hub.run("".join(snippets) + code, ASKED[0]).splitlines()[-1])
    assert found == [model.answer(ASKED[0]).to_dict()] * 4


def test_loading_options_reach_every_part_and_nothing_else_is_downloaded(hub, tmp_path):
    hub.commit(
        "me/nested", {f"{top}/{path}": data for top in ("v1", "v2") for path, data in hub.files("me/whole").items()}
    )
    code = """
options = {"revision": "other", "token": "dummy", "cache_dir": sys.argv[1]}
with pytest.raises(OSError):
    EMDR2ForOpenQA.from_pretrained("me/secret", revision="other")
for more in ({}, {"local_files_only": True, "token": None, "dtype": "bfloat16", "device_map": "cpu"}):
    model = EMDR2ForOpenQA.from_pretrained("me/secret", **options | more)
    assert len(model.answer("Why?").passages) == 5
assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
assert not any(huggingface_hub.scan_cache_dir(sys.argv[1]).warnings)
assert len(EMDR2ForOpenQA.from_pretrained("me/nested", subfolder="v1").index) == 12
assert EMDR2Retriever.from_pretrained("me/whole").embed_questions("Why?").shape == (1, 16)
assert EMDR2FiDReader.from_pretrained("me/whole").tokenizer
"""
    hub.run(code, tmp_path)
    assert [path.name for path in tmp_path.glob("models--*")] == ["models--me--secret"]
    assert {name for name, _ in hub.downloads} == {"me/secret", "me/nested", "me/whole"}
    assert not [
        path for name, path in hub.downloads if path.startswith(("v2", "index" if name == "me/whole" else "v2"))
    ]


def test_a_data_set_loads_by_name_and_split(hub):
    parts = {"train": QUESTIONS[:9], "validation": QUESTIONS[9:]}
    hub.commit(
        "me/questions", {f"{name}.jsonl": "\n".join(map(json.dumps, rows)).encode() for name, rows in parts.items()}
    )
    code = """
with pytest.raises(InputError, match="has the splits train, validation"):
    load_questions("me/questions")
found = load_questions("me/questions", split="train"), load_questions("me/questions:validation")
print(json.dumps([rows.to_list() for rows in found]))
"""
    assert json.loads(hub.run(code)) == list(parts.values())
