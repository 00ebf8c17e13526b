"""transformers' RAG checkpoints, which hold a question encoder and a generator."""

import os

import transformers

from emdr2_hf._files import StrPath
from emdr2_hf.backbones.loading import load_config, load_tokenizer, load_weights
from emdr2_hf.configuration import position_limit
from emdr2_hf.conversion.backbones import credited, scratch_folder
from emdr2_hf.errors import InputError, require_known
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA

# For each kind, its class and the rule by which it writes.
_KINDS = {"token": ("RagTokenForGeneration", "marginal_token"), "sequence": ("RagSequenceForGeneration", "marginal")}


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
    if (config := load_config(name, {})).model_type != "rag":
        raise InputError(f"{name} is a {config.model_type} model, not a RAG one.")
    kind = kind or next((key for key in _KINDS if _KINDS[key][0] in (config.architectures or ())), None)
    if kind is None:
        raise InputError(f'The config of {name} does not say which RAG it is. Give kind: "token" or "sequence".')
    require_known("kind", kind, _KINDS)
    class_name, decoding = _KINDS[kind]
    rag = load_weights(getattr(transformers, class_name), name, config=config).rag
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
