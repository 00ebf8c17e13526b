"""The settings of a run. Each is a flag of `emdr2 train` or `emdr2 pretrain`, and a key of a recipe."""

import math
from dataclasses import Field, dataclass, field, fields
from typing import Any

from emdr2_hf.errors import InputError, require_count, require_known
from emdr2_hf.evaluation.scoring import metric_names
from emdr2_hf.index.build import DTYPES
from emdr2_hf.modeling.devices import PRECISIONS
from emdr2_hf.modeling.lengths import SPLITS

PARTS = ("reader", "question_tower", "passage_tower")
TASKS = ("qa", "mss", "ict", "dpr")
READING = ("qa", "mss")
TASK_DEFAULTS: dict[str, dict[str, Any]] = {
    task: {} if task in READING else {"batch_size": 32, "metric": "recall@20"} for task in TASKS
}
_DEFAULT_RATES = {"retriever": 5e-5, "reader": 2e-4, "lexical": 1e-2}
_AT_LEAST_ONE = ("batch_size", "micro_batch_size", "max_steps", "keep_checkpoints", "timeout", "tag_passages")


def _option(default: Any, help: str, tasks: tuple[str, ...] = TASKS, *, free: bool = False) -> Any:
    """A `free` setting may change when a run is resumed. Data and models are compared by content, not by name."""
    return field(default=default, metadata={"help": help, "tasks": tasks, "free": free})


