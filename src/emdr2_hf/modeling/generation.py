"""Greedy search, beams and sampling over fused evidence, by transformers' own `generate`."""

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from emdr2_hf.modeling.stock_engine import StockEngine

_TOKEN_SETTINGS = ("decoder_start_token_id", "bos_token_id", "eos_token_id", "pad_token_id", "forced_bos_token_id")


def token_settings(backbone: GenerationConfig) -> GenerationConfig:
    """A backbone's special tokens alone: the beams and minimum lengths of a summariser do not suit short answers."""
    return GenerationConfig(**{name: getattr(backbone, name, None) for name in _TOKEN_SETTINGS})


def start_token(settings: GenerationConfig) -> int:
    return int(settings.bos_token_id if settings.decoder_start_token_id is None else settings.decoder_start_token_id)


class _Decoder(PreTrainedModel, GenerationMixin):
    """The decoder and one batch's evidence, posing as a language model, so that beams do not copy the evidence."""

    def __init__(self, engine: StockEngine, states: Tensor, bias: Tensor) -> None:
        super().__init__(PreTrainedConfig(vocab_size=engine.model.get_output_embeddings().weight.shape[0]))
        self.embeddings = engine.model.get_input_embeddings()  # tells generate the device
        self.generation_config = engine.model.generation_config
        self._decode = lambda ids, cache: engine.decode(ids, states, bias, cache)

    def forward(
        self, input_ids: Tensor, cache: Any = None, attention_mask: Any = None, **_: Any
    ) -> CausalLMOutputWithPast:
        return CausalLMOutputWithPast(logits=self._decode(input_ids, cache), cache=cache)

    def prepare_inputs_for_generation(self, input_ids: Tensor, cache: Any = None, **kwargs: Any) -> dict[str, Any]:
        return {"input_ids": input_ids[:, cache.get_seq_length() :], "cache": cache}


def generate(engine: StockEngine, states: Tensor, bias: Tensor, max_answer_length: int, **options: Any) -> Any:
    settings = options.get("generation_config") or engine.model.generation_config
    if all(options.get(name, getattr(settings, name)) is None for name in ("max_length", "max_new_tokens")):
        options["max_new_tokens"] = max_answer_length
    start = torch.full((len(states), 1), start_token(engine.model.generation_config), device=states.device)
    # The mask says that the start token, which for T5 is also the padding token, is not padding.
    options |= {"attention_mask": torch.ones_like(start), "cache": engine.new_cache()}
    return _Decoder(engine, states, bias).generate(start, **options)
