"""The routes that change the feedback file. Each checks that what the owner saw still holds."""

import tempfile
from pathlib import Path, PurePath

from fastapi import APIRouter, Request
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel

from emdr2_hf._words import counted
from emdr2_hf.data.feedback.lists import listed_marks
from emdr2_hf.data.feedback.records import Review
from emdr2_hf.errors import InputError
from emdr2_hf.outputs import Passage
from emdr2_hf.readers.reviewed import accepted, digest_of, selected, uncovered
from emdr2_hf.serving.pages.library import Libraries
from emdr2_hf.serving.review.desk import Desk
from emdr2_hf.serving.review.proposals import Proposals
from emdr2_hf.serving.schemas import QuestionText

_CHANGED = "The model or the documents have changed meanwhile. Reload the page."


class _About(BaseModel):
    question: QuestionText


class _Seen(BaseModel):
    passage_id: str
    seen: str


class _Acceptance(_About):
    answer: str


class _Selection(_About, _Seen):
    start: int
    end: int


class _Uncovered(_About):
    passages: list[_Seen]


def deciding_routes(desk: Desk, proposals: Proposals, libraries: Libraries) -> APIRouter:
    routes = APIRouter()

    @routes.post("/accept")
    def accept(body: _Acceptance) -> None:
        answer = proposals.of(body.question).answer
        if answer.text != body.answer:
            raise InputError(_CHANGED)
        desk.decide(accepted(body.question, answer))

    @routes.post("/keep")
    def keep(body: _Acceptance) -> None:
        review = desk.file.review_of(body.question)
        if review is None or review.answer != body.answer:
            raise InputError(_CHANGED)
        desk.decide(review)

    @routes.post("/select")
    def select(body: _Selection) -> None:
        desk.decide(selected(body.question, _unchanged(body, libraries), body.start, body.end))

    @routes.post("/uncovered")
    def not_covered(body: _Uncovered) -> None:
        desk.decide(uncovered(body.question, [_unchanged(seen, libraries) for seen in body.passages]))

    @routes.post("/dismiss")
    def dismiss(body: _About) -> None:
        desk.decide(Review(question=body.question, outcome="dismissed"))

    @routes.post("/skip")
    def skip(body: _About) -> None:
        desk.skip(body.question)

    @routes.post("/undo")
    def undo() -> dict[str, str]:
        return {"question": desk.undo()}

    return routes


def list_routes(desk: Desk) -> APIRouter:
    routes = APIRouter()

    @routes.post("/list")
    async def load_list(request: Request, name: str) -> dict[str, str]:
        """The body is the file of that name."""
        return {"message": await run_in_threadpool(_load_list, desk, name, await request.body())}

    return routes


def _unchanged(seen: _Seen, libraries: Libraries) -> Passage:
    passage = libraries.current().passage(seen.passage_id)
    if passage is None or digest_of(passage) != seen.seen:
        raise InputError(_CHANGED)
    return passage


def _load_list(desk: Desk, name: str, content: bytes) -> str:
    with tempfile.TemporaryDirectory(prefix="emdr2-") as folder:
        # Any other file is judged by its content, so the name that was sent never becomes a path.
        path = Path(folder, "list.txt" if PurePath(name).suffix.lower() == ".txt" else "list")
        path.write_bytes(content)
        try:
            marks = listed_marks(path)
        except InputError as error:
            raise InputError(str(error).replace(str(path), name)) from None
    waited = len(desk.file.waiting())
    desk.file.add(marks)
    new = len(desk.file.waiting()) - waited
    message = f"Added {counted(new, 'question')} to the queue."
    if new < len(marks):
        message += f" {counted(len(marks) - new, 'other')} had been listed, marked or reviewed before."
    return message
