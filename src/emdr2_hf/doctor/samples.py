"""Backbones with random weights, and text in their vocabulary, made without a network."""

import json
import string
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from emdr2_hf._files import write_json

_TEMPLATE_WORDS = ["question:", "title:", "context:"]


@dataclass(frozen=True)
class Shape:
    """Keywords of a BertConfig and of the reader's config. Each word of the vocabulary is one token for both."""

    encoder: dict[str, Any]
    reader: dict[str, Any]
    words: int
    reader_type: str = "t5"


TINY = Shape(
    {
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 48,
        "initializer_range": 0.2,
    },
    {"d_model": 32, "d_kv": 16, "num_heads": 2, "d_ff": 48, "num_layers": 2, "feed_forward_proj": "gated-gelu"},
    words=200,
)


def write_backbones(folder: Path, shape: Shape) -> tuple[Path, Path]:
    """A sentence-transformers encoder and a seq2seq reader, and their folders."""
    words, retriever, reader = _vocabulary(shape), folder / "retriever", folder / "reader"
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", *words]
    transformers.BertTokenizer(vocab={piece: n for n, piece in enumerate(pieces)}).save_pretrained(retriever)
    unigrams = ["<pad>", "</s>", "<unk>", *(f"▁{word}" for word in _TEMPLATE_WORDS + words)]
    transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in unigrams], extra_ids=0).save_pretrained(reader)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        encoder = transformers.BertConfig(vocab_size=len(pieces), **shape.encoder)
        transformers.BertModel(encoder, add_pooling_layer=False).save_pretrained(retriever)
        tokens = {"vocab_size": len(unigrams), "decoder_start_token_id": 0, "pad_token_id": 0, "eos_token_id": 1}
        seq2seq = transformers.AutoConfig.for_model(shape.reader_type, **tokens, **shape.reader)
        transformers.AutoModelForSeq2SeqLM.from_config(seq2seq).save_pretrained(reader)
    modules = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    listed = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in modules.items()]
    write_json(retriever / "modules.json", listed)
    (retriever / "1_Pooling").mkdir()
    write_json(retriever / "1_Pooling/config.json", {"pooling_mode_mean_tokens": True})
    write_json(retriever / "sentence_bert_config.json", {"max_seq_length": 256})
    return retriever, reader


def write_data(folder: Path, shape: Shape, count: int, lengths: tuple[int, int]) -> tuple[Path, Path]:
    """`count` passages with lengths in that range, and a question on each, as two JSON Lines files."""
    words, random = np.array(_vocabulary(shape)), np.random.default_rng(0)
    texts = [random.choice(words, random.integers(*lengths, endpoint=True)).tolist() for _ in range(count)]
    rows: dict[str, list[dict[str, Any]]] = {
        "passages": [{"title": " ".join(text[-3:]), "text": " ".join(text)} for text in texts],
        "questions": [
            {"question": " ".join(text[:10]), "answers": [" ".join(text[10 : 12 + n % 6])]}
            for n, text in enumerate(texts)
        ],
    }
    for name, content in rows.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in content), encoding="utf-8")
    return folder / "passages.jsonl", folder / "questions.jsonl"


def _vocabulary(shape: Shape) -> list[str]:
    return ["".join(letters) for letters in islice(product(string.ascii_lowercase, repeat=4), shape.words)]
