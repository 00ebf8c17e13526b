"""Confidence: its fit, what it belongs to, and declining."""

import json
import math
import warnings

import numpy as np
import pytest
import torch
from sklearn.calibration import calibration_curve
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from emdr2_hf import (
    EMDR2ForOpenQA,
    EMDR2Trainer,
    EMDR2TrainingArguments,
    EndpointReader,
    InputError,
    calibrate,
    evaluate_model,
    load_questions,
)
from emdr2_hf.evaluation.grading import with_judges
from emdr2_hf.evaluation.predictions import Evaluator
from emdr2_hf.evaluation.statistics import accuracy_by_coverage, calibration_error, logistic_regression
from emdr2_hf.modeling.parts import retrieval_of
from endpoints import Scripted, chat
from processes import COMMAND, ranks
from tiny import ANIMALS, ASKED, FOODS, PASSAGES, PLACES, write_rows

EVERY = [f"{animal} is {word}?" for animal in ANIMALS for word in (*PLACES, *FOODS)]
FITTED, UNSEEN = EVERY[::2], EVERY[1::2]


def half_right(model, questions):
    """Gold answers by which the model is right just where its passages are the more relevant."""
    answers = model.answer(questions)
    middle = np.median([answer.relevance for answer in answers])
    gold = [answer.text if answer.relevance > middle else "zzz" for answer in answers]
    return [{"question": q, "answer": a, "document": "fox-home"} for q, a in zip(questions, gold, strict=True)]


@pytest.fixture(scope="module")
def made(make_model, tmp_path_factory):
    model = make_model(reranker="cross", rerank_top_k=4, lexical="bm25", max_answer_length=4)
    rows, folder = half_right(model, FITTED), tmp_path_factory.mktemp("calibration")
    model.save_pretrained(folder / "plain")
    report = calibrate(model, rows)
    model.save_pretrained(folder / "calibrated")
    return folder, rows, report


@pytest.fixture
def plain(made):
    return EMDR2ForOpenQA.from_pretrained(made[0] / "plain")


@pytest.fixture
def calibrated(made):
    return EMDR2ForOpenQA.from_pretrained(made[0] / "calibrated")


def test_the_fit_and_its_error_are_scikit_learns():
    random = np.random.default_rng(0)
    table = np.c_[random.normal(size=(200, 2)) * [1, 30] + [0, 5], np.full(200, 0.1)]
    right = random.random(200) < 1 / (1 + np.exp(-table[:, 0] - table[:, 1] / 30))
    weights, bias = logistic_regression(table, right.astype(float), counts := random.choice([0.5, 1], 200))
    scaled = StandardScaler().fit_transform(table[:, :2])
    expected = LogisticRegression(tol=1e-8).fit(scaled, right, counts).predict_proba(scaled)[:, 1]
    assert 1 / (1 + np.exp(-table @ weights - bias)) == pytest.approx(expected, abs=1e-3)
    shares, means = calibration_curve(right, expected**2, n_bins=5, strategy="quantile")
    assert calibration_error(expected**2, right) == pytest.approx(np.abs(shares - means).mean())


def test_coverage_takes_the_surest_first():
    points = accuracy_by_coverage([0.1, 0.9, 0.5, 0.7], [True, True, False, True])
    assert points == [[0.25, 1], [0.5, 1], [0.75, 2 / 3], [1, 0.75]]


def test_confidence_tells_right_from_wrong_on_new_questions_and_declines_only_when_asked(plain, calibrated):
    assert plain.answer(UNSEEN[0]).confidence is None
    rows, answers = half_right(plain, UNSEEN), calibrated.answer(UNSEEN)
    assert [answer.text for answer in answers] == [answer.text for answer in plain.answer(UNSEEN)]
    wrong = np.array([row["answer"] == "zzz" for row in rows])
    confidences = np.array([answer.confidence for answer in answers])
    assert 0 < confidences[wrong].mean() < confidences[~wrong].mean() - 0.2 < 1
    for answer, checked in zip(answers, calibrated.answer(UNSEEN, min_confidence=0.5), strict=True):
        kept = (answer.text, answer.evidence) if answer.confidence >= 0.5 else (None, [])
        assert (checked.text, checked.evidence, checked.confidence) == (*kept, answer.confidence)
        assert [passage.id for passage in checked.passages] == [passage.id for passage in answer.passages]


