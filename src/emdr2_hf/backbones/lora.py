"""Low-rank adapters, through peft. They are saved with the model, beside the weights that they adapt."""

import copy

from torch import nn
from transformers import Conv1D, PreTrainedModel

from emdr2_hf.errors import import_extra
from emdr2_hf.internals import mark_initialised


def add_lora(model: PreTrainedModel, rank: int) -> None:
    """Adapt the linear layers and freeze the rest. A rank of 0 does nothing."""
    if not rank:
        return
    peft, head = import_extra("peft", "lora"), model.get_output_embeddings()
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
