"""An evaluation's findings as a report, and as a page that needs no other file, no script and no network."""

import base64
import importlib.util
import io
import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from emdr2_hf.core.words import counted
from emdr2_hf.evaluation.display import (
    confidence_note,
    findings_tables,
    findings_text,
    inexact_note,
    is_figure,
    metric_title,
    score_with_interval,
    scored_rows,
)
from emdr2_hf.evaluation.files import require_writable
from emdr2_hf.evaluation.findings import NOT_ASKED
from emdr2_hf.evaluation.grading import (
    BADLY_CUT,
    MISREAD,
    NOT_DECLINED,
    NOT_RETRIEVED,
    OUTCOMES,
    RANKED_OUT,
    SOURCE_UNKNOWN,
)
from emdr2_hf.storage.files import StrPath, write_whole

# What the report's tables and terms mean, for a reader who is new to them.


OUTCOME_MEANINGS = {
    "right": "The answer says what a gold answer says. It may be longer or shorter, as “240” for “240 hours”.",
    "wrong": "An answer was given, and it does not match a gold answer.",
    "declined": "No answer was given. That is what an unanswerable question should get.",
    NOT_ASKED: "The question is unanswerable, and there was no index to search for it.",
}
ERRORS = {
    NOT_RETRIEVED: "The search found no right passage, so the reader had no chance.",
    RANKED_OUT: "The search found a right passage, but ranked it too low for it to be read.",
    MISREAD: "A right passage was read, but the answer says something else.",
    BADLY_CUT: "The answer is too small a part of a gold answer, or buries one in too much text.",
    SOURCE_UNKNOWN: "The gold answer is yes, no or in no passage, so search and reading cannot be told apart.",
    NOT_DECLINED: "The documents do not cover the question, and yet it got an answer.",
}
INTRODUCTIONS = {
    "Scores": "Percentages, and higher is better. They score each answer's short phrase, even if it was withheld.",
    "Answers by kind": "Whole answers, as a person gets them under the model's thresholds.",
    "Paired differences": "How many points this model is ahead of each other one, on the same questions.",
    "Stages": "Recall before and after the re-ranker, which takes a closer look at the search's best passages.",
    "Errors": "Why the best answer was not right, whether it was given or withheld. Only answerable questions count.",
    "Passages read": "The scores when the reader gets the best K passages of the same search.",
    "Confidence": "What each threshold would do. A higher one gives fewer answers, of which more should be right.",
}
TERMS = {
    "Scores": {
        "Gold answer": "An answer that your file of questions gives as the right one.",
        "EM": "Exact match: the share of answers that equal a gold answer, apart from case, punctuation and articles.",
        "F1": "The mean overlap in words of an answer and a gold answer. “240” for “240 hours” has EM 0 and F1 67.",
        "recall@k": "The share of questions with a right passage among the search's first k. A right passage holds a "
        "gold answer, or is from the source that the question names.",
        "95% interval": "The range in brackets, where the score on many more such questions is likely to lie. "
        "It does not cover the luck of a training run.",
    },
    "Answers by kind": {
        "factoid, yesno, howto": "Questions that ask for a fact, for yes or no, and for steps.",
        "nearmiss, offtopic, unanswerable": "Questions that the documents do not cover, and that should be declined.",
    },
    "Paired differences": {
        "p": "How often luck alone would give a gap this large between two equally good models. Below 0.05, the gap "
        "is unlikely to be luck, though among many comparisons one may be.",
    },
    "Errors": {kind: meaning for kind, meaning in ERRORS.items() if kind != NOT_DECLINED},
    "Confidence": {
        "Confidence": "The model's own estimate of the chance that its answer is right.",
        "min_confidence": "The threshold: the model declines when its confidence is lower.",
        "Calibration": "Whether the confidence can be taken at its word: of the answers at 80%, four in five should "
        "be right. The calibration error is the average gap, from 0 (none) to 1.",
    },
}


# The report's figures, as SVG. One that would show nothing is None.


_SMOOTHED_POINTS = 50


