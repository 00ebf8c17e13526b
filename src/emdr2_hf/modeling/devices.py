"""Choosing a device and a precision."""

import warnings
from contextlib import AbstractContextManager
from typing import Any

import torch

from emdr2_hf.errors import InputError, require_known

PRECISIONS = ("auto", "fp32", "bf16", "fp16")
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def pick_device(name: str = "auto") -> torch.device:
    present = torch.accelerator.current_accelerator(check_available=True)
    if name == "auto":
        return present or torch.device("cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(f"Unknown device {name!r}. Use auto, cpu, cuda, cuda:1 or mps.") from None
    if device.type != "cpu" and (present is None or present.type != device.type):
        raise InputError(f"The device {name} is not available to this installation of torch.")
    return device


def pick_precision(device: torch.device, name: str = "auto") -> str:
    """For "auto": bf16 on a CUDA device that has it, else fp32. Most CPUs only emulate bf16, far more slowly."""
    require_known("precision", name, PRECISIONS)
    if name == "fp16":
        warnings.warn("T5 overflows in fp16, which gives empty answers and NaN losses. Use bf16 or fp32.", stacklevel=2)
    if name != "auto":
        return name
    return "bf16" if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"


def autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    """Compute in the precision, leaving the weights as they are."""
    return torch.autocast(device.type, dtype=_DTYPES.get(precision), enabled=precision in _DTYPES)
