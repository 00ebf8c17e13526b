"""Each path of each device, tried on tiny models against the result of the CPU in fp32."""

import copy
import functools
import logging
import math
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from emdr2_hf.data.passages import load_passages
from emdr2_hf.data.questions import load_questions
from emdr2_hf.doctor.machine import describe_machine, devices
from emdr2_hf.doctor.samples import TINY, write_backbones, write_data
from emdr2_hf.index import faiss_search
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA

# The largest relative error that rounding explains.
_TOLERANCE = {"fp32": 1e-3, "bf16": 0.15}
_K = 4


@dataclass(frozen=True)
class Outcome:
    place: str
    trial: str
    passed: bool
    detail: str


class _Trials:
    """Each trial takes a fresh copy of the model, and returns a result and what that should be.

    On the CPU in fp32 the two still come by different ways: a plain sort, or transformers' own forward pass.
    """

    def __init__(self, folder: Path) -> None:
        passages, questions = write_data(folder, TINY, 64, (14, 40))
        rows = load_questions(questions)[:4]
        self._folder, self._passages = folder, load_passages(passages).to_list()
        self._questions, self._answers = rows["question"], [gold[0] for gold in rows["answers"]]
        self.model = EMDR2ForOpenQA.from_backbones(
            *write_backbones(folder, TINY), top_k=_K, lexical="bm25", max_answer_length=8
        )
        self.model.index_passages(self._passages)
        self._read = self.model.retrieve(self._questions)
        self._stock = copy.deepcopy(self.model)
        self._stock.config.fast_path = False

    def all(self) -> dict[str, Callable[[EMDR2ForOpenQA], tuple[Tensor, Tensor]]]:
        return {
            "search": self._search,
            **(
                {"faiss search": functools.partial(self._search, factory="IVF1,Flat")}
                if faiss_search.available()
                else {}
            ),
            "answer": self._answer,
            "step": self._step,
            "dropout": self._dropout,
            "refresh": self._refresh,
            "save and load": self._save_and_load,
        }

    def _search(self, model: EMDR2ForOpenQA, factory: str | None = None) -> tuple[Tensor, Tensor]:
        index = model.index_passages(self._passages, factory=factory)
        hits = index.search(model.retriever.embed_questions(self._questions), _K)
        retriever = self.model.retriever
        scores = retriever.embed_questions(self._questions) @ retriever.embed_passages(self._passages).T
        usual = scores.mean(1, keepdim=True)  # any passage scores about this, so it would hide a wrong hit
        return torch.tensor([[hit.score for hit in row] for row in hits]) - usual, scores.topk(_K).values - usual

    def _answer(self, model: EMDR2ForOpenQA) -> tuple[Tensor, Tensor]:
        return self._answer_scores(model), self._answer_scores(self._stock)

    def _step(self, model: EMDR2ForOpenQA) -> tuple[Tensor, Tensor]:
        return self._gradient(model), self._gradient(self._stock)

    def _dropout(self, model: EMDR2ForOpenQA) -> tuple[Tensor, Tensor]:
        """Devices draw different masks, so `low_memory` is compared with the same device without it."""
        usual = self._gradient(model.train())
        model.config.low_memory = True
        return self._gradient(model), usual

    def _refresh(self, model: EMDR2ForOpenQA) -> tuple[Tensor, Tensor]:
        self._gradient(model)
        torch.optim.AdamW(model.parameters(), lr=0.05).step()
        stored = model.refresh_index().store.vectors_of(range(len(self._passages)))
        return torch.from_numpy(stored), _on_cpu(model).retriever.embed_passages(self._passages)

    def _save_and_load(self, model: EMDR2ForOpenQA) -> tuple[Tensor, Tensor]:
        with tempfile.TemporaryDirectory(dir=self._folder) as folder:
            model.refresh_index()
            model.save_pretrained(folder)
            loaded = _on_cpu(EMDR2ForOpenQA.from_pretrained(folder))
            found, expected = (
                torch.tensor([p.score for p in m.retrieve(self._questions[0])]) for m in (loaded, self.model)
            )
        return torch.cat([found, self._answer_scores(loaded)]), torch.cat([expected, self._answer_scores(self._stock)])

    def _answer_scores(self, model: EMDR2ForOpenQA) -> Tensor:
        return torch.tensor([answer.score for answer in model.answer(self._questions, passages=self._read)])

    def _gradient(self, model: EMDR2ForOpenQA) -> Tensor:
        model.zero_grad()
        torch.manual_seed(0)
        model(**model.prepare(self._questions, self._answers, passages=self._read)).loss.backward()
        if missing := [name for name, weight in model.named_parameters() if weight.grad is None]:
            raise RuntimeError(f"{missing[0]} got no gradient")
        return torch.cat([weight.grad.flatten().cpu() for weight in model.parameters()])


def _on_cpu(model: EMDR2ForOpenQA) -> EMDR2ForOpenQA:
    model.config.precision = "fp32"
    return model.cpu()


def check_machine() -> bool:
    """Log the versions and the devices, and try each device on tiny models. The lines go to `logging`, as INFO.

    Returns:
        Whether every device computes what the CPU does.

    Example:
        >>> assert check_machine()
    """
    logger, passed = logging.getLogger(__name__), True
    logger.info("%s\n", "\n".join(describe_machine()))
    for outcome in run_trials():
        line = f"{'ok' if outcome.passed else 'FAILED':7}{outcome.place:12}{outcome.trial:15}{outcome.detail}"
        logger.info("%s", line)
        passed &= outcome.passed
    return passed


def run_trials() -> Iterator[Outcome]:
    with tempfile.TemporaryDirectory() as folder:
        trials = _Trials(Path(folder))
        for device in devices():
            for precision, tolerance in _TOLERANCE.items():
                for name, trial in trials.all().items():
                    model = copy.deepcopy(trials.model)
                    model.config.precision = precision
                    error, detail = _error(trial, model, device)
                    yield Outcome(f"{device} {precision}", name, error <= tolerance, detail)


def _error(
    trial: Callable[[EMDR2ForOpenQA], tuple[Tensor, Tensor]], model: EMDR2ForOpenQA, device: torch.device
) -> tuple[float, str]:
    """A trial's relative error, and that in words with any warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            found, expected = trial(model.to(device))
            error = float((found - expected).norm() / expected.norm())
            detail = f"differs by {error:.0e}"
        except Exception as failure:  # one broken path must not hide the others
            error, detail = math.inf, f"{type(failure).__name__}: {failure}"
    notes = dict.fromkeys(str(warning.message) for warning in caught if warning.category is UserWarning)
    return error, ". ".join([detail, *notes])
