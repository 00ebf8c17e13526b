"""Whether a new model is no worse than the served one, on questions that it has not learned from."""

from dataclasses import dataclass

from emdr2_hf._words import counted
from emdr2_hf.evaluation.tallies import Tally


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
