"""What `gradient_mass` and `passage_mass` do to training: the gradient's direction, and the scores against time.

An exact run and an approximate one take the same steps on the same questions, without dropout. They search only the
first passages, so that indexing again is quick, and keep the questions whose answer is among them. Each is scored at
the start, half-way and at the end, on later questions of the same file, with every approximation off.
"""

import argparse
import copy
import functools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from datasets import Dataset

from emdr2_hf import EMDR2ForOpenQA, load_passages, load_questions, metrics
from emdr2_hf.evaluation.uncertainty import paired
from emdr2_hf.modeling.fast import selective
from measure import hardware, model_parser, table

EXACT = {"gradient_mass": 1.0, "passage_mass": 1.0}
SCORES = ("F1", "recall@1", "recall@5")
Rows = list[dict[str, Any]]
Point = tuple[float, dict[str, list[float]]]  # the seconds spent in steps, and each question's scores
truncated = selective.factors


def sampled(norms: np.ndarray, mass: float, random: np.random.Generator) -> np.ndarray:
    """As many passages, drawn in proportion to their norms, and weighted so that the sum has no bias."""
    wanted, chances = truncated(norms, mass).sum(1, keepdims=True), norms + 1e-30
    for _ in range(50):
        chances = np.minimum(1, chances * wanted / chances.sum(1, keepdims=True))
    # Systematic sampling: independent draws might keep no passage at all.
    marks = np.floor(chances.cumsum(1) + random.random((len(norms), 1)))
    return np.diff(marks, axis=1, prepend=0) / chances


def loss(model: EMDR2ForOpenQA, row: dict[str, Any]) -> torch.Tensor:
    return model(**model.prepare(row["question"], row["answers"][0])).loss


def gradient(model: EMDR2ForOpenQA, rows: Rows, settings: dict[str, float], choose: Callable[..., Any]) -> Any:
    """The retriever's and the reader's for a batch, and how many passages a question back-propagates into each."""
    kept: dict[bool, list[int]] = {False: [], True: []}

    def counting(norms: np.ndarray, mass: float) -> np.ndarray:
        factors = choose(norms, mass)
        kept[len(kept[True]) == len(kept[False])].append(np.count_nonzero(factors))  # the reader's turn comes first
        return factors

    model.config.update(EXACT | settings)
    with patch.object(selective, "factors", counting):
        for row in rows:
            loss(model, row).backward()
    parts = [torch.cat([p.grad.flatten() for p in part.parameters()]) for part in (model.retriever, model.reader)]
    model.zero_grad()
    return parts, list(kept.values())


def directions(model: EMDR2ForOpenQA, rows: Rows, flags: argparse.Namespace, when: str) -> None:
    exact, _ = gradient(model, rows, {}, truncated)
    own, drawn = {"gradient_mass": flags.gradient_mass}, functools.partial(sampled, random=np.random.default_rng(0))
    ways = {"truncated": (own, truncated), "sampled": (own, drawn)}
    ways["truncated, with passage_mass"] = own | {"passage_mass": flags.passage_mass}, truncated
    lines = []
    for name, way in ways.items():
        found, kept = gradient(model, rows, *way)
        cosines = [torch.cosine_similarity(a.double(), b.double(), 0) for a, b in zip(found, exact, strict=True)]
        lines.append([name, *(f"{c:.3f}" for c in cosines), *(f"{fmean(n) / flags.top_k:.0%}" for n in kept)])
    header = [f"{when}, a batch of {len(rows)}", "Retriever's cosine", "Reader's", "Retriever keeps", "Reader keeps"]
    print(table(header, lines), flush=True)


