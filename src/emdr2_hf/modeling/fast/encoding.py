"""The one way in which towers, re-rankers and readers encode a batch of texts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from emdr2_hf.modeling.fast.selective import selectively
from emdr2_hf.modeling.fast.texts import Texts

# What stands in for a module's own pass. It is kept apart, so that no copy of a model and no saved file holds it.
_shortcuts: WeakKeyDictionary[nn.Module, Callable[[Texts], Tensor]] = WeakKeyDictionary()


def encode(texts: Texts, gradient_mass: float = 1.0) -> Tensor:
    """The packed results. `gradient_mass` applies where each question has several texts."""
    if shortcut := _shortcuts.get(texts.module):
        return shortcut(texts)
    ids = texts.inputs["input_ids"]
    several = gradient_mass < 1 and ids.ndim == 3 and ids.shape[1] > 1 and torch.is_grad_enabled()
    if several and any(parameter.requires_grad for parameter in texts.module.parameters()):
        return selectively(texts, gradient_mass)
    return texts.run(texts.chunks())


@contextmanager
def remembering(module: nn.Module, most_bytes: float) -> Iterator[None]:
    """Within this, a frozen module without dropout encodes no text twice, until so many bytes of RAM are full."""
    _shortcuts[module] = _Memory(most_bytes)
    try:
        yield
    finally:
        del _shortcuts[module]


class _Memory:
    """It keeps the first texts for good. Epochs come round, so dropping the oldest would drop each before its use."""

    _ENTRY_BYTES = 600  # of a key, a tensor's header and their place in the dict

    def __init__(self, room: float) -> None:
        self._room, self._known = room, dict[bytes, Tensor]()

    def __call__(self, texts: Texts) -> Tensor:
        ids, present = texts.inputs["input_ids"].flatten(0, -2).cpu().numpy(), np.flatnonzero(texts.lengths)
        keys = {text: xxhash.xxh3_128_digest(ids[text, : texts.lengths[text]].tobytes()) for text in present}
        found = {text: self._known[key].to(texts.device) for text, key in keys.items() if key in self._known}
        if new := [text for text in present if text not in found]:
            results = texts.run(texts.chunks(np.isin(np.arange(len(ids)), new)))
            sizes = texts.sizes[new].tolist()
            found |= zip(new, results.split(sizes), strict=True)
            if (needed := results.nbytes + len(new) * self._ENTRY_BYTES) <= self._room:
                self._known |= zip((keys[text] for text in new), results.cpu().split(sizes), strict=True)
                self._room -= needed
        return torch.cat([found[text] for text in present])
