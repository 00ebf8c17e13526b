"""Answering a server's requests: from memory, or in batches on one thread."""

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

# One thread that works for all of a server's requests, and takes those that wait as a batch.


WAITING, AT_ONCE = 64, 16  # requests
_GATHERING_SECONDS = 0.005  # for requests that were sent together to arrive


class BusyError(Exception):
    """The queue is full."""


class FieldError(InputError):
    def __init__(self, name: str, cause: object) -> None:
        super().__init__(str(cause))
        self.field = name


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
        """Jobs of one kind can share a call."""
        return json.dumps([self.task, self.top_k, self.where], sort_keys=True)


class Batcher:
    """`current` gives the model for each batch, so that it can be replaced between two."""

    def __init__(self, current: Callable[[], EMDR2ForOpenQA], reader: Reader | None = None) -> None:
        self._reader = reader
        self.current, self._waiting, self._closed = current, list[Job](), False
        self._changed = threading.Condition()

    def submit(self, job: Job) -> Future[Any]:
        with self._changed:
            self._waiting = [other for other in self._waiting if not other.result.cancelled()]
            if len(self._waiting) >= WAITING:
                raise BusyError(f"{WAITING} requests are waiting already. Try again shortly.")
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
            if jobs := self._take():
                _settle(self.current(), self._reader, jobs)

    def _take(self) -> list[Job]:
        """The oldest job, and the next of its kind."""
        with self._changed:
            live = [job for job in self._waiting if not job.result.cancelled()]
            taken = [job for job in live if (job.kind, not job.ranked) == (live[0].kind, not live[0].ranked)][:AT_ONCE]
            self._waiting = [job for job in live if job not in taken]
        return [job for job in taken if job.result.set_running_or_notify_cancel()]


def _settle(model: EMDR2ForOpenQA, reader: Reader | None, jobs: list[Job]) -> None:
    try:
        results = _results(model, reader, jobs)
    except Exception as error:
        # One bad question must not fail the others. A reader's server that is down is not asked again for each.
        alone = len(jobs) > 1 and not isinstance(error, ConnectionError)
        for job in jobs:
            _settle(model, reader, [job]) if alone else job.result.set_exception(error)
    else:
        for job, result in zip(jobs, results, strict=True):
            job.result.set_result(result)


def _results(model: EMDR2ForOpenQA, reader: Reader | None, jobs: list[Job]) -> list[Any]:
    task, top_k, where, config = jobs[0].task, jobs[0].top_k, jobs[0].where or None, model.config
    if task == "answer" and declines_only_at_its_top_k(config) and top_k not in (None, config.top_k):
        raise FieldError("top_k", f"This model declines by a confidence that holds only for top_k {config.top_k}.")
    try:
        if where and not len(require_index(model).corpus.matching(where)) and task == "answer":
            raise InputError(f"No passage matches {where!r:.200}.")
    except InputError as error:
        raise FieldError("where", error) from None
    try:
        questions = [job.question for job in jobs]
        if jobs[0].ranked:
            return model.answer(questions, top_k, passages=[job.ranked for job in jobs], reader=reader)
        if task == "answer":
            return model.answer(questions, top_k, where=where, reader=reader)
        return list(model.retrieve(questions, top_k, where=where))
    except RefusedError:
        raise
    except InputError as error:
        raise FieldError("question", error) from None


# Results that a server has given, kept in memory until the model changes.


_RESULTS_KEPT = 1000


class Results:
    """The latest results of one version of the model. A question is known only by a digest."""

    def __init__(self) -> None:
        self._kept = OrderedDict[str, Any]()

    def known(self, job: Job) -> Any:
        """The result of such a job, or None."""
        if _key(job) in self._kept:
            self._kept.move_to_end(_key(job))
        return self._kept.get(_key(job))

    async def of(self, job: Job, work: Callable[[Job], Awaitable[Any]]) -> Any:
        result = self.known(job)
        if result is None:
            result = self._kept[_key(job)] = await work(job)
            if len(self._kept) > _RESULTS_KEPT:
                self._kept.popitem(last=False)
        return result


class Memory:
    """It is used on the event loop alone."""

    def __init__(self, current: Callable[[], EMDR2ForOpenQA]) -> None:
        self._current = current
        self._version: list[Any] = []
        self._results = Results()

    def results(self) -> Results:
        """Those of the model as it is now."""
        version = _version_of(self._current())
        if version != self._version:
            self._version, self._results = version, Results()
        return self._results


def _key(job: Job) -> str:
    return value_digest([job.kind, job.question])


def _version_of(model: EMDR2ForOpenQA) -> list[Any]:
    """A model that was given as an object may be edited or trained while it is served."""
    settings = value_digest(
        [settings_of(model.config), model.config.calibration, model.generation_config.to_json_string()]
    )
    return [weakref.ref(model), model.index and weakref.ref(model.index), settings, first_weights(model)]


# What the routes and the page put their questions to.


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


class ModelAnswerer:
    """The model's results, from memory where it has given them before."""

    def __init__(self, batcher: Batcher) -> None:
        self._batcher, self._memory = batcher, Memory(batcher.current)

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
