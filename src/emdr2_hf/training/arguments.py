"""The settings of a training run. Each is a flag of `emdr2 train` and a key of a recipe."""

import math
from dataclasses import dataclass, field
from typing import Any

from emdr2_hf.errors import InputError, require_count, require_known
from emdr2_hf.evaluation.scoring import metric_names
from emdr2_hf.modeling.devices import PRECISIONS

PARTS = ("reader", "question_tower", "passage_tower")
_DEFAULT_RATES = {"retriever": 5e-5, "reader": 2e-4}


def _option(default: Any, help: str) -> Any:
    return field(default=default, metadata={"help": help})


@dataclass(frozen=True, kw_only=True)
class TrainingArguments:
    retriever: list[str] | None = _option(None, "encoder to start from, or a question and a passage encoder")
    reader: str | None = _option(None, "seq2seq model to start from")
    model: str | None = _option(None, "saved EMDR2 model to start from, in place of --retriever and --reader")
    passages: str | None = _option(None, "passages to index; not needed with an index")
    index: str | None = _option(None, "saved index to start from")
    accept_index_mismatch: bool = _option(False, "use an index that another encoder made")
    train_questions: str | None = _option(None, "questions and answers to train on")
    eval_questions: str | None = _option(None, "questions scored at intervals, which choose the best model")
    holdout: int = _option(0, "in place of --eval-questions, keep this many training questions aside")
    test_questions: str | None = _option(None, "questions scored only before and after, which choose nothing")
    output_dir: str | None = _option(None, "new or empty folder for the model, the log and the scores")

    batch_size: int = _option(8, "questions per optimiser step, over all processes")
    micro_batch_size: int | None = _option(None, "questions per forward pass (default: as many as have 32 passages)")
    epochs: float = _option(1.0, "passes over the training questions")
    max_steps: int | None = _option(None, "number of optimiser steps, in place of --epochs")
    learning_rate: float | None = _option(None, "peak rate of both parts")
    retriever_learning_rate: float | None = _option(None, "peak rate of the retriever (default: 5e-5)")
    reader_learning_rate: float | None = _option(None, "peak rate of the reader (default: 2e-4)")
    warmup_ratio: float = _option(0.05, "share of the steps over which the rates rise; then they fall linearly")
    weight_decay: float = _option(0.01, "AdamW's decay, on all but biases and norms")
    max_grad_norm: float = _option(1.0, "gradient clipping; 0 turns it off")
    dropout: bool = _option(True, "use the backbones' dropout")
    freeze: list[str] | None = _option(None, f"parts that do not train: {', '.join(PARTS)}")

    refresh_steps: int | None = _option(
        None, "steps between index refreshes; 0 for only the final one (default: derived)"
    )
    eval_steps: int | None = _option(None, "steps between evaluations; 0 for only first and last (default: derived)")
    metric: str = _option("f1", f"what makes a model the best: {', '.join(metric_names())}")
    log_with: list[str] | None = _option(None, "Accelerate trackers, such as tensorboard or wandb")
    precision: str = _option("auto", f"one of {', '.join(PRECISIONS)}; auto is bf16 on a GPU that has it, else fp32")
    seed: int = _option(1234, "seed of the data order, the held-out questions and dropout")

    def __post_init__(self) -> None:
        for name in ("train_questions", "output_dir"):
            if not getattr(self, name):
                raise InputError(f"--{name.replace('_', '-')} is required.")
        if (self.retriever or self.reader) if self.model else not (self.retriever and self.reader):
            raise InputError("Give either --model, or both --retriever and --reader.")
        if not (self.passages or self.index or self.model):
            raise InputError("Give --passages or --index.")
        if self.holdout and self.eval_questions:
            raise InputError("Give --eval-questions or --holdout, not both.")
        least = {
            "batch_size": 1,
            "micro_batch_size": 1,
            "max_steps": 1,
            "holdout": 0,
            "refresh_steps": 0,
            "eval_steps": 0,
            "seed": 0,
        }
        for name, minimum in least.items():
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name), minimum)
        for name, value in vars(self).items():
            if isinstance(value, float) and not 0 <= value < math.inf:
                raise InputError(f"{name} must be a number of at least 0, not {value}.")
        if not self.epochs or self.warmup_ratio > 1:
            raise InputError("epochs must be above 0, and warmup_ratio at most 1.")
        require_known("metric", self.metric, metric_names())
        require_known("precision", self.precision, PRECISIONS)
        for part in self.freeze or ():
            require_known("part to freeze", part, PARTS)
        if not any(map(self.trains, PARTS)):
            raise InputError("Every part is frozen, so there is nothing to train.")

    def trains(self, part: str) -> bool:
        return part not in (self.freeze or ())

    @property
    def trains_retriever(self) -> bool:
        return self.trains("question_tower") or self.trains("passage_tower")

    def peak_rate(self, part: str) -> float:
        """The learning rate of "retriever" or "reader"."""
        choices = (getattr(self, f"{part}_learning_rate"), self.learning_rate, _DEFAULT_RATES[part])
        return float(next(rate for rate in choices if rate is not None))
