"""The app that askers use: the JSON routes, the page on which they ask, and their feedback."""

from fastapi import APIRouter, FastAPI, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import HTMLResponse
from pydantic import BaseModel

from emdr2_hf.core.outputs import Answer
from emdr2_hf.data.feedback import FeedbackFile
from emdr2_hf.data.text_files import QUESTION_CHARACTERS
from emdr2_hf.serving.answering import Answerer, Asked, Batcher, ModelAnswerer
from emdr2_hf.serving.feedback import MarkWriter, WithFeedback, feedback_routes
from emdr2_hf.serving.guard import is_from_our_page
from emdr2_hf.serving.pages.library import Libraries
from emdr2_hf.serving.pages.site import new_site, render
from emdr2_hf.serving.routes import client_of, for_client, json_routes

_MOST_PASSAGES = 100
# By status. The page's script has them too, since a server that is down cannot send one.
_PROBLEMS = {
    "401": "The server did not accept your key. Reload the page to enter it again.",
    "413": f"This question is too long. Shorten it to at most {QUESTION_CHARACTERS:,} characters.",
    "422": "This question could not be read. Try it in other words.",
    "502": "The service that writes the answers is not responding. Try again later.",
    "503": "The server is busy with other questions. Try again in a moment.",
    "down": "The server cannot be reached. It may be down, or you may be offline.",
    "other": "The server could not answer this question. Try again, or tell whoever runs it.",
}


def asking_app(batcher: Batcher, file: FeedbackFile | None) -> FastAPI:
    libraries = Libraries(batcher.current)
    app = new_site(libraries)
    model = ModelAnswerer(batcher)
    answerer: Answerer = model
    if file is not None:
        writer = MarkWriter(file)
        answerer = WithFeedback(model, writer, batcher.current)
        app.include_router(feedback_routes(writer))
    most_passages = max(_MOST_PASSAGES, batcher.current().config.top_k)
    app.include_router(json_routes(answerer, model, most_passages))
    app.include_router(_page_routes(answerer, libraries, takes_feedback=file is not None))
    return app


class _Typed(BaseModel):
    question: str


def _page_routes(answerer: Answerer, libraries: Libraries, takes_feedback: bool) -> APIRouter:
    routes = APIRouter(include_in_schema=False)

    async def answer_to(question: str, request: Request, client: str | None) -> Answer:
        asked = Asked(_checked(question), client)
        return await for_client(request, answerer.answer(asked))

    async def respond(template: str, question: str, answer: Answer | None, status: int = 200) -> HTMLResponse:
        problem = "" if status == 200 else _PROBLEMS.get(str(status), _PROBLEMS["other"])
        values = {"question": question, "answer": answer, "problem": problem, "problems": _PROBLEMS}
        return await run_in_threadpool(
            render, template, libraries.current(), status, takes_feedback=takes_feedback, **values
        )

    @routes.get("/")
    async def page(request: Request, q: str = "") -> HTMLResponse:
        question = q.strip()
        # Any site can make a browser open an address, so only the page's own form may lead to a stored question.
        client = client_of(request) if is_from_our_page(request.headers) else None
        try:
            answer = await answer_to(question, request, client) if question else None
        except HTTPException as error:
            return await respond("asking.html", question, None, error.status_code)
        return await respond("asking.html", question, answer)

    @routes.post("/sections")
    async def sections(body: _Typed, request: Request) -> HTMLResponse:
        asked = Asked(_checked(body.question.strip()), None)
        passages = await for_client(request, answerer.sections(asked))
        return await run_in_threadpool(render, "sections.html", libraries.current(), passages=passages)

    @routes.post("/result")
    async def result(body: _Typed, request: Request) -> HTMLResponse:
        question = body.question.strip()
        answer = await answer_to(question, request, client_of(request))
        return await respond("result.html", question, answer)

    return routes


def _checked(question: str) -> str:
    if len(question) > QUESTION_CHARACTERS:
        raise HTTPException(413, _PROBLEMS["413"])
    if not question or any("\ud800" <= character <= "\udfff" for character in question):
        raise HTTPException(422, _PROBLEMS["422"])
    return question
