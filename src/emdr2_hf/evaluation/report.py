"""An evaluation's findings: as values, as text, and as HTML that needs no other file, no script and no network."""

import base64
import importlib.util
import json
from collections.abc import Iterable
from html import escape
from pathlib import Path
from typing import Any

from emdr2_hf._files import StrPath
from emdr2_hf.evaluation import plots
from emdr2_hf.evaluation.display import Cells, confidence_note, findings_tables, findings_text, scored_rows
from emdr2_hf.evaluation.files import require_writable, write_whole

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 72em; margin: 2em auto; padding: 0 1em; color: #222 }
table { border-collapse: collapse; margin: 1em 0; font-variant-numeric: tabular-nums; font-size: .9em }
td, th { padding: .3em .8em; border-bottom: 1px solid #ddd; text-align: right }
td:first-child, th:first-child { text-align: left; overflow-wrap: anywhere; min-width: 7em }
img { width: 100% } details { margin: .6em 0 } summary { cursor: pointer } p.note, blockquote { color: #555 }
"""
_NOTES = {
    "Scores": "Percentages, with 95% intervals. They cover the choice of questions, and not that of the training seed.",
    "Answers by kind": "Whole answers, as a person gets them under the model's thresholds. EM and F1 score the phrase.",
    "Paired differences": "On the same questions. A p below 0.05 is unlikely to be luck; among many, one may be.",
    "Stages": "Recall before and after the re-ranker.",
    "Errors": "Answers that are no exact match, by whether a passage with a gold answer was read, or ranked lower.",
    "Passages read": "The same ranking, read to different depths.",
    "Confidence": "What each threshold would do. The other tables score every answer, whatever its confidence.",
}


class EvaluationReport:
    """What `evaluate_model` found. It prints as tables, and shows itself in a notebook.

    Attributes:
        scores: "exact_match", "f1" and each "recall@k", from 0 to 1.
        intervals: the 95% interval of each.
        kinds: by the kind of question, how many whole answers are `right`, `wrong` and `declined`.
        compared: by the name of a baseline or another run, its `scores`, its `intervals` and the `paired` tests.
        errors: by their kind, the `count` of the wrong answers and some `examples`.
        stages: with a re-ranker, the `scores` and `intervals` of "the first stage" and of "all the terms".
        sweep: by K, the `scores` and `intervals` when so many passages are read.
        confidence: for a model that has one, the `calibration_error`, the `thresholds` and the `curves`; else empty.
        notes: sentences on the questions, such as how many were left out of recall.
    """

    def __init__(self, findings: dict[str, Any], log: Path | None = None) -> None:
        self._findings, self._log = findings, log
        self.scores: dict[str, float] = findings["scores"]
        self.intervals: dict[str, list[float]] = findings["intervals"]
        self.compared: dict[str, dict[str, Any]] = findings["compared"]
        self.kinds: dict[str, dict[str, int]] = findings["kinds"]
        self.errors: dict[str, dict[str, Any]] = findings["errors"]
        self.stages: dict[str, dict[str, Any]] = findings["stages"]
        self.confidence: dict[str, Any] = findings["confidence"]
        self.notes: list[str] = findings["notes"]
        self.sweep: dict[int, dict[str, Any]] = {int(k): row for k, row in findings["sweep"].items()}

    def __repr__(self) -> str:
        return findings_text(self._findings)

    def to_dict(self) -> dict[str, Any]:
        """Plain values that `json.dumps` accepts."""
        return dict(self._findings)

    def save(self, path: StrPath) -> None:
        """Write one self-contained page, and the same figures beside it as .json.

        Args:
            path: the page's file. It has plots if the `plots` extra is installed.

        Example:
            >>> evaluate_model(model, "questions.csv").save("report.html")
        """
        page, name = Path(path), escape(self._findings["name"])
        require_writable([page, page.with_suffix(".json")], [])
        write_whole(page.with_suffix(".json"), [json.dumps(self._findings, indent=2), "\n"])
        head = f'<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>{name}</title>'
        body = f"<style>{_STYLE}</style><h1>{name}</h1>{self._body()}"
        write_whole(page, [f'<!doctype html>\n<html lang="en">{head}{body}</html>\n'])

    def _repr_html_(self) -> str:
        # Without these classes, a notebook would set the text between two dollar signs as a formula.
        return f'<div class="tex2jax_ignore mathjax_ignore">{self._body()}</div>'

    def _body(self) -> str:
        findings, drawing = self._findings, importlib.util.find_spec("matplotlib") is not None
        extras = {"Errors": "".join(_examples(kind, found["examples"]) for kind, found in self.errors.items())}
        if drawing:
            extras["Scores"] = _image(plots.scores_plot(scored_rows(findings)), "The scores as bars")
            extras["Passages read"] = _image(plots.sweep_plot(findings["sweep"]), "EM and F1 by K")
        if self.confidence:
            plot = _image(plots.coverage_plot(self.confidence["curves"]), "Accuracy by coverage") if drawing else ""
            extras["Confidence"] = f"<p>{confidence_note(self.confidence)}</p>{plot}"
        body = "".join(
            f'<h2>{title}</h2><p class="note">{_NOTES[title]}</p>{_table(cells)}{extras.get(title, "")}'
            for title, cells in findings_tables(findings).items()
        )
        body = "".join(f"<p>{escape(note)}</p>" for note in self.notes) + body
        if not drawing:
            return f'{body}<p class="note">For plots, install emdr2_hf with its "plots" extra.</p>'
        curves = plots.learning_plot(self._log) if self._log and self._log.is_file() else None
        return body + (f"<h2>Training</h2>{_image(curves, 'Losses and interim scores by step')}" if curves else "")


def _table(cells: Cells) -> str:
    def row(tag: str, values: Iterable[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(value)}</{tag}>" for value in values) + "</tr>"

    return f"<table>{row('th', cells[0])}{''.join(row('td', values) for values in cells[1:])}</table>"


def _image(svg: str | None, description: str) -> str:
    if svg is None:
        return ""
    return f'<img alt="{description}" src="data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}">'


def _examples(kind: str, examples: list[dict[str, Any]]) -> str:
    items = [
        f"<details><summary><b>{escape(example['question'])}</b><br>Gold: {escape(' | '.join(example['answers']))}<br>"
        f"Answer: {escape(example['prediction'] or '(none)')} (F1 {100 * example['f1']:.0f})</summary>"
        f"<blockquote>{escape(example['passage']['text'] if example['passage'] else '')}</blockquote></details>"
        for example in examples
    ]
    return f"<h3>{kind.capitalize()}</h3>{''.join(items)}" if items else ""
