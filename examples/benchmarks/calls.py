"""The operator calls of a training step as a GPU would get them, and the points at which it would be waited for.

No GPU is needed: the code for one runs on a CPU, on random models with the layers of MiniLM and flan-t5-small. They are
a sixteenth as wide, and the chunks are scaled to match. Counts say nothing of a kernel's time. There is no dropout,
which a GPU fuses into its attention and a CPU does not.
"""

import argparse
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from contenders import Ours, Plain
from emdr2_hf import EMDR2ForOpenQA, load_questions
from emdr2_hf.backbones import chunks
from emdr2_hf.cli.trials import Shape, write_backbones, write_data
from measure import table

NARROWER = 16
SHAPE = Shape(
    {"hidden_size": 24, "num_hidden_layers": 6, "num_attention_heads": 1, "intermediate_size": 96},
    {"d_model": 32, "d_kv": 24, "num_heads": 1, "d_ff": 64, "num_layers": 8, "feed_forward_proj": "gated-gelu"},
    words=32_122,
)
WAITING = ("item", "tolist", "cpu", "nonzero", "unique", "__bool__", "__int__", "__float__", "__index__")


class Calls(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        return func(*args, **(kwargs or {}))


class Waits(TorchFunctionMode):
    count = 0

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += getattr(func, "__name__", "") in WAITING
        return func(*args, **(kwargs or {}))


def counts(batch_size: int, top_k: int, gigabytes: list[int]) -> dict[str, tuple[int, int]]:
    with tempfile.TemporaryDirectory() as name:
        write_backbones(folder := Path(name), SHAPE)
        write_data(folder, SHAPE, max(200, top_k), (110, 190))
        backbones = str(folder / "retriever"), str(folder / "reader")
        model, plain = EMDR2ForOpenQA.from_backbones(*backbones), Plain(*backbones).eval()
        model.index_passages(folder / "passages.jsonl", split="never")
        rows = load_questions(folder / "questions.jsonl")[:batch_size]
    example = rows["question"], model.retrieve(rows["question"], top_k), [gold[0] for gold in rows["answers"]]

    def count(contender: Any) -> tuple[int, int]:
        with Calls() as calls, Waits() as waits:
            contender.loss(*example).backward()
        contender.zero_grad()
        return calls.count, waits.count

    found = {"plain": count(plain)}
    for size in gigabytes:
        real = chunks.gpu_budget(size * 2**30)
        budget = replace(real, states=real.states // NARROWER)
        with patch.object(chunks, "CPU_BUDGET", budget), patch.object(torch.Tensor, "is_cpu", False):
            found[f"ours, for a card of {size} GB"] = count(Ours(model))
    return found


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--top-k", type=int, default=50)
    parser.add_argument("--gigabytes", nargs="+", type=int, default=[80, 24])
    flags = parser.parse_args(argv)
    found = counts(flags.batch_size, flags.top_k, flags.gigabytes)
    rows = [[name, f"{calls:,} ({calls / found['plain'][0]:.2f}x)", waits] for name, (calls, waits) in found.items()]
    print(table([f"{flags.batch_size} questions, K = {flags.top_k}", "Operator calls", "Waits"], rows))


if __name__ == "__main__":
    main()
