"""Running a backbone in chunks of a size that suits the device. Texts are sorted by length, which saves padding."""

import ctypes
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from emdr2_hf.core.devices import RandomState, card_properties, has_own_memory, without_cudnn_attention
from emdr2_hf.core.errors import InputError

# Autograd's small records come to lie between a chunk's freed activations, and glibc can then reuse little of that
# room. Unless it is handed back, the process grows with each chunk.
_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


@dataclass(frozen=True)
class Budget:
    states: int  # tokens x width of an encoder's chunk
    fill: float  # the least share of a chunk's length that each of its texts fills
    logits: int  # of a decoder's chunk
    lean: int = 1  # with `low_memory`, an encoder's chunk is so many times smaller


# A CPU is fastest when a chunk stays in its cache.
CPU_BUDGET = Budget(2**19, 0.88, 2**22)


def gpu_budget(memory: int) -> Budget:
    """A GPU needs large chunks more than it minds padding. With `low_memory`, their size sets the peak."""
    return Budget(memory // 1024, 0.5, memory // 256, lean=4)


def budget_of(device: torch.device) -> Budget:
    if device.type == "cpu":
        return CPU_BUDGET
    return gpu_budget(card_properties(device).total_memory if has_own_memory(device) else 2**33)


def mask_lengths(mask: Tensor) -> Any:
    """The number of tokens of each text, as nested lists. A GPU is waited for here, and not between chunks."""
    real = mask.bool()
    lengths = torch.where((real[..., 1:] > real[..., :-1]).any(-1), -1, real.sum(-1)).cpu().numpy()
    if (lengths < 0).any():
        raise InputError("Padding must be on the right. Make the inputs with prepare().")
    return lengths.tolist()


def plan_chunks(lengths: Sequence[int], width: int, device: torch.device, low_memory: bool) -> Iterator[list[int]]:
    """Groups of positions in `lengths`, longest text first. Texts of length 0 are absent and left out."""
    budget = budget_of(device)
    most = budget.states // (budget.lean if low_memory else 1)
    chunk = list[int]()
    for row in sorted((row for row, length in enumerate(lengths) if length), key=lambda row: -lengths[row]):
        longest = lengths[chunk[0]] if chunk else 0
        size = len(chunk) * longest * width
        # A small chunk takes any text: there, padding costs less than another pass over the weights.
        if size + longest * width > most or (lengths[row] < budget.fill * longest and 4 * size > most):
            yield chunk
            chunk = []
        chunk.append(row)
    if chunk:
        yield chunk


def plan_pairs(answers: Sequence[int], lengths: Sequence[int], words: int, device: torch.device) -> Iterator[list[int]]:
    """The same for pairs of an answer and a passage with these lengths, of whichever questions, to be decoded."""
    rows = sorted((row for row, n in enumerate(lengths) if n), key=lambda row: (-answers[row], lengths[row]))
    while rows:
        count = max(1, budget_of(device).logits // (answers[rows[0]] * words))
        yield rows[:count]
        del rows[:count]


def on(device: torch.device, values: np.ndarray | Sequence[Any]) -> Tensor:
    """Positions or counts, copied without waiting for the device."""
    return torch.from_numpy(np.asarray(values, np.int64)).to(device, non_blocking=device.type == "cuda")


def recomputed(function: Callable[..., Tensor], enabled: bool, *tensors: Tensor) -> Tensor:
    """`function(*tensors)`. If enabled, backward makes its activations again, with the same dropout."""
    if not (enabled and torch.is_grad_enabled()):
        return function(*tensors)
    # `checkpoint` would keep the generator of CUDA, but not that of Apple's GPUs.
    start = RandomState(tensors[0].device)
    passes = itertools.count()

    def lean(*tensors: Tensor) -> Tensor:
        if _TRIM and tensors[0].is_cpu:
            _TRIM(0)
        same_dropout = start.replayed() if next(passes) else nullcontext()
        with same_dropout, without_cudnn_attention:  # backward must choose the kernels that forward chose
            return function(*tensors)

    result: Tensor = checkpoint(lean, *tensors, use_reentrant=False, preserve_rng_state=False)
    return result


# A batch of texts for one encoder, which runs on any of them chunk by chunk.


Encoder = Callable[[dict[str, Tensor]], Tensor]


@dataclass(frozen=True)
class Texts:
    """Results are packed: [rows, width], text after text, with a row for each token or for each text that is there."""

    encoder: Callable[[], Encoder]  # makes what gives [texts, tokens, width] or [texts, width] for a chunk's inputs
    inputs: Mapping[str, Tensor]  # [questions, K, length], or [texts, length]
    width: int  # of its states
    per_token: bool = False
    low_memory: bool = False

    @property
    def device(self) -> torch.device:
        return self.inputs["input_ids"].device

    @cached_property
    def lengths(self) -> np.ndarray:
        """[texts]. An absent text has no tokens."""
        return np.array(mask_lengths(self.inputs["attention_mask"]), np.int64).ravel()

    @cached_property
    def sizes(self) -> np.ndarray:
        """Each text's number of rows in the results."""
        return self.lengths if self.per_token else self.lengths.clip(max=1)

    def encode(self) -> Tensor:
        """The packed results."""
        encoder = self.encoder()
        flat = {name: tensor.flatten(0, -2) for name, tensor in self.inputs.items()}
        chunks = list(plan_chunks(self.lengths.tolist(), self.width, self.device, self.low_memory))
        places = on(self.device, np.concatenate(chunks)).split([len(chunk) for chunk in chunks])
        outputs = []
        starts, total = np.zeros_like(self.sizes), 0  # where each text's rows are among the outputs
        for chunk, place in zip(chunks, places, strict=True):
            part = {name: tensor[place, : self.lengths[chunk].max()] for name, tensor in flat.items()}
            output = recomputed(lambda ids, part=part: encoder(part), self.low_memory, part["input_ids"])
            outputs.append(output.flatten(0, -2))
            starts[chunk] = total + np.arange(len(chunk)) * self.sizes[chunk].max()
            total += len(outputs[-1])
        return torch.cat(outputs).index_select(0, on(self.device, _positions(starts, self.sizes)))


def _positions(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The positions in each of these ranges, one range after another."""
    return np.repeat(starts - sizes.cumsum() + sizes, sizes) + np.arange(sizes.sum())


def unpacked(rows: Tensor, filled: np.ndarray) -> Tensor:
    """Packed rows, in the places where `filled` is true, and zeros in the others."""
    places = on(rows.device, np.flatnonzero(filled))
    return rows.new_zeros(filled.size, rows.shape[1]).index_put_((places,), rows).unflatten(0, filled.shape)
