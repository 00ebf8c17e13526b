"""What the three models share: saving, loading and uploading one self-contained folder."""

import json
import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError
from transformers import AutoTokenizer, PreTrainedModel

from emdr2_hf._files import StrPath, current, read_json, reading, staged
from emdr2_hf._words import counted
from emdr2_hf.errors import InputError, require_count, require_known
from emdr2_hf.hub.card import model_card, renamed
from emdr2_hf.hub.folders import hub_options, local_folder
from emdr2_hf.hub.upload import create_repository, upload
from emdr2_hf.hub.vetting import require_self_contained
from emdr2_hf.modeling.backbones import LOADING_OPTIONS
from emdr2_hf.modeling.devices import autocast, without_gradients
from emdr2_hf.modeling.fingerprint import weights_digest
from emdr2_hf.modeling.lora import add_lora
from emdr2_hf.modeling.processing import TextEncoder

_OWN_ENTRIES = ("config.json", "generation_config.json", "model*.safetensors*", "*_tokenizer")
MODEL_FILES = ("README.md", "config.json", "generation_config.json", "model*.safetensors*", "*_tokenizer/*")
_SAVE_OPTIONS = ("max_shard_size", "state_dict", "variant")
_PUSH_OPTIONS = ("repo_id", "private", "token", "commit_message", "commit_description", "revision", "create_pr")


