"""What the routes take and give."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, create_model

from emdr2_hf.data.feedback.store import LONGEST_TEXT
from emdr2_hf.data.limits import QUESTION_CHARACTERS
from emdr2_hf.errors import InputError
from emdr2_hf.outputs import Kind
from emdr2_hf.processing.inputs import text_list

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


def question_schema(most: int) -> type[Question]:
    """With a server's limit on K."""

    def within(top_k: int) -> int:
        if not 1 <= top_k <= most:
            raise InputError(f"This server reads at least 1 and at most {most} passages.")
        return top_k

    limited = Annotated[int, AfterValidator(within), Field(json_schema_extra={"minimum": 1, "maximum": most})]
    top_k: Any = limited | None, Field(None, description="How many passages; by default as the model says")
    return create_model("Question", __base__=Question, top_k=top_k)


class Feedback(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    question: QuestionText
    answer: _Words | None = Field(description="The answer that was given; null for a decline")
    verdict: Literal["right", "wrong"]
    words: _Words | None = Field(default=None, description="The right words, from a passage")
    passage_id: _Words | None = Field(default=None, description="The passage that has them")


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
