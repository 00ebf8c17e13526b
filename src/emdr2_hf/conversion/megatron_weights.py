"""The authors' tensors under the names of transformers' MegatronBERT and Blenderbot, which compute the same."""

import re
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor
from transformers import BlenderbotConfig, GenerationConfig, MegatronBertConfig, PreTrainedConfig

from emdr2_hf.conversion.megatron_files import Part
from emdr2_hf.errors import InputError

_HEAD_WIDTH, _EPSILON = 64, 1e-5
_WORDS = "language_model.embedding.word_embeddings.weight"
_POSITIONS = "language_model.embedding.position_embeddings.weight"
_TYPES = "language_model.embedding.tokentype_embeddings.weight"
_FIRST_LAYER = "language_model.encoder.layers.0.mlp.dense_h_to_4h.weight"

# A module of one of their layers, and the modules that it packs.
Names = dict[str, list[str]]
_TOWER_LAYER: Names = {
    "input_layernorm": ["attention.ln"],
    "self_attention.query_key_value": ["attention.self.query", "attention.self.key", "attention.self.value"],
    "self_attention.dense": ["attention.output.dense"],
    "post_attention_layernorm": ["ln"],
    "mlp.dense_h_to_4h": ["intermediate.dense"],
    "mlp.dense_4h_to_h": ["output.dense"],
}
_ENCODER_LAYER: Names = {
    "input_layernorm": ["self_attn_layer_norm"],
    "self_attention.query_key_value": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "self_attention.dense": ["self_attn.out_proj"],
    "post_attention_layernorm": ["final_layer_norm"],
    "mlp.dense_h_to_4h": ["fc1"],
    "mlp.dense_4h_to_h": ["fc2"],
}
_DECODER_LAYER: Names = _ENCODER_LAYER | {
    "post_attention_layernorm": ["encoder_attn_layer_norm"],
    "inter_attention.query": ["encoder_attn.q_proj"],
    "inter_attention.key_value": ["encoder_attn.k_proj", "encoder_attn.v_proj"],
    "inter_attention.dense": ["encoder_attn.out_proj"],
    "post_inter_attention_layernorm": ["final_layer_norm"],
}


class Network:
    """One of a part's networks. Each tensor is taken once, so that one which is left over shows."""

    def __init__(self, part: Part, prefix: str, heads: int | None) -> None:
        self._part, self._prefix = part, prefix
        self._left = {name.removeprefix(prefix): t for name, t in part.tensors.items() if name.startswith(prefix)}
        self.rows, self.width = self._tensor(_WORDS).shape
        self.positions, self.inner = len(self._tensor(_POSITIONS)), len(self._tensor(_FIRST_LAYER))
        self.epsilon: float = part.flags.get("layernorm_epsilon", _EPSILON)
        self.heads: int = part.flags.get("num_attention_heads") or heads or 0
        if not self.heads and self.width % _HEAD_WIDTH:
            raise InputError(f"{part.file} does not record its number of attention heads. Give it as heads.")
        self.heads = self.heads or self.width // _HEAD_WIDTH
        if self.width % self.heads:
            raise InputError(f"The width of {part.file}, {self.width}, cannot be divided among {self.heads} heads.")

    def write_tower(self, folder: Path) -> None:
        config = MegatronBertConfig(
            vocab_size=self.rows,
            hidden_size=self.width,
            num_hidden_layers=self._depth("encoder"),
            num_attention_heads=self.heads,
            intermediate_size=self.inner,
            max_position_embeddings=self.positions,
            type_vocab_size=len(self._tensor(_TYPES)),
            layer_norm_eps=self.epsilon,
            hidden_act="gelu",
        )
        names = {"word": _WORDS, "position": _POSITIONS, "token_type": _TYPES}
        weights = {f"embeddings.{ours}_embeddings.weight": self._take(theirs) for ours, theirs in names.items()}
        self._write(folder, config, weights | self._stack("encoder", _TOWER_LAYER, "encoder.layer", "encoder.ln"))

    def write_reader(self, folder: Path, start: int, end: int) -> None:
        if self.epsilon != _EPSILON:
            raise InputError(f"{self._part.file} has a layernorm_epsilon of {self.epsilon}; a reader needs {_EPSILON}.")
        tokens: dict[str, Any] = {"bos_token_id": start, "decoder_start_token_id": start}
        tokens |= {"eos_token_id": end, "pad_token_id": 0}
        config = BlenderbotConfig(
            vocab_size=self.rows,  # the rows that pad it take part in their softmax
            d_model=self.width,
            encoder_layers=self._depth("encoder"),
            decoder_layers=self._depth("decoder"),
            encoder_attention_heads=self.heads,
            decoder_attention_heads=self.heads,
            encoder_ffn_dim=self.inner,
            decoder_ffn_dim=self.inner,
            max_position_embeddings=self.positions,
            activation_function="gelu",
            attention_dropout=0.1,
            scale_embedding=False,
            forced_eos_token_id=None,
            encoder_no_repeat_ngram_size=0,
            **tokens,
        )
        self._left.pop(_TYPES, None)  # their reader stores these, and never adds them
        weights = {"model.shared.weight": self._take(_WORDS), "final_logits_bias": self._take("lm_head.bias")[None]}
        positions = self._take(_POSITIONS)
        for half, names in (("encoder", _ENCODER_LAYER), ("decoder", _DECODER_LAYER)):
            weights[f"model.{half}.embed_positions.weight"] = positions.clone()
            weights |= self._stack(half, names, f"model.{half}.layers", f"model.{half}.layer_norm")
        self._write(folder, config, weights)
        GenerationConfig(**tokens).save_pretrained(folder)

    def _stack(self, half: str, names: Names, layers: str, last_norm: str) -> dict[str, Tensor]:
        weights, depth = {}, self._depth(half)
        for kind in ("weight", "bias"):
            weights[f"{last_norm}.{kind}"] = self._take(f"language_model.{half}.final_layernorm.{kind}")
            for layer in range(depth):
                for theirs, ours in names.items():
                    packed, count = self._take(f"language_model.{half}.layers.{layer}.{theirs}.{kind}"), len(ours)
                    for n, name in enumerate(ours):
                        rows = packed[n::count] if self._part.interleaved else packed.chunk(count)[n]
                        weights[f"{layers}.{layer}.{name}.{kind}"] = rows
        return weights

    def _depth(self, half: str) -> int:
        found = (re.match(rf"language_model\.{half}\.layers\.(\d+)\.", name) for name in self._left)
        return len({match[1] for match in found if match})

    def _tensor(self, name: str) -> Tensor:
        if name not in self._left:
            raise InputError(f"{self._part.file} lacks the tensor {self._prefix}{name}.")
        return self._left[name]

    def _take(self, name: str) -> Tensor:
        self._tensor(name)
        return self._left.pop(name)

    def _write(self, folder: Path, config: PreTrainedConfig, weights: dict[str, Tensor]) -> None:
        if self._left:
            name = self._prefix + next(iter(self._left))
            raise InputError(f"{self._part.file} has the tensor {name!r}, for which the released models have no place.")
        config.save_pretrained(folder)
        save_file({name: tensor.contiguous().clone() for name, tensor in weights.items()}, folder / "model.safetensors")
