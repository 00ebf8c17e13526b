import faiss
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from emdr2_hf import InputError, PassageIndex
from processes import run_python
from synthetic import clustered, index_of, rows_found
from tiny import ASKED, PASSAGES


@given(st.integers(1, 300), st.integers(1, 40), st.sampled_from(["float32", "float16"]), st.integers(0, 99))
def test_exact_search_is_a_stable_sort_of_inner_products(count, k, dtype, seed):
    random = np.random.default_rng(seed)
    vectors, queries = (random.integers(-2, 3, (n, 3)).astype("float32") for n in (count, 4))  # full of ties
    expected = np.argsort(-queries @ vectors.T, axis=1, kind="stable")[:, :k]
    assert rows_found(index_of(vectors, dtype=dtype), queries, k) == expected.tolist()


def test_without_faiss_the_results_are_the_same(tmp_path):
    vectors = clustered(9000)
    index = index_of(vectors, path=tmp_path)
    code = """
import sys
sys.modules["faiss"] = None
from emdr2_hf import InputError, PassageIndex
from synthetic import clustered, index_of
index = PassageIndex.from_pretrained(sys.argv[1])
print(index.search(clustered(9000)[:20], 7), index.dataset.list_indexes())
try:
    index_of(clustered(50), factory="hnsw")
except InputError as error:
    print(error)
"""
    hits, error = run_python(code, tmp_path).splitlines()
    assert hits == f"{index.search(vectors[:20], 7)} []"
    assert "faiss-cpu" in error


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("on_disk", [False, True])
def test_the_dataset_carries_an_inner_product_index(tmp_path, capsys, dtype, on_disk):
    vectors = clustered(200).astype(dtype).astype("float32")
    dataset = index_of(vectors, dtype=dtype, path=tmp_path if on_disk else None).dataset
    assert dataset.get_index("embeddings").faiss_index.metric_type == faiss.METRIC_INNER_PRODUCT
    assert np.array_equal(dataset["embeddings"][:], vectors)
    _, nearest = dataset.get_nearest_examples("embeddings", vectors[5], k=4)
    assert nearest["id"] == [str(row) for row in np.argsort(-vectors @ vectors[5])[:4]]
    assert not capsys.readouterr().err


def test_k_above_the_corpus_gives_each_passage_once(model):
    assert sorted(hit.id for hit in model.retrieve(ASKED[0], top_k=100)) == sorted(p["id"] for p in PASSAGES)


def test_missing_hits_of_an_approximate_index_are_left_out():
    vectors = clustered(800)
    with pytest.warns(UserWarning, match="finds only"):
        index = index_of(vectors, factory="IVF200,Flat", search_parameters="nprobe=1")
    (rows,) = rows_found(index, vectors[:1], 100)
    assert 0 < len(rows) == len(set(rows)) < 100


@pytest.mark.parametrize("factory", ["hnsw", "ivfpq", "IVF8,SQ8"])
@pytest.mark.filterwarnings("ignore:.*finds only")
def test_an_approximate_index_reports_its_recall_and_loads_without_vectors(tmp_path, factory):
    vectors = clustered(1500)
    built = index_of(vectors, factory=factory)
    built.save_pretrained(tmp_path)
    assert not (tmp_path / "embeddings.npy").exists()
    loaded = PassageIndex.from_pretrained(tmp_path)
    found = rows_found(loaded, vectors[::3], 11)
    assert found == rows_found(built, vectors[::3], 11)
    exact = np.argsort(-vectors[::3] @ vectors.T, axis=1)[:, 1:11]
    recall = np.mean([np.isin(best, rows) for best, rows in zip(exact, found, strict=True)])
    assert loaded.recall == pytest.approx(recall, abs=0.04)
    assert recall > (0.4 if factory == "ivfpq" else 0.95)  # chance is below 0.01
    assert loaded.dataset.list_indexes() == ["embeddings"]


@pytest.mark.parametrize(("query", "message"), [(np.full((1, 16), np.nan), "not finite"), (np.ones((1, 3)), "shape")])
def test_bad_queries_are_refused(query, message):
    with pytest.raises(InputError, match=message):
        index_of(clustered(10)).search(query, 3)
