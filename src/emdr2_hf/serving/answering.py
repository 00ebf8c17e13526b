"""What the routes and the page put their questions to."""

import asyncio
from dataclasses import dataclass
from typing import Any, Protocol

from emdr2_hf.outputs import Answer
from emdr2_hf.serving.batching import Batcher, Job


@dataclass(frozen=True)
class Asked:
    """`client` is the asker's address, for limits on rate. A question that has none is never stored."""

    question: str
    client: str | None
    top_k: int | None = None
    where: dict[str, Any] | None = None


class Answerer(Protocol):
    async def answer(self, asked: Asked) -> Answer: ...


class ModelAnswerer:
    def __init__(self, batcher: Batcher) -> None:
        self._batcher = batcher

    async def answer(self, asked: Asked) -> Answer:
        answer: Answer = await result_of(self._batcher, Job("answer", asked.question, asked.top_k, asked.where))
        return answer


async def result_of(batcher: Batcher, job: Job) -> Any:
    """Cancelling this takes the job out of the queue."""
    return await asyncio.wrap_future(batcher.submit(job))
