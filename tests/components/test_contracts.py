"""What every registered plug-in must do. Install yours, and these tests run over it too."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

from emdr2_hf import EMDR2ForOpenQA, InputError, decoders, objectives, poolers, scorers, search_backends, span_taggers
from processes import COMMAND, ROOT, Child, run_python
from tiny import ASKED, GOLD, PASSAGES, token_classifier

REGISTRIES = [objectives, poolers, scorers, decoders, search_backends, span_taggers]


@pytest.mark.parametrize("registry", REGISTRIES)
def test_an_unknown_name_lists_the_known_and_a_taken_one_is_refused(registry):
    with pytest.raises(InputError, match=f"Known: {', '.join(registry.names())}"):
        registry.get("absent")
    name = registry.names()[0]
    registry.get(name)
    with pytest.raises(InputError, match="is taken"):
        registry.register(name)(print)


@pytest.mark.parametrize("name", objectives.names())
@pytest.mark.parametrize("settings", [{}, {"reranker": "cross", "rerank_top_k": 6, "pool_size": 8}])
def test_an_objective_trains_the_retriever_and_adds_up_over_parts_of_a_batch(make_model, name, settings):
    model, depths = make_model(objective=name, **settings), [2, 5, 3]
    batch = model.prepare(ASKED[:3], GOLD[:3], depths)
    whole, totals = model(**batch), {"num_questions": 3, "num_answer_tokens": int((batch["labels"] >= 0).sum())}
    parts = [model(**model.prepare(*example), **totals).loss for example in zip(ASKED, GOLD, depths, strict=False)]
    torch.testing.assert_close(sum(parts), whole.loss, rtol=1e-4, atol=1e-4)
    whole.loss.backward()
    gradient = torch.cat([parameter.grad.flatten() for parameter in model.retriever.parameters()])
    assert gradient.isfinite().all() and gradient.any()


@pytest.mark.parametrize("name", poolers.names())
def test_a_pooler_ignores_padding_and_is_saved_by_name(make_model, tmp_path, name):
    model = make_model(pooling=name)
    model.save_pretrained(tmp_path)
    alone = torch.cat([model.retriever.embed_passages([passage]) for passage in PASSAGES])
    torch.testing.assert_close(EMDR2ForOpenQA.from_pretrained(tmp_path).retriever.embed_passages(PASSAGES), alone)


@pytest.mark.parametrize("name", scorers.names())
def test_a_scorer_ignores_the_other_candidates_and_is_saved_by_name(make_model, tmp_path, name):
    model = make_model(scorers=[name])
    model.save_pretrained(tmp_path)
    found = EMDR2ForOpenQA.from_pretrained(tmp_path).retrieve(ASKED[0], 12)
    assert found == model.retrieve(ASKED[0], 12)
    (alone,) = model.retrieve(ASKED[0], where={"id": found[0].id})
    assert alone.scores[name] == pytest.approx(found[0].scores[name])


@pytest.mark.parametrize("reader", ["flan", "bart"])
@pytest.mark.parametrize("name", decoders.names())
def test_a_decoding_rule_ignores_batch_mates_and_is_saved_by_name(make_model, tmp_path, name, reader):
    model, depths = make_model(reader=reader, decoding=name), [2, 5, 1]
    model.save_pretrained(tmp_path)
    together = EMDR2ForOpenQA.from_pretrained(tmp_path).answer(ASKED[:3], depths)
    for answer, alone in zip(together, map(model.answer, ASKED, depths), strict=True):
        assert (answer.text, answer.score) == (alone.text, pytest.approx(alone.score, abs=1e-3))
        assert answer.score <= 0
        shares = [passage.reliance for passage in answer.passages]
        assert None in shares or sum(shares) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("name", search_backends.names())
def test_a_back_end_finds_the_best_passages_and_is_saved_by_name(model, tmp_path, name):
    expected = model.retrieve(ASKED, 5)
    model.index_passages(PASSAGES, backend=name)
    model.save_pretrained(tmp_path)
    loaded = EMDR2ForOpenQA.from_pretrained(tmp_path)
    assert loaded.index.store.manifest.backend == name
    assert [[p.id for p in hits] for hits in loaded.retrieve(ASKED, 5)] == [[p.id for p in hits] for hits in expected]
    scores, rows = search_backends.get(name)(np.eye(3, dtype="float32"))(torch.tensor([[1.0, 3.0, 2.0]]), 2)
    assert (scores.tolist(), rows.tolist()) == ([[3, 2]], [[1, 2]])


@pytest.mark.parametrize("name", span_taggers.names())
def test_a_tagger_gives_offsets_within_each_sentence(tmp_path, name):
    sentences = ["The fox ate 12 mice on 3 May 1999.", "so"]
    found = span_taggers.get(name)(token_classifier(tmp_path), torch.device("cpu"))(sentences)
    assert found[0]
    assert all(
        0 <= start < end <= len(text) for text, spans in zip(sentences, found, strict=True) for start, end in spans
    )


def test_the_example_plug_in_installs_trains_and_reloads(train_command, tmp_path):
    source, site = shutil.copytree(ROOT / "examples/plugin", tmp_path / "plugin"), str(tmp_path / "site")
    install = "-m pip install --quiet --no-deps --no-index --no-build-isolation --target"
    subprocess.run([sys.executable, *install.split(), site, source], check=True)
    reload = "assert main(['ask', sys.argv[sys.argv.index('--output-dir') + 1], 'Where?']) == 0"
    code = COMMAND.replace("sys.exit(main(sys.argv[1:]))", f"assert main(sys.argv[1:]) == 0; {reload}")
    command = train_command(tmp_path / "run", "--objective best_passage --pooling mean_and_max")
    assert "Q: Where?" in run_python(code, *command, PYTHONPATH=site)
    if "mean_and_max" not in poolers.names():
        with pytest.raises(InputError, match="Unknown pooling 'mean_and_max'"):
            EMDR2ForOpenQA.from_pretrained(tmp_path / "run")


def test_a_users_pooler_wins_over_a_newer_built_in_of_its_name():
    code = """
from emdr2_hf import poolers
assert poolers.get("max").__name__ == "largest_of_tokens"
assert poolers.register("max")(min) is poolers.get("max")
"""
    Child(code).wait()
