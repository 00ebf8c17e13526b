"""Who is told of a run's events: transformers' callbacks, and the log file."""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import transformers
from accelerate.tracking import GeneralTracker, on_main_process
from transformers import TrainerCallback, TrainerControl, TrainerState

from emdr2_hf.core.errors import InputError
from emdr2_hf.core.validation import require_count
from emdr2_hf.training.arguments import EMDR2TrainingArguments
from emdr2_hf.training.workspace import Trainable


class EarlyStoppingCallback(TrainerCallback):
    """Ends a run whose `metric` on the eval questions has stopped rising. The best model is kept, as always.

    It counts from the run's log, so a resumed run stops where an unbroken one would.

    Args:
        early_stopping_patience: how many evaluations in a row may bring no gain.
        early_stopping_threshold: by how much a score, from 0 to 1, must beat the best one to count as a gain.

    Example:
        >>> callbacks = [EarlyStoppingCallback(early_stopping_patience=3)]
    """

    def __init__(self, early_stopping_patience: int = 1, early_stopping_threshold: float = 0.0) -> None:
        require_count("early_stopping_patience", early_stopping_patience)
        if not (isinstance(early_stopping_threshold, int | float) and 0 <= early_stopping_threshold < 1):
            raise InputError(f"early_stopping_threshold is a share from 0 to 1, not {early_stopping_threshold!r}.")
        self._patience = early_stopping_patience
        self._threshold = early_stopping_threshold

    def on_train_begin(
        self, args: EMDR2TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        """Refuse a run that evaluates nothing, and stop one that was about to stop when it was killed."""
        if not state.eval_steps:
            raise InputError("Early stopping needs an eval_dataset or a holdout, and eval_steps above 0.")
        self.on_evaluate(args, state, control)

    def on_evaluate(self, args: EMDR2TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """Count the evaluations since the last gain."""
        best, waited = -math.inf, 0
        key = f"eval_{args.metric}"
        for score in (logs[key] for logs in state.log_history if key in logs):
            waited = 0 if score > best + self._threshold else waited + 1
            best = max(best, score)
        control.should_training_stop |= waited >= self._patience


def callback_list(callbacks: Iterable[Any] | None) -> list[TrainerCallback]:
    """As transformers does, take a class for its instance. Its own early stopping needs its own arguments."""
    listed = []
    for given in callbacks if isinstance(callbacks, Iterable) else filter(None, [callbacks]):
        callback = given() if isinstance(given, type) else given
        if not isinstance(callback, TrainerCallback):
            raise InputError(f"A callback must be a transformers.TrainerCallback, not {given!r:.60}.")
        if isinstance(callback, transformers.EarlyStoppingCallback):
            callback = EarlyStoppingCallback(callback.early_stopping_patience, callback.early_stopping_threshold or 0)
        listed.append(callback)
    return listed


class Callbacks:
    """Tells each callback of a run's events, in every process. Logged values have transformers' names."""

    def __init__(self, callbacks: list[TrainerCallback], args: EMDR2TrainingArguments, model: Trainable) -> None:
        self._callbacks = callbacks
        self._args = args
        self._model = model
        self.state = TrainerState()
        self.control = TrainerControl()

    def send(self, event: str, **values: Any) -> None:
        for callback in self._callbacks:
            result = getattr(callback, event)(self._args, self.state, self.control, model=self._model, **values)
            self.control = result if isinstance(result, TrainerControl) else self.control

    def log(self, values: dict[str, float], step: int) -> None:
        logs = _renamed(values)
        self.state.log_history.append(logs | {"step": step})
        self.send("on_log", logs=logs)

    def recall(self, log: Path) -> None:
        """Take up the history of a run that is resumed."""
        self.state.log_history = [_renamed(json.loads(line)) for line in log.read_text("utf-8").splitlines()]


def _renamed(values: dict[str, float]) -> dict[str, float]:
    return {name.removeprefix("train/").replace("/", "_"): value for name, value in values.items()}


# The tracker that every run has: one JSON object per line of log.jsonl.


class JsonLinesTracker(GeneralTracker):
    name = "jsonl"
    requires_logging_directory = False

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path

    @property
    def tracker(self) -> Path:
        return self._path

    @on_main_process
    def log(self, values: dict[str, float], step: int | None = None, **_: Any) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in values.items()}
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step} | finite) + "\n")
