"""The tables and the plot of claims.py, from each question's scores."""

from pathlib import Path
from statistics import fmean

from emdr2_hf.evaluation.uncertainty import interval, paired
from measure import table

Scores = dict[str, list[float]]  # by metric
Claims = dict[str, dict[str, Scores]]  # by title and row; the first row is the one that the others are compared with
SHOWN = ("EM", "recall@1", "recall@5")


def shared_metrics(rows: dict[str, Scores]) -> list[str]:
    """Those that at least two rows have."""
    return [name for name in SHOWN if sum(name in scores for scores in rows.values()) > 1]


def tables(claims: Claims) -> str:
    """The first row has 95% intervals of its scores, and the others of their paired differences from it."""

    def cell(scores: Scores, first: Scores, name: str) -> str:
        if name not in scores:
            return ""
        if scores is first:
            spread = "{:.1f} to {:.1f}".format(*(100 * end for end in interval(scores[name], binary=True)))
        else:
            gap = paired(scores[name], first[name], binary=True)["interval"]
            spread = "{:+.1f} to {:+.1f}".format(*(100 * end for end in gap))
        return f"{100 * fmean(scores[name]):.1f} ({spread})"

    parts = []
    for title, rows in claims.items():
        names, first = shared_metrics(rows), next(iter(rows.values()))
        lines = [[label, *(cell(scores, first, name) for name in names)] for label, scores in rows.items()]
        parts.append(table([title, *names], lines))
    return "\n".join(parts)


def plot(claims: Claims, path: Path) -> None:
    from matplotlib.figure import Figure

    figure, legend = Figure(figsize=(11, 5), layout="constrained"), {}
    for axes, (title, rows) in zip(figure.subplots(2, 3).flat, claims.items(), strict=True):
        for name in shared_metrics(rows):
            number = SHOWN.index(name)
            for place, scores in enumerate(rows.values()):
                if name in scores:
                    height, ends = place + 0.2 * (number - 1), interval(scores[name], binary=True)
                    axes.hlines(height, 100 * ends[0], 100 * ends[1], color=f"C{number}")
                    (legend[name],) = axes.plot(100 * fmean(scores[name]), height, "os^"[number], color=f"C{number}")
        axes.set(title=title, xlim=(0, 100), yticks=range(len(rows)), yticklabels=rows, ylim=(len(rows) - 0.5, -0.5))
        axes.grid(axis="x", color="0.9")
    labels = [f"{name}, % with 95% interval" for name in legend]
    figure.legend(legend.values(), labels, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=100)
