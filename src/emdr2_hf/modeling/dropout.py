"""Dropout that is cheap on a CPU, where torch's random masks take a quarter of a training step.

A mask is drawn 16 bits per element from a fast generator that torch's own generator seeds, so `torch.manual_seed`
and activation recomputation work as usual. The rate is rounded to a multiple of 1/65,536.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_LEVELS = 2**16


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """A replacement for `torch.nn.functional.dropout`."""
    if not training or p == 0:
        return input
    dropped = round(p * _LEVELS)
    if not input.is_cpu or not 0 < dropped < _LEVELS:
        return functional.dropout(input, p, training, inplace)
    size = input.numel()
    bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw((size + 3) // 4).view(np.uint16)[:size]
    keep = torch.from_numpy((bits >= dropped).view(np.uint8)).view(input.shape)
    result: Tensor = _Masked.apply(input, keep, _LEVELS / (_LEVELS - dropped))
    return result


class _Masked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, keep: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(keep)
        ctx.scale = scale
        return keep.to(values.dtype).mul_(scale).mul_(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (keep,) = ctx.saved_tensors
        return keep.to(gradient.dtype).mul_(ctx.scale).mul_(gradient), None, None


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    **options: Any,
) -> Tensor:
    """A replacement for `torch.nn.functional.scaled_dot_product_attention`."""
    if not (dropout_p and query.is_cpu) or is_causal or any(options.values()):
        return functional.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, **options
        )
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = (query if scale == 1 else query * scale) @ key.transpose(-1, -2)
    if attn_mask is not None:
        if attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, 0, torch.finfo(scores.dtype).min)
        scores = scores.add_(attn_mask)
    return dropout(scores.softmax(-1), dropout_p) @ value


class _CheapDropout(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.dropout:
            func = dropout
        elif func is functional.scaled_dot_product_attention:
            func = attention
        return func(*args, **(kwargs or {}))


def cheap_dropout(module: nn.Module, device: torch.device) -> AbstractContextManager[Any]:
    """A context in which a stock module uses this dropout. It affects the calling thread alone."""
    return _CheapDropout() if module.training and device.type == "cpu" else nullcontext()
