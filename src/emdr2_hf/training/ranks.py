"""The processes of a run, and how they wait for one another.

Every wait goes through `gather`, on a group of its own that is patient enough for any refresh. A process that has
failed or been told to stop says so there, and one that has died is noticed by its closed connection. Accelerate's
group, with its usual time-out, carries only the gradients, once all processes are known to be ready.
"""

import functools
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers
from accelerate.utils import parse_flag_from_env
from torch import distributed

from emdr2_hf.core.devices import pick_device
from emdr2_hf.core.errors import InputError, warn
from emdr2_hf.core.internals import reset_accelerate
from emdr2_hf.core.settings import PRECISIONS
from emdr2_hf.core.validation import require_known
from emdr2_hf.training.arguments import EMDR2TrainingArguments

T = TypeVar("T")
_SHARDING = {
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed",
    "ACCELERATE_USE_FSDP": "FSDP",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
}


class Stopped(SystemExit):
    """A signal asked the run to end. The exit status is the usual one for that signal."""


def asked_precision(args: EMDR2TrainingArguments) -> str | None:
    """That of the flag, else that of `accelerate launch` and its config file."""
    launched = os.environ.get("ACCELERATE_MIXED_PRECISION", "").lower()
    precision = args.precision or {"no": "fp32", "": None}.get(launched, launched)
    require_known("precision", precision or "auto", PRECISIONS)
    return precision


def start_accelerator(
    args: EMDR2TrainingArguments, trackers: Sequence[Any] = (), tracker_folder: Path | None = None
) -> Accelerator:
    for tracker in args.log_with or ():
        require_known("tracker", tracker, LOGGER_TYPE_TO_CLASS)
        if tracker not in map(str, get_available_trackers()):
            raise InputError(f"--log-with {tracker} needs that tracker's package, which is not installed.")
    for variable, name in _SHARDING.items():
        if parse_flag_from_env(variable):
            raise InputError(
                f"{name} is not supported: each process keeps the whole model. Choose multi-GPU in "
                "`accelerate config`, and save memory with --low-memory or LoRA."
            )
    device = pick_device(args.device)
    launched = "LOCAL_RANK" in os.environ
    if device.index is not None and device.type != "cpu":
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise InputError(f"Each process takes a device of its own: give --device {device.type}, not {args.device}.")
        torch.accelerator.set_device_index(device)
    on_cpu = device.type == "cpu"
    backend = "gloo" if on_cpu and launched else None  # naming one makes Accelerate expect a launcher
    reset_accelerate(keep_processes=_connected())
    return Accelerator(
        cpu=on_cpu,  # without this, the processes that torchrun starts on a CPU would not connect
        mixed_precision="fp16" if asked_precision(args) == "fp16" else "no",  # for its scaler; the model does the rest
        log_with=[*trackers, *(args.log_with or ())] if trackers else None,
        project_dir=tracker_folder,
        kwargs_handlers=[InitProcessGroupKwargs(backend=backend, timeout=timedelta(seconds=args.timeout))],
    )


def _connected() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def is_first_process() -> bool:
    """For a call that should not wait for the others."""
    return (distributed.get_rank() if _connected() else int(os.environ.get("RANK", 0))) == 0


class Ranks:
    def __init__(self, accelerator: Accelerator) -> None:
        self.accelerator = accelerator
        self.rank: int = accelerator.process_index
        self.count: int = accelerator.num_processes
        self.is_main = self.rank == 0
        self._signal = 0
        self._connected = self.count > 1
        self._group = _patient_group(distributed.group.WORLD) if self._connected else None

    def gather(self, value: T, *, may_stop: bool = False) -> list[T]:
        """Every process's value, in order of rank. With `may_stop`, all raise Stopped if one has had a signal."""
        values, signals, errors = zip(*self._exchange(value, None), strict=True)
        for rank, error in enumerate(errors):
            if error:
                self._connected = False
                raise ChildProcessError(f"Stopping, because process {rank} failed: {error}")
        if may_stop and any(signals):
            raise Stopped(128 + max(signals))
        return list(values)

    def on_main(self, work: Callable[[], T]) -> T:
        """Run `work` in the first process, and give its result to all."""
        return self.gather(work() if self.is_main else None)[0]  # type: ignore[return-value]

    def map(self, function: Callable[[Any], T], items: Sequence[Any]) -> Iterator[T]:
        """`map`, with each item computed by one process and every result given to all."""
        for start in range(0, len(items), self.count):
            own = [function(item) for item in items[start + self.rank : start + self.rank + 1]]
            for results in self.gather(own, may_stop=True):
                yield from results

    def share(self, count: int, rank: int | None = None) -> slice:
        """A process's part of `count` rows."""
        rank = self.rank if rank is None else rank
        return slice(count * rank // self.count, count * (rank + 1) // self.count)

    def share_weights(self, model: torch.nn.Module) -> None:
        """Give every process the first one's weights. Each may have drawn its own adapters."""
        self.gather(None)
        if self.count > 1:
            for weight in model.parameters():
                distributed.broadcast(weight.data, 0)

    def sum_gradients(self, parameters: Sequence[torch.nn.Parameter]) -> set[int]:
        """Add up the processes' gradients, once a step. Unlike DDP, this lets their shares be unequal.

        Returns the positions of the parameters that had a gradient in no process.
        """
        missing = self.gather({place for place, parameter in enumerate(parameters) if parameter.grad is None})
        pending = []
        for parameter in parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            if self.count > 1:
                pending.append(distributed.all_reduce(parameter.grad, async_op=True))
        for work in pending:
            work.wait()
        return set.intersection(*missing)

    def log(self, message: str) -> None:
        if self.is_main:
            logging.getLogger(__package__).info("%s", message)

    def warn(self, message: str) -> None:
        if self.is_main:
            warn(message)

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """An error in this process ends the others too, with its message."""
        try:
            yield
        except Exception as error:
            if self._connected:
                with suppress(ConnectionError):
                    self._exchange(None, f"{type(error).__name__}: {error}")
            raise

    @contextmanager
    def deferring_signals(self) -> Iterator[None]:
        """SIGTERM, and the first Ctrl-C, take effect at the next `gather` that may stop."""

        def note(number: int, _frame: Any) -> None:
            if self._signal and number == signal.SIGINT and self.count == 1:
                raise KeyboardInterrupt
            self._signal = number

        numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _exchange(self, value: Any, error: str | None) -> list[Any]:
        messages: list[Any] = [(value, self._signal, error)] * self.count
        if self.count > 1:
            try:
                distributed.all_gather_object(messages, messages[0], group=self._group)
            except RuntimeError as cause:
                self._connected = False
                raise ConnectionError(f"Stopping, because another process of the run has died: {cause}") from None
        return messages


@functools.cache
def _patient_group(world: Any) -> Any:
    return distributed.new_group(backend="gloo", timeout=timedelta(days=7))
