"""The output folder of a run: who may use it, and where its working files are."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from emdr2_hf._files import CLAIM, claimed, current, read_json, write_json
from emdr2_hf.data.tables import write_tables
from emdr2_hf.errors import InputError
from emdr2_hf.hub.layout import KEYWORDS_FILE, PASSAGES_FILE, SOURCES_FILE
from emdr2_hf.index.corpus import Corpus
from emdr2_hf.index.lexical import Keywords, read_postings, write_postings
from emdr2_hf.training.ranks import Ranks

RESULTS_FILE = "results.json"


class Workspace:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.checkpoints, self.log = folder / "checkpoints", folder / "log.jsonl"
        self.work = folder / ".work"
        self.index, self.passages = self.work / "index", self.work / PASSAGES_FILE
        self.generated = folder / "generated-questions.jsonl"
        self._keywords = self.work / KEYWORDS_FILE
        self._identity, self._lock = folder / "run.json", folder / CLAIM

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
