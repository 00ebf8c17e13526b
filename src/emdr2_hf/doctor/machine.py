"""The versions and the devices of this installation. No path, host name or token is among them."""

import os
import platform
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

import torch

from emdr2_hf.devices import pick_device, pick_precision
from emdr2_hf.index import faiss_search
from emdr2_hf.index.resources import available_ram, size_text

_PACKAGES = (
    "emdr2_hf",
    "torch",
    "transformers",
    "tokenizers",
    "accelerate",
    "huggingface_hub",
    "datasets",
    "evaluate",
    "safetensors",
    "numpy",
    "pyarrow",
    "bm25s",
    "faiss-cpu",
    "faiss-gpu",
    "peft",
    "fastapi",
    "jax",
)


def devices() -> list[torch.device]:
    kind = pick_device().type
    return [
        torch.device("cpu"),
        *(torch.device(kind, n) for n in range(torch.accelerator.device_count()) if kind != "cpu"),
    ]


def describe_machine() -> Iterator[str]:
    yield f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    installed = {}
    for name in _PACKAGES:
        with suppress(PackageNotFoundError):
            installed[name] = version(name)
    yield from textwrap.wrap(" ".join(f"{n}=={v}" for n, v in installed.items()), 100, break_on_hyphens=False)
    if {"faiss-cpu", "faiss-gpu"} <= set(installed):
        yield "faiss-cpu and faiss-gpu overwrite each other's files. Uninstall both, and install one."
    for device in devices():
        yield f"{device}: {_hardware(device)}; auto is {pick_precision(device)}"
    yield f"faiss: GPUs in use: {faiss_search.gpu_count()}" if faiss_search.available() else "faiss: not installed"


def _hardware(device: torch.device) -> str:
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        return f"{card.name}, {size_text(card.total_memory)}, CUDA {torch.version.cuda}"
    if device.type != "cpu":
        return "present"
    threads = f"{torch.get_num_threads()} threads on {os.cpu_count()} cores"
    return f"{torch.backends.cpu.get_cpu_capability()}, {threads}, {size_text(available_ram())} free"
