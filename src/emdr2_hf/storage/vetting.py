"""A saved folder may come from a stranger. It must not make us read other files, download, or run code."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from emdr2_hf.core.errors import InputError
from emdr2_hf.storage.files import reading

# Keys by which transformers imports code, fetches kernels or opens a file of the config's choosing.
_FORBIDDEN_KEYS = {
    "auto_map",
    "custom_generate",
    "custom_pipelines",
    "configuration_files",
    "fast_tokenizer_files",
    "quantization_config",
    "transformers_weights",
}
_FORBIDDEN_FILES = ("adapter_config.json", "custom_generate")


def require_self_contained(folder: Path, patterns: Iterable[str]) -> None:
    """Check the files that match `patterns`."""
    root = folder.resolve()
    for name in _FORBIDDEN_FILES:
        if (folder / name).exists():
            raise InputError(f"{folder / name} would load other weights or code, so this folder is not opened.")
    for path in (path for pattern in patterns for path in folder.glob(pattern)):
        if not _is_inside(path, root):
            raise InputError(f"{path} is a link to a place outside the folder. Replace it with the file itself.")
        if path.name.endswith(("config.json", "_map.json")) or ".index." in path.name:
            with reading(path):
                problem = next(_problems(json.loads(path.read_bytes())), None)
            if problem:
                raise InputError(f"{path} refers to code or files outside the model ({problem}), so it is not opened.")


def _is_inside(path: Path, root: Path) -> bool:
    target = path.resolve()
    # The Hub's cache keeps a snapshot's files as links to its repository's blobs. Those that Xet stores are links
    # again, to the blobs that all the repositories of the cache share.
    repositories = [parent.parent for parent in root.parents if parent.name == "snapshots"]
    caches = [repository.parent for repository in repositories if repository.name.startswith("models--")]
    return any(target.is_relative_to(place) for place in (root, *(owner / "blobs" for owner in repositories + caches)))


def drop_code_references(settings: dict[str, Any]) -> None:
    """Remove from a backbone's settings the names of code that was not used to load it."""
    for key in ("auto_map", "custom_pipelines"):
        settings.pop(key, None)


def _problems(value: Any, key: str = "") -> Iterator[str]:
    if key in _FORBIDDEN_KEYS and value:
        yield key
    elif key == "weight_map":
        yield from (
            name for name in dict(value).values() if Path(name).name != name or not name.endswith("safetensors")
        )
    elif key.endswith("_implementation") or "_implementation_" in key:
        yield from ([key] if "/" in str(value) else [])
    elif key.endswith("_file") or key in ("vocab", "merges"):
        yield from ([key] if isinstance(value, str) else [])
    elif key == "init_inputs":
        yield from ([key] if value else [])
    elif isinstance(value, dict):
        for name, item in value.items():
            if not (key and name == "auto_map"):  # a backbone's is never used: it is built from transformers' classes
                yield from _problems(item, name)
