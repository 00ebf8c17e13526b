"""Saving, loading and uploading a model as one self-contained folder."""

import json
import os
import re
import tempfile
from pathlib import Path
from typing import Any

import xxhash
from safetensors import SafetensorError
from transformers import AutoTokenizer

from emdr2_hf._files import StrPath, current, read_json, read_whole, reading, staged
from emdr2_hf._words import counted
from emdr2_hf.errors import InputError, require_count, require_known
from emdr2_hf.hub.card import model_card, renamed
from emdr2_hf.hub.folders import hub_options, local_folder
from emdr2_hf.hub.layout import (
    CARD_FILE,
    CONFIG_FILE,
    GENERATION_FILE,
    MODEL_MANIFEST,
    TOKENIZER_FOLDERS,
    model_files,
    weight_files,
)
from emdr2_hf.hub.upload import Repository
from emdr2_hf.hub.vetting import require_self_contained
from emdr2_hf.modeling.backbones import LOADING_OPTIONS
from emdr2_hf.modeling.base import EMDR2PreTrainedModel
from emdr2_hf.modeling.fingerprint import weights_digest
from emdr2_hf.modeling.lora import add_lora
from emdr2_hf.modeling.processing import TextEncoder

_SAVE_OPTIONS = ("max_shard_size", "state_dict", "variant")
_PUSH_OPTIONS = ("private", "token", "commit_message", "commit_description", "revision", "create_pr", "replace_card")
# Any change to a saved model shows in one of these, since the config holds a digest of the weights.
_RECORDS = (CONFIG_FILE, GENERATION_FILE, MODEL_MANIFEST)


