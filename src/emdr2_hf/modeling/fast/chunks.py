"""Encoding many texts with little padding: sorted by length, a few at a time."""

import ctypes
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from emdr2_hf.devices import without_cudnn_attention
from emdr2_hf.errors import InputError

# Tokens x width of one chunk, and the least share of a chunk's length that each of its texts fills.
# A CPU is fastest when a chunk stays in its cache; a GPU needs large chunks more than it minds padding.
_CPU_CHUNK = (2**19, 0.88)
_GPU_CHUNK = (2**23, 0.5)
# Autograd's small records come to lie between a chunk's freed activations, and glibc can then reuse little of that
# room. Unless it is handed back, the process grows with each chunk.
_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def mask_lengths(mask: Tensor) -> Any:
    """The number of tokens of each text, as nested lists. This is the one point where a GPU is waited for."""
    real = mask.bool()
    lengths = torch.where((real[..., 1:] > real[..., :-1]).any(-1), -1, real.sum(-1)).cpu()
    if (lengths < 0).any():
        raise InputError("Padding must be on the right. Make the inputs with prepare().")
    return lengths.tolist()


def plan_chunks(lengths: Sequence[int], width: int, device: torch.device) -> Iterator[list[int]]:
    """Groups of positions in `lengths`, longest text first. Texts of length 0 are absent and left out."""
    budget, fill = _CPU_CHUNK if device.type == "cpu" else _GPU_CHUNK
    chunk: list[int] = []
    for row in sorted((row for row, length in enumerate(lengths) if length), key=lambda row: -lengths[row]):
        longest = lengths[chunk[0]] if chunk else 0
        size = len(chunk) * longest * width
        # A small chunk takes any text: there, padding costs less than another pass over the weights.
        if size + longest * width > budget or (lengths[row] < fill * longest and size > budget // 4):
            yield chunk
            chunk = []
        chunk.append(row)
    if chunk:
        yield chunk


def encode_in_chunks(
    encode: Callable[[dict[str, Tensor]], Tensor],
    inputs: Mapping[str, Tensor],
    lengths: Sequence[int],
    width: int,
    low_memory: bool,
) -> dict[int, Tensor]:
    """`encode` applied to inputs of [texts, tokens], as a result for each row that holds a text."""
    device = inputs["input_ids"].device
    chunks = list(plan_chunks(lengths, width, device))
    order = torch.tensor([row for chunk in chunks for row in chunk], dtype=torch.long, device=device)
    results: dict[int, Tensor] = {}
    for chunk, rows in zip(chunks, order.split([len(chunk) for chunk in chunks]), strict=True):
        part = {name: tensor[rows, : lengths[chunk[0]]] for name, tensor in inputs.items()}
        output = recomputed(lambda ids, part=part: encode(part), low_memory, part["input_ids"])
        results.update(zip(chunk, output.unbind(0), strict=True))
    return results


def recomputed(function: Callable[..., Tensor], enabled: bool, *tensors: Tensor) -> Tensor:
    """`function(*tensors)`. If enabled, backward makes its activations again, with the same dropout."""
    if enabled and torch.is_grad_enabled():

        def lean(*tensors: Tensor) -> Tensor:
            if _TRIM and tensors[0].is_cpu:
                _TRIM(0)
            with without_cudnn_attention:  # backward must choose the kernels that forward chose
                return function(*tensors)

        result: Tensor = checkpoint(lean, *tensors, use_reentrant=False)
        return result
    return function(*tensors)
