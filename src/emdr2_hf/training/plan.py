"""What happens at each step. Everything follows from the seed and the step number, whatever the number of processes."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from emdr2_hf.training.arguments import RunArguments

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
    def make(cls, args: RunArguments, questions: int, passages: int, top_k: int) -> "Plan":
        epoch = math.ceil(questions / args.batch_size)
        steps = 0 if args.weights_only or args.only_calibrates else args.max_steps or math.ceil(args.epochs * epoch)
        preludes = int(args.fitted_questions > 0)
        refresh = args.refresh_steps if args.reads and args.trains("passage_tower") else 0
        if refresh is None:
            affordable = _READ_PER_INDEXED * passages / (args.batch_size * top_k)
            refresh = math.ceil(min(max(affordable, steps / _MOST_REFRESHES), steps / 2, _LONGEST_INTERVAL))
        evaluation = args.eval_steps
        if evaluation is None:
            evaluation = min(math.ceil(steps / _EVALUATIONS), _LONGEST_INTERVAL)
            if args.holds_out_by_default:  # among so few questions, the best of many scores would be the luckiest
                evaluation = min(max(evaluation, epoch), _LONGEST_INTERVAL)
            if refresh:  # on a fresh index, the scores are those of the model as it would be saved
                evaluation = refresh * max(1, round(evaluation / refresh))
        return cls(preludes + steps, math.ceil(args.warmup_ratio * steps), refresh, evaluation, preludes)

    def rate_factor(self, step: int) -> float:
        step, steps = step - self.preludes, self.steps - self.preludes
        if step <= self.warmup_steps:
            return step / self.warmup_steps
        return (steps - step + 1) / (steps - self.warmup_steps)

    def refreshes_at(self, step: int) -> bool:
        return step > self.preludes and self._due(step, self.refresh_steps)

    def refreshes(self, args: RunArguments) -> int:
        """How many new indexes the run makes after the first. With a worker, the first due step only starts it."""
        due = sum(map(self.refreshes_at, range(1, self.steps + 1))) if args.trains("passage_tower") else 0
        return due - (args.async_refresh and due > 1)

    def evaluates_at(self, step: int) -> bool:
        return step <= self.preludes or self._due(step, self.eval_steps)

    def _due(self, step: int, interval: int) -> bool:
        return step == self.steps or (interval > 0 and (step - self.preludes) % interval == 0)


def global_batch(count: int, step: int, batch_size: int, seed: int) -> tuple[list[int], np.random.Generator]:
    """A step's examples, by row, and the generator for its random choices."""
    epoch, position = divmod(step - 1, math.ceil(count / batch_size))
    rows = _epoch_order(count, seed, epoch)[position * batch_size : (position + 1) * batch_size]
    return rows.tolist(), np.random.default_rng([seed, 2, step])


@functools.lru_cache(maxsize=1)
def _epoch_order(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, 1, epoch]).permutation(count)
