"""Uploading a saved folder."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi


def create_repository(repo_id: str, private: bool | None = None, token: str | bool | None = None) -> str:
    """Create it unless it exists, and return its full name."""
    return str(HfApi(token=token).create_repo(repo_id, private=private, exist_ok=True).repo_id)


def upload(
    folder: Path,
    repo_id: str,
    patterns: Sequence[str],
    *,
    private: bool | None = None,
    token: str | bool | None = None,
    **commit_options: Any,
) -> str:
    """Commit the files that match `patterns`, and no others, and return the commit's URL."""
    api, repo_id = HfApi(token=token), create_repository(repo_id, private, token)
    if (branch := commit_options.get("revision")) and not branch.startswith("refs/"):
        api.create_branch(repo_id, branch=branch, exist_ok=True)
    # Files of an earlier push that this one does not replace, such as further weight shards, no longer fit.
    outdated = [pattern for pattern in patterns if pattern != "README.md"]
    commit = api.upload_folder(
        repo_id=repo_id, folder_path=folder, allow_patterns=list(patterns), delete_patterns=outdated, **commit_options
    )
    return str(commit.commit_url)
