"""A batch of texts for one encoder, which runs on any of them chunk by chunk."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from emdr2_hf.modeling.fast.chunks import mask_lengths, on, plan_chunks, recomputed

Encoder = Callable[[dict[str, Tensor]], Tensor]


@dataclass(frozen=True)
class Texts:
    """Results are packed: [rows, width], text after text, with a row for each token or for each text that is there."""

    module: nn.Module  # it holds every weight that the encoder uses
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

    def chunks(self, wanted: np.ndarray | bool = True) -> list[list[int]]:
        return list(plan_chunks((self.lengths * wanted).tolist(), self.width, self.device, self.low_memory))

    def run(self, chunks: Sequence[list[int]], before: Callable[[list[int]], None] = lambda _: None) -> Tensor:
        """The packed results of the texts in these chunks."""
        encode, flat = self.encoder(), {name: tensor.flatten(0, -2) for name, tensor in self.inputs.items()}
        texts = sorted(text for chunk in chunks for text in chunk)
        places = on(self.device, np.concatenate(chunks)).split([len(chunk) for chunk in chunks])
        outputs, starts, total = [], np.zeros_like(self.sizes), 0
        for chunk, place in zip(chunks, places, strict=True):
            part = {name: tensor[place, : self.lengths[chunk].max()] for name, tensor in flat.items()}
            before(chunk)
            output = recomputed(lambda ids, part=part: encode(part), self.low_memory, part["input_ids"])
            outputs.append(output.flatten(0, -2))
            starts[chunk] = total + np.arange(len(chunk)) * self.sizes[chunk].max()
            total += len(outputs[-1])
        return torch.cat(outputs).index_select(0, on(self.device, spans(starts[texts], self.sizes[texts])))


def spans(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The positions in each of these ranges, one range after another."""
    return np.repeat(starts - sizes.cumsum() + sizes, sizes) + np.arange(sizes.sum())


def unpacked(rows: Tensor, filled: np.ndarray) -> Tensor:
    """Packed rows, in the places where `filled` is true, and zeros in the others."""
    places = on(rows.device, np.flatnonzero(filled))
    return rows.new_zeros(filled.size, rows.shape[1]).index_put_((places,), rows).unflatten(0, filled.shape)
