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


def hold_out(questions: Dataset, count: int, seed: int) -> tuple[Dataset, Dataset]:
    """The questions to train on, and `count` others. Repeats of a held-out question are not trained on.

    Neither are generated questions on the document of a held-out one, so those are drawn document by document.
    """
    order, documents = np.random.default_rng([seed, 0]).permutation(len(questions)), list[object](range(len(questions)))
    if {"generated", "document"} <= set(questions.column_names):
        pairs = enumerate(zip(questions["generated"], questions["document"], strict=True))
        documents = [document if generated and document else row for row, (generated, document) in pairs]
    places = {document: place for place, document in enumerate(dict.fromkeys(documents[row] for row in order))}
    rows = sorted(sorted(order.tolist(), key=lambda row: places[documents[row]])[:count])
    words = [tuple(normal_words(text)) for text in questions["question"]]
    taken = {key for row in rows for key in (words[row], documents[row])}
    if not (kept := [row for row, keys in enumerate(zip(words, documents, strict=True)) if taken.isdisjoint(keys)]):
        apart = " Generated ones must be from other documents." * ("generated" in questions.column_names)
        raise InputError(
            f"Holding out {count} leaves none of the {len(questions)} questions to train on.{apart} "
            "Give --eval-questions, or a lower --holdout."
        )
    return questions.select(kept), questions.select(rows)
