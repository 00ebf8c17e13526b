"""Loading encoders and readers from the Hub or from disk, with the settings that they were trained with."""

import inspect
from pathlib import Path
from typing import Any

import torch
import transformers
import xxhash
from torch import nn
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForSeq2SeqLM,
    AutoModelForTextEncoding,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import cached_file

from emdr2_hf._words import counted
from emdr2_hf.backbones.kernels import drop_kernel_choices, without_kernels
from emdr2_hf.errors import InputError
from emdr2_hf.hub.folders import hub_options, require_folder_or_repository
from emdr2_hf.hub.vetting import drop_code_references
from emdr2_hf.internals import forget_tie, keep_renamed_weights
from emdr2_hf.presets import CROSS_ENCODER, SPAN_READER

Loaded = tuple[PreTrainedModel, PreTrainedTokenizerBase]
_TOKENS = ("decoder_start_token_id", "bos_token_id", "eos_token_id", "pad_token_id", "forced_bos_token_id")
# FiD wraps T5's encoder, and each of the encoder's blocks, in a module of its own.
_FID_KEYS = {r"^encoder\.encoder\.": "encoder.", r"\.module\.layer\.": ".layer."}


def encoder_class(config: PreTrainedConfig) -> tuple[Any, dict[str, Any]]:
    """The class that gives a config's token states, and its arguments. BERT's pooler is left out: nothing uses it."""
    mapping = transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
    auto = AutoModelForTextEncoding if type(config) in mapping else AutoModel
    model_class = (mapping if auto is AutoModelForTextEncoding else transformers.MODEL_MAPPING)[type(config)]
    has_pooler = "add_pooling_layer" in inspect.signature(model_class).parameters
    return auto, {"add_pooling_layer": False} if has_pooler else {}


def load_encoder(name: str, **options: Any) -> Loaded:
    config = load_config(name, options)
    if config.model_type == "dpr":
        if config.projection_dim:
            raise InputError(f"{name} projects its vectors (projection_dim), which is not supported.")
        bert = transformers.BertConfig(
            **{k: v for k, v in config.to_dict().items() if k not in ("model_type", "architectures")}
        )
        renames = {r"^(ctx|question)_encoder\.bert_model\.": ""}
        config, options = bert, options | {"key_mapping": renames}
    auto, arguments = encoder_class(config)
    model = load_weights(auto, name, config=config, **arguments, **options)
    if model.config.is_encoder_decoder:
        raise InputError(f"{name} is an encoder-decoder model. The retriever needs an encoder, such as BERT.")
    return model, load_tokenizer(name, options)


def load_reader(name: str, **options: Any) -> Loaded:
    return load_reader_weights(name, **options), load_tokenizer(name, options)


def load_reader_weights(name: str, **options: Any) -> PreTrainedModel:
    config = load_config(name, options)
    if _marks_spans(config):
        raise InputError(f"{name} is an extractive model. Give it as span_reader, beside a reader that writes.")
    auto = AutoModelForSeq2SeqLM
    if type(config) not in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING or not config.is_encoder_decoder:
        auto = transformers.AutoModelForCausalLM
        # Encoders such as BERT have a causal form too, which their weights were not trained for.
        masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
        if masked or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise InputError(
                f"{name} is a {config.model_type} model. The reader must be a seq2seq model, such as T5 or BART, or a "
                "decoder-only one."
            )
    renames = {"key_mapping": _FID_KEYS} if config.model_type == "t5" else {}
    model = load_weights(auto, name, config=config, **renames, **options)
    # Its special tokens alone: the beams and minimum lengths of a summariser do not suit short answers.
    model.generation_config = GenerationConfig(**{key: getattr(model.generation_config, key, None) for key in _TOKENS})
    return model


