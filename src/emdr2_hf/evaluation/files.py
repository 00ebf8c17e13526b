"""Predictions and retrieval results on disk. Both are also files of questions."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from datasets import Dataset

from emdr2_hf.core.errors import InputError, warn
from emdr2_hf.core.outputs import Answer, Passage
from emdr2_hf.core.words import counted
from emdr2_hf.data.questions import question_columns
from emdr2_hf.data.records import read_records
from emdr2_hf.data.tables.cells import as_text, required_text
from emdr2_hf.evaluation.display import is_figure
from emdr2_hf.evaluation.grading import JUDGED_BY, Row
from emdr2_hf.evaluation.predictions import Prediction, as_context
from emdr2_hf.readers.choosing import short_answer
from emdr2_hf.storage.files import make_folder, write_whole
from emdr2_hf.storage.folders import CARD_FILE, CONFIG_FILE, GENERATION_FILE

_RECORDS = (CONFIG_FILE, GENERATION_FILE, CARD_FILE, "results.json", "run.json", "log.jsonl")


def require_writable(paths: list[Path], sources: list[Any]) -> None:
    """Fail before the work, and not after it."""
    if len({path.resolve() for path in paths} - {Path(source).resolve() for source in sources}) < len(paths):
        raise InputError("The files to write need a name of their own, apart from each other and from what is read.")
    for path in paths:
        make_folder(path.parent)
        if path.name in _RECORDS and path.exists() and any(path.parent.glob("model*.safetensors")):
            raise InputError(f"{path} belongs to a saved model, and would be overwritten. Choose another name.")
        if path.is_dir() or not os.access(path.parent, os.W_OK):
            raise InputError(f"Cannot write the file {path}.")


def write_predictions(path: Path, questions: Dataset, predictions: list[Prediction]) -> None:
    def lines() -> Iterator[str]:
        for row, answer in zip(_rows(questions), (p.answer for p in predictions if p.answer), strict=True):
            found = {
                "prediction": short_answer(answer),
                "score": answer.to_dict()["score"],
                "sources": [p.id for p in answer.passages],
            }
            found |= {} if answer.confidence is None else {"confidence": answer.confidence}
            yield json.dumps(row | found) + "\n"

    write_whole(path, lines())


def write_retrieval(path: Path, questions: Dataset, predictions: list[Prediction], temperature: float) -> None:
    rows = (
        row | {"ctxs": [as_context(passage, row["answers"], temperature) for passage in prediction.ranked or ()]}
        for row, prediction in zip(_rows(questions), predictions, strict=True)
    )
    write_whole(
        path, chain("[", (("," if n else "") + "\n" + json.dumps(row) for n, row in enumerate(rows)), ["\n]\n"])
    )


def read_predictions(path: str, questions: Iterable[Row], columns: Mapping[str, str] | None) -> list[Prediction]:
    """The file's answers to these questions, matched by their text."""
    found: dict[str, list[Answer]] = {}
    for place, row in read_records(path, question_columns(columns)):
        if "prediction" not in row:
            raise InputError(f"{place}: no 'prediction' column. The columns are: {', '.join(row):.200}.")
        found.setdefault(required_text(place, row, "question"), []).append(_saved_answer(place, row))
    predictions = []
    for asked in questions:
        question = asked["question"]
        if not found.get(question):
            raise InputError(f"{path} has no prediction for {question!r:.100}.")
        predictions.append(Prediction(found[question].pop(0), None))
    spare = sum(map(len, found.values()))
    if spare:
        warn(f"{path}: left out {counted(spare, 'prediction')} for other questions.")
    return predictions


def _saved_answer(place: str, row: dict[str, Any]) -> Answer:
    """Other programs' files may have a `confidence` or `sources` of another form, which are left out."""
    text = None if row["prediction"] is None else as_text(place, "the prediction", row["prediction"])
    confidence = row.get("confidence")
    if not is_figure(confidence) or not 0 <= row["confidence"] <= 1:
        confidence = None
    sources = row["sources"] if isinstance(row.get("sources"), list) else []
    ids = [as_text(place, "a source", source) for source in sources if isinstance(source, str | int)]
    passages = [Passage(id=source, title="", text="") for source in ids]
    return Answer(text=text, phrase=text, score=0.0, passages=passages, confidence=confidence)


def _rows(questions: Dataset) -> Iterator[dict[str, Any]]:
    return (
        {name: value for name, value in row.items() if name not in ("ctxs", "place", JUDGED_BY) and value is not None}
        for row in questions
    )
