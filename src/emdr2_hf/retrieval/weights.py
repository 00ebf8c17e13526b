"""A passage's score is a weighted sum of named terms.

Search adds them up for its candidates. Training adds them up again, with gradients, for the hits.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from emdr2_hf.components.scorers import scorers
from emdr2_hf.configuration import EMDR2RetrieverConfig, reranks
from emdr2_hf.interfaces import Retriever

Scores = TypeVar("Scores", Tensor, np.ndarray)
_DENSE_WEIGHT = 0.25  # over the temperature: for unit vectors, hybrid retrieval starts at BM25 + 5 x cosine
_WEIGHTS = {"bm25": 1.0, "reranker": 2.5}


def total_score(terms: Mapping[str, Scores | None], weights: Mapping[str, Any]) -> Scores:
    """The sum of each scorer's term times its weight. A term that is None counts as 0."""
    first, *others = (weight * term for name, weight in weights.items() if (term := terms.get(name)) is not None)
    return sum(others, first)


def is_weighted(config: EMDR2RetrieverConfig) -> bool:
    """Whether the score is more than an inner product."""
    return bool(config.lexical or config.scorers or reranks(config))


def temperature(config: EMDR2RetrieverConfig) -> float:
    """What a total score is divided by to give the softmax's logit. Learned weights set that scale themselves."""
    return 1.0 if is_weighted(config) else float(config.retriever_temperature)


def add_factors(retriever: Retriever, device: torch.device) -> None:
    """Give each term the logarithm of the factor by which training has changed its weight, unless it has one."""
    config = retriever.config
    if (is_weighted(config) or config.cross_encoder) and not hasattr(retriever, "mixture"):  # of dense, and of BM25
        retriever.mixture = nn.Parameter(torch.zeros(2, dtype=torch.float32, device=device))
    for key in map(_key, [*(config.scorers or ()), *["reranker"] * (config.cross_encoder is not None)]):
        if key not in retriever.term_factors:
            retriever.term_factors[key] = nn.Parameter(torch.zeros((), dtype=torch.float32, device=device))


def forget_factor(retriever: Retriever, name: str) -> None:
    del retriever.term_factors[_key(name)]


def log_factors(retriever: Retriever) -> dict[str, Tensor]:
    """Those of the terms in use, by name. A term that was turned on after loading has none yet, which counts as 0."""
    config, zeros = retriever.config, torch.zeros(2, device=retriever.passage_tower.device)
    factors = dict(
        zip(("dense", "bm25")[: 1 + bool(config.lexical)], getattr(retriever, "mixture", zeros), strict=False)
    )
    others = [*(config.scorers or ()), *["reranker"] * reranks(config)]
    return factors | {name: retriever.term_factors.get(_key(name), zeros[0]) for name in others}


def factor_parameters(retriever: Retriever) -> list[nn.Parameter]:
    own: list[Any] = [getattr(retriever, "mixture", None), *log_factors(retriever).values()]
    return [factor for factor in own if isinstance(factor, nn.Parameter) and is_weighted(retriever.config)]


def scorer_weights(retriever: Retriever) -> dict[str, Any]:
    """The terms that a retriever uses, with their weights. A learned weight is a tensor."""
    config, weights = retriever.config, {}
    if not is_weighted(config):
        return {"dense": 1.0}
    for name, logarithm in log_factors(retriever).items():
        factor, start = logarithm.float().exp(), (config.initial_weights or {}).get(name) or _WEIGHTS.get(name)
        if name == "dense" and start is None:
            weights[name] = factor * _DENSE_WEIGHT / config.retriever_temperature
        else:
            weights[name] = factor * (start or scorers.get(name).weight)
    return weights


def first_stage(weights: Mapping[str, Any]) -> dict[str, Any]:
    return {name: weight for name, weight in weights.items() if name != "reranker"}


def _key(name: str) -> str:
    return f"of_{name.replace('.', '_')}"  # torch refuses dots, and the names of a module's own attributes
