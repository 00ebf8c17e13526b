"""Each seam carries something other than what it was made for."""

import warnings

import pytest

import tiny
from emdr2_hf import EMDR2Config, EMDR2Trainer, EMDR2TrainingArguments, load_questions
from tiny import ASKED, GOLD, QUESTIONS


@pytest.mark.parametrize("lexical", [None, "bm25"])
def test_search_and_training_share_one_sum(make_model, monkeypatch, lexical):
    model, sums = make_model(lexical=lexical), []

    def doubled(terms, weights):
        sums.append(list(weights))
        return 2 * sum(weights[name] * terms[name] for name in weights)

    before = [passage.score for passage in model.retrieve(ASKED[0])]
    for user in ("retrieval.search", "modeling.retriever"):
        monkeypatch.setattr(f"emdr2_hf.{user}.total_score", doubled)
    found = [passage.score for passage in model.retrieve(ASKED[0])]
    batch = {k: v for k, v in model.prepare(ASKED[0], GOLD[0]).items() if k.startswith(("question_", "passage_"))}
    assert model.retriever(**batch).scores[0].tolist() == pytest.approx(found, rel=1e-4)
    assert found == pytest.approx([2 * score for score in before])
    assert sums == [["dense", "bm25"][: 1 + bool(lexical)]] * 3


@pytest.mark.parametrize(
    "call",
    [
        lambda m, _: m.index_passages(["so " * 600], split="never"),
        lambda m, _: m.answer("Why?", passages=["so " * 600]),
        lambda m, _: m.retrieve("so " * 200),
        lambda m, _: m.prepare("Why?", "so " * 50),
        lambda m, _: m.half().run_on("cpu"),
        lambda m, _: EMDR2Config(topk=3),
        lambda m, _: load_questions([QUESTIONS[0], {"question": "Why?", "is_impossible": True}]),
        lambda m, path: (next(m.parameters()).data.mul_(2), m.save_pretrained(path)),
        lambda m, path: EMDR2Trainer(m, EMDR2TrainingArguments(path, max_steps=1), tiny.QUESTIONS[:1] * 2).train(),
    ],
)
def test_a_warning_points_at_the_callers_line(model, tmp_path, call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        call(model, tmp_path)
    places = {(warning.filename, warning.lineno) for warning in caught if warning.category is UserWarning}
    assert places == {(__file__, call.__code__.co_firstlineno)}
