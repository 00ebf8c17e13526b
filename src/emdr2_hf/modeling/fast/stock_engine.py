"""Running any seq2seq model of transformers through its own forward pass."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers import DynamicCache, EncoderDecoderCache, GenerationMixin, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from emdr2_hf.modeling.fast.dropout import cheap_dropout
from emdr2_hf.modeling.fast.texts import Encoder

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
        if (beams := len(ids) // len(states)) > 1:
            states, bias = states.repeat_interleave(beams, 0), bias.repeat_interleave(beams, 0)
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
