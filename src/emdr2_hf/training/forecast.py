"""How long the rest of a run will take, from its first steps."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean

from emdr2_hf._words import counted, duration
from emdr2_hf.training.plan import Plan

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
        ahead, each = range(step, plan.steps + 1), fmean(self._seconds["step"][1:])
        counts = {
            "refresh": sum(map(plan.refreshes_at, ahead)) * refreshes,
            "eval": sum(map(plan.evaluates_at, ahead)) * ("eval" in scored),
            "test": int("test" in scored),
        }
        known = {kind: count for kind, count in counts.items() if self._seconds[kind]}
        total = each * (plan.steps - step) + sum(count * fmean(self._seconds[kind]) for kind, count in known.items())
        untimed = [
            counted(count, *(("index refresh", "index refreshes") if kind == "refresh" else (f"{kind} scoring",)))
            for kind, count in counts.items()
            if count and kind not in known
        ]
        besides = f", besides {' and '.join(untimed)}" if untimed else ""
        return f"A step takes {each:.1f} s, so the rest of the run should take about {duration(total)}{besides}."
