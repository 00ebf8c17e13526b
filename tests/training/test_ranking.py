"""Training the whole ranking, fitting its weights, presets, and the stack as a baseline."""

import json

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder

import tiny
from emdr2_hf import EMDR2ForOpenQA, EMDR2Trainer, EMDR2TrainingArguments, evaluate_model, metrics, scorers
from emdr2_hf.ranking.terms import passage_keywords
from emdr2_hf.training.weight_fit import fit
from runs import assert_fresh_index, logged, results
from tiny import ASKED, PASSAGES, QUESTIONS


def moved(before, after):
    def parts(model):
        retriever = model.retriever
        return {
            name: getattr(retriever, name) for name in ("question_tower", "passage_tower", "reranker", "term_factors")
        }

    pairs = {
        name: zip(part.parameters(), parts(after)[name].parameters(), strict=True)
        for name, part in parts(before).items()
    }
    return {name for name, weights in pairs.items() if not all(torch.equal(*pair) for pair in weights)}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", "question_tower passage_tower reranker term_factors"),
        ("--rerank-top-k 0", "question_tower passage_tower"),
        ("--freeze reranker", "question_tower passage_tower term_factors"),
        ("--freeze question_tower passage_tower reader", "reranker term_factors"),
        ("--reranker-learning-rate 0 --async-refresh", "question_tower passage_tower term_factors"),
    ],
)
def test_the_reranker_trains_or_stays_by_itself(train, make_model, backbone, tmp_path, flags, expected):
    train(f"--reranker {backbone('cross')} --rerank-top-k 4 --pool-size 6 {flags}")
    assert moved(make_model(reranker="cross"), EMDR2ForOpenQA.from_pretrained(tmp_path / "run")) == set(
        expected.split()
    )


def test_lora_trains_only_the_rerankers_adapters(train, make_model, backbone, tmp_path):
    train(f"--reranker {backbone('cross')} --reranker-lora-rank 2 --initial-weights dense=2 reranker=3 --max-steps 2")
    retriever = EMDR2ForOpenQA.from_pretrained(tmp_path / "run").retriever
    trained = retriever.reranker.state_dict()
    base = {name.replace(".base_layer", ""): value for name, value in trained.items() if "lora_" not in name}
    torch.testing.assert_close(base, dict(make_model(reranker="cross").retriever.reranker.state_dict()), rtol=0, atol=0)
    assert all(value.any() for name, value in trained.items() if "lora_B" in name)
    assert retriever.term_weights == pytest.approx({"dense": 2, "reranker": 3}, rel=0.05)


def terms_and_marks(count, seed, signal):
    """Of eight passages the first is right. The first term knows that as well as `signal` says, and the second not."""
    random = np.random.default_rng(seed)
    terms = torch.tensor(random.normal(size=(count, 8, 2)))
    terms[:, 0] += torch.tensor(signal)
    return terms, torch.tensor([[2] + [1] * 6 + [0]] * count)


def test_the_fit_finds_the_ratio_of_a_known_model_and_is_pulled_back_with_few_questions():
    def log_ratio(count, seed):
        return float(-fit(*terms_and_marks(count, seed, [2.0, 0.5]))[0].diff())

    assert np.exp(log_ratio(3000, 0)) == pytest.approx(4, rel=0.15)
    assert 0 < np.median([ratio for seed in range(10) if (ratio := log_ratio(15, seed))]) < 0.9 * np.log(4)


def test_weights_that_are_right_already_are_seldom_changed():
    assert sum(bool(fit(*terms_and_marks(40, seed, [1.0, 1.0]))[0].any()) for seed in range(20)) <= 3


