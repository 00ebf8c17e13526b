"""Time and memory of a training step and of an answer: a plain implementation, RAG and this package, in turns.

Each turn is a new batch of questions, with the same retrieved passages and the same precision for all. A step is
forward and backward with dropout, then AdamW at a rate of 0, which keeps the weights equal.

Before each turn, freed memory goes back to the system, so that the turn's needs show. Getting it again takes time that
a running loop does not spend. With --loop, each contender takes its questions in a row after an untimed one, and on a
CPU only time is reported.
"""

import argparse
import functools
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from contenders import Ours, Plain, Rag
from emdr2_hf import load_questions
from measure import Cost, free_bytes, hardware, indexed_model, measure, model_parser, table

Costs = dict[tuple[str, str, int], list[Cost]]  # by task, contender and K
PAIR = ("plain", "ours")


def step(contender: Any, optimizer: torch.optim.Optimizer, precision: torch.autocast, *example: Any) -> None:
    with precision:
        loss = contender.train().loss(*example)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def answer(contender: Any, precision: torch.autocast, questions: list[str], groups: Any, _gold: Any) -> list[str]:
    with precision:
        return contender.eval().answer(questions, groups)


def run(flags: argparse.Namespace) -> Costs:
    model = indexed_model(flags, prior_weight=0.0)  # as in the paper; the prior costs nothing
    plain = Plain(flags.retriever, flags.reader).to(flags.device)
    stock, own = (torch.optim.AdamW(module.parameters(), lr=0.0, fused=True) for module in (plain, model))
    rag, ours = Rag(plain), Ours(model)
    work = {
        ("answer", "plain"): functools.partial(answer, plain),
        ("answer", "RAG"): functools.partial(answer, rag),
        ("answer", "ours"): functools.partial(answer, ours),
        ("step", "plain"): functools.partial(step, plain, stock),
        ("step", "RAG"): functools.partial(step, rag, stock),
        ("step", "ours"): functools.partial(step, ours, own),
        ("step", "ours, low_memory"): functools.partial(step, Ours(model, low_memory=True), own),
    }
    work = {key: job for key, job in work.items() if flags.peers or key[1] in PAIR}
    precision = torch.autocast(flags.device.type, torch.bfloat16, enabled=flags.precision == "bf16")
    work = {key: functools.partial(job, precision) for key, job in work.items() if key[0] in flags.tasks}
    rows = load_questions(flags.questions)

    def example(turn: int, k: int) -> tuple[Any, ...]:
        batch = rows[[turn * flags.batch_size + n for n in range(flags.batch_size)]]
        return batch["question"], model.retrieve(batch["question"], k), [gold[0] for gold in batch["answers"]]

    for warm_up in work.values():
        warm_up(*example(-1, 2))
    costs: Costs = defaultdict(list)
    per_passage: dict[tuple[str, str], float] = defaultdict(float)
    for k in sorted(flags.top_k):
        measure(lambda: None, flags.device)  # hands back what the last turn freed
        fitting = [key for key in work if 1.1 * k * per_passage[key] < free_bytes(flags.device)]
        turns = [(key, turn) for turn in range(flags.turns) for key in fitting]
        if flags.loop:
            turns = [(key, turn) for key in fitting for turn in range(-1, flags.turns)]
        added: dict[tuple[str, str], int] = defaultdict(int)
        for key, turn in turns:
            job = functools.partial(work[key], *example(turn, k))
            cost = measure(job, flags.device, fresh_memory=turn < 0 or not flags.loop)
            if turn >= 0:
                costs[*key, k].append(cost)
                print(f"K = {k}, {' by '.join(key)}: {cost.seconds:.3g} s", flush=True)
            added[key] = max(added[key], cost.added_bytes)
        per_passage |= {key: size / k for key, size in added.items()}
    return dict(costs)


def seconds(costs: list[Cost]) -> float:
    return fmean(cost.seconds for cost in costs)


def gigabytes(costs: list[Cost]) -> float:
    return fmean(cost.added_bytes for cost in costs) / 1e9


PANELS = (
    ("Training step, s", "step", seconds),
    ("Answer, s", "answer", seconds),
    ("Step memory, GB", "step", gigabytes),
)


def report(costs: Costs, depths: list[int], panels: list[Any]) -> None:
    for title, task, value in panels:

        def cell(name: str, k: int, task: str = task, value: Any = value) -> str:
            if (task, name, k) not in costs:
                return "does not fit"
            own, baseline = value(costs[task, name, k]), costs.get((task, "plain", k))
            return f"{own:.3g}" + (f" ({value(baseline) / own:.1f}x)" if baseline and own and name != "plain" else "")

        names = dict.fromkeys(name for kind, name, _ in costs if kind == task)
        print(table([title, *(f"K = {k}" for k in depths)], [[n, *(cell(n, k) for k in depths)] for n in names]))
    pairs = [zip(*(costs.get(("answer", name, k), []) for name in PAIR), strict=False) for k in depths]
    texts = (zip(plain.result, ours.result, strict=True) for pair in pairs for plain, ours in pair)
    if same := [plain == ours for batch in texts for plain, ours in batch]:
        print(f"{sum(same)} of {len(same)} answers equal the plain implementation's.")


def plot(costs: Costs, path: Path, panels: list[Any]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.2), layout="constrained")
    for axes, (title, task, value) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        for name in dict.fromkeys(name for kind, name, _ in costs if kind == task):
            points = {k: value(found) for (kind, who, k), found in costs.items() if (kind, who) == (task, name)}
            axes.plot(list(points), list(points.values()), marker="o", label=name)
        axes.set(title=title, xlabel="Passages read (K)", xticks=sorted({k for *_, k in costs}), ylim=(0, None))
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)


def main(argv: list[str] | None = None) -> None:
    parser = model_parser(__doc__)
    parser.add_argument("--top-k", nargs="+", type=int, default=[8, 20, 50, 100])
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=1, help="questions per turn")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--tasks", nargs="+", choices=["step", "answer"], default=["step", "answer"])
    parser.add_argument("--no-peers", dest="peers", action="store_false", help="leave out RAG and low_memory")

    parser.add_argument("--loop", action="store_true", help="time a running loop, which reuses its memory")
    parser.add_argument("--plot", type=Path, help="image to write; needs matplotlib")
    flags = parser.parse_args(argv)
    costs = run(flags)
    print(f"\n{hardware(flags.device)}, {flags.precision}; per cell, {flags.turns} x {flags.batch_size} questions\n")
    timed_only = flags.loop and flags.device.type == "cpu"
    panels = [panel for panel in PANELS if panel[1] in flags.tasks and not (timed_only and panel[2] is gigabytes)]
    report(costs, sorted(flags.top_k), panels)
    if flags.plot:
        plot(costs, flags.plot, panels)


if __name__ == "__main__":
    main()
