"""Loading encoders and readers from the Hub or from disk, with the settings that they were trained with."""

import inspect
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from safetensors.torch import load_file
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

from emdr2_hf.core.errors import InputError, warn
from emdr2_hf.core.internals import forget_tie, keep_renamed_weights
from emdr2_hf.core.settings import CROSS_ENCODER, SPAN_READER
from emdr2_hf.core.validation import require_known
from emdr2_hf.core.words import counted
from emdr2_hf.storage.files import reading
from emdr2_hf.storage.hub import hub_options, require_folder_or_repository
from emdr2_hf.storage.vetting import drop_code_references

_POSITION_NAMES = ("max_position_embeddings", "max_seq_len", "max_encoder_position_embeddings")  # most, MPT, LED


def position_limit(backbone: PreTrainedConfig) -> int:
    """The most tokens that a backbone can read."""
    for part in ("encoder", "text_config"):  # as T5Gemma and Gemma 3 have
        inner = getattr(backbone, part, None)
        if isinstance(inner, PreTrainedConfig):
            return position_limit(inner)
    stated = [getattr(backbone, name, None) for name in _POSITION_NAMES]
    positions: int | None = next(filter(None, stated), None)
    if not positions or positions < 0:
        return 2**31
    counts_from_two = any(name in backbone.model_type for name in ("roberta", "mpnet", "camembert"))
    return positions - 2 if counts_from_two else positions


# transformers' Hub kernels stay off.
#
# On a GPU, transformers would download compiled code at each `train()` and `eval()`, and run it in place of activations
# and norms. The same model would then compute differently with and without a network, and with and without `fast_path`.


_SWITCHES = ("use_kernels", "kernel_config", "allow_all_kernels")
# Those that torch computes by itself. The others come from the Hub, as flash attention does if its package is missing.
_BUILT_IN = {
    "attn_implementation": (None, "eager", "sdpa", "flex_attention"),
    "experts_implementation": (None, "auto", "eager", "grouped_mm", "batched_mm"),
}


def refuse_kernels(keywords: Mapping[str, Any]) -> None:
    """Check the keywords that a caller has given."""
    for key, value in keywords.items():
        if (key in _SWITCHES and value) or (key in _BUILT_IN and not _is_built_in(key, value)):
            raise InputError(
                f"{key}={value!r} is not supported: these models use torch's own layers, and no kernels from the Hub. "
                "Leave it out."
            )


