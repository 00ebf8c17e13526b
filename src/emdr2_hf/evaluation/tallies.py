"""Counting right and wrong answers, to tell whether a new model is no worse than the present one."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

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

    def objection(self, present: "Tally") -> str | None:
        """In what it is worse, if in anything."""
        if self.wrong > present.wrong:
            return "it gives more wrong answers"
        if self.right - self.wrong < present.right - present.wrong or self.right < _RIGHT_KEPT * present.right:
            return "it loses too many right answers"
        return "its F1 is lower" if self.f1 < present.f1 else None
