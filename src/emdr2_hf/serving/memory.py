"""Results that a server has given, kept in memory until the model changes."""

import weakref
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from typing import Any

from emdr2_hf._journal import digest
from emdr2_hf.configuration import settings_of
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.serving.batching import Job

_RESULTS_KEPT = 1000


class Memory:
    """It knows a question only by a digest, and is used on the event loop alone."""

    def __init__(self, current: Callable[[], EMDR2ForOpenQA]) -> None:
        self._current = current
        self._version: list[Any] = []
        self._results = OrderedDict[str, Any]()

    def known(self, job: Job) -> Any:
        """The result of such a job, or None."""
        results = self._of_the_present_model()
        if _key(job) in results:
            results.move_to_end(_key(job))
        return results.get(_key(job))

    async def result_of(self, job: Job, work: Callable[[Job], Awaitable[Any]]) -> Any:
        result = self.known(job)
        if result is None:
            results = self._results  # which nobody reads any more, if the model changes meanwhile
            result = results[_key(job)] = await work(job)
            if len(results) > _RESULTS_KEPT:
                results.popitem(last=False)
        return result

    def _of_the_present_model(self) -> OrderedDict[str, Any]:
        version = _version_of(self._current())
        if version != self._version:
            self._version, self._results = version, OrderedDict()
        return self._results


def _key(job: Job) -> str:
    return digest([job.kind, job.question])


def _version_of(model: EMDR2ForOpenQA) -> list[Any]:
    """A model that was given as an object may be edited or trained while it is served."""
    settings = digest([settings_of(model.config), model.config.calibration, model.generation_config.to_json_string()])
    first_weights = [weight.detach().flatten()[0].item() for weight in model.parameters() if not weight.is_meta]
    return [weakref.ref(model), model.index and weakref.ref(model.index), settings, first_weights]
