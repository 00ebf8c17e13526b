"""The JSON routes, with what they take and give."""

import asyncio
import json
from collections.abc import Awaitable, Iterable, Mapping
from typing import Annotated, Any, Literal, TypeVar

from fastapi import APIRouter, HTTPException, Request, Response
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, create_model

from emdr2_hf.core.errors import InputError, RefusedError
from emdr2_hf.core.outputs import Kind
from emdr2_hf.data.feedback import LONGEST_TEXT
from emdr2_hf.data.text_files import QUESTION_CHARACTERS
from emdr2_hf.processing.inputs import text_list
from emdr2_hf.serving.answering import Answerer, Asked, BusyError, FieldError, ModelAnswerer

_FAILURES: dict[int | str, dict[str, Any]] = {
    401: {"description": "The server has an API key, and this request lacks it"},
    403: {"description": "The request has a foreign Host, or comes from another site's page"},
    413: {"description": "The body is too large"},
    502: {"description": "The reader's server failed"},
    503: {"description": "The queue is full"},
}
_FAULTS_SHOWN = 5

_Result = TypeVar("_Result")
_Text = Annotated[str, Field(max_length=QUESTION_CHARACTERS)]
_Value = _Text | int | float | bool | None
_Words = Annotated[str, Field(max_length=LONGEST_TEXT)]
QuestionText = Annotated[_Text, AfterValidator(lambda text: text_list("question", text)[0])]


class Question(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    question: QuestionText
    top_k: int | None = None
    where: dict[_Text, _Value | list[_Value]] | None = Field(
        default=None, description="Columns, with the values to keep"
    )


def _question_schema(most_passages: int) -> type[Question]:
    """With a server's limit on K."""

    def within(top_k: int) -> int:
        if not 1 <= top_k <= most_passages:
            raise InputError(f"This server reads at least 1 and at most {most_passages} passages.")
        return top_k

    limited = Annotated[int, AfterValidator(within), Field(json_schema_extra={"minimum": 1, "maximum": most_passages})]
    top_k: Any = limited | None, Field(None, description="How many passages; by default as the model says")
    return create_model("Question", __base__=Question, top_k=top_k)


class Feedback(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    question: QuestionText
    answer: _Words | None = Field(description="The answer that was given; null for a decline")
    verdict: Literal["right", "wrong"]
    words: _Words | None = Field(default=None, description="The right words, from a passage")
    passage_id: _Words | None = Field(default=None, description="The passage that has them")


# The replies. Their names are those in the OpenAPI schema, and their fields those of the classes in `core.outputs`.


class Passage(BaseModel):
    id: str
    title: str
    text: str
    location: str
    score: float | None
    scores: dict[str, float | None]
    metadata: dict[str, Any]
    reliance: float | None
    answer_offsets: list[tuple[int, int]]


class Passages(BaseModel):
    passages: list[Passage]


class Quote(BaseModel):
    text: str
    passage_id: str
    start: int = Field(description="In the passage's text, counted in Unicode code points")
    end: int
    location: str
    holds_answer: bool = Field(description="Whether it has the answer word for word")


class Link(BaseModel):
    text: str
    url: str = Field(description="As the document has it, so it may be relative to the document")


class Alternative(BaseModel):
    answer: str
    evidence: list[Quote]
    links: list[Link]


class Answer(BaseModel):
    answer: str | None = Field(description="Null if the model declined")
    kind: Kind | None
    phrase: str | None = Field(description="The best short answer, whatever the kind")
    score: float | None = Field(description="The reader's log-probability")
    confidence: float | None = Field(description="The probability that it is right; null if the model has none")
    relevance: float | None
    truncated: bool
    evidence: list[Quote]
    links: list[Link] = Field(description="Those in the answer's words, and then the others in its evidence")
    alternatives: list[Alternative] = Field(description="Other documents' different answers")
    unsupported: list[str] = Field(description="A written answer's numbers, names and addresses that no passage holds")
    reviewed: bool = Field(description="Whether the owner has given this answer, or this decline")
    passages: list[Passage]


class Status(BaseModel):
    status: str


def json_routes(answerer: Answerer, model: ModelAnswerer, most_passages: int) -> APIRouter:
    routes = APIRouter()
    limited_question: Any = _question_schema(most_passages)

    @routes.post("/answer", response_model=Answer, responses=_FAILURES)
    async def answer(body: limited_question, request: Request) -> Any:
        """Answer a question from the passages, with its evidence."""
        asked = Asked(body.question, client_of(request), body.top_k, body.where)
        return (await for_client(request, answerer.answer(asked))).to_dict()

    @routes.post("/retrieve", response_model=Passages, responses=_FAILURES)
    async def retrieve(body: limited_question, request: Request) -> Any:
        """Find the best passages for a question."""
        passages = await for_client(request, model.sections(Asked(body.question, None, body.top_k, body.where)))
        return {"passages": [passage.to_dict() for passage in passages]}

    @routes.get("/health")
    async def health() -> Status:
        """Whether the server is up. It needs no key."""
        return Status(status="ok")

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
