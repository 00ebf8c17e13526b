"""What a run found, and that in words."""

from dataclasses import dataclass

from emdr2_hf._words import counted
from emdr2_hf.evaluation.display import score_table


@dataclass(frozen=True, kw_only=True, repr=False)
class TrainingResults:
    """What `EMDR2Trainer.train` returns, and results.json holds. It prints as before/after tables.

    Attributes:
        steps: how many were taken.
        best_step: whose weights were kept. 0 means that training did not help.
        refresh_steps: the steps between index refreshes.
        seconds: the run's length, over all its restarts.
        passages: how many were indexed.
        questions: the number of "train", "eval" and "test" examples.
        scores: by "eval" or "test", then "before" or "after", then the metric; from 0 to 1.
    """

    steps: int
    best_step: int
    refresh_steps: int
    seconds: int
    passages: int
    questions: dict[str, int]
    scores: dict[str, dict[str, dict[str, float]]]

    def __repr__(self) -> str:
        tables = [score_table(counted(self.questions[k], f"{k} question"), rows) for k, rows in self.scores.items()]
        unknown = "No questions were scored, so it is unknown whether training helped: give --eval-questions."
        return "\n\n".join(tables) or unknown


def summary(results: TrainingResults, metric: str) -> str:
    """The before/after tables, and how the model was chosen."""
    if "eval" not in results.scores or not results.best_step:
        return str(results)
    return (
        f"{results}\n\nThe saved model is that of step {results.best_step} of {results.steps}, the best by {metric} on "
        "the eval questions. Since they chose it, their gain is slightly optimistic."
    )


def setbacks(results: TrainingResults, metric: str) -> list[str]:
    if results.best_step == 0:
        return [f"No step beat step 0 by {metric} on the eval questions, so the saved model is the one it began with."]
    return [
        f"On the {name} questions, the saved model's {metric} is lower than at step 0."
        for name, rows in results.scores.items()
        if rows["after"][metric] < rows["before"][metric]
    ]
