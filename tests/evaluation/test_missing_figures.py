"""A report shows what it has, whatever it lacks."""

import copy
import json
import math

import pytest
from selectolax.lexbor import LexborHTMLParser

from emdr2_hf import EvaluationReport, evaluate_model
from emdr2_hf.evaluation.display import score_table
from emdr2_hf.evaluation.statistics import confidence_findings
from tiny import ASKED, QUESTIONS


def parts_of(page):
    """The headings, and the descriptions of the plots."""
    parsed = LexborHTMLParser(page)
    return [node.text() for node in parsed.css("h2")], [node.attributes["alt"] for node in parsed.css("img")]


@pytest.mark.parametrize("gold", ["zebra", "yes"])
def test_a_baseline_has_no_scores_when_no_gold_answer_is_in_a_passage(make_model, tmp_path, gold):
    model = make_model(reranker="cross", max_answer_length=2)
    questions = [{"question": question, "answers": [gold]} for question in ASKED[:2]]
    report = evaluate_model(model, questions, baselines=["bm25"], sweep_k=[1], save_report=tmp_path / "page.html")
    assert report.compared["bm25"]["scores"] == {}
    headings, plots = parts_of((tmp_path / "page.html").read_text())
    assert headings == ["Scores", "Answers by kind", "Errors", "Passages read", "Questions"]
    assert plots == ["The scores as bars", "EM and F1 by K"]
    assert "left out of recall" in repr(report)


@pytest.fixture(scope="module")
def findings(make_model):
    model = make_model(reranker="cross", max_answer_length=2)
    report = evaluate_model(model, QUESTIONS[:3], baselines=["bm25"], sweep_k=[1, 2])
    return report.to_dict() | {"confidence": confidence_findings([0.2, 0.6], [False, True], 0.5, [0.1])}


@pytest.mark.parametrize("gap", [None, math.nan, math.inf])
def test_figures_that_are_no_numbers_are_left_blank(findings, gap):
    found = copy.deepcopy(findings)
    found["scores"]["f1"] = found["sweep"]["1"]["scores"]["f1"] = gap
    found["intervals"]["recall@5"] = [gap, gap]
    found["compared"]["bm25"]["paired"]["recall@1"]["p"] = gap
    found["compared"]["bm25"]["paired"]["recall@5"]["difference"] = gap
    found["confidence"]["calibration_error"] = found["confidence"]["thresholds"][0]["answered"] = gap
    found["confidence"]["curves"]["confidence"][0][1] = gap
    report = EvaluationReport(found)
    assert parts_of(report._repr_html_()) == parts_of(EvaluationReport(findings)._repr_html_())
    own_row = LexborHTMLParser(report._repr_html_()).css("tr")[1]
    assert [bool(cell.text()) for cell in own_row.css("td")] == [True, True, False, True, False, True]
    assert not {"nan", "inf", "None"} & set(repr(report).replace(",", " ").split())


def test_tables_and_plots_without_any_figure_are_left_out(findings):
    nothing = {"scores": {}, "intervals": {}, "paired": {}}
    found = findings | nothing | {"compared": {"bm25": nothing}, "sweep": {"1": nothing}, "stages": {"all": nothing}}
    found["kinds"] = {"fact": {"right": 0, "wrong": 0, "declined": 0}}
    found["confidence"] = found["confidence"] | {"curves": {"confidence": []}}
    assert parts_of(EvaluationReport(found)._repr_html_()) == (["Errors", "Confidence"], [])


@pytest.mark.parametrize(("loss", "drawn"), [(1.5, True), (None, False), (math.nan, False), ("high", False)])
def test_a_log_with_gaps_and_half_a_line_is_drawn_as_far_as_it_goes(findings, tmp_path, loss, drawn):
    lines = [{"step": 1, "train/reader_loss": loss, "eval/f1": None}, {"train/reader_loss": 2.0}, []]
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, lines)) + '\n\n{"step": 2, "train/rea')
    headings, _ = parts_of(EvaluationReport(findings, tmp_path / "log.jsonl")._repr_html_())
    assert ("Training" in headings) == drawn


def test_a_runs_table_has_every_score_that_a_row_has():
    table = score_table("when", {"before": {"f1": math.nan}, "after": {"f1": 0.5, "recall@1": 1.0}})
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()]
    assert [cells[0], *cells[2:]] == [["when", "F1", "recall@1"], ["before", "", ""], ["after", "50.0", "100.0"]]
