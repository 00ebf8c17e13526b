"""What the review page works with: the queue, the model's proposals, askers' suggestions, and learning.

Nothing here knows of HTTP.
"""

import math
import os
import re
import signal
import subprocess
import sys
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

from emdr2_hf.core.errors import InputError, readable
from emdr2_hf.core.outputs import Answer, Passage
from emdr2_hf.data.feedback import LONGEST_TEXT, FeedbackFile, Mark, Review, Waiting, question_key
from emdr2_hf.data.questions import question_columns
from emdr2_hf.data.records import Record, read_records
from emdr2_hf.data.splitting import Span
from emdr2_hf.data.tables.cells import parse_list, required_text
from emdr2_hf.data.text_files import TextFile, require_question_length
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.readers.base import Reader
from emdr2_hf.readers.choosing import UNCHECKED, Thresholds
from emdr2_hf.readers.citing import find_offsets, sentences_of
from emdr2_hf.serving.pages.library import Library
from emdr2_hf.storage.files import StrPath
from emdr2_hf.storage.folders import PREVIOUS_FOLDER

_PROPOSALS_KEPT = 32
_MOST_SUGGESTIONS = 3
_MARKS_TRIED = 20
_LINES_KEPT = 200  # of what learning prints
_CLEANING_SECONDS = 5


# The queue, and the owner's lists of questions to add to it.


def listed_marks(file: StrPath) -> list[Mark]:
    """From a .txt file with a question on each line, or a table with a question column. Repeats are counted."""
    path = Path(file).expanduser()
    if not path.is_file():
        raise InputError(f"{file}: no such file.")
    first: dict[str, Mark] = {}
    counts = Counter[str]()
    records = _line_records(path) if path.suffix.lower() == ".txt" else read_records(path, question_columns(None))
    for place, row in records:
        if "question" in row and not str(row["question"] or "").strip():
            continue
        mark = _listed_mark(place, row)
        key = question_key(mark.question)
        first.setdefault(key, mark)
        counts[key] += 1
    if not first:
        raise InputError(f"{path} has no questions.")
    return [replace(mark, count=counts[key]) for key, mark in first.items()]


def _line_records(path: Path) -> Iterator[Record]:
    with readable(path):
        for number, line in enumerate(TextFile(path).lines(), 1):
            yield f"{path}, line {number}", {"question": line}


def _listed_mark(place: str, row: dict[str, Any]) -> Mark:
    question = required_text(place, row, "question").strip()
    require_question_length(f"{place}: the question", question)
    source = row.get("passage_id")
    passage_id = None if source is None else str(source)
    return Mark(question, "listed", _first_answer(row.get("answers")), passage_id=passage_id)


def _first_answer(cell: Any) -> str | None:
    """A row's first answer, if it has one that could stand in a passage."""
    answers = (parse_list(cell) or cell) if isinstance(cell, str) else cell
    first = answers[0] if isinstance(answers, list) and answers else answers
    if not isinstance(first, str | int | float) or len(str(first)) > LONGEST_TEXT:
        return None
    return str(first).strip() or None


@dataclass(frozen=True)
class _Decision:
    review: Review
    before: Waiting


class Desk:
    """The owner's way through the queue.

    Decisions are in the file at once. Skips and the means to undo last until the server ends.
    """

    def __init__(self, file: FeedbackFile) -> None:
        self.file = file
        self._skipped: list[str] = []
        self._decisions: list[_Decision] = []

    @property
    def last(self) -> _Decision | None:
        return self._decisions[-1] if self._decisions else None

    def queue(self) -> list[Waiting]:
        """The most useful first, and then those that were skipped."""
        turns = {key: turn for turn, key in enumerate(self._skipped, 1)}
        return sorted(self.file.waiting(), key=lambda waiting: turns.get(question_key(waiting.question), 0))

    def in_focus(self, queue: list[Waiting], question: str) -> Waiting | None:
        """That question, whether it waits or not. Without one, the first in the queue."""
        if not question:
            return next(iter(queue), None)
        key = question_key(question)
        same = (waiting for waiting in queue if question_key(waiting.question) == key)
        return next(same, None) or Waiting(question, review=self.file.review_of(question))

    def skip(self, question: str) -> None:
        self._skipped.append(question_key(question))

    def decide(self, review: Review) -> None:
        self._decisions.append(_Decision(review, self.file.decide(review)))

    def undo(self) -> str:
        """Returns the question whose decision it has taken back."""
        if self.last is None:
            raise InputError("There is nothing to undo.")
        self.file.reopen(self.last.before)
        return self._decisions.pop().review.question


# What the model makes of the questions under review, worked out ahead of the owner.


@dataclass(frozen=True)
class _Proposal:
    """The model's answer with declining off, and whether an asker would get a decline instead."""

    answer: Answer
    would_decline: bool


class Proposals:
    def __init__(self, current: Callable[[], EMDR2ForOpenQA], reader: Reader | None = None) -> None:
        self.current = current
        self._reader = reader
        self._model = weakref.ref(current())
        self._kept: dict[str, Future[_Proposal]] = {}
        self._lock = threading.Lock()
        self._thread = ThreadPoolExecutor(1, "emdr2-proposing")

    def of(self, question: str) -> _Proposal:
        return self.prepare(question).result()

    def prepare(self, question: str) -> Future[_Proposal]:
        """What an earlier model proposed is forgotten, and what failed is tried again."""
        with self._lock:
            model = self.current()
            if model is not self._model():
                self._model = weakref.ref(model)
                self._kept = {}
            proposal = self._kept.pop(question, None)
            if proposal is None or (proposal.done() and proposal.exception()):
                proposal = self._thread.submit(_propose, model, self._reader, question)
            self._kept[question] = proposal
            if len(self._kept) > _PROPOSALS_KEPT:
                del self._kept[next(iter(self._kept))]
            return proposal

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)


