"""The owner's way through the queue: its order, what was skipped, and what can be undone."""

from dataclasses import dataclass

from emdr2_hf.data.feedback.records import Review, Waiting, question_key
from emdr2_hf.data.feedback.store import FeedbackFile
from emdr2_hf.errors import InputError


@dataclass(frozen=True)
class Decision:
    review: Review
    before: Waiting


class Desk:
    """Decisions are in the file at once. Skips and the means to undo last until the server ends."""

    def __init__(self, file: FeedbackFile) -> None:
        self.file = file
        self._skipped: list[str] = []
        self._decisions: list[Decision] = []

    @property
    def last(self) -> Decision | None:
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
        self._decisions.append(Decision(review, self.file.decide(review)))

    def undo(self) -> str:
        """Returns the question whose decision it has taken back."""
        if self.last is None:
            raise InputError("There is nothing to undo.")
        self.file.reopen(self.last.before)
        return self._decisions.pop().review.question
