"""The checkpoints of the paper's authors: opening one, renaming its tensors, and adding its tokenizers and settings."""

import argparse
import os
import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from torch import Tensor
from transformers import (
    BlenderbotConfig,
    GenerationConfig,
    MegatronBertConfig,
    PreTrainedConfig,
    PreTrainedTokenizerFast,
)

from emdr2_hf.conversion.rag_and_fid import credited, scratch_folder
from emdr2_hf.core.errors import InputError
from emdr2_hf.core.validation import require_count
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.modeling.reader import EMDR2FiDReader
from emdr2_hf.modeling.retriever import EMDR2Retriever
from emdr2_hf.storage.files import StrPath, reading

# Opening a checkpoint, without running anything that it names.


_CHECKPOINT_FILE = "model_optim_rng.pt"
_LATEST = "latest_checkpointed_iteration.txt"
_COMBINED = {"reader": "encoder/t5_model", "retriever": "retriever/biencoder_model"}
_UNSUPPORTED = ("openai_gelu", "bias_gelu_fusion", "apply_residual_connection_post_layernorm")


class _Unused:
    """Stands in for the state of their mixed-precision optimiser."""


# Beside tensors, a checkpoint holds its run's flags, NumPy's random state and the optimiser's loss scaler.
_ALLOWED: list[Any] = [
    argparse.Namespace,
    np.ndarray,
    np.dtype,
    type(np.dtype(np.uint32)),
    (np.empty(0).__reduce__()[0], "numpy.core.multiarray._reconstruct"),
    (_Unused, "megatron.fp16.loss_scaler.DynamicLossScaler"),
]


@dataclass(frozen=True)
class _Part:
    """A checkpoint's reader or retriever."""

    file: Path
    tensors: dict[str, Tensor]  # by their dotted paths
    flags: dict[str, Any]  # of the run that wrote it; a stripped file has none
    interleaved: bool  # whether the rows of queries, keys and values alternate, or come in blocks


def _read_parts(source: StrPath) -> dict[str, _Part]:
    """The "reader", the "retriever", or both."""
    file = _checkpoint_file(Path(source))
    saved = _load_safely(file)
    with reading(file):
        model = saved.get("model") if isinstance(saved, Mapping) else None
        trees = _trees(model) if isinstance(model, Mapping) else {}
        if not trees:
            raise InputError(f"{file} holds neither a reader nor a retriever of the EMDR2 authors' code.")
        flags = dict(vars(saved.get("args", argparse.Namespace())))
        used = [name for name in _UNSUPPORTED if flags.get(name)]
        if used:
            raise InputError(f"{file} was trained with {used[0]}, which the released models lack. It cannot convert.")
        # Their code looks at the version of a combined file only.
        version = saved.get("checkpoint_version", 0) if set(model or ()) & set(_COMBINED.values()) else 1
        if version not in (0, 1):
            raise InputError(f"{file} has checkpoint_version {version!r:.20}, and the authors' code writes 0 or 1.")
        return {name: _Part(file, dict(_flattened(tree)), flags, version == 1) for name, tree in trees.items()}


def _checkpoint_file(source: Path) -> Path:
    """From the file itself, or from any of the three folders above it."""
    if not source.exists():
        raise InputError(f"{source}: no such file or folder.")
    if (source / _LATEST).is_file():
        with reading(source / _LATEST):
            step = (source / _LATEST).read_text("ascii").strip()
            source /= step if step == "release" else f"iter_{int(step):07}"
    places = (_CHECKPOINT_FILE, f"mp_rank_*/{_CHECKPOINT_FILE}", f"*/mp_rank_*/{_CHECKPOINT_FILE}")
    found = [source] if source.is_file() else sorted(file for place in places for file in source.glob(place))
    if not found:
        raise InputError(f"{source} holds no iter_*/mp_rank_00/{_CHECKPOINT_FILE}.")
    if any(found[0].resolve().parent.parent.glob("mp_rank_01")):
        raise InputError(f"{source} is split over several model-parallel ranks, which cannot be joined here.")
    if len(found) > 1:
        steps = ", ".join(file.parents[1].name for file in found)
        raise InputError(f"{source} holds several checkpoints. Name one of them: {steps}.")
    return found[0]


