"""What the three models share while they compute: a device, a precision and a mode."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from transformers import PreTrainedModel

from emdr2_hf.errors import InputError
from emdr2_hf.modeling.devices import autocast, without_cudnn_attention, without_gradients
from emdr2_hf.modeling.processing import TextEncoder


class EMDR2PreTrainedModel(PreTrainedModel):
    supports_gradient_checkpointing = True
    accepts_loss_kwargs = False  # so transformers.Trainer averages over accumulated batches itself
    _supports_sdpa = True
    _run_precision: str | None = None  # a command's, which is not saved

    def gradient_checkpointing_enable(self, *args: Any, **kwargs: Any) -> None:
        """Turn on `low_memory`, which recomputes a few passages at a time. transformers' options are not used."""
        self.config.low_memory = True

    def gradient_checkpointing_disable(self) -> None:
        self.config.low_memory = False

    @property
    def is_gradient_checkpointing(self) -> bool:
        return bool(self.config.low_memory)

    activation_checkpointing_enable = gradient_checkpointing_enable
    activation_checkpointing_disable = gradient_checkpointing_disable
    is_activation_checkpointing = is_gradient_checkpointing

    def _warn_on_fp16(self) -> Self:
        if self.dtype == torch.float16 or self._run_precision == "fp16":
            warnings.warn(
                "T5 overflows in float16, which gives empty answers and NaN losses. Use bf16 or fp32.", stacklevel=3
            )
        return self

    def _on_device(self, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {name: tensor.to(self.device) for name, tensor in batch.items()}

    def _run_on(self, device: torch.device, precision: str | None) -> Self:
        """Move to a command's device. It computes in `precision`, else in the model's own, else in "auto"."""
        for part in self.modules():
            if isinstance(part, EMDR2PreTrainedModel):
                part._run_precision = precision or self.config.precision or "auto"
        self.to(device)
        return self._warn_on_fp16()

    @contextmanager
    def _computing(self) -> Iterator[None]:
        """The context of every pass through a backbone."""
        with autocast(self.device, self._run_precision or self.config.precision), without_cudnn_attention:
            yield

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


def require_tokenizer(encoder: TextEncoder | None) -> TextEncoder:
    if encoder is None:
        raise InputError("This model has no tokenizer. Make it with from_backbones or from_pretrained.")
    return encoder
