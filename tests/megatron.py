"""Tiny stock models, and checkpoints of them in the layout of github.com/DevSinghSachan/emdr2."""

import argparse
import random
import sys
import types
from unittest.mock import patch

import numpy as np
import torch
import transformers

import tiny

WORDS = sorted(tiny.word_pieces().get_vocab(), key=tiny.word_pieces().get_vocab().get)
BOS, EOS = len(WORDS), len(WORDS) + 1
FLAGS = {
    "num_attention_heads": 2,
    "seq_length": 48,
    "seq_length_ret": 24,
    "decoder_seq_length": 6,
    "topk_retrievals": 3,
}


def _randomised(model):
    """Biases and norms too, or a mix-up of them would not show. The values are exact in float16."""
    for tensor in model.state_dict().values():
        tensor.copy_((tensor + 0.3 * torch.randn_like(tensor)).half())
    return model.eval()


def stock_models():
    """A question tower, a passage tower and a reader."""
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
    config = transformers.MegatronBertConfig(
        vocab_size=-(-(EOS + 1) // 128) * 128, max_position_embeddings=48, layer_norm_eps=1e-5, **shape
    )
    towers = [_randomised(transformers.MegatronBertModel(config, add_pooling_layer=False)) for _ in range(2)]
    halves = {"layers": 2, "attention_heads": 2, "ffn_dim": 24}
    shape = {f"{half}_{name}": value for half in ("encoder", "decoder") for name, value in halves.items()}
    config = transformers.BlenderbotConfig(
        vocab_size=-(-(EOS + 101) // 128) * 128, d_model=16, max_position_embeddings=48, **shape
    )
    reader = _randomised(transformers.BlenderbotForConditionalGeneration(config))
    reader.model.decoder.embed_positions.load_state_dict(reader.model.encoder.embed_positions.state_dict())
    return *towers, reader


def _stack(layers, norm, version):
    """`layers` gives, for each of their names, the modules to pack."""
    named = {f"layers.{n}.{name}": modules for n, layer in enumerate(layers) for name, modules in layer.items()}
    return {
        f"{name}.{kind}": torch.stack([getattr(m, kind).data for m in modules], int(version)).flatten(0, 1).half()
        for name, modules in (named | {"final_layernorm": [norm]}).items()
        for kind in ("weight", "bias")
    }


def _embedding(words, positions, kinds):
    tables = {"word": words, "position": positions, "tokentype": kinds}
    return {f"{name}_embeddings": {"weight": table.weight.data.half()} for name, table in tables.items()}


def _tower(model, version):
    layers = [
        {
            "input_layernorm": [layer.attention.ln],
            "self_attention.query_key_value": [getattr(layer.attention.self, n) for n in ("query", "key", "value")],
            "self_attention.dense": [layer.attention.output.dense],
            "post_attention_layernorm": [layer.ln],
            "mlp.dense_h_to_4h": [layer.intermediate.dense],
            "mlp.dense_4h_to_h": [layer.output.dense],
        }
        for layer in model.encoder.layer
    ]
    tables = model.embeddings
    embedding = _embedding(tables.word_embeddings, tables.position_embeddings, tables.token_type_embeddings)
    return {"language_model": {"embedding": embedding, "encoder": _stack(layers, model.encoder.ln, version)}}


def _reader_layer(layer):
    own, other = layer.self_attn, getattr(layer, "encoder_attn", None)
    names = {
        "input_layernorm": [layer.self_attn_layer_norm],
        "self_attention.query_key_value": [own.q_proj, own.k_proj, own.v_proj],
        "self_attention.dense": [own.out_proj],
        "mlp.dense_h_to_4h": [layer.fc1],
        "mlp.dense_4h_to_h": [layer.fc2],
    }
    if other is None:
        return names | {"post_attention_layernorm": [layer.final_layer_norm]}
    return names | {
        "post_attention_layernorm": [layer.encoder_attn_layer_norm],
        "inter_attention.query": [other.q_proj],
        "inter_attention.key_value": [other.k_proj, other.v_proj],
        "inter_attention.dense": [other.out_proj],
        "post_inter_attention_layernorm": [layer.final_layer_norm],
    }


def _reader(model, version):
    halves = {"encoder": model.model.encoder, "decoder": model.model.decoder}
    stacks = {name: _stack(map(_reader_layer, h.layers), h.layer_norm, version) for name, h in halves.items()}
    embedding = _embedding(model.model.shared, model.model.encoder.embed_positions, torch.nn.Embedding(2, 16))
    return {
        "language_model": {"embedding": embedding, **stacks},
        "lm_head": {"bias": model.final_logits_bias[0].half()},
    }


class DynamicLossScaler:
    __module__ = "megatron.fp16.loss_scaler"


def content(models, layout):
    """What `torch.save` is given for "full", "reader", "retriever", "retriever-weights-only" or "version0"."""
    version = 0 if layout == "version0" else 1
    retriever = {"query_model": _tower(models[0], version), "context_model": _tower(models[1], version)}
    reader = _reader(models[2], version)
    if layout == "retriever-weights-only":
        return {"model": retriever}
    both = {"encoder/t5_model": reader, "retriever/biencoder_model": retriever}
    saved = {"args": argparse.Namespace(**FLAGS), "model": {"reader": reader, "retriever": retriever}.get(layout, both)}
    if layout == "full":  # a part alone is of version 1 even where it does not say so
        scaler = DynamicLossScaler()
        scaler.cur_scale = 1024
        saved |= {"checkpoint_version": 1.0, "optimizer": {"loss_scaler": scaler}}
        saved |= {"random_rng_state": random.getstate(), "np_rng_state": np.random.RandomState(0).get_state()}
    return saved


def write(folder, saved, zipped=True, step=59):
    """Writes it with the names of NumPy 1, as their container does."""
    file = folder / f"iter_{step:07}/mp_rank_00/model_optim_rng.pt"
    file.parent.mkdir(parents=True)

    def _reconstruct():
        raise NotImplementedError

    _reconstruct.__module__, _reconstruct.__qualname__ = "numpy.core.multiarray", "_reconstruct"
    modules = dict.fromkeys(
        ["megatron", "megatron.fp16", "megatron.fp16.loss_scaler", "numpy.core.multiarray"],
        types.SimpleNamespace(DynamicLossScaler=DynamicLossScaler, _reconstruct=_reconstruct),
    )
    old_names = {np.ndarray: lambda array: (_reconstruct, *array.__reduce__()[1:])}
    with patch.dict(sys.modules, modules), patch.dict("copyreg.dispatch_table", old_names):
        torch.save(saved, file, _use_new_zipfile_serialization=zipped)
    (folder / "latest_checkpointed_iteration.txt").write_text(str(step))
    return file