def _load_safely(file: Path) -> Any:
    try:
        with torch.serialization.safe_globals(_ALLOWED):
            return torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except pickle.UnpicklingError as error:  # its message advises to load the file unsafely
        named = re.search(r"GLOBAL (\S+)", str(error))
        if named:
            raise InputError(f"{file} would run {named[1]!r}, which no checkpoint needs. It is not opened.") from None
        raise InputError(f"{file} is damaged, or holds more than tensors and flags. It is not opened.") from None
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error}") from error
    except Exception as error:  # a cut-off pickle fails in many ways
        raise InputError(f"{file} is damaged, cut short or no checkpoint: {error}") from error


def _trees(model: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    if "query_model" in model:
        return {"retriever": model}
    if "lm_head" in model and "decoder" in model.get("language_model", ()):
        return {"reader": model}
    return {name: model[key] for name, key in _COMBINED.items() if key in model}


def _flattened(tree: Any, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    for name, value in dict(tree).items():
        if isinstance(value, Tensor):
            yield f"{prefix}{name}", value
        else:
            yield from _flattened(value, f"{prefix}{name}.")


# The authors' tensors under the names of transformers' MegatronBERT and Blenderbot, which compute the same.


_HEAD_WIDTH = 64
_EPSILON = 1e-5
_WORDS = "language_model.embedding.word_embeddings.weight"
_POSITIONS = "language_model.embedding.position_embeddings.weight"
_TYPES = "language_model.embedding.tokentype_embeddings.weight"
_FIRST_LAYER = "language_model.encoder.layers.0.mlp.dense_h_to_4h.weight"

# A module of one of their layers, and the modules that it packs.
_LayerNames = dict[str, list[str]]
_TOWER_LAYER: _LayerNames = {
    "input_layernorm": ["attention.ln"],
    "self_attention.query_key_value": ["attention.self.query", "attention.self.key", "attention.self.value"],
    "self_attention.dense": ["attention.output.dense"],
    "post_attention_layernorm": ["ln"],
    "mlp.dense_h_to_4h": ["intermediate.dense"],
    "mlp.dense_4h_to_h": ["output.dense"],
}
_ENCODER_LAYER: _LayerNames = {
    "input_layernorm": ["self_attn_layer_norm"],
    "self_attention.query_key_value": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "self_attention.dense": ["self_attn.out_proj"],
    "post_attention_layernorm": ["final_layer_norm"],
    "mlp.dense_h_to_4h": ["fc1"],
    "mlp.dense_4h_to_h": ["fc2"],
}
_DECODER_LAYER: _LayerNames = _ENCODER_LAYER | {
    "post_attention_layernorm": ["encoder_attn_layer_norm"],
    "inter_attention.query": ["encoder_attn.q_proj"],
    "inter_attention.key_value": ["encoder_attn.k_proj", "encoder_attn.v_proj"],
    "inter_attention.dense": ["encoder_attn.out_proj"],
    "post_inter_attention_layernorm": ["final_layer_norm"],
}


class _Network:
    """One of a part's networks. Each tensor is taken once, so that one which is left over shows."""

    def __init__(self, part: _Part, prefix: str, heads: int | None) -> None:
        self._part = part
        self._prefix = prefix
        self._left = {name.removeprefix(prefix): t for name, t in part.tensors.items() if name.startswith(prefix)}
        self.rows, self.width = self._tensor(_WORDS).shape
        self.positions = len(self._tensor(_POSITIONS))
        self.inner = len(self._tensor(_FIRST_LAYER))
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

    def _stack(self, half: str, names: _LayerNames, layers: str, last_norm: str) -> dict[str, Tensor]:
        weights = {}
        depth = self._depth(half)
        for kind in ("weight", "bias"):
            weights[f"{last_norm}.{kind}"] = self._take(f"language_model.{half}.final_layernorm.{kind}")
            for layer in range(depth):
                for theirs, ours in names.items():
                    packed = self._take(f"language_model.{half}.layers.{layer}.{theirs}.{kind}")
                    count = len(ours)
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


# A whole model: the tokenizers and the settings, around the converted weights.


_SPECIAL_TOKENS = {
    "pad_token": "[PAD]",
    "unk_token": "[UNK]",
    "cls_token": "[CLS]",
    "sep_token": "[SEP]",
    "mask_token": "[MASK]",
}
_START = "[BOS]"
_END = "[EOS]"
_SENTINELS = [f"<extra_id_{n}>" for n in range(100)]
_ROW_MULTIPLE = 128
_LONGEST_WORD = 200


def convert_emdr2(
    source: StrPath | Sequence[StrPath], vocab: StrPath, *, heads: int | None = None
) -> EMDR2ForOpenQA | EMDR2Retriever | EMDR2FiDReader:
    """Convert a checkpoint of github.com/DevSinghSachan/emdr2. Nothing in it is run.

    Args:
        source: its folder or its file. Or two, a reader's and a retriever's, to join them.
        vocab: BERT's uncased `vocab.txt`, which the checkpoints do not hold.
        heads: the number of attention heads, for a file that does not record it. By default the width over 64.

    Returns:
        The whole model without an index, or the one part that the source holds.

    Example:
        >>> convert_emdr2("iter_0009896", "vocab.txt").save_pretrained("emdr2-nq")  # doctest: +SKIP
    """
    require_count("heads", 1 if heads is None else heads)
    words = _read_vocabulary(Path(vocab))
    places = [source] if isinstance(source, str | os.PathLike) else source
    parts: dict[str, _Part] = {}
    for place in places:
        for name, part in _read_parts(place).items():
            if parts.setdefault(name, part) is not part:
                raise InputError(f"{parts[name].file} and {part.file} both hold a {name}. Name one of each part.")
    if not parts:
        raise InputError("Name a checkpoint to convert.")
    with scratch_folder() as folder:
        towers = [folder / "query_model", folder / "context_model"]
        reader = folder / "reader"
        ranks = _write_towers(parts["retriever"], heads, words, towers) if "retriever" in parts else {}
        reads = _write_reader(parts["reader"], heads, words, reader) if "reader" in parts else {}
        if not reads:
            return credited(EMDR2Retriever.from_backbones(towers, **ranks), "emdr2")
        if not ranks:
            return credited(EMDR2FiDReader.from_backbones(reader, **reads), "emdr2")
        top_k = parts["reader"].flags.get("topk_retrievals") or 50
        joint: dict[str, Any] = {"objective": "emdr2_token", "neighbor_padding": True, "top_k": top_k}
        return credited(EMDR2ForOpenQA.from_backbones(towers, reader, **ranks, **reads, **joint), "emdr2")


def _write_towers(part: _Part, heads: int | None, words: list[str], folders: list[Path]) -> dict[str, Any]:
    """Returns the retriever's settings."""
    for folder in folders:
        network = _Network(part, f"{folder.name}.", heads)
        network.write_tower(folder)
        _tokenizer(words, [], network.rows).save_pretrained(folder)
    length = part.flags.get("seq_length_ret") or min(256, network.positions)
    return {"retriever_max_length": length, "distinct_passages": False}


def _write_reader(part: _Part, heads: int | None, words: list[str], folder: Path) -> dict[str, Any]:
    """Returns the reader's settings."""
    network = _Network(part, "", heads)
    network.write_reader(folder, start=len(words), end=len(words) + 1)
    _tokenizer(words, _SENTINELS, network.rows).save_pretrained(folder)
    return {
        "reader_template": "{question} [SEP] {title} [SEP] {text}",
        "closed_book_template": "{question}",
        "reader_max_length": part.flags.get("seq_length") or network.positions,
        "max_answer_length": part.flags.get("decoder_seq_length") or min(32, network.positions),
        "answer_end_token": _END,
        "neighbor_rule": "original",
        "prior_weight": 0,
    }


def _read_vocabulary(file: Path) -> list[str]:
    with reading(file):
        words = [line.strip() for line in file.read_text("utf-8").removesuffix("\n").split("\n")]
    missing = [token for token in _SPECIAL_TOKENS.values() if token not in words]
    if missing:
        raise InputError(f"{file} lacks {missing[0]}. The vocabulary is bert-base-uncased's vocab.txt.")
    return words


def _tokenizer(words: list[str], more: list[str], rows: int) -> PreTrainedTokenizerFast:
    """BERT's, but for longer words, more special tokens, and no token types."""
    pieces = [*words, _START, _END, *more]
    if not len(pieces) <= rows < len(pieces) + _ROW_MULTIPLE:
        raise InputError(
            f"The vocabulary has {len(words):,} entries, which do not fit the checkpoint's {rows:,} embeddings. "
            "The released models use bert-base-uncased's vocab.txt."
        )
    ids = {piece: n for n, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.WordPiece(ids, unk_token="[UNK]", max_input_chars_per_word=_LONGEST_WORD))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    marks = [(token, ids[token]) for token in ("[CLS]", "[SEP]")]
    tokenizer.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", "[CLS] $A [SEP] $B:0 [SEP]:0", marks)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        model_input_names=["input_ids", "attention_mask"],
        bos_token=_START,
        eos_token=_END,
        extra_special_tokens=more,
        **_SPECIAL_TOKENS,
    )
