"""Two plug-ins. After `pip install examples/plugin`, train with `--objective best_passage --pooling mean_and_max`."""

import math

from torch import Tensor

from emdr2_hf import ObjectiveInput


def best_passage(batch: ObjectiveInput) -> Tensor:
    """Hard EM: raise the probability of the one passage that best explains the answer."""
    joint = batch.token_log_probs.sum(-1) + batch.retrieval_log_probs
    return -batch.question_mean(joint.amax(1))


def mean_and_max(states: Tensor, mask: Tensor) -> Tensor:
    """Each feature's mean over a text's tokens, plus its largest value."""
    absent = mask[..., None] == 0
    return states.masked_fill(absent, 0).sum(1) / mask.sum(1, keepdim=True) + states.masked_fill(
        absent, -math.inf
    ).amax(1)