def scores(model: EMDR2ForOpenQA, rows: Rows, top_k: int) -> dict[str, list[float]]:
    model.config.update(EXACT)
    questions, gold = [row["question"] for row in rows], [row["answers"] for row in rows]
    found = model.retrieve(questions, max(5, top_k))
    answers = model.answer(questions, top_k, passages=found)
    holds = [[metrics.has_answer(p.text, wanted) for p in hits] for hits, wanted in zip(found, gold, strict=True)]
    f1 = [metrics.f1(answer.text, wanted) for answer, wanted in zip(answers, gold, strict=True)]
    return dict(zip(SCORES, [f1, *([float(any(row[:k])) for row in holds] for k in (1, 5))], strict=True))


def train(model: EMDR2ForOpenQA, rows: Rows, settings: dict[str, float], size: int) -> Iterator[float]:
    """Gives the seconds spent in steps so far, half-way and at the end, when the index is fresh."""
    rates = [{"params": model.retriever.parameters(), "lr": 2e-5}, {"params": model.reader.parameters(), "lr": 3e-4}]
    optimizer, steps, spent = torch.optim.AdamW(rates, fused=True), len(rows) // size, 0.0
    for step in range(1, steps + 1):
        model.config.update(settings)
        started = time.perf_counter()
        for row in rows[(step - 1) * size : step * size]:
            (loss(model, row) / size).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        spent += time.perf_counter() - started
        if step in (steps // 2, steps):
            model.refresh_index()
            yield spent


def plot(curves: dict[str, list[Point]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3), layout="constrained")
    for axes, score in zip(figure.subplots(1, 2), SCORES, strict=False):
        for name, points in curves.items():
            axes.plot([t / 60 for t, _ in points], [100 * fmean(s[score]) for _, s in points], marker="o", label=name)
        axes.set(title=f"Held-out {score}, %", xlabel="Minutes in training steps")
    figure.axes[0].legend(frameon=False)
    figure.savefig(path, dpi=110)


def main(argv: list[str] | None = None) -> None:
    parser = model_parser(__doc__)
    counts = {"top-k": 50, "passage-count": 1750, "steps": 12, "batch-size": 4, "held-out": 200, "scored-top-k": 4}
    for name, default in (counts | {"gradient-mass": 0.9, "passage-mass": 0.9}).items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    parser.add_argument("--plot", type=Path, help="image to write; needs matplotlib")
    flags = parser.parse_args(argv)
    passages = Dataset.from_dict(load_passages(flags.passages)[: flags.passage_count])
    everything, size = "\n".join(passages["text"]).lower(), flags.batch_size
    rows = [row for row in load_questions(flags.questions) if row["answers"][0].lower() in everything]
    trained, held_out = rows[: flags.steps * size], rows[flags.steps * size :][: flags.held_out]
    start = EMDR2ForOpenQA.from_backbones(flags.retriever, flags.reader, top_k=flags.top_k, max_answer_length=48)
    start.to(flags.device).index_passages(passages, split="never")
    directions(start, held_out[:size], flags, "At the start")
    first, curves = (0.0, scores(start, held_out, flags.scored_top_k)), {}
    for name, settings in {"exact": EXACT, "approximate": {key: getattr(flags, key) for key in EXACT}}.items():
        model = copy.deepcopy(start)
        run = train(model, trained, settings, size)
        curves[name] = [first, *((spent, scores(model, held_out, flags.scored_top_k)) for spent in run)]
    directions(model, held_out[:size], flags, "At the end")
    lines = [
        [name, f"{spent:.0f}", *(f"{100 * fmean(values):.1f}" for values in found.values())]
        for name, points in curves.items()
        for spent, found in points
    ]
    tests = [paired(*(curves[run][-1][1][s] for run in ("approximate", "exact")), binary=s != "F1") for s in SCORES]
    print(hardware(flags.device), f"; {len(held_out)} held-out questions\n", sep="")
    print(table(["Run", "Seconds in steps", *SCORES], lines), *zip(SCORES, tests, strict=True), sep="\n")
    if flags.plot:
        plot(curves, flags.plot)


if __name__ == "__main__":
    main()
