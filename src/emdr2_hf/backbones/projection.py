"""Dense layers between a tower's pooled vector and its normalisation, as sentence-transformers models may have."""

from collections import OrderedDict
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from emdr2_hf.errors import require_known

ACTIVATIONS = {kind.__name__: kind for kind in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.SiLU, nn.Sigmoid)}
PROJECTION = "pooled_projection"


def add_projection(tower: PreTrainedModel, layers: list[dict[str, Any]] | None) -> None:
    """The layers become a module of the tower, and so are shared, frozen, adapted and fingerprinted with it."""
    modules, width = [], tower.config.hidden_size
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