def scores_plot(rows: dict[str, dict[str, Any]]) -> str | None:
    """Bars for the scores that the first row has."""
    names = list(next(iter(rows.values()))["scores"])
    found = {label: _scores_of(row, names) for label, row in rows.items()}
    shown = {label: scores for label, scores in found.items() if scores}
    if not shown:
        return None
    figure, (axes,) = _figure(1)
    bars, width = [], 0.8 / len(shown)
    for number, scores in enumerate(shown.values()):
        places = [names.index(name) + (number + 0.5) * width - 0.4 for name in scores]
        heights, reach = _with_reach(scores.values())
        bars.append(axes.bar(places, heights, width, yerr=reach, capsize=2))
    axes.set(xticks=range(len(names)), xticklabels=[metric_title(name) for name in names], ylabel="%", ylim=(0, 100))
    labels = [label.replace("$", r"\$") for label in shown]
    figure.legend(bars, labels, loc="outside upper center", ncols=min(3, len(shown)), frameon=False)
    return _svg(figure)


def sweep_plot(sweep: dict[str, dict[str, Any]]) -> str | None:
    lines: dict[str, dict[int, list[float]]] = {}
    for depth, row in sweep.items():
        for name, figures in _scores_of(row, ["exact_match", "f1"]).items():
            lines.setdefault(name, {})[int(depth)] = figures
    if not lines:
        return None
    figure, (axes,) = _figure(1)
    for name, points in lines.items():
        axes.errorbar(list(points), *_with_reach(points.values()), marker="o", capsize=2, label=metric_title(name))
    axes.set(xticks=[int(depth) for depth in sweep], xlabel="Passages read (K)", ylabel="%", ylim=(0, None))
    axes.legend(frameon=False)
    return _svg(figure)


def coverage_plot(curves: dict[str, list[list[float]]]) -> str | None:
    shown = {}
    for label, points in curves.items():
        whole = [point for point in points if all(map(is_figure, point))]
        if whole:
            shown[label] = whole
    if not shown:
        return None
    figure, (axes,) = _figure(1)
    for label, points in shown.items():
        axes.plot(*100 * np.array(points).T, label=f"by {label}")
    axes.set(xlabel="Questions answered, %", ylabel="Right of those, %", xlim=(0, 100), ylim=(0, 102))
    axes.legend(frameon=False, loc="lower left")
    return _svg(figure)


