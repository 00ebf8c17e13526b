"""Where the time of a training step and of an answer goes on a CPU, beside the machine's matrix-product rate."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.profiler import profile

from contenders import Ours
from emdr2_hf import load_questions
from measure import hardware, indexed_model, measure, model_parser, table

PRODUCTS = ("aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm")


def best_rate() -> float:
    """GFLOP/s of a large fp32 product, at its best."""
    matrix = torch.randn(2048, 2048)
    return 2 * 2048**3 / min(measure(lambda: [matrix @ matrix for _ in range(3)]).seconds / 3 for _ in range(4)) / 1e9


def show(title: str, work: Callable[[], Any], rate: float) -> None:
    with profile(with_flops=True) as profiler:
        total = measure(work).seconds
    spent: Counter[str] = Counter()
    for event in profiler.key_averages():
        spent["matrix products" if event.key in PRODUCTS else event.key] += event.self_cpu_time_total / 1e6
    flop = sum(event.flops for event in profiler.key_averages() if event.key in PRODUCTS) / 1e9
    rows = spent.most_common(7)
    rows.append(("the rest", total - sum(time for _, time in rows)))
    print(table([title, "s", "Share"], [[name, f"{time:.2f}", f"{time / total:.0%}"] for name, time in rows]))
    print(f"{flop:.0f} GFLOP of products in {total:.1f} s: {flop / total / rate:.0%} of the best rate.\n")


def main(argv: list[str] | None = None) -> None:
    parser = model_parser(__doc__)
    parser.add_argument("--top-k", type=int, default=50)
    flags = parser.parse_args(argv)
    flags.device = torch.device("cpu")
    ours, row = Ours(indexed_model(flags, prior_weight=0.0)), load_questions(flags.questions)[:1]
    question, gold = row["question"], row["answers"][0][:1]
    passages = ours.model.retrieve(question, flags.top_k)
    ours.train().loss(question, [passages[0][:2]], gold).backward()  # a warm-up
    rate = best_rate()
    print(f"{hardware()}; a large product runs at {rate:.0f} GFLOP/s\n")
    show("Training step", lambda: ours.train().loss(question, passages, gold).backward(), rate)
    show("Answer", lambda: ours.eval().answer(question, passages), rate)


if __name__ == "__main__":
    main()
