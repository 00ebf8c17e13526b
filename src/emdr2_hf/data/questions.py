"""Loading questions and their gold answers."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from datasets import Dataset

from emdr2_hf.core.errors import InputError, warn
from emdr2_hf.core.words import counted
from emdr2_hf.data.records import Record, Source, describe, read_records, with_split
from emdr2_hf.data.tables.arrow import build_dataset
from emdr2_hf.data.tables.cells import Columns, as_text, optional_text, parse_list, required_text
from emdr2_hf.data.text_files import require_question_length

_USUAL_NAMES = {
    "question": ("questions", "query", "input", "question_text"),
    "answers": ("answer", "golden_answers", "gold_answers", "gold_answer", "answer_text", "output"),
    "id": ("_id", "qid", "question_id", "questionid"),
    "target": (),
    "ctxs": (),
    "passage_id": (),
    "document": (),
    "yes_no": (),
    "kind": (),
    "phrases": (),
    "generated": (),
    "unanswerable": ("is_impossible",),
}
UNANSWERABLE_KINDS = ("nearmiss", "offtopic", "unanswerable")
_WAYS_TO_SAY_YES = ("true", "yes", "y", "x", "1", "1.0")
_LONGEST_ID = 500


def load_questions(source: Source, *, columns: Mapping[str, str] | None = None, split: str | None = None) -> Dataset:
    """Read and check questions with their gold answers.

    Args:
        source: a file, a folder, a Hub data set's name, a `Dataset`, a `DataFrame`, or a list of dicts.
        columns: your names for `question`, `answers` and `id`, where they are not usual ones.
        split: which part of a Hub data set or of a saved `DatasetDict` to read.

    Returns:
        A `Dataset` with `question` and `answers`, a list of strings; and `id`, `target`, `ctxs`, `passage_id`,
        `document`, `yes_no`, `kind`, `phrases` and `generated` if there are any.

    Example:
        >>> questions = load_questions("questions.csv")
    """
    return read_questions(with_split(source, split), columns).remove_columns("place")


def read_questions(
    source: Source, columns: Mapping[str, str] | None, unanswerable: list[dict[str, Any]] | None = None
) -> Dataset:
    """`load_questions`, with each row's file and line in the column `place`.

    The questions that are marked so go to `unanswerable`, and without that list they are skipped with a warning.
    """
    aside = [] if unanswerable is None else unanswerable
    asked: dict[str, tuple[str, str]] = {}  # for each id, its first place and its question
    cells = _AnswerCells()

    def rows() -> Iterator[dict[str, Any]]:
        for place, row in _records(source, question_columns(columns)):
            if _is_unanswerable(row):
                aside.append({} if unanswerable is None else {"question": _question_text(place, row)} | _kind(row))
                continue
            question = _question(place, row)
            if "id" in question:
                first, text = asked.setdefault(question["id"], (place, question["question"]))
                if text != question["question"]:  # TriviaQA repeats a question, with its id, for each kind of evidence
                    raise InputError(f"{place}: the id {question['id']!r} was already used at {first}.")
            cells.add(row["answers"])
            yield question | {"place": place}
        if aside and not cells.count:
            raise InputError(f"{describe(source)}: every question is marked as unanswerable. Add some with answers.")

    try:
        questions = build_dataset(describe(source), rows())
    finally:
        if unanswerable is None:
            report_skipped(source, aside)
    misread = cells.misread_as_lists()
    if misread:
        mended = ({**row, "answers": [misread[n]]} if n in misread else row for n, row in enumerate(questions))
        return build_dataset(describe(source), mended)
    return questions


class _AnswerCells:
    """A cell such as [0, 1] may be a list of answers or one answer. The rest of its column decides."""

    def __init__(self) -> None:
        self.count = 0
        self._lists = 0
        self._others = 0
        self._doubtful: dict[int, str] = {}

    def add(self, cell: Any) -> None:
        items = parse_list(cell) if isinstance(cell, str) else None
        if items is None:
            self._others += 1
        elif items and "'" not in cell and '"' not in cell:
            self._doubtful[self.count] = cell
        else:
            self._lists += 1
        self.count += 1

    def misread_as_lists(self) -> dict[int, str]:
        """By their rows."""
        return self._doubtful if self._lists < self._others else {}


def report_skipped(source: Source, unanswerable: list[dict[str, Any]]) -> None:
    if unanswerable:
        warn(f"{describe(source)}: skipped {counted(len(unanswerable), 'question')} marked as unanswerable.")


def question_columns(chosen: Mapping[str, str] | None) -> Columns:
    return Columns(_USUAL_NAMES, chosen)


def _clean_contexts(place: str, contexts: Any) -> list[dict[str, Any]]:
    """Pre-retrieved passages, each with the same keys."""
    if contexts is None:
        return []
    if isinstance(contexts, str):
        contexts = parse_list(contexts)
    if not isinstance(contexts, list) or not all(isinstance(context, dict | str) for context in contexts):
        raise InputError(f"{place}: ctxs must be a list of passages, each with a text.")
    cleaned = []
    for number, context in enumerate(contexts):
        where = f"{place}, passage {number + 1}"
        row = {"text": context} if isinstance(context, str) else context
        identifier = optional_text(where, row, "id") or optional_text(where, row, "passage_id") or str(number)
        cleaned.append(
            {"id": identifier, "text": required_text(where, row, "text")}
            | {name: optional_text(where, row, name) for name in ("title", "before", "after")}
            | {name: _number(where, name, row.get(name)) for name in ("score", "logit")}
        )
    return cleaned


def _records(source: Source, columns: Columns) -> Iterator[Record]:
    for place, row in read_records(source, columns):
        if isinstance(row.get("qas"), list) and "question" not in row:  # a paragraph of SQuAD
            yield from ((f"{place}, {where}", inner) for where, inner in read_records(row["qas"], columns))
        else:
            yield place, row


def _is_unanswerable(row: dict[str, Any]) -> bool:
    marked = str(row.get("unanswerable")).strip().lower() in _WAYS_TO_SAY_YES
    marked = marked or _kind(row).get("kind") in UNANSWERABLE_KINDS
    return marked or row.get("answers") == {"text": [], "answer_start": []}


def _kind(row: dict[str, Any]) -> dict[str, str]:
    kind = row.get("kind")
    return {"kind": kind.strip().lower()} if isinstance(kind, str) and kind.strip() else {}


def _question_text(place: str, row: dict[str, Any]) -> str:
    text = required_text(place, row, "question")
    require_question_length(f"{place}: the question", text)
    return text


def _question(place: str, row: dict[str, Any]) -> dict[str, Any]:
    text = _question_text(place, row)
    if "answers" not in row:
        raise InputError(f"{place}: no 'answers' column. The columns are: {', '.join(row):.200}.")
    value = row["answers"]
    target = optional_text(place, row, "target")
    if isinstance(value, dict):
        value = {str(key).lower(): item for key, item in value.items()}
        if "value" in value:  # TriviaQA: the answer that a person wrote, and its other names
            target = target or optional_text(place, value, "value")
            aliases = value.get("aliases")
            value = [value["value"], *(aliases if isinstance(aliases, list) else [aliases])]
        else:
            value = value.get("text", [value])
    question: dict[str, Any] = {"question": text, "answers": _answers(place, value)}
    identifier = optional_text(place, row, "id")
    if identifier:
        question["id"] = identifier
    if target:
        question["target"] = target
    question |= _labels(row)
    question |= _kind(row)
    if question.get("kind") == "yesno" and row.get("phrases") not in (None, "", [], "[]"):
        question["phrases"] = _answers(place, row["phrases"])
    if str(row.get("generated")).lower() == "true":
        question["generated"] = True
    if "ctxs" in row:
        question["ctxs"] = _clean_contexts(place, row["ctxs"])
    return question


def _labels(row: dict[str, Any]) -> dict[str, str]:
    """Other layouts have a whole text, or a record, under these names. Those are left out."""
    row = row | {"document": row.get("document") or row.get("file")}
    labels = {}
    for name in ("passage_id", "document", "yes_no"):
        if type(row.get(name)) in (str, int):
            label = str(row[name]).strip()
            if 0 < len(label) <= _LONGEST_ID:
                labels[name] = label
    return labels


def _answers(place: str, value: Any) -> list[str]:
    if isinstance(value, str):
        listed = parse_list(value)
        if listed is None and value.lstrip().startswith(("['", '["')):
            raise InputError(f"{place}: the list of answers is broken or cut short: {value!r:.80}.")
        value = value if listed is None else listed
    items = value if isinstance(value, list | tuple) else [value]
    # SQuAD has "text". KILT has "answer", and entries with only a source.
    found = (item.get("text", item.get("answer")) if isinstance(item, dict) else item for item in items)
    texts = [as_text(place, "an answer", answer) for answer in found if answer is not None]
    answers = [text for text in dict.fromkeys(texts) if text.strip()]
    if not answers:
        raise InputError(f"{place}: the question has no answer.")
    return answers


def _number(place: str, name: str, value: Any) -> float | None:
    if value is None:
        return None
    with suppress(TypeError, ValueError, OverflowError):
        number = float(value)
        if math.isfinite(number):
            return number
    raise InputError(f"{place}: the {name} must be a finite number, not {value!r:.60}.")


def load_labelled(source: Source, report: Callable[[str], None]) -> Dataset:
    """DPR's training JSON, as a `question` and `passages`: the positive, then the hard negatives."""
    skipped = 0

    def rows() -> Iterator[dict[str, Any]]:
        nonlocal skipped
        for place, record in read_records(source):
            if "positive_ctxs" not in record:
                raise InputError(f"{place}: no 'positive_ctxs'. DPR training needs DPR's training JSON.")
            positives = _clean_contexts(place, record["positive_ctxs"])
            negatives = _clean_contexts(place, record.get("hard_negative_ctxs"))
            if positives:
                yield {"question": _question_text(place, record), "passages": [positives[0], *negatives]}
            else:
                skipped += 1

    dataset = build_dataset(describe(source), rows())
    if skipped:
        share = counted(skipped, "question that has", "questions that have")
        report(f"{describe(source)}: skipped {share} no positive passage.")
    return dataset