def _propose(model: EMDR2ForOpenQA, reader: Reader | None, question: str) -> _Proposal:
    answer = model.answer(question, reader=reader, min_score=-math.inf, **UNCHECKED)
    thresholds = Thresholds.of(model.config)
    return _Proposal(answer, answer.text is None or thresholds.declines(answer))


# Finding the words that askers have selected, or that a list gives as an answer, in today's passages.


@dataclass(frozen=True)
class _Suggestion:
    mark: Mark
    passage: Passage
    span: Span
    sentence: Span


def suggestions_in(marks: list[Mark], library: Library, answer: Answer, searched: list[Passage]) -> list[_Suggestion]:
    """Askers' selections come first, the commonest leading. An answer that the model still gives is left out."""
    retrieved = searched + answer.passages
    found: dict[tuple[str, Span], _Suggestion] = {}
    offering = [mark for mark in marks if _words_of(mark) and (mark.words or mark.answer != answer.text)]
    offering.sort(key=lambda mark: (not mark.words, -mark.count))
    for mark in offering[:_MARKS_TRIED]:
        named = library.passage(mark.passage_id) if mark.passage_id else None
        suggestion = _located(mark, [named, *retrieved] if named else retrieved)
        if suggestion:
            found.setdefault((suggestion.passage.id, suggestion.span), suggestion)
    return list(found.values())[:_MOST_SUGGESTIONS]


def _words_of(mark: Mark) -> str:
    vouches_for_its_answer = mark.verdict in ("right", "listed")
    return (mark.words or (mark.answer if vouches_for_its_answer else None) or "").strip()


def _located(mark: Mark, passages: list[Passage]) -> _Suggestion | None:
    """In the first passage that has the words: the sentence that shares the most with the question."""
    words = _words_of(mark)
    asked = _vocabulary(mark.question)
    for passage in passages:
        spans = find_offsets(words, passage.text) or _as_selected(mark, passage)
        places = [_Suggestion(mark, passage, span, _sentence_around(passage, span)) for span in spans]
        if places:
            return max(places, key=lambda place: len(asked & _vocabulary(place.passage.text[slice(*place.sentence)])))
    return None


def _as_selected(mark: Mark, passage: Passage) -> list[Span]:
    """A selection may begin or end inside a word. In any other passage than its own, that would be chance."""
    if not mark.words or passage.id != mark.passage_id:
        return []
    return [found.span() for found in re.finditer(re.escape(mark.words.strip()), passage.text)]


def _sentence_around(passage: Passage, span: Span) -> Span:
    return next((sentence for sentence in sentences_of(passage.text, [span]) if sentence[1] > span[0]), span)


def _vocabulary(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.casefold()))


# Running `emdr2 learn` for the page, in a process of its own.


class _LearningRun:
    """A child process, and what it has printed so far."""

    def __init__(self, title: str, command: list[str]) -> None:
        self.title = title
        self._output = deque[str](maxlen=_LINES_KEPT)
        self._errors = deque[str](maxlen=_LINES_KEPT)
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            env=os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8", "TQDM_DISABLE": "1"},
        )
        streams = [(self._process.stdout, self._output), (self._process.stderr, self._errors)]
        self._collectors = [threading.Thread(target=_collect_lines, args=stream, daemon=True) for stream in streams]
        for collector in self._collectors:
            collector.start()

    @property
    def status(self) -> int | None:
        """None until it has ended and all that it printed is read."""
        return None if any(collector.is_alive() for collector in self._collectors) else self._process.poll()

    @property
    def output(self) -> str:
        return "".join(self._output.copy()).strip()

    @property
    def errors(self) -> str:
        return "".join(self._errors.copy()).replace("emdr2: error: ", "").strip()

    def end(self) -> None:
        """As Ctrl-C would, so that it removes its scratch files."""
        self._process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_CLEANING_SECONDS)
        self._process.kill()
        self._process.wait()


class Learner:
    """It has one run at a time, and keeps the last one for the page."""

    def __init__(self, model: StrPath, feedback: Path, device: str | None, precision: str | None) -> None:
        self._folder = Path(model).absolute()
        self._feedback = feedback
        self._placement = [] if device in (None, "auto") else ["--device", str(device)]
        if precision:
            self._placement += ["--precision", precision]
        self._lock = threading.Lock()
        self.run: _LearningRun | None = None

    @property
    def has_folder(self) -> bool:
        return self._folder.is_dir()

    @property
    def has_previous(self) -> bool:
        return (self._folder / PREVIOUS_FOLDER).is_dir()

    def learn(self) -> None:
        self._start("Learning", ["--feedback", str(self._feedback), *self._placement])

    def bring_back(self) -> None:
        self._start("Bringing back the previous model", ["--undo"])

    def close(self) -> None:
        with self._lock:
            if self.run:
                self.run.end()

    def _start(self, title: str, flags: list[str]) -> None:
        with self._lock:
            if self.run and self.run.status is None:
                raise InputError(f"{self.run.title} is still under way.")
            # With -P, a file such as evaluate.py in the owner's folder does not shadow a library.
            self.run = _LearningRun(title, [sys.executable, "-P", "-m", "emdr2_hf", "learn", str(self._folder), *flags])


def _collect_lines(stream: IO[str], lines: deque[str]) -> None:
    with stream:
        for line in stream:
            lines.append(line)
