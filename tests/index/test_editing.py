"""Filters, edits and hybrid search."""

import math
import re

import pytest
import torch

from emdr2_hf import EMDR2ForOpenQA, EMDR2Retriever, InputError
from tiny import ANIMALS, ASKED, FOODS, GOLD, PASSAGES

TAGGED = [row | {"team": "red" if n % 3 else "blue", "tags": [row["title"], "all"]} for n, row in enumerate(PASSAGES)]
both = pytest.mark.parametrize("lexical", [None, "bm25"])


def ranking(model, k=20, **options):
    return [[(p.id, pytest.approx(p.score, abs=1e-4)) for p in hits] for hits in model.retrieve(ASKED, k, **options)]


def scored(model, k=20):
    return [[(p.id, p.score) for p in hits] for hits in model.retrieve(ASKED, k)]


@both
def test_edits_embed_only_what_is_new_and_equal_a_fresh_build(make_model, tmp_path, monkeypatch, lexical):
    model, embedded, embed = make_model(passages=PASSAGES[:8], lexical=lexical), [], EMDR2Retriever.embed_passages
    with monkeypatch.context() as patch:
        patch.setattr(EMDR2Retriever, "embed_passages", lambda *a: embedded.extend(p.text for p in a[1]) or embed(*a))
        assert model.add_passages(TAGGED[8:]) == [row["id"] for row in TAGGED[8:]]
        model.remove_passages(["fox-home", "yak-meal"])
    assert embedded == [row["text"] for row in TAGGED[8:]]
    model.save_pretrained(tmp_path)
    kept = [row for row in PASSAGES if row["id"] not in ("fox-home", "yak-meal")]
    assert scored(EMDR2ForOpenQA.from_pretrained(tmp_path)) == ranking(make_model(passages=kept, lexical=lexical))
    assert not any(b"fox lives" in path.read_bytes() for path in (tmp_path / "index").iterdir())
    assert {p.id for p in model.retrieve(ASKED[0], 5, where={"team": "red"})} == {"yak-home", "hen-home", "hen-meal"}


def test_a_removed_id_is_not_given_out_again_and_bad_edits_change_nothing(make_model):
    model = make_model(passages=["fox", "owl"])
    model.remove_passages("1")
    assert model.add_passages(["eel"]) == ["2"]
    for edit, message in (
        (lambda: model.add_passages([{"id": "0", "text": "a"}]), "already holds"),
        (lambda: model.remove_passages(["0", "9"]), "no passage or document '9'"),
    ):
        with pytest.raises(InputError, match=message):
            edit()
    assert model.index.dataset["id"][:] == ["0", "2"]


@both
@pytest.mark.parametrize("factory", [None, "hnsw", "IVF2,Flat"])
def test_a_filter_gives_k_hits_when_k_match(make_model, lexical, factory):
    model = make_model(passages=TAGGED, lexical=lexical)
    blue = {row["id"] for row in TAGGED if row["team"] == "blue"}
    expected = [[hit for hit in hits if hit[0] in blue][:3] for hits in scored(model)]
    model.index_passages(TAGGED, factory=factory)
    assert expected == ranking(model, 3, where={"team": "blue"})
    assert {p.id for p in model.retrieve(ASKED[0], 9, where={"tags": ["fox", "owl"], "team": "red"})} == {
        "fox-meal",
        "owl-home",
    }
    with pytest.raises(InputError, match="Did you mean 'team'"):
        model.retrieve(ASKED[0], where={"teem": "red"})


def test_hybrid_scores_are_bm25_plus_five_cosines_in_search_and_in_training(make_model, model):
    documents = {row["id"]: re.findall(r"\w\w+", f"{row['title']} {row['text']}".lower()) for row in PASSAGES}
    documents = {
        key: [word for word in words if word not in ("the", "in", "it", "is")] for key, words in documents.items()
    }
    mean = sum(map(len, documents.values())) / len(documents)

    def bm25(word, words):
        holding, count = sum(word in other for other in documents.values()), words.count(word)
        rarity = math.log(1 + (len(documents) - holding + 0.5) / (holding + 0.5))
        return rarity * count / (count + 0.9 * (0.6 + 0.4 * len(words) / mean))

    hybrid = make_model(lexical="bm25")
    expected = {
        p.id: 5 * p.score + bm25("fox", documents[p.id]) + bm25("eats", documents[p.id])
        for p in model.retrieve("Fox eating?", 12)
    }
    hits = hybrid.retrieve("Fox eating?", 12)
    assert {p.id: p.score for p in hits} == pytest.approx(expected, abs=1e-4)
    output = hybrid(**hybrid.prepare("Fox eating?", GOLD[1], 12))
    torch.testing.assert_close(output.retrieval_log_probs[0], torch.tensor([p.score for p in hits]).log_softmax(0))
    output.loss.backward()
    assert hybrid.retriever.mixture.grad.all()


def test_candidates_come_from_both_searches(make_model, model, monkeypatch):
    monkeypatch.setattr("emdr2_hf.ranking.search._CANDIDATES", 1)
    hybrid = make_model(lexical="bm25")
    dense, keyword = [model.retrieve(food, 1)[0].id for food in FOODS], [f"{animal}-meal" for animal in ANIMALS]
    assert dense != keyword
    for log_weight, expected in ((5, keyword), (-20, dense)):
        hybrid.retriever.mixture.data[1] = log_weight
        assert [hybrid.retrieve(food, 1)[0].id for food in FOODS] == expected


@both
@pytest.mark.parametrize("factory", [None, "hnsw"])
def test_copies_of_a_text_take_one_place(make_model, lexical, factory):
    model = make_model(lexical=lexical)
    (first,) = model.retrieve(ASKED[0], 1)
    best = next(row for row in PASSAGES if row["id"] == first.id)
    copies = [best | {"id": f"copy-{n}", "team": f"team-{n}"} for n in range(130)]
    model.index_passages([*PASSAGES, *copies], factory=factory, search_parameters=factory and "efSearch=256")
    found = [hit.text for hit in model.retrieve(ASKED[0], 4)]
    every_text = [hit.text for hit in model.retrieve(ASKED[0], 20)]
    assert [hit.id for hit in model.retrieve(ASKED[0], 4, where={"team": "team-7"})] == ["copy-7"]

    # The copies make their words commoner, which may change BM25's order. So the ranking is taken again.
    model.config.distinct_passages = False
    with_copies = [hit.text for hit in model.retrieve(ASKED[0], len(model.index))]
    assert with_copies.count(best["text"]) > 20
    assert every_text == list(dict.fromkeys(with_copies))
    # Among so many equal vectors, a shallow search of the graph can miss a passage.
    reachable = [text for text in every_text if text in found] if factory else every_text
    assert len(found) == 4 and found == reachable[:4]
    assert [hit.text for hit in model.retrieve(ASKED[0], 20)].count(best["text"]) > 1
