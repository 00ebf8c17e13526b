"""Answering a server's requests: from memory, or else in batches on one thread.

The routes and the page ask an `Answerer`. A `ModelAnswerer` makes a `Job` of each question, for the `Batcher`.
"""

import asyncio
import json
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from emdr2_hf.core.errors import InputError, RefusedError
from emdr2_hf.core.outputs import Answer, Passage
from emdr2_hf.modeling.answering import declines_only_at_its_top_k
from emdr2_hf.modeling.configuration import settings_of
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.modeling.parts import require_index
from emdr2_hf.readers.base import Reader
from emdr2_hf.storage.digests import first_weights, value_digest

QUEUE_LENGTH = 64  # requests
BATCH_SIZE = 16
_GATHERING_SECONDS = 0.005  # for requests that were sent together to arrive
_RESULTS_KEPT = 1000


class BusyError(Exception):
    """The queue is full."""


class FieldError(InputError):
    """Bad input, with the `field` of the request that holds it."""

    def __init__(self, name: str, cause: object) -> None:
        super().__init__(str(cause))
        self.field = name


@dataclass(frozen=True)
class Asked:
    """`client` is the asker's address, for limits on rate. A question that has none is never stored."""

    question: str
    client: str | None
    top_k: int | None = None
    where: dict[str, Any] | None = None


class Answerer(Protocol):
    async def answer(self, asked: Asked) -> Answer: ...

    async def sections(self, asked: Asked) -> list[Passage]:
        """The passages that it would read for an answer."""


@dataclass(frozen=True, eq=False)
class Job:
    """`task` is "answer" or "retrieve". One whose `result` is cancelled while it waits is never worked on.

    `ranked` has the passages that the model has retrieved for it, if they are known already.
    """

    task: str
    question: str
    top_k: int | None = None
    where: dict[str, Any] | None = None
    ranked: list[Passage] | None = None
    result: Future[Any] = field(default_factory=Future)

    @property
    def kind(self) -> str:
        """All that it asks for, but the question."""
        return json.dumps([self.task, self.top_k, self.where], sort_keys=True)

    def can_share_a_call_with(self, other: "Job") -> bool:
        return self.kind == other.kind and bool(self.ranked) == bool(other.ranked)


class Batcher:
    """Works for all of a server's requests on one thread, and takes those that wait as a batch.

    `current` gives the model for each batch, so that it can be replaced between two.
    """

    def __init__(self, current: Callable[[], EMDR2ForOpenQA], reader: Reader | None = None) -> None:
        self.current = current
        self._reader = reader
        self._waiting: list[Job] = []
        self._closed = False
        self._changed = threading.Condition()

    def submit(self, job: Job) -> Future[Any]:
        with self._changed:
            self._waiting = [other for other in self._waiting if not other.result.cancelled()]
            if len(self._waiting) >= QUEUE_LENGTH:
                raise BusyError(f"{QUEUE_LENGTH} requests are waiting already. Try again shortly.")
            self._waiting.append(job)
            self._changed.notify()
        return job.result

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()

    def work(self) -> None:
        """Until it is closed."""
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._closed)
                if self._closed:
                    return
            time.sleep(_GATHERING_SECONDS)
            jobs = self._take()
            if jobs:
                _settle(self.current(), self._reader, jobs)

    def _take(self) -> list[Job]:
        """The oldest job, and the next that can share its call."""
        with self._changed:
            live = [job for job in self._waiting if not job.result.cancelled()]
            taken = [job for job in live if job.can_share_a_call_with(live[0])][:BATCH_SIZE]
            self._waiting = [job for job in live if job not in taken]
        return [job for job in taken if job.result.set_running_or_notify_cancel()]


def _settle(model: EMDR2ForOpenQA, reader: Reader | None, jobs: list[Job]) -> None:
    try:
        results = _call_model(model, reader, jobs)
    except Exception as error:
        # One bad question must not fail the others. A reader's server that is down is not asked again for each.
        try_each_alone = len(jobs) > 1 and not isinstance(error, ConnectionError)
        for job in jobs:
            if try_each_alone:
                _settle(model, reader, [job])
            else:
                job.result.set_exception(error)
    else:
        for job, result in zip(jobs, results, strict=True):
            job.result.set_result(result)


