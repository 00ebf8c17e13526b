"""One thread that works for all of a server's requests, and takes those that wait as a batch."""

import json
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from emdr2_hf.errors import InputError, RefusedError
from emdr2_hf.modeling.confidence import declines_only_at_its_top_k
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.outputs import Passage
from emdr2_hf.persistence.indexes import require_index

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

    def __init__(self, current: Callable[[], EMDR2ForOpenQA]) -> None:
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
                _settle(self.current(), jobs)

    def _take(self) -> list[Job]:
        """The oldest job, and the next of its kind."""
        with self._changed:
            live = [job for job in self._waiting if not job.result.cancelled()]
            taken = [job for job in live if (job.kind, not job.ranked) == (live[0].kind, not live[0].ranked)][:AT_ONCE]
            self._waiting = [job for job in live if job not in taken]
        return [job for job in taken if job.result.set_running_or_notify_cancel()]


def _settle(model: EMDR2ForOpenQA, jobs: list[Job]) -> None:
    try:
        results = _results(model, jobs)
    except Exception as error:
        # One bad question must not fail the others. A reader's server that is down is not asked again for each.
        alone = len(jobs) > 1 and not isinstance(error, ConnectionError)
        for job in jobs:
            _settle(model, [job]) if alone else job.result.set_exception(error)
    else:
        for job, result in zip(jobs, results, strict=True):
            job.result.set_result(result)


def _results(model: EMDR2ForOpenQA, jobs: list[Job]) -> list[Any]:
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
            return model.answer(questions, top_k, passages=[job.ranked for job in jobs])
        call = model.answer if task == "answer" else model.retrieve
        return list(call(questions, top_k, where=where))
    except RefusedError:
        raise
    except InputError as error:
        raise FieldError("question", error) from None
