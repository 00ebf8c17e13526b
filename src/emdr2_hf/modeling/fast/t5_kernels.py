"""T5's slow steps on a CPU, rearranged. Elsewhere torch's own operators do the work.

The element-wise ones make fewer passes over memory, and keep fewer tensors for backward. A product of a few rows with
one long matrix runs on a single thread, so it is cut into `PARTS` products that the threads share.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

PARTS = 8
# GELU's tanh form is x * sigmoid(x * (A + B x^2)), and a CPU computes a sigmoid several times faster than a tanh.
_A = 2 * math.sqrt(2 / math.pi)
_B = _A * 0.044715


def rms_norm(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    if not _plain_cpu(hidden):
        return functional.rms_norm(hidden.to(weight.dtype), weight.shape, weight, epsilon)
    result: Tensor = _RMSNorm.apply(hidden, weight, epsilon)
    return result


def gated_gelu(gate: Tensor, values: Tensor) -> Tensor:
    if not _plain_cpu(gate):
        return functional.gelu(gate, approximate="tanh") * values
    result: Tensor = _GatedGELU.apply(gate, values)
    return result


def inner_products(few: Tensor, many: Tensor) -> Tensor:
    """`few @ many.mT`, for [n, rows, width] and [n, long, width]."""
    if not _one_long_matrix(many):
        return few @ many.mT
    return (few.expand(PARTS, -1, -1) @ many.view(PARTS, -1, many.shape[2]).mT).transpose(0, 1).flatten(1)[None]


def weighted_sums(weights: Tensor, many: Tensor) -> Tensor:
    """`weights @ many`, for [n, rows, long] and [n, long, width]."""
    if not _one_long_matrix(many):
        return weights @ many
    parts = weights[0].unflatten(1, (PARTS, -1)).transpose(0, 1) @ many.view(PARTS, -1, many.shape[2])
    return parts.sum(0, keepdim=True)


def _one_long_matrix(many: Tensor) -> bool:
    return _plain_cpu(many) and len(many) == 1 and many.shape[1] % PARTS == 0 and many.is_contiguous()


def _plain_cpu(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == torch.float32


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        norm = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True)
        scale: Tensor = norm.square_().div_(hidden.shape[-1]).add_(epsilon).rsqrt_()
        ctx.save_for_backward(hidden, weight, scale)
        return (hidden * scale).mul_(weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        hidden, weight, scale = ctx.saved_tensors
        product = (gradient * hidden).mul_(scale)
        along = (product @ weight).unsqueeze(-1).mul_(scale / hidden.shape[-1])
        return (gradient * weight).addcmul_(hidden, along, value=-1).mul_(scale), product.flatten(0, -2).sum(0), None


class _GatedGELU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, values: Tensor) -> Tensor:
        ctx.save_for_backward(gate, values)
        return _sigmoid_factor(gate).mul_(gate).mul_(values)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        gate, values = ctx.saved_tensors
        factor = _sigmoid_factor(gate)
        slope = torch.addcmul(gate.new_tensor(_A), gate, gate, value=3 * _B).mul_(gate)
        slope.addcmul_(slope, factor, value=-1).add_(1)  # the derivative is factor * slope
        factor.mul_(gradient)
        return slope.mul_(factor).mul_(values), factor.mul_(gate)


def _sigmoid_factor(gate: Tensor) -> Tensor:
    return torch.addcmul(gate.new_tensor(_A), gate, gate, value=_B).mul_(gate).sigmoid_()
