"""Where, in what precision and in what mode a model computes."""

import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from emdr2_hf.core.errors import InputError, warn
from emdr2_hf.core.settings import PRECISIONS
from emdr2_hf.core.validation import require_known

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def pick_device(name: str = "auto") -> torch.device:
    present = torch.accelerator.current_accelerator(check_available=True)
    if name == "auto":
        return present or torch.device("cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(f"Unknown device {name!r}. Use auto, cpu, cuda, cuda:1 or mps.") from None
    if device.type != "cpu" and (
        present is None or present.type != device.type or (device.index or 0) >= torch.accelerator.device_count()
    ):
        raise InputError(f"The device {name} is not available to this installation of torch.")
    return device


def pick_precision(device: torch.device, name: str | None = "auto") -> str:
    """For "auto": bf16 where the hardware has it, else fp32. Emulated bf16 is far slower than fp32."""
    name = name or "auto"
    require_known("precision", name, PRECISIONS)
    if name != "auto":
        return name
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
    if device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512":
        features = torch.cpu.get_capabilities()
        return "bf16" if features.get("avx512_bf16") or features.get("amx_bf16") else "fp32"
    return "fp32"


def has_own_memory(device: torch.device) -> bool:
    """True of a card, and false of a CPU and of Apple's GPUs, which use the machine's RAM."""
    return hasattr(torch.get_device_module(device), "mem_get_info")


def card_properties(device: torch.device) -> Any:
    """The `name` and `total_memory`, among others, of a device that has its own memory."""
    return torch.get_device_module(device).get_device_properties(device)


def free_card_memory(device: torch.device) -> int:
    """The driver counts as taken what torch has cached and could use again."""
    module = torch.get_device_module(device)
    free, _ = module.mem_get_info(device)
    return int(free + module.memory_reserved(device) - module.memory_allocated(device))


def warn_of_fp16(dtype: torch.dtype, precision: str | None = None) -> None:
    if dtype == torch.float16 or precision == "fp16":
        warn("T5 overflows in float16, which gives empty answers and NaN losses. Use bf16 or fp32.")


def on_device(batch: dict[str, torch.Tensor], device: torch.device) -> dict[str, torch.Tensor]:
    return {name: tensor.to(device) for name, tensor in batch.items()}


@contextmanager
def computing(device: torch.device, precision: str | None, keep_casts: bool = True) -> Iterator[None]:
    """The context of every pass through a backbone. A precision of None leaves it to the caller's own autocast."""
    dtype = _DTYPES.get(pick_precision(device, precision)) if precision else None
    if dtype and device.type == "cpu":
        _keep_few_kernels()
    autocast = torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=keep_casts)
    with autocast if precision else nullcontext(), without_cudnn_attention:
        yield


def _keep_few_kernels() -> None:
    """OneDNN keeps a kernel for each of the last 1,024 shapes, which here seldom come again and fill a gigabyte."""
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "64")


def encoding(device: torch.device, precision: str | None) -> AbstractContextManager[None]:
    """`computing`, for an encoder. On a CPU, finding room for all its cast weights takes longer than a short pass."""
    return computing(device, precision, keep_casts=torch.is_grad_enabled() or device.type != "cpu")


@contextmanager
def inference(model: torch.nn.Module) -> Iterator[None]:
    """No gradients and no dropout, whatever mode the model is in."""
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        with without_gradients():
            yield
    finally:
        for module in training:
            module.training = True


@contextmanager
def without_gradients() -> Iterator[None]:
    """`torch.no_grad` for use inside autocast.

    Autocast keeps the weights that it has cast. Some releases of torch reuse those of a pass without gradients in
    the next pass, whose gradient then never reaches the weights.
    """
    recording = torch.is_grad_enabled()
    try:
        with torch.no_grad():
            yield
    finally:
        if recording:
            torch.clear_autocast_cache()


def stop_gradient(*, unless: bool = False) -> AbstractContextManager[None]:
    """The paper's SG: no gradient flows back through what is computed within."""
    return nullcontext() if unless else without_gradients()


class RandomState:
    """The generators of the CPU and of a device, as they are when this is made."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._of_cpu = torch.get_rng_state()
        self._own = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)

    def restore(self) -> None:
        torch.set_rng_state(self._of_cpu)
        if self._own is not None:
            torch.get_device_module(self._device).set_rng_state(self._own, self._device)

    @contextmanager
    def replayed(self) -> Iterator[None]:
        """Draw the same numbers again, and then go on as if none had been drawn."""
        present = RandomState(self._device)
        self.restore()
        try:
            yield
        finally:
            present.restore()


class _WithoutCudnnAttention:
    """cuDNN's attention makes a plan for each new shape, and passages without padding have ever new ones.

    torch's switch is one for all threads, so the first to enter turns it off and the last to leave restores it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._inside = 0
        self._before = True

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                self._before = torch.backends.cuda.cudnn_sdp_enabled()
                torch.backends.cuda.enable_cudnn_sdp(False)
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                torch.backends.cuda.enable_cudnn_sdp(self._before)


without_cudnn_attention = _WithoutCudnnAttention()
