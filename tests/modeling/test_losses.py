import pytest
import torch
from transformers import AutoModelForSeq2SeqLM

from emdr2_hf import InputError
from plain import Plain, assert_same_gradients, gradients
from tiny import ASKED, GOLD, PASSAGES

GROUPS = [PASSAGES[0:4], PASSAGES[1:3], PASSAGES[2:9]]


def losses(output):
    return torch.stack([output.reader_loss, output.retriever_loss]).detach()


@pytest.mark.parametrize("objective", ["emdr2", "emdr2_token"])
@pytest.mark.parametrize(
    ("retriever", "reader", "settings"),
    [
        ("minilm", "flan", {}),
        ("minilm", "flan", {"low_memory": True}),
        ("minilm", "flan", {"fast_path": False, "prior_weight": 0.5}),
        ("bert", "t5", {"prior_weight": 0.0}),
        ("bert", "mt5", {}),
        ("minilm", "bart", {"prior_weight": 0.0, "low_memory": True}),
    ],
)
def test_losses_and_gradients_equal_a_plain_loop(make_model, backbone, retriever, reader, settings, objective):
    model = make_model(retriever, reader, None, objective=objective, max_answer_length=32, **settings)
    plain = Plain(backbone(retriever), backbone(reader), retriever == "minilm", model.config.prior_weight)
    output = model(**model.prepare(ASKED[:3], GOLD[:3], passages=GROUPS))
    expected = plain.losses(ASKED[:3], GROUPS, GOLD[:3], objective)
    torch.testing.assert_close(losses(output), torch.stack(expected).detach(), rtol=1e-5, atol=1e-4)
    output.loss.backward()
    sum(expected).backward()
    assert_same_gradients(model.reader.seq2seq, plain.seq2seq)
    assert_same_gradients(model.retriever.question_tower, plain.question_tower)
    assert_same_gradients(model.retriever.passage_tower, plain.passage_tower)


@pytest.mark.parametrize(("trained", "untouched"), [("retriever", "reader"), ("reader", "retriever")])
def test_each_loss_trains_its_own_part_alone(model, trained, untouched):
    model(**model.prepare(ASKED[:2], GOLD[:2]))[f"{trained}_loss"].backward()
    part = getattr(model, trained)
    assert gradients(part).keys() == dict(part.named_parameters()).keys()
    assert not gradients(getattr(model, untouched))


@pytest.mark.parametrize("reader", ["t5", "flan", "mt5", "bart"])
def test_with_one_passage_the_logits_are_the_plain_models(make_model, backbone, reader):
    model = make_model(reader=reader)
    batch = model.prepare(ASKED[:3], GOLD[:3], top_k=1)
    inputs = {name: batch[name][:, 0] for name in ("input_ids", "attention_mask")}
    expected = AutoModelForSeq2SeqLM.from_pretrained(backbone(reader))(**inputs, labels=batch["labels"])
    output = model(**batch)
    torch.testing.assert_close(output.logits, expected.logits, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(output.reader_loss, expected.loss)


@pytest.mark.parametrize("reader", ["flan", "bart"])
class TestInvariance:
    def test_padding(self, make_model, reader):
        model = make_model("bert", reader, None)
        batch = model.prepare(ASKED[:3], GOLD[:3], passages=GROUPS)
        fill = {name: -100 if name == "labels" else 7 if "input_ids" in name else 0 for name in batch}
        padded = {name: torch.nn.functional.pad(tensor, (0, 5), value=fill[name]) for name, tensor in batch.items()}
        torch.testing.assert_close(losses(model(**padded)), losses(model(**batch)))

    def test_passage_order(self, make_model, reader):
        model = make_model("bert", reader, None)
        orders = (GROUPS, [group[::-1] for group in GROUPS])
        first, second = (model(**model.prepare(ASKED[:3], GOLD[:3], passages=groups)) for groups in orders)
        torch.testing.assert_close(losses(first), losses(second))

    def test_batch_mates(self, make_model, reader):
        model = make_model("bert", reader, None)
        batch = model.prepare(ASKED[:3], GOLD[:3], passages=GROUPS)
        sizes = {"num_questions": 3, "num_answer_tokens": int((batch["labels"] != -100).sum())}
        alone = [model(**model.prepare(ASKED[n], GOLD[n], passages=GROUPS[n]), **sizes) for n in range(3)]
        torch.testing.assert_close(sum(map(losses, alone)), losses(model(**batch)))


def test_the_prior_steers_a_reader_on_the_stock_path(make_model):
    reader = make_model(reader="bart", passages=None).reader
    both, first = (reader.prepare(ASKED[0], PASSAGES[:count], GOLD[0]) for count in (2, 1))
    steered = reader(**both, passage_log_probs=torch.tensor([[0.0, -1e4]]))
    torch.testing.assert_close(steered.logits, reader(**first).logits, rtol=1e-4, atol=1e-4)
    assert not torch.allclose(reader(**both).logits, steered.logits, atol=1e-2)


def test_each_passage_is_encoded_once_and_padded_little(make_model):
    model = make_model(passages=None)
    passages = [{"text": "It is so. " * (2 + 3 * (n % 40))} for n in range(120)]
    batch = model.prepare(ASKED[0], GOLD[0], passages=passages)
    shapes = []
    layer = model.reader.seq2seq.encoder.block[0].layer[0].SelfAttention.q
    layer.register_forward_hook(lambda _, inputs, __: shapes.append(inputs[0].shape))
    model(**batch)
    assert sum(shape[0] for shape in shapes) == len(passages)
    assert sum(shape[0] * shape[1] for shape in shapes) < 1.3 * batch["attention_mask"].sum()


def test_bf16_autocast_keeps_the_losses_in_fp32(model):
    batch = model.prepare(ASKED[:2], GOLD[:2])
    with torch.autocast("cpu", dtype=torch.bfloat16):
        output = model(**batch)
    output.loss.backward()
    assert output.loss.dtype == output.retrieval_log_probs.dtype == torch.float32
    torch.testing.assert_close(losses(output), losses(model(**batch)), rtol=0.05, atol=0)


def test_left_padding_is_refused(model):
    batch = model.prepare(ASKED[:2], GOLD[:2])
    with pytest.raises(InputError, match="on the right"):
        model(**batch | {"attention_mask": batch["attention_mask"].flip(-1)})
