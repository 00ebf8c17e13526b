"""Finding the files of a saved model, on disk or on the Hub."""

from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from emdr2_hf._files import StrPath
from emdr2_hf.errors import InputError

_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download")


def hub_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    """The download options among a caller's keywords."""
    return {key: kwargs[key] for key in _HUB_OPTIONS if key in kwargs}


def require_folder_or_repository(source: StrPath) -> None:
    """Report a mistyped path as such, not as a repository that the Hub does not know."""
    path = Path(source)
    if path.is_file():
        raise InputError(f"{source} is a file; name a folder.")
    if not path.exists() and (not isinstance(source, str) or len(path.parts) > 2 or source.startswith((".", "/", "~"))):
        raise InputError(f"{source}: no such folder.")


def local_folder(source: StrPath, patterns: list[str], subfolder: str = "", **options: Any) -> Path:
    """`source/subfolder` on disk. From a repository, only the files that match `patterns` are downloaded."""
    require_folder_or_repository(source)
    if Path(source).is_dir():
        return Path(source) / subfolder
    wanted = [f"{subfolder.strip('/')}/{pattern}" if subfolder else pattern for pattern in patterns]
    return Path(snapshot_download(str(source), allow_patterns=wanted, **options)) / subfolder
