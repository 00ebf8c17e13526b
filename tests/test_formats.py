"""What each format version saved must keep opening. The folders under formats/ are never made again."""

import json
import shutil
import warnings

import pytest
import torch

from emdr2_hf import EMDR2ForOpenQA, InputError
from emdr2_hf.index import store
from emdr2_hf.modeling import configuration
from emdr2_hf.training import workspace
from processes import ROOT
from runs import logged
from tiny import ASKED, GOLD, PASSAGES, write_files, write_rows

FORMATS = ROOT / "tests/formats"


@pytest.fixture
def frozen(tmp_path):
    return shutil.copytree(FORMATS / "1", tmp_path / "frozen"), json.loads((FORMATS / "1/expected.json").read_text())


@pytest.mark.parametrize(
    ("module", "file"),
    [
        (configuration, "model/config.json"),
        (store, "model/index/index.json"),
        (workspace, "run/checkpoints/*/training/state.json"),
    ],
)
def test_every_version_has_an_example(module, file):
    found = {json.loads(path.read_text())["format_version"] for path in FORMATS.glob(f"*/{file}")}
    assert found == set(range(1, module.FORMAT_VERSION + 1))


def assert_same_answer(model, expected):
    answer = model.answer(ASKED[0])
    assert (answer.text, answer.score) == (expected["answer"], pytest.approx(expected["score"], abs=1e-3))
    for passage, then in zip(answer.passages, expected["passages"], strict=True):
        assert (passage.id, passage.text, passage.metadata) == (then["id"], then["text"], then["metadata"])
        assert passage.score == pytest.approx(then["score"], abs=1e-3)


@pytest.mark.parametrize("index", [None, "hnsw"])
def test_a_model_gives_the_answer_that_it_gave(frozen, index):
    folder, expected = frozen
    model = EMDR2ForOpenQA.from_pretrained(folder / "model", index=index and folder / index)
    assert_same_answer(model, expected["answer"])


@pytest.mark.parametrize(
    "name", ["1/bm25", "1/lora", "1/towers", "2/model", "3/model", "4/model", "4/chat", "5/model", "6/model", "7/model"]
)
def test_each_kind_of_model_gives_its_answer_and_losses_also_after_a_save_in_place(name, tmp_path):
    folder = shutil.copytree(FORMATS / name, tmp_path / name)
    expected = json.loads((FORMATS / name).with_name("variants.json").read_text())[folder.name]
    for _ in range(2):
        model = EMDR2ForOpenQA.from_pretrained(folder)
        assert_same_answer(model, expected["answer"])
        batch = model.prepare(ASKED[:3], GOLD[:3])
        # The recorded losses are those with the FiD reader as the retriever's teacher.
        output = model(**{key: tensor for key, tensor in batch.items() if not key.startswith("span_")})
        assert [output.reader_loss.item(), output.retriever_loss.item()] == pytest.approx(expected["losses"], rel=1e-4)
        model.save_pretrained(folder)


@pytest.mark.parametrize("version", ["5", "7"])
def test_a_calibration_gives_the_confidence_that_it_gave(version):
    expected = json.loads((FORMATS / version / "variants.json").read_text())["model"]["answer"]["confidence"]
    model = EMDR2ForOpenQA.from_pretrained(FORMATS / version / "model")
    assert model.answer(ASKED[0]).confidence == pytest.approx(expected, abs=1e-3)
    assert model.config.min_confidence == 0.001


def test_a_checkpoint_resumes_to_the_losses_that_it_gave(frozen, emdr2, monkeypatch):
    folder, expected = frozen
    monkeypatch.chdir(folder)
    command = "train --model model --train-questions questions.jsonl --output-dir run --freeze reader --batch-size 4"
    flags = "--max-steps 6 --refresh-steps 2 --no-dropout --learning-rate 1e-3"
    assert "Resuming after step 3" in emdr2(*command.split(), *flags.split()).out
    assert list(logged(folder / "run", "train/loss").values()) == pytest.approx(expected["losses"], rel=1e-3)


def test_an_earlier_model_keeps_its_keywords_and_a_dense_one_takes_the_new(tmp_path):
    for name, tokens in (("1/bm25", "simple"), ("3/model", "simple"), ("1/towers", "unicode"), ("4/model", "unicode")):
        EMDR2ForOpenQA.from_pretrained(FORMATS / name).save_pretrained(tmp_path / name)
        model = EMDR2ForOpenQA.from_pretrained(tmp_path / name, lexical="bm25")
        model.index_passages(["Le café ferme", "The fox"])
        assert model.config.lexical_tokens == tokens
        assert any(hit.scores["bm25"] for hit in model.retrieve("cafe")) == (tokens == "unicode")


def test_an_earlier_index_warns_of_documents_that_are_split_anew(frozen):
    folder, _ = frozen
    model = EMDR2ForOpenQA.from_pretrained(folder / "model")
    with warnings.catch_warnings(action="error", category=UserWarning):
        model.add_passages(["A row."])
    (folder / "new.md").write_text("# New\n\nA page.")
    with pytest.warns(UserWarning, match="mixes two ways of splitting: that of an earlier release"):
        model.add_passages(folder / "new.md")


def test_an_earlier_index_follows_the_tables_of_its_folder_and_no_other(frozen):
    folder, _ = frozen
    model = EMDR2ForOpenQA.from_pretrained(folder / "model")
    (folder / "rows").mkdir(), write_rows(folder / "rows/a.jsonl", PASSAGES[1:])
    assert model.sync_passages(folder / "rows").removed == [PASSAGES[0]["id"]]
    changes = model.sync_passages(write_rows(folder / "other.jsonl", [{"id": "new", "text": "300 hours."}]))
    assert (changes.added, changes.removed) == (["new"], [])


def test_an_index_of_format_3_knows_its_sources(tmp_path):
    model = EMDR2ForOpenQA.from_pretrained(FORMATS / "7-index-3/model")
    with pytest.raises(InputError, match="/srv/handbook: no such file or folder"):
        model.sync_passages()
    files = {"fox.md": "The fox lives in the wood.", "rows.csv": "id,prose\nowl,The owl flies.\n", "draft.md": "No."}
    changes = model.sync_passages(write_files(tmp_path, files))
    assert (changes.added, changes.changed, changes.removed) == ([], ["owl"], [])
    assert model.index.dataset["id"][:] == ["owl", "fox.md", "typed"]


def test_a_change_that_spares_every_first_weight_still_drops_a_calibration():
    model = EMDR2ForOpenQA.from_pretrained(FORMATS / "7/model")
    model.answer(ASKED[0])
    with torch.no_grad():
        model.retriever.mixture[1] += 1
    with pytest.warns(UserWarning, match="calibration is dropped"):
        model.answer(ASKED[0])
