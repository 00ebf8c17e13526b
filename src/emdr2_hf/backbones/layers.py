"""The layers that are added to a backbone: pooling, a projection, and low-rank adapters."""

import copy
import math
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers import Conv1D, PreTrainedModel

from emdr2_hf.core.errors import import_extra
from emdr2_hf.core.internals import mark_initialised
from emdr2_hf.core.registry import Registry
from emdr2_hf.core.validation import require_known

# Poolers turn token states [texts, tokens, width] and their mask [texts, tokens] into one vector per text.


def largest_of_tokens(states: Tensor, mask: Tensor) -> Tensor:
    return states.masked_fill(mask.unsqueeze(-1) == 0, -math.inf).amax(1)


def last_token(states: Tensor, mask: Tensor) -> Tensor:
    return states.take_along_dim(mask.sum(1)[:, None, None] - 1, 1)[:, 0]


poolers: Registry[Callable[[Tensor, Tensor], Tensor]] = Registry(
    "pooling", "poolers", defaults={"max": largest_of_tokens, "lasttoken": last_token}
)


@poolers.register("cls")
def first_token(states: Tensor, mask: Tensor) -> Tensor:
    return states[:, 0]


@poolers.register("mean")
def mean_of_tokens(states: Tensor, mask: Tensor) -> Tensor:
    weights = mask.unsqueeze(-1).to(states.dtype)
    return (states * weights).sum(1) / weights.sum(1)


# Dense layers between a tower's pooled vector and its normalisation, as sentence-transformers models may have.


ACTIVATIONS = {kind.__name__: kind for kind in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.SiLU, nn.Sigmoid)}
PROJECTION = "pooled_projection"


def add_projection(tower: PreTrainedModel, layers: list[dict[str, Any]] | None) -> None:
    """The layers become a module of the tower, and so are shared, frozen, adapted and fingerprinted with it."""
    modules = []
    width = tower.config.hidden_size
    for layer in layers or ():
        require_known("activation", layer["activation"], ACTIVATIONS)
        linear = nn.Linear(width, layer["width"], layer["bias"], device=tower.device, dtype=tower.dtype)
        modules.append(nn.Sequential(OrderedDict(linear=linear, activation=ACTIVATIONS[layer["activation"]]())))
        width = layer["width"]
    if modules:
        tower.add_module(PROJECTION, nn.Sequential(*modules))


def projection(tower: PreTrainedModel) -> nn.Sequential:
    """A tower's layers. With none, this changes nothing."""
    return getattr(tower, PROJECTION, None) or nn.Sequential()


def load_projection(tower: PreTrainedModel, weights: list[dict[str, Tensor]]) -> None:
    """From each Dense module's state, as sentence-transformers saves it."""
    for layer, state in zip(projection(tower), weights, strict=True):
        linear: Any = getattr(layer.linear, "base_layer", layer.linear)  # inside its adapter, if it has one
        linear.load_state_dict({name.removeprefix("linear."): value for name, value in state.items()})


# Low-rank adapters, through peft. They are saved with the model, beside the weights that they adapt.


def add_lora(model: PreTrainedModel, rank: int) -> None:
    """Adapt the linear layers and freeze the rest. A rank of 0 does nothing."""
    if not rank:
        return
    peft = import_extra("peft", "lora")
    head = model.get_output_embeddings()
    # The fast path reads the weights of T5's cross-attention keys and values directly, so these stay plain.
    targets = [
        name
        for name, module in model.named_modules()
        if type(module) in (nn.Linear, Conv1D)
        and module is not head
        and not name.endswith(("DecAttention.k", "DecAttention.v"))
    ]
    transposed = any(type(module) is Conv1D for module in model.modules())  # as GPT-2 stores its weights
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets, fan_in_fan_out=transposed)
    peft.inject_adapter_in_model(config, model)
    for name, module in model.named_modules():
        if ".lora_" in name:
            mark_initialised(module)  # or a parent's post_init would fill the adapters' zeros with noise


def trainable_parameters(module: nn.Module) -> list[nn.Parameter]:
    """A module's adapters if it has any, else all its parameters."""
    return [parameter for name, parameter in module.named_parameters() if ".lora_" in name] or list(module.parameters())


def merged(model: PreTrainedModel) -> PreTrainedModel:
    """A plain model with the same function: a copy with the adapters folded in, if there are any."""
    if not hasattr(model, "peft_config"):
        return model
    model = copy.deepcopy(model)
    for name, module in list(model.named_modules()):
        if hasattr(module, "base_layer"):
            module.merge()
            model.set_submodule(name, module.base_layer)
    del model.peft_config
    return model
