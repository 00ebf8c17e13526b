"""Every kind of approximate index, after it has been saved, copied and edited."""

import copy
import itertools
import pickle

import numpy as np
import pytest

from emdr2_hf import EMDR2ForOpenQA, InputError, PassageIndex
from synthetic import clustered, index_of, rows_found
from tiny import ANIMALS, ASKED, FOODS, PLACES, write_rows

pytestmark = pytest.mark.filterwarnings("ignore:.*finds only")

VECTORS = clustered(260)
USUAL = ["ivfpq", "hnsw", "OPQ8,IVF2,PQ8x4fs", "IVF2,PQ8x4fs,RFlat", "PQ8x4fs", "IVF2,Flat", "IVF2,SQ8"]
RARE = [
    "IVF2,PQ8x4fsr",
    "IVF2,PQ8x4np",
    "IVF2,RQ4x4fs",
    "IVF2,PRQ2x2x4fs",
    "RQ4x4fs",
    "IVF2,RaBitQ,RFlat",
    "RaBitQ",
    "IVF2,PQ8x4fs,Refine(SQ8)",
    "PCA12,IVF2,PQ6x4fs",
    "IVF4_HNSW8,PQ8x4fs",
    "HNSW8,SQ8",
    "SQfp16",
]
WITHOUT_VECTORS = ["ITQ,Flat", "PCAW8,Flat", "IVF2,FlatDedup", "PQ8x4fs_64", "IVF2,PQ8x4fs_64", "IVF2,RaBitQ"]
WITHOUT_VECTORS += ["IVF2,RaBitQfs", "RaBitQ4"]
ROWS = [
    {"id": f"{animal}-{place}-{food}", "title": animal, "text": f"The {animal} eats {food} in the {place}."}
    for animal, place, food in itertools.product(ANIMALS, PLACES, [*FOODS, "eel", "bee"])
]


def reloaded(index, folder):
    index.save_pretrained(folder)
    return PassageIndex.from_pretrained(folder)


@pytest.mark.parametrize("factory", USUAL + RARE)
def test_copies_find_the_same_rows_and_give_back_the_same_vectors(tmp_path, factory):
    built = index_of(VECTORS, factory=factory)
    copies = [reloaded(built, tmp_path), pickle.loads(pickle.dumps(built)), PassageIndex(copy.deepcopy(built.store))]
    for index in copies:
        kept = index.store.vectors_of(range(len(VECTORS)))
        assert rows_found(index, VECTORS[:3], 5) == rows_found(built, VECTORS[:3], 5)
        assert np.array_equal(kept, built.store.vectors_of(range(len(VECTORS))))
        assert (kept * VECTORS).sum(1).mean() > 0.6  # with another row's vector, it is near 0


def assert_ranks_by_its_vectors(model, ids):
    """With a filter and without, the dense term is the inner product with what the index has kept."""
    assert sorted(model.index.dataset["id"]) == sorted(ids)
    kept = model.index.store.vectors_of(range(len(ids)))
    question = model.retriever.embed_questions(ASKED[:1])[0].numpy()
    dense = dict(zip(model.index.dataset["id"], kept @ question, strict=True))
    everywhere, filtered = model.retrieve(ASKED[0], 5), model.retrieve(ASKED[0], 60, where={"title": "owl"})
    assert len(everywhere) == 5
    assert {hit.id for hit in filtered} == {key for key in ids if key.startswith("owl")}
    for hit in everywhere + filtered:
        assert hit.scores["dense"] == pytest.approx(dense[hit.id], abs=1e-5)


@pytest.mark.parametrize("factory", USUAL + RARE)
def test_a_reloaded_hybrid_model_filters_and_is_edited(make_model, tmp_path, factory):
    def saved_again(model):
        model.index = reloaded(model.index, tmp_path / "index")
        return model

    model, table = make_model(lexical="bm25", passages=None), tmp_path / "rows.jsonl"
    model.index_passages(write_rows(table, ROWS), factory=factory)
    assert_ranks_by_its_vectors(saved_again(model), [row["id"] for row in ROWS])

    rows = [*ROWS[1:], {"id": "owl-sky", "title": "owl", "text": "The owl lives."}]
    saved_again(model).sync_passages(write_rows(table, rows))
    saved_again(model).add_passages([{"id": "owl-nest", "title": "owl", "text": "The owl eats."}])
    saved_again(model).remove_passages(["owl-barn-mice"])
    ids = {row["id"] for row in rows} - {"owl-barn-mice"} | {"owl-nest"}
    assert_ranks_by_its_vectors(model, ids)
    assert_ranks_by_its_vectors(saved_again(model), ids)


def test_a_small_corpus_is_trained_on_in_silence(capfd):
    index_of(VECTORS, factory="ivfpq", progress=False)
    assert "clustering" not in capfd.readouterr().err


def test_a_preset_answers_from_a_saved_ivfpq_index(emdr2, tiny_preset, tmp_path):
    passages = write_rows(tmp_path / "rows.jsonl", ROWS)
    emdr2("index", "--passages", passages, "--factory", "ivfpq", "--output-dir", tmp_path / "model")
    assert '"passages"' in emdr2("ask", tmp_path / "model", ASKED[0], "--json").out
    assert_ranks_by_its_vectors(EMDR2ForOpenQA.from_pretrained(tmp_path / "model"), [row["id"] for row in ROWS])


@pytest.mark.parametrize("factory", WITHOUT_VECTORS)
def test_a_kind_that_loses_its_vectors_searches_and_refuses_a_filter(tmp_path, factory):
    index = reloaded(index_of(VECTORS, factory=factory), tmp_path)
    assert len(rows_found(index, VECTORS[:1], 5)[0]) == 5
    with pytest.raises(InputError, match="cannot give its vectors back"):
        index.search(VECTORS[:1], 5, where={"id": ["1", "2"]})


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        ("HNSW8,PQ8x4", "by distance"),
        ("HNSW8,PQ8x4,RFlat", "by distance"),
        ("IDMap,SQ8", "by row"),
        ("IVF2,Flat,Refine(PQ8x4fs)", "cannot refine"),
        ("PQ8x4fs,Refine(IVF2,Flat)", "cannot refine"),
        ("IVF32(IVF2,Flat),SQ8", "residuals"),
    ],
)
def test_a_kind_that_cannot_rank_is_refused_before_any_passage_is_embedded(factory, message):
    embedded = []
    with pytest.raises(InputError, match=message):
        index_of(VECTORS, embedded.append, factory=factory)
    assert embedded == []


@pytest.mark.parametrize("factory", WITHOUT_VECTORS)
def test_a_hybrid_model_refuses_a_kind_without_vectors_before_it_embeds(make_model, monkeypatch, factory):
    model = make_model(lexical="bm25", passages=None)
    monkeypatch.setattr(model.retriever, "embed_passages", lambda passages: pytest.fail("it embedded"))
    with pytest.raises(InputError, match="cannot give its vectors back"):
        model.index_passages(ROWS, factory=factory)


def test_an_edit_that_faiss_refuses_leaves_the_index_as_it_was(make_model):
    model = make_model(passages=None)
    index = model.index_passages(ROWS, factory="NSG16,Flat")
    with pytest.raises(InputError, match="cannot add 50 passages"):
        model.remove_passages([row["id"] for row in ROWS[50:]])
    assert model.index is index
