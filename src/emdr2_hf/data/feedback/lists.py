"""The owner's lists of questions that have no answers yet."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from emdr2_hf._files import StrPath
from emdr2_hf.data.cells import parse_list, required_text
from emdr2_hf.data.feedback.records import Mark, question_key
from emdr2_hf.data.feedback.store import LONGEST_TEXT
from emdr2_hf.data.limits import require_question_length
from emdr2_hf.data.questions import question_columns
from emdr2_hf.data.records import Record, read_records
from emdr2_hf.data.text_files import TextFile
from emdr2_hf.errors import InputError, readable


def listed_marks(file: StrPath) -> list[Mark]:
    """From a .txt file with a question on each line, or a table with a question column. Repeats are counted."""
    path = Path(file).expanduser()
    if not path.is_file():
        raise InputError(f"{file}: no such file.")
    first: dict[str, Mark] = {}
    counts = Counter[str]()
    for place, row in _lines(path) if path.suffix.lower() == ".txt" else read_records(path, question_columns(None)):
        if "question" in row and not str(row["question"] or "").strip():
            continue
        mark = _mark(place, row)
        key = question_key(mark.question)
        first.setdefault(key, mark)
        counts[key] += 1
    if not first:
        raise InputError(f"{path} has no questions.")
    return [replace(mark, count=counts[key]) for key, mark in first.items()]


def _lines(path: Path) -> Iterator[Record]:
    with readable(path):
        for number, line in enumerate(TextFile(path).lines(), 1):
            yield f"{path}, line {number}", {"question": line}


def _mark(place: str, row: dict[str, Any]) -> Mark:
    question = required_text(place, row, "question").strip()
    require_question_length(f"{place}: the question", question)
    source = row.get("passage_id")
    return Mark(question, "listed", _suggestion(row.get("answers")), passage_id=None if source is None else str(source))


def _suggestion(cell: Any) -> str | None:
    """A row's first answer, if it has one that could stand in a passage."""
    answers = (parse_list(cell) or cell) if isinstance(cell, str) else cell
    first = answers[0] if isinstance(answers, list) and answers else answers
    if not isinstance(first, str | int | float) or len(str(first)) > LONGEST_TEXT:
        return None
    return str(first).strip() or None
