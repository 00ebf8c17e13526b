"""The interface between a task and the loop."""

from abc import ABC, abstractmethod

import numpy as np
from datasets import Dataset

from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.modeling.retriever import EMDR2Retriever
from emdr2_hf.retrieval.search import Retrieval
from emdr2_hf.training.arguments import RunArguments
from emdr2_hf.training.ranks import Ranks

Trainable = EMDR2ForOpenQA | EMDR2Retriever


def retriever_in(model: Trainable) -> EMDR2Retriever:
    return model.retriever if isinstance(model, EMDR2ForOpenQA) else model


class Task(ABC):
    def __init__(self, model: Trainable, examples: Dataset, args: RunArguments, ranks: Ranks) -> None:
        self.model, self.examples, self.args, self.ranks = model, examples, args, ranks

    @abstractmethod
    def backward(self, rows: list[int], random: np.random.Generator, retrieval: Retrieval | None) -> dict[str, float]:
        """Add this process's share of the gradient for the global batch `rows`, and return its share of each loss.

        Every process is called with the same arguments, and must make the same random choices.
        """
