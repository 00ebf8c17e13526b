"""Fusion-in-Decoder's readers, which are T5s without a tokenizer."""

import os

from emdr2_hf._files import StrPath
from emdr2_hf.backbones.loading import load_config, load_reader_weights, load_tokenizer
from emdr2_hf.conversion.backbones import credited, scratch_folder
from emdr2_hf.errors import InputError
from emdr2_hf.modeling.reader import EMDR2FiDReader

_T5_TOKENIZER = "google-t5/t5-small"  # every size has the same
_LENGTH = 250


def convert_fid(source: StrPath, *, tokenizer: StrPath | None = None) -> EMDR2FiDReader:
    """Convert a reader of github.com/facebookresearch/FiD, or one that is stored as a plain T5.

    Args:
        source: its folder or Hub repository.
        tokenizer: the model whose tokenizer it was trained with. By default the source's own, or else T5's.

    Returns:
        The reader, to give to `EMDR2ForOpenQA.from_backbones` with any retriever.

    Example:
        >>> convert_fid("nq_reader_base").save_pretrained("fid-nq")  # doctest: +SKIP
    """
    name = os.fspath(source)
    if (kind := load_config(name, {}).model_type) not in ("t5", "mt5"):
        raise InputError(f"{name} is a {kind} model, and a FiD reader is a T5.")
    try:
        tokens = load_tokenizer(os.fspath(tokenizer or name), {})
    except InputError:
        if tokenizer:
            raise
        tokens = load_tokenizer(_T5_TOKENIZER, {})
    backbone = load_reader_weights(name)
    if len(tokens) > (rows := backbone.config.vocab_size):
        raise InputError(f"{name} has {rows:,} embeddings, too few for {len(tokens):,} tokens. Name its tokenizer.")
    with scratch_folder() as folder:
        backbone.save_pretrained(folder)
        tokens.save_pretrained(folder)
        return credited(EMDR2FiDReader.from_backbones(folder, prior_weight=0, reader_max_length=_LENGTH), "fid")
