"""An evaluation's findings as HTML that needs no other file, no script and no network."""

import base64
import importlib.util
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from emdr2_hf._words import counted
from emdr2_hf.evaluation import plots, terms
from emdr2_hf.evaluation.display import confidence_note, findings_tables, inexact_note, is_figure, scored_rows
from emdr2_hf.evaluation.grading import OUTCOMES


@dataclass(frozen=True)
class _Plot:
    description: str
    address: str


def whole_page(findings: dict[str, Any], log: Path | None) -> str:
    """The tables, and then every question."""
    outcomes = Counter(entry["outcome"] for entry in findings["answers"])
    errors = Counter(entry["error"] for entry in findings["answers"])
    filters = {
        "Outcome": {name: outcomes[name] for name in terms.OUTCOMES if outcomes[name] or name in OUTCOMES},
        "Kind of error": {name: errors[name] for name in terms.ERRORS if errors[name]},
    }
    return _render("page.html", findings, log, filters=filters, meanings=terms.OUTCOMES | terms.ERRORS)


def notebook_cell(findings: dict[str, Any], log: Path | None) -> str:
    """The tables and a few errors, without styles, which would apply to the whole notebook."""
    return _render("cell.html", findings, log)


def _render(template: str, findings: dict[str, Any], log: Path | None, **values: Any) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("emdr2_hf.evaluation"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["counted"] = counted
    templates.tests["figure"] = is_figure
    can_draw = importlib.util.find_spec("matplotlib") is not None
    remarks = {"Errors": inexact_note(findings["answers"])}
    if findings["confidence"]:
        remarks["Confidence"] = confidence_note(findings["confidence"])
    return templates.get_template(template).render(
        findings=findings,
        tables=findings_tables(findings),
        introductions=terms.INTRODUCTIONS,
        terms=terms.TERMS,
        remarks=remarks,
        can_draw=can_draw,
        plots=_plots(findings, log) if can_draw else {},
        **values,
    )


def _plots(findings: dict[str, Any], log: Path | None) -> dict[str, _Plot]:
    """By the title of their section."""
    drawn = {
        "Scores": ("The scores as bars", plots.scores_plot(scored_rows(findings))),
        "Passages read": ("EM and F1 by K", plots.sweep_plot(findings["sweep"])),
    }
    if findings["confidence"]:
        drawn["Confidence"] = ("Accuracy by coverage", plots.coverage_plot(findings["confidence"]["curves"]))
    if log and log.is_file():
        drawn["Training"] = ("Losses and interim scores by step", plots.learning_plot(log))
    return {title: _Plot(description, _data_address(svg)) for title, (description, svg) in drawn.items() if svg}


def _data_address(svg: str) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"
