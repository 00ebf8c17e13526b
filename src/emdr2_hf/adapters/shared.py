"""Passages and filters, as the retrievers for LangChain and LlamaIndex both translate them."""

import functools
from typing import Any

import numpy as np

from emdr2_hf.core.outputs import Passage
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.modeling.parts import require_index


def metadata_of(passage: Passage) -> dict[str, Any]:
    """Plain values. A column keeps its name, so ours for the same one is left out."""
    values = passage.to_dict()
    return {name: values[name] for name in ("id", "title", "location", "score", "scores")} | dict(values["metadata"])


def all_of(model: EMDR2ForOpenQA, conditions: list[tuple[str, Any]]) -> dict[str, Any] | None:
    """A `where` from pairs of a column and its value or values, in which a column may come twice."""
    where = dict(conditions)
    if len(where) == len(conditions):
        return where or None
    corpus = require_index(model).corpus
    rows = functools.reduce(np.intersect1d, (corpus.matching({column: wanted}) for column, wanted in conditions))
    return {"id": corpus.table["id"].take(rows).to_pylist()}
