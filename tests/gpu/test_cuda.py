"""A model on a device against the same on the CPU. Run with `pytest --gpu tests/gpu`, or `make test-device`."""

import copy

import numpy as np
import pytest
import torch

from emdr2_hf import EMDR2ForOpenQA, evaluate_model
from emdr2_hf.core.devices import on_device
from synthetic import clustered, index_of, rows_found
from tiny import ASKED, GOLD, PASSAGES, QUESTIONS

KINDS = [
    {},
    {"low_memory": True},
    {"fast_path": False},
    {"retriever": "bert", "reader": "bart"},
    {"reader": "chat"},
    {"reader": "t5", "lexical": "bm25", "neighbor_padding": True},
    {"objective": "attention"},
    {"objective": "rag_token"},
    {"objective": "emdr2_token"},
    {"reranker": "cross"},
    {"retriever_lora_rank": 2, "reader_lora_rank": 2, "low_memory": True},
]


def batch_of(model):
    return model.prepare(ASKED[:3], GOLD[:3], top_k=[3, 2, 5])


def step(model, batch):
    """The loss, and all gradients as one vector on the CPU."""
    loss = model(**on_device(batch, model.device)).loss
    loss.backward()
    return loss.item(), torch.cat([p.grad.flatten().cpu() for p in model.parameters() if p.requires_grad])


@pytest.mark.parametrize("settings", KINDS, ids=str)
@pytest.mark.parametrize(("precision", "error"), [("fp32", 1e-3), ("bf16", 0.15)])
def test_a_step_gives_the_cpus_loss_and_gradients(gpu, make_model, settings, precision, error):
    on_cpu = make_model(**settings)
    on_gpu = copy.deepcopy(on_cpu).run_on(gpu, precision)
    batch = batch_of(on_cpu)  # in bf16, a search may find other passages
    loss, gradient = step(on_cpu, batch)
    found_loss, found = step(on_gpu, batch)
    assert found_loss == pytest.approx(loss, rel=error / 5)
    assert (found - gradient).norm() < error * gradient.norm()


@pytest.mark.parametrize("settings", [{}, {"fast_path": False}, {"reader": "bart"}], ids=str)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_low_memory_recomputes_with_the_same_dropout(gpu, make_model, settings, precision):
    def seeded(low_memory):
        model = make_model(low_memory=low_memory, precision=precision, **settings).to(gpu).train()
        torch.manual_seed(0)
        return step(model, batch_of(model))

    (loss, gradient), (low_loss, low) = seeded(False), seeded(True)
    assert low_loss == pytest.approx(loss, rel=1e-4)
    assert (low - gradient).norm() < 0.02 * gradient.norm()


def assert_same_answers(found, expected):
    def seen(answer):
        return answer.text, answer.passages[0].id, [quote.text for quote in answer.evidence]

    assert list(map(seen, found)) == list(map(seen, expected))
    assert [a.score for a in found] == pytest.approx([a.score for a in expected], abs=1e-2)


@pytest.mark.parametrize("reader", ["flan", "bart"])
@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 2}, {"decoding": "marginal"}, {"decoding": "marginal_token"}, {"passage_mass": 0.5}],
    ids=str,
)
def test_answers_are_the_cpus(gpu, make_model, reader, options):
    model = make_model(reader=reader, lexical="bm25")
    expected = model.answer(ASKED, **options)
    assert_same_answers(model.to(gpu).answer(ASKED, **options), expected)


@pytest.mark.parametrize(
    "settings",
    [{"reader": "chat"}, {"reader": "gpt2"}, {"reranker": "cross", "rerank_margin": 1.0}, {"top_k": 0}],
    ids=str,
)
def test_other_kinds_of_model_answer_as_on_the_cpu(gpu, make_model, settings):
    model = make_model(**settings)
    expected, found = model.answer(ASKED), model.to(gpu).answer(ASKED)
    assert [(a.text, [p.id for p in a.passages]) for a in found] == [
        (a.text, [p.id for p in a.passages]) for a in expected
    ]


