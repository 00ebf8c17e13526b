"""Loading questions and their gold answers."""

import warnings
from collections.abc import Iterator
from typing import Any

from datasets import Dataset

from emdr2_hf.data.records import Source, as_text, describe, parse_list, read_records, required_text
from emdr2_hf.data.tables import build_dataset
from emdr2_hf.errors import InputError


def load_questions(source: Source) -> Dataset:
    """Read questions into a `Dataset` with `question` and `answers`, a list of strings.

    `id`, `target` and `ctxs` are kept where the source has them. `source` is a file (DPR's header-less layout,
    TSV or CSV with a header, JSON Lines, a JSON list or SQuAD JSON, gzipped or not), a `Dataset`, or a list of dicts.
    """
    skipped = 0

    def rows() -> Iterator[dict[str, Any]]:
        nonlocal skipped
        for place, row in read_records(source, bare="question", squad=lambda _a, _n, paragraph: paragraph["qas"]):
            if row.get("is_impossible") is True:
                skipped += 1
                continue
            question = {"question": required_text(place, row, "question"), "answers": _answers(place, row)}
            question |= {
                key: as_text(place, key, row[key]) for key in ("id", "target") if row.get(key) not in (None, "")
            }
            yield question | ({"ctxs": row["ctxs"]} if "ctxs" in row else {})

    dataset = build_dataset(describe(source), rows())
    if skipped:
        warnings.warn(f"{describe(source)}: skipped {skipped} questions marked as unanswerable.", stacklevel=2)
    return dataset


def _answers(place: str, row: dict[str, Any]) -> list[str]:
    column = next((name for name in ("answers", "answer") if row.get(name) is not None), None)
    if column is None:
        raise InputError(f"{place}: no value under 'answers' or 'answer'. The columns are: {', '.join(row):.200}.")
    value = row[column]
    if isinstance(value, dict):
        value = value.get("text", value)
    if isinstance(value, str):
        listed = parse_list(value)
        if listed is None and value.lstrip().startswith(("['", '["')):
            raise InputError(f"{place}: the list of answers is broken or cut short: {value!r:.80}.")
        value = value if listed is None else listed
    items = value if isinstance(value, list | tuple) else [value]
    texts = [as_text(place, "an answer", item.get("text") if isinstance(item, dict) else item) for item in items]
    answers = [text for text in dict.fromkeys(texts) if text.strip()]
    if not answers:
        raise InputError(f"{place}: the question has no answer.")
    return answers