@dataclass(frozen=True, kw_only=True)
class TrainingArguments:
    task: str = _option("qa", "", ())
    retriever: list[str] | None = _option(None, "encoder, pair of encoders or saved retriever to start from", free=True)
    reader: str | None = _option(None, "seq2seq model or saved reader to start from", READING, free=True)
    model: str | None = _option(None, "saved model to start from, in place of --retriever and --reader", free=True)
    passages: str | None = _option(None, "passages or documents to index", free=True)
    passage_columns: list[str] | None = _option(None, "names of their columns, as in text=body id=key", free=True)
    split: str = _option("auto", "auto splits the documents that an encoder would cut; never splits nothing")
    index: str | None = _option(None, "saved index to start from", READING, free=True)
    accept_index_mismatch: bool = _option(False, "use an index that another encoder made", READING)
    index_dtype: str | None = _option(None, "float32 or float16 (default: as the given index, else float32)")
    train_questions: str | None = _option(None, "questions and answers to train on", ("qa", "dpr"), free=True)
    eval_questions: str | None = _option(None, "questions scored at intervals, which choose the best model", free=True)
    holdout: int = _option(0, "in place of --eval-questions, keep this many training questions aside", ("qa",))
    test_questions: str | None = _option(None, "questions scored only before and after", free=True)
    question_columns: list[str] | None = _option(None, "names of their columns, as in answers=gold", free=True)
    output_dir: str | None = _option(None, "new or empty folder, or that of the run to resume", free=True)

    batch_size: int = _option(8, "questions per optimiser step, over all processes")
    micro_batch_size: int | None = _option(
        None, "questions per forward pass (default: as many as have 32 passages)", READING, free=True
    )
    epochs: float = _option(1.0, "passes over the training examples")
    max_steps: int | None = _option(None, "number of optimiser steps, in place of --epochs")
    learning_rate: float | None = _option(None, "peak rate of the retriever and the reader")
    retriever_learning_rate: float | None = _option(None, "peak rate of the retriever (default: 5e-5)")
    reader_learning_rate: float | None = _option(None, "peak rate of the reader (default: 2e-4)", READING)
    lexical_learning_rate: float | None = _option(None, "peak rate of the two hybrid weights (default: 1e-2)", READING)
    warmup_ratio: float = _option(0.05, "share of the steps over which the rates rise; then they fall linearly")
    weight_decay: float = _option(0.01, "AdamW's decay, on all but biases and norms")
    max_grad_norm: float = _option(1.0, "gradient clipping; 0 turns it off")
    dropout: bool = _option(True, "use the backbones' dropout")
    freeze: list[str] | None = _option(None, f"parts that do not train: {', '.join(PARTS)}")
    seed: int = _option(1234, "seed of the data order, the held-out questions and dropout")

    refresh_steps: int | None = _option(
        None, "steps between index refreshes; 0 for only the final one (default: derived)", READING
    )
    async_refresh: bool = _option(False, "embed a snapshot while training goes on; swap at the next refresh", READING)
    refresh_devices: list[str] | None = _option(
        None, "devices for that, taken in turn by a machine's processes (default: their own)", READING, free=True
    )
    eval_steps: int | None = _option(None, "steps between evaluations; 0 for only first and last (default: derived)")
    metric: str = _option("f1", f"what makes a model the best: {', '.join(metric_names())}")
    checkpoint_steps: int | None = _option(None, "steps between checkpoints (default: every ten minutes)", free=True)
    keep_checkpoints: int = _option(2, "how many of the latest to keep, besides the best", free=True)
    timeout: int = _option(1800, "seconds that processes wait to connect or to sum gradients", free=True)
    log_with: list[str] | None = _option(None, "Accelerate trackers, such as tensorboard or wandb", free=True)
    device: str = _option("auto", "auto, cpu, cuda, cuda:1 or mps", free=True)
    precision: str | None = _option(
        None, f"{', '.join(PRECISIONS)} (default: Accelerate's, else the model's own, else auto)", free=True
    )
    push_to_hub: bool = _option(False, "upload the finished model", free=True)
    hub_model_id: str | None = _option(None, "repository to upload to (default: the folder's name)", free=True)
    hub_private: bool = _option(False, "create the repository as private", free=True)
    with_index: bool = _option(False, "upload the passages and their index too", READING, free=True)

    language: str = _option("en", "of the passages, for finding sentences", ("ict", "mss"))
    keep_sentence: float = _option(0.1, "share of passages that keep the sentence asked about", ("ict",))
    hard_negatives: int = _option(1, "per question", ("dpr",))
    mask_share: float = _option(0.15, "share of a sentence's entity words to mask; at least one span is", ("mss",))
    tagger: str = _option("ner", "span tagger: ner, patterns or a plug-in", ("mss",))
    tagger_model: str = _option("dslim/bert-base-NER", "its token-classification model", ("mss",))
    tag_passages: int | None = _option(None, "tag a random sample (default: as many as --max-steps needs)", ("mss",))
    tag_cache: str | None = _option(None, "folder for the tags (default: in Hugging Face's cache)", ("mss",), free=True)
    tagged: str | None = _option(None, "pre-tagged JSON Lines, in place of a tagger", ("mss",), free=True)

    def __post_init__(self) -> None:
        if (self.retriever or self.reader) if self.model else not (self.retriever and (self.reader or not self.reads)):
            raise InputError(f"Give either --model, or --retriever{' and --reader' if self.reads else ''}.")
        if self.holdout and self.eval_questions:
            raise InputError("Give --eval-questions or --holdout, not both.")
        if self.refresh_devices and not self.async_refresh:
            raise InputError("--refresh-devices needs --async-refresh.")
        for name, value in vars(self).items():
            if type(value) is int:
                require_count(name, value, int(name in _AT_LEAST_ONE))
            if isinstance(value, float) and not 0 <= value < math.inf:
                raise InputError(f"{name} must be a number of at least 0, not {value}.")
        if not self.epochs or max(self.warmup_ratio, self.keep_sentence, self.mask_share) > 1:
            raise InputError("epochs must be above 0, and warmup_ratio, keep_sentence and mask_share at most 1.")
        require_known("metric", self.metric, [name for name in metric_names() if self.reads or "recall" in name])
        require_known("precision", self.precision or "auto", PRECISIONS)
        require_known("split", self.split, SPLITS)
        require_known("index_dtype", self.index_dtype or DTYPES[0], DTYPES)
        for part in self.freeze or ():
            require_known("part to freeze", part, PARTS)
        if not any(map(self.trains, PARTS)):
            raise InputError("Every part is frozen or unused, so there is nothing to train.")

    def require_data_and_folder(self) -> None:
        needed = {"qa": "train_questions", "dpr": "train_questions", "ict": "passages"}.get(self.task)
        for name in filter(None, (needed, "output_dir")):
            if not getattr(self, name):
                raise InputError(f"--{name.replace('_', '-')} is required.")

    @classmethod
    def options(cls, task: str) -> list[Field[Any]]:
        return [option for option in fields(cls) if task in option.metadata["tasks"]]

    @property
    def reads(self) -> bool:
        """Whether the task has a reader."""
        return self.task in READING

    def trains(self, part: str) -> bool:
        return part not in (self.freeze or ()) and (self.reads or part != "reader")

    @property
    def trains_retriever(self) -> bool:
        return self.trains("question_tower") or self.trains("passage_tower")

    def peak_rate(self, part: str) -> float:
        """The learning rate of "retriever", "reader" or "lexical"."""
        shared = None if part == "lexical" else self.learning_rate
        choices = (getattr(self, f"{part}_learning_rate"), shared, _DEFAULT_RATES[part])
        return float(next(rate for rate in choices if rate is not None))

    def binding(self) -> dict[str, Any]:
        """The settings that a resumed run must share with the first."""
        return {option.name: getattr(self, option.name) for option in fields(self) if not option.metadata["free"]}
