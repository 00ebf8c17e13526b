"""What a run found, and that in words."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from emdr2_hf._words import counted
from emdr2_hf.evaluation.display import score_table
from emdr2_hf.metrics.text import METRICS

_STAGES = {
    "first stage: recall@5": "first_stage_recall@5",
    "all the terms: recall@1": "recall@1",
    "reader: F1 where it read an answer": "f1_when_read",
}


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
        kept_start: the share of the starting weights that was mixed back in.
        notes: sentences on the questions, such as how many were generated.
    """

    steps: int
    best_step: int
    refresh_steps: int
    seconds: int
    passages: int
    questions: dict[str, int]
    scores: dict[str, dict[str, dict[str, float]]]
    kept_start: float = 0.0
    notes: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        tables = [table for name, rows in self.scores.items() for table in _tables(name, self.questions[name], rows)]
        unknown = "No questions were scored, so it is unknown whether training helped: give --eval-questions."
        return "\n\n".join([*(tables or [unknown]), *self.notes])


def _tables(name: str, count: int, rows: dict[str, dict[str, float]]) -> Iterator[str]:
    """The scores, and with a re-ranker what each stage gained."""
    main = {when: {key: value for key, value in scores.items() if key in METRICS} for when, scores in rows.items()}
    yield score_table(counted(count, f"{name} question"), main)
    if "first_stage_recall@1" in rows["after"]:
        pairs = {stage: [rows[when].get(key) for when in ("before", "after")] for stage, key in _STAGES.items()}
        cells = {
            k: {"before": a, "after": b, "gain": b - a}
            for k, (a, b) in pairs.items()
            if a is not None and b is not None
        }
        yield score_table("By stage", cells)


def summary(results: TrainingResults, metric: str) -> str:
    """The before/after tables, and how the model was chosen."""
    if "eval" not in results.scores or not results.best_step:
        return str(results)
    return (
        f"{results}\n\nThe saved model is that of step {results.best_step} of {results.steps}, the best by {metric} on "
        "the eval questions. Since they chose it, their gain is slightly optimistic."
    )


def setbacks(results: TrainingResults, metric: str) -> list[str]:
    if results.best_step == 0 and "eval" in results.scores:
        return [f"No step beat step 0 by {metric} on the eval questions, so the saved model is the one it began with."]
    return [
        f"On the {name} questions, the saved model's {metric} is lower than at step 0."
        for name, rows in results.scores.items()
        if rows["after"][metric] < rows["before"][metric]
    ]
