"""Scorers, the re-ranker and pools, against plain computations."""

import json
import math
from collections import Counter

import pytest
import torch
from sentence_transformers import CrossEncoder

from emdr2_hf import EMDR2ForOpenQA, EMDR2Retriever, InputError, metrics, scorers
from emdr2_hf.modeling.batches import Inputs
from emdr2_hf.serving.pages.library import Library
from emdr2_hf.serving.pages.site import render
from plain import assert_same_gradients
from tiny import ASKED, GOLD, PASSAGES

WEIGHTS = {"dense": 4.0, "bm25": 0.3, "sentence_bm25": 0.5, "reranker": 1.5}
FULL = {
    "lexical": "bm25",
    "scorers": ["sentence_bm25"],
    "reranker": "cross",
    "rerank_top_k": 5,
    "initial_weights": WEIGHTS,
}


@pytest.fixture
def register(monkeypatch):
    monkeypatch.setattr(scorers, "_entries", dict(scorers._entries))
    return scorers.register


def test_sentence_bm25_is_the_formula_on_the_best_sentence(make_model):
    sentences = [["fox owl.", "Hen hen yak."], ["Fox hen.", "Owl bee bee."], ["Eel."]]
    model = make_model(
        passages=[" ".join(row) for row in [["Fox owl.", "Hen hen yak."], *sentences[1:]]], scorers=["sentence_bm25"]
    )
    words = [[Counter(sentence.lower().strip(".").split()) for sentence in row] for row in sentences]
    everywhere = [counts for row in words for counts in row]
    mean = sum(counts.total() for counts in everywhere) / len(everywhere)

    def bm25(counts, word):
        holding = sum(word in other for other in everywhere)
        rarity = math.log(1 + (len(everywhere) - holding + 0.5) / (holding + 0.5))
        return rarity * counts[word] / (counts[word] + 0.9 * (0.6 + 0.4 * counts.total() / mean))

    expected = {str(n): max(bm25(c, "fox") + bm25(c, "owl") for c in row) for n, row in enumerate(words)}
    assert {p.id: p.scores["sentence_bm25"] for p in model.retrieve("fox owl")} == pytest.approx(expected, rel=1e-5)


def test_the_ranking_is_the_weighted_sum_over_the_first_stages_best(make_model):
    model = make_model(**FULL)
    assert model.retriever.term_weights == pytest.approx(WEIGHTS)
    for question in ASKED[:3]:
        found = model.retrieve(question, 12)
        first = sorted(found, key=lambda p: -sum(WEIGHTS[k] * v for k, v in p.scores.items() if k != "reranker"))
        totals = {p.id: sum(WEIGHTS[name] * value for name, value in p.scores.items()) for p in first[:5]}
        assert [p.id for p in found] == [*sorted(totals, key=totals.get, reverse=True), *(p.id for p in first[5:])]
        assert [p.score for p in found[:5]] == pytest.approx([totals[p.id] for p in found[:5]], rel=1e-5)
        assert ["reranker" in p.scores for p in found] == [True] * 5 + [False] * 7
        assert [p.score for p in found] == sorted((p.score for p in found), reverse=True)
        assert model.retrieve(question, 2) == found[:2]
        trained_on = model(**model.prepare(question, "wood", top_k=8)).retrieval_log_probs[0]
        torch.testing.assert_close(
            trained_on, torch.tensor([p.score for p in found[:8]]).log_softmax(0), atol=1e-4, rtol=1e-4
        )
    filtered = model.retrieve(ASKED[0], 5, where={"title": ["hen", "yak"]})
    assert [(p.title in ("hen", "yak"), "reranker" in p.scores) for p in filtered] == [(True, True)] * 4


@pytest.mark.parametrize("rank", [0, 2])
@torch.no_grad()
def test_the_logits_are_sentence_transformers_before_and_after_an_export(make_model, backbone, emdr2, tmp_path, rank):
    model = make_model(reranker="cross", reranker_lora_rank=rank)
    pairs = [(ASKED[0], f"{row['title']}. {row['text']}") for row in PASSAGES]
    stock = CrossEncoder(backbone("cross")).predict(pairs, activation_fn=torch.nn.Identity(), convert_to_tensor=True)
    torch.testing.assert_close(model.retriever.rerank(ASKED[0], PASSAGES)[0], stock, atol=1e-4, rtol=1e-4)
    for weight in [*model.retriever.reranker.parameters(), *model.retriever.term_factors.values()]:
        weight += 0.05 * torch.randn_like(weight)
    model.save_pretrained(tmp_path / "qa")
    emdr2("export", tmp_path / "qa", "--output-dir", tmp_path / "out", "--part", "retriever")
    exported = CrossEncoder(str(tmp_path / "out/reranker")).predict(pairs, convert_to_tensor=True)
    torch.testing.assert_close(model.retriever.rerank(ASKED[0], PASSAGES)[0], exported, atol=1e-4, rtol=1e-4)
    rebuilt = EMDR2ForOpenQA.from_backbones(tmp_path / "qa", backbone("flan"))
    rebuilt.attach_index(model)
    for loaded in (EMDR2ForOpenQA.from_pretrained(tmp_path / "qa"), rebuilt):
        assert loaded.retrieve(ASKED[0], 3) == model.retrieve(ASKED[0], 3)
    assert str(backbone("cross")) not in (tmp_path / "qa/config.json").read_text()


