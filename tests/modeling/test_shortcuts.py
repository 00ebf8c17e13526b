"""Computing less: the three shortcuts, frozen parts' memory, finished answers, and the size of a pass."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch

from emdr2_hf import EMDR2ForOpenQA, InputError, Passage
from emdr2_hf.modeling.fast import selective
from emdr2_hf.modeling.fast.encoding import remembering
from emdr2_hf.modeling.fast.texts import Texts
from emdr2_hf.training import memory
from plain import assert_same_gradients
from runs import assert_same_run
from tiny import ASKED, GOLD, PASSAGES

ALMOST_ALL = 1 - 1e-9


def step(model, top_k=(6, 2, 9)):
    torch.manual_seed(0)
    loss = model(**model.prepare(ASKED[: len(top_k)], GOLD[: len(top_k)], top_k=list(top_k))).loss
    loss.backward()
    return loss.detach()


def texts_seen(module):
    """For each later pass through a module, its number of texts and whether it builds a graph."""
    seen = []
    module.register_forward_hook(lambda _, inputs, __: seen.append((len(inputs[0]), torch.is_grad_enabled())))
    return seen


@pytest.mark.parametrize(
    "settings",
    [{}, {"reader": "bart", "retriever": "bert"}, {"reranker": "cross", "low_memory": True, "objective": "rag_token"}],
    ids=str,
)
def test_with_all_of_the_mass_the_gradient_is_exact(make_model, settings):
    exact, chosen = make_model(**settings), make_model(gradient_mass=ALMOST_ALL, **settings)
    torch.testing.assert_close(step(chosen), step(exact))
    assert_same_gradients(chosen, exact)


@pytest.mark.parametrize("mass", [0.3, 0.8])
def test_the_gradient_is_that_of_the_passages_which_hold_the_mass(make_model, mass):
    """The reference hides the other passages' gradients from the stock encoder, one passage at a time."""
    chosen, exact = make_model(gradient_mass=mass), make_model()
    batch = exact.reader.prepare(ASKED[0], PASSAGES[:8], GOLD[0])
    stock = exact.reader.seq2seq
    rows = zip(batch["input_ids"][0], batch["attention_mask"][0].bool(), strict=True)
    states = [stock.encoder(ids[mask][None]).last_hidden_state for ids, mask in rows]
    leaves = [s.detach().requires_grad_() for s in states]
    expected = stock(encoder_outputs=(torch.cat(leaves, 1),), labels=batch["labels"]).loss
    expected.backward()
    left, kept = mass * sum(leaf.grad.norm() for leaf in leaves), 0
    for state, leaf in sorted(zip(states, leaves, strict=True), key=lambda pair: -pair[1].grad.norm()):
        if left > 0:
            state.backward(leaf.grad)
            left, kept = left - leaf.grad.norm(), kept + 1

    seen = texts_seen(chosen.reader.seq2seq.encoder.block[0].layer[0].SelfAttention.q)
    (loss := chosen.reader(**batch).loss).backward()
    torch.testing.assert_close(loss, expected)
    assert_same_gradients(chosen.reader, exact.reader)
    assert sum(count for count, graph in seen if graph) == kept < 8


@pytest.mark.parametrize("settings", [{}, {"reader": "bart", "low_memory": True}], ids=str)
def test_kept_passages_get_their_dropout_again(make_model, monkeypatch, settings):
    monkeypatch.setattr(Texts, "chunks", lambda self, wanted=True: [[n] for n in np.flatnonzero(self.lengths * wanted)])
    exact, chosen = (make_model(gradient_mass=mass, **settings).train() for mass in (1.0, ALMOST_ALL))
    torch.testing.assert_close(step(chosen), step(exact))
    assert_same_gradients(chosen, exact)


def test_a_questions_gradient_does_not_depend_on_its_batch_or_its_processes(train, tmp_path):
    for size in (1, 5):
        train(f"--gradient-mass 0.6 --passage-mass 0.9 --top-k 6 --no-dropout --micro-batch-size {size}", f"run{size}")
    assert_same_run(tmp_path / "run1", tmp_path / "run5")


def test_gradient_mass_reaches_every_weight_under_autocast(make_model):
    model = make_model(gradient_mass=0.5, precision="bf16", reranker="cross")
    step(model)
    assert all(p.grad is not None and p.grad.isfinite().all() for p in model.parameters())


