import pytest
import torch
from torch.nn import functional
from transformers import RagSequenceForGeneration, RagTokenForGeneration

from emdr2_hf import InputError, objectives
from plain import Plain, assert_same_gradients
from tiny import ASKED, GOLD, PASSAGES

GROUPS = [PASSAGES[0:4], PASSAGES[1:3], PASSAGES[2:7]]


def first_token_attention_logits(plain, question, passages):
    """From the queries and keys that stock T5 computes, per passage."""
    seen, hooks = [], []
    for block in plain.seq2seq.decoder.block:
        attention = block.layer[1].EncDecAttention
        hooks += [
            part.register_forward_hook(lambda _, __, out: seen.append(out[0])) for part in (attention.q, attention.k)
        ]
    evidence = plain.evidence(question, passages, plain.log_prior(question, passages))
    plain.seq2seq(**evidence, decoder_input_ids=torch.tensor([[0]]))
    for hook in hooks:
        hook.remove()
    logits = torch.stack(
        [(k @ q[0]) / plain.seq2seq.config.num_heads for q, k in zip(seen[::2], seen[1::2], strict=True)]
    )
    lengths = [plain.input_ids(question, passage).shape[1] for passage in passages]
    return torch.stack([part.mean() for part in logits.split(lengths, 1)])


def formula(name, plain, question, passages, answer):
    """A question's terms: one, or one for each answer token."""
    log_prior, alone = plain.log_prior(question, passages), plain.alone(question, passages, answer)
    if name == "uniform":
        return -log_prior.sum()[None]
    if name.startswith("rag"):
        alone = alone.sum(1, keepdim=True) if name == "rag_sequence" else alone
        return -(alone.double().exp() * log_prior.exp()[:, None]).sum(0).log().float()
    teacher = alone.mean(1) if name == "distillation" else first_token_attention_logits(plain, question, passages)
    return functional.kl_div(log_prior, teacher.detach().softmax(0), reduction="sum")[None]


@pytest.mark.parametrize("settings", [{}, {"low_memory": True}, {"fast_path": False}])
@pytest.mark.parametrize("name", ["distillation", "uniform", "attention", "rag_sequence", "rag_token"])
def test_loss_and_gradients_follow_the_formula(make_model, backbone, name, settings):
    model, plain = make_model(passages=None, objective=name, **settings), Plain(backbone("minilm"), backbone("flan"))
    output = model(**model.prepare(ASKED[:3], GOLD[:3], passages=GROUPS))
    expected = torch.cat([formula(name, plain, *example) for example in zip(ASKED, GROUPS, GOLD, strict=False)]).mean()
    torch.testing.assert_close(output.retriever_loss, expected, rtol=1e-4, atol=1e-5)
    output.retriever_loss.backward(), expected.backward()
    assert_same_gradients(model.retriever.question_tower, plain.question_tower)
    if name.startswith("rag"):
        assert output.reader_loss == 0
        assert_same_gradients(model.reader.seq2seq, plain.seq2seq)
    else:
        assert output.reader_loss > 0
        assert all(parameter.grad is None for parameter in model.reader.parameters())


@pytest.mark.parametrize(
    ("name", "kind"), [("rag_sequence", RagSequenceForGeneration), ("rag_token", RagTokenForGeneration)]
)
def test_rag_losses_equal_transformers_own(make_model, backbone, name, kind):
    model, plain = make_model(passages=None, objective=name), Plain(backbone("minilm"), backbone("flan"))
    batch = model.prepare(ASKED[0], GOLD[0], passages=GROUPS[0])
    plain.seq2seq.config.bos_token_id = None  # RAG reads it, and T5 has none
    rag = kind(question_encoder=plain.question_tower, generator=plain.seq2seq).eval()
    theirs = rag(
        context_input_ids=batch["input_ids"][0],
        context_attention_mask=batch["attention_mask"][0],
        doc_scores=plain.log_prior(ASKED[0], GROUPS[0])[None],
        labels=functional.pad(batch["labels"], (1, 0)),  # RAG's labels begin with the start token
        n_docs=4,
    ).loss
    tokens = batch["labels"].shape[1] if name == "rag_token" else 1
    torch.testing.assert_close(model(**batch).loss * tokens, theirs.sum(), rtol=1e-4, atol=1e-4)


def test_an_objective_gets_only_what_it_declares(make_model, monkeypatch):
    monkeypatch.setattr(objectives, "_entries", dict(objectives._entries))
    objectives.register("greedy", needs=["fused_loss"])(lambda batch: batch.token_log_probs.sum())
    model = make_model(objective="greedy")
    with pytest.raises(InputError, match="'passage_likelihoods' in needs"):
        model(**model.prepare(ASKED[0], GOLD[0]))
