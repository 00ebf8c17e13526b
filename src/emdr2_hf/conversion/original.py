"""The checkpoints of the paper's authors: their tokenizers and their settings, around the converted weights."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from emdr2_hf._files import StrPath, reading
from emdr2_hf.conversion.backbones import credited, scratch_folder
from emdr2_hf.conversion.megatron_files import Part, read_parts
from emdr2_hf.conversion.megatron_weights import Network
from emdr2_hf.errors import InputError, require_count
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.modeling.reader import EMDR2FiDReader
from emdr2_hf.modeling.retriever import EMDR2Retriever

_OWN = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]", "mask_token": "[MASK]"}
_START, _END = "[BOS]", "[EOS]"
_SENTINELS = [f"<extra_id_{n}>" for n in range(100)]
_ROW_MULTIPLE, _LONGEST_WORD = 128, 200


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
    words, parts = _read_vocabulary(Path(vocab)), dict[str, Part]()
    for place in [source] if isinstance(source, str | os.PathLike) else source:
        for name, part in read_parts(place).items():
            if parts.setdefault(name, part) is not part:
                raise InputError(f"{parts[name].file} and {part.file} both hold a {name}. Name one of each part.")
    if not parts:
        raise InputError("Name a checkpoint to convert.")
    with scratch_folder() as folder:
        towers, reader = [folder / "query_model", folder / "context_model"], folder / "reader"
        ranks = _write_towers(parts["retriever"], heads, words, towers) if "retriever" in parts else {}
        reads = _write_reader(parts["reader"], heads, words, reader) if "reader" in parts else {}
        if not reads:
            return credited(EMDR2Retriever.from_backbones(towers, **ranks), "emdr2")
        if not ranks:
            return credited(EMDR2FiDReader.from_backbones(reader, **reads), "emdr2")
        top_k = parts["reader"].flags.get("topk_retrievals") or 50
        joint: dict[str, Any] = {"objective": "emdr2_token", "neighbor_padding": True, "top_k": top_k}
        return credited(EMDR2ForOpenQA.from_backbones(towers, reader, **ranks, **reads, **joint), "emdr2")


def _write_towers(part: Part, heads: int | None, words: list[str], folders: list[Path]) -> dict[str, Any]:
    """Returns the retriever's settings."""
    for folder in folders:
        network = Network(part, f"{folder.name}.", heads)
        network.write_tower(folder)
        _tokenizer(words, [], network.rows).save_pretrained(folder)
    length = part.flags.get("seq_length_ret") or min(256, network.positions)
    return {"retriever_max_length": length, "distinct_passages": False}


def _write_reader(part: Part, heads: int | None, words: list[str], folder: Path) -> dict[str, Any]:
    """Returns the reader's settings."""
    network = Network(part, "", heads)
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
    if missing := [token for token in _OWN.values() if token not in words]:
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
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    marks = [(token, ids[token]) for token in ("[CLS]", "[SEP]")]
    tokenizer.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", "[CLS] $A [SEP] $B:0 [SEP]:0", marks)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        model_input_names=["input_ids", "attention_mask"],
        bos_token=_START,
        eos_token=_END,
        extra_special_tokens=more,
        **_OWN,
    )
