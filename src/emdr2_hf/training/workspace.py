"""The output folder of a run: who may use it, its working files, and its checkpoints."""

import json
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from emdr2_hf.core.errors import InputError
from emdr2_hf.data.tables.arrow import write_tables
from emdr2_hf.index.bm25 import Keywords, read_postings, write_postings
from emdr2_hf.index.corpus import Corpus
from emdr2_hf.index.store import Manifest
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.modeling.parts import Fingerprint
from emdr2_hf.modeling.retriever import EMDR2Retriever
from emdr2_hf.storage.files import (
    CLAIM,
    claimed,
    empty_folder,
    finish_writing,
    link,
    read_json,
    reading,
    require_format,
    write_json,
)
from emdr2_hf.storage.folders import (
    INDEX_FOLDER,
    KEYWORDS_FILE,
    MANIFEST_FILE,
    PASSAGES_FILE,
    SOURCES_FILE,
    SavedFolder,
    current,
)
from emdr2_hf.training.ranks import Ranks

RESULTS_FILE = "results.json"
Trainable = EMDR2ForOpenQA | EMDR2Retriever


class Workspace:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.checkpoints = folder / "checkpoints"
        self.log = folder / "log.jsonl"
        self.work = folder / ".work"
        self.index = self.work / "index"
        self.passages = self.work / PASSAGES_FILE
        self.generated = folder / "generated-questions.jsonl"
        self._keywords = self.work / KEYWORDS_FILE
        self._identity = folder / "run.json"
        self._lock = folder / CLAIM

    @contextmanager
    def claimed(self, ranks: Ranks) -> Iterator[None]:
        """Keep other runs out. A folder that holds anything but a run of ours is refused."""
        with ExitStack() as stack:
            ranks.on_main(lambda: stack.enter_context(self._claim()))
            if not self._lock.exists():
                raise InputError(f"{self.folder} must be on a file system that all the machines share.")
            yield

    def share_corpus(self, ranks: Ranks, make: Callable[[], Corpus], kinds: list[Keywords]) -> Corpus:
        """The first process's corpus and its keywords, memory-mapped by all."""

        def write() -> None:
            corpus = make()
            if self._identity.exists() and self.passages.exists():
                with suppress(OSError, pa.ArrowException):  # a kill may have cut it short
                    held = Corpus.open(self.work)
                    corpus = held if held.was_read_otherwise(corpus.table) else corpus
            self.work.mkdir(exist_ok=True)
            self.passages.unlink(missing_ok=True)  # checkpoints may hold links to it
            write_tables(self.passages, [corpus.table], corpus.table.schema)
            (self.work / SOURCES_FILE).unlink(missing_ok=True)
            corpus.sources.save_paths(self.work / SOURCES_FILE, corpus.digest)
            self._keywords.unlink(missing_ok=True)
            if kinds:
                write_postings(self._keywords, corpus.digest, corpus.with_keywords(kinds).postings)

        ranks.on_main(write)
        shared = Corpus.open(self.work)
        shared.postings = read_postings(self._keywords, shared.digest)
        return shared

    def continues(self, identity: dict[str, Any]) -> bool:
        """Whether the folder holds that very run. Another one is refused, unless it has no step to lose."""
        identity = json.loads(json.dumps(identity))
        saved = read_json(self._identity) if self._identity.exists() else {}
        changed = [name for name, value in saved.items() if identity.get(name, value) != value]
        if changed and self.has_trained():
            raise InputError(
                f"{self.folder} holds another run, which differs in: {', '.join(changed)}. "
                "Repeat its command to resume it, or choose another --output-dir."
            )
        return bool(saved) and not changed

    def has_trained(self) -> bool:
        return bool(self.results()) or any(not c.name.startswith("step-0") for c in self.checkpoints.glob("step-*"))

    def has_trained_without_holdout(self) -> bool:
        saved = read_json(self._identity) if self._identity.exists() and self.has_trained() else {}
        return saved.get("holdout") == 0 and not saved.get("only calibrates")

    def begin(self, identity: dict[str, Any]) -> None:
        shutil.rmtree(self.checkpoints, ignore_errors=True)
        self.work.mkdir(exist_ok=True)
        write_json(self.work / "run.json", identity)
        (self.work / "run.json").replace(self._identity)

    def results(self) -> dict[str, Any] | None:
        """Those of the run, if it has finished."""
        path = current(self.folder, RESULTS_FILE)
        return read_json(path) if path.exists() else None

    def snapshot(self, step: int) -> Path:
        return self.work / f"snapshot-{step}"

    def only_shards(self, name: str) -> Path:
        """The folder for one job's vectors. Those of other jobs go."""
        folder = self.work / f"shards-{name}"
        for other in set(self.work.glob("shards-*")) - {folder}:
            shutil.rmtree(other)
        folder.mkdir(exist_ok=True)
        return folder

    def tidy(self) -> None:
        for folder in (self.checkpoints, self.work):
            shutil.rmtree(folder, ignore_errors=True)

    @contextmanager
    def _claim(self) -> Iterator[None]:
        with claimed(self.folder):
            if not self._identity.exists() and set(self.folder.iterdir()) - {self.work, self._lock, self.generated}:
                raise InputError(
                    f"{self.folder} is not empty. Choose another --output-dir, so that nothing is overwritten."
                )
            try:
                yield
            finally:
                if self.results() or not self._identity.exists():
                    self.tidy()


# Checkpoints. Each is a saved model with a `training` folder, and appears by one rename once it is complete.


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
            manifest = Manifest.load(folder / INDEX_FOLDER)
            encoder = Fingerprint(model.retriever).before_cast
            (folder / INDEX_FOLDER / MANIFEST_FILE).unlink()
            replace(manifest, stale_for=None if manifest.encoder == encoder else encoder).save(folder / INDEX_FOLDER)
        return folder

    def publish(self, source: Path) -> None:
        """Make the output folder itself load as this model."""
        with SavedFolder(self._workspace.folder).commit() as draft:
            for entry in source.iterdir():
                if entry.name != TRAINING_FOLDER:
                    link(entry, draft.path / entry.name)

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
        model.config.calibration = saved.config.calibration
        model.config.choice = saved.config.choice
        model.config.reader.paraphrases = saved.config.reader.paraphrases


def load_weights(model: Trainable, folder: Path) -> None:
    saved = saved_model(model, folder)
    take_over(model, saved)
    model.config.lexical_tokens = saved.config.lexical_tokens  # a run of an earlier release goes on with its own


def _order(path: Path) -> tuple[int, int]:
    step, _, repeat = path.name.removeprefix("step-").partition(".")
    return int(step), int(repeat or 0)
