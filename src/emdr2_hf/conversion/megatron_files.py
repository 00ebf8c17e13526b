"""Opening a checkpoint of the EMDR2 authors' code, without running anything that it names."""

import argparse
import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from emdr2_hf._files import StrPath, reading
from emdr2_hf.errors import InputError

_FILE, _LATEST = "model_optim_rng.pt", "latest_checkpointed_iteration.txt"
_COMBINED = {"reader": "encoder/t5_model", "retriever": "retriever/biencoder_model"}
_UNSUPPORTED = ("openai_gelu", "bias_gelu_fusion", "apply_residual_connection_post_layernorm")


class _Unused:
    """Stands in for the state of their mixed-precision optimiser."""


# Beside tensors, a checkpoint holds its run's flags, NumPy's random state and the optimiser's loss scaler.
_ALLOWED: list[Any] = [
    argparse.Namespace,
    np.ndarray,
    np.dtype,
    type(np.dtype(np.uint32)),
    (np.empty(0).__reduce__()[0], "numpy.core.multiarray._reconstruct"),
    (_Unused, "megatron.fp16.loss_scaler.DynamicLossScaler"),
]


@dataclass(frozen=True)
class Part:
    """A checkpoint's reader or retriever."""

    file: Path
    tensors: dict[str, Tensor]  # by their dotted paths
    flags: dict[str, Any]  # of the run that wrote it; a stripped file has none
    interleaved: bool  # whether the rows of queries, keys and values alternate, or come in blocks


def read_parts(source: StrPath) -> dict[str, Part]:
    """The "reader", the "retriever", or both."""
    file = _checkpoint_file(Path(source))
    saved = _load(file)
    with reading(file):
        model = saved.get("model") if isinstance(saved, Mapping) else None
        trees = _trees(model) if isinstance(model, Mapping) else {}
        if not trees:
            raise InputError(f"{file} holds neither a reader nor a retriever of the EMDR2 authors' code.")
        flags = dict(vars(saved.get("args", argparse.Namespace())))
        if used := [name for name in _UNSUPPORTED if flags.get(name)]:
            raise InputError(f"{file} was trained with {used[0]}, which the released models lack. It cannot convert.")
        # Their code looks at the version of a combined file only.
        version = saved.get("checkpoint_version", 0) if set(model or ()) & set(_COMBINED.values()) else 1
        if version not in (0, 1):
            raise InputError(f"{file} has checkpoint_version {version!r:.20}, and the authors' code writes 0 or 1.")
        return {name: Part(file, dict(_flattened(tree)), flags, version == 1) for name, tree in trees.items()}


def _checkpoint_file(source: Path) -> Path:
    """From the file itself, or from any of the three folders above it."""
    if not source.exists():
        raise InputError(f"{source}: no such file or folder.")
    if (source / _LATEST).is_file():
        with reading(source / _LATEST):
            step = (source / _LATEST).read_text("ascii").strip()
            source /= step if step == "release" else f"iter_{int(step):07}"
    places = (_FILE, f"mp_rank_*/{_FILE}", f"*/mp_rank_*/{_FILE}")
    found = [source] if source.is_file() else sorted(file for place in places for file in source.glob(place))
    if not found:
        raise InputError(f"{source} holds no iter_*/mp_rank_00/{_FILE}.")
    if any(found[0].resolve().parent.parent.glob("mp_rank_01")):
        raise InputError(f"{source} is split over several model-parallel ranks, which cannot be joined here.")
    if len(found) > 1:
        steps = ", ".join(file.parents[1].name for file in found)
        raise InputError(f"{source} holds several checkpoints. Name one of them: {steps}.")
    return found[0]


def _load(file: Path) -> Any:
    try:
        with torch.serialization.safe_globals(_ALLOWED):
            return torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except pickle.UnpicklingError as error:  # its message advises to load the file unsafely
        if named := re.search(r"GLOBAL (\S+)", str(error)):
            raise InputError(f"{file} would run {named[1]!r}, which no checkpoint needs. It is not opened.") from None
        raise InputError(f"{file} is damaged, or holds more than tensors and flags. It is not opened.") from None
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error}") from error
    except Exception as error:  # a cut-off pickle fails in many ways
        raise InputError(f"{file} is damaged, cut short or no checkpoint: {error}") from error


def _trees(model: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    if "query_model" in model:
        return {"retriever": model}
    if "lm_head" in model and "decoder" in model.get("language_model", ()):
        return {"reader": model}
    return {name: model[key] for name, key in _COMBINED.items() if key in model}


def _flattened(tree: Any, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    for name, value in dict(tree).items():
        if isinstance(value, Tensor):
            yield f"{prefix}{name}", value
        else:
            yield from _flattened(value, f"{prefix}{name}.")
