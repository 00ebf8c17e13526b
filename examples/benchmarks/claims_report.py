"""The tables and the plot of claims.py, from each question's scores."""

from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from emdr2_hf.evaluation.statistics import interval, paired
from measure import table

Scores = dict[str, list[float]]  # by metric
_MARKERS = {"EM": "o", "F1": "D", "recall@1": "s", "recall@5": "^"}


@dataclass(frozen=True)
class Claim:
    """`reference` labels the row that the others are compared with."""

    title: str
    rows: dict[str, Scores]
    reference: str

    @property
    def metrics(self) -> list[str]:
        return [name for name in _MARKERS if name in self.rows[self.reference]]

    def cell(self, label: str, name: str) -> str:
        """A score with its 95% interval in the reference row, and with that of its paired difference in the others."""
        values, binary = self.rows[label].get(name), name != "F1"
        if values is None:
            return ""
        if label == self.reference:
            spread = "{:.1f} to {:.1f}".format(*(100 * end for end in interval(values, binary)))
        else:
            gap = paired(values, self.rows[self.reference][name], binary)["interval"]
            spread = "{:+.1f} to {:+.1f}".format(*(100 * end for end in gap))
        return f"{100 * fmean(values):.1f} ({spread})"


def tables(claims: list[Claim]) -> str:
    """In Markdown, with the reference's label in bold."""

    def line(claim: Claim, label: str) -> list[str]:
        return [f"**{label}**" if label == claim.reference else label, *(claim.cell(label, m) for m in claim.metrics)]

    return "\n".join(table([c.title, *c.metrics], [line(c, label) for label in c.rows]) for c in claims)


def plot(claims: list[Claim], path: Path) -> None:
    from matplotlib.figure import Figure

    figure, legend = Figure(figsize=(11, 5.5), layout="constrained"), {}
    for axes, claim in zip(figure.subplots(2, 3).flat, claims, strict=True):
        for slot, name in enumerate(claim.metrics):
            color, shift = f"C{list(_MARKERS).index(name)}", 0.17 * (slot - (len(claim.metrics) - 1) / 2)
            for place, scores in enumerate(claim.rows.values()):
                if name in scores:
                    low, high = interval(scores[name], name != "F1")
                    axes.hlines(place + shift, 100 * low, 100 * high, color=color)
                    mean = 100 * fmean(scores[name])
                    (legend[name],) = axes.plot(mean, place + shift, _MARKERS[name], color=color, markersize=4)
        count = len(claim.rows)
        axes.set(
            title=claim.title, xlim=(0, 100), yticks=range(count), yticklabels=claim.rows, ylim=(count - 0.5, -0.5)
        )
        axes.grid(axis="x", color="0.9")
    title = "% of dev questions, with 95% intervals"
    figure.legend(legend.values(), legend, title=title, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=100)
