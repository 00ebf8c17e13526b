"""Passages and filters, as both adapters translate them."""

from collections.abc import Iterable
from typing import Any

from emdr2_hf.outputs import Passage


def metadata_of(passage: Passage) -> dict[str, Any]:
    """Plain values. A column keeps its name, so ours for the same one is left out."""
    values = passage.to_dict()
    return {name: values[name] for name in ("id", "title", "location", "score", "scores")} | dict(values["metadata"])


def all_of(conditions: Iterable[tuple[str, Any]]) -> dict[str, list[Any]] | None:
    """A `where` from pairs of a column and its value or values. One that is named twice keeps the shared values."""
    where: dict[str, list[Any]] = {}
    for column, wanted in conditions:
        values = list(wanted) if isinstance(wanted, list | tuple | set | frozenset) else [wanted]
        where[column] = [value for value in where.get(column, values) if value in values]
    return where or None
