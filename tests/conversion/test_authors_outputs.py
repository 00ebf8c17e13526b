"""Converted checkpoints against the outputs of the authors' own code."""

import json

import pytest
import torch

from emdr2_hf import convert_emdr2


@pytest.fixture(scope="module")
def folder(real_data):
    return real_data / "original-checkpoint"


@pytest.fixture(scope="module")
def expected(folder):
    return json.loads((folder / "expected.json").read_text("utf-8"))


@pytest.fixture(params=["full", "version0", "reader retriever", "reader retriever-weights-only"])
def model(request, folder, expected):
    model = convert_emdr2([folder / name for name in request.param.split()], folder / "vocab.txt", heads=2)
    model.config.retriever_max_length = expected["settings"]["tower_length"]
    with pytest.warns(UserWarning, match="text is lost"):
        model.index_passages([{k: p[k] for k in ("id", "title", "text")} for p in expected["passages"]], split="never")
    return model


def column(rows, name):
    return [row[name] for row in rows]


def unpadded(ids):
    ids = ids.tolist() if isinstance(ids, torch.Tensor) else ids
    return list(map(unpadded, ids)) if isinstance(ids[0], list) else [n for n in ids if n > 0]


def assert_close(ours, theirs):
    torch.testing.assert_close(torch.as_tensor(ours), torch.tensor(theirs), rtol=0, atol=1e-4)


def test_retrieval(model, expected):
    passages, rows = expected["passages"], expected["questions"]
    given, asked = [{k: p[k] for k in ("title", "text")} for p in passages], column(rows, "question")
    tokens = model.retriever.prepare(asked, given)
    assert unpadded(tokens["question_input_ids"]) == unpadded(column(rows, "input_ids"))
    assert unpadded(tokens["passage_input_ids"][0]) == unpadded(column(passages, "input_ids"))
    assert_close(model.retriever.embed_passages(given), column(passages, "embedding"))
    assert_close(model.retriever.embed_questions(asked), column(rows, "embedding"))
    found = model.retrieve(asked)
    assert [[int(hit.id) for hit in hits] for hits in found] == column(rows, "retrieved_ids")
    assert_close([[hit.score for hit in hits] for hits in found], column(rows, "dot_products"))


def test_reading_and_losses(model, expected):
    rows = expected["questions"]
    batch = model.prepare(column(rows, "question"), column(rows, "answer"))
    for ours, theirs in (("input_ids", "fused_input_ids"), ("single_input_ids", "single_input_ids"), ("labels",) * 2):
        assert unpadded(batch[ours]) == unpadded(column(rows, theirs))
    output = model(**batch)
    assert_close(output.retrieval_log_probs, column(rows, "retrieval_log_probs"))
    for logits, theirs in zip(output.logits, column(rows, "fused_logits"), strict=True):
        assert_close(logits[: len(theirs)], theirs)
    assert_close(output.reader_loss, expected["reader_loss"])
    assert_close(output.retriever_loss, expected["retriever_loss"])
    written = model.generate(**model.prepare(column(rows, "question")))
    assert unpadded(written) == [[200, *ids, 201] for ids in column(rows, "greedy_ids")]
    assert [answer.text for answer in model.answer(column(rows, "question"))] == column(rows, "greedy_text")
    model.config.objective = "distillation"
    assert_close(model(**batch).retriever_loss, expected["retriever_loss_kl_variant"])


def test_neighbours(model, expected):
    assert len(expected["neighbour_cases"]) == 24
    for case in expected["neighbour_cases"]:
        model.config.reader_max_length = case["reader_length"]
        question = expected["questions"][case["question_index"]]["question"]
        batch = model.prepare(question, where={"id": str(case["passage_id"])})
        assert unpadded(batch["input_ids"][0, 0]) == unpadded(case["input_ids"]), case
