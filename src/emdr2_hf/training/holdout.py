"""The questions that are kept aside to judge a run."""

import numpy as np
from datasets import Dataset

from emdr2_hf._words import counted
from emdr2_hf.errors import InputError
from emdr2_hf.evaluation.relevance import Row
from emdr2_hf.metrics.text import normal_words

FEWEST_TO_JUDGE = 100  # questions in all
_ONE_IN, _FEWEST_HELD_OUT, _MOST_HELD_OUT = 5, 30, 200


def default_holdout(count: int) -> int:
    """How many of so many questions are held out. 0 where they are too few to train on some and be judged by others."""
    if count < FEWEST_TO_JUDGE:
        return 0
    return min(max(count // _ONE_IN, _FEWEST_HELD_OUT), _MOST_HELD_OUT)


def too_few(count: int) -> str:
    return (
        f"No network is trained: {counted(count, 'question')} with answers cannot show whether that would help. "
        f"Give {FEWEST_TO_JUDGE}, or --eval-questions, or --holdout 0 to train unjudged."
    )


def hold_out_unanswerable(rows: list[Row], share: float, seed: int) -> tuple[list[Row], list[Row]]:
    """Those to train on, and that share of others."""
    order = np.random.default_rng([seed, 5]).permutation(len(rows))
    aside = {rows[number]["question"] for number in order[: round(share * len(rows))]}
    return [row for row in rows if row["question"] not in aside], [row for row in rows if row["question"] in aside]


def real_rows(questions: Dataset) -> list[int]:
    """Those that no model has generated."""
    marks = questions["generated"] if "generated" in questions.column_names else [False] * len(questions)
    return [row for row, is_generated in enumerate(marks) if not is_generated]


def hold_out(questions: Dataset, count: int, seed: int) -> tuple[Dataset, Dataset]:
    """The questions to train on, and `count` real others. Repeats of a held-out question are not trained on."""
    real = set(real_rows(questions))
    order = np.random.default_rng([seed, 0]).permutation(len(questions)).tolist()
    aside = sorted([row for row in order if row in real][:count])
    words = [tuple(normal_words(text)) for text in questions["question"]]
    taken = {words[row] for row in aside}
    kept = [row for row in range(len(questions)) if words[row] not in taken]
    if not kept:
        raise InputError(
            f"Holding out {count} leaves none of the {len(questions)} questions to train on. "
            "Give --eval-questions, or a lower --holdout."
        )
    return questions.select(kept), questions.select(aside)
