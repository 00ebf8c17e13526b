"""What the benchmarks share: their flags, clocks, memory gauges and tables. CPU memory is read from Linux's /proc."""

import argparse
import ctypes
import gc
import os
import platform
import re
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from emdr2_hf import EMDR2ForOpenQA
from emdr2_hf.core.devices import free_card_memory

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Cost:
    seconds: float
    added_bytes: int  # the peak, less what was in use before
    result: Any


def model_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--passages", required=True)
    parser.add_argument("--questions", required=True)
    parser.add_argument("--retriever", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--reader", default="google/flan-t5-small")
    parser.add_argument("--index", type=Path, help="folder that keeps the passages' index between runs")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    return parser


def indexed_model(flags: argparse.Namespace, **settings: Any) -> EMDR2ForOpenQA:
    model = EMDR2ForOpenQA.from_backbones(flags.retriever, flags.reader, **settings).to(flags.device)
    if flags.index and (flags.index / "index.json").exists():
        model.attach_index(flags.index, passages=flags.passages)
    else:
        model.index_passages(flags.passages, path=flags.index, split="never")
    return model


def measure(work: Callable[[], Any], device: torch.device = CPU, fresh_memory: bool = True) -> Cost:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        torch.cuda.reset_peak_memory_stats(device)
    else:
        if fresh_memory:
            ctypes.CDLL(None).malloc_trim(0)  # memory that earlier work freed would hide this work's needs
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, started = peak_bytes(device), time.perf_counter()
    result = work()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return Cost(time.perf_counter() - started, peak_bytes(device) - before, result)


def peak_bytes(device: torch.device = CPU) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return peak_of_process(os.getpid())


def peak_of_process(process: int) -> int:
    """Its largest resident size, which counts the pages of mapped files too."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[0])


def free_bytes(device: torch.device) -> int:
    return free_card_memory(device) if device.type == "cuda" else psutil.virtual_memory().available


def hardware(device: torch.device = CPU) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    name = [*re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()), platform.machine()][0]
    threads = f"{torch.get_num_threads()} threads on {os.cpu_count()} cores"
    return f"{name} ({torch.backends.cpu.get_cpu_capability()}), {threads}, torch {torch.__version__}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines) + "\n"
