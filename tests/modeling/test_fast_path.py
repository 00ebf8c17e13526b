from collections import Counter

import pytest
import torch
from torch.nn import functional

from emdr2_hf.backbones import chunks
from emdr2_hf.backbones.dropout import attention, dropout
from emdr2_hf.processing.tokens import TextEncoder
from emdr2_hf.readers import engines
from plain import assert_same_gradients
from tiny import ASKED, GOLD, PASSAGES


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CPU_BUDGET", chunks.Budget(2000, 0.88, 2000))


def step(model, answers=GOLD[:3]):
    torch.manual_seed(0)
    loss = model(**model.prepare(ASKED[:3], answers, top_k=[6, 2, 9])).loss
    loss.backward()
    return loss.detach()


@pytest.mark.parametrize("name", ["t5", "flan", "mt5"])
@pytest.mark.parametrize("answer", ["corn", "in the wood in the barn in the yard"])  # both orders of cross-attention
def test_the_fast_path_trains_as_the_stock_one(make_model, small_chunks, name, answer):
    fast, stock = (make_model(reader=name, fast_path=fast) for fast in (True, False))
    torch.testing.assert_close(step(fast, [answer] * 3), step(stock, [answer] * 3))
    assert_same_gradients(fast, stock)


@pytest.mark.parametrize("settings", [{}, {"fast_path": False}, {"reader": "bart"}])
def test_low_memory_recomputes_with_the_same_dropout(make_model, small_chunks, settings):
    low, usual = (make_model(low_memory=low, **settings).train() for low in (True, False))
    loss = step(low)
    assert loss == step(usual)
    assert_same_gradients(low, usual)
    assert abs(loss - step(usual.eval())) > 0.01


def test_with_low_memory_a_passage_adds_only_its_states_to_what_is_kept(make_model):
    def kept(count, low_memory):
        model = make_model(passages=None, low_memory=low_memory)
        batch, storages = model.prepare(ASKED[0], GOLD[1], passages=[PASSAGES[0]] * count), {}

        def note(tensor):
            if tensor.is_floating_point():
                storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            model(**batch)
        return torch.tensor([sum(s.nbytes() for s in storages.values()), 4 * 24 * batch["attention_mask"].sum()])

    added, states = kept(40, True) - kept(20, True)
    assert states <= added < 1.2 * states
    assert (kept(40, False) - kept(20, False))[0] > 10 * added


def test_short_answers_need_no_keys_or_values_of_the_evidence(model):
    calls = []
    for block in model.reader.seq2seq.decoder.block:
        for linear in (block.layer[1].EncDecAttention.k, block.layer[1].EncDecAttention.v):
            linear.register_forward_hook(lambda *_: calls.append(1))
    step(model, ["corn"] * 3)
    model.answer(ASKED[:2])
    model.answer(ASKED[:2], num_beams=3)
    assert not calls
    model.config.fast_path = False
    model.answer(ASKED[0])
    assert calls


def test_logits_of_all_passages_are_never_held_at_once(model, small_chunks):
    sizes = []
    model.reader.seq2seq.lm_head.register_forward_hook(lambda _, __, logits: sizes.append(logits.numel()))
    model(**model.prepare(ASKED[0], GOLD[0], top_k=12))
    assert max(sizes) <= 2000 < sum(sizes)


@pytest.mark.parametrize("template", ["{question} {title} {text}", "{title} {text} {question}"])
def test_no_text_is_tokenised_twice(make_model, monkeypatch, template):
    rows = [row | {"doc_id": "one"} for row in PASSAGES]
    model, seen, call = (
        make_model(passages=rows, reader_template=template, neighbor_padding=True),
        [],
        TextEncoder.__call__,
    )

    def counting(self, *columns, **options):
        seen.extend((self, text) for column in columns or [options["text_target"]] for text in column if text)
        return call(self, *columns, **options)

    monkeypatch.setattr(TextEncoder, "__call__", counting)
    model.prepare(ASKED[0], GOLD[0], top_k=12)
    model.prepare(ASKED[1], GOLD[1], top_k=12)
    model.answer(ASKED[2], passages=PASSAGES)
    assert any(ASKED[1] in text for _, text in seen) and any(GOLD[1] == text for _, text in seen)
    assert max(Counter(seen).values()) == 1


@pytest.mark.parametrize(
    ("kernel", "formula", "second"),
    [
        (engines.gated_gelu, lambda a, b: functional.gelu(a, approximate="tanh") * b, (3, 5, 8)),
        (lambda a, b: engines.rms_norm(a, b, 1e-6), lambda a, b: functional.rms_norm(a, (8,), b, 1e-6), (8,)),
    ],
)
def test_kernels_equal_torchs_operators(kernel, formula, second):
    torch.manual_seed(0)
    inputs = [(4 * torch.randn(shape)).requires_grad_() for shape in ((3, 5, 8), second)]
    upstream = torch.randn(3, 5, 8)
    found, expected = ([out := f(*inputs), *torch.autograd.grad(out, inputs, upstream)] for f in (kernel, formula))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("rows", "length"), [(1, 40), (1, 41), (2, 40)])
def test_products_in_parts_equal_whole_ones(rows, length):
    torch.manual_seed(0)
    few, many = (torch.randn(rows, count, 5, requires_grad=True) for count in (3, length))
    parts = engines.weighted_sums(engines.inner_products(few, many).tanh(), many)
    whole = (few @ many.mT).tanh() @ many
    found, expected = ([out, *torch.autograd.grad(out.square().sum(), (few, many))] for out in (parts, whole))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-3)


def test_attention_with_cheap_dropout_has_the_gradients_of_its_formula():
    torch.manual_seed(0)
    inputs = query, key, value, bias = [torch.randn(2, 3, 4, 4, requires_grad=True) for _ in range(4)]

    def results(compute):
        torch.manual_seed(1)
        return [out := compute(), *torch.autograd.grad(out.square().sum(), inputs)]

    found = results(lambda: attention(query, key, value, bias, 0.3))
    expected = results(lambda: dropout((query @ key.mT / 2 + bias).softmax(-1), 0.3) @ value)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_cheap_dropout_has_the_rate_scale_and_gradient_of_dropout():
    torch.manual_seed(0)
    ones = torch.ones(400_000, requires_grad=True)
    first, second = dropout(ones, 0.1), dropout(ones, 0.1)
    assert (first == 0).float().mean() == pytest.approx(0.1, abs=0.002)
    assert ((first == 0) & (second == 0)).float().mean() == pytest.approx(0.01, abs=0.001)
    assert first.max().item() == pytest.approx(1 / 0.9, rel=1e-4)
    assert torch.equal(torch.autograd.grad(first.sum(), ones)[0], first)


def test_attention_with_cheap_dropout_averages_to_torchs():
    torch.manual_seed(0)
    query, key, value = torch.randn(3, 1, 2, 4, 8)
    mask = torch.tensor([True, True, True, False]).expand(4, 4)
    drawn = attention(query.expand(20_000, -1, -1, -1), key, value, mask, 0.2)
    expected = functional.scaled_dot_product_attention(query, key, value, mask)
    torch.testing.assert_close(drawn.mean(0, keepdim=True), expected, atol=0.03, rtol=0)
