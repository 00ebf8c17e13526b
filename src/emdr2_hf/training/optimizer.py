"""What trains, and its AdamW."""

import copy
import math
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel

from emdr2_hf.backbones.layers import trainable_parameters
from emdr2_hf.core.errors import InputError
from emdr2_hf.core.words import counted
from emdr2_hf.modeling.parts import span_reader_of
from emdr2_hf.ranking.terms import weight_parameters
from emdr2_hf.storage.files import reading, writing
from emdr2_hf.training.arguments import peak_rate
from emdr2_hf.training.run import Run
from emdr2_hf.training.workspace import Trainable

Groups = dict[str, list[torch.nn.Parameter]]  # by the name of their learning rate
_FILE = "optimizer.safetensors"
_UNREACHED_STEPS = 3  # LayerDrop and a mixture of experts leave some weights out of a single step


@contextmanager
def only_trained_weights(run: Run) -> Iterator[Groups]:
    """Freeze for now what the run leaves frozen, and yield the rest. What the caller has frozen stays so."""
    if run.trains("question_tower") != run.trains("passage_tower"):
        run.retriever.separate_towers()
    before = {parameter: parameter.requires_grad for parameter in run.model.parameters()}
    groups = {name: [weight for weight in group if before[weight]] for name, group in _trainable(run).items()}
    trained = set().union(*groups.values())
    if not (trained or run.only_calibrates):
        raise InputError("No weight that the run would train requires a gradient, so there is nothing to train.")
    try:
        for parameter in before:
            parameter.requires_grad_(parameter in trained)
            parameter.grad = None
        yield groups
    finally:
        run.model.eval()
        for parameter, learns in before.items():
            parameter.requires_grad_(learns)
            parameter.grad = None


def frozen_by_caller(run: Run) -> int:
    """How many of the weights that the run would train have `requires_grad` off."""
    return sum(weight.numel() for group in _trainable(run).values() for weight in group if not weight.requires_grad)


def _trainable(run: Run) -> Groups:
    groups = defaultdict[str, list[torch.nn.Parameter]](list)
    for name, part in trained_parts(run).items():
        groups["retriever" if name.endswith("tower") else name] += trainable_parameters(part)
    if run.args.reads and (run.trains_retriever or run.args.weights_only):
        groups["lexical"] = weight_parameters(run.retriever)
    fixed = _fixed_weights(run.model)
    span_reader = span_reader_of(run.model)
    if span_reader and run.args.span_reader_layers:
        fixed |= _below_top_layers(span_reader.extractor, run.args.span_reader_layers)
    # A shared tower comes twice.
    return {name: [weight for weight in dict.fromkeys(group) if weight not in fixed] for name, group in groups.items()}


def _below_top_layers(backbone: PreTrainedModel, count: int) -> set[torch.nn.Parameter]:
    """Empty if it has no more layers than that, or if they share their weights."""
    depth = backbone.config.num_hidden_layers
    stacks = [
        module for module in backbone.modules() if isinstance(module, torch.nn.ModuleList) and len(module) == depth
    ]
    if not stacks or count >= depth:
        return set()
    first = next(stacks[0][-count].parameters())
    return set(takewhile(lambda parameter: parameter is not first, backbone.parameters()))


def _fixed_weights(model: Trainable) -> set[torch.nn.Parameter]:
    """Those that the architecture never trains, such as sinusoidal positions. Loading forgets which they are."""
    with torch.device("meta"):
        blank = type(model)(copy.deepcopy(model.config))
    fixed = {name for name, parameter in blank.named_parameters() if not parameter.requires_grad}
    return {parameter for name, parameter in model.named_parameters() if name in fixed}


def trained_parts(run: Run) -> dict[str, torch.nn.Module]:
    owners: dict[str, Any] = dict.fromkeys(("reader", "span_reader"), run.model)
    owners |= dict.fromkeys(("question_tower", "passage_tower", "reranker"), run.retriever)
    return {name: getattr(owner, name) for name, owner in owners.items() if run.trains(name)}


