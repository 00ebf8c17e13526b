"""A server's use of its feedback file: taking marks, noting declines, and giving reviewed answers."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from fastapi import APIRouter, HTTPException, Request

from emdr2_hf.core.errors import InputError
from emdr2_hf.core.outputs import Answer, Passage
from emdr2_hf.data.feedback import FeedbackFile, FullError, Mark, Review
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.modeling.parts import require_index
from emdr2_hf.readers.reviewed import in_the_light_of, reviewed_answer
from emdr2_hf.serving.answering import Answerer, Asked
from emdr2_hf.serving.routes import Feedback, Status, client_of

EACH_A_MINUTE = 60  # marks from one client, and as many declines
_ALL_A_MINUTE = 600
_WINDOW_SECONDS = 60
_NOTING_SECONDS = 2  # the longest that a decline waits for its note
_FAILURES: dict[int | str, dict[str, Any]] = {
    429: {"description": "Too many marks in a minute"},
    503: {"description": "The feedback file cannot be written"},
    507: {"description": "The feedback file is full"},
}
_logger = logging.getLogger(__name__)


class Rate:
    """So many turns in any minute, for `each` client and `overall`. It is for one thread."""

    def __init__(self, each: int, overall: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._each = each
        self._overall = overall
        self._clock = clock
        self._turns: deque[tuple[float, str]] = deque()

    def take_turn(self, client: str) -> int:
        """Returns 0 if the client may go ahead, and otherwise the seconds until it may."""
        now = self._clock()
        while self._turns and self._turns[0][0] <= now - _WINDOW_SECONDS:
            self._turns.popleft()
        own = [moment for moment, other in self._turns if other == client]
        if len(own) < self._each and len(self._turns) < self._overall:
            self._turns.append((now, client))
            return 0
        oldest = own[0] if len(own) >= self._each else self._turns[0][0]
        return max(1, math.ceil(oldest + _WINDOW_SECONDS - now))


class MarkWriter:
    """Writes one at a time and off the event loop, so that a slow disk holds up one thread."""

    def __init__(self, file: FeedbackFile) -> None:
        self.file = file
        self._turn = asyncio.Lock()

    async def add(self, mark: Mark) -> None:
        async with self._turn:
            await asyncio.to_thread(self.file.add, [mark])


class WithFeedback:
    """An `Answerer` that puts the owner's reviews before another's answers, and notes what is declined.

    Trouble with the file is logged, and fails no answer.
    """

    def __init__(self, inner: Answerer, writer: MarkWriter, current: Callable[[], EMDR2ForOpenQA]) -> None:
        self._inner = inner
        self._writer = writer
        self._current = current
        self._rate = Rate(EACH_A_MINUTE, _ALL_A_MINUTE)
        self._notes: set[asyncio.Task[None]] = set()  # the event loop itself would not keep them alive

    async def answer(self, asked: Asked) -> Answer:
        review = await asyncio.to_thread(self._review_of, asked.question)
        reviewed = await asyncio.to_thread(self._reviewed_answer, review, asked) if review else None
        if reviewed:
            return reviewed
        answer = in_the_light_of(review, await self._inner.answer(asked))
        if answer.text is None and asked.client and not self._rate.take_turn(asked.client):
            note = asyncio.create_task(self._note_decline(asked.question))
            self._notes.add(note)
            note.add_done_callback(self._notes.discard)
            await asyncio.wait([note], timeout=_NOTING_SECONDS)
        return answer

    async def sections(self, asked: Asked) -> list[Passage]:
        """None for a question that has been reviewed, whose answer should wait for nothing."""
        review = await asyncio.to_thread(self._review_of, asked.question)
        return [] if review else await self._inner.sections(asked)

    def _review_of(self, question: str) -> Review | None:
        try:
            return self._writer.file.review_of(question)
        except (InputError, OSError) as error:
            _logger.warning("The reviews cannot be read, so the model answers: %s", error)
            return None

    def _reviewed_answer(self, review: Review, asked: Asked) -> Answer | None:
        with suppress(InputError):  # a bad filter, which the inner answerer reports
            return reviewed_answer(review, require_index(self._current()).corpus, asked.where)
        return None

    async def _note_decline(self, question: str) -> None:
        try:
            await self._writer.add(Mark(question, "declined"))
        except (InputError, OSError) as error:
            _logger.warning("A declined question was not noted: %s", error)


def feedback_routes(writer: MarkWriter) -> APIRouter:
    routes = APIRouter()
    rate = Rate(EACH_A_MINUTE, _ALL_A_MINUTE)

    @routes.post("/feedback", responses=_FAILURES)
    async def feedback(body: Feedback, request: Request) -> Status:
        """Say whether an answer was right. The reply comes once that is on disk."""
        seconds = rate.take_turn(client_of(request))
        if seconds:
            raise HTTPException(429, "There is too much feedback at the moment.", {"Retry-After": str(seconds)})
        try:
            await writer.add(Mark(body.question, body.verdict, body.answer, body.words, body.passage_id))
        except FullError as error:
            raise HTTPException(507, str(error)) from None
        except (InputError, OSError) as error:
            _logger.warning("A mark was not stored: %s", error)  # which names a path, and so is not for the asker
            raise HTTPException(503, "The server cannot write to its feedback file.") from None
        return Status(status="stored")

    return routes
