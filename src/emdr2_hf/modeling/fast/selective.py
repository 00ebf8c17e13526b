"""`gradient_mass`: a graph is built only for the passages that matter, once their gradients are known."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from emdr2_hf.devices import RandomState, without_cudnn_attention
from emdr2_hf.modeling.fast.chunks import on
from emdr2_hf.modeling.fast.texts import Texts


def selectively(texts: Texts, mass: float) -> Tensor:
    """The exact results. Backward encodes again, of each question's passages, those with `mass` of its gradient."""
    results: Tensor = _Selective.apply(texts, mass, *(p for p in texts.module.parameters() if p.requires_grad))
    torch.clear_autocast_cache()  # see `without_gradients`
    return results


def factors(norms: np.ndarray, mass: float) -> np.ndarray:
    """What each passage's gradient is multiplied by, [questions, K]: 1 for the fewest that hold `mass`, else 0."""
    order = np.argsort(-norms, axis=1, kind="stable")
    ranked = np.take_along_axis(norms, order, 1)
    # Written so that a gradient which is zero or not finite still reaches the weights.
    dropped = ranked.cumsum(1) - ranked > mass * ranked.sum(1, keepdims=True)
    return np.take_along_axis(~dropped, order.argsort(1), 1).astype(np.float32)


class _Selective(torch.autograd.Function):
    """The weights are its inputs, so hooks and `DistributedDataParallel` see their gradients as usual."""

    @staticmethod
    def forward(ctx: Any, texts: Texts, mass: float, *weights: Tensor) -> Tensor:
        kind = texts.device.type
        ctx.texts, ctx.mass, ctx.weights, ctx.states = texts, mass, weights, {}
        ctx.autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        if not texts.module.training:
            return texts.run(texts.chunks())
        # Dropout's masks come again only for the same chunk, so each passage is one.
        alone = [[text] for chunk in texts.chunks() for text in chunk]
        return texts.run(alone, lambda chunk: ctx.states.update({chunk[0]: RandomState(texts.device)}))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        texts, device = ctx.texts, gradient.device
        owners = np.repeat(np.arange(len(texts.sizes)), texts.sizes)
        squares = gradient.float().norm(dim=1).cpu().double().square().numpy()
        norms = np.sqrt(np.bincount(owners, squares, len(texts.sizes)))
        factor = factors(norms.reshape(texts.inputs["input_ids"].shape[:2]), ctx.mass).ravel()
        chunks, rows = texts.chunks(factor > 0), np.flatnonzero(factor[owners])
        torch.clear_autocast_cache()
        with torch.enable_grad(), torch.autocast(*ctx.autocast), without_cudnn_attention:
            if ctx.states:
                now, alone = RandomState(device), [[text] for chunk in chunks for text in chunk]
                results = texts.run(alone, lambda chunk: ctx.states[chunk[0]].restore())
                now.restore()
            else:
                results = texts.run(chunks)
        kept = gradient[on(device, rows)] * torch.from_numpy(factor[owners[rows], None]).to(gradient)
        return None, None, *torch.autograd.grad(results, ctx.weights, kept, allow_unused=True)