def load_cross_encoder(name: str, **options: Any) -> Loaded:
    config = load_config(name, options)
    if config.num_labels != 1 or type(config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        raise InputError(f"{name} is no cross-encoder. A re-ranker gives a pair one score, as {CROSS_ENCODER} does.")
    model = load_weights(transformers.AutoModelForSequenceClassification, name, config=config, **options)
    return model, load_tokenizer(name, options)


def is_extractive(name: str, **options: Any) -> bool:
    """Whether the model marks an answer's span, where other readers write one."""
    return _marks_spans(load_config(name, options))


def _marks_spans(config: PreTrainedConfig) -> bool:
    heads = config.architectures or ()
    return config.model_type == "emdr2_span_reader" or any(head.endswith("ForQuestionAnswering") for head in heads)


def load_extractor(name: str, **options: Any) -> Loaded:
    config = load_config(name, options)
    if not _marks_spans(config):
        raise InputError(
            f"{name} is no extractive model. A span reader marks an answer's words, as {SPAN_READER} does."
        )
    tokenizer = load_tokenizer(name, options)
    if not tokenizer.is_fast:
        raise InputError(f"The tokenizer of {name} does not tell where its tokens are, which a span reader needs.")
    return load_weights(transformers.AutoModelForQuestionAnswering, name, config=config, **options), tokenizer


def untie_head(model: PreTrainedModel) -> None:
    """Give the output layer a weight of its own, for good."""
    head = model.get_output_embeddings()
    forget_tie(model, next(f"{name}.weight" for name, module in model.named_modules() if module is head))
    if head.weight is model.get_input_embeddings().weight:
        head.weight = nn.Parameter(head.weight.detach().clone())


def is_saved_model(name: str, **options: Any) -> bool:
    """Whether this package saved the model."""
    return str(load_config(name, options).model_type).startswith("emdr2")


def _file_options(options: dict[str, Any]) -> dict[str, Any]:
    return hub_options(options) | {"subfolder": options.get("subfolder", ""), "trust_remote_code": False}


def load_config(name: str, options: dict[str, Any]) -> PreTrainedConfig:
    require_folder_or_repository(name)
    try:
        config = AutoConfig.from_pretrained(name, **_file_options(options))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load the model {name}: {error}") from error
    drop_code_references(vars(config))
    drop_kernel_choices(config)
    return config


def load_tokenizer(name: str, options: dict[str, Any]) -> PreTrainedTokenizerBase:
    tokenizer = AutoTokenizer.from_pretrained(name, truncation_side="right", **_file_options(options))
    drop_code_references(tokenizer.init_kwargs)
    # Without its files a tokenizer still loads, and maps every word to the unknown token.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise InputError(
            f"{name} has no tokenizer files. Add those of the model that it was trained from: "
            f"AutoTokenizer.from_pretrained(...).save_pretrained({name!r})."
        )
    return tokenizer


def load_weights(auto: Any, name: str, **options: Any) -> PreTrainedModel:
    options = without_kernels({"dtype": "float32"} | options)
    # transformers would report the unused heads, and advise on Flan-T5's untied one. Missing weights matter.
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(max(verbosity, transformers.logging.ERROR))
    try:
        model, report = auto.from_pretrained(name, output_loading_info=True, **options)
    finally:
        transformers.logging.set_verbosity(verbosity)
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"{name} lacks {counted(len(missing), 'weight')} of a {type(model).__name__}, such as {missing[0]}."
        )
    keep_renamed_weights(model)
    model.config.name_or_path = ""  # it would be saved, and a local path is nobody else's business
    return model


def pinned_revision(name: str, options: dict[str, Any]) -> str:
    """The commit that a repository's branch is at now."""
    if Path(name).exists():
        raise InputError(f"reader_by_name needs a repository of the Hub, and {name} is a folder on this machine.")
    file = Path(cached_file(name, "config.json", **hub_options(options), subfolder=options.get("subfolder", "")))
    return file.parents[len(Path(options.get("subfolder", "")).parts)].name


def rounded_digest(model: nn.Module) -> str:
    """Of the weights in bf16, so that it holds in either precision."""
    rounded = (p.detach().to("cpu", torch.bfloat16).reshape(-1).view(torch.uint8).numpy() for p in model.parameters())
    return xxhash.xxh3_128_hexdigest(b"".join(sorted(xxhash.xxh3_128_digest(array.data) for array in rounded)))
