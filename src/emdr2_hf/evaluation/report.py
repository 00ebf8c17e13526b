"""Findings as one HTML page that needs no other file, no script and no network."""

import base64
from collections.abc import Iterable
from html import escape
from pathlib import Path
from typing import Any

from emdr2_hf.evaluation import plots
from emdr2_hf.evaluation.display import Cells, findings_tables, scored_rows

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 72em; margin: 2em auto; padding: 0 1em; color: #222 }
table { border-collapse: collapse; margin: 1em 0; font-variant-numeric: tabular-nums; font-size: .9em }
td, th { padding: .3em .8em; border-bottom: 1px solid #ddd; text-align: right }
td:first-child, th:first-child { text-align: left; overflow-wrap: anywhere; min-width: 7em }
img { width: 100% } details { margin: .6em 0 } summary { cursor: pointer } p.note, blockquote { color: #555 }
"""
_NOTES = {
    "Scores": "Percentages, with 95% intervals. They cover the choice of questions, and not that of the training seed.",
    "Paired differences": "On the same questions. A p below 0.05 is unlikely to be luck; among many, one may be.",
    "Errors": "Answers that are no exact match, by whether a passage that was read holds a gold answer.",
    "Passages read": "The same ranking, read to different depths.",
}


def report_html(findings: dict[str, Any], log: Path | None) -> str:
    extras = {
        "Scores": lambda: _image(plots.scores_plot(scored_rows(findings)), "The scores as bars"),
        "Errors": lambda: "".join(_examples(kind, found["examples"]) for kind, found in findings["errors"].items()),
        "Passages read": lambda: _image(plots.sweep_plot(findings["sweep"]), "EM and F1 by K"),
    }
    body = "".join(
        f'<h2>{title}</h2><p class="note">{_NOTES[title]}</p>{_table(cells)}{extras.get(title, str)()}'
        for title, cells in findings_tables(findings).items()
    )
    if log is not None and (curves := plots.learning_plot(log)):
        body += f"<h2>Training</h2>{_image(curves, 'Losses and interim scores by step')}"
    name = escape(findings["name"])
    head = f'<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>{name}</title>'
    return f'<!doctype html>\n<html lang="en">{head}<style>{_STYLE}</style><h1>{name}</h1>{body}</html>\n'


def _table(cells: Cells) -> str:
    def row(tag: str, values: Iterable[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(value)}</{tag}>" for value in values) + "</tr>"

    return f"<table>{row('th', cells[0])}{''.join(row('td', values) for values in cells[1:])}</table>"


def _image(svg: str, description: str) -> str:
    return f'<img alt="{description}" src="data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}">'


def _examples(kind: str, examples: list[dict[str, Any]]) -> str:
    items = [
        f"<details><summary><b>{escape(example['question'])}</b><br>Gold: {escape(' | '.join(example['answers']))}<br>"
        f"Answer: {escape(example['prediction'] or '(none)')} (F1 {100 * example['f1']:.0f})</summary>"
        f"<blockquote>{escape(example['passage']['text'] if example['passage'] else '')}</blockquote></details>"
        for example in examples
    ]
    return f"<h3>{kind.capitalize()}</h3>{''.join(items)}" if items else ""
