"""The JSON routes."""

import asyncio
import json
from collections.abc import Awaitable, Iterable, Mapping
from typing import Any, TypeVar

from fastapi import APIRouter, HTTPException, Request, Response

from emdr2_hf.errors import RefusedError
from emdr2_hf.serving import schemas
from emdr2_hf.serving.answering import Answerer, Asked, ModelAnswerer
from emdr2_hf.serving.batching import BusyError, FieldError

_Result = TypeVar("_Result")
_FAILURES: dict[int | str, dict[str, Any]] = {
    401: {"description": "The server has an API key, and this request lacks it"},
    403: {"description": "The request has a foreign Host, or comes from another site's page"},
    413: {"description": "The body is too large"},
    502: {"description": "The reader's server failed"},
    503: {"description": "The queue is full"},
}
_FAULTS_SHOWN = 5


def json_routes(answerer: Answerer, model: ModelAnswerer, most: int) -> APIRouter:
    """`most` is the limit on K."""
    routes = APIRouter()
    question: Any = schemas.question_schema(most)

    @routes.post("/answer", response_model=schemas.Answer, responses=_FAILURES)
    async def answer(body: question, request: Request) -> Any:
        """Answer a question from the passages, with its evidence."""
        asked = Asked(body.question, client_of(request), body.top_k, body.where)
        return (await for_client(request, answerer.answer(asked))).to_dict()

    @routes.post("/retrieve", response_model=schemas.Passages, responses=_FAILURES)
    async def retrieve(body: question, request: Request) -> Any:
        """Find the best passages for a question."""
        passages = await for_client(request, model.sections(Asked(body.question, None, body.top_k, body.where)))
        return {"passages": [passage.to_dict() for passage in passages]}

    @routes.get("/health")
    async def health() -> schemas.Status:
        """Whether the server is up. It needs no key."""
        return schemas.Status(status="ok")

    return routes


def client_of(request: Request) -> str:
    return request.client.host if request.client else "unknown"


async def for_client(request: Request, awaited: Awaitable[_Result]) -> _Result:
    """The result, or its failure as an HTTP error. The work is cancelled if the client leaves."""
    work = asyncio.ensure_future(awaited)
    left = asyncio.ensure_future(_departure(request))
    try:
        await asyncio.wait([work, left], return_when=asyncio.FIRST_COMPLETED)
        if not work.done():
            raise HTTPException(499, "The client has left.")
        return work.result()
    except BusyError as error:
        raise HTTPException(503, str(error), {"Retry-After": "1"}) from None
    except FieldError as error:
        raise HTTPException(422, [{"loc": ["body", error.field], "msg": str(error), "type": "value_error"}]) from None
    except (ConnectionError, RefusedError) as error:
        raise HTTPException(502, str(error)) from None
    finally:
        work.cancel()
        left.cancel()


async def _departure(request: Request) -> None:
    await request.body()
    await request.receive()  # after the body, only a disconnection can come


def bad_request(faults: Iterable[Mapping[str, Any]]) -> Response:
    """Each fault with its field. FastAPI's own reply would repeat the input, which may be large or no valid text."""
    detail = [{name: fault[name] for name in ("loc", "msg", "type")} for fault in faults][:_FAULTS_SHOWN]
    return Response(json.dumps({"detail": detail}), 422, media_type="application/json")
