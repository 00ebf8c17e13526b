"""The report's figures, as SVG. One that would show nothing is None."""

import io
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from emdr2_hf.evaluation.display import is_figure, metric_title, score_with_interval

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
    figure.savefig(text := io.StringIO(), format="svg", metadata={"Date": None})
    return text.getvalue()
