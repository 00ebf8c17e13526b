"""What the models share: where they compute, and the calls that save and load them."""

from pathlib import Path
from typing import Any, Self

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from emdr2_hf.backbones.loading import refuse_kernel_choices, refuse_kernels
from emdr2_hf.core.devices import pick_device, warn_of_fp16
from emdr2_hf.core.settings import PRECISIONS, WITHOUT_EFFECT
from emdr2_hf.core.validation import require_known
from emdr2_hf.modeling.configuration import settings_of
from emdr2_hf.modeling.loading import load_model
from emdr2_hf.modeling.parts import History, state_of
from emdr2_hf.modeling.saving import push_model, save_model
from emdr2_hf.readers.base import Reader
from emdr2_hf.storage.digests import weights_digest
from emdr2_hf.storage.files import StrPath


class EMDR2PreTrainedModel(PreTrainedModel):
    """The base of the retriever, the reader and the whole model."""

    supports_gradient_checkpointing = True
    accepts_loss_kwargs = False  # so transformers.Trainer averages over accumulated batches itself
    _supports_sdpa = True
    _keys_to_ignore_on_load_missing = (r"mixture$", r"term_factors\.")  # a model can be loaded with further terms

    def __init__(self, config: PreTrainedConfig) -> None:
        refuse_kernel_choices(config)
        super().__init__(config)
        self.history = History()
        self.run_precision: str | None = None

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: StrPath, *args: Any, **kwargs: Any) -> Any:
        """Load a saved retriever or reader, tokenizers included.

        Args:
            pretrained_model_name_or_path: a folder or a Hub repository, of this part or of a whole model.
            *args: as in transformers.
            **kwargs: transformers' keywords, any setting of the config, and a `reranker` to add.

        Returns:
            The model, in evaluation mode.

        Example:
            >>> retriever = EMDR2Retriever.from_pretrained("handbook-qa")
        """
        return load_model(cls, pretrained_model_name_or_path, args, kwargs)

    def save_pretrained(
        self, save_directory: StrPath, is_main_process: bool = True, *, push_to_hub: bool = False, **kwargs: Any
    ) -> None:
        """Write one movable folder.

        Args:
            save_directory: a README.md that is already there is kept, and so are files that are not a model's.
            is_main_process: if False, nothing is written.
            push_to_hub: also upload the folder, to `repo_id`.
            **kwargs: `max_shard_size`, `variant` and the options of `push_to_hub`. If the folder has changed since
                this model was loaded from it or saved to it, give `overwrite=True`.

        Example:
            >>> model.retriever.save_pretrained("my-retriever")
        """
        save_model(self, Path(save_directory), is_main_process, push_to_hub, kwargs)

    def push_to_hub(self, repo_id: str, **kwargs: Any) -> str:
        """Upload the model in one commit.

        Args:
            repo_id: the repository, which is created if need be.
            **kwargs: `private`, `token` and the Hub's commit options. A card that was edited on the Hub is kept
                unless `replace_card` is True.

        Returns:
            The commit's URL.

        Example:
            >>> url = model.retriever.push_to_hub("me/my-retriever", private=True)
        """
        return push_model(self, repo_id, kwargs)

    def run_on(self, device: str | torch.device = "auto", precision: str | None = None) -> Self:
        """Move to a device and choose a precision, as the commands do. Neither is saved.

        Args:
            device: "auto" for the best one present, or a name such as "cpu", "cuda:1" or "mps".
            precision: "auto", "fp32", "bf16" or "fp16". By default the model's own, else "auto".

        Returns:
            The model itself.

        Example:
            >>> model = model.run_on("auto")
        """
        precision = precision or self.config.precision or "auto"
        require_known("precision", precision, PRECISIONS)
        self.to(pick_device(str(device)))
        for part in self.modules():
            if isinstance(part, EMDR2PreTrainedModel):
                part.run_precision = precision
        warn_of_fp16(self.dtype, precision)
        return self

    def set_use_kernels(self, use_kernels: bool, *args: Any, **kwargs: Any) -> None:
        """Keep transformers' kernels from the Hub off.

        Args:
            use_kernels: True raises `InputError`.
            *args: transformers' options, which are not used.
            **kwargs: the same.

        Example:
            >>> model.set_use_kernels(False)
        """
        refuse_kernels({"use_kernels": use_kernels})

    def gradient_checkpointing_enable(self, *args: Any, **kwargs: Any) -> None:
        """Turn on `low_memory`, which recomputes a few passages at a time. transformers' options are not used."""
        self.config.low_memory = True

    def gradient_checkpointing_disable(self) -> None:
        """Turn off `low_memory`."""
        self.config.low_memory = False

    @property
    def is_gradient_checkpointing(self) -> bool:
        """Whether `low_memory` is on."""
        return bool(self.config.low_memory)

    activation_checkpointing_enable = gradient_checkpointing_enable
    activation_checkpointing_disable = gradient_checkpointing_disable
    is_activation_checkpointing = is_gradient_checkpointing


class PreTrainedReader(EMDR2PreTrainedModel, Reader):
    """A reader whose weights are on this machine."""

    @property
    def name(self) -> str:
        """Its backbone's repository. A local path is nobody else's business."""
        return next(iter(self.config.base_models or ()), f"an {type(self).__name__} from a folder")

    def identity(self, brief: bool = False) -> dict[str, Any]:
        """Its settings and its weights."""
        if brief:
            known = state_of(self, quickly=True)
        else:
            known = {name: value for name, value in settings_of(self.config).items() if name not in WITHOUT_EFFECT}
            known |= {"weights": weights_digest(self), "chat": self.tokenizer.chat_template}
        # Saved calibrations and runs hold digests of this from before the setting existed.
        return {name: value for name, value in known.items() if name != "uniform_questions" or value}
