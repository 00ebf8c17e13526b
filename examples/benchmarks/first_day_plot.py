"""The plot of `first_day.py`."""

from pathlib import Path

from matplotlib.figure import Figure


def save_plot(path: Path, points: dict[str, tuple[float, float, float]]) -> None:
    """Each system has its seconds for a question, and its percentages of right and of wrong answers."""
    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    for name, (seconds, right, wrong) in points.items():
        axes.scatter(seconds, right, s=70, label=f"{name}: {wrong:.0f}% wrong")
    axes.set(xlabel="Seconds for a question, asked alone", ylabel="Answerable questions that are right, %")
    axes.set(xlim=(0, None), ylim=(0, 100))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower left")
    figure.savefig(path, dpi=110)
