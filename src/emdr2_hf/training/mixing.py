"""Keeping what a model knew before a run, by mixing its trained weights with the starting ones.

This is the weight-space ensembling of Wortsman et al. (2022).
"""

import torch

from emdr2_hf.training.tasks.base import Trainable


@torch.no_grad()
def mix_with_start(model: Trainable, start: Trainable, share: float) -> None:
    """Move each weight that the run has trained back by that share of the way."""
    starting_weights = dict(start.named_parameters())
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            weight.lerp_(starting_weights[name].to(weight), share)
