"""The report's figures, as SVG."""

import io
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from emdr2_hf.evaluation.display import metric_title

_SMOOTHED_POINTS = 50


def scores_plot(rows: dict[str, dict[str, Any]]) -> str:
    figure, (axes,) = _figure(1)
    names, width = list(next(iter(rows.values()))["scores"]), 0.8 / len(rows)
    bars = []
    for number, row in enumerate(rows.values()):
        shown = [name for name in names if name in row["scores"]]
        places = [names.index(name) + (number + 0.5) * width - 0.4 for name in shown]
        heights, reach = _with_reach([(row, name) for name in shown])
        bars.append(axes.bar(places, heights, width, yerr=reach, capsize=2))
    axes.set(xticks=range(len(names)), xticklabels=[metric_title(name) for name in names], ylabel="%", ylim=(0, 100))
    labels = [label.replace("$", r"\$") for label in rows]
    figure.legend(bars, labels, loc="outside upper center", ncols=min(3, len(rows)), frameon=False)
    return _svg(figure)


def sweep_plot(sweep: dict[str, dict[str, Any]]) -> str:
    figure, (axes,) = _figure(1)
    depths = [int(k) for k in sweep]
    for name in ("exact_match", "f1"):
        axes.errorbar(
            depths,
            *_with_reach([(row, name) for row in sweep.values()]),
            marker="o",
            capsize=2,
            label=metric_title(name),
        )
    axes.set(xticks=depths, xlabel="Passages read (K)", ylabel="%", ylim=(0, None))
    axes.legend(frameon=False)
    return _svg(figure)


def coverage_plot(curves: dict[str, list[list[float]]]) -> str:
    figure, (axes,) = _figure(1)
    for label, points in curves.items():
        axes.plot(*100 * np.array(points).T, label=f"by {label}")
    axes.set(xlabel="Questions answered, %", ylabel="Right of those, %", xlim=(0, 100), ylim=(0, 102))
    axes.legend(frameon=False, loc="lower left")
    return _svg(figure)


def learning_plot(log: Path) -> str | None:
    """The losses and interim scores in a run's log.jsonl."""
    series: dict[str, dict[int, float]] = {}
    for line in map(json.loads, log.read_text(encoding="utf-8").splitlines()):
        for name, value in line.items():
            if value is not None:
                series.setdefault(name, {})[line["step"]] = value
    losses = [name for name in ("train/reader_loss", "train/retriever_loss") if any(series.get(name, {}).values())]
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


def _with_reach(cells: Iterable[tuple[dict[str, Any], str]]) -> tuple[np.ndarray, np.ndarray]:
    """Percentages, and how far their intervals reach down and up."""
    mean, low, high = 100 * np.array([[row["scores"][name], *row["intervals"][name]] for row, name in cells]).T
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
