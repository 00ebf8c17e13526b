"""What a build will need, said before it starts."""

import logging
import shutil
from pathlib import Path

import psutil

from emdr2_hf.errors import InputError

_LONG_BUILD = 20_000  # passages
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def check_resources(count: int, ram: int, disk: int, folder: Path | None) -> None:
    """Log the needs of a long build, and refuse one that cannot fit."""
    needs = f"Indexing {count:,} passages needs about {size_text(ram)} of RAM"
    needs += f" and {size_text(disk)} of disk." if folder else "."
    if ram > (free_ram := available_ram()):
        raise InputError(
            f"{needs} Only {size_text(free_ram)} of RAM is available. Store the vectors as float16 (dtype), "
            'or build a compressed index (factory "ivfpq") into a folder.'
        )
    if folder and disk > (free_disk := shutil.disk_usage(folder).free):
        raise InputError(
            f"{needs} Only {size_text(free_disk)} is free in {folder}. Store the vectors as float16 (dtype), "
            "or choose another folder."
        )
    if count >= _LONG_BUILD:
        logging.getLogger(__name__).warning(needs)


def available_ram() -> int:
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else ""
    available = int(psutil.virtual_memory().available)
    return min(available, int(limit)) if limit.isdigit() else available


def size_text(size: float) -> str:
    unit, name = (1e9, "GB") if size >= 1e9 else (1e6, "MB") if size >= 1e6 else (1e3, "kB")
    return f"{size / unit:,.1f} {name}"