def test_the_command_saves_a_calibration_and_a_threshold(made, plain, calibrated, emdr2, tmp_path):
    plain.save_pretrained(folder := tmp_path / "qa")
    questions = write_rows(tmp_path / "dev.jsonl", made[1])
    printed = emdr2("calibrate", folder, "--questions", questions, "--min-confidence", 1)
    assert str(made[2]) in printed.out and "is rough" in printed.err
    found = json.loads(emdr2("ask", folder, ASKED[0], "--json").out)
    assert found["answer"] is None
    assert found["confidence"] == pytest.approx(calibrated.answer(ASKED[0]).confidence, abs=1e-4)
    assert "%)." in (out := emdr2("ask", folder, ASKED[0], "--min-confidence", 0).out) and "Not found" not in out
    assert (
        "another model" in emdr2("calibrate", folder, "--questions=x", "--output-dir", made[0] / "plain", status=2).err
    )


def test_a_calibration_with_an_index_from_elsewhere_leaves_the_models_own(made, plain, emdr2, tmp_path):
    plain.index.save_pretrained(tmp_path / "index")
    plain.remove_passages("fox-home")
    plain.save_pretrained(tmp_path / "qa")
    questions = write_rows(tmp_path / "dev.jsonl", made[1])
    emdr2("calibrate", tmp_path / "qa", "--questions", questions, "--index", tmp_path / "index")
    model = EMDR2ForOpenQA.from_pretrained(tmp_path / "qa")
    assert len(model.index) == len(PASSAGES) - 1 and model.answer(ASKED[0]).confidence is not None


def train_a_step(model):
    model(**model.prepare(ASKED[:2], ["wood", "mice"])).loss.backward()
    torch.optim.AdamW(model.reader.parameters(), 1e-5, fused=True).step()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (train_a_step, "weights"),
        (lambda model: model.retriever.mixture.data.add_(0.1), "weights"),
        (lambda model: setattr(model.config, "top_k", 2), "top_k"),
        (lambda model: setattr(model.generation_config, "num_beams", 2), "generation_config"),
    ],
)
@pytest.mark.parametrize("use", ["answer", "save"])
def test_a_change_drops_it(calibrated, change, named, use, tmp_path):
    change(calibrated)
    with pytest.warns(UserWarning, match=f"dropped, since it was fitted with other {named}"):
        calibrated.answer(ASKED[0]) if use == "answer" else calibrated.save_pretrained(tmp_path)
    assert calibrated.answer(ASKED[0]).confidence is None
    assert use == "answer" or json.loads((tmp_path / "config.json").read_text()).get("calibration") is None
    with pytest.raises(InputError, match="not calibrated"):
        calibrated.answer(ASKED[0], min_confidence=0.5)


def test_what_changes_no_answer_keeps_it(calibrated):
    calibrated.config.update({"low_memory": True, "min_relevance": -99})
    calibrated.retriever.separate_towers()
    calibrated.add_passages(["The yak is so."])
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert calibrated.to(torch.bfloat16).answer(ASKED[0], where={"title": "fox"}).confidence is not None


@pytest.mark.parametrize("options", [{"top_k": 2}, {"num_beams": 2}, {"passage_mass": 0.5}])
def test_a_call_with_other_settings_has_no_confidence_and_passes_no_threshold(calibrated, options):
    with pytest.warns(UserWarning, match=f"calibrated with another {next(iter(options))}"):
        assert calibrated.answer(ASKED[0], **options).confidence is None
    calibrated.config.min_confidence = 0.01
    for unfit in (options, {"passages": ["The fox."]}):
        with pytest.raises(InputError, match="min_confidence needs a confidence"):
            calibrated.answer(ASKED[0], **unfit)
    assert calibrated.answer(ASKED[0]).confidence is not None


