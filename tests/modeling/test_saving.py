import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModel, AutoModelForSeq2SeqLM, PreTrainedModel

from emdr2_hf import EMDR2Config, EMDR2FiDReader, EMDR2ForOpenQA, EMDR2Retriever, IndexMismatchError, InputError
from processes import run_python
from tiny import ASKED, GOLD, PASSAGES

RELOAD = """
import sys, torch, tiny
from transformers import AutoModel
import emdr2_hf
torch.set_num_threads(1)
for folder in sys.argv[1:]:
    model = AutoModel.from_pretrained(folder)
    output = model(**model.prepare(tiny.ASKED, tiny.GOLD))
    answers = [answer.to_dict() for answer in model.answer(tiny.ASKED)]
    tied = model.reader.seq2seq.lm_head.weight is model.reader.seq2seq.shared.weight
    torch.save([model.state_dict(), output.logits, output.loss, answers, tied], folder + ".pt")
"""


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def nudge(module):
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.01 * torch.randn_like(parameter))


def test_a_moved_read_only_folder_opens_offline_in_a_new_process_bit_for_bit(make_model, tmp_path):
    models = {"t5": make_model("bert", "t5"), "flan": make_model("minilm", "flan")}
    for name, model in models.items():
        nudge(model)
        model.refresh_index()
        model.save_pretrained(tmp_path / "first")
        for path in (tmp_path / "first").rename(tmp_path / name).rglob("*"):
            path.chmod(0o555 if path.is_dir() else 0o444)
    before = contents(tmp_path / "t5")
    run_python(RELOAD, tmp_path / "t5", tmp_path / "flan", HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path / "empty"))
    assert contents(tmp_path / "t5") == before
    for name, model in models.items():
        *tensors, answers, tied = torch.load(tmp_path / f"{name}.pt")
        output = model(**model.prepare(ASKED, GOLD))
        torch.testing.assert_close(tensors, [model.state_dict(), output.logits, output.loss], rtol=0, atol=0)
        assert answers == [answer.to_dict() for answer in model.answer(ASKED)]
        assert tied == (name == "t5")


def test_the_folder_holds_no_pickle_and_no_local_path(saved, backbone):
    files = contents(saved)
    assert {path.suffix for path in files} == {".json", ".md", ".safetensors", ".arrow", ".npy"}
    assert not [path for path, data in files.items() if backbone("flan").encode() in data]


@pytest.mark.parametrize("reader", ["t5", "flan"])
def test_the_readers_weights_are_those_of_a_plain_t5(make_model, backbone, tmp_path, reader):
    make_model(reader=reader).reader.save_pretrained(tmp_path)
    found = {key.removeprefix("seq2seq."): value for key, value in load_file(tmp_path / "model.safetensors").items()}
    torch.testing.assert_close(found, load_file(f"{backbone(reader)}/model.safetensors"), rtol=0, atol=0)


def test_an_untied_head_survives_tying_resizing_and_from_config(saved, backbone):
    stock = AutoModelForSeq2SeqLM.from_pretrained(backbone("flan"))
    loaded = EMDR2ForOpenQA.from_pretrained(saved)
    rebuilt = EMDR2ForOpenQA(EMDR2Config.from_pretrained(saved))
    rebuilt.load_state_dict(loaded.state_dict())
    for model in (loaded, rebuilt):
        model.tie_weights()
        model.reader.seq2seq.resize_token_embeddings(stock.config.vocab_size + 2, mean_resizing=False)
        assert torch.equal(model.reader.seq2seq.lm_head.weight[:-2], stock.lm_head.weight)
        assert torch.equal(model.reader.seq2seq.shared.weight[:-2], stock.shared.weight)


@pytest.mark.parametrize(("name", "kind"), [("retriever", EMDR2Retriever), ("reader", EMDR2FiDReader)])
def test_a_part_loads_alone_and_from_the_whole(model, saved, tmp_path, name, kind):
    part = getattr(model, name)
    part.save_pretrained(tmp_path / "part")
    assert isinstance(AutoConfig.from_pretrained(tmp_path / "part"), kind.config_class)
    inputs = (ASKED[0], PASSAGES[:3], *([GOLD[0]] if name == "reader" else []))
    for loaded in (AutoModel.from_pretrained(tmp_path / "part"), kind.from_pretrained(saved)):
        assert isinstance(loaded, kind) and isinstance(loaded, PreTrainedModel)
        assert torch.equal(loaded(**loaded.prepare(*inputs))[0], part(**part.prepare(*inputs))[0])


def test_settings_are_saved_and_can_be_overridden(model, tmp_path):
    model.config.prior_weight, model.generation_config.num_beams = 0.25, 2
    model.save_pretrained(tmp_path)
    loaded = EMDR2ForOpenQA.from_pretrained(tmp_path)
    assert (loaded.reader.config.prior_weight, loaded.generation_config.num_beams) == (0.25, 2)
    changed = EMDR2ForOpenQA.from_pretrained(tmp_path, top_k=5, prior_weight=0.0, low_memory=True)
    assert (len(changed.retrieve(ASKED[0])), changed.reader.config.prior_weight) == (5, 0.0)
    assert changed.retriever.config.low_memory and changed.reader.config.low_memory


