"""What `from_backbones` does: a part's config worked out from its backbones, and the part built around them."""

import copy
import math
import os
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from emdr2_hf._files import StrPath
from emdr2_hf.backbones.loading import (
    encoder_class,
    is_saved_model,
    load_cross_encoder,
    load_encoder,
    load_extractor,
    load_reader,
    pinned_revision,
    rounded_digest,
)
from emdr2_hf.backbones.lora import add_lora
from emdr2_hf.backbones.options import encoder_options, origins, sort_keywords
from emdr2_hf.backbones.projection import add_projection, load_projection
from emdr2_hf.backbones.sentence_models import SentenceModel, read_sentence_model
from emdr2_hf.configuration import EMDR2FiDReaderConfig, EMDR2RetrieverConfig, EMDR2SpanReaderConfig, position_limit
from emdr2_hf.devices import warn_of_fp16
from emdr2_hf.errors import InputError, warn
from emdr2_hf.interfaces import Retriever
from emdr2_hf.processing.tokens import TextEncoder
from emdr2_hf.retrieval.weights import add_factors, forget_factor

Part = TypeVar("Part", bound=PreTrainedModel)


def assemble_retriever(kind: type[Part], source: StrPath | Sequence[StrPath], keywords: dict[str, Any]) -> Part:
    settings, options = sort_keywords(keywords, EMDR2RetrieverConfig.settings)
    names = [os.fspath(name) for name in ([source] if isinstance(source, str | os.PathLike) else source)]
    if len(names) not in (1, 2) or (len(names) == 2 and settings.get("shared_towers")):
        raise InputError("Name one encoder, or a question encoder and a passage encoder that are not shared.")
    backbones = list(zip(names, encoder_options(options, len(names)), strict=True))
    if len(names) == 1 and is_saved_model(names[0], **backbones[0][1]):
        return kind.from_pretrained(names[0], **({"dtype": "float32"} | backbones[0][1]), **settings)
    # The weights are cast after loading, so that an index of the same encoder in fp32 is known to fit.
    dtype = None if options.get("dtype") == "auto" else options.get("dtype")
    loaded = [_load_tower(name, own | {"dtype": "float32"} if dtype else own) for name, own in backbones]
    towers, encoders, extras = map(list, zip(*loaded, strict=True))
    if towers[0].config.hidden_size != towers[-1].config.hidden_size or extras[0].projections != extras[-1].projections:
        raise InputError(f"{' and '.join(names)} give vectors of different widths, or differ in their Dense modules.")
    settings = _retriever_settings(towers, extras[-1], settings)
    if not settings["shared_towers"] and len(towers) == 1:
        towers.append(copy.deepcopy(towers[0]))
    config = EMDR2RetrieverConfig(
        question_encoder=towers[0].config,
        passage_encoder=towers[1].config if len(towers) == 2 else None,
        projections=extras[0].projections or None,
        **origins(backbones),
        **settings,
    )
    model = kind(config, _towers=towers)
    for tower, extra in zip(towers, (extras[0], extras[-1]), strict=False):
        load_projection(tower, extra.weights)  # only now, since post_init draws new ones
    model.processor.encoders = {"question_tokenizer": encoders[0], "passage_tokenizer": encoders[-1]}
    if dtype:
        model.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)
    warn_of_fp16(model.dtype)
    return model.eval()


def attach_reranker(retriever: Retriever, source: StrPath, options: dict[str, Any]) -> None:
    """Give a retriever a cross-encoder, in place of any that it has. It takes the retriever's device and dtype."""
    config, name = retriever.config, os.fspath(source)
    options = {key: value for key, value in options.items() if value is not None and key not in ("dtype", "device_map")}
    reranker, tokenizer = load_cross_encoder(name, **options)
    if retriever.reranker is not None:
        warn(f"{name} takes the place of the model's own re-ranker, and of the weight that it has learned for that.")
        forget_factor(retriever, "reranker")
    config.cross_encoder = reranker.config
    config.reranker_max_length = min(config.reranker_max_length, position_limit(reranker.config))
    names, places = origins([(name, options)]).values()
    config.reranker_base = {"name": names[0]} | places[0] if names else None
    retriever.reranker = reranker.to(retriever.passage_tower.device, retriever.dtype)
    retriever.processor.encoders["reranker_tokenizer"] = TextEncoder(tokenizer)
    add_lora(reranker, config.reranker_lora_rank)
    add_factors(retriever, reranker.device)
    reranker.eval()


