"""A caller's questions, answers and passages, checked and in one form."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from emdr2_hf.core.errors import InputError
from emdr2_hf.core.outputs import Passage
from emdr2_hf.core.settings import require_top_k
from emdr2_hf.core.words import counted
from emdr2_hf.data.folders import clean_passage
from emdr2_hf.data.tables.cells import as_text
from emdr2_hf.data.text_files import require_question_length

PassageLike = str | Mapping[str, Any] | Passage
_ONE_PASSAGE = (str, Mapping, Passage)


class WithSpecialTokens(str):
    """Text of our own making, whose special tokens are meant as such."""


def text_list(name: str, texts: Any) -> list[str]:
    """One text or several as a list, none of them empty."""
    listed = list(texts) if isinstance(texts, Iterable) and not isinstance(texts, str | Mapping) else [texts]
    for number, text in enumerate(listed, 1):
        if not isinstance(text, str) or not text.strip():
            raise InputError(f"The {name} must be a non-empty string; {name} {number} is {text!r:.60}.")
        as_text(f"{name.capitalize()} {number}", "the text", text)
        require_question_length(f"{name.capitalize()} {number}", text)
    return [text if isinstance(text, WithSpecialTokens) else str(text).strip() for text in listed]


def answer_list(answers: str | Iterable[str] | None, questions: int) -> list[str]:
    listed = [] if answers is None else text_list("answer", answers)
    if answers is not None and len(listed) != questions:
        raise InputError(f"Got {counted(questions, 'question')} but {counted(len(listed), 'answer')}.")
    return listed


def depth_list(top_k: Any, questions: int) -> list[int]:
    """Each question's K, from one for all or one for each."""
    depths = list(top_k) if isinstance(top_k, Iterable) and not isinstance(top_k, str) else [top_k] * questions
    if len(depths) != questions:
        raise InputError(f"Got {counted(questions, 'question')} but {counted(len(depths), 'value')} of top_k.")
    for depth in depths:
        require_top_k("top_k", depth)
    return [int(depth) for depth in depths]


def as_passages(passages: Iterable[PassageLike]) -> list[Passage]:
    if isinstance(passages, _ONE_PASSAGE) or not isinstance(passages, Iterable):
        raise InputError("Give passages as a list, even if there is only one.")
    return [_as_passage(number, passage) for number, passage in enumerate(passages)]


def passage_groups(passages: Sequence[Any], questions: int) -> list[list[Passage]]:
    """Each question's passages, from one list per question or one list for all of them."""
    passages = list(passages) if isinstance(passages, Iterator) else passages
    if (
        isinstance(passages, _ONE_PASSAGE)
        or not isinstance(passages, Iterable)
        or any(isinstance(item, _ONE_PASSAGE) for item in passages)
    ):
        groups = [as_passages(passages)] * questions
    else:
        groups = [as_passages(group) for group in passages]
    if not groups or not all(groups):
        raise InputError("Every question needs at least one passage.")
    if len(groups) != questions:
        raise InputError(f"Got {counted(questions, 'question')} but {counted(len(groups), 'list')} of passages.")
    return groups


def _as_passage(number: int, passage: PassageLike) -> Passage:
    if isinstance(passage, Passage):
        return passage
    place = f"passage {number + 1}"
    if not isinstance(passage, str | Mapping):
        raise InputError(f"{place}: expected a string, a dict or a Passage, not {passage!r:.60}.")
    row = clean_passage(place, {"text": passage} if isinstance(passage, str) else dict(passage), str(number))
    core = {key: row.pop(key) for key in ("id", "title", "text")}
    given = row.pop("score", None)
    try:
        score = None if given is None else float(given)
    except (TypeError, ValueError):
        raise InputError(f"{place}: the score must be a number, not {given!r:.60}.") from None
    results = {"metadata", "scores", "reliance", "answer_offsets", "location"}  # the other keys of Passage.to_dict
    nested = set(row) <= results and isinstance(row.get("metadata"), dict)
    terms = row["scores"] if nested and isinstance(row.get("scores"), dict) else {}
    return Passage(**core, score=score, scores=terms, metadata=row["metadata"] if nested else row)


Batch = dict[str, Tensor]


@dataclass(frozen=True)
class Example:
    """A question with its passages, as a `Reader` gets it.

    Attributes:
        passages: the best first. A closed-book question has one, whose text is empty.
        answer: in training, the right one.
        accepted: any others that count as right.
        log_priors: log p(passage | question) of each passage, by the retriever.
    """

    question: str
    passages: list[Passage]
    answer: str | None = None
    query: str | None = None  # the question as the retriever gets it, if that differs
    terms: Mapping[str, list[float]] = field(default_factory=dict)  # the passages' scores by each scorer
    vectors: np.ndarray | None = None  # the passages' own, where their tower is frozen
    fused: int | None = None  # of a pool, how many of the first the reader fuses
    judged: int | None = None  # and how many it judges
    temperature: float = 1.0  # what the passages' scores are divided by
    accepted: Sequence[str] = ()

    @property
    def log_priors(self) -> list[float]:
        return (given_scores([self.passages])[0].float() / self.temperature).log_softmax(0).tolist()


def given_scores(groups: Sequence[list[Passage]]) -> Tensor:
    """The passages' own scores, [questions, K]. Passages without scores get equal ones, hence a uniform prior."""
    for group in groups:
        scores = [passage.score for passage in group if passage.score is not None]
        if len(scores) not in (0, len(group)) or not all(map(math.isfinite, scores)):
            raise InputError("Give a finite score for all of a question's passages, or for none.")
    return padded_rows([[passage.score or 0.0 for passage in group] for group in groups])


def padded_rows(rows: list[list[float]]) -> Tensor:
    return pad_sequence(list(map(torch.tensor, rows)), batch_first=True)
