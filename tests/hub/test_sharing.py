"""The real huggingface_hub client against a server on loopback."""

import json
import re
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

from loopback_hub import Hub
from processes import Child
from tiny import ASKED, PASSAGES, QUESTIONS

PREAMBLE = """
import json, sys, huggingface_hub, pytest, torch, transformers
from emdr2_hf import *
from emdr2_hf.cli.main import main
assert huggingface_hub.constants.ENDPOINT.startswith("http://127.0.0.1:")
"""
PUSH = """
folder = sys.argv[1]
model = EMDR2ForOpenQA.from_pretrained(folder)
model.push_to_hub("me/whole", with_index=True, private=False)
model.push_to_hub("me/bare")
model.save_pretrained(folder + "-again", push_to_hub=True, repo_id="me/saved")
model.retriever.push_to_hub("me/retriever")
model.reader.save_pretrained(folder + "-reader", push_to_hub=True, repo_id="me/reader")
model.index.push_to_hub("me/index", private=False)
model.config.top_k = 5
model.push_to_hub("me/secret", with_index=True, private=True, revision="other")
assert main(sys.argv[2:]) == 0
"""


@pytest.fixture(scope="module")
def hub(make_model, train_command, files, tmp_path_factory):
    folder, server = tmp_path_factory.mktemp("hub"), Hub()

    def run(code, *arguments, token=""):
        server.downloads.clear()
        variables = server.variables(tmp_path_factory.mktemp("home"), token)
        return Child(PREAMBLE + code, *arguments, **variables).wait(errors=False)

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


def test_a_cache_with_the_shared_blobs_that_xet_leaves_loads(hub, model):
    """The client's own code moves the files, as it does after a download through Xet."""
    code = """
import hashlib, pathlib
from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store
cache = pathlib.Path(huggingface_hub.constants.HF_HUB_CACHE)
snapshots = [pathlib.Path(huggingface_hub.snapshot_download(name)) for name in ("me/whole", "me/index")]
for blob in list(cache.glob("models--*/blobs/*")):
    digest, size = hashlib.sha256(blob.read_bytes()).hexdigest(), blob.stat().st_size
    publish_blob_to_shared_store(blob_path=str(blob), xet_hash=digest, cache_dir=str(cache), expected_size=size)
for path in (snapshots[0] / "model.safetensors", snapshots[1] / "embeddings.npy"):
    assert path.resolve().is_relative_to(cache / "blobs")
sources = [(name, index) for name in ("me/whole", snapshots[0]) for index in (None, "me/index")]
models = [EMDR2ForOpenQA.from_pretrained(name, index=index) for name, index in sources]
print(json.dumps([model.answer(sys.argv[1]).to_dict() for model in models]))
(cache.parent / "notes").write_text("mine")
(snapshots[0] / "README.md").unlink()
(snapshots[0] / "README.md").symlink_to(cache.parent / "notes")
with pytest.raises(InputError, match="link to a place outside"):
    EMDR2ForOpenQA.from_pretrained(snapshots[0])
"""
    assert json.loads(hub.run(code, ASKED[0])) == [model.answer(ASKED[0]).to_dict()] * 4


def test_private_is_never_pushed_to_a_public_repository(hub, saved, train_command, tmp_path):
    before = hub.commit("me/open", {"README.md": b"Public."})
    code = """
import contextlib, io, os
folder, *train = sys.argv[1:]
model = EMDR2ForOpenQA.from_pretrained(folder)
for push in (
    lambda: model.push_to_hub("me/open", with_index=True, private=True),
    lambda: model.save_pretrained(folder, push_to_hub=True, repo_id="me/open", with_index=True, private=True),
    lambda: model.index.push_to_hub("me/open", private=True, revision="other"),
    lambda: model.reader.push_to_hub("me/open", private=True),
):
    with pytest.raises(InputError, match="me/open exists and is public"):
        push()
model.push_to_hub("me/secret", private=True)
with pytest.raises(InputError, match="me/secret holds a whole model"):
    model.reader.push_to_hub("me/secret")
for token, flags, message in (
    ("dummy", "me/open --hub-private --with-index", "exists and is public"),
    ("reader", "me/open", "may not write there"),
    ("", "me/open", "no token"),
    ("", "me/new", "no token"),
):
    os.environ["HF_TOKEN"] = token
    with contextlib.redirect_stderr(io.StringIO()) as said:
        assert main([*train, "--push-to-hub", "--hub-model-id", *flags.split()]) == 2
    assert message in said.getvalue(), said.getvalue()
"""
    assert "Training on" not in hub.run(code, saved, *train_command(tmp_path / "run"), token="dummy")
    assert {key: sha for key, sha in hub.heads.items() if key[0] == "me/open"} == {("me/open", "main"): before}