def test_a_pair_is_cut_in_the_passage_and_its_text_stays_text(make_model):
    retriever, question = make_model(reranker="cross", reranker_max_length=24).retriever, "so " * 17 + "fox"
    (ids,) = retriever.prepare(question, ["[SEP] owl " * 40])["passage_pair_input_ids"][0]
    tokens = retriever.processor.pairs.tokenizer.convert_ids_to_tokens(ids)
    assert (len(tokens), tokens[1:20], tokens.count("[SEP]")) == (24, [*question.split(), "[SEP]"], 2)
    with pytest.raises(InputError, match=r"no room for a passage \(reranker_max_length is 24"):
        retriever.rerank("so " * 21, ["owl"])


def test_a_saved_model_takes_further_terms_and_keeps_what_it_learned(make_model, backbone, tmp_path):
    model = make_model(lexical="bm25")
    model.retriever.mixture.data += 0.5
    model.save_pretrained(tmp_path)
    richer = EMDR2ForOpenQA.from_pretrained(tmp_path, reranker=backbone("cross"), scorers=["sentence_bm25"])
    assert richer.retriever.term_weights == model.retriever.term_weights | {"sentence_bm25": 1, "reranker": 2.5}
    richer.save_pretrained(tmp_path)
    plain = EMDR2ForOpenQA.from_pretrained(tmp_path, rerank_top_k=0, scorers=None)
    assert plain.retrieve(ASKED) == model.retrieve(ASKED)
    assert EMDR2Retriever.from_pretrained(tmp_path).rerank(ASKED[0], PASSAGES).shape == (1, 12)


def test_a_users_scorer_sees_metadata_and_is_shown_everywhere(make_model, register, emdr2, tmp_path):
    register("re.<cent>", weight=100)(lambda batch: (passage.metadata["year"] - 2000 for passage in batch.passages))
    model = make_model(passages=[row | {"year": 2000 + n} for n, row in enumerate(PASSAGES)], scorers=["re.<cent>"])
    model.save_pretrained(tmp_path)
    answer = model.answer(ASKED[0])
    assert [passage.scores["re.<cent>"] for passage in answer.passages] == [11, 10, 9]
    assert "re.<cent> 11.00" in emdr2("ask", tmp_path, ASKED[0], "--verbose").out
    assert json.loads(emdr2("ask", tmp_path, ASKED[0], "--json").out) == {"question": ASKED[0]} | answer.to_dict()
    shown = {"question": ASKED[0], "answer": answer, "problem": "", "takes_feedback": False}
    assert b"re.&lt;cent&gt; 11.00" in render("result.html", Library(model.index.store.corpus), **shown).body
    assert model.answer(ASKED[0], passages=answer.to_dict()["passages"]) == answer
    del scorers._entries["re.<cent>"]
    with pytest.raises(InputError, match="Unknown scorer"):
        EMDR2ForOpenQA.from_pretrained(tmp_path)


@pytest.mark.parametrize("result", [[1.0], None, ["a"] * 12, [math.nan] * 12])
def test_a_scorers_bad_result_is_refused_by_its_name(make_model, register, result):
    register("bad")(lambda batch: result)
    with pytest.raises(InputError, match="scorer 'bad' must give a finite number for each of 12"):
        make_model(scorers=["bad"]).retrieve("Why?")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"scorers": "sentence_bm25"}, "must be a list"),
        ({"scorers": ["bm25"]}, "no plug-ins"),
        ({"scorers": ["sentence_bm52"]}, "Did you mean 'sentence_bm25'"),
        ({"initial_weights": {"bm52": 1}}, "Did you mean 'bm25'"),
        ({"initial_weights": {"bm25": -1}}, "weight of bm25 must be a number above 0"),
        ({"reranker": "bert"}, "is no cross-encoder"),
        ({"rerank_top_k": -1}, "rerank_top_k must be"),
    ],
)
def test_bad_settings_name_their_cause(make_model, settings, message):
    with pytest.raises(InputError, match=message):
        make_model(passages=None, **settings)


