"""The time of a step and the peak memory of a real training run. It takes the flags of `emdr2 train`.

A step includes retrieval, tokenising and the update. The first one is left out, and the run ends with its last step.
"""

import logging
import sys
import time
from contextlib import suppress
from statistics import median
from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState

from emdr2_hf import EMDR2Trainer, parse_training_flags
from measure import hardware, peak_bytes


class Done(Exception):
    """The last step has been timed."""


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._started = time.perf_counter()

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **given: Any) -> None:
        self.device = given["model"].device
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        self.seconds.append(time.perf_counter() - self._started)
        if state.global_step == state.max_steps:
            raise Done


def main(argv: list[str] | None = None) -> None:
    args, clock = parse_training_flags(argv), Clock()
    args.holdout = 0  # nothing is to be scored
    with suppress(Done):
        EMDR2Trainer(args=args, callbacks=[clock]).train()
    timed = clock.seconds[1:] or clock.seconds
    print(hardware(clock.device))
    print(f"A step takes {median(timed):.3g} s ({min(timed):.3g} to {max(timed):.3g}, of {len(timed)}).")
    print(f"The peak is {peak_bytes(clock.device) / 1e9:.3g} GB.")


if __name__ == "__main__":
    logging.basicConfig(stream=sys.stdout, format="%(message)s")
    logging.getLogger("emdr2_hf").setLevel(logging.INFO)  # the plan and the memory estimate
    main()