@pytest.mark.parametrize("span_reader", ["span", "span-roberta"])
def test_a_preset_answers_as_on_the_cpu(gpu, tiny_preset, backbone, span_reader):
    model = EMDR2ForOpenQA.from_preset("small", span_reader=backbone(span_reader), max_answer_length=6)
    model.index_passages(PASSAGES)
    expected = model.answer(ASKED[:4], min_confidence=0)
    found = model.to(gpu).answer(ASKED[:4], min_confidence=0)
    assert_same_answers(found, expected)
    assert [a.confidence for a in found] == pytest.approx([a.confidence for a in expected], abs=1e-2)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_span_reader_marks_a_number(gpu, tiny_preset, backbone, precision):
    model = EMDR2ForOpenQA.from_preset("small", span_reader=backbone("numbers"), max_answer_length=4)
    model.run_on(gpu, precision).index_passages(["The deposit for a boat is 120 euros.", "The owl eats moths."])
    assert model.answer("What is the deposit for a boat?", min_confidence=0).text == "120"


@pytest.mark.parametrize("reader", ["span", "chat", "bart"])
def test_a_reader_that_is_given_by_name_answers_as_on_the_cpu(gpu, model, backbone, reader):
    expected = model.answer(ASKED[:2], reader=backbone(reader))
    found = model.to(gpu).answer(ASKED[:2], reader=backbone(reader))
    assert [a.text for a in found] == [a.text for a in expected]


def test_baselines_join_the_model_and_score_as_on_the_cpu(gpu, make_model, backbone):
    model = make_model(lexical="bm25", reranker="cross", span_reader="span", max_answer_length=4)
    for part, name in ((model.retriever, "minilm"), (model.reader, "flan"), (model.span_reader, "span")):
        part.config.base_models = [backbone(name)]
    model.retriever.config.reranker_base = {"name": backbone("cross")}
    expected = evaluate_model(model, QUESTIONS[:4], baselines=["untrained", "stack"])
    found = evaluate_model(model.to(gpu), QUESTIONS[:4], baselines=["untrained", "stack"])
    for name, row in expected.compared.items():
        assert found.compared[name]["scores"] == pytest.approx(row["scores"])


def test_a_filter_an_edit_and_the_scores_are_the_cpus(gpu, make_model):
    def used(model):
        model.add_passages(PASSAGES[8:])
        return model.answer(ASKED, where={"title": PASSAGES[-1]["title"]}), evaluate_model(model, QUESTIONS).scores

    answers, scores = used(make_model(passages=PASSAGES[:8], lexical="bm25"))
    found, found_scores = used(make_model(passages=PASSAGES[:8], lexical="bm25").to(gpu))
    assert_same_answers(found, answers)
    assert found_scores == pytest.approx(scores)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_exact_search_gives_the_cpus_rows(gpu, dtype):
    vectors = clustered(140_000)
    index, queries = index_of(vectors, dtype=dtype), torch.from_numpy(vectors[::5000])
    assert rows_found(index, queries.to(gpu), 50) == rows_found(index, queries, 50)


def test_ties_beyond_the_spare_hits_are_broken_by_row(gpu):
    vectors = np.repeat(clustered(4), 50, axis=0)
    queries = torch.from_numpy(vectors[[60, 199]]).to(gpu)
    assert rows_found(index_of(vectors), queries, 3) == [[50, 51, 52], [150, 151, 152]]


@pytest.mark.parametrize("kind", [{"dtype": "float32"}, {"dtype": "float16"}, {"factory": "hnsw"}], ids=str)
def test_what_a_gpu_saves_opens_on_a_cpu(gpu, make_model, tmp_path, kind):
    model = make_model(passages=None).to(gpu)
    model.index_passages(PASSAGES, **kind)
    expected = [(a.text, a.passages[0].id) for a in model.answer(ASKED)]
    model.save_pretrained(tmp_path)
    for device_map in (None, gpu):
        loaded = EMDR2ForOpenQA.from_pretrained(tmp_path, device_map=device_map)
        assert loaded.device.type == (device_map or "cpu")
        assert [(a.text, a.passages[0].id) for a in loaded.answer(ASKED)] == expected
