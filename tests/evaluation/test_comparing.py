import json
import math
import sys

import numpy as np
import pandas as pd
import pytest
from selectolax.lexbor import LexborHTMLParser

import tiny
from emdr2_hf import EMDR2ForOpenQA, InputError, evaluate_model, metrics
from emdr2_hf.evaluation.statistics import interval, paired


def test_intervals_and_tests_equal_their_formulas():
    z, n, p = 1.959964, 40, 0.25
    reach = z * math.sqrt(p * (1 - p) / n + z**2 / (4 * n**2))
    wilson = [(p + z**2 / (2 * n) + sign * reach) / (1 + z**2 / n) for sign in (-1, 1)]
    assert interval([1.0] * 10 + [0.0] * 30, True) == pytest.approx(wilson)
    assert interval([0.4, 0.5, 0.6], False) == pytest.approx([0.5 + s * 4.302653 * 0.1 / math.sqrt(3) for s in (-1, 1)])
    wins = paired([1] * 9 + [0] + [1] * 5, [0] * 9 + [1] + [1] * 5, True)
    assert (wins["difference"], wins["p"]) == pytest.approx((8 / 15, 2 * 11 / 1024))
    assert paired([0.5, 0.2], [0.5, 0.2], False)["p"] == paired([0.5], [0.1], False)["p"] == 1


@pytest.mark.parametrize("binary", [True, False])
def test_equal_systems_seldom_differ_and_intervals_cover_the_truth(binary):
    draws = np.random.default_rng(0).random((300, 2, 100))
    draws = draws.round() if binary else draws
    assert 0.01 < np.mean([paired(*pair, binary)["p"] < 0.05 for pair in draws]) < 0.09
    assert 0.91 < np.mean([low < 0.5 < high for low, high in (interval(pair[0], binary) for pair in draws)]) < 0.99


def test_baselines_errors_and_the_sweep_agree_with_the_api(train, emdr2, model, backbone, files, tmp_path):
    train(f"--max-answer-length 12 --eval-questions {files['questions']} --metric recall@1 --learning-rate 1e-2")
    run, asked = tmp_path / "run", ["--questions", files["questions"]]
    assert "built from local folders" in emdr2("evaluate", run, *asked, "--baselines", "untrained", status=2).err
    trained = EMDR2ForOpenQA.from_pretrained(run)
    trained.retriever.config.base_models, trained.reader.config.base_models = [backbone("minilm")], [backbone("flan")]
    next(trained.reader.parameters()).data.mul_(2)
    trained.save_pretrained(run), model.save_pretrained(tmp_path / "start")
    flags = f"--baselines bm25 untrained --compare {tmp_path}/start --sweep-k 1 3 --report {tmp_path}/out/page.html"
    assert "Gain over" in emdr2("evaluate", run, *asked, *flags.split()).out

    found = json.loads((tmp_path / "out/page.json").read_text())
    assert found["compared"]["untrained"] == found["compared"][f"{tmp_path}/start"]
    assert found["compared"]["bm25"]["scores"] == {"recall@1": 1, "recall@5": 1, "recall@20": 1}
    assert found["compared"]["bm25"]["paired"]["recall@1"]["difference"] == pytest.approx(
        found["scores"]["recall@1"] - 1
    )
    answers = list(zip(trained.answer(tiny.ASKED), tiny.GOLD, strict=True))
    held = [any(gold in p.text for p in a.passages) for a, gold in answers if not metrics.exact_match(a.text, gold)]
    counts = {kind: row["count"] for kind, row in found["errors"].items()}
    assert counts == {"not retrieved": 0, "ranked out": held.count(False), "retrieved but misread": held.count(True)}
    alone = [
        metrics.f1(answer.text, gold) for answer, gold in zip(trained.answer(tiny.ASKED, 1), tiny.GOLD, strict=True)
    ]
    assert found["sweep"]["1"]["scores"]["f1"] == pytest.approx(np.mean(alone))
    page = LexborHTMLParser((tmp_path / "out/page.html").read_text())
    assert [image.attributes["src"][:10] for image in page.css("[src]")] == ["data:image"] * 3
    assert {link.attributes["href"] for link in page.css("[href]")} == {"#questions"}


