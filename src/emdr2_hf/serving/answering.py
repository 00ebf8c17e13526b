"""What the routes and the page put their questions to."""

import asyncio
from dataclasses import dataclass, replace
from typing import Any, Protocol

from emdr2_hf.outputs import Answer, Passage
from emdr2_hf.serving.batching import Batcher, Job
from emdr2_hf.serving.memory import Memory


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
