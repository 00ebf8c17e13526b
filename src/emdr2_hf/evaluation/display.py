"""Scores as tables and as text for a terminal."""

from collections.abc import Mapping
from typing import Any

from emdr2_hf._words import counted, inert

Cells = list[list[str]]
_TITLES = {"exact_match": "EM", "f1": "F1"}
_EXAMPLES_SHOWN = 2


def metric_title(name: str) -> str:
    return _TITLES.get(name, name)


def score_table(corner: str, rows: Mapping[str, Mapping[str, float]]) -> str:
    """A Markdown table with one row of percentages for each named set of scores."""
    names = list(next(iter(rows.values())))
    body = [[label, *(f"{100 * scores[name]:.1f}" for name in names)] for label, scores in rows.items()]
    return _markdown([[corner, *map(metric_title, names)], *body])


def scored_rows(findings: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {findings["name"]: findings, **findings["compared"]}


def findings_tables(findings: dict[str, Any]) -> dict[str, Cells]:
    """The tables of `analyse`'s result, by title."""
    names, count = list(findings["scores"]), findings["questions"]

    def scores(corner: str, names: list[str], rows: dict[str, Any]) -> Cells:
        def cell(row: dict[str, Any], name: str) -> str:
            return _percentages("{:.1f} ({:.1f} to {:.1f})", row["scores"][name], *row["intervals"][name])

        body = [[label, *(cell(row, n) if n in row["scores"] else "" for n in names)] for label, row in rows.items()]
        return [[corner, *map(metric_title, names)], *body]

    def gap(test: dict[str, Any]) -> str:
        chance = "p < 0.001" if test["p"] < 0.001 else f"p = {test['p']:.3f}"
        return _percentages("{:+.1f} ({:+.1f} to {:+.1f})", test["difference"], *test["interval"]) + f", {chance}"

    compared = findings["compared"].items()
    gaps = [[label, *(gap(row["paired"][n]) if n in row["paired"] else "" for n in names)] for label, row in compared]
    errors = [[kind, f"{row['count']:,}", f"{row['count'] / count:.1%}"] for kind, row in findings["errors"].items()]
    tables = {
        "Scores": scores(f"{counted(count, 'question')}, 95% intervals", names, scored_rows(findings)),
        "Answers by kind": kind_cells(findings["kinds"]),
        "Paired differences": [["Gain over", *map(metric_title, names)], *gaps],
        "Stages": scores("Ranked by", [name for name in names if "recall" in name], findings["stages"]),
        "Errors": [["No exact match", "Questions", "Share"], *errors],
        "Passages read": scores("K", ["exact_match", "f1"], findings["sweep"]),
        "Confidence": _threshold_cells(findings["confidence"]) if findings["confidence"] else [],
    }
    return {title: cells for title, cells in tables.items() if len(cells) > 1}


def kind_cells(kinds: Mapping[str, Mapping[str, int]]) -> Cells:
    rows = [["Kind of question", "Questions", "Right", "Wrong", "Declined"]]
    for kind, counts in kinds.items():
        total = sum(counts.values())
        rows.append([kind, f"{total:,}", *(f"{count:,} ({count / total:.0%})" for count in counts.values())])
    return rows


def findings_text(findings: dict[str, Any]) -> str:
    examples = [
        inert(f"{kind}: {example['question']} Gold: {example['answers'][0]!r}. Answer: {example['prediction']!r}.")
        for kind, found in findings["errors"].items()
        for example in found["examples"][:_EXAMPLES_SHOWN]
    ]
    tables = map(_markdown, findings_tables(findings).values())
    notes = [findings["confidence"] and confidence_note(findings["confidence"]), *findings["notes"]]
    return "\n\n".join(filter(None, [*tables, *notes, "\n".join(examples)]))


def confidence_text(found: dict[str, Any]) -> str:
    return f"{_markdown(_threshold_cells(found))}\n\n{confidence_note(found)}"


def confidence_note(found: dict[str, Any]) -> str:
    return (
        f"The calibration error is {found['calibration_error']:.3f}, on {counted(found['questions'], 'question')} "
        f"that the fit did not see. A phrase is right if its F1 is at least {found['min_f1']:g}."
    )


def _threshold_cells(found: dict[str, Any]) -> Cells:
    titles = {"answered": "Answered, %", "right": "Right of those, %"}
    if found["unanswerable"]:
        titles["unanswerable_declined"] = f"Declined of {found['unanswerable']:,} unanswerable, %"
    rows = [
        [f"{row['threshold']:g}", *("" if row[name] is None else f"{100 * row[name]:.1f}" for name in titles)]
        for row in found["thresholds"]
    ]
    return [["min_confidence", *titles.values()], *rows]


def _percentages(template: str, *shares: float) -> str:
    return template.format(*(100 * share for share in shares))


def _markdown(cells: Cells) -> str:
    first, *widths = (max(5, *map(len, column)) for column in zip(*cells, strict=True))
    lines = [[label.ljust(first), *map(str.rjust, values, widths)] for label, *values in cells]
    lines.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in widths)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