def test_the_fit_alone_changes_the_weights_and_nothing_else(make_model, tmp_path, monkeypatch):
    monkeypatch.setattr(scorers, "_entries", dict(scorers._entries))
    topics = {"live": "home", "eat": "meal"}

    @scorers.register("hint", weight=0.05)
    def hint(batch):
        *_, animal, verb = batch.question.strip("?").split()
        return [passage.id == f"{animal}-{topics[verb]}" for passage in batch.passages]

    model = make_model(scorers=["hint"], reranker="cross", initial_weights={"reranker": 0.1, "dense": 1})
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    args = EMDR2TrainingArguments(tmp_path, weights_only=True, metric="recall@1")
    found = EMDR2Trainer(model, args, QUESTIONS * 3, QUESTIONS).train()
    assert (found.steps, found.best_step, found.scores["eval"]["after"]["recall@1"]) == (1, 1, 1)
    assert logged(tmp_path, "fit/right_after") == {1: 36}
    changed = {name for name, weight in model.state_dict().items() if not torch.equal(weight, before[name])}
    assert changed == {"retriever.mixture", *(f"retriever.term_factors.of_{name}" for name in ("hint", "reranker"))}
    assert "| all the terms: recall@1" in str(found) and "| first stage: recall@5" in str(found)


def test_a_fit_before_the_run_is_one_more_step_and_leaves_the_others_as_they_are(train, tmp_path):
    train("--lexical bm25 --no-dropout"), train("--lexical bm25 --no-dropout --fit-weights 5", "fitted")
    plain, fitted = (logged(tmp_path / name, "train/loss") for name in ("run", "fitted"))
    assert fitted == {step + 1: loss for step, loss in plain.items()}  # five questions are too few to change anything
    assert "several terms" in train("--weights-only", "dense", status=2).err


def test_a_gain_that_was_only_the_old_indexs_gives_the_starting_model(train, model, files, tmp_path, monkeypatch):
    f1 = iter([0.5, 0.9, 0.1, 0.1, 0.1, 0.2])
    monkeypatch.setattr("emdr2_hf.training.loop.scores_by_stage", lambda *_: {"f1": next(f1)})
    flags = f"--eval-questions {files['questions']} --eval-steps 1 --checkpoint-steps 1 --keep-checkpoints 1"
    assert "No step beat step 0" in train(flags).err
    assert results(tmp_path / "run")["scores"]["eval"]["after"] == {"f1": 0.5}
    torch.testing.assert_close(
        (kept := EMDR2ForOpenQA.from_pretrained(tmp_path / "run")).state_dict(), model.state_dict()
    )
    assert_fresh_index(kept)


def test_a_preset_is_the_default_and_its_training_settings_follow_it(tiny_preset, emdr2, files, tmp_path):
    emdr2("index", "--passages", files["passages"], "--output-dir", tmp_path / "qa")
    model = EMDR2ForOpenQA.from_preset("small")
    model.index_passages(PASSAGES)
    assert EMDR2ForOpenQA.from_pretrained(tmp_path / "qa").answer(ASKED[0]) == model.answer(ASKED[0])
    starts = {"default": ["--passages", files["passages"]], "saved": ["--model", tmp_path / "qa"]}
    starts["own"] = [*starts["saved"], "--learning-rate", 1e-3, "--freeze"]
    for name, start in starts.items():
        brief = ["--train-questions", files["questions"], "--max-steps", 1, "--holdout", 0]
        emdr2("train", *start, *brief, "--output-dir", tmp_path / name)
    rates = {name: logged(tmp_path / name, "train/reader_learning_rate")[1] for name in starts}
    assert rates == {"default": 3e-4, "saved": 3e-4, "own": 1e-3}
    assert [results(tmp_path / name)["arguments"]["freeze"] for name in starts] == [["passage_tower"]] * 2 + [[]]
    check = ["check", *starts["default"], "--train-questions", files["questions"]]
    assert "No network is trained: 12 questions" in emdr2(*check).out
    assert "Time on one" in emdr2(*check, "--holdout", 0).out
    assert EMDR2ForOpenQA.from_preset("small", reranker=None, lexical=None).retriever.term_weights.keys() == {
        "dense",
        "sentence_bm25",
    }


def test_check_takes_one_backbone_alone(tiny_preset, emdr2, backbone, files):
    assert "Read 12 passages" in emdr2("check", "--reader", backbone("t5"), "--passages", files["passages"]).out


