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

from emdr2_hf._files import reading, writing
from emdr2_hf._words import counted
from emdr2_hf.backbones.lora import trainable_parameters
from emdr2_hf.errors import InputError
from emdr2_hf.interfaces import span_reader_of
from emdr2_hf.retrieval.weights import factor_parameters
from emdr2_hf.training.arguments import RunArguments
from emdr2_hf.training.ranks import Ranks
from emdr2_hf.training.tasks.base import Trainable, retriever_in

Groups = dict[str, list[torch.nn.Parameter]]  # by the name of their learning rate
_FILE = "optimizer.safetensors"
_UNREACHED_STEPS = 3  # LayerDrop and a mixture of experts leave some weights out of a single step


@contextmanager
def only_trained_weights(model: Trainable, args: RunArguments) -> Iterator[Groups]:
    """Freeze for now what the run leaves frozen, and yield the rest. What the caller has frozen stays so."""
    if args.trains("question_tower") != args.trains("passage_tower"):
        retriever_in(model).separate_towers()
    before = {parameter: parameter.requires_grad for parameter in model.parameters()}
    groups = {name: [p for p in group if before[p]] for name, group in _trainable(model, args).items()}
    trained = set().union(*groups.values())
    if not (trained or args.only_calibrates):
        raise InputError("No weight that the run would train requires a gradient, so there is nothing to train.")
    try:
        for parameter in before:
            parameter.requires_grad_(parameter in trained).grad = None
        yield groups
    finally:
        model.eval()
        for parameter, learns in before.items():
            parameter.requires_grad_(learns).grad = None


def frozen_by_caller(model: Trainable, args: RunArguments) -> int:
    """How many of the weights that the run would train have `requires_grad` off."""
    return sum(p.numel() for group in _trainable(model, args).values() for p in group if not p.requires_grad)


def _trainable(model: Trainable, args: RunArguments) -> Groups:
    groups, fixed = defaultdict[str, list[torch.nn.Parameter]](list), _fixed_weights(model)
    for name, part in trained_parts(model, args).items():
        groups["retriever" if name.endswith("tower") else name] += trainable_parameters(part)
    if (span_reader := span_reader_of(model)) and args.span_reader_layers:
        fixed |= _below_top_layers(span_reader.extractor, args.span_reader_layers)
    if args.reads and (args.trains_retriever or args.weights_only):
        groups["lexical"] = factor_parameters(retriever_in(model))
    # A shared tower comes twice.
    return {name: [p for p in dict.fromkeys(group) if p not in fixed] for name, group in groups.items()}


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


def trained_parts(model: Trainable, args: RunArguments) -> dict[str, torch.nn.Module]:
    retriever = retriever_in(model)
    owners = dict.fromkeys(("reader", "span_reader"), model)
    owners |= dict.fromkeys(("question_tower", "passage_tower", "reranker"), retriever)
    return {name: getattr(owner, name) for name, owner in owners.items() if args.trains(name)}


class Optimizer:
    def __init__(self, model: Trainable, trained: Groups, args: RunArguments, ranks: Ranks) -> None:
        self._args, self._ranks, self._accelerator = args, ranks, ranks.accelerator
        groups: list[dict[str, Any]] = [
            {"params": members, "part": part, "weight_decay": args.weight_decay if decays else 0.0}
            for part, parameters in trained.items()
            for decays in (True, False)
            if (members := [p for p in parameters if (p.ndim > 1) == decays])
        ]
        self._parameters = [parameter for group in groups for parameter in group["params"]]
        names = {parameter: name for name, parameter in model.named_parameters()}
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
        if (last or len(self._unreached) == _UNREACHED_STEPS) and (never := set.intersection(*self._unreached)):
            raise InputError(
                f"{counted(len(never), 'trainable weight gets', 'trainable weights get')} no gradient, such as "
                f"{self._names[min(never)]}. Freeze that part, or use an objective that trains it. If it should "
                "have one, try --precision fp32, and report the output of `emdr2 doctor`."
            )
        norm = float(self._accelerator.clip_grad_norm_(self._parameters, self._args.max_grad_norm or math.inf))
        rates = {}
        for group in self._adamw.param_groups:
            group["lr"] = rates[f"{group['part']}_learning_rate"] = rate_factor * self._args.peak_rate(group["part"])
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