def _call_model(model: EMDR2ForOpenQA, reader: Reader | None, jobs: list[Job]) -> list[Any]:
    first = jobs[0]
    _check_top_k(model, first)
    _check_where(model, first)
    questions = [job.question for job in jobs]
    where = first.where or None
    try:
        if first.ranked:
            return model.answer(questions, first.top_k, passages=[job.ranked for job in jobs], reader=reader)
        if first.task == "answer":
            return model.answer(questions, first.top_k, where=where, reader=reader)
        return list(model.retrieve(questions, first.top_k, where=where))
    except RefusedError:
        raise
    except InputError as error:
        raise FieldError("question", error) from None


def _check_top_k(model: EMDR2ForOpenQA, job: Job) -> None:
    own = model.config.top_k
    if job.task == "answer" and declines_only_at_its_top_k(model.config) and job.top_k not in (None, own):
        raise FieldError("top_k", f"This model declines by a confidence that holds only for top_k {own}.")


def _check_where(model: EMDR2ForOpenQA, job: Job) -> None:
    if not job.where:
        return
    try:
        matching = require_index(model).corpus.matching(job.where)
    except InputError as error:
        raise FieldError("where", error) from None
    if job.task == "answer" and not len(matching):
        raise FieldError("where", f"No passage matches {job.where!r:.200}.")


class _Results:
    """The latest results of one version of the model. A question is known only by a digest."""

    def __init__(self) -> None:
        self._kept = OrderedDict[str, Any]()

    def known(self, job: Job) -> Any:
        """The result of such a job, or None."""
        key = _key_of(job)
        if key in self._kept:
            self._kept.move_to_end(key)
        return self._kept.get(key)

    async def of(self, job: Job, work: Callable[[Job], Awaitable[Any]]) -> Any:
        result = self.known(job)
        if result is None:
            result = await work(job)
            self._kept[_key_of(job)] = result
            if len(self._kept) > _RESULTS_KEPT:
                self._kept.popitem(last=False)
        return result


class _Memory:
    """Keeps results until the model changes. It is used on the event loop alone."""

    def __init__(self, current: Callable[[], EMDR2ForOpenQA]) -> None:
        self._current = current
        self._version: list[Any] = []
        self._results = _Results()

    def results(self) -> _Results:
        """Those of the model as it is now."""
        version = _version_of(self._current())
        if version != self._version:
            self._version = version
            self._results = _Results()
        return self._results


def _key_of(job: Job) -> str:
    return value_digest([job.kind, job.question])


def _version_of(model: EMDR2ForOpenQA) -> list[Any]:
    """A model that was given as an object may be edited or trained while it is served."""
    settings = value_digest(
        [settings_of(model.config), model.config.calibration, model.generation_config.to_json_string()]
    )
    return [weakref.ref(model), model.index and weakref.ref(model.index), settings, first_weights(model)]


class ModelAnswerer:
    """The model's results, from memory where it has given them before."""

    def __init__(self, batcher: Batcher) -> None:
        self._batcher = batcher
        self._memory = _Memory(batcher.current)

    async def sections(self, asked: Asked) -> list[Passage]:
        passages: list[Passage] = await self._memory.results().of(_job("retrieve", asked), self._work)
        return passages

    async def answer(self, asked: Asked) -> Answer:
        """A question whose passages have just been shown is not ranked again."""
        results = self._memory.results()
        job = replace(_job("answer", asked), ranked=results.known(_job("retrieve", asked)))
        answer: Answer = await results.of(job, self._work)
        return answer

    async def _work(self, job: Job) -> Any:
        """Cancelling this takes the job out of the queue."""
        return await asyncio.wrap_future(self._batcher.submit(job))


def _job(task: str, asked: Asked) -> Job:
    return Job(task, asked.question, asked.top_k, asked.where)
