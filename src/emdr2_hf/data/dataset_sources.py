"""Saved `datasets` folders and data sets on the Hub. After the name may come `:split` or `:config:split`."""

import re
from pathlib import Path
from typing import Any

import datasets

from emdr2_hf.errors import InputError, require_known

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[\w.\[\]%+-]+){0,2}|\w[\w-]*(:[\w.\[\]%+-]+){1,2}")
_FILE_NAME = re.compile(
    r"(?i)\.([ct]sv|jsonl?|parquet|xls[xm]?|txt|mdx?|rst|html?|pdf|docx|pptx|odt|ipynb|epub|eml|gz|arrow|db)$"
)


def is_saved_dataset(path: Path) -> bool:
    return (path / "dataset_dict.json").is_file() or all(
        (path / f"{n}.json").is_file() for n in ("state", "dataset_info")
    )


def is_on_the_hub(source: str) -> bool:
    """Whether it looks like the name of a data set there, and not like a mistyped path."""
    name = source.partition(":")[0]
    return bool(_HUB_NAME.fullmatch(source)) and not (_FILE_NAME.search(name) or Path(name.partition("/")[0]).exists())


def open_dataset(source: str) -> datasets.Dataset:
    """For a source that is no file, and no folder of files."""
    folder, _, split = (source, "", "") if Path(source).exists() else source.rpartition(":")
    if folder and is_saved_dataset(Path(folder)):
        try:
            return _chosen(source, datasets.load_from_disk(folder), split)
        except InputError:
            raise
        except (OSError, ValueError, KeyError) as error:
            raise InputError(f"{folder} is a damaged data set: {error}") from None
    if not is_on_the_hub(source):
        raise InputError(f"{source}: no such file or folder.")
    name, *rest = source.split(":")
    try:
        loaded = datasets.load_dataset(name, *rest[:-1], split=rest[-1] if rest else None)
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise InputError(f"{source}: no such file or folder, and it does not load from the Hub: {error}") from None
    return _chosen(source, loaded, "")


def _chosen(source: str, loaded: Any, split: str) -> datasets.Dataset:
    if not isinstance(loaded, datasets.DatasetDict):
        if split:
            raise InputError(f"{source}: this data set has no splits.")
        return loaded
    if not split and len(loaded) > 1:
        raise InputError(f"{source} has the splits {', '.join(loaded)}. Name one, as in {source}:{next(iter(loaded))}.")
    require_known("split", split := split or next(iter(loaded)), loaded)
    return loaded[split]