def test_a_cast_reaches_every_part_and_keeps_the_index(saved, tmp_path):
    cast = EMDR2ForOpenQA.from_pretrained(saved, dtype=torch.bfloat16)
    assert {parameter.dtype for parameter in cast.parameters()} == {torch.bfloat16}
    cast.save_pretrained(tmp_path / "cast")
    assert EMDR2ForOpenQA.from_pretrained(tmp_path / "cast").answer(ASKED[0]) == cast.answer(ASKED[0])


def test_saving_into_the_folder_of_origin(saved):
    model = EMDR2ForOpenQA.from_pretrained(saved)
    (saved / "README.md").write_text("My notes")
    expected = model.answer(ASKED[0])
    model.save_pretrained(saved)
    assert model.answer(ASKED[0]) == EMDR2ForOpenQA.from_pretrained(saved).answer(ASKED[0]) == expected
    assert (saved / "README.md").read_text() == "My notes"


def test_a_stale_index_is_saved_with_a_warning_until_refreshed(model, tmp_path, recwarn):
    nudge(model.retriever)
    with pytest.warns(UserWarning, match="refresh_index"):
        model.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="refresh_index"):
        loaded = EMDR2ForOpenQA.from_pretrained(tmp_path)
    loaded.refresh_index()
    loaded.save_pretrained(tmp_path)
    vectors = EMDR2ForOpenQA.from_pretrained(tmp_path).index.dataset.with_format("torch")["embeddings"][:]
    torch.testing.assert_close(vectors, model.retriever.embed_passages(PASSAGES))
    assert not [warning for warning in recwarn if "refresh_index" in str(warning.message)]


def test_an_index_of_other_weights_in_the_folder_is_refused(model, saved):
    nudge(model.retriever)
    model.save_pretrained(saved.with_name("other"), with_index=False)
    shutil.copy(saved.with_name("other") / "model.safetensors", saved)
    with pytest.raises(IndexMismatchError, match="weights"):
        EMDR2ForOpenQA.from_pretrained(saved)


@pytest.mark.parametrize("damage", ["cut", "missing"])
@pytest.mark.parametrize(
    "name",
    [
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "reader_tokenizer/tokenizer.json",
        "question_tokenizer/tokenizer_config.json",
        "index/index.json",
        "index/passages.arrow",
        "index/embeddings.npy",
    ],
)
def test_a_damaged_file_is_named(saved, name, damage):
    data = (saved / name).read_bytes()
    (saved / name).unlink()
    if damage == "cut":
        (saved / name).write_bytes(data[: len(data) // 2])
    with pytest.raises(InputError, match=name):
        EMDR2ForOpenQA.from_pretrained(saved)


@pytest.mark.parametrize("name", ["config.json", "index/index.json"])
def test_a_newer_format_asks_for_an_upgrade(saved, name):
    (saved / name).write_text(json.dumps(json.loads((saved / name).read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match="Upgrade emdr2_hf"):
        EMDR2ForOpenQA.from_pretrained(saved)


def test_a_wrong_folder_or_keyword_is_explained(backbone, saved, tmp_path):
    with pytest.raises(InputError, match="from_backbones"):
        EMDR2ForOpenQA.from_pretrained(backbone("t5"))
    with pytest.raises(InputError, match="no such folder"):
        EMDR2ForOpenQA.from_pretrained(tmp_path / "absent")
    with pytest.raises(InputError, match="Did you mean 'top_k'"):
        EMDR2ForOpenQA.from_pretrained(saved, topk=3)
    shutil.rmtree(saved / "index")
    assert EMDR2ForOpenQA.from_pretrained(saved).index is None


def test_adapters_and_bm25_can_be_added_to_a_saved_model(model, saved, tmp_path):
    adapted = EMDR2ForOpenQA.from_pretrained(saved, retriever_lora_rank=2, reader_lora_rank=2)
    adapted.save_pretrained(tmp_path / "adapted")
    for found in (adapted, EMDR2ForOpenQA.from_pretrained(tmp_path / "adapted", reader_lora_rank=2)):
        assert found.answer("Where?") == model.answer("Where?")
        assert {name.split(".")[0] for name in found.state_dict() if "lora_" in name} == {"retriever", "reader"}
    with pytest.raises(InputError, match="reader_lora_rank is 2 in the saved model"):
        EMDR2ForOpenQA.from_pretrained(tmp_path / "adapted", reader_lora_rank=4)
    assert EMDR2ForOpenQA.from_pretrained(saved, lexical="bm25").retriever.score_weights.tolist() == [5, 1]


def test_threads_can_load_at_once(saved, model):
    def load(delay):
        time.sleep(delay)
        return EMDR2ForOpenQA.from_pretrained(saved)

    with ThreadPoolExecutor(4) as threads:
        loaded = list(threads.map(load, [0, 0.01, 0.02, 0.04]))
    for other in [*loaded, load(0)]:
        torch.testing.assert_close(other.state_dict(), model.state_dict())
