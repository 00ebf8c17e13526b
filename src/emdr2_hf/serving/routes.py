"""The JSON routes."""

import asyncio
import json
from collections.abc import Iterable, Mapping
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError

from emdr2_hf.errors import RefusedError
from emdr2_hf.serving import schemas
from emdr2_hf.serving.batching import Batcher, BusyError, FieldError, Job

_FAILURES: dict[int | str, dict[str, Any]] = {
    401: {"description": "The server has an API key, and this request lacks it"},
    413: {"description": "The body is too large"},
    502: {"description": "The reader's server failed"},
    503: {"description": "The queue is full"},
}
_FAULTS_SHOWN = 5


def json_app(batcher: Batcher, most: int) -> FastAPI:
    """`most` is the limit on K."""
    # FastAPI's pages for the schema would load scripts from the internet.
    app = FastAPI(title="EMDR2", version=version("emdr2_hf"), docs_url=None, redoc_url=None)
    app.add_exception_handler(RequestValidationError, lambda _, error: _bad_request(error.errors()))
    asked: Any = schemas.question_schema(1, most)

    async def result(task: str, body: schemas.Question, request: Request) -> Any:
        try:
            work = asyncio.wrap_future(batcher.submit(Job(task, body.question, body.top_k, body.where)))
        except BusyError as error:
            raise HTTPException(503, str(error), {"Retry-After": "1"}) from None
        left = asyncio.ensure_future(request.receive())  # after the body, only a disconnection can come
        try:
            await asyncio.wait([work, left], return_when=asyncio.FIRST_COMPLETED)
            if not work.done():
                raise HTTPException(499, "The client has left.")
            return work.result()
        except FieldError as error:
            fault = {"loc": ["body", error.field], "msg": str(error), "type": "value_error"}
            raise RequestValidationError([fault]) from None
        except (ConnectionError, RefusedError) as error:
            raise HTTPException(502, str(error)) from None
        finally:
            work.cancel()
            left.cancel()

    @app.post("/answer", response_model=schemas.Answer, responses=_FAILURES)
    async def answer(body: asked, request: Request) -> Any:
        """Answer a question from the passages, with its evidence."""
        return (await result("answer", body, request)).to_dict()

    @app.post("/retrieve", response_model=schemas.Passages, responses=_FAILURES)
    async def retrieve(body: asked, request: Request) -> Any:
        """Find the best passages for a question."""
        return {"passages": [passage.to_dict() for passage in await result("retrieve", body, request)]}

    @app.get("/health")
    async def health() -> schemas.Health:
        """Whether the server is up. It needs no key."""
        return schemas.Health(status="ok")

    for path in ("/answer", "/retrieve"):  # or the page, which takes all other paths, would call these unknown
        app.add_route(path, lambda _: Response(status_code=405, headers={"Allow": "POST"}), include_in_schema=False)
    return app


def _bad_request(faults: Iterable[Mapping[str, Any]]) -> Response:
    """Each fault with its field. FastAPI's own reply would repeat the input, which may be large or no valid text."""
    detail = [{name: fault[name] for name in ("loc", "msg", "type")} for fault in faults][:_FAULTS_SHOWN]
    return Response(json.dumps({"detail": detail}), 422, media_type="application/json")
