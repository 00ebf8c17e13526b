"""A calibration as a config holds it, and what it belongs to."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash
from transformers import PreTrainedModel

from emdr2_hf.configuration import settings_of
from emdr2_hf.errors import InputError, warn
from emdr2_hf.interfaces import reader_of

# Settings that change no answer: those of speed, of training, and the thresholds.
_NO_EFFECT = ("low_memory", "fast_path", "precision", "reader_by_name", "shared_towers", "objective", "pool_size")
_ALSO_NONE = ("pool_picks", "neighbors_in_likelihoods", "min_score", "min_confidence", "min_relevance", "gradient_mass")
_SAMPLED = 256  # values of each tensor


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """Logistic regressions from an answer's signals to whether it is right."""

    scores: dict[str, dict[str, Any]]  # each `Score`, by its role
    min_f1: float
    questions: str  # the `question_mark` of each one that it was fitted to
    state: dict[str, Any]  # `state_of` the model
    reader: str | None  # a digest of the reader, if it was not the model's own
    reader_name: str = "its name was not recorded"


def question_mark(question: str) -> str:
    return xxhash.xxh32_hexdigest(question.strip().encode())


def state_of(model: PreTrainedModel) -> dict[str, Any]:
    """All that the answers of a model or a reader depend on, but the passages."""
    settings = {k: v for k, v in settings_of(model.config).items() if k not in (*_NO_EFFECT, *_ALSO_NONE)}
    writing = model.generation_config.to_diff_dict().items() if reader_of(model) else ()
    generation = {key: value for key, value in writing if not key.startswith(("_", "transformers_"))}
    state = settings | {"generation_config": generation}
    if not any(parameter.is_meta for parameter in model.parameters()):  # offloaded weights cannot be looked at
        state["weights"] = _sampled_digest(model)
    return dict(json.loads(json.dumps(state, default=str)))


def current_calibration(model: PreTrainedModel) -> Calibration | None:
    """The model's calibration. If the model has changed since it was fitted, it is dropped."""
    if (saved := getattr(model.config, "calibration", None)) is None:
        return None
    try:
        calibration, now = Calibration(**saved), state_of(model)
        changed = [name for name, value in calibration.state.items() if now.get(name, value) != value]
    except (TypeError, AttributeError) as error:
        raise InputError(f"The calibration in this model's config is damaged: {error}") from None
    if not changed:
        return calibration
    model.config.calibration = None
    warn(f"The calibration is dropped, since it was fitted with other {', '.join(changed)}. Calibrate again.")
    return None


def _sampled_digest(model: PreTrainedModel) -> str:
    """Quick enough for every answer. Training changes it; a cast to bf16, or a copy of a tower, does not."""
    tensors = [p.detach().reshape(-1) for p in model.parameters()]
    samples = [tensor[:: max(1, len(tensor) // _SAMPLED)].to(model.device, torch.bfloat16) for tensor in tensors]
    parts = np.split(torch.cat(samples).view(torch.int16).cpu().numpy(), np.cumsum(list(map(len, samples)))[:-1])
    return xxhash.xxh3_64_hexdigest(b"".join(sorted({part.astype("<i2").tobytes() for part in parts})))
