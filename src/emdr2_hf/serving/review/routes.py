"""The app of the review page: the owner's views, and the routes that change the feedback file or the model."""

import tempfile
from pathlib import Path, PurePath
from typing import Any

from fastapi import APIRouter, FastAPI, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import HTMLResponse, JSONResponse
from pydantic import BaseModel

from emdr2_hf.core.errors import InputError
from emdr2_hf.core.outputs import Answer, Passage
from emdr2_hf.core.words import counted
from emdr2_hf.data.feedback import FeedbackFile, Review, Waiting
from emdr2_hf.data.text_files import require_question_length
from emdr2_hf.readers.reviewed import accepted, digest_of, reviewed_answer, selected, uncovered
from emdr2_hf.serving.pages.library import Libraries, Library, one_page
from emdr2_hf.serving.pages.site import new_site, render
from emdr2_hf.serving.review.desk import Desk, Learner, Proposals, listed_marks, suggestions_in
from emdr2_hf.serving.routes import QuestionText

_CHANGED = "The model or the documents have changed meanwhile. Reload the page."
_QUESTIONS_AHEAD = 2  # whose proposals are worked out while the owner reads
_SEARCH_HITS = 8
_PAGE_ROWS = 100


def review_app(file: FeedbackFile, proposals: Proposals, learner: Learner) -> FastAPI:
    libraries = Libraries(proposals.current)
    desk = Desk(file)
    app = new_site(libraries)
    app.include_router(_view_routes(desk, proposals, libraries, learner), include_in_schema=False)
    app.include_router(_deciding_routes(desk, proposals, libraries), include_in_schema=False)
    app.include_router(_list_routes(desk), include_in_schema=False)
    app.add_api_route("/learn", learner.learn, methods=["POST"], include_in_schema=False)
    app.add_api_route("/bring-back", learner.bring_back, methods=["POST"], include_in_schema=False)
    app.add_exception_handler(InputError, _explained)
    app.add_exception_handler(OSError, _explained)
    return app


def _explained(_: Request, error: Exception) -> JSONResponse:
    """The owner may see a message as it is."""
    return JSONResponse({"detail": str(error)}, 409 if isinstance(error, InputError) else 503)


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


def _deciding_routes(desk: Desk, proposals: Proposals, libraries: Libraries) -> APIRouter:
    """Each checks that what the owner saw still holds."""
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


def _list_routes(desk: Desk) -> APIRouter:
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


def _view_routes(desk: Desk, proposals: Proposals, libraries: Libraries, learner: Learner) -> APIRouter:
    routes = APIRouter()

    def view(name: str, queue: list[Waiting] | None = None, /, **values: Any) -> HTMLResponse:
        queue = desk.queue() if queue is None else queue
        return render(f"{name}.html", libraries.current(), view=name, queue=queue, **values)

    @routes.get("/")
    def in_focus(q: str = "", search: str = "") -> HTMLResponse:
        queue = desk.queue()
        item = desk.in_focus(queue, q.strip())
        if item is None:
            return view("queue", queue, item=None, last=desk.last)
        try:
            findings = _findings(item, search.strip(), proposals, libraries.current())
        except (InputError, ConnectionError) as error:
            return view("queue", queue, item=item, last=desk.last, problem=str(error))
        for following in [waiting for waiting in queue if waiting is not item][:_QUESTIONS_AHEAD]:
            proposals.prepare(following.question)
        return view("queue", queue, item=item, last=desk.last, problem="", **findings)

    @routes.get("/reviewed")
    def reviewed(page: int = 1) -> HTMLResponse:
        corpus = libraries.current().corpus
        shown, paging = _paged(desk.file.counted_reviews()[::-1], page)
        return view("reviewed", rows=[(review, reviewed_answer(review, corpus)) for review, _ in shown], **paging)

    @routes.get("/missing")
    def missing(page: int = 1) -> HTMLResponse:
        reviews = [(review, asked) for review, asked in desk.file.counted_reviews() if review.outcome == "uncovered"]
        shown, paging = _paged(sorted(reviews, key=lambda row: -row[1]), page)
        return view("missing", rows=shown, **paging)

    @routes.get("/add")
    def add() -> HTMLResponse:
        return view("add")

    @routes.get("/learn")
    def learn() -> HTMLResponse:
        return view("learn", learner=learner, reviews=len(desk.file.reviews()))

    return routes


def _findings(item: Waiting, search: str, proposals: Proposals, library: Library) -> dict[str, Any]:
    """All that helps to decide on a question."""
    require_question_length("The question", item.question)
    proposal = proposals.of(item.question)
    found = proposals.current().retrieve(search, _SEARCH_HITS) if search else []
    return {
        "proposal": proposal,
        "can_accept": _can_accept(item.question, proposal.answer),
        "suggestions": suggestions_in(item.marks, library, proposal.answer, found),
        "standing": reviewed_answer(item.review, library.corpus) if item.review else None,
        "search": search,
        "found": found,
    }


def _can_accept(question: str, answer: Answer) -> bool:
    try:
        accepted(question, answer)
    except InputError:
        return False
    return True


def _paged(rows: list[tuple[Review, int]], page: int) -> tuple[list[tuple[Review, int]], dict[str, int]]:
    """The rows to show, and what a template needs for its links to the other pages."""
    shown, page, pages = one_page(rows, page, _PAGE_ROWS)
    return shown, {"page": page, "pages": pages, "total": len(rows)}
