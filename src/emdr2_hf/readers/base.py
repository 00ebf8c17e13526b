"""The interface of every reader: what it is given, and what it gives back."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self, runtime_checkable

from emdr2_hf.core.errors import InputError, warn
from emdr2_hf.core.outputs import Passage
from emdr2_hf.core.words import counted
from emdr2_hf.metrics.text import f1
from emdr2_hf.processing.inputs import Example

_LOWEST_F1 = 0.01  # so that a wrong answer has a finite logarithm
MORE_TOKENS = (
    "A thinking model's reasoning counts towards the limit: raise --max-answer-length (max_answer_length in Python), "
    "or any limit that a server's --request sets."
)


@dataclass(frozen=True)
class Reading:
    """A reader's answer to one question, for a reader that has more to say than the text.

    Attributes:
        text: None if the passages do not answer the question.
        score: its log-probability, or NaN.
        truncated: whether it was cut off at a limit on its length.
        reliance: each passage's share in the answer.
        read: how many of the first passages had room, if not all.
        cut: the passages whose ends had no room.
    """

    text: str | None
    score: float = math.nan
    truncated: bool = False
    reliance: Sequence[float] | None = None
    read: int | None = None
    cut: Sequence[Passage] = ()

    @property
    def sureness(self) -> float:
        """The reader's own probability of the text, or one half if it gives none."""
        return 0.5 if math.isnan(self.score) else math.exp(min(self.score, 0.0))


class Reader(ABC):
    """A source of p(answer | question, passage). Give one as `reader=` to answer, or as `teacher=` to train.

    Example:
        >>> class FirstWord(Reader):
        ...     def answer(self, examples):
        ...         return [example.passages[0].text.split()[0] for example in examples]
    """

    # Beside a span reader, free text is the answer, and is checked. Otherwise it competes as a phrase of a passage.
    free_text: bool = True

    @abstractmethod
    def answer(self, examples: list[Example]) -> Sequence[Reading | str | None]:
        """For each example, the answer to its `question` from its `passages`, or None if they hold none.

        Further keywords of the model's `answer`, such as `num_beams`, are passed on.
        """

    def log_likelihoods(self, examples: list[Example]) -> Sequence[Sequence[float]]:
        """For each example and each of its passages, log p(the example's `answer` | question, that passage alone).

        By default each passage answers alone, and gets the logarithm of its answer's F1.
        """
        pairs = one_passage_each(examples)
        readings = readings_of(self, pairs)
        if any(map(is_unfinished, readings)):
            raise InputError(f"{self.name} ran out of tokens before it answered, so it cannot judge. {MORE_TOKENS}")
        overlaps = [
            f1(reading.text, pair.answer or "") if reading.text else 0.0
            for pair, reading in zip(pairs, readings, strict=True)
        ]
        return by_example([math.log(max(overlap, _LOWEST_F1)) for overlap in overlaps], examples)

    def with_answer_length(self, tokens: int) -> Self:
        """A view of this reader that writes at most so many tokens. One that has no such limit gives itself."""
        return self

    @property
    def name(self) -> str:
        """What messages and a saved calibration call this reader."""
        return type(self).__name__

    def identity(self, brief: bool = False) -> dict[str, Any] | None:
        """All that its results depend on, as plain values, by which they are cached. With None, nothing is cached.

        A `brief` one costs little, and need only cover its answers.
        """
        return None


@runtime_checkable
class Writer(Protocol):
    """A reader that follows instructions, as a generator of questions must."""

    def write(self, instructions: list[str], room: int) -> list[Reading]:
        """A reply may be as long as an answer, or have `room` tokens if that is more."""


def is_unfinished(reading: Reading) -> bool:
    """Whether the tokens ran out before the answer began, which says nothing of the passages."""
    return reading.truncated and not reading.text


def report_unfinished(name: str, readings: list[Reading]) -> None:
    count = sum(map(is_unfinished, readings))
    if count:
        warn(f"{name} ran out of tokens before it answered {counted(count, 'question')}. {MORE_TOKENS}")


def readings_of(reader: Reader, examples: list[Example], **options: Any) -> list[Reading]:
    """A reader's answers, checked and in one form."""
    given = reader.answer(examples, **options)
    listed = [] if given is None or isinstance(given, str | Reading) else list(given)
    if len(listed) != len(examples) or not all(isinstance(item, Reading | str | None) for item in listed):
        raise InputError(
            f"{type(reader).__name__}.answer must give a list with a text, a Reading or None for each of "
            f"{counted(len(examples), 'example')}, not {given!r:.80}."
        )
    return [item if isinstance(item, Reading) else Reading(item) for item in listed]


def one_passage_each(examples: list[Example]) -> list[Example]:
    return [Example(e.question, [replace(passage, score=None)], e.answer) for e in examples for passage in e.passages]


def by_example(values: Sequence[Any], examples: list[Example]) -> list[list[Any]]:
    """Values for `one_passage_each`, as a list for each example."""
    rest = iter(values)
    return [[next(rest) for _ in example.passages] for example in examples]
