"""What a sentence-transformers model adds to its encoder, read from its own files."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from safetensors.torch import load_file
from transformers import PreTrainedTokenizerBase

from emdr2_hf._files import reading
from emdr2_hf.errors import InputError, warn
from emdr2_hf.hub.folders import hub_options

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

    if (listed := read("modules.json")) is None:
        return SentenceModel()
    modules = [(module["type"].rpartition(".")[2], module["path"]) for module in listed]
    kinds = [kind for kind, _ in modules]
    if (pooling := read(f"{dict(modules).get('Pooling')}/config.json")) is None:
        raise InputError(f"{name} lists sentence-transformers modules, but its pooling settings cannot be read.")
    text, extras = read("sentence_bert_config.json") or {}, read("config_sentence_transformers.json") or {}
    dense = {path: read(f"{path}/config.json") or {} for kind, path in modules if kind == "Dense"}
    prompts, similarity = extras.get("prompts") or {}, extras.get("similarity_fn_name")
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
    if found := [difference for difference, holds in differences.items() if holds]:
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