def test_text_in_the_report_stays_text(emdr2, saved, tmp_path):
    asked = tiny.write_rows(tmp_path / "asked.jsonl", [{"question": "<script>x</script>?", "answers": ["<i>a</i>"]}])
    emdr2("evaluate", saved, "--questions", asked, "--report", tmp_path / "page.html")
    page = LexborHTMLParser((tmp_path / "page.html").read_text())
    assert not page.css("script, i")
    assert "<script>x</script>?" in page.text()


def test_only_predictions_for_the_same_questions_are_compared(emdr2, tmp_path):
    rows = [row | {"prediction": row["answers"][0] if n % 3 else "no"} for n, row in enumerate(tiny.QUESTIONS)]
    first, turned, short = (
        tiny.write_rows(tmp_path / name, part) for name, part in (("a", rows), ("b", rows[::-1]), ("c", rows[1:]))
    )
    found = json.loads(emdr2("evaluate", "--predictions", first, "--compare", turned, "--json").out)
    assert found["compared"][str(turned)]["paired"]["exact_match"] == {"difference": 0, "interval": [0, 0], "p": 1}
    assert "no prediction for" in emdr2("evaluate", "--predictions", first, "--compare", short, status=2).err


def test_published_predictions_compare(emdr2, real_data):
    fid, dpr = (real_data / f"predictions/nq-{name}.jsonl" for name in ("fid", "dpr"))
    found = json.loads(emdr2("evaluate", "--predictions", fid, "--compare", dpr, "--json").out)
    assert found["compared"][str(dpr)]["paired"]["exact_match"]["difference"] == pytest.approx((1678 - 1477) / 3610)


def test_evaluate_model_gives_the_commands_findings_for_live_objects(emdr2, make_model, model, saved, files, tmp_path):
    (other := make_model(lexical="bm25")).save_pretrained(tmp_path / "other")
    flags = ["--questions", files["questions"], "--baselines", "bm25", "--compare", tmp_path / "other", "--sweep-k", 1]
    expected = json.loads(emdr2("evaluate", saved, *flags, "--json").out)
    report = evaluate_model(model, pd.DataFrame(tiny.QUESTIONS), baselines="bm25", compare={"$b<": other}, sweep_k=[1])
    assert (report.scores, report.intervals, report.errors) == tuple(
        map(expected.get, ("scores", "intervals", "errors"))
    )
    assert list(report.compared.values()) == list(expected["compared"].values())
    assert report.sweep == {1: expected["sweep"]["1"]}
    assert "| $b< " in str(report)
    shown = LexborHTMLParser(report._repr_html_())
    assert "$b<" in shown.css_first(".tex2jax_ignore table").text()
    assert len(shown.css("img")) == 2 and not shown.css("style")
    assert model.run_precision is None


def test_the_report_needs_no_plotting_library(model, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    evaluate_model(model, tiny.QUESTIONS, sweep_k=[1]).save(tmp_path / "page.html")
    page = LexborHTMLParser((tmp_path / "page.html").read_text())
    assert (len(page.css("table")), len(page.css("img"))) == (4, 0)
    assert '"plots" extra' in page.text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"baselines": ["bm52"]}, "Did you mean 'bm25'"),
        ({"top_k": 2}, "'top_k' is for a model that is given by name"),
        ({"recall_at": []}, "at least 1"),
        ({"compare": [3]}, "not a int"),
        ({"predictions": "answers.jsonl"}, "Give a model and questions"),
    ],
)
def test_bad_options_name_their_cause(model, options, message):
    with pytest.raises(InputError, match=message):
        evaluate_model(model, tiny.QUESTIONS, **options)
