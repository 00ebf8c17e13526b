"""The owner's pages."""

import math
from typing import Any

from fastapi import APIRouter
from fastapi.responses import HTMLResponse

from emdr2_hf.data.feedback.records import Review, Waiting
from emdr2_hf.data.limits import require_question_length
from emdr2_hf.errors import InputError
from emdr2_hf.outputs import Answer
from emdr2_hf.readers.reviewed import accepted, reviewed_answer
from emdr2_hf.serving.pages.library import Libraries, Library
from emdr2_hf.serving.pages.site import render
from emdr2_hf.serving.review.desk import Desk
from emdr2_hf.serving.review.learner import Learner
from emdr2_hf.serving.review.proposals import Proposals
from emdr2_hf.serving.review.suggestions import suggestions_in

_AHEAD, _FOUND, _PAGE_ROWS = 2, 8, 100


def view_routes(desk: Desk, proposals: Proposals, libraries: Libraries, learner: Learner) -> APIRouter:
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
        for following in [waiting for waiting in queue if waiting is not item][:_AHEAD]:
            proposals.prepare(following.question)
        return view("queue", queue, item=item, last=desk.last, problem="", **findings)

    @routes.get("/reviewed")
    def reviewed(page: int = 1) -> HTMLResponse:
        reviews, corpus = desk.file.counted_reviews()[::-1], libraries.current().corpus
        shown, paging = _one_page(reviews, page)
        return view("reviewed", rows=[(review, reviewed_answer(review, corpus)) for review, _ in shown], **paging)

    @routes.get("/missing")
    def missing(page: int = 1) -> HTMLResponse:
        reviews = [(review, asked) for review, asked in desk.file.counted_reviews() if review.outcome == "uncovered"]
        shown, paging = _one_page(sorted(reviews, key=lambda row: -row[1]), page)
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
    found = proposals.current().retrieve(search, _FOUND) if search else []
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


def _one_page(rows: list[tuple[Review, int]], page: int) -> tuple[list[tuple[Review, int]], dict[str, int]]:
    pages = max(1, math.ceil(len(rows) / _PAGE_ROWS))
    page = min(max(page, 1), pages)
    return rows[(page - 1) * _PAGE_ROWS : page * _PAGE_ROWS], {"page": page, "pages": pages, "total": len(rows)}
