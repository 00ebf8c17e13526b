"""Loading encoders and seq2seq models from the Hub or from disk, with the settings that they were trained with."""

import inspect
import json
import warnings
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from transformers import AutoConfig, AutoModel, AutoModelForSeq2SeqLM, AutoModelForTextEncoding, AutoTokenizer

from emdr2_hf._words import counted
from emdr2_hf.errors import InputError
from emdr2_hf.hub.folders import require_folder_or_repository
from emdr2_hf.modeling.generation import token_settings

LOADING_OPTIONS = ("token", "cache_dir", "local_files_only", "force_download", "dtype")
# FiD wraps T5's encoder, and each of the encoder's blocks, in a module of its own.
_FID_KEYS = {r"^encoder\.encoder\.": "encoder.", r"\.module\.layer\.": ".layer."}
_POOLING_FLAGS = {"pooling_mode_cls_token": "cls", "pooling_mode_mean_tokens": "mean"}


def encoder_class(config: Any) -> tuple[Any, dict[str, Any]]:
    """The class that gives a config's token states, and its arguments. BERT's pooler is left out: nothing uses it."""
    mapping = transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
    auto = AutoModelForTextEncoding if type(config) in mapping else AutoModel
    model_class = (mapping if auto is AutoModelForTextEncoding else transformers.MODEL_MAPPING)[type(config)]
    has_pooler = "add_pooling_layer" in inspect.signature(model_class).parameters
    return auto, {"add_pooling_layer": False} if has_pooler else {}


def load_encoder(name: str, **options: Any) -> tuple[Any, Any]:
    config = _load_config(name, options)
    if config.model_type == "dpr":
        if config.projection_dim:
            raise InputError(f"{name} projects its vectors (projection_dim), which is not supported.")
        bert = transformers.BertConfig(
            **{k: v for k, v in config.to_dict().items() if k not in ("model_type", "architectures")}
        )
        renames = {r"^(ctx|question)_encoder\.bert_model\.": ""}
        config, options = bert, options | {"key_mapping": renames}
    auto, arguments = encoder_class(config)
    model = _load_weights(auto, name, config=config, **arguments, **options)
    if model.config.is_encoder_decoder:
        raise InputError(f"{name} is an encoder-decoder model. The retriever needs an encoder, such as BERT.")
    return model, _load_tokenizer(name, options)


def load_seq2seq(name: str, **options: Any) -> tuple[Any, Any]:
    config = _load_config(name, options)
    if type(config) not in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
        raise InputError(
            f"{name} is a {config.model_type} model. The reader must be a seq2seq model, such as T5 or BART."
        )
    renames = {"key_mapping": _FID_KEYS} if config.model_type == "t5" else {}
    model = _load_weights(AutoModelForSeq2SeqLM, name, config=config, **renames, **options)
    model.generation_config = token_settings(model.generation_config)
    return model, _load_tokenizer(name, options)


def sentence_transformers_settings(name: str, **options: Any) -> dict[str, Any]:
    """The retriever settings that a sentence-transformers model's own files state; empty for any other model."""
    options = {key: value for key, value in options.items() if key != "dtype"}
    modules = _read_json(name, "modules.json", options)
    if modules is None:
        return {}
    kinds = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
    if unsupported := set(kinds) - {"Transformer", "Pooling", "Normalize"}:
        warnings.warn(
            f"{name} has {' and '.join(sorted(unsupported))} modules, which are left out: "
            "its vectors will differ from those of sentence-transformers.",
            stacklevel=3,
        )
    pooling = _read_json(name, f"{kinds.get('Pooling')}/config.json", options)
    if pooling is None:
        raise InputError(f"{name} lists sentence-transformers modules, but its pooling settings cannot be read.")
    flags = [_POOLING_FLAGS.get(key, key) for key, on in pooling.items() if key.startswith("pooling_mode_") and on]
    text = _read_json(name, "sentence_bert_config.json", options) or {}
    extras = _read_json(name, "config_sentence_transformers.json", options) or {}
    prompts = extras.get("prompts") or {}
    default = prompts.get(extras.get("default_prompt_name"), "")
    if any(prompts.values()) and not pooling.get("include_prompt", True):
        warnings.warn(f"{name} leaves its prompts out of the pooling; here they are included.", stacklevel=3)
    settings = {
        "shared_towers": True,
        "pooling": pooling.get("pooling_mode") or "+".join(flags),
        "normalize": "Normalize" in kinds,
        "lowercase": bool(text.get("do_lower_case")),
        "question_prefix": prompts.get("query") or default,
        "passage_prefix": next(filter(None, map(prompts.get, ("document", "passage", "corpus"))), default),
        "passage_format": "{title}. {text}",
    }
    return settings | ({"retriever_max_length": text["max_seq_length"]} if text.get("max_seq_length") else {})


def is_saved_model(name: str, **options: Any) -> bool:
    """Whether this package saved the model."""
    return str(_load_config(name, options).model_type).startswith("emdr2")


def public_name(name: str) -> list[str]:
    """A backbone's name for the model card. A local path means nothing to others, and is not recorded."""
    return [] if Path(name).exists() else [name]


def _load_config(name: str, options: dict[str, Any]) -> Any:
    require_folder_or_repository(name)
    try:
        return AutoConfig.from_pretrained(name, trust_remote_code=False, **options)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load the model {name}: {error}") from error


def _load_tokenizer(name: str, options: dict[str, Any]) -> Any:
    options = {key: value for key, value in options.items() if key not in ("dtype", "key_mapping")}
    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False, truncation_side="right", **options)
    # Without its files a tokenizer still loads, and maps every word to the unknown token.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise InputError(
            f"{name} has no tokenizer files. Add those of the model that it was trained from: "
            f"AutoTokenizer.from_pretrained(...).save_pretrained({name!r})."
        )
    return tokenizer


def _load_weights(auto: Any, name: str, **options: Any) -> Any:
    # transformers would report the unused heads, and advise on Flan-T5's untied one. Missing weights matter.
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(max(verbosity, transformers.logging.ERROR))
    try:
        model, report = auto.from_pretrained(name, output_loading_info=True, **({"dtype": "float32"} | options))
    finally:
        transformers.logging.set_verbosity(verbosity)
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"{name} lacks {counted(len(missing), 'weight')} of a {type(model).__name__}, such as {missing[0]}."
        )
    model._weight_conversions = []  # or save_pretrained would undo the renaming of keys
    model.config.name_or_path = ""  # it would be saved, and a local path is nobody else's business
    return model


def _read_json(name: str, file: str, options: dict[str, Any]) -> Any:
    path = Path(name) / file
    if not Path(name).is_dir():
        try:
            path = Path(hf_hub_download(name, file, **options))
        except LocalEntryNotFoundError as error:
            status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
            if status != 404 and file == "modules.json":
                warnings.warn(
                    f"Cannot check whether {name} is a sentence-transformers model: the Hub is out of reach. "
                    "If it is one, set pooling and normalize yourself.",
                    stacklevel=4,
                )
            return None
        except EntryNotFoundError:
            return None
    return json.loads(path.read_text(encoding="utf-8")) if path.is_file() else None
