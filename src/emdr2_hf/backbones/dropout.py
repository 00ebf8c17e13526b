"""Dropout that is cheap on a CPU, where torch's random masks take a quarter of a training step.

A mask is drawn 16 bits per element from a fast generator that torch's own generator seeds, so `torch.manual_seed`
and activation recomputation work as usual. The rate is rounded to a multiple of 1/65,536.

Attention with dropout is written out on Apple's GPUs too, where torch's fused form raises unless it records
gradients. So is any attention that learns in bf16 on a CPU, where the fused form's backward pass is the slower.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_LEVELS = 2**16
_DEVICES = ("cpu", "mps")


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """A replacement for `torch.nn.functional.dropout`."""
    if not training or p == 0:
        return input
    mask = _draw(input, p)
    if mask is None:
        return functional.dropout(input, p, training, inplace)
    result: Tensor = _Masked.apply(input, *mask)
    return result


def _draw(values: Tensor, p: float) -> tuple[Tensor, float] | None:
    """Which values to keep, and their factor. None where torch's own dropout must serve."""
    dropped = round(p * _LEVELS)
    size = values.numel()
    if not values.is_cpu or not 0 < dropped < _LEVELS:
        return None
    bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw((size + 3) // 4).view(np.uint16)[:size]
    return torch.from_numpy((bits >= dropped).view(np.uint8)).view(values.shape), _LEVELS / (_LEVELS - dropped)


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


class _MaskedProduct(torch.autograd.Function):
    """`dropout(weights) @ values`, without a second copy of the weights kept for backward."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, values: Tensor, keep: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(weights, values, keep)
        ctx.scale = scale
        return (keep.to(weights.dtype).mul_(weights) @ values).mul_(scale)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        weights, values, keep = ctx.saved_tensors
        mask = keep.to(weights.dtype)
        gradient = (gradient * ctx.scale).contiguous()
        return (gradient @ values.mT).mul_(mask), mask.mul_(weights).mT @ gradient, None, None


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A replacement for `torch.nn.functional.scaled_dot_product_attention`."""
    slow_backward = query.is_cpu and query.dtype == torch.bfloat16 and query.requires_grad
    if not (dropout_p or slow_backward) or query.device.type not in _DEVICES:
        return functional.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    if enable_gqa:
        key, value = (heads.repeat_interleave(query.shape[-3] // heads.shape[-3], -3) for heads in (key, value))
    if is_causal:
        attn_mask = query.new_ones(query.shape[-2], key.shape[-2], dtype=torch.bool).tril()
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = (query if scale == 1 else query * scale) @ key.transpose(-1, -2)
    if attn_mask is not None:
        if attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, 0, torch.finfo(scores.dtype).min)
        scores = scores.add_(attn_mask)
    weights = scores.softmax(-1)
    mask = (
        _draw(weights, dropout_p) if weights.dtype == value.dtype and weights.shape[:-2] == value.shape[:-2] else None
    )
    if mask is None:
        return dropout(weights, dropout_p) @ value
    mixed: Tensor = _MaskedProduct.apply(weights, value.contiguous(), *mask)
    return mixed


class _CheapDropout(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.dropout:
            func = dropout
        elif func is functional.scaled_dot_product_attention:
            func = attention
        return func(*args, **(kwargs or {}))


def cheap_dropout(module: nn.Module, device: torch.device) -> AbstractContextManager[Any]:
    """A context in which a stock module uses this dropout and attention. It affects the calling thread alone."""
    learns = module.training or (torch.is_grad_enabled() and torch.is_autocast_enabled("cpu"))
    return _CheapDropout() if learns and device.type in _DEVICES else nullcontext()
