"""The rows of a feedback file."""

from dataclasses import dataclass, field
from typing import Any, Literal

from emdr2_hf._words import uniform_question

# An asker says "right" or "wrong". The server notes "declined", and the owner has "listed" a question.
Verdict = Literal["right", "wrong", "declined", "listed"]
Outcome = Literal["answered", "uncovered", "dismissed"]


def question_key(question: str) -> str:
    """Questions that differ only in case, spacing or the final mark are one."""
    return uniform_question(question)


@dataclass(frozen=True)
class Mark:
    """What was said of an answer, and how often. `words` are those that the asker selected in a passage."""

    question: str
    verdict: Verdict
    answer: str | None = None
    words: str | None = None
    passage_id: str | None = None
    count: int = 1


@dataclass(frozen=True)
class Excerpt:
    """Whole sentences of a passage, by which a reviewed answer is found again. The answer is `text[start:end]`."""

    text: str
    start: int
    end: int
    document: str
    title: str


@dataclass(frozen=True, kw_only=True)
class Review:
    """The owner's decision on a question.

    Attributes:
        outcome: "answered" by the `excerpts`, "uncovered" by the documents, or "dismissed" as no question to keep.
        answer: the words of an answered one, and `kind` as in `Answer`.
        nearest: for an uncovered one, digests of the passages that were found to lack the answer.
    """

    question: str
    outcome: Outcome
    answer: str | None = None
    kind: str | None = None
    excerpts: tuple[Excerpt, ...] = ()
    nearest: tuple[str, ...] = ()

    def as_question(self) -> dict[str, Any]:
        """A row for `load_questions`."""
        return {"question": self.question, "answers": [self.answer], "unanswerable": self.outcome == "uncovered"}


@dataclass(frozen=True)
class Waiting:
    """A question that waits for review, with all that was said since any `review` of it."""

    question: str
    marks: list[Mark] = field(default_factory=list)
    review: Review | None = None

    @property
    def usefulness(self) -> int:
        """A wrong answer does most harm, a correction saves most work, and a repeat affects more people."""
        worth = {"wrong": 4, "declined": 3, "right": 2, "listed": 1}
        return sum(mark.count * (worth[mark.verdict] + bool(mark.words)) for mark in self.marks)