class EMDR2PreTrainedModel(PreTrainedModel):
    _supports_sdpa = True
    _keys_to_ignore_on_load_missing = (r"mixture$",)  # a dense model can be loaded as a hybrid one
    _loaded_card: tuple[str, str] | None = None  # its text, and the digest of the weights
    _run_precision: str | None = None  # a command's, which is not saved

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: StrPath, *args: Any, **kwargs: Any) -> Any:
        """Load a saved model, tokenizers included, from a folder or a Hub repository.

        Keywords are those of transformers, and any setting of the config. A retriever or a reader also loads
        from the folder of a whole model.
        """
        source, subfolder = pretrained_model_name_or_path, kwargs.pop("subfolder", "")
        folder = current(local_folder(source, list(MODEL_FILES), subfolder, **hub_options(kwargs)))
        cls._check_folder(folder)
        if folder.name == ".pending" and kwargs.pop("_from_auto", False):
            del kwargs["config"]  # AutoModel read the config of the save before
        ranks = {name: kwargs.pop(name) for name in cls.config_class.settings if "lora" in name and name in kwargs}
        wants_report = kwargs.pop("output_loading_info", False)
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
        model._add_adapters(ranks)
        model._load_extras(folder)
        model.name_or_path = os.fspath(source)
        whole = read_json(folder / "config.json")["model_type"] == cls.config_class.model_type
        if whole and (folder / "README.md").is_file() and not any(p.is_meta for p in model.parameters()):
            model._loaded_card = (folder / "README.md").read_text("utf-8", "replace"), weights_digest(model)
        model._warn_on_fp16()
        return (model, report) if wants_report else model

    def save_pretrained(
        self, save_directory: StrPath, is_main_process: bool = True, *, push_to_hub: bool = False, **kwargs: Any
    ) -> None:
        """Write one movable folder. A README.md that is already there is kept."""
        self._save(Path(save_directory), is_main_process, push_to_hub, kwargs, {})

    def push_to_hub(self, repo_id: str, **kwargs: Any) -> str:
        """Upload the model, and return the commit's URL. Takes `private`, `token` and the Hub's commit options."""
        return self._push(repo_id, kwargs, {})

    def _push(self, repo_id: str, kwargs: dict[str, Any], extras: dict[str, Any]) -> str:
        with tempfile.TemporaryDirectory() as folder:
            return str(self._save(Path(folder), True, True, kwargs | {"repo_id": repo_id}, extras))

    def _save(
        self, folder: Path, is_main_process: bool, push: bool, kwargs: dict[str, Any], extras: dict[str, Any]
    ) -> str | None:
        """`extras` go to `_save_extras` and `_uploaded_patterns`."""
        for key in kwargs:
            require_known("option", key, _SAVE_OPTIONS + _PUSH_OPTIONS)
        if not is_main_process:
            return None
        options: dict[str, Any] = {key: kwargs[key] for key in _PUSH_OPTIONS if key in kwargs}
        name = options.pop("repo_id", folder.resolve().name)
        if push:
            name = create_repository(name, options.get("private"), options.get("token"))
        with staged(folder, replaces=self._replaced_entries(folder)) as staging:
            self._save_extras(staging, **extras)
            super().save_pretrained(staging, **{key: kwargs[key] for key in _SAVE_OPTIONS if key in kwargs})
            if not (folder / "README.md").exists():
                card = renamed(self._card() or model_card(type(self).__name__, name, self._base_models()), name)
                (staging / "README.md").write_text(card, encoding="utf-8")
        return upload(folder, name, self._uploaded_patterns(**extras), **options) if push else None

    def _card(self) -> str | None:
        """The card that this model was loaded with, as long as it describes these weights."""
        return self._loaded_card[0] if self._loaded_card and self._loaded_card[1] == weights_digest(self) else None

    def _base_models(self) -> list[str]:
        return list(self.config.base_models or [])

    def _replaced_entries(self, folder: Path) -> tuple[str, ...]:
        return _OWN_ENTRIES

    def _uploaded_patterns(self, **extras: Any) -> tuple[str, ...]:
        return MODEL_FILES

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

    def _save_extras(self, folder: Path, **extras: Any) -> None:
        raise NotImplementedError

    @classmethod
    def _check_folder(cls, folder: Path) -> None:
        require_self_contained(folder, [*MODEL_FILES, "*_tokenizer"])
        found = read_json(folder / "config.json").get("model_type")
        if found not in (cls.config_class.model_type, "emdr2"):
            raise InputError(
                f"{folder} holds a {found} model, not an {cls.__name__}. To start from one, use from_backbones."
            )
        if not any(folder.glob("model*.safetensors*")):
            raise InputError(f"{folder / 'model.safetensors'} is missing.")

    @classmethod
    def _split_keywords(cls, keywords: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The keywords of from_backbones, as config settings and loading options."""
        for key in keywords:
            require_known("setting", key, cls.config_class.settings + LOADING_OPTIONS)
        options = {key: value for key, value in keywords.items() if key in LOADING_OPTIONS}
        return {key: value for key, value in keywords.items() if key not in options}, options

    @classmethod
    def _from_saved(cls, source: StrPath, settings: dict[str, Any], options: dict[str, Any]) -> Any:
        return cls.from_pretrained(source, **({"dtype": "float32"} | options), **settings)

    def _warn_on_fp16(self) -> Self:
        if self.dtype == torch.float16:
            warnings.warn("T5 overflows in float16 and can give empty answers. Use bfloat16 or float32.", stacklevel=3)
        return self

    def _on_device(self, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {name: tensor.to(self.device) for name, tensor in batch.items()}

    def _computing(self) -> AbstractContextManager[Any]:
        """The context of every pass through a backbone."""
        return autocast(self.device, self._run_precision or self.config.precision)

    def _run_on(self, device: torch.device, precision: str | None) -> Self:
        """Move to a command's device. It computes in `precision`, else in the model's own, else in "auto"."""
        if precision == "fp16":
            warnings.warn(
                "T5 overflows in fp16, which gives empty answers and NaN losses. Use bf16 or fp32.", stacklevel=2
            )
        for part in self.modules():
            if isinstance(part, EMDR2PreTrainedModel):
                part._run_precision = precision or self.config.precision or "auto"
        self.to(device)
        return self

    @contextmanager
    def _inference(self) -> Iterator[None]:
        """No gradients and no dropout, whatever mode the model is in."""
        training = [module for module in self.modules() if module.training]
        try:
            for module in training:
                module.training = False
            with without_gradients():
                yield
        finally:
            for module in training:
                module.training = True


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


def require_tokenizer(encoder: TextEncoder | None) -> TextEncoder:
    if encoder is None:
        raise InputError("This model has no tokenizer. Make it with from_backbones or from_pretrained.")
    return encoder
