"""The feedback file: SQLite, shared by the server, the review page and learning."""

import json
import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from emdr2_hf.core.errors import InputError
from emdr2_hf.core.words import uniform_question
from emdr2_hf.data.text_files import require_question_length
from emdr2_hf.storage.files import StrPath, require_format

# What askers say, and what the owner decides.


# An asker says "right" or "wrong". The server notes "declined", and the owner has "listed" a question.
Verdict = Literal["right", "wrong", "declined", "listed"]
Outcome = Literal["answered", "uncovered", "dismissed"]


def question_key(question: str) -> str:
    """Questions that differ only in case, spacing or the final mark are one."""
    return uniform_question(question)


@dataclass(frozen=True)
class Mark:
    """What was said of an answer, and how often. `words` are those that the asker selected in a passage."""

    question: str
    verdict: Verdict
    answer: str | None = None
    words: str | None = None
    passage_id: str | None = None
    count: int = 1


@dataclass(frozen=True)
class Excerpt:
    """Whole sentences of a passage, by which a reviewed answer is found again. The answer is `text[start:end]`."""

    text: str
    start: int
    end: int
    document: str
    title: str


@dataclass(frozen=True, kw_only=True)
class Review:
    """The owner's decision on a question.

    Attributes:
        outcome: "answered" by the `excerpts`, "uncovered" by the documents, or "dismissed" as no question to keep.
        answer: the words of an answered one, and `kind` as in `Answer`.
        nearest: for an uncovered one, digests of the passages that were found to lack the answer.
    """

    question: str
    outcome: Outcome
    answer: str | None = None
    kind: str | None = None
    excerpts: tuple[Excerpt, ...] = ()
    nearest: tuple[str, ...] = ()

    def as_question(self) -> dict[str, Any]:
        """A row for `load_questions`."""
        return {"question": self.question, "answers": [self.answer], "unanswerable": self.outcome == "uncovered"}


@dataclass(frozen=True)
class Waiting:
    """A question that waits for review, with all that was said since any `review` of it."""

    question: str
    marks: list[Mark] = field(default_factory=list)
    review: Review | None = None

    @property
    def usefulness(self) -> int:
        """A wrong answer does most harm, a correction saves most work, and a repeat affects more people."""
        worth = {"wrong": 4, "declined": 3, "right": 2, "listed": 1}
        return sum(mark.count * (worth[mark.verdict] + bool(mark.words)) for mark in self.marks)


# The file and its tables.