def test_a_new_repository_that_gets_passages_is_private_and_has_no_path(hub, saved, files, train_command, tmp_path):
    code = """
folder, passages, *train = sys.argv[1:]
model = EMDR2ForOpenQA.from_pretrained(folder)
model.index_passages(passages, exclude=["layoffs.md"])
model.push_to_hub("me/own-1", with_index=True)
model.save_pretrained(folder, push_to_hub=True, repo_id="me/own-2", with_index=True)
model.index.push_to_hub("me/own-3")
assert main([*train, "--hub-model-id", "me/own-4"]) == 0
assert main([*train, "--hub-model-id", "me/given", "--no-hub-private"]) == 0
with pytest.warns(UserWarning, match="me/given exists and is public"):
    model.push_to_hub("me/given", with_index=True)
"""
    train = train_command(tmp_path / "run", "--max-steps 1 --push-to-hub --with-index")
    hub.run(code, saved, files["passages"], *train, token="dummy")
    own = {f"me/own-{number}" for number in range(1, 5)}
    assert own <= hub.private and not {"me/given", "me/bare", "me/whole", "me/index"} & hub.private
    uploaded = b"".join(data for name in own for data in hub.files(name).values())
    assert (
        bytes(Path(files["passages"]).parent) not in uploaded
        and b"layoffs" not in uploaded
        and b"fox lives" in uploaded
    )


def test_a_push_without_the_index_leaves_no_passage_that_the_model_has_dropped(hub, saved):
    code = """
def has_index():
    return "index/passages.arrow" in huggingface_hub.list_repo_files("me/pruned")
def load(source=sys.argv[1], **options):
    return EMDR2ForOpenQA.from_pretrained(source, **options)
whole = load()
whole.push_to_hub("me/pruned", with_index=True)
for same in (whole, load(index=False), load("me/pruned", index=False)):
    same.push_to_hub("me/pruned")
    assert has_index()
pruned, detached = load(), load()
pruned.remove_passages("fox-home")
pruned.save_pretrained(sys.argv[1])
detached.index = None
for other in (pruned, load(index=False), detached):
    whole.push_to_hub("me/pruned", with_index=True)
    with pytest.warns(UserWarning, match="held other passages"):
        other.push_to_hub("me/pruned")
    assert not has_index()
whole.push_to_hub("me/pruned", with_index=True)
whole.reader.push_to_hub("me/pruned", overwrite=True)
assert not has_index()
"""
    hub.run(code, saved, token="dummy")


def test_every_commit_of_a_push_loads_and_holds_only_our_files(hub, saved):
    (saved / "my_tokenizer").mkdir()
    for name in ("model_best.safetensors", "my_tokenizer/vocab.txt", "index/notes.txt"):
        (saved / name).write_text("mine")
    code = """
def push(**options):
    commits.append(model.push_to_hub("me/again", **options).rpartition("/")[2])
model, commits = EMDR2ForOpenQA.from_pretrained(sys.argv[1]), []
model.save_pretrained(sys.argv[1], push_to_hub=True, repo_id="me/again", with_index=True, max_shard_size="20KB")
files = huggingface_hub.list_repo_files("me/again")
assert not [name for name in files if "best" in name or "my_" in name or "notes" in name], files
model.reader.seq2seq.lm_head.weight.data.mul_(2)
push()
next(model.retriever.parameters()).data.mul_(2)
with pytest.warns(UserWarning, match="did not fit the new weights"):
    push()
assert [EMDR2ForOpenQA.from_pretrained("me/again", revision=sha).index is None for sha in commits] == [False, True]
"""
    known = len(hub.commits)
    hub.run(code, saved, token="dummy")
    assert len(hub.commits) == known + 4  # the empty repository, and one for each push
    assert [name for name in hub.files("me/again") if "safetensors" in name] == ["model.safetensors"]