def learning_plot(log: Path) -> str | None:
    """The losses and interim scores in a run's log.jsonl."""
    series = _logged_series(log)
    names = ("train/reader_loss", "train/span_reader_loss", "train/retriever_loss")
    losses = [name for name in names if any(series.get(name, {}).values())]
    scores = [name for name in series if name.startswith("eval/")]
    if not losses:
        return None
    figure, panels = _figure(len(losses) + bool(scores))
    for axes, name in zip(panels, losses, strict=False):
        steps, values = np.array(list(series[name].items())).T
        groups = np.array_split(np.arange(len(steps)), max(1, min(_SMOOTHED_POINTS, len(steps) // 5)))
        axes.plot(steps, values, color="0.8")
        axes.plot([steps[group].mean() for group in groups], [values[group].mean() for group in groups])
        axes.set(title=name.removeprefix("train/").replace("_", " ").capitalize(), xlabel="Step")
    for name in scores:
        label = metric_title(name.removeprefix("eval/"))
        panels[-1].plot(list(series[name]), [100 * value for value in series[name].values()], marker="o", label=label)
    if scores:
        panels[-1].set(title="Eval questions, %", xlabel="Step", ylim=(0, 100))
        panels[-1].legend(frameon=False, fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5))
    return _svg(figure)


def _logged_series(log: Path) -> dict[str, dict[int, float]]:
    """Each logged value, by step."""
    series: dict[str, dict[int, float]] = {}
    for line in log.read_bytes().splitlines():
        try:
            values = json.loads(line)
        except ValueError:  # a run that was killed may have left half a line
            continue
        if not isinstance(values, dict) or not is_figure(values.get("step")):
            continue
        for name, value in values.items():
            if is_figure(value):
                series.setdefault(name, {})[values["step"]] = value
    return series


def _scores_of(row: dict[str, Any], names: list[str]) -> dict[str, list[float]]:
    """Those of the named scores that the row has, each with its interval."""
    found = {name: score_with_interval(row, name) for name in names}
    return {name: figures for name, figures in found.items() if figures}


def _with_reach(scores: Iterable[list[float]]) -> tuple[np.ndarray, np.ndarray]:
    """Percentages, and how far their intervals reach down and up."""
    mean, low, high = 100 * np.array(list(scores)).T
    return mean, np.abs([mean - low, high - mean])


def _figure(panels: int) -> tuple[Any, Any]:
    from matplotlib.figure import Figure  # it takes a second to import

    figure = Figure(figsize=(9, 3), layout="constrained")
    axes = figure.subplots(1, panels, squeeze=False)[0]
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _svg(figure: Any) -> str:
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata={"Date": None})
    return text.getvalue()


# An evaluation's findings as HTML that needs no other file, no script and no network.


@dataclass(frozen=True)
class _Plot:
    description: str
    address: str


def whole_page(findings: dict[str, Any], log: Path | None) -> str:
    """The tables, and then every question."""
    outcomes = Counter(entry["outcome"] for entry in findings["answers"])
    errors = Counter(entry["error"] for entry in findings["answers"])
    filters = {
        "Outcome": {name: outcomes[name] for name in OUTCOME_MEANINGS if outcomes[name] or name in OUTCOMES},
        "Kind of error": {name: errors[name] for name in ERRORS if errors[name]},
    }
    return _render("page.html", findings, log, filters=filters, meanings=OUTCOME_MEANINGS | ERRORS)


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
        introductions=INTRODUCTIONS,
        terms=TERMS,
        remarks=remarks,
        can_draw=can_draw,
        plots=_plots(findings, log) if can_draw else {},
        **values,
    )


def _plots(findings: dict[str, Any], log: Path | None) -> dict[str, _Plot]:
    """By the title of their section."""
    drawn = {
        "Scores": ("The scores as bars", scores_plot(scored_rows(findings))),
        "Passages read": ("EM and F1 by K", sweep_plot(findings["sweep"])),
    }
    if findings["confidence"]:
        drawn["Confidence"] = ("Accuracy by coverage", coverage_plot(findings["confidence"]["curves"]))
    if log and log.is_file():
        drawn["Training"] = ("Losses and interim scores by step", learning_plot(log))
    return {title: _Plot(description, _data_address(svg)) for title, (description, svg) in drawn.items() if svg}


def _data_address(svg: str) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"


# An evaluation's findings: as values, as text, and as a page.


class EvaluationReport:
    """What `evaluate_model` found. It prints as tables, and shows itself in a notebook.

    Attributes:
        scores: "exact_match", "f1" and each "recall@k", from 0 to 1.
        intervals: the 95% interval of each.
        kinds: by the kind of question, how many whole answers are `right`, `wrong` and `declined`.
        compared: by the name of a baseline or another run, its `scores`, its `intervals` and the `paired` tests.
        errors: by their kind, the `count` of the wrong answers and the first five as `examples`.
        answers: for every `question`, the `answer` as a person gets it, its `outcome`, any `error`, and its sources.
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
        self.answers: list[dict[str, Any]] = findings["answers"]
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
        """Write one self-contained page that lists every question, and the same findings beside it as .json.

        Args:
            path: the page's file. It has plots if the `plots` extra is installed.

        Example:
            >>> evaluate_model(model, "questions.csv").save("report.html")
        """
        page = Path(path)
        require_writable([page, page.with_suffix(".json")], [])
        write_whole(page.with_suffix(".json"), [json.dumps(self._findings, indent=2), "\n"])
        write_whole(page, [whole_page(self._findings, self._log), "\n"])

    def _repr_html_(self) -> str:
        return notebook_cell(self._findings, self._log)
