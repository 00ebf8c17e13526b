"""Scores and answers as text for a terminal."""

import re
from collections.abc import Mapping

from emdr2_hf.outputs import Answer

_TITLES = {"exact_match": "EM", "f1": "F1"}
_SOURCES_SHOWN = 3


def score_table(corner: str, rows: Mapping[str, Mapping[str, float]]) -> str:
    """A Markdown table with one row of percentages for each named set of scores."""
    names = list(next(iter(rows.values())))
    cells = [[corner, *(_TITLES.get(name, name) for name in names)]]
    cells += [[label, *(f"{100 * scores[name]:.1f}" for name in names)] for label, scores in rows.items()]
    first, *widths = (max(5, *map(len, column)) for column in zip(*cells, strict=True))
    lines = [[label.ljust(first), *map(str.rjust, values, widths)] for label, *values in cells]
    lines.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in widths)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def answer_text(question: str, answer: Answer) -> str:
    """An answer and its best sources, each with its id and retrieval score."""
    said = "(declined)" if answer.text is None else answer.text
    lines = [f"Q: {question}", f"A: {said}   (log-probability {answer.score:.2f})"]
    for passage in answer.passages[:_SOURCES_SHOWN]:
        text = " ".join(f"{passage.title}: {passage.text}".removeprefix(": ").split())
        lines.append(f"   [{passage.id}] {passage.score:.2f}  {text if len(text) <= 140 else text[:137] + '...'}")
    return "".join(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", line) + "\n" for line in lines)  # no terminal commands