def test_low_memory_gives_the_same_gradients_and_every_weight_gets_one(make_model):
    low, usual = (make_model(**FULL, pool_size=8, low_memory=low).train() for low in (True, False))
    for model in (low, usual):
        torch.manual_seed(0)
        model(**model.prepare(ASKED[:3], GOLD[:3])).loss.backward()
    assert_same_gradients(low, usual)
    assert all(factor.grad.all() for factor in (low.retriever.mixture, *low.retriever.term_factors.values()))


def test_the_first_stage_learns_also_where_the_reranker_is_right_already(make_model):
    model = make_model(reranker="cross", initial_weights={"reranker": 1e4, "dense": 20})
    model(**model.prepare(ASKED[:3], GOLD[:3])).retriever_loss.backward()
    dense = make_model(reranker="cross", rerank_top_k=0)  # which is the dense model, at a temperature of 1 / 20
    dense(**dense.prepare(ASKED[:3], GOLD[:3], passages=model.retrieve(ASKED[:3]))).retriever_loss.backward()
    assert_same_gradients(model.retriever.question_tower, dense.retriever.question_tower)


@pytest.mark.parametrize("prior_weight", [0.0, 1.0])
def test_a_pool_teaches_from_a_passage_that_the_reader_does_not_fuse(make_model, prior_weight):
    model = make_model(top_k=2, pool_size=8, prior_weight=prior_weight)
    pool = model.retrieve(ASKED[0], 8)
    answer = pool[5].text.partition(".")[0]
    batch = model.prepare(ASKED[0], answer)
    assert (batch["fused_mask"].tolist(), batch["pool_mask"].shape) == ([[True, True, False]], (1, 8))
    output = model(**batch)
    alone = [-model.reader(**model.reader.prepare(ASKED[0], [p], answer)).loss for p in (*pool[:2], pool[5])]
    likelihoods = torch.full((8,), min(alone).item()).index_put((torch.tensor([0, 1, 5]),), torch.stack(alone))
    prior = (torch.tensor([p.score for p in pool]) / 0.05).log_softmax(0)
    expected = -(likelihoods * batch["labels"].shape[1] + prior).logsumexp(0)
    torch.testing.assert_close(output.retriever_loss, expected, atol=1e-3, rtol=1e-4)
    fused = model.prepare(ASKED[0], answer, passages=pool[:2])
    torch.testing.assert_close(output.reader_loss, model(**fused).reader_loss, atol=1e-4, rtol=1e-4)
    assert torch.equal(model.generate(**batch), model.generate(**model.prepare(ASKED[0])))


@pytest.mark.parametrize(
    ("holding", "judged", "ranked"),
    [([0, 4], 2, 7), ([3, 4, 6], 4, 7), ([2, 3, 4, 5, 6], 2, 3), ([], 2, 8)],
    ids=["a fused one holds it", "few hold it", "it is everywhere", "none holds it"],
)
def test_which_passages_of_a_pool_are_judged(make_model, register, holding, judged, ranked):
    register("order", weight=100)(lambda batch: [-int(passage.id) for passage in batch.passages])
    passages = [f"Hen {n} eats {'corn' if n in holding else 'mice'}." for n in range(12)]
    model = make_model(passages=passages, scorers=["order"], top_k=2, pool_size=8)
    batch = model.prepare("Why?", "corn")
    assert (batch["input_ids"].shape[1], batch["pool_mask"].shape[1]) == (judged, ranked)
    assert all(metrics.has_answer(model.reader.tokenizer.decode(ids), "corn") for ids in batch["input_ids"][0, 2:])
    assert [p.id for p in model.answer("Why?").passages] == ["0", "1"]
    batch = model.prepare([{"question": "Why?", "answers": ["nectar", "corn"]}])  # no passage holds the first
    assert (batch["input_ids"].shape[1], batch["pool_mask"].shape[1]) == (2, 8 - sum(n >= 2 for n in holding))


def test_a_pools_stand_ins_do_not_train_the_reader():
    values = torch.tensor([[-1.0, -2.0]], requires_grad=True)
    batch = Inputs({"attention_mask": torch.ones(1, 2, 1)}, {}, {}, pool_mask=torch.tensor([[True, True, True, False]]))
    spread = batch.for_whole_pool(values)
    assert spread.tolist() == [[-1, -2, -2, 0]]
    assert torch.autograd.grad(spread.sum(), values)[0].tolist() == [[1, 1]]


def test_replacing_a_reranker_is_warned_of_and_resets_its_weight(make_model, backbone, tmp_path):
    model = make_model(reranker="cross")
    model.retriever.term_factors["of_reranker"].data += 1
    model.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="takes the place of the model's own re-ranker"):
        replaced = EMDR2ForOpenQA.from_pretrained(tmp_path, reranker=backbone("cross"))
    assert replaced.retriever.term_weights["reranker"] == 2.5
