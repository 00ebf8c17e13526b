"""T5's function, computed in a cheaper order from the modules of a stock T5, which stay as they are."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import DynamicCache, PreTrainedModel

from emdr2_hf.internals import has_forward_hooks, is_offloaded
from emdr2_hf.modeling.fast.chunks import recomputed
from emdr2_hf.modeling.fast.dropout import attention, dropout
from emdr2_hf.modeling.fast.stock_engine import Observer, StockEngine
from emdr2_hf.modeling.fast.t5_kernels import gated_gelu, inner_products, rms_norm, weighted_sums
from emdr2_hf.modeling.fast.texts import Encoder


class T5Engine(StockEngine):
    """For T5, T5 v1.1, Flan-T5 and mT5."""

    @staticmethod
    def supports(model: PreTrainedModel) -> bool:
        """False where the stock forward pass adds something: fp16 clamps, offloading hooks, wrapped projections."""
        if model.config.model_type not in ("t5", "mt5") or model.dtype == torch.float16:
            return False
        blocks = model.decoder.block
        if any(map(is_offloaded, (model, model.lm_head, *blocks))):
            return False
        return all(_is_plain(getattr(block.layer[1].EncDecAttention, name)) for block in blocks for name in "kv")

    def encoder(self, all_ids: Tensor) -> Encoder:
        embed = self.model.encoder.embed_tokens
        if not (all_ids.is_cpu and torch.is_grad_enabled()):
            return functools.partial(self._encode, embed)
        # Each look-up in the whole table has a gradient of the table's size, so there is one for all the chunks.
        used = all_ids.unique()
        rows = embed(used)
        return functools.partial(self._encode, lambda ids: functional.embedding(torch.searchsorted(used, ids), rows))

    def _encode(self, embed: Callable[[Tensor], Tensor], inputs: dict[str, Tensor]) -> Tensor:
        stack, ids = self.model.encoder, inputs["input_ids"]
        bias = _position_bias(stack, ids.shape[1], 0).masked_fill(
            inputs["attention_mask"][:, None, None] == 0, -math.inf
        )
        hidden = _drop(stack.dropout, embed(ids))
        for block in stack.block:
            hidden = _feed_forward(block.layer[1], _self_attention(block.layer[0], hidden, bias, None))
        return _drop(stack.dropout, _norm(stack.final_layer_norm, hidden))

    def new_cache(self) -> Any:
        return DynamicCache()  # self-attention only: the evidence has no keys or values to keep

    def decode(
        self, ids: Tensor, states: Tensor, bias: Tensor, cache: Any = None, observe: Observer | None = None
    ) -> Tensor:
        stack, length = self.model.decoder, ids.shape[1]
        seen = 0 if cache is None else cache.get_seq_length()
        future = torch.ones(length, seen + length, dtype=torch.bool, device=ids.device).triu(seen + 1)
        causal_bias = _position_bias(stack, length, seen).masked_fill(future, -math.inf)
        hidden = _drop(stack.dropout, stack.embed_tokens(ids))
        for block in stack.block:
            hidden = _self_attention(block.layer[0], hidden, causal_bias, cache)
            attend = functools.partial(_cross_attention, block.layer[1], decoding=cache is not None, observe=observe)
            hidden = recomputed(attend, self.low_memory, hidden, states, bias)
            hidden = _feed_forward(block.layer[2], hidden)
        hidden = _drop(stack.dropout, _norm(stack.final_layer_norm, hidden))
        if self.model.config.model_type == "t5" and self.model.config.scale_decoder_outputs:
            hidden = hidden * self.model.config.d_model**-0.5
        head = self.model.lm_head
        if _is_plain(head) and not (torch.is_grad_enabled() or has_forward_hooks(head)):
            return inner_products(hidden.flatten(0, 1)[None], head.weight[None]).view(*ids.shape, -1)
        logits: Tensor = head(hidden)
        return logits


def _is_plain(linear: Any) -> bool:
    return type(linear) is nn.Linear and type(linear.weight) is nn.Parameter and linear.bias is None


def _drop(module: nn.Dropout, values: Tensor) -> Tensor:
    return dropout(values, module.p, module.training)


def _norm(module: Any, hidden: Tensor) -> Tensor:
    return rms_norm(hidden, module.weight, module.variance_epsilon)


def _position_bias(stack: Any, length: int, seen: int) -> Tensor:
    module = stack.block[0].layer[0].SelfAttention
    bias: Tensor = module.compute_bias(length, seen + length, past_seen_tokens=seen)
    return bias.contiguous()


def _heads(module: Any, values: Tensor) -> Tensor:
    return values.unflatten(-1, (module.n_heads, -1)).transpose(1, 2)


def _self_attention(layer: Any, hidden: Tensor, bias: Tensor, cache: Any) -> Tensor:
    module, normed = layer.SelfAttention, _norm(layer.layer_norm, hidden)
    query, key, value = (_heads(module, project(normed)) for project in (module.q, module.k, module.v))
    if cache is not None:
        key, value = cache.update(key, value, module.layer_idx)
    mixed = attention(query, key, value, bias, module.dropout if module.training else 0.0, scale=1.0)
    return hidden + _drop(layer.dropout, module.o(mixed.transpose(1, 2).flatten(2)))


def _cross_attention(
    layer: Any, hidden: Tensor, states: Tensor, bias: Tensor, *, decoding: bool, observe: Observer | None
) -> Tensor:
    """Attention to the evidence X, without its keys and values while there are few queries.

    Per head, q (X Wk)' = (q Wk') X' and A (X Wv) = (A X) Wv: project the queries and the results, not the evidence.
    """
    module = layer.EncDecAttention
    rate = module.dropout if module.training else 0.0
    # Beams become further queries over the same evidence.
    query = _heads(module, module.q(_norm(layer.layer_norm, hidden)).reshape(len(states), -1, module.inner_dim))
    _, heads, queries, _ = query.shape
    if decoding or observe or queries * heads < module.inner_dim:
        to_keys, to_values = (linear.weight.unflatten(0, (heads, -1)) for linear in (module.k, module.v))
        projected = torch.einsum("bhqk,hkd->bhqd", query, to_keys).flatten(1, 2)
        scores = inner_products(projected, states)
        if observe:
            observe(scores.unflatten(1, (heads, queries)))
        scores = scores + bias[:, None].to(scores.dtype)
        pooled = weighted_sums(dropout(scores.softmax(-1), rate), states)
        mixed = torch.einsum("bhqd,hkd->bhqk", pooled.unflatten(1, (heads, queries)), to_values)
    else:
        key, value = _heads(module, module.k(states)), _heads(module, module.v(states))
        mixed = attention(query, key, value, bias[:, None, None].to(query.dtype), rate, scale=1.0)
    return hidden + _drop(layer.dropout, module.o(mixed.transpose(1, 2).flatten(2))).view(hidden.shape)


def _feed_forward(layer: Any, hidden: Tensor) -> Tensor:
    dense, normed = layer.DenseReluDense, _norm(layer.layer_norm, hidden)
    if not hasattr(dense, "wi_0"):
        inner = dense.act(dense.wi(normed))
    elif type(dense.act).__name__ == "NewGELUActivation":
        inner = gated_gelu(dense.wi_0(normed), dense.wi_1(normed))
    else:
        inner = dense.act(dense.wi_0(normed)) * dense.wi_1(normed)
    return hidden + _drop(layer.dropout, dense.wo(_drop(dense.dropout, inner)))