class SavedModel(EMDR2PreTrainedModel):
    _keys_to_ignore_on_load_missing = (r"mixture$",)  # a dense model can be loaded as a hybrid one
    _loaded_card: tuple[str, str] | None = None  # its text, and the digest of the weights

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self._seen: dict[Path, dict[str, bytes]] = {}  # each folder's records, when this model last read or wrote it

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: StrPath, *args: Any, **kwargs: Any) -> Any:
        """Load a saved model, tokenizers included, from a folder or a Hub repository.

        Keywords are those of transformers, and any setting of the config. A retriever or a reader also loads
        from the folder of a whole model.
        """
        return cls._load(pretrained_model_name_or_path, args, kwargs, {})

    def save_pretrained(
        self, save_directory: StrPath, is_main_process: bool = True, *, push_to_hub: bool = False, **kwargs: Any
    ) -> None:
        """Write one movable folder. A README.md that is already there is kept, and so are files that are not a model's.

        If the folder has changed since this model was loaded from it or saved to it, give `overwrite=True`.
        """
        self._save(Path(save_directory), is_main_process, push_to_hub, kwargs, {})

    def push_to_hub(self, repo_id: str, **kwargs: Any) -> str:
        """Upload the model, and return the commit's URL.

        Takes `private`, `token` and the Hub's commit options. A card edited on the Hub is kept unless `replace_card`.
        """
        return self._push(repo_id, kwargs, {})

    @classmethod
    def _load(cls, source: StrPath, args: tuple[Any, ...], kwargs: dict[str, Any], extras: dict[str, Any]) -> Any:
        """`extras` go to `_downloaded` and `_finish_loading`."""
        patterns = [CARD_FILE, *model_files(kwargs.get("variant")), *cls._downloaded(**extras)]
        root = local_folder(source, patterns, kwargs.pop("subfolder", ""), **hub_options(kwargs))
        wants_report = kwargs.pop("output_loading_info", False)

        def read(folder: Path) -> tuple[Any, Any]:
            model, report = cls._read(source, folder, args, dict(kwargs))
            model._finish_loading(root, folder, **extras)
            model._seen[root.resolve()] = _records(folder)
            return model, report

        model, report = read_whole(root, [CONFIG_FILE, MODEL_MANIFEST], read)
        model.name_or_path = os.fspath(source)
        model._warn_on_fp16()
        return (model, report) if wants_report else model

    @classmethod
    def _read(cls, source: StrPath, folder: Path, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        saved = cls._check_folder(folder, kwargs.get("variant"))
        config: Any = kwargs.get("config")
        from_auto = getattr(config, "_overrides", None) is not None and config.name_or_path == str(source)
        if from_auto and config.content_digest != saved.get("content_digest"):
            kwargs |= kwargs.pop("config")._overrides  # AutoModel read the config of the save before
        ranks = {name: kwargs.pop(name) for name in cls.config_class.settings if "lora" in name and name in kwargs}
        try:
            model, report = super().from_pretrained(
                folder, *args, output_loading_info=True, **({"use_safetensors": True} | kwargs)
            )
        except SafetensorError as error:
            raise InputError(
                f"The weights (model.safetensors) of {source} are damaged or cut short: {error}"
            ) from error
        except TypeError as error:  # transformers hands the keywords that it does not know to __init__
            for key in kwargs:
                if f"unexpected keyword argument {key!r}" in str(error):
                    require_known("setting", key, cls.config_class.settings)
            raise
        if missing := sorted(report["missing_keys"]):
            raise InputError(
                f"{source} lacks {counted(len(missing), 'weight')} of an {cls.__name__}, such as {missing[0]}."
            )
        vars(model.config).pop("_overrides", None)
        model._add_adapters(ranks)
        model._load_extras(folder)
        whole = saved["model_type"] == cls.config_class.model_type
        if whole and (folder / CARD_FILE).is_file() and not any(p.is_meta for p in model.parameters()):
            model._loaded_card = (folder / CARD_FILE).read_text("utf-8", "replace"), weights_digest(model)
        return model, report

    @classmethod
    def _check_folder(cls, folder: Path, variant: str | None) -> dict[str, Any]:
        """Refuse a folder that does not hold such a model, and return its config."""
        require_self_contained(folder, [CARD_FILE, *model_files(variant), *TOKENIZER_FOLDERS])
        config = read_json(folder / CONFIG_FILE)
        if (found := config.get("model_type")) not in (cls.config_class.model_type, "emdr2"):
            raise InputError(
                f"{folder} holds a {found} model, not an {cls.__name__}. To start from one, use from_backbones."
            )
        if not any(any(folder.glob(pattern)) for pattern in weight_files(variant)):
            raise InputError(f"{folder / weight_files(variant)[0]} is missing.")
        return config

    def _push(self, repo_id: str, kwargs: dict[str, Any], extras: dict[str, Any]) -> str:
        with tempfile.TemporaryDirectory() as folder:
            return str(self._save(Path(folder), True, True, kwargs | {"repo_id": repo_id}, extras))

    def _save(
        self, folder: Path, is_main_process: bool, push: bool, kwargs: dict[str, Any], extras: dict[str, Any]
    ) -> str | None:
        """`extras` go to `_save_index` and `_upload`."""
        for key in kwargs:
            require_known("option", key, (*_SAVE_OPTIONS, *_PUSH_OPTIONS, "repo_id", "overwrite"))
        if not is_main_process:
            return None
        name = kwargs.get("repo_id", folder.resolve().name)
        repository = Repository(name, **{key: kwargs[key] for key in _PUSH_OPTIONS if key in kwargs}) if push else None
        name, variant = repository.name if repository else name, kwargs.get("variant")
        if not kwargs.get("overwrite"):
            self._require_no_whole_model(folder, _records(current(folder)).get(CONFIG_FILE))
            self._require_no_whole_model(name, repository.read(CONFIG_FILE) if repository else None)
        with staged(folder, self._replaced_files(folder, variant)) as staging:
            self._save_extras(staging)
            self._save_index(folder, staging, **extras)
            weights = weights_digest(self)
            self.config.content_digest = xxhash.xxh3_128_hexdigest(
                b"".join([weights.encode(), *_records(staging).values()])
            )
            self.config.weights_variant = variant
            super().save_pretrained(staging, **{key: kwargs[key] for key in _SAVE_OPTIONS if key in kwargs})
            written = _records(staging)
            if not kwargs.get("overwrite"):
                self._require_nothing_lost(folder, written)
            if not (folder / CARD_FILE).exists():
                (staging / CARD_FILE).write_text(renamed(self._card(name, weights), name), encoding="utf-8")
        self._seen[folder.resolve()] = written
        return self._upload(repository, folder, **extras) if repository else None

    def _require_nothing_lost(self, folder: Path, written: dict[str, bytes]) -> None:
        if (seen := self._seen.get(folder.resolve())) is None:
            return
        changed = [name for name, now in _records(folder).items() if now not in (seen.get(name), written.get(name))]
        if changed := [name for name in changed if not self._is_own(folder, name)]:
            raise InputError(
                f"{folder} has changed ({', '.join(changed)}) since this model was loaded from it or saved to it, and "
                "that change would be lost. Choose another folder, load it again, or save with overwrite=True."
            )

    def _require_no_whole_model(self, place: object, config: bytes | None) -> None:
        if _setting(config, "model_type") == "emdr2" != self.config.model_type:
            raise InputError(
                f"{place} holds a whole model, whose other part this {type(self).__name__} would remove. "
                "Choose another place, or give overwrite=True."
            )

    def _card(self, name: str, weights: str) -> str:
        """The card that this model was loaded with, as long as it describes these weights, else a plain one."""
        if self._loaded_card and self._loaded_card[1] == weights:
            return self._loaded_card[0]
        return model_card(type(self).__name__, name, self._base_models())

    def _base_models(self) -> list[str]:
        return list(self.config.base_models or [])

    def _replaced_files(self, folder: Path, variant: str | None) -> list[str]:
        return model_files(None, variant, _variant(_records(current(folder)).get(CONFIG_FILE)))

    def _upload(self, repository: Repository, folder: Path, **extras: Any) -> str:
        """Upload the folder that this model was saved to."""
        return repository.upload(folder, self._uploaded(repository))

    def _uploaded(self, repository: Repository) -> list[str]:
        return [CARD_FILE, *model_files(None, self.config.weights_variant, _variant(repository.read(CONFIG_FILE)))]

    def _add_adapters(self, ranks: dict[str, int]) -> None:
        """Adapters rename the weights that they adapt, so new ones are added after loading."""
        for name, rank in ranks.items():
            require_count(name, rank, 0)
            if (saved := getattr(self.config, name)) not in (0, rank):
                raise InputError(f"{name} is {saved} in the saved model. To change it, start from an `emdr2 export`.")
            setattr(self.config, name, rank)
            for backbone in () if saved else self._adaptable()[name]:
                add_lora(backbone, rank)
        self.eval()

    def _adaptable(self) -> dict[str, list[Any]]:
        raise NotImplementedError

    def _load_extras(self, folder: Path) -> None:
        raise NotImplementedError

    def _save_extras(self, folder: Path) -> None:
        raise NotImplementedError

    # A model that can have an index fills in these four.

    @classmethod
    def _downloaded(cls, **extras: Any) -> tuple[str, ...]:
        return ()

    def _finish_loading(self, root: Path, folder: Path, **extras: Any) -> None:
        """`folder` is where the latest save of `root` is."""

    def _is_own(self, folder: Path, name: str) -> bool:
        """Whether this model changed that file by other means than a save."""
        return False

    def _save_index(self, folder: Path, staging: Path, **extras: Any) -> None:
        """What is written to `staging` goes to `folder`."""

    @classmethod
    def _split_keywords(cls, keywords: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The keywords of from_backbones, as config settings and loading options."""
        for key in keywords:
            require_known("setting", key, cls.config_class.settings + LOADING_OPTIONS)
        options = {key: value for key, value in keywords.items() if key in LOADING_OPTIONS and value is not None}
        return {key: value for key, value in keywords.items() if key not in LOADING_OPTIONS}, options

    @classmethod
    def _from_saved(cls, source: StrPath, settings: dict[str, Any], options: dict[str, Any]) -> Any:
        return cls.from_pretrained(source, **({"dtype": "float32"} | options), **settings)


def _records(folder: Path) -> dict[str, bytes]:
    return {name: (folder / name).read_bytes() for name in _RECORDS if (folder / name).is_file()}


def _setting(config: bytes | None, name: str) -> Any:
    """From a config.json that is about to be replaced, and so may be absent or damaged."""
    try:
        return json.loads(config or "{}").get(name)
    except (ValueError, AttributeError):
        return None


def holds_whole_model(folder: Path) -> bool:
    return bool(_setting(_records(current(folder)).get(CONFIG_FILE), "model_type") == "emdr2")


def _variant(config: bytes | None) -> str | None:
    """A name that could act as a pattern or a path is not followed."""
    variant = _setting(config, "weights_variant")
    return variant if isinstance(variant, str) and re.fullmatch(r"[\w.-]+", variant) else None


def load_text_encoder(folder: Path) -> TextEncoder:
    # Without its vocabulary, a tokenizer still loads, and maps every word to the unknown token.
    with reading(folder / "tokenizer_config.json"):
        if [entry.name for entry in folder.iterdir()] == ["tokenizer_config.json"]:
            raise InputError(f"{folder / 'tokenizer.json'} is missing.")
    try:
        with reading(folder):
            return TextEncoder(AutoTokenizer.from_pretrained(folder, trust_remote_code=False))
    except InputError:
        for path in folder.glob("*.json"):  # find the file to blame
            with reading(path):
                json.loads(path.read_bytes())
        raise
