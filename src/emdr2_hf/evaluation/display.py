"""Scores as tables and as text for a terminal."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from emdr2_hf.core.words import counted, inert

Cells = list[list[str]]
_TITLES = {"exact_match": "EM", "f1": "F1"}
_EXAMPLES_SHOWN = 2


def metric_title(name: str) -> str:
    return _TITLES.get(name, name)


def is_figure(value: Any) -> bool:
    """Whether there is a number to show. Tables leave the others blank, and plots leave them out."""
    return isinstance(value, int | float) and math.isfinite(value)


def score_with_interval(row: Mapping[str, Any], name: str) -> list[float] | None:
    """A score and the two ends of its interval, if the row has them."""
    figures = [row["scores"].get(name), *(row["intervals"].get(name) or [None, None])]
    return figures if all(map(is_figure, figures)) else None


def score_table(corner: str, rows: Mapping[str, Mapping[str, float]]) -> str:
    """A Markdown table with one row of percentages for each named set of scores."""
    names = list(dict.fromkeys(name for scores in rows.values() for name in scores))
    body = [[label, *(_percentages("{:.1f}", scores.get(name)) for name in names)] for label, scores in rows.items()]
    return _markdown([[corner, *map(metric_title, names)], *body])


def scored_rows(findings: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {findings["name"]: findings, **findings["compared"]}


def findings_tables(findings: dict[str, Any]) -> dict[str, Cells]:
    """The tables of `analyse`'s result, by title."""
    names = list(findings["scores"])
    count = findings["questions"]
    tables = {
        "Scores": _score_cells(f"{counted(count, 'question')}, 95% intervals", names, scored_rows(findings)),
        "Answers by kind": kind_cells(findings["kinds"]),
        "Paired differences": _gap_cells(names, findings["compared"]),
        "Stages": _score_cells("Ranked by", [name for name in names if "recall" in name], findings["stages"]),
        "Errors": _error_cells(findings["errors"], count),
        "Passages read": _score_cells("K", ["exact_match", "f1"], findings["sweep"]),
        "Confidence": _threshold_cells(findings["confidence"]) if findings["confidence"] else [],
    }
    return {title: cells for title, cells in tables.items() if _has_figures(cells)}


def _has_figures(cells: Cells) -> bool:
    return any(any(values) for _, *values in cells[1:])


def _score_cells(corner: str, names: list[str], rows: Mapping[str, Any]) -> Cells:
    cells = [[corner, *map(metric_title, names)]]
    for label, row in rows.items():
        found = [score_with_interval(row, name) for name in names]
        cells.append([label, *(_percentages("{:.1f} ({:.1f} to {:.1f})", *own) if own else "" for own in found)])
    return cells


def _gap_cells(names: list[str], compared: Mapping[str, Any]) -> Cells:
    cells = [["Gain over", *map(metric_title, names)]]
    for label, row in compared.items():
        cells.append([label, *(_gap(row["paired"].get(name)) for name in names)])
    return cells


def _gap(test: dict[str, Any] | None) -> str:
    if not test:
        return ""
    gap = _percentages("{:+.1f} ({:+.1f} to {:+.1f})", test["difference"], *test["interval"])
    if not gap or not is_figure(test["p"]):
        return gap
    return f"{gap}, p < 0.001" if test["p"] < 0.001 else f"{gap}, p = {test['p']:.3f}"


def _error_cells(errors: Mapping[str, Any], questions: int) -> Cells:
    rows = [[kind, f"{row['count']:,}", f"{row['count'] / questions:.1%}"] for kind, row in errors.items()]
    return [["Kind of error", "Questions", "Share"], *rows]


def kind_cells(kinds: Mapping[str, Mapping[str, int]]) -> Cells:
    rows = [["Kind of question", "Questions", "Right", "Wrong", "Declined"]]
    for kind, counts in kinds.items():
        total = sum(counts.values())
        if total:
            rows.append([kind, f"{total:,}", *(f"{count:,} ({count / total:.0%})" for count in counts.values())])
    return rows


def findings_text(findings: dict[str, Any]) -> str:
    parts = [_markdown(cells) for cells in findings_tables(findings).values()]
    parts.append(inexact_note(findings["answers"]))
    if findings["confidence"]:
        parts.append(confidence_note(findings["confidence"]))
    parts += findings["notes"]
    parts.append(_examples_text(findings["errors"]))
    return "\n\n".join(filter(None, parts))


def _examples_text(errors: Mapping[str, Any]) -> str:
    lines = []
    for kind, found in errors.items():
        for example in found["examples"][:_EXAMPLES_SHOWN]:
            said = example["answer"] or example["withheld"]
            lines.append(
                inert(f"{kind}: {example['question']} Gold: {example['answers'][0]!r}. Answer: {said!r:.200}.")
            )
    if not lines:
        return ""
    total = sum(found["count"] for found in errors.values())
    heading = f"{len(lines)} of {counted(total, 'error')}. The page from --report or save() lists every question."
    return "\n".join([heading, *lines])


def inexact_note(entries: Sequence[Mapping[str, Any]]) -> str:
    """Why there are fewer errors than EM suggests."""
    count = sum(entry["outcome"] == "right" and not entry["exact_match"] for entry in entries)
    return f"{counted(count, 'answer is', 'answers are')} right without being an exact match." if count else ""


def confidence_text(found: dict[str, Any]) -> str:
    return f"{_markdown(_threshold_cells(found))}\n\n{confidence_note(found)}"


def confidence_note(found: dict[str, Any]) -> str:
    error = f"{found['calibration_error']:.3f}" if is_figure(found["calibration_error"]) else "unknown"
    return (
        f"The calibration error is {error}, on {counted(found['questions'], 'question')} "
        f"that the fit did not see. A phrase is right if its F1 is at least {found['min_f1']:g}."
    )


def _threshold_cells(found: dict[str, Any]) -> Cells:
    titles = {"answered": "Answered, %", "right": "Right of those, %"}
    if found["unanswerable"]:
        titles["unanswerable_declined"] = f"Declined of {found['unanswerable']:,} unanswerable, %"
    rows = [
        [f"{row['threshold']:g}", *(_percentages("{:.1f}", row[name]) for name in titles)]
        for row in found["thresholds"]
    ]
    return [["min_confidence", *titles.values()], *rows]


def _percentages(template: str, *shares: Any) -> str:
    if not all(map(is_figure, shares)):
        return ""
    return template.format(*(100 * share for share in shares))


def _markdown(cells: Cells) -> str:
    first, *widths = (max(5, *map(len, column)) for column in zip(*cells, strict=True))
    lines = [[label.ljust(first), *map(str.rjust, values, widths)] for label, *values in cells]
    lines.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in widths)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