def test_a_gradient_that_is_zero_or_not_finite_is_not_hidden():
    norms = np.array([[1.0, 6.0, 3.0], [0.0, 0.0, 0.0], [1.0, np.nan, 5.0], [1.0, np.inf, 5.0]])
    with np.errstate(invalid="ignore"):
        assert selective.factors(norms, 0.8).tolist() == [[0, 1, 1], [1, 1, 1], [1, 1, 1], [1, 1, 1]]


@pytest.mark.parametrize("value", [0, 1.5, "most"])
def test_gradient_mass_is_a_share(model, value):
    with pytest.raises(InputError, match="gradient_mass"):
        model.config.gradient_mass = value


@pytest.mark.parametrize(("mass", "read"), [(1.0, 5), (0.85, 3), (0.1, 2)])
def test_passage_mass_trains_on_the_passages_that_hold_it_and_on_at_least_two(make_model, mass, read):
    model, shares = make_model(passage_mass=mass, retriever_temperature=1.0), [0.5, 0.3, 0.1, 0.06, 0.04]
    given = [Passage(id=p["id"], title=p["title"], text=p["text"], score=np.log(s)) for p, s in zip(PASSAGES, shares)]  # noqa: B905
    found = model.prepare(ASKED[0], GOLD[0], passages=given)
    model.config.passage_mass = 1.0
    torch.testing.assert_close(found, model.prepare(ASKED[0], GOLD[0], passages=given[:read]))


@pytest.mark.parametrize("pool_size", [0, 8])
def test_passage_mass_is_a_top_k_for_each_question(make_model, pool_size):
    model = make_model(top_k=6, passage_mass=0.7, pool_size=pool_size)
    depths = [max(2, len(answer.passages)) for answer in model.answer(ASKED)]
    found = model.prepare(ASKED, GOLD)
    model.config.passage_mass = 1.0
    torch.testing.assert_close(found, model.prepare(ASKED, GOLD, top_k=depths))
    assert min(depths) < 6


@pytest.mark.parametrize(("room", "again"), [(1e9, 3), (0, 12)])
def test_a_frozen_part_encodes_a_pair_once_while_there_is_room(make_model, room, again):
    model = make_model(reranker="cross")
    expected = model.retriever.rerank(ASKED[0], PASSAGES)
    seen = texts_seen(model.retriever.reranker.classifier)
    with remembering(model.retriever.reranker, room):
        model.retriever.rerank(ASKED[0], PASSAGES[2:11])
        torch.testing.assert_close(model.retriever.rerank(ASKED[0], PASSAGES), expected, atol=1e-4, rtol=1e-4)
    assert sum(count for count, _ in seen) == 9 + again


def test_later_epochs_do_not_run_frozen_encoders_again(train, backbone, tmp_path, monkeypatch):
    counts, run = [], Texts.run

    def counting(self, chunks, *more):
        counts[-1] += sum(map(len, chunks)) * (self.per_token or hasattr(self.module, "classifier"))
        return run(self, chunks, *more)

    monkeypatch.setattr(Texts, "run", counting)
    flags = f"--reranker {backbone('cross')} --freeze reader reranker --top-k 12 --batch-size 100 --no-dropout"
    for name, steps in (("once", 1), ("thrice", 3), ("forgetful", 3)):
        counts.append(0)
        monkeypatch.setattr("emdr2_hf.training.frozen._MOST_BYTES", 0 if name == "forgetful" else 1e9)
        train(f"{flags} --max-steps {steps}", name)
    assert 0 < counts[0] == counts[1] < counts[2] / 2
    assert_same_run(tmp_path / "thrice", tmp_path / "forgetful")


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


def test_a_gpus_pass_takes_the_most_questions_that_fit(train, monkeypatch):
    seen = []
    monkeypatch.setattr("emdr2_hf.training.run.within_memory", lambda *given: seen.extend(given) or nullcontext())
    train("--micro-batch-size 3 --max-steps 1")
    inputs, corpus = seen[:2]
    needs = memory.memory_needs(inputs, corpus, 1)
    for_three = sum(needs.values()) - needs["libraries"] - needs["weights"]
    inputs.args.micro_batch_size = None
    rooms = [0, for_three - 100, for_three + 100, 1e12]
    assert [memory.largest_pass(inputs, corpus, 1, room) for room in rooms] == [1, 2, 3, 5]
