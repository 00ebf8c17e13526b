"""The reviews that still hold, and which of them may be trained on."""

from dataclasses import dataclass

import xxhash

from emdr2_hf.data.feedback.records import Review, question_key
from emdr2_hf.data.feedback.store import FeedbackFile
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.persistence.indexes import require_index
from emdr2_hf.readers.reviewed import reviewed_answer, still_uncovered

_ONE_IN = 3  # questions is held out


@dataclass(frozen=True)
class Reviews:
    """`trained` has the keys of the questions that the served model's networks may have trained on."""

    current: list[Review]
    lapsed: int
    trained: set[str]

    @classmethod
    def of(cls, file: FeedbackFile, model: EMDR2ForOpenQA) -> "Reviews":
        reviews, corpus = file.reviews(), require_index(model).corpus

        def holds(review: Review) -> bool:
            if review.outcome == "uncovered":
                return still_uncovered(review, model.retrieve(review.question, 1))
            return reviewed_answer(review, corpus) is not None

        current = list(filter(holds, reviews))
        return cls(current, len(reviews) - len(current), file.trained())

    @property
    def teaching(self) -> list[Review]:
        """Those to train on. A whole section is no answer that a reader could learn to write."""
        return [review for review in self.current if review.kind != "section" and not is_held_out(review.question)]

    @property
    def unseen(self) -> list[Review]:
        """Those that can calibrate the networks."""
        return [review for review in self.current if question_key(review.question) not in self.trained]

    def after_training(self, taught: list[Review]) -> "Reviews":
        keys = {question_key(review.question) for review in taught}
        return Reviews(self.current, self.lapsed, self.trained | keys)


def is_held_out(question: str) -> bool:
    """By its own words, so that a question which judges today is never trained on tomorrow."""
    return xxhash.xxh32_intdigest(question_key(question).encode()) % _ONE_IN == 0
