"""Two plug-ins. After `pip install examples/plugin`, train with `--objective best_passage --pooling max`."""

import math

from torch import Tensor

from emdr2_hf import ObjectiveInput


def best_passage(batch: ObjectiveInput) -> Tensor:
    """Hard EM: raise the probability of the one passage that best explains the answer."""
    joint = batch.token_log_probs.sum(-1) + batch.retrieval_log_probs
    return -batch.question_mean(joint.amax(1))


def largest(states: Tensor, mask: Tensor) -> Tensor:
    """Each feature's largest value over a text's tokens."""
    return states.masked_fill(mask[..., None] == 0, -math.inf).amax(1)
