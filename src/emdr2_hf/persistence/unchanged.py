"""Saving a model into the folder that it came from, without writing its weights again if they are the same."""

import json
import os
from pathlib import Path

from transformers import PreTrainedModel

from emdr2_hf._files import link, stamp
from emdr2_hf.hub.layout import CONFIG_FILE, weight_files

_APART_FROM_THE_WEIGHTS = ("content_digest", "calibration")  # keys of the config


def weight_stamps(folder: Path) -> dict[Path, tuple[int, int] | None]:
    return {path: stamp(path) for pattern in weight_files() for path in folder.resolve().glob(pattern)}


def link_unchanged_weights(model: PreTrainedModel, folder: Path, staging: Path) -> bool:
    """Stage the config and the folder's own weights, if those are still the model's. Its config has their digest."""
    stamps = model.history.weight_stamps
    if not stamps or stamps != weight_stamps(folder) or not all(map(_can_be_linked, stamps)):
        return False
    saved = model.history.records.get(folder.resolve(), {}).get(CONFIG_FILE, "{}")
    if _deciding_values(saved) != _deciding_values(model.config.to_json_string()):
        return False
    for path in stamps:
        link(path, staging / path.name)
    model.config.save_pretrained(staging)
    return True


def _can_be_linked(path: Path) -> bool:
    return not path.is_symlink() and os.access(path, os.W_OK)


def _deciding_values(config: str | bytes) -> dict[str, object]:
    return {key: value for key, value in json.loads(config).items() if key not in _APART_FROM_THE_WEIGHTS}
