"""Precision, and what can be checked of other devices without having them."""

import sys

import pytest
import torch
from torch.nn import functional

from emdr2_hf import EMDR2ForOpenQA, InputError
from emdr2_hf.backbones.dropout import attention
from emdr2_hf.core.devices import pick_device, pick_precision
from tiny import ASKED, GOLD, PASSAGES


@pytest.mark.parametrize(
    ("allowed", "features", "expected"),
    [
        ("AVX512", {"avx512_bf16": True}, "bf16"),
        ("AVX512", {"amx_bf16": True}, "bf16"),
        ("AVX512", {}, "fp32"),
        ("AVX2", {"avx512_bf16": True}, "fp32"),
    ],
)
def test_auto_takes_bf16_only_on_a_cpu_that_has_it(monkeypatch, allowed, features, expected):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: allowed)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    assert pick_precision(torch.device("cpu")) == expected


def test_an_unknown_or_absent_device_is_refused():
    with pytest.raises(InputError, match="Unknown device"):
        pick_device("gpu")
    with pytest.raises(InputError, match="not available"):
        pick_device("cuda:99")


def computed_in(model, call):
    kinds = set()
    hooks = [
        m.register_forward_hook(lambda _, __, out: kinds.add(out.dtype))
        for m in model.modules()
        if type(m) is torch.nn.Linear
    ]
    call(model)
    for hook in hooks:
        hook.remove()
    return kinds


@pytest.mark.parametrize(
    "call",
    [
        lambda m: m.index_passages(PASSAGES),
        lambda m: m.answer(ASKED[0]),
        lambda m: m(**m.prepare(ASKED[0], GOLD[0])),
        lambda m: m.generate(**m.prepare(ASKED[0])),
        lambda m: m.reader(**m.reader.prepare(ASKED[0], PASSAGES[:2], GOLD[0])),
    ],
)
def test_the_setting_reaches_every_call_and_unset_leaves_it_to_the_caller(model, call):
    found = []
    for precision, outer in ((None, False), (None, True), ("bf16", False), ("fp32", True)):
        model.config.precision = precision
        with torch.autocast("cpu", enabled=outer):
            found += computed_in(model, call)
    assert found == [torch.float32, torch.bfloat16, torch.bfloat16, torch.float32]


def test_scores_stay_fp32_and_the_setting_is_saved(make_model, tmp_path):
    make_model(precision="bf16").save_pretrained(tmp_path)
    model = EMDR2ForOpenQA.from_pretrained(tmp_path)
    output = model(**model.prepare(ASKED[:2], GOLD[:2]))
    assert output.logits.dtype == torch.bfloat16
    assert {t.dtype for t in (output.loss, output.retrieval_log_probs, model.retriever.embed_questions("Why?"))} == {
        torch.float32
    }


def test_a_commands_precision_overrides_the_models_and_is_not_saved(make_model, emdr2, files, tmp_path):
    make_model(precision="bf16").save_pretrained(tmp_path / "half")
    printed = [
        emdr2("ask", tmp_path / "half", "Why?", "--json", *flags).out
        for flags in ([], ["--precision=bf16"], ["--precision=fp32"])
    ]
    assert printed[0] == printed[1] != printed[2]
    flags = ["--passages", files["passages"], "--output-dir", tmp_path / "new", "--precision=fp16"]
    assert "overflows" in emdr2("index", "--model", tmp_path / "half", *flags).err
    assert EMDR2ForOpenQA.from_pretrained(tmp_path / "new").config.precision == "bf16"


@pytest.mark.parametrize("settings", [{}, {"fast_path": False}, {"objective": "attention"}, {"neighbor_padding": True}])
def test_every_weight_gets_a_gradient_inside_one_autocast_block(make_model, settings):
    """Retrieval and the single-passage likelihoods come first, without gradients."""
    model = make_model(**settings)
    with torch.autocast("cpu"):
        model.answer(ASKED[0])
        loss = model(**model.prepare(ASKED[:2], GOLD[:2])).loss
    loss.backward()
    assert [name for name, weight in model.named_parameters() if weight.grad is None] == []


@pytest.mark.parametrize("settings", [{}, {"fast_path": False}, {"reader": "bart"}])
def test_no_fused_attention_gets_dropout_as_apples_gpus_require(make_model, settings):
    """The CPU takes the same path."""
    model = make_model(**settings).train()
    with torch.profiler.profile() as profile:
        model(**model.prepare(ASKED[0], GOLD[1]))
        functional.scaled_dot_product_attention(*torch.ones(3, 1, 1, 2, 2), dropout_p=0.1)
    fused = [event for event in profile.events() if event.name == "aten::_scaled_dot_product_attention_math"]
    assert len(fused) == 1


def test_written_out_attention_keeps_causality_and_grouped_heads():
    torch.manual_seed(0)
    query, (key, value) = torch.randn(1, 4, 3, 8), torch.randn(2, 1, 2, 3, 8)
    options = {"is_causal": True, "enable_gqa": True}
    found = attention(query, key, value, dropout_p=1e-9, **options)
    torch.testing.assert_close(found, functional.scaled_dot_product_attention(query, key, value, **options))


def test_cudnns_attention_is_off_in_our_passes_alone(make_model):
    model, seen = make_model(low_memory=True), []
    for part in (model.retriever.passage_tower, model.reader.seq2seq.encoder.block[0].layer[0].SelfAttention.q):
        part.register_forward_pre_hook(lambda *_: seen.append(torch.backends.cuda.cudnn_sdp_enabled()))
    model(**model.prepare(ASKED[0], GOLD[0])).loss.backward()
    assert set(seen) == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_on_a_mac_exact_search_needs_no_faiss(make_model, monkeypatch):
    expected, model = make_model().retrieve(ASKED), make_model()
    monkeypatch.setattr(sys, "platform", "darwin")
    assert model.retrieve(ASKED) == expected
    assert "faiss_index" not in vars(model.index.store)