def assemble_reader(kind: type[Part], source: StrPath, keywords: dict[str, Any]) -> Part:
    name, (settings, options) = os.fspath(source), sort_keywords(keywords, EMDR2FiDReaderConfig.settings)
    if is_saved_model(name, **options):
        return kind.from_pretrained(source, **({"dtype": "float32"} | options), **settings)
    if by_name := settings.get("reader_by_name"):
        options |= {"revision": pinned_revision(name, options)}
    backbone, tokenizer = load_reader(name, **options)
    decoder_only, limit = not backbone.config.is_encoder_decoder, position_limit(backbone.config)
    lengths = {"reader_max_length": min(2048, limit), "max_answer_length": min(128, limit // 4)}
    config = EMDR2FiDReaderConfig(
        seq2seq=backbone.config,
        decoder_only=decoder_only,
        base_digest=rounded_digest(backbone) if by_name else None,
        untied_head=not decoder_only
        and backbone.get_output_embeddings().weight is not backbone.get_input_embeddings().weight,
        **origins([(name, options)]),
        **((lengths if decoder_only else {"reader_max_length": min(512, limit)}) | settings),
    )
    model = kind(config, _seq2seq=backbone.requires_grad_(False) if by_name else backbone)
    model.processor.encoders = {"reader_tokenizer": TextEncoder(tokenizer)}
    warn_of_fp16(model.dtype)
    return model.eval()


def assemble_span_reader(kind: type[Part], name: str, keywords: dict[str, Any]) -> Part:
    settings, options = sort_keywords(keywords, EMDR2SpanReaderConfig.settings)
    if is_saved_model(name, **options):
        return kind.from_pretrained(name, **({"dtype": "float32"} | options), **settings)
    backbone, tokenizer = load_extractor(name, **options)
    config = EMDR2SpanReaderConfig(extractor=backbone.config, **origins([(name, options)]), **settings)
    model = kind(config, _extractor=backbone)
    model.processor.encoders = {"span_tokenizer": TextEncoder(tokenizer)}
    return model.eval()


def new_tower(config: PreTrainedConfig, projections: list[dict[str, Any]] | None) -> PreTrainedModel:
    auto, arguments = encoder_class(config)
    tower = auto.from_config(config, trust_remote_code=False, **arguments)
    add_projection(tower, projections)
    return tower


def _load_tower(name: str, options: dict[str, Any]) -> tuple[PreTrainedModel, TextEncoder, SentenceModel]:
    tower, tokenizer = load_encoder(name, **options)
    sentence_model = read_sentence_model(name, tokenizer, options)
    add_projection(tower, sentence_model.projections)
    return tower, TextEncoder(tokenizer), sentence_model


def _retriever_settings(towers: list[PreTrainedModel], extra: SentenceModel, given: dict[str, Any]) -> dict[str, Any]:
    """The caller's settings, over those that the encoders were trained with."""
    own = {"shared_towers": False, "retriever_max_length": 256} | extra.settings
    own["retriever_max_length"] = min(own["retriever_max_length"], *(position_limit(t.config) for t in towers))
    own["shared_towers"] &= len(towers) == 1
    width = extra.projections[-1]["width"] if extra.projections else towers[0].config.hidden_size
    return {"retriever_temperature": 0.05 if (own | given).get("normalize") else math.sqrt(width)} | own | given
