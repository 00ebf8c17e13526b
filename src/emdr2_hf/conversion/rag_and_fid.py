"""The checkpoints of RAG and of Fusion-in-Decoder, and the steps that every conversion shares."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import transformers
from transformers import PreTrainedModel

from emdr2_hf.backbones.loading import (
    load_config,
    load_reader_weights,
    load_stock_model,
    load_tokenizer,
    position_limit,
)
from emdr2_hf.core.errors import InputError
from emdr2_hf.core.validation import require_known
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.modeling.parts import parts_of
from emdr2_hf.modeling.reader import EMDR2FiDReader
from emdr2_hf.storage.files import StrPath

# Every conversion writes stock backbones, and then starts from them as a user would.


_Model = TypeVar("_Model", bound=PreTrainedModel)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    # Windows cannot remove the weights while a model has them memory-mapped.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def credited(model: _Model, project: str) -> _Model:
    for part in parts_of(model):
        part.config.converted_from = project
    return model


# transformers' RAG checkpoints, which hold a question encoder and a generator.


# For each kind, its class and the rule by which it writes.
_RAG_KINDS = {
    "token": ("RagTokenForGeneration", "marginal_token"),
    "sequence": ("RagSequenceForGeneration", "marginal"),
}


def convert_rag(source: StrPath, passage_encoder: StrPath, *, kind: str | None = None) -> EMDR2ForOpenQA:
    """Convert a RAG checkpoint of transformers.

    Args:
        source: its folder or Hub repository, such as "facebook/rag-token-nq".
        passage_encoder: the DPR context encoder that built its index, which the checkpoint does not hold.
        kind: "token" or "sequence", if its config does not say.

    Returns:
        The model, without an index.

    Example:
        >>> model = convert_rag("facebook/rag-token-nq", "facebook/dpr-ctx_encoder-single-nq-base")  # doctest: +SKIP
    """
    name = os.fspath(source)
    config = load_config(name, {})
    if config.model_type != "rag":
        raise InputError(f"{name} is a {config.model_type} model, not a RAG one.")
    kind = kind or next((key for key in _RAG_KINDS if _RAG_KINDS[key][0] in (config.architectures or ())), None)
    if kind is None:
        raise InputError(f'The config of {name} does not say which RAG it is. Give kind: "token" or "sequence".')
    require_known("kind", kind, _RAG_KINDS)
    class_name, decoding = _RAG_KINDS[kind]
    rag = load_stock_model(getattr(transformers, class_name), name, config=config).rag
    prefix, after_title, after_text = (
        (text or "").replace("{", "{{").replace("}", "}}")
        for text in (getattr(config.generator, "prefix", ""), config.title_sep, config.doc_sep)
    )
    with scratch_folder() as folder:
        for part in ("question_encoder", "generator"):
            getattr(rag, part).save_pretrained(folder / part)
            load_tokenizer(name, {"subfolder": f"{part}_tokenizer"}).save_pretrained(folder / part)
        model = EMDR2ForOpenQA.from_backbones(
            [folder / "question_encoder", passage_encoder],
            folder / "generator",
            reader_template=f"{prefix}{{title}}{after_title}{{text}}{after_text}{{question}}",
            closed_book_template=f"{prefix}{{question}}",
            reader_max_length=min(config.max_combined_length, position_limit(config.generator)),
            top_k=config.n_docs,
            retriever_temperature=1.0,
            distinct_passages=False,
            prior_weight=0,
            objective=f"rag_{kind}",
            decoding=decoding,
        )
    return credited(model, "rag")


# Fusion-in-Decoder's readers, which are T5s without a tokenizer.


_T5_TOKENIZER = "google-t5/t5-small"  # every size has the same
_FID_READER_LENGTH = 250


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
    kind = load_config(name, {}).model_type
    if kind not in ("t5", "mt5"):
        raise InputError(f"{name} is a {kind} model, and a FiD reader is a T5.")
    try:
        tokens = load_tokenizer(os.fspath(tokenizer or name), {})
    except InputError:
        if tokenizer:
            raise
        tokens = load_tokenizer(_T5_TOKENIZER, {})
    backbone = load_reader_weights(name)
    rows = backbone.config.vocab_size
    if len(tokens) > rows:
        raise InputError(f"{name} has {rows:,} embeddings, too few for {len(tokens):,} tokens. Name its tokenizer.")
    with scratch_folder() as folder:
        backbone.save_pretrained(folder)
        tokens.save_pretrained(folder)
        return credited(
            EMDR2FiDReader.from_backbones(folder, prior_weight=0, reader_max_length=_FID_READER_LENGTH), "fid"
        )
