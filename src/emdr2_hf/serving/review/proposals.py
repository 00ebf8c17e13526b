"""What the model makes of the questions under review, worked out ahead of the owner."""

import math
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from emdr2_hf.modeling.confidence import UNCHECKED, Thresholds
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.outputs import Answer

_KEPT = 32


@dataclass(frozen=True)
class Proposal:
    """The model's answer with declining off, and whether an asker would get a decline instead."""

    answer: Answer
    would_decline: bool


class Proposals:
    def __init__(self, current: Callable[[], EMDR2ForOpenQA]) -> None:
        self.current = current
        self._model = weakref.ref(current())
        self._kept: dict[str, Future[Proposal]] = {}
        self._lock = threading.Lock()
        self._thread = ThreadPoolExecutor(1, "emdr2-proposing")

    def of(self, question: str) -> Proposal:
        return self.prepare(question).result()

    def prepare(self, question: str) -> Future[Proposal]:
        """What an earlier model proposed is forgotten, and what failed is tried again."""
        with self._lock:
            model = self.current()
            if model is not self._model():
                self._model, self._kept = weakref.ref(model), {}
            proposal = self._kept.pop(question, None)
            if proposal is None or (proposal.done() and proposal.exception()):
                proposal = self._thread.submit(_propose, model, question)
            self._kept[question] = proposal
            if len(self._kept) > _KEPT:
                del self._kept[next(iter(self._kept))]
            return proposal

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)


def _propose(model: EMDR2ForOpenQA, question: str) -> Proposal:
    answer = model.answer(question, min_score=-math.inf, **UNCHECKED)
    thresholds = Thresholds.of(model.config, None, None, None)
    return Proposal(answer, answer.text is None or thresholds.declines(answer))
