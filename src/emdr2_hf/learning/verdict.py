"""Whether a new model is no worse than the served one, on questions that it has not learned from."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from emdr2_hf._words import counted
from emdr2_hf.evaluation.grading import outcome
from emdr2_hf.evaluation.relevance import Row, as_scored
from emdr2_hf.metrics.text import f1
from emdr2_hf.modeling.confidence import Thresholds
from emdr2_hf.outputs import Answer
from emdr2_hf.readers.choosing import short_answer

_RIGHT_KEPT = 0.9  # reviews are rich in mistakes, so a model that declines everything would seem to gain


@dataclass(frozen=True)
class Tally:
    """How many answers were right, wrong and declined. `f1` is of the answerable ones' phrases, with declining off."""

    right: int
    wrong: int
    declined: int
    f1: float

    @classmethod
    def of(cls, answers: Sequence[Answer], rows: Sequence[Row], thresholds: Thresholds) -> "Tally":
        pairs = list(zip(answers, rows, strict=True))
        counts = Counter(outcome(None if thresholds.declines(answer) else answer.text, row) for answer, row in pairs)
        overlaps = [f1(*as_scored(short_answer(answer) or "", row)) for answer, row in pairs if row.get("answers")]
        return cls(counts["right"], counts["wrong"], counts["declined"], sum(overlaps) / max(len(overlaps), 1))

    def objection(self, served: "Tally") -> str | None:
        """In what it is worse, if in anything."""
        if self.wrong > served.wrong:
            return "it gives more wrong answers"
        if self.right - self.wrong < served.right - served.wrong or self.right < _RIGHT_KEPT * served.right:
            return "it loses too many right answers"
        return "its F1 is lower" if self.f1 < served.f1 else None


@dataclass(frozen=True)
class Trial:
    """A new model beside the served one. `learned` says in words which of its parts are new."""

    learned: str
    served: Tally
    new: Tally

    @property
    def objection(self) -> str | None:
        return self.new.objection(self.served)

    def __str__(self) -> str:
        questions = counted(self.new.right + self.new.wrong + self.new.declined, "held-out question")
        lines = [f"| {questions} | Right | Wrong | Declined | F1 |", "|---|---:|---:|---:|---:|"]
        for label, tally in (("The model before", self.served), (f"Having learned {self.learned}", self.new)):
            lines.append(f"| {label} | {tally.right} | {tally.wrong} | {tally.declined} | {100 * tally.f1:.1f} |")
        return "\n".join([*lines, "", f"It is worse: {self.objection}." if self.objection else "It is no worse."])


@dataclass(frozen=True, repr=False)
class Lesson:
    """What `learn` found. It prints as tables, with the verdict.

    Attributes:
        questions: the number of reviewed questions that it used.
        lapsed: the number that it left out, because the documents have changed since their review.
        trials: each new model that was tried. It has `learned`, and the tallies `served` and `new`, with `right`,
            `wrong`, `declined` and `f1`.
        replaced: whether the last of them has replaced the model.
    """

    questions: int
    lapsed: int
    trials: list[Trial]
    replaced: bool

    def __repr__(self) -> str:
        used = f"Learned from {counted(self.questions, 'reviewed question')}."
        if self.lapsed:
            used += f" The documents have changed under {self.lapsed:,} more, which were left out."
        end = "The new model has replaced the one before." if self.replaced else "The model stays as it was."
        return "\n\n".join([used, *map(str, self.trials), end])
