"""Every use of a library's private names. Each has a test in tests/test_internals.py that fails when they change.

Two larger ones are elsewhere: T5's blocks in `readers.engines`, and faiss's header in `faiss_search`.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from datasets import Dataset
    from pyarrow import Table
    from torch.nn import Module
    from transformers import PreTrainedConfig, PreTrainedModel


def sheet_part(sheet: Any) -> str:
    """The name, within its workbook's zip file, of a sheet that openpyxl has opened read-only."""
    return str(sheet._worksheet_path)


def build_part(kind: "type[PreTrainedModel]", config: "PreTrainedConfig") -> "PreTrainedModel":
    """A new model in its config's dtype and attention implementation."""
    return kind._from_config(config)


def scope_fp32_modules(model: "PreTrainedModel") -> None:
    """Keep each part's fp32 weights to that part. As they are, T5's "wo" would match BERT's word_embeddings too."""
    model._keep_in_fp32_modules = {
        f"{name}.*{pattern}" for name, part in model.named_children() for pattern in part._keep_in_fp32_modules or ()
    }


def keep_renamed_weights(model: "PreTrainedModel") -> None:
    """Stop `save_pretrained` from undoing the `key_mapping` that the model was loaded with."""
    model._weight_conversions = []


def mark_initialised(module: "Module") -> None:
    """Stop a parent's `post_init` from drawing the module's weights again."""
    module._is_hf_initialized = True  # type: ignore[assignment]


def forget_tie(model: "PreTrainedModel", weight: str) -> None:
    """Make `tie_weights` and `resize_token_embeddings` leave the weight of that name alone."""
    model._tied_weights_keys = {k: v for k, v in (model._tied_weights_keys or {}).items() if k != weight}
    model.all_tied_weights_keys.pop(weight, None)


def changes_in_place(module: "Module") -> list[int]:
    """How often each weight has been changed, as autograd counts it. That misses a change through `data`."""
    return [weight._version for weight in module.parameters()]


def has_forward_hooks(module: "Module") -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def is_offloaded(module: "Module") -> bool:
    """Whether Accelerate moves the module's weights or inputs when it is called."""
    return hasattr(module, "_hf_hook")


def row_order(dataset: "Dataset") -> "Table | None":
    """What `select` and `shuffle` have chosen from the dataset's table."""
    return dataset._indices


def reset_accelerate(keep_processes: bool) -> None:
    """Accelerate holds one device and precision for a whole process, and a second run may want others."""
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=not keep_processes)
