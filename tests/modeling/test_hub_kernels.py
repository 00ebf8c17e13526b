"""transformers' kernels from the Hub stay off. It applies them only on a GPU, so these tests watch it ask for them."""

import json
import shutil

import pytest
import torch
import transformers

from emdr2_hf import EMDR2FiDReader, EMDR2ForOpenQA, EMDR2Retriever, InputError, span_taggers
from tiny import ASKED, token_classifier

KERNEL = "kernels-community/flash-attn2"


@pytest.fixture
def kernelized(monkeypatch):
    """The models whose layers transformers has set out to replace."""
    found = []
    monkeypatch.setattr("transformers.modeling_utils.kernelize", lambda model, *_, **__: found.append(type(model)))
    return found


@pytest.mark.skipif(not transformers.utils.is_kernels_available(), reason="this transformers comes without kernels")
def test_the_watch_sees_a_stock_model_ask(backbone, kernelized):
    transformers.AutoModel.from_pretrained(backbone("bert"), use_kernels=True)
    assert kernelized == [transformers.BertModel]


def test_no_model_that_is_assembled_loaded_or_named_asks(make_model, backbone, emdr2, tmp_path, kernelized):
    folder = tmp_path / "saved"
    model = make_model(reranker="cross", span_reader="span", max_answer_length=2)
    model.train().eval().save_pretrained(folder)
    for kind in (EMDR2ForOpenQA, EMDR2Retriever, EMDR2FiDReader, transformers.AutoModel):
        kind.from_pretrained(folder).train().eval()
    transformers.pipeline("open-qa", str(folder))
    for reader in ("chat", "span"):
        model.answer(ASKED[0], reader=backbone(reader))
    emdr2("export", folder, "--output-dir", tmp_path / "exported")
    assert kernelized == []


def test_no_model_of_a_run_asks(train, backbone, kernelized):
    train(f"--teacher {backbone('chat')} --async-refresh --max-steps 3")
    assert kernelized == []


def test_the_tagger_does_not_ask(tmp_path, kernelized):
    span_taggers.get("ner")(token_classifier(tmp_path), torch.device("cpu"))
    assert kernelized == []


@pytest.mark.parametrize(
    "keywords",
    [
        {"use_kernels": True},
        {"kernel_config": object()},
        {"attn_implementation": KERNEL},
        {"attn_implementation": {"reader": "flash_attention_2"}},
        {"experts_implementation": "sonicmoe"},
    ],
    ids=lambda keywords: next(iter(keywords)),
)
def test_a_request_for_kernels_is_refused(make_model, saved, keywords):
    for load in (EMDR2ForOpenQA.from_pretrained, transformers.AutoModel.from_pretrained):
        with pytest.raises(InputError, match="no kernels from the Hub"):
            load(saved, **keywords)
    with pytest.raises(InputError, match="no kernels from the Hub"):
        make_model(**keywords)


def test_they_can_be_declined_but_not_turned_on_later(make_model, saved):
    for model in (make_model(use_kernels=False), EMDR2ForOpenQA.from_pretrained(saved, use_kernels=False)):
        with pytest.raises(InputError, match="no kernels from the Hub"):
            model.use_kernels = True


def name_attention(path, attention):
    path.write_text(json.dumps(json.loads(path.read_text()) | {"attn_implementation": attention}))


@pytest.mark.parametrize(("named", "used"), [(KERNEL, "sdpa"), ("flash_attention_2", "sdpa"), ("eager", "eager")])
def test_a_kernel_in_a_backbones_config_gives_way_to_torchs_attention(backbone, tmp_path, named, used):
    folder = shutil.copytree(backbone("chat"), tmp_path / "chat")
    name_attention(folder / "config.json", named)
    assert EMDR2FiDReader.from_backbones(folder).seq2seq.config._attn_implementation == used


def test_a_saved_model_that_names_a_kernel_is_refused(saved):
    name_attention(saved / "config.json", {"reader": "flash_attention_2"})
    with pytest.raises(InputError, match="no kernels from the Hub"):
        EMDR2ForOpenQA.from_pretrained(saved)
