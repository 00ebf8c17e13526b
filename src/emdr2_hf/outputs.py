"""Passages and answers."""

import math
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Passage:
    """A passage, and its part in a result.

    Attributes:
        score: the retriever's score for the question; None if the passage was not retrieved.
        scores: the terms of that score by name, before their weights: "dense", "bm25", each scorer's, and "reranker"
            if the passage was among those re-ranked.
        reliance: in an answer's passages, how much the reader relied on this one. The shares add up to 1.
        answer_offsets: in an answer's passages, each (start, end) at which `text` holds the answer.
    """

    id: str
    title: str
    text: str
    score: float | None = None
    scores: dict[str, float] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    reliance: float | None = None
    answer_offsets: tuple[tuple[int, int], ...] = ()
    _neighbors: tuple[str, str] = field(default=("", ""), repr=False)  # the text before and after, for the reader

    @property
    def location(self) -> str:
        """Where it is, as in "hr/leave.pdf, page 3: Leave > Parents". Empty if its `metadata` does not say."""
        file, headings = self.metadata.get("file"), self.metadata.get("headings")
        numbers = (f"{unit} {self.metadata[unit]}" for unit in ("page", "slide") if self.metadata.get(unit))
        path = " > ".join(map(str, headings)) if isinstance(headings, list) else ""
        return ": ".join(filter(None, [", ".join([*[str(file)] * bool(file), *numbers]), path]))

    def to_dict(self) -> dict[str, Any]:
        """Plain values that `json.dumps` accepts."""
        values = {name: _plain(value) for name, value in vars(self).items() if not name.startswith("_")}
        return values | {"location": self.location}


@dataclass(frozen=True, kw_only=True)
class Answer:
    """An answer, its log-probability under the reader, and the passages read, in retrieval order.

    `text` is None if the model declined, because the score is below `min_score`, or if an endpoint gave no answer.
    An endpoint's `score` is NaN. `truncated` says that the answer was cut off at the limit on its length.
    """

    text: str | None
    score: float
    passages: list[Passage]
    truncated: bool = False

    def to_dict(self) -> dict[str, Any]:
        """Plain values that `json.dumps` accepts."""
        passages = [passage.to_dict() for passage in self.passages]
        return {"answer": self.text, "score": _plain(self.score), "truncated": self.truncated, "passages": passages}


NO_PASSAGE = Passage(id="", title="", text="")  # what a closed-book question reads


def neighbors(passage: Passage) -> tuple[str, str]:
    """The text before and after a passage, which the reader gets and a result does not show."""
    return passage._neighbors  # noqa: SLF001


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else str(value)
