"""What happens at each step, and how long that will take."""

import functools
import math
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from emdr2_hf.core.words import counted, duration
from emdr2_hf.training.run import Run

# What happens at each step. Everything follows from the seed and the step number, whatever the number of processes.


_LONGEST_INTERVAL = 500  # the paper's, for both refreshes and evaluations
_MOST_REFRESHES = 10
_EVALUATIONS = 4
# Training on a passage costs about eight times as much as embedding it, so a refresh takes at most about
# a quarter of the time of the steps before it once they have read half as many passages as the index holds.
_READ_PER_INDEXED = 0.5


@dataclass(frozen=True)
class Plan:
    """Steps count from 1. An interval of 0 means never. The first `preludes` steps are not gradient steps."""

    steps: int
    warmup_steps: int
    refresh_steps: int
    eval_steps: int
    preludes: int = 0

    @classmethod
    def make(cls, run: Run, examples: int) -> "Plan":
        args = run.args
        epoch = math.ceil(examples / args.batch_size)
        steps = (args.max_steps or math.ceil(args.epochs * epoch)) if run.takes_gradient_steps else 0
        preludes = 1 if run.fitted_questions else 0
        refresh = _refresh_interval(run, steps)
        evaluation = args.eval_steps
        if evaluation is None:
            evaluation = min(math.ceil(steps / _EVALUATIONS), _LONGEST_INTERVAL)
            if run.holds_out_by_default:  # among so few questions, the best of many scores would be the luckiest
                evaluation = min(max(evaluation, epoch), _LONGEST_INTERVAL)
            if refresh:  # on a fresh index, the scores are those of the model as it would be saved
                evaluation = refresh * max(1, round(evaluation / refresh))
        return cls(preludes + steps, math.ceil(args.warmup_ratio * steps), refresh, evaluation, preludes)

    def rate_factor(self, step: int) -> float:
        step = step - self.preludes
        steps = self.steps - self.preludes
        if step <= self.warmup_steps:
            return step / self.warmup_steps
        return (steps - step + 1) / (steps - self.warmup_steps)

    def refreshes_at(self, step: int) -> bool:
        return step > self.preludes and self._due(step, self.refresh_steps)

    def refreshes(self, run: Run) -> int:
        """How many new indexes the run makes after the first. With a worker, the first due step only starts it."""
        due = sum(map(self.refreshes_at, range(1, self.steps + 1))) if run.trains("passage_tower") else 0
        return due - 1 if run.args.async_refresh and due > 1 else due

    def evaluates_at(self, step: int) -> bool:
        return step <= self.preludes or self._due(step, self.eval_steps)

    def _due(self, step: int, interval: int) -> bool:
        return step == self.steps or (interval > 0 and (step - self.preludes) % interval == 0)


def _refresh_interval(run: Run, steps: int) -> int:
    args = run.args
    if not (args.reads and run.trains("passage_tower")):
        return 0
    if args.refresh_steps is not None:
        return args.refresh_steps
    affordable = _READ_PER_INDEXED * len(run.corpus or ()) / (args.batch_size * run.model.config.top_k)
    return math.ceil(min(max(affordable, steps / _MOST_REFRESHES), steps / 2, _LONGEST_INTERVAL))


def global_batch(count: int, step: int, batch_size: int, seed: int) -> tuple[list[int], np.random.Generator]:
    """A step's examples, by row, and the generator for its random choices."""
    epoch, position = divmod(step - 1, math.ceil(count / batch_size))
    rows = _epoch_order(count, seed, epoch)[position * batch_size : (position + 1) * batch_size]
    return rows.tolist(), np.random.default_rng([seed, 2, step])


@functools.lru_cache(maxsize=1)
def _epoch_order(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, 1, epoch]).permutation(count)


# How long the rest of a run will take, from its first steps.


_TIMED_STEPS = 4  # the first is slow, and does not count


class Forecast:
    def __init__(self) -> None:
        self._seconds = defaultdict[str, list[float]](list)

    @contextmanager
    def timing(self, kind: str) -> Iterator[None]:
        """Around a "step", a "refresh", or the scoring of the "eval" or the "test" questions."""
        started = time.monotonic()
        yield
        self._seconds[kind].append(time.monotonic() - started)

    def after_step(self, step: int, plan: Plan, refreshes: bool, scored: set[str]) -> str | None:
        """The forecast, once: after the first few steps of this process."""
        if len(self._seconds["step"]) != _TIMED_STEPS or step == plan.steps:
            return None
        ahead = range(step, plan.steps + 1)
        each = fmean(self._seconds["step"][1:])
        counts = {
            "refresh": sum(map(plan.refreshes_at, ahead)) if refreshes else 0,
            "eval": sum(map(plan.evaluates_at, ahead)) if "eval" in scored else 0,
            "test": int("test" in scored),
        }
        known = {kind: count for kind, count in counts.items() if self._seconds[kind]}
        total = each * (plan.steps - step) + sum(count * fmean(self._seconds[kind]) for kind, count in known.items())
        untimed = [
            counted(count, "index refresh", "index refreshes")
            if kind == "refresh"
            else counted(count, f"{kind} scoring")
            for kind, count in counts.items()
            if count and kind not in known
        ]
        besides = f", besides {' and '.join(untimed)}" if untimed else ""
        return f"A step takes {each:.1f} s, so the rest of the run should take about {duration(total)}{besides}."