def without_kernels(options: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords for transformers' `from_pretrained`, which turns the kernels on unless it is told not to."""
    refuse_kernels(options)
    return {**options, "use_kernels": False}


def drop_kernel_choices(config: PreTrainedConfig) -> None:
    """A backbone's config.json may name a kernel. torch's own layers compute the same function."""
    for part, key, choice in _choices(config):
        if not _is_built_in(key, choice):
            setattr(part, f"_{key}", None)


def refuse_kernel_choices(config: PreTrainedConfig) -> None:
    """Check the config of one of our own models, which names a kernel only if someone has put it there."""
    for _, key, choice in _choices(config):
        refuse_kernels({key: choice})


def _choices(config: PreTrainedConfig) -> Iterator[tuple[PreTrainedConfig, str, Any]]:
    """Those of a config and of its parts. transformers keeps each under its keyword, after an underscore."""
    for key in _BUILT_IN:
        yield config, key, getattr(config, f"_{key}")
    for part in vars(config).values():
        if isinstance(part, PreTrainedConfig):
            yield from _choices(part)


def _is_built_in(key: str, choice: Any) -> bool:
    if isinstance(choice, Mapping):  # it has a choice for each part of a model
        return all(_is_built_in(key, own) for own in choice.values())
    return choice in _BUILT_IN[key]


# The keywords of `from_backbones`, sorted out for each backbone.


_PLACES = ("revision", "subfolder")
_LOADING = ("token", "cache_dir", "local_files_only", "force_download", "dtype", "device_map", "use_kernels", *_PLACES)
BACKBONES = ("retriever", "reranker", "reader", "span_reader")


def sort_keywords(keywords: dict[str, Any], settings: tuple[str, ...]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The config's settings, and the loading options."""
    refuse_kernels(keywords)
    for key in keywords:
        require_known("setting", key, settings + _LOADING)
    options = {key: value for key, value in keywords.items() if key in _LOADING and value is not None}
    return {key: value for key, value in keywords.items() if key not in _LOADING}, options


def origins(backbones: list[tuple[str, dict[str, Any]]]) -> dict[str, Any]:
    """What a config records of its backbones' names and options. A local path is nobody else's business."""
    public = [(name, options) for name, options in backbones if not Path(name).exists()]
    return {
        "base_models": [name for name, _ in public],
        "base_places": [{key: options[key] for key in _PLACES if key in options} for _, options in public],
    }


def part_options(options: dict[str, Any], part: str) -> dict[str, Any]:
    """The options for one part, such as "reader". One that is a dict has a value for each."""
    chosen = dict(options)
    for key, value in options.items():
        if isinstance(value, Mapping) and set(value) != {""}:  # {"": device} is transformers' own form
            for name in value:
                require_known(f"part in {key}", name, BACKBONES)
            chosen[key] = value.get(part)
    return chosen


def encoder_options(options: dict[str, Any], count: int) -> list[dict[str, Any]]:
    """The options for each of the retriever's encoders. One that is a list has a value for each."""
    columns = {key: value if isinstance(value, list | tuple) else [value] * count for key, value in options.items()}
    for key, values in columns.items():
        if len(values) != count:
            raise InputError(f"{key} has {counted(len(values), 'value')}, for {counted(count, 'encoder')}.")
    return [{key: values[n] for key, values in columns.items() if values[n] is not None} for n in range(count)]


# What a sentence-transformers model adds to its encoder, read from its own files.


POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "mean": "pooling_mode_mean_tokens",
    "max": "pooling_mode_max_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}


@dataclass(frozen=True)
class SentenceModel:
    """Retriever settings, and the shape and the weights of each Dense module. All empty for a plain encoder."""

    settings: dict[str, Any] = field(default_factory=dict)
    projections: list[dict[str, Any]] = field(default_factory=list)
    weights: list[dict[str, torch.Tensor]] = field(default_factory=list)


def read_sentence_model(name: str, tokenizer: PreTrainedTokenizerBase, options: dict[str, Any]) -> SentenceModel:
    def read(file: str) -> Any:
        path = _find(name, file, options)
        return json.loads(path.read_text(encoding="utf-8")) if path else None

    listed = read("modules.json")
    if listed is None:
        return SentenceModel()
    modules = [(module["type"].rpartition(".")[2], module["path"]) for module in listed]
    kinds = [kind for kind, _ in modules]
    pooling = read(f"{dict(modules).get('Pooling')}/config.json")
    if pooling is None:
        raise InputError(f"{name} lists sentence-transformers modules, but its pooling settings cannot be read.")
    text = read("sentence_bert_config.json") or {}
    extras = read("config_sentence_transformers.json") or {}
    dense = {path: read(f"{path}/config.json") or {} for kind, path in modules if kind == "Dense"}
    prompts = extras.get("prompts") or {}
    similarity = extras.get("similarity_fn_name")
    if similarity not in ("dot", "euclidean", "manhattan"):
        similarity = "cosine"  # as in that library
    default = prompts.get(extras.get("default_prompt_name"), "")
    differences = {
        f"its {kind} module is left out": kind not in ("Transformer", "Pooling", "Dense", "Normalize") for kind in kinds
    } | {
        "vectors are normalised last": "Normalize" in kinds[:-1],
        "its prompts are pooled too": any(prompts.values()) and not pooling.get("include_prompt", True),
        "vectors are not cut to truncate_dim": extras.get("truncate_dim"),
        f"the inner product replaces {similarity} distance": similarity in ("euclidean", "manhattan"),
    }
    found = [difference for difference, holds in differences.items() if holds]
    if found:
        warn(f"{name} will not score as it does in sentence-transformers: {'; '.join(found)}.")
    settings = {
        "shared_towers": True,
        "pooling": _pooling(pooling),
        "normalize": "Normalize" in kinds or similarity == "cosine",
        "lowercase": bool(text.get("do_lower_case")),
        "question_prefix": prompts.get("query") or default,
        "passage_prefix": next(filter(None, map(prompts.get, ("document", "passage", "corpus"))), default),
        "passage_format": "{title}. {text}",
        "retriever_max_length": text.get("max_seq_length") or tokenizer.model_max_length,
    }
    shapes = [_projection(f"{name}/{path}", config) for path, config in dense.items()]
    return SentenceModel(settings, shapes, [_weights(name, path, options) for path in dense])


def _pooling(config: dict[str, Any]) -> str:
    names = {flag: name for name, flag in POOLING_FLAGS.items()}
    flagged = [names.get(key, key) for key, on in config.items() if key.startswith("pooling_mode_") and on]
    modes = config.get("pooling_mode") or flagged or "mean"
    return modes if isinstance(modes, str) else "+".join(modes)


def _projection(place: str, config: dict[str, Any]) -> dict[str, Any]:
    if "out_features" not in config:
        raise InputError(f"The settings of the Dense module {place} cannot be read.")
    if config.get("use_residual") or config.get("module_input_name", "sentence_embedding") != "sentence_embedding":
        raise InputError(
            f"{place} is a Dense module with a residual, or one for single tokens, which is not supported."
        )
    activation = config.get("activation_function", "Tanh").rpartition(".")[2]
    return {"width": config["out_features"], "bias": config.get("bias", True), "activation": activation}


def _weights(name: str, module: str, options: dict[str, Any]) -> dict[str, torch.Tensor]:
    path = _find(name, f"{module}/model.safetensors", options) or _find(name, f"{module}/pytorch_model.bin", options)
    if path is None:
        raise InputError(f"{name} lacks the weights of its module {module}.")
    with reading(path):
        return load_file(path) if path.suffix == ".safetensors" else dict(torch.load(path, "cpu", weights_only=True))


def _find(name: str, file: str, options: dict[str, Any]) -> Path | None:
    subfolder = options.get("subfolder", "")
    if Path(name).is_dir():
        path = Path(name) / subfolder / file
        return path if path.is_file() else None
    try:
        return Path(hf_hub_download(name, file, subfolder=subfolder, **hub_options(options)))
    except LocalEntryNotFoundError as error:
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        if status != 404 and file == "modules.json":
            warn(
                f"Cannot check whether {name} is a sentence-transformers model: the Hub is out of reach. "
                "If it is one, set pooling and normalize yourself."
            )
        return None
    except EntryNotFoundError:
        return None


# Each kind of backbone, with its tokenizer.


Backbone = tuple[PreTrainedModel, PreTrainedTokenizerBase]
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


def load_encoder(name: str, **options: Any) -> Backbone:
    config = load_config(name, options)
    if config.model_type == "dpr":
        if config.projection_dim:
            raise InputError(f"{name} projects its vectors (projection_dim), which is not supported.")
        bert = transformers.BertConfig(
            **{k: v for k, v in config.to_dict().items() if k not in ("model_type", "architectures")}
        )
        renames = {r"^(ctx|question)_encoder\.bert_model\.": ""}
        config = bert
        options = options | {"key_mapping": renames}
    auto, arguments = encoder_class(config)
    model = load_stock_model(auto, name, config=config, **arguments, **options)
    if model.config.is_encoder_decoder:
        raise InputError(f"{name} is an encoder-decoder model. The retriever needs an encoder, such as BERT.")
    return model, load_tokenizer(name, options)


def load_reader(name: str, **options: Any) -> Backbone:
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
    model = load_stock_model(auto, name, config=config, **renames, **options)
    # Its special tokens alone: the beams and minimum lengths of a summariser do not suit short answers.
    model.generation_config = GenerationConfig(**{key: getattr(model.generation_config, key, None) for key in _TOKENS})
    return model


def load_cross_encoder(name: str, **options: Any) -> Backbone:
    config = load_config(name, options)
    if config.num_labels != 1 or type(config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        raise InputError(f"{name} is no cross-encoder. A re-ranker gives a pair one score, as {CROSS_ENCODER} does.")
    model = load_stock_model(transformers.AutoModelForSequenceClassification, name, config=config, **options)
    return model, load_tokenizer(name, options)


def is_extractive(name: str, **options: Any) -> bool:
    """Whether the model marks an answer's span, where other readers write one."""
    return _marks_spans(load_config(name, options))


def _marks_spans(config: PreTrainedConfig) -> bool:
    heads = config.architectures or ()
    return config.model_type == "emdr2_span_reader" or any(head.endswith("ForQuestionAnswering") for head in heads)


def load_extractor(name: str, **options: Any) -> Backbone:
    config = load_config(name, options)
    if not _marks_spans(config):
        raise InputError(
            f"{name} is no extractive model. A span reader marks an answer's words, as {SPAN_READER} does."
        )
    tokenizer = load_tokenizer(name, options)
    if not tokenizer.is_fast:
        raise InputError(f"The tokenizer of {name} does not tell where its tokens are, which a span reader needs.")
    return load_stock_model(transformers.AutoModelForQuestionAnswering, name, config=config, **options), tokenizer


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


def load_stock_model(auto: Any, name: str, **options: Any) -> PreTrainedModel:
    options = without_kernels({"dtype": "float32"} | options)
    # transformers would report the unused heads, and advise on Flan-T5's untied one. Missing weights matter.
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(max(verbosity, transformers.logging.ERROR))
    try:
        model, report = auto.from_pretrained(name, output_loading_info=True, **options)
    finally:
        transformers.logging.set_verbosity(verbosity)
    missing = sorted(report["missing_keys"])
    if missing:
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
