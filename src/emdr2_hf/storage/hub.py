"""The Hub: downloading a saved folder, uploading one, and its model card."""

import json
import re
import tempfile
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import (
    CommitOperationAdd,
    CommitOperationDelete,
    EvalResult,
    HfApi,
    ModelCardData,
    snapshot_download,
)
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import filter_repo_objects

from emdr2_hf.core.errors import InputError, warn
from emdr2_hf.storage.digests import text_digest
from emdr2_hf.storage.files import StrPath
from emdr2_hf.storage.folders import CARD_FILE, SavedFolder

# Finding the files of a saved model, on disk or on the Hub.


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


# Model cards.


_PASSAGE = "Refunds are approved by the duty manager."
_USES = {
    "EMDR2ForOpenQA": f"""if model.index is None:  # passages are uploaded only on request
    model.index_passages(["{_PASSAGE}"])
print(model.answer("Who approves refunds?").text)""",
    "EMDR2Retriever": f"""passages = model.embed_passages(["{_PASSAGE}"])
print(model.embed_questions("Who approves refunds?") @ passages.T)""",
    "EMDR2FiDReader": f"""inputs = model.prepare("Who approves refunds?", ["{_PASSAGE}"])
print(model.tokenizer.batch_decode(model.generate(**inputs), skip_special_tokens=True))""",
    "EMDR2SpanReader": f"""inputs = model.tokenizer("Who approves refunds?", "{_PASSAGE}", return_tensors="pt")
print(model(**inputs).start_logits)""",
}
_CREDITS = dict.fromkeys(
    ("deepset/roberta-base-squad2", "deepset/tinyroberta-squad2"),
    "Its span reader was made by deepset, and is used under CC BY 4.0 (creativecommons.org/licenses/by/4.0).",
)
_PROJECTS: dict[str | None, str] = {
    "emdr2": "EMDR2 (Sachan et al. 2021, github.com/DevSinghSachan/emdr2)",
    "rag": "RAG (Lewis et al. 2020, arxiv.org/abs/2005.11401)",
    "fid": "Fusion-in-Decoder (Izacard and Grave 2021, github.com/facebookresearch/FiD)",
}


def model_card(
    class_name: str,
    name: str,
    base_models: Iterable[str],
    converted_from: Iterable[str | None],
    sections: str = "",
    results: list[EvalResult] | None = None,
) -> str:
    """The text of a README.md, with the Hub's metadata. `name` is the model's repository or folder."""
    bases = list(dict.fromkeys(filter(None, base_models)))
    metadata = ModelCardData(
        library_name="emdr2_hf",
        base_model=bases or None,
        tags=["emdr2", "open-domain-qa", "retrieval"],
        model_name=re.sub(r"[^\w.-]", "-", name.rpartition("/")[2]) if results else None,
        eval_results=results or None,
    )
    origin = f" It was built from {' and '.join(map(as_code, bases))}." if bases else ""
    origin += "".join(
        f" It began as a checkpoint of {credit}, whose licence carries over."
        for credit in filter(None, map(_PROJECTS.get, dict.fromkeys(converted_from)))
    )
    origin += "".join(f" {_CREDITS[base]}" for base in bases if base in _CREDITS)
    return f"""---
{metadata.to_yaml()}
---

# {class_name}

A model for open-domain question answering with the `emdr2_hf` package.{origin}

```python
from emdr2_hf import {class_name}

model = {class_name}.from_pretrained({json.dumps(name)})
{_USES.get(class_name, "")}
```
{sections}
## Limits

A model answers even when no passage helps, unless it has a threshold. Any figures above, and any
confidence, hold for those passages and that kind of question only. The licences and biases of the base models carry
over.
"""


def renamed(card: str, name: str) -> str:
    """A card whose snippet loads the model from another place."""
    return re.sub(r'(?m)^(model = EMDR2\w+\.from_pretrained\()".*"\)$', lambda m: f"{m[1]}{json.dumps(name)})", card)


def signed(card: bytes) -> bytes:
    """A card with a digest of its text in a comment, by which a later push sees whether someone has edited it."""
    text = unsigned(card)
    return text + f"\n<!-- emdr2_hf {text_digest(text)} -->\n".encode()


def unsigned(card: bytes) -> bytes:
    return re.sub(rb"\n<!-- emdr2_hf [0-9a-f]{16} -->\n", b"", card)


def as_code(text: str) -> str:
    """Markdown that shows any text as it is, also in a table."""
    return "`" + re.sub(r"[`\s]+", " ", text).replace("|", "\\|") + "`"


# Uploading a saved folder, in one commit.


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
        self._api = HfApi(token=token)
        self._revision = revision
        self._replace_card = replace_card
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
        with SavedFolder(folder).holding_off_saves():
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