def test_a_card_edited_on_the_hub_is_kept_and_our_own_is_replaced(hub, saved):
    edited = hub.files("me/trained")["README.md"].replace(b"## Limits", b"Ask Kim.\n\n## Limits")
    hub.commit("me/edited", {"README.md": edited})
    hub.commit("me/forced", {"README.md": edited})
    hub.commit("me/untouched", {"README.md": hub.files("me/trained")["README.md"]})
    code = """
model = EMDR2ForOpenQA.from_pretrained(sys.argv[1])
with pytest.warns(UserWarning, match="edited on the Hub, and is kept"):
    model.push_to_hub("me/edited")
EMDR2ForOpenQA.from_pretrained("me/edited").push_to_hub("me/edited")
model.push_to_hub("me/edited")
model.push_to_hub("me/forced", replace_card=True)
model.push_to_hub("me/untouched")
"""
    hub.run(code, saved, token="dummy")
    assert hub.files("me/edited")["README.md"] == edited
    for name in ("me/forced", "me/untouched"):
        assert f'from_pretrained("{name}")'.encode() in hub.files(name)["README.md"]


def test_no_card_holds_a_passage_and_no_file_a_local_path(hub, tmp_path_factory):
    for name in ("me/trained", "me/whole", "me/saved", "me/reader"):
        assert not [row for row in PASSAGES if row["text"][:15].encode() in hub.files(name)["README.md"]]
        assert not [path for path, data in hub.files(name).items() if bytes(tmp_path_factory.getbasetemp()) in data]


def test_backbones_load_from_a_revision_and_a_subfolder(hub, backbone, model):
    for name, branch, top in (("minilm", "v2", "st/"), ("flan", "main", "t5/")):
        folder = Path(backbone(name))
        hub.commit(f"me/{name}", {})
        files = {top + str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        hub.commit(f"me/{name}", files, branch)
    code = """
import tiny
from emdr2_hf.evaluation.baselines import untrained
places = {"revision": {"retriever": "v2"}, "subfolder": {"retriever": "st", "reader": "t5"}}
model = EMDR2ForOpenQA.from_backbones("me/minilm", "me/flan", top_k=3, max_answer_length=12, device_map="cpu", **places)
assert EMDR2Retriever.from_backbones("me/minilm", revision="v2", subfolder="st").config.pooling == "mean"
models = [model, untrained(model)]
print(json.dumps([m.index_passages(tiny.PASSAGES) and m.answer(sys.argv[1]).to_dict() for m in models]))
"""
    assert json.loads(hub.run(code, ASKED[0])) == [model.answer(ASKED[0]).to_dict()] * 2


def test_a_reranker_and_the_keywords_travel_with_the_model(hub, make_model, tmp_path):
    make_model(lexical="bm25", scorers=["sentence_bm25"], reranker="cross").save_pretrained(tmp_path)
    code = """
model = EMDR2ForOpenQA.from_pretrained(sys.argv[1])
model.push_to_hub("me/ranking", with_index=True)
loaded = EMDR2ForOpenQA.from_pretrained("me/ranking")
assert len(loaded.index.store.corpus.postings) == 2
(hit,) = loaded.retrieve("The fox?", 1)
assert "reranker" in hit.scores and [hit] == model.retrieve("The fox?", 1)
"""
    hub.run(code, tmp_path, token="dummy")


def test_a_span_reader_travels_with_the_model_and_its_makers_are_credited(hub, make_model, tmp_path):
    model = make_model(span_reader="span")
    model.span_reader.config.base_models = ["deepset/roberta-base-squad2"]
    model.save_pretrained(tmp_path)
    hub.run("EMDR2ForOpenQA.from_pretrained(sys.argv[1]).push_to_hub('me/spans')", tmp_path, token="dummy")
    code = "print(EMDR2ForOpenQA.from_pretrained('me/spans').answer(sys.argv[1], passages=sys.argv[2:]).confidence)"
    expected = model.answer(ASKED[0], passages=["The fox lives here."]).confidence
    assert float(hub.run(code, ASKED[0], "The fox lives here.")) == pytest.approx(expected, abs=1e-4)
    assert b"made by deepset, and is used under CC BY 4.0" in hub.files("me/spans")["README.md"]