def test_a_calibration_for_an_endpoint_holds_for_it_alone_and_keeps_no_address(plain, made, tmp_path):
    rows = [row | {"answer": "zzz" if row["answer"] == "zzz" else "wood"} for row in made[1]]
    with Scripted(lambda prompt: chat("" if "Question: owl" in prompt else "wood")) as server:
        llm = EndpointReader(server.url, "m")
        calibrate(plain, rows, reader=llm)
        plain.save_pretrained(tmp_path)
        model = EMDR2ForOpenQA.from_pretrained(tmp_path)
        spoken, silent = model.answer(["fox?", "owl?"], reader=llm)
        assert all("messages" in body for _, body in server.requests)
        assert 0 == silent.confidence < spoken.confidence < 1
    assert "127.0.0.1" not in (tmp_path / "config.json").read_text()
    with pytest.warns(UserWarning, match="another reader"):
        assert model.answer("fox?").confidence is None


def test_questions_that_cannot_calibrate_leave_the_model_as_it_was(calibrated, made):
    before, own = calibrated.config.calibration, calibrated.answer(FITTED)
    for rows, message in (
        (made[1][:19], "needs 20 questions or more, not 19"),
        ([row | {"answer": "zzz"} for row in made[1]], "of 36 answers, 0 have"),
        ([row | {"answer": a.text} for row, a in zip(made[1], own, strict=True)], "of 36 answers, 36 have"),
    ):
        with pytest.raises(InputError, match=message):
            calibrate(calibrated, rows, min_confidence=0.5)
    assert (calibrated.config.calibration, calibrated.config.min_confidence) == (before, None)
    for name in ("min_f1", "min_confidence"):
        with pytest.raises(InputError, match=f"{name} must be a number from 0 to 1"):
            calibrate(calibrated, made[1], **{name: 70})


def test_a_damaged_calibration_is_named(calibrated):
    calibrated.config.calibration |= {"scores": {"written": {"weights": {}, "bias": "high"}}}
    with pytest.raises(InputError, match=r"calibration .* is damaged"):
        calibrated.answer(ASKED[0])


def test_a_near_miss_sees_no_document_that_answers(make_model):
    model = make_model(passages=[row | {"doc_id": row["title"]} for row in PASSAGES], reranker="cross")
    rows = [
        {"question": ASKED[0], "answer": "in the wood"},
        {"question": ASKED[0], "answer": "corn", "document": "owl"},
        {"question": ASKED[0], "answer": "yes"},
        {"question": ASKED[0], "answer": "the"},
    ]
    questions = with_judges(load_questions(rows), model.index.store.corpus)
    found = Evaluator(model, retrieval_of(model)).near_misses(questions, 12)
    assert list(found) == [0, 1]
    for missed, hidden in zip(found.values(), (["fox"], ["owl", "hen"]), strict=True):
        expected = model.retrieve(ASKED[0], 12, where={"doc_id": sorted({*ANIMALS} - {*hidden})})
        assert [passage.id for passage in missed.ranked] == [passage.id for passage in expected]


def test_in_a_single_document_a_near_miss_hides_the_passages_that_answer(make_model):
    model = make_model(passages=[row | {"doc_id": "all"} for row in PASSAGES])
    questions = with_judges(load_questions([{"question": ASKED[0], "answer": "wood"}]), model.index.store.corpus)
    found = Evaluator(model, retrieval_of(model)).near_misses(questions, 12)
    assert {passage.id for passage in found[0].ranked} == {row["id"] for row in PASSAGES} - {"fox-home"}


def test_a_threshold_is_not_saved_without_a_calibration_in_silence(plain, tmp_path):
    plain.config.min_confidence = 0.5
    with pytest.warns(UserWarning, match="min_confidence but no calibration"):
        plain.save_pretrained(tmp_path)


