"""Running a seq2seq model's encoder and decoder: any model as it is, and T5 in a cheaper order."""

import functools
import inspect
import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers import DynamicCache, EncoderDecoderCache, GenerationMixin, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from emdr2_hf.backbones.chunks import Encoder, recomputed
from emdr2_hf.backbones.dropout import attention, cheap_dropout, dropout
from emdr2_hf.core.internals import has_forward_hooks, is_offloaded

# Running any seq2seq model of transformers through its own forward pass.


Observer = Callable[[Tensor], None]
# transformers renamed this keyword between the releases that we support.
CACHE = (
    "cache"
    if "cache" in inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
    else "past_key_values"
)


class StockEngine:
    """The two halves of a seq2seq model, with a bias on the decoder's attention to each evidence token."""

    def __init__(self, model: PreTrainedModel, low_memory: bool) -> None:
        self.model = model
        self.low_memory = low_memory

    def encoder(self, all_ids: Tensor) -> Encoder:
        """What gives the states [texts, tokens, width] of a chunk of these ids, with its `attention_mask`."""

        def encode(inputs: dict[str, Tensor]) -> Tensor:
            with cheap_dropout(self.model, all_ids.device):
                states: Tensor = self.model.get_encoder()(**inputs).last_hidden_state
            return states

        return encode

    def new_cache(self) -> Any:
        return EncoderDecoderCache(DynamicCache(), DynamicCache())

    def decode(
        self, ids: Tensor, states: Tensor, bias: Tensor, cache: Any = None, observe: Observer | None = None
    ) -> Tensor:
        """Logits for `ids` [rows, tokens], given `states` [n, evidence, width] and `bias` [n, evidence].

        With beams, `rows` is a multiple of n, and consecutive rows share their evidence. `observe` is shown each
        layer's cross-attention logits without the bias, [n, heads, tokens, evidence], if the model reveals them.
        """
        beams = len(ids) // len(states)
        if beams > 1:
            states = states.repeat_interleave(beams, 0)
            bias = bias.repeat_interleave(beams, 0)
        # transformers adds a four-dimensional mask to the attention logits as it is.
        mask = bias.to(states.dtype).clamp(min=torch.finfo(states.dtype).min)[:, None, None]
        with cheap_dropout(self.model, ids.device), _WatchCrossAttention(observe) if observe else nullcontext():
            logits: Tensor = self.model(
                encoder_outputs=BaseModelOutput(last_hidden_state=states),
                attention_mask=mask.expand(-1, -1, ids.shape[1], -1),
                decoder_input_ids=ids,
                use_cache=cache is not None,
                **{CACHE: cache},
            ).logits
        return logits


class _WatchCrossAttention(TorchFunctionMode):
    """A decoder's attention calls alternate between itself and the evidence. Unlike a hook, this sees one thread."""

    def __init__(self, observe: Observer) -> None:
        super().__init__()
        self._observe, self._calls = observe, 0

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention:
            self._calls += 1
            if self._calls % 2 == 0:
                query, key = args[:2]
                key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
                self._observe(query @ key.transpose(-1, -2) * (kwargs.get("scale") or query.shape[-1] ** -0.5))
        return func(*args, **kwargs)


# T5's slow steps on a CPU, rearranged. Elsewhere torch's own operators do the work.
#
# The element-wise ones make fewer passes over memory, and keep fewer tensors for backward. A product of a few rows with
# one long matrix runs on a single thread, so it is cut into `PARTS` products that the threads share.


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


# T5's function, computed in a cheaper order from the modules of a stock T5, which stay as they are.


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
        stack = self.model.encoder
        ids = inputs["input_ids"]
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
        stack = self.model.decoder
        length = ids.shape[1]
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
    module = layer.SelfAttention
    normed = _norm(layer.layer_norm, hidden)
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
        key = _heads(module, module.k(states))
        value = _heads(module, module.v(states))
        mixed = attention(query, key, value, bias[:, None, None].to(query.dtype), rate, scale=1.0)
    return hidden + _drop(layer.dropout, module.o(mixed.transpose(1, 2).flatten(2))).view(hidden.shape)


def _feed_forward(layer: Any, hidden: Tensor) -> Tensor:
    dense = layer.DenseReluDense
    normed = _norm(layer.layer_norm, hidden)
    if not hasattr(dense, "wi_0"):
        inner = dense.act(dense.wi(normed))
    elif type(dense.act).__name__ == "NewGELUActivation":
        inner = gated_gelu(dense.wi_0(normed), dense.wi_1(normed))
    else:
        inner = dense.act(dense.wi_0(normed)) * dense.wi_1(normed)
    return hidden + _drop(layer.dropout, dense.wo(_drop(dense.dropout, inner)))
