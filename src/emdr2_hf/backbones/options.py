"""The keywords of `from_backbones`, sorted out for each backbone."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from emdr2_hf._words import counted
from emdr2_hf.backbones.kernels import refuse_kernels
from emdr2_hf.errors import InputError, require_known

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