class Optimizer:
    def __init__(self, run: Run, trained: Groups) -> None:
        self._args = run.args
        self._ranks = run.ranks
        self._accelerator = run.ranks.accelerator
        groups: list[dict[str, Any]] = []
        for part, parameters in trained.items():
            matrices = [parameter for parameter in parameters if parameter.ndim > 1]
            others = [parameter for parameter in parameters if parameter.ndim <= 1]
            groups.append({"params": matrices, "part": part, "weight_decay": run.args.weight_decay})
            groups.append({"params": others, "part": part, "weight_decay": 0.0})
        groups = [group for group in groups if group["params"]]
        self._parameters = [parameter for group in groups for parameter in group["params"]]
        names = {parameter: name for name, parameter in run.model.named_parameters()}
        self._names = [names[parameter] for parameter in self._parameters]
        self._unreached: deque[set[int]] = deque(maxlen=_UNREACHED_STEPS)
        self._untrained = set(names.values()) - set(self._names)
        # The fused update makes no temporary copies of the weights.
        fused = self._accelerator.device.type in ("cpu", "cuda")
        self._adamw = self._accelerator.prepare(torch.optim.AdamW(groups or [{"params": []}], fused=fused))

    def step(self, rate_factor: float, last: bool) -> dict[str, float]:
        """Update from all processes' gradients, unless they are not finite. Returns the values to log."""
        missing = self._ranks.sum_gradients(self._parameters)
        self._unreached.append(missing)
        never = set.intersection(*self._unreached)
        if never and (last or len(self._unreached) == _UNREACHED_STEPS):
            raise InputError(
                f"{counted(len(never), 'trainable weight gets', 'trainable weights get')} no gradient, such as "
                f"{self._names[min(never)]}. Freeze that part, or use an objective that trains it. If it should "
                "have one, try --precision fp32, and report the output of `emdr2 doctor`."
            )
        norm = float(self._accelerator.clip_grad_norm_(self._parameters, self._args.max_grad_norm or math.inf))
        rates = {}
        for group in self._adamw.param_groups:
            group["lr"] = rate_factor * peak_rate(self._args, group["part"])
            rates[f"{group['part']}_learning_rate"] = group["lr"]
        if math.isfinite(norm) or self._accelerator.scaler is not None:  # fp16's scaler skips, and adapts, by itself
            self._adamw.step()
        self._adamw.zero_grad()
        return {"grad_norm": norm} | rates

    def save(self, folder: Path) -> None:
        state = self._adamw.state_dict()["state"]
        with writing(folder):
            save_file({f"{self._names[n]}/{key}": t for n in state for key, t in state[n].items()}, folder / _FILE)

    def load(self, folder: Path) -> None:
        state: dict[int, dict[str, torch.Tensor]] = {}
        with reading(folder / _FILE):
            for path, tensor in load_file(folder / _FILE).items():
                name, _, key = path.rpartition("/")
                if name not in self._untrained:  # earlier releases kept a state for fixed weights too
                    state.setdefault(self._names.index(name), {})[key] = tensor.clone()
        self._adamw.load_state_dict(self._adamw.state_dict() | {"state": state})


@torch.no_grad()
def mix_with_start(run: Run, start: Trainable, share: float) -> None:
    """Move the trained readers and towers back by that share of the way, so that they keep what they knew.

    This is the weight-space ensembling of Wortsman et al. (2022). A trained re-ranker ranks other fields' passages as
    well as before, so it keeps all that it has learned, and so do the terms' weights.
    """
    parts = [part for name, part in trained_parts(run).items() if name != "reranker"]
    mixed = {weight for part in parts for weight in part.parameters() if weight.requires_grad}
    starting_weights = dict(start.named_parameters())
    for name, weight in run.model.named_parameters():
        if weight in mixed:
            weight.lerp_(starting_weights[name].to(weight), share)
