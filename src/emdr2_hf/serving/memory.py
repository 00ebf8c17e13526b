"""Results that a server has given, kept in memory until the model changes."""

import weakref
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from typing import Any

import torch

from emdr2_hf._journal import digest
from emdr2_hf.configuration import settings_of
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.serving.batching import Job

_RESULTS_KEPT = 1000


class Results:
    """The latest results of one version of the model. A question is known only by a digest."""

    def __init__(self) -> None:
        self._kept = OrderedDict[str, Any]()

    def known(self, job: Job) -> Any:
        """The result of such a job, or None."""
        if _key(job) in self._kept:
            self._kept.move_to_end(_key(job))
        return self._kept.get(_key(job))

    async def of(self, job: Job, work: Callable[[Job], Awaitable[Any]]) -> Any:
        result = self.known(job)
        if result is None:
            result = self._kept[_key(job)] = await work(job)
            if len(self._kept) > _RESULTS_KEPT:
                self._kept.popitem(last=False)
        return result


class Memory:
    """It is used on the event loop alone."""

    def __init__(self, current: Callable[[], EMDR2ForOpenQA]) -> None:
        self._current = current
        self._version: list[Any] = []
        self._results = Results()

    def results(self) -> Results:
        """Those of the model as it is now."""
        version = _version_of(self._current())
        if version != self._version:
            self._version, self._results = version, Results()
        return self._results


def _key(job: Job) -> str:
    return digest([job.kind, job.question])


def _version_of(model: EMDR2ForOpenQA) -> list[Any]:
    """A model that was given as an object may be edited or trained while it is served."""
    settings = digest([settings_of(model.config), model.config.calibration, model.generation_config.to_json_string()])
    firsts = [weight.detach().flatten()[:1].to(model.device) for weight in model.parameters() if not weight.is_meta]
    first_weights = torch.cat(firsts).tolist()
    return [weakref.ref(model), model.index and weakref.ref(model.index), settings, first_weights]
