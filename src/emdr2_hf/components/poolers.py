"""Poolers turn token states [texts, tokens, width] and their mask [texts, tokens] into one vector per text."""

import math
from collections.abc import Callable

from torch import Tensor

from emdr2_hf.registry import Registry


def largest_of_tokens(states: Tensor, mask: Tensor) -> Tensor:
    return states.masked_fill(mask.unsqueeze(-1) == 0, -math.inf).amax(1)


def last_token(states: Tensor, mask: Tensor) -> Tensor:
    return states.take_along_dim(mask.sum(1)[:, None, None] - 1, 1)[:, 0]


poolers: Registry[Callable[[Tensor, Tensor], Tensor]] = Registry(
    "pooling", "poolers", defaults={"max": largest_of_tokens, "lasttoken": last_token}
)


@poolers.register("cls")
def first_token(states: Tensor, mask: Tensor) -> Tensor:
    return states[:, 0]


@poolers.register("mean")
def mean_of_tokens(states: Tensor, mask: Tensor) -> Tensor:
    weights = mask.unsqueeze(-1).to(states.dtype)
    return (states * weights).sum(1) / weights.sum(1)