def test_unanswerable_questions_are_marked_and_an_empty_cell_alone_is_an_error(plain, made, tmp_path):
    rows = "".join(f"{row['question']},{json.dumps(row['answer'])},\n" for row in made[1][1::4])
    file, lost = tmp_path / "dev.csv", "".join(f"{question},,TRUE\n" for question in ASKED)
    file.write_text(f"question,answer,unanswerable\n{rows}{lost}")
    with pytest.warns(UserWarning, match="skipped 12 questions"):
        assert len(load_questions(file)) == 9
    squad = [{"question": question, "answers": [], "is_impossible": True} for question in ASKED]
    assert str(calibrate(plain, file)) == str(calibrate(plain, load_questions(file).to_list() + squad))
    for line, message in (("Why?,,", "has no answer"), ("Why?,,perhaps", "has no answer")):
        file.write_text(f"question,answer,unanswerable\n{line}\n")
        with pytest.raises(InputError, match=message):
            calibrate(plain, file)


def test_a_report_judges_the_confidence_on_unseen_questions_alone(plain, calibrated, made, tmp_path):
    rows, lost = half_right(plain, UNSEEN), [{"question": ASKED[0], "unanswerable": True}]
    calibrated.config.min_confidence = 1
    report = evaluate_model(calibrated, made[1] + rows + lost, save_report=tmp_path / "report.html")
    assert report.scores == evaluate_model(plain, made[1] + rows).scores
    confidences = [answer.confidence for answer in calibrated.answer(UNSEEN)]
    error = calibration_error(confidences, [row["answer"] != "zzz" for row in rows])
    assert (report.confidence["questions"], report.confidence["unanswerable"]) == (36, 1)
    assert report.confidence["calibration_error"] == pytest.approx(error, abs=1e-3)
    assert "Accuracy by coverage" in (tmp_path / "report.html").read_text() and "calibration error" in str(report)
    with pytest.warns(UserWarning, match="these very questions"):
        assert evaluate_model(calibrated, made[1]).confidence == {}


def test_relevance_declines_without_a_calibration(plain, model):
    answer = plain.answer(ASKED[0])
    assert answer.relevance == pytest.approx(plain.retriever.rerank(ASKED[0], answer.passages).max().item(), abs=1e-4)
    assert model.answer(ASKED[0]).relevance == model.retrieve(ASKED[0])[0].score
    for gap, text in ((-0.01, answer.text), (0.01, None)):
        checked = plain.answer(ASKED[0], min_relevance=answer.relevance + gap)
        assert (checked.text, checked.confidence) == (text, None)
    with pytest.raises(InputError, match="needs retrieved passages"):
        plain.answer(ASKED[0], passages=["The fox."], min_relevance=0)
    with pytest.raises(InputError, match="min_relevance must be a number"):
        plain.answer(ASKED[0], min_relevance=math.nan)


def test_training_ends_by_calibrating_in_one_process_or_two(made, plain, tmp_path):
    def trainer(model, name, rows, **options):
        args = EMDR2TrainingArguments(tmp_path / name, max_steps=1, learning_rate=1e-7, **options)
        return EMDR2Trainer(model, args, made[1][:8], rows)

    calibrate(plain, made[1], min_f1=0.99)
    assert "is calibrated on the eval questions" in str(trainer(plain, "one", made[1]).train())
    assert plain.config.calibration["min_f1"] == 0.99
    expected = pytest.approx(plain.answer(ASKED[0]).confidence, abs=1e-2)
    again = EMDR2ForOpenQA.from_pretrained(made[0] / "plain")
    assert "needs 20 questions" in str(trainer(again, "few", made[1][:4]).train())
    assert "calibrat" not in str(trainer(again, "off", made[1], calibrate=False).train())
    trainer(again := EMDR2ForOpenQA.from_pretrained(made[0] / "plain"), "one", made[1]).train()  # which has finished
    assert again.answer(ASKED[0]).confidence == expected
    file = write_rows(tmp_path / "rows.jsonl", made[1])
    flags = f"--model {made[0]}/plain --train-questions {file} --eval-questions {file} --output-dir {tmp_path}/two"
    for child in ranks(2, COMMAND, "train", *flags.split(), "--max-steps=1", "--learning-rate=1e-7"):
        child.wait()
    for name in ("one", "two"):
        assert EMDR2ForOpenQA.from_pretrained(tmp_path / name).answer(ASKED[0]).confidence == expected
