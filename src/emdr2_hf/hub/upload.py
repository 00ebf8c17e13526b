"""Uploading a saved folder, in one commit."""

import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import filter_repo_objects

from emdr2_hf._files import holding_off_saves
from emdr2_hf.errors import InputError, warn
from emdr2_hf.hub.card import signed, unsigned
from emdr2_hf.hub.layout import CARD_FILE


class Repository:
    """A repository of the Hub, created unless it exists. The keywords are those of `push_to_hub`.

    A new one that `gets_passages` is private, unless `private` is False.
    """

    def __init__(
        self,
        repo_id: str,
        gets_passages: bool,
        *,
        private: bool | None = None,
        token: str | bool | None = None,
        revision: str | None = None,
        replace_card: bool = False,
        commit_message: str | None = None,
        **commit_options: object,
    ) -> None:
        self._api, self._revision, self._replace_card = HfApi(token=token), revision, replace_card
        self._options: dict = commit_options | {"commit_message": commit_message or "Upload with emdr2_hf"}
        private_if_new = True if gets_passages and private is None else private
        self.name = str(self._api.create_repo(repo_id, private=private_if_new, exist_ok=True).repo_id)
        # The Hub applies `private` to a new repository only, and does not say so.
        if private_if_new and not self._api.repo_info(self.name).private:
            self._object_to_public(private)
        if revision and not revision.startswith("refs/"):
            self._api.create_branch(self.name, branch=revision, exist_ok=True)

    def _object_to_public(self, private: bool | None) -> None:
        if private:
            raise InputError(
                f"{self.name} exists and is public, but a private repository was asked for, so nothing was uploaded. "
                "Make it private in its settings on the Hub, or choose another name."
            )
        warn(f"{self.name} exists and is public, so anyone can read the passages that it gets.")

    @classmethod
    def writable(cls, repo_id: str, gets_passages: bool, private: bool | None) -> "Repository":
        """For an upload that is hours away: a token that will not do is refused now."""
        repository = None
        try:
            repository = cls(repo_id, gets_passages, private=private)
            repository._api.auth_check(repository.name, write=True)
        except HfHubHTTPError as error:
            if error.response.status_code in (401, 403):
                raise InputError(
                    f"Cannot upload to {repo_id}: there is no token, or it may not write there. "
                    "Run `hf auth login`, or set HF_TOKEN."
                ) from error
            if repository is None:  # else it is a server without that check
                raise
        return repository

    def read(self, name: str) -> bytes | None:
        """A small file's content, if it is there."""
        if name not in self._files():
            return None
        with tempfile.TemporaryDirectory() as cache:
            return Path(
                self._api.hf_hub_download(self.name, name, revision=self._revision, cache_dir=cache)
            ).read_bytes()

    def upload(self, folder: Path, patterns: Sequence[str], removed: Sequence[str] = ()) -> str:
        """Replace the files that match `patterns` by `folder`'s, drop those that match `removed`; return the URL."""
        with holding_off_saves(folder):
            present = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
            new: dict[str, Path | bytes] = {
                name: folder / name for name in filter_repo_objects(present, allow_patterns=list(patterns))
            }
            if new.pop(CARD_FILE, None):
                new |= self._card((folder / CARD_FILE).read_bytes())
            old = set(filter_repo_objects(self._files(), allow_patterns=[*patterns, *removed])) - {*new, CARD_FILE}
            operations: list[CommitOperationAdd | CommitOperationDelete] = [*map(CommitOperationDelete, sorted(old))]
            operations += [CommitOperationAdd(name, content) for name, content in new.items()]
            # upload_folder may make several commits, and the repository would not load between them.
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*about to commit a data file")  # passages.arrow is meant to go
                commit = self._api.create_commit(self.name, operations, revision=self._revision, **self._options)
        return str(commit.commit_url)

    def _card(self, ours: bytes) -> dict[str, bytes]:
        theirs = None if self._replace_card else self.read(CARD_FILE)
        if theirs is None or theirs == signed(theirs):
            return {CARD_FILE: signed(ours)}
        if unsigned(theirs) != unsigned(ours):
            warn(
                f"The card of {self.name} was written or edited on the Hub, and is kept. It may describe other "
                "weights. To replace it, delete it there or push with replace_card=True."
            )
        return {}

    def _files(self) -> list[str]:
        return self._api.list_repo_files(self.name, revision=self._revision)
