"""The interface between a task and the loop."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from datasets import Dataset

from emdr2_hf.modeling.retrieval import Retrieval
from emdr2_hf.training.arguments import TrainingArguments
from emdr2_hf.training.ranks import Ranks


class Task(ABC):
    def __init__(self, model: Any, examples: Dataset, args: TrainingArguments, ranks: Ranks) -> None:
        self.model, self.examples, self.args, self.ranks = model, examples, args, ranks

    @abstractmethod
    def backward(self, rows: list[int], random: np.random.Generator, retrieval: Retrieval | None) -> dict[str, float]:
        """Add this process's share of the gradient for the global batch `rows`, and return its share of each loss.

        Every process is called with the same arguments, and must make the same random choices.
        """