FORMAT_VERSION = 1
MOST_WAITING = 50_000  # different marks
_MOST_WAITING_CHARACTERS = 50_000_000  # of all their text
LONGEST_TEXT = 20_000  # characters, of an answer or of selected words
_APPLICATION = 0x454D4452  # "EMDR", in the file's header
_PATIENCE = 30  # seconds to wait for another process's write
_MARK_COLUMNS = "question, verdict, answer, words, passage_id, count"
_SCHEMA = (
    """CREATE TABLE marks (
        key TEXT NOT NULL, question TEXT NOT NULL, verdict TEXT NOT NULL, answer TEXT NOT NULL, words TEXT NOT NULL,
        passage_id TEXT NOT NULL, count INTEGER NOT NULL, size INTEGER NOT NULL,
        UNIQUE (key, verdict, answer, words, passage_id)
    )""",
    "CREATE INDEX sizes ON marks (size)",
    "CREATE TABLE reviews (key TEXT PRIMARY KEY, review TEXT NOT NULL, asked INTEGER NOT NULL)",
    "CREATE TABLE trained (key TEXT PRIMARY KEY)",
    f"PRAGMA application_id = {_APPLICATION}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)


class FullError(InputError):
    """Too much waits for review."""


class FeedbackFile:
    """Each call is one transaction, and is on disk when it returns. Threads and processes may share the file."""

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path).expanduser().absolute()
        if not self.path.is_file():
            raise InputError(f"{path}: no such feedback file.")
        with _transaction(self.path) as database:
            (application,) = database.execute("PRAGMA application_id").fetchone()
            (version,) = database.execute("PRAGMA user_version").fetchone()
        if application != _APPLICATION:
            raise InputError(f"{path} is not a feedback file.")
        require_format(str(path), version, FORMAT_VERSION)

    @classmethod
    def beside(cls, model: StrPath | None, path: StrPath) -> "FeedbackFile":
        """Open it, or create it so that only this user can read it. In the `model`'s folder it would be shared."""
        file = Path(path).expanduser()
        if model is not None and Path(model).is_dir() and file.resolve().is_relative_to(Path(model).resolve()):
            raise InputError(f"{path} is inside the model's folder, and would be shared with it. Put it elsewhere.")
        if file.is_dir():
            raise InputError(f"{path} is a folder; name a file.")
        file.parent.mkdir(parents=True, exist_ok=True)
        os.close(os.open(file, os.O_CREAT | os.O_RDONLY, 0o600))
        if not file.stat().st_size:
            _create_tables(file)
        return cls(file)

    def add(self, marks: Iterable[Mark]) -> None:
        """A repeat raises a count. A reviewed question waits again only if the mark puts its review in doubt."""
        with _transaction(self.path, writes=True) as database:
            for mark in marks:
                _add(database, mark)
            waiting, characters = database.execute("SELECT COUNT(*), TOTAL(size) FROM marks").fetchone()
            if waiting > MOST_WAITING or characters > _MOST_WAITING_CHARACTERS:
                raise FullError("The feedback file is full, until its owner has reviewed some of it.")

    def waiting(self) -> list[Waiting]:
        """The most useful first, and among equals the oldest."""
        with _transaction(self.path) as database:
            rows = database.execute(
                f"SELECT key, review, {_MARK_COLUMNS} FROM marks LEFT JOIN reviews USING (key) ORDER BY marks.rowid"
            ).fetchall()
        found: dict[str, Waiting] = {}
        for key, review, *columns in rows:
            mark = _mark(*columns)
            if key not in found:
                found[key] = Waiting(mark.question, review=_review(review) if review else None)
            found[key].marks.append(mark)
        return sorted(found.values(), key=lambda waiting: -waiting.usefulness)

    def decide(self, review: Review) -> Waiting:
        """It replaces any earlier review of the question, and settles the marks, of which only their number stays.

        Returns what was there before, for `reopen`.
        """
        key = question_key(_checked_question(review.question))
        with _transaction(self.path, writes=True) as database:
            rows = database.execute(f"SELECT {_MARK_COLUMNS} FROM marks WHERE key = ? ORDER BY rowid", [key])
            before = Waiting(review.question, [_mark(*row) for row in rows], _saved_review(database, key))
            _save_review(database, review, sum(mark.count for mark in before.marks))
            database.execute("DELETE FROM marks WHERE key = ?", [key])
        return before

    def reopen(self, before: Waiting) -> None:
        """Take back a decision: the question has its earlier review and its marks again."""
        with _transaction(self.path, writes=True) as database:
            if before.review:
                _save_review(database, before.review, -sum(mark.count for mark in before.marks))
            else:
                database.execute("DELETE FROM reviews WHERE key = ?", [question_key(before.question)])
            for mark in before.marks:
                _add(database, mark)

    def review_of(self, question: str) -> Review | None:
        with _transaction(self.path) as database:
            return _saved_review(database, question_key(question))

    def reviews(self) -> list[Review]:
        """Those that say something about the documents, oldest first."""
        return [review for review, _ in self.counted_reviews() if review.outcome != "dismissed"]

    def counted_reviews(self) -> list[tuple[Review, int]]:
        """All, oldest first, each with how often its question was marked or declined."""
        with _transaction(self.path) as database:
            rows = database.execute("SELECT review, asked FROM reviews ORDER BY rowid").fetchall()
        return [(_review(review), asked) for review, asked in rows]

    def trained(self) -> set[str]:
        """The keys of the questions that a model's networks have trained on. They can no longer judge it."""
        with _transaction(self.path) as database:
            return {key for (key,) in database.execute("SELECT key FROM trained")}

    def note_trained(self, questions: Iterable[str]) -> None:
        with _transaction(self.path, writes=True) as database:
            keys = [[question_key(question)] for question in questions]
            database.executemany("INSERT OR IGNORE INTO trained VALUES (?)", keys)


