"""Sharing work among the processes of a run. Each holds the whole model and the whole index."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object

from emdr2_hf.index.build import PassageEncoder

T = TypeVar("T")


def shared_map(accelerator: Accelerator, function: Callable[[Any], T], items: Sequence[Any]) -> Iterator[T]:
    """`map`, with each item computed by one process and every result given to all."""
    ranks, rank = accelerator.num_processes, accelerator.process_index
    for start in range(0, len(items), ranks):
        yield from gather_object([function(item) for item in items[start + rank : start + rank + 1]])


def shared_encoder(accelerator: Accelerator, encoder: PassageEncoder) -> PassageEncoder:
    """An encoder whose every call is split among the processes."""

    def embed(titles: list[str], texts: list[str]) -> np.ndarray:
        size = -(-len(texts) // accelerator.num_processes)
        parts = [slice(start, start + size) for start in range(0, len(texts), size)]
        return np.concatenate(
            list(shared_map(accelerator, lambda part: encoder.embed(titles[part], texts[part]), parts))
        )

    return replace(encoder, embed=embed)


def sum_gradients(accelerator: Accelerator, parameters: Iterable[torch.nn.Parameter]) -> None:
    """Add up the processes' gradients, once a step. Unlike DDP, this lets their shares be unequal."""
    if accelerator.num_processes == 1:
        return
    pending = []
    for parameter in parameters:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        pending.append(torch.distributed.all_reduce(parameter.grad, async_op=True))
    for work in pending:
        work.wait()
