"""transformers' Hub kernels stay off.

On a GPU, transformers would download compiled code at each `train()` and `eval()`, and run it in place of activations
and norms. The same model would then compute differently with and without a network, and with and without `fast_path`.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from transformers import PreTrainedConfig

from emdr2_hf.errors import InputError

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
