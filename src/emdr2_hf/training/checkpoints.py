"""Checkpoints. Each is a saved model with a `training` folder, and appears by one rename once it is complete."""

import re
import shutil
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from emdr2_hf._files import empty_folder, finish_writing, link, read_json, reading, require_format, staged, write_json
from emdr2_hf.hub.layout import INDEX_FOLDER, MANIFEST_FILE
from emdr2_hf.index.manifest import Manifest
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.persistence.fingerprint import Fingerprint
from emdr2_hf.training.tasks.base import Trainable
from emdr2_hf.training.workspace import Workspace

FORMAT_VERSION = 1
TRAINING_FOLDER = "training"
_STATE_FILE = "state.json"


@dataclass(kw_only=True)
class State:
    """Where a run stands. Data order and dropout follow from the seed and the step, so they need no state."""

    format_version: int = FORMAT_VERSION
    step: int = 0
    index_step: int = 0  # whose weights made the index
    snapshot_step: int | None = None  # whose weights the worker is embedding with
    evaluated_step: int = 0
    before: dict[str, dict[str, float]] = field(default_factory=dict)
    best_step: int = 0
    best_scores: dict[str, float] = field(default_factory=dict)
    scaler: dict[str, Any] | None = None
    seconds: float = 0.0
    log_bytes: int = 0


class Checkpoints:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._unfinished = workspace.work / "unfinished"

    def find(self, step: int | None = None) -> Path | None:
        """The latest checkpoint, or the latest of a step."""
        return next((path for path in reversed(self._all()) if step in (None, _order(path)[0])), None)

    def state(self, checkpoint: Path) -> State:
        path = checkpoint / TRAINING_FOLDER / _STATE_FILE
        values = read_json(path)
        require_format(str(path), values.get("format_version"), FORMAT_VERSION)
        with reading(path):
            return State(**values)

    def save(self, model: Trainable, state: State, save_optimizer: Callable[[Path], None]) -> Path:
        folder = self.write_model(model)
        (folder / TRAINING_FOLDER).mkdir()
        save_optimizer(folder / TRAINING_FOLDER)
        if state.snapshot_step is not None:
            link(self._workspace.snapshot(state.snapshot_step), folder / TRAINING_FOLDER / "snapshot")
        write_json(folder / TRAINING_FOLDER / _STATE_FILE, asdict(state))
        finish_writing(folder)
        earlier = self.find(state.step)  # the same weights, from before this step's refresh or evaluation
        self._workspace.checkpoints.mkdir(exist_ok=True)
        name = f"step-{state.step}" + (f".{_order(earlier)[1] + 1}" if earlier else "")
        return folder.rename(self._workspace.checkpoints / name)

    def write_model(self, model: Trainable) -> Path:
        """The model in a scratch folder, with links to the run's index if it is a model that has one."""
        folder = self._unfinished
        empty_folder(folder)
        whole = isinstance(model, EMDR2ForOpenQA)
        model.save_pretrained(folder, **{"with_index": False} if whole else {})
        if whole and self._workspace.index.exists():
            link(self._workspace.index, folder / INDEX_FOLDER)
            manifest, encoder = Manifest.load(folder / INDEX_FOLDER), Fingerprint(model.retriever).before_cast
            (folder / INDEX_FOLDER / MANIFEST_FILE).unlink()
            replace(manifest, stale_for=None if manifest.encoder == encoder else encoder).save(folder / INDEX_FOLDER)
        return folder

    def publish(self, source: Path) -> None:
        """Make the output folder itself load as this model."""
        with staged(self._workspace.folder) as staging:
            for entry in source.iterdir():
                if entry.name != TRAINING_FOLDER:
                    link(entry, staging / entry.name)

    def prune(self, keep: int, steps: Iterable[int]) -> None:
        """Keep the latest few, and those of these steps."""
        kept = set(map(self.find, steps))
        for path in self._all()[:-keep]:
            if path not in kept:
                shutil.rmtree(self._unfinished, ignore_errors=True)
                shutil.rmtree(path.rename(self._unfinished))  # so that no part of it is ever taken for a whole

    def _all(self) -> list[Path]:
        paths = self._workspace.checkpoints.glob("step-*")
        return sorted((path for path in paths if re.fullmatch(r"step-\d+(\.\d+)?", path.name)), key=_order)


def saved_model(model: Trainable, folder: Path) -> Trainable:
    """One of the same class, without its index."""
    options = {"index": False} if isinstance(model, EMDR2ForOpenQA) else {}
    saved: Trainable = type(model).from_pretrained(folder, **options)
    return saved


def take_over(model: Trainable, saved: Trainable) -> None:
    """All that a run changes of a model."""
    model.load_state_dict(saved.state_dict())
    if isinstance(saved, EMDR2ForOpenQA):
        model.config.calibration, model.config.choice = saved.config.calibration, saved.config.choice
        model.config.reader.paraphrases = saved.config.reader.paraphrases


def load_weights(model: Trainable, folder: Path) -> None:
    saved = saved_model(model, folder)
    take_over(model, saved)
    model.config.lexical_tokens = saved.config.lexical_tokens  # a run of an earlier release goes on with its own


def _order(path: Path) -> tuple[int, int]:
    step, _, repeat = path.name.removeprefix("step-").partition(".")
    return int(step), int(repeat or 0)
