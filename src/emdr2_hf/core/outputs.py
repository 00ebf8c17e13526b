"""Passages and answers."""

import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

Kind = Literal["phrase", "sentence", "section", "written"]
RERANKER_TERM = "reranker"  # the key, in a passage's `scores`, of the term that also tells how relevant it is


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
        """Where it is, as in "hr/leave.pdf, page 3: Leave > Parents" or "prices.xlsx, sheet Boats, rows 4-20".

        Empty if its `metadata` does not say.
        """
        places = [str(self.metadata.get("file") or "")]
        places += [f"{unit} {self.metadata[unit]}" for unit in ("page", "slide", "sheet") if self.metadata.get(unit)]
        match self.metadata.get("rows"):
            case [int(first), int(last)]:
                places.append(f"row {first}" if first == last else f"rows {first}-{last}")
        headings = self.metadata.get("headings")
        path = list(map(str, headings)) if isinstance(headings, list) else []
        if path and path[0] == self.metadata.get("sheet"):
            del path[0]
        return ": ".join(filter(None, [", ".join(filter(None, places)), " > ".join(path)]))

    def to_dict(self) -> dict[str, Any]:
        """Plain values that `json.dumps` accepts."""
        values = {name: _plain(value) for name, value in vars(self).items() if not name.startswith("_")}
        return values | {"location": self.location}


@dataclass(frozen=True, kw_only=True)
class Quote:
    """A sentence that supports an answer: `text[start:end]` of the passage with that id, and that one's `location`.

    Attributes:
        holds_answer: whether it has the answer word for word. If not, it is only the likeliest place to check.
    """

    text: str
    passage_id: str
    start: int
    end: int
    location: str = ""
    holds_answer: bool = False


@dataclass(frozen=True, kw_only=True)
class Answer:
    """An answer, and what speaks for it.

    Attributes:
        text: None if the model declined, because of a threshold, or if the reader gave no answer.
        kind: "phrase", "sentence" or "section" for a passage's own words, and "written" for a reader's.
        phrase: the best short answer, also where `text` is a sentence or a section. EM and F1 score this.
        score: its log-probability under the reader; NaN from an endpoint.
        passages: those read, in retrieval order.
        truncated: whether it was cut off at the limit on its length.
        confidence: the probability that it is right; None unless the model has a span reader or is calibrated.
        evidence: the sentences that support it, the best first.
        alternatives: other documents' different answers, each with its own `text` and `evidence`.
        unsupported: the numbers, names and addresses of a written answer that no passage holds.
        reviewed: whether the owner has given this answer, or this decline, in a server's feedback file.
    """

    text: str | None
    kind: Kind | None = None
    phrase: str | None = None
    score: float
    passages: list[Passage]
    truncated: bool = False
    confidence: float | None = None
    evidence: list[Quote] = field(default_factory=list)
    alternatives: list["Answer"] = field(default_factory=list)
    unsupported: list[str] = field(default_factory=list)
    reviewed: bool = False
    _candidates: tuple[Any, ...] = field(default=(), repr=False, compare=False)  # what it was chosen from

    @property
    def relevance(self) -> float | None:
        """The re-ranker's best raw score among the passages, or without one the best score. It is no probability."""
        logits = [passage.scores[RERANKER_TERM] for passage in self.passages if is_reranked(passage)]
        totals = [passage.score for passage in self.passages if passage.scores and passage.score is not None]
        return max(logits or totals, default=None)

    @property
    def links(self) -> list[dict[str, str]]:
        """The `text` and `url` of the links in the answer's own words, and then of the others in its evidence."""
        passages = {passage.id: passage for passage in self.passages}
        own: list[tuple[str, str]] = []
        others: list[tuple[str, str]] = []
        for quote in self.evidence:
            passage = passages.get(quote.passage_id, NO_PASSAGE)
            for link in links_of(passage):
                pair = (link["text"], link["url"])
                if self.kind == "section":
                    own.append(pair)
                elif _overlaps(link, (quote.start, quote.end)):
                    is_own = any(_overlaps(link, span) for span in passage.answer_offsets)
                    (own if is_own else others).append(pair)
        return [{"text": text, "url": url} for text, url in dict.fromkeys(own + others)]

    def to_dict(self) -> dict[str, Any]:
        """Plain values that `json.dumps` accepts."""
        return {
            "answer": self.text,
            "kind": self.kind,
            "phrase": self.phrase,
            "score": _plain(self.score),
            "confidence": self.confidence,
            "relevance": _plain(self.relevance),
            "truncated": self.truncated,
            "evidence": [asdict(quote) for quote in self.evidence],
            "links": self.links,
            "alternatives": [
                {"answer": other.text, "evidence": [asdict(quote) for quote in other.evidence], "links": other.links}
                for other in self.alternatives
            ],
            "unsupported": self.unsupported,
            "reviewed": self.reviewed,
            "passages": [passage.to_dict() for passage in self.passages],
        }


NO_PASSAGE = Passage(id="", title="", text="")  # what a closed-book question reads


def declined(answer: Answer) -> Answer:
    """Its passages and scores, without the answer."""
    passages = [replace(passage, answer_offsets=()) for passage in answer.passages]
    return replace(answer, text=None, kind=None, phrase=None, evidence=[], alternatives=[], passages=passages)


def is_reranked(passage: Passage) -> bool:
    return RERANKER_TERM in passage.scores


def document_of(passage: Passage) -> object:
    return passage.metadata.get("doc_id") or passage.metadata.get("file") or passage.id


def neighbors(passage: Passage) -> tuple[str, str]:
    """The text before and after a passage, which the reader gets and a result does not show."""
    return passage._neighbors  # noqa: SLF001


def candidates_of(answer: Answer) -> tuple[Any, ...]:
    """All that the readers proposed, with their signals, to which a calibration is fitted."""
    return answer._candidates  # noqa: SLF001


def links_of(passage: Passage) -> list[dict[str, Any]]:
    """A table of passages may have a column of this name that holds something else."""
    links = passage.metadata.get("links")
    types = {"text": str, "url": str, "start": int, "end": int}
    return [
        link
        for link in (links if isinstance(links, list) else [])
        if isinstance(link, dict) and all(isinstance(link.get(key), kind) for key, kind in types.items())
    ]


def _overlaps(link: dict[str, Any], span: tuple[int, int]) -> bool:
    return bool(link["start"] < span[1] and span[0] < link["end"])


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else str(value)
