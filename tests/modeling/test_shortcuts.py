"""Computing less: finished answers, the re-ranker's margin, and the size of a pass."""

import json
import warnings
from contextlib import nullcontext

import pytest
import torch

from emdr2_hf import EMDR2ForOpenQA
from emdr2_hf.training.memory import largest_pass, memory_needs
from tiny import ASKED, GOLD


def texts_seen(module):
    """For each later pass through a module, its number of texts and whether it builds a graph."""
    seen = []
    module.register_forward_hook(lambda _, inputs, __: seen.append((len(inputs[0]), torch.is_grad_enabled())))
    return seen


@pytest.mark.parametrize("reader", ["flan", "bart"])
def test_finished_answers_leave_the_batch_and_the_others_stay_the_same(make_model, reader):
    model = make_model(reader=reader)
    written = model.generate(**model.prepare(ASKED))[:, 1:]
    early = [token for token in written[:, :4].unique().tolist() if not (written == token).any(1).all()]
    options = {"eos_token_id": early[0]}  # some answers now end early
    rows = texts_seen(model.reader.seq2seq.lm_head)
    together = model.answer(ASKED, **options)
    assert min(count for count, _ in rows) < len(ASKED)
    for other in ([model.answer(q, **options) for q in ASKED], model.answer(ASKED, batch_size=2, **options)):
        assert [a.text for a in other] == [a.text for a in together]
        assert [a.score for a in other] == pytest.approx([a.score for a in together], abs=1e-3)


@pytest.mark.parametrize("close", [1, 4, 7])
def test_rerank_margin_is_a_rerank_top_k_for_each_question(make_model, close):
    model = make_model(reranker="cross", rerank_top_k=12)
    first = model.retrieve(ASKED[0], 12)
    stage = sorted((model.retriever.term_weights["dense"] * p.scores["dense"] for p in first), reverse=True)
    model.config.update({"rerank_top_k": 5, "rerank_margin": stage[0] - (stage[close - 1] + stage[close]) / 2})
    found = model.retrieve(ASKED[0], 8)
    count = min(max(close, 3), 5)
    assert sum("reranker" in passage.scores for passage in found) == count
    model.config.update({"rerank_top_k": count, "rerank_margin": None})
    assert found == model.retrieve(ASKED[0], 8)


def test_a_model_with_a_rerank_margin_fits_its_weights_and_trains(train, backbone, tmp_path):
    train(f"--reranker {backbone('cross')} --lexical bm25 --rerank-margin 1 --fit-weights 12 --pool-size 6")
    model = EMDR2ForOpenQA.from_pretrained(tmp_path / "run")
    assert model.config.rerank_margin == 1
    assert all(answer.relevance is not None for answer in model.answer(ASKED))


def test_passage_mass_leaves_training_exact(make_model):
    exact, hasty = make_model(), make_model(passage_mass=0.1)
    assert len(hasty.answer(ASKED[0]).passages) == 1
    torch.testing.assert_close(hasty.prepare(ASKED[:3], GOLD[:3]), exact.prepare(ASKED[:3], GOLD[:3]))


def test_a_model_that_was_saved_with_gradient_mass_opens_and_forgets_it(saved, model):
    config = json.loads((saved / "config.json").read_text())
    config["retriever"]["gradient_mass"] = config["reader"]["gradient_mass"] = 0.5
    (saved / "config.json").write_text(json.dumps(config))
    with warnings.catch_warnings(action="error", category=UserWarning):
        opened = EMDR2ForOpenQA.from_pretrained(saved)
    assert opened.answer(ASKED[0]) == model.answer(ASKED[0])
    opened.save_pretrained(saved)
    assert "gradient_mass" not in (saved / "config.json").read_text()


def test_a_gpus_pass_takes_the_most_questions_that_fit(train, monkeypatch):
    seen = []
    monkeypatch.setattr("emdr2_hf.training.trainer.within_memory", lambda *given: seen.extend(given) or nullcontext())
    train("--micro-batch-size 3 --max-steps 1")
    run = seen[0]
    needs = memory_needs(run, 1)
    for_three = sum(needs.values()) - needs["libraries"] - needs["weights"]
    run.args.micro_batch_size = None
    rooms = [0, for_three - 100, for_three + 100, 1e12]
    assert [largest_pass(run, 1, room) for room in rooms] == [1, 2, 3, 5]