@contextmanager
def _transaction(path: Path, writes: bool = False) -> Iterator[sqlite3.Connection]:
    address = f"{path.absolute().as_uri()}?mode=rw"  # which creates no file, and reads one that is read-only
    try:
        with closing(sqlite3.connect(address, _PATIENCE, isolation_level=None, uri=True)) as database:
            database.execute("PRAGMA synchronous = EXTRA")
            database.execute("PRAGMA secure_delete = ON")  # a settled mark leaves no trace
            database.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
            yield database
            database.execute("COMMIT")
    except sqlite3.OperationalError as error:
        raise OSError(f"Cannot use the feedback file {path}: {error}.") from None
    except sqlite3.DatabaseError as error:
        raise InputError(f"{path} is damaged, or is not a feedback file: {error}.") from None


def _create_tables(path: Path) -> None:
    with _transaction(path, writes=True) as database:
        if not database.execute("SELECT 1 FROM sqlite_master").fetchone():  # another process may have been first
            for statement in _SCHEMA:
                database.execute(statement)


def _add(database: sqlite3.Connection, mark: Mark) -> None:
    question = _checked_question(mark.question)
    key = question_key(question)
    texts = [_checked_text(text or "") for text in (mark.answer, mark.words, mark.passage_id)]
    review = _saved_review(database, key)
    is_repeat = mark.verdict != "listed"  # the same list may be loaded again, and then counts once
    if review and not _doubts(mark, review):
        if is_repeat:
            database.execute("UPDATE reviews SET asked = asked + ? WHERE key = ?", [mark.count, key])
        return
    count = "count + excluded.count" if is_repeat else "MAX(count, excluded.count)"
    database.execute(
        "INSERT INTO marks VALUES (?, ?, ?, ?, ?, ?, ?, ?) "
        f"ON CONFLICT (key, verdict, answer, words, passage_id) DO UPDATE SET count = {count}",
        [key, question, mark.verdict, *texts, mark.count, sum(map(len, [key, question, *texts]))],
    )


def _save_review(database: sqlite3.Connection, review: Review, more_asked: int) -> None:
    database.execute(
        "INSERT INTO reviews VALUES (?, ?, ?) "
        "ON CONFLICT (key) DO UPDATE SET review = excluded.review, asked = asked + excluded.asked",
        [question_key(review.question), json.dumps(asdict(review)), more_asked],
    )


def _saved_review(database: sqlite3.Connection, key: str) -> Review | None:
    row = database.execute("SELECT review FROM reviews WHERE key = ?", [key]).fetchone()
    return _review(row[0]) if row else None


def _doubts(mark: Mark, review: Review) -> bool:
    """Whether an asker objects, or the server no longer gives what the owner has decided."""
    if mark.verdict == "listed" or review.outcome == "dismissed":
        return mark.verdict == "wrong"
    return mark.verdict == "wrong" or mark.answer != review.answer


def _checked_question(question: str) -> str:
    require_question_length("The question", question)
    if not question.strip():
        raise InputError("The question is empty.")
    return _checked_text(question.strip())


def _checked_text(text: str) -> str:
    if len(text) > LONGEST_TEXT:
        raise InputError(f"A text has {len(text):,} characters, above the limit of {LONGEST_TEXT:,}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"A text is not valid Unicode ({error.reason}).") from None
    return text


def _mark(question: str, verdict: Verdict, answer: str, words: str, passage_id: str, count: int) -> Mark:
    return Mark(question, verdict, answer or None, words or None, passage_id or None, count)


def _review(saved: str) -> Review:
    values = json.loads(saved)
    excerpts = tuple(Excerpt(**excerpt) for excerpt in values["excerpts"])
    return Review(**values | {"excerpts": excerpts, "nearest": tuple(values["nearest"])})