def test_an_override_changes_only_what_it_names(tiny_preset, backbone, tmp_path):
    model = EMDR2ForOpenQA.from_preset("small", retriever=[backbone("minilm")], initial_weights={"bm25": 2})
    assert model.retriever.term_weights == {"dense": 6, "bm25": 2, "sentence_bm25": 0.5, "reranker": 1}
    model.index_passages(PASSAGES)
    EMDR2Trainer(model, EMDR2TrainingArguments(tmp_path, max_steps=1, freeze="reranker"), QUESTIONS).train()
    assert results(tmp_path)["arguments"]["freeze"] == ["reranker", "passage_tower"]


def test_masked_sentences_are_shortened_to_fit_the_reranker(make_model, tmp_path):
    passages = [f"The {animal} {'is so ' * 15}in 1957." for animal in tiny.ANIMALS]
    model = make_model(reranker="cross", reranker_max_length=24, passages=passages)
    args = EMDR2TrainingArguments(tmp_path / "run", task="mss", tagger="patterns", tag_cache=tmp_path / "tags")
    assert EMDR2Trainer(model, args).train().steps == 1


def test_the_stack_is_rank_fusion_and_then_the_cross_encoder(make_model, backbone, tmp_path):
    model = make_model(lexical="bm25", reranker="cross", rerank_top_k=4, span_reader="span")
    retriever, texts = model.retriever, [f"{row['title']}. {row['text']}" for row in PASSAGES]
    keywords, cross, right = (
        model.index.store.corpus.bm25(passage_keywords(retriever.config)),
        CrossEncoder(backbone("cross")),
        [],
    )
    for row, dense in zip(
        QUESTIONS, retriever.embed_questions(ASKED) @ retriever.embed_passages(PASSAGES).T, strict=True
    ):
        bm25 = keywords.scores(row["question"])
        ranks = [np.argsort(np.argsort(-np.asarray(scores), kind="stable")) + 1 for scores in (dense, bm25)]
        best = np.argsort(-(1 / (60 + ranks[0]) + (bm25 > 0) / (60 + ranks[1])), kind="stable")[:4]
        first = best[cross.predict([(row["question"], texts[n]) for n in best]).argmax()]
        right.append(metrics.has_answer(PASSAGES[first]["text"], row["answers"]))
    retriever.config.base_models, model.reader.config.base_models = [backbone("minilm")], [backbone("flan")]
    retriever.config.reranker_base = {"name": backbone("cross")}
    model.span_reader.config.base_models = [backbone("span")]
    next(retriever.reranker.parameters()).data.neg_()  # the baseline is untrained, whatever the model has become
    report = evaluate_model(model, QUESTIONS, baselines=["stack"], save_report=tmp_path / "page.html")
    assert 0 < report.compared["stack"]["scores"]["recall@1"] == np.mean(right) < 1
    assert "f1" in report.compared["stack"]["paired"]
    assert json.loads((tmp_path / "page.json").read_text())["stages"] == report.stages
    model.config.rerank_top_k = 0
    first_stage = {name: value for name, value in evaluate_model(model, QUESTIONS).scores.items() if "recall" in name}
    assert report.stages["the first stage"]["scores"] == first_stage
    assert "| the first stage" in str(report)


def test_wrong_answers_are_split_by_how_far_their_passage_came(make_model):
    asked = [*QUESTIONS, {"question": "Why?", "answers": ["absent"]}]
    model = make_model(lexical="bm25", top_k=1)
    model.generation_config.suppress_tokens = model.reader.tokenizer(" ".join(tiny.GOLD)).input_ids[:-1]  # all wrong
    read = sum(metrics.has_answer(model.retrieve(row["question"])[0].text, row["answers"]) for row in asked)
    counts = {kind: found["count"] for kind, found in evaluate_model(model, asked).errors.items()}
    assert counts.pop("right passage unknown") == 1
    assert counts == {"not retrieved": 0, "ranked out": len(tiny.QUESTIONS) - read, "retrieved but misread": read}
    shallow = evaluate_model(model, [{"question": "Why?", "answers": [food]} for food in tiny.FOODS], recall_at=1)
    assert shallow.errors["not retrieved"]["count"] >= len(tiny.FOODS) - 1
