"""The settings of a run. Each is a flag of `emdr2 train` or `emdr2 pretrain`, and a key of a recipe."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, Field, dataclass, field, fields, replace
from typing import Annotated, Any

from emdr2_hf.core.errors import InputError
from emdr2_hf.core.settings import DEFAULT_PRESET, PRECISIONS, PRESETS, SPLITTING, VECTOR_DTYPES
from emdr2_hf.core.validation import Count, Positive, Share, checked, one_of, require_known, require_not_negative
from emdr2_hf.metrics.text import METRICS

PARTS = ("reader", "span_reader", "question_tower", "passage_tower", "reranker")
TASKS = ("qa", "mss", "ict", "dpr")
READING = ("qa", "mss")
TASK_DEFAULTS: dict[str, dict[str, Any]] = {
    task: {"batch_size": 8, "metric": "f1"} if task in READING else {"batch_size": 32, "metric": "recall@20"}
    for task in TASKS
}
_DEFAULT_RATES = {"retriever": 5e-5, "reranker": 2e-5, "reader": 2e-4, "span_reader": 3e-5, "lexical": 1e-2}
_RIVALS = (
    ("eval_questions", "holdout"),
    ("model", "retriever"),
    ("model", "reader"),
    ("model", "span_reader"),
    ("model", "preset"),
)
_OF_SERVERS = ("teacher_endpoint", "generator_endpoint", "request", "max_requests")
_TASKS_OF: dict[Field[Any], tuple[str, ...]] = {}
_FIXED: list[Field[Any]] = []


def _option(default: Any, help: str, tasks: tuple[str, ...] = TASKS, *, may_change: bool = False) -> Any:
    """`may_change` says that a resumed run may have another value. Data and models are compared by their content."""
    option = field(default=default, metadata={"help": help})  # HfArgumentParser would trip over other metadata
    _TASKS_OF[option] = tasks
    if not may_change:
        _FIXED.append(option)
    return option


def _require_part(name: str, value: Any) -> None:
    require_known("part to freeze", value, PARTS)


def _require_less_than_all(name: str, value: Any) -> None:
    require_not_negative(name, value)
    if value >= 1:
        raise InputError(f"{name} must be below 1, not {value}: nothing learned would be left.")


@dataclass
class EMDR2TrainingArguments:
    """How `EMDR2Trainer` trains. The fields are the flags of `emdr2 train` and `emdr2 pretrain`, whose help lists them.

    Those that name a model or data, such as `model` and `train_questions`, serve where the trainer is given none.

    Args:
        output_dir: a new or empty folder, or that of the run to resume.
        task: "qa" for questions and answers; "ict", "mss" or "dpr" to pre-train.
        model_settings: settings such as `top_k` for a model that the trainer loads itself.

    Example:
        >>> args = EMDR2TrainingArguments("run", max_steps=200, holdout=100, freeze=["passage_tower"])
    """

    output_dir: str | None = _option(None, "new or empty folder, or that of the run to resume", may_change=True)
    _: KW_ONLY
    task: str = "qa"
    model_settings: dict[str, Any] = field(default_factory=dict)
    preset: Annotated[str, one_of(*PRESETS)] | None = _option(
        None,
        f"{' or '.join(PRESETS)}: a model with its rates (default: {DEFAULT_PRESET}, if none is named)",
        READING,
        may_change=True,
    )
    retriever: list[str] | None = _option(
        None, "encoder, pair of encoders or saved retriever to start from", may_change=True
    )
    reader: str | None = _option(None, "seq2seq, decoder-only or saved reader to start from", READING, may_change=True)
    reranker: str | None = _option(None, "cross-encoder to add to the model", READING, may_change=True)
    span_reader: str | None = _option(
        None, "extractive model to read beside the reader, or none to leave out a preset's", READING, may_change=True
    )
    model: str | None = _option(
        None, "saved model to start from, in place of --retriever and --reader", may_change=True
    )
    passages: str | None = _option(None, "passages or documents to index", may_change=True)
    passage_columns: list[str] | None = _option(None, "names of their columns, as in text=body id=key", may_change=True)
    exclude: list[str] | None = _option(None, "what to leave out of their folder, as in .gitignore", may_change=True)
    split: Annotated[str, one_of(*SPLITTING)] = _option(
        "auto", "auto splits the documents that an encoder would cut; never splits nothing"
    )
    index: str | None = _option(None, "saved index to start from", READING, may_change=True)
    accept_index_mismatch: bool = _option(False, "use an index that another encoder made", READING)
    index_dtype: Annotated[str, one_of(*VECTOR_DTYPES)] | None = _option(
        None, "float32 or float16 (default: as the given index, else float32)"
    )
    train_questions: str | None = _option(None, "questions and answers to train on", ("qa", "dpr"), may_change=True)
    eval_questions: str | None = _option(
        None, "questions scored at intervals, which choose the best model", may_change=True
    )
    holdout: int | None = _option(
        None, "in place of --eval-questions, training questions to keep aside (default: by their number)", ("qa",)
    )
    test_questions: str | None = _option(None, "questions scored only before and after", may_change=True)
    question_columns: list[str] | None = _option(None, "names of their columns, as in answers=gold", may_change=True)
    generate_questions: int = _option(0, "let a model write so many training questions from the passages", ("qa",))
    generator: str | None = _option(None, "the model that writes them (default: the reader)", ("qa",), may_change=True)
    generator_endpoint: str | None = _option(None, "OpenAI-compatible server that has it", ("qa",), may_change=True)
    teacher: str | None = _option(None, "frozen model that judges passages for the retriever", ("qa",), may_change=True)
    teacher_endpoint: str | None = _option(None, "OpenAI-compatible server that has it", ("qa",), may_change=True)
    request: str | None = _option(
        None, "JSON with further fields of each request to both; null leaves one out", ("qa",), may_change=True
    )
    max_requests: Count | None = _option(
        None, "how many may be under way at once (default: 8)", ("qa",), may_change=True
    )
    cache_dir: str | None = _option(
        None, "folder for the work of both (default: in Hugging Face's cache)", ("qa",), may_change=True
    )

    batch_size: Count = _option(None, "questions per optimiser step, over all processes")
    micro_batch_size: Count | None = _option(
        None, "questions per forward pass (default: what a GPU holds, else 32 passages)", READING, may_change=True
    )
    epochs: Positive = _option(1.0, "passes over the training examples")
    max_steps: Count | None = _option(None, "number of optimiser steps, in place of --epochs")
    learning_rate: float | None = _option(None, "peak rate of the retriever, the re-ranker and the readers")
    retriever_learning_rate: float | None = _option(None, "peak rate of the retriever (default: 5e-5)")
    reranker_learning_rate: float | None = _option(None, "peak rate of the re-ranker (default: 2e-5)", READING)
    reader_learning_rate: float | None = _option(None, "peak rate of the reader (default: 2e-4)", READING)
    span_reader_learning_rate: float | None = _option(None, "peak rate of the span reader (default: 3e-5)", ("qa",))
    lexical_learning_rate: float | None = _option(None, "peak rate of the terms' weights (default: 1e-2)", READING)
    warmup_ratio: Share = _option(0.05, "share of the steps over which the rates rise; then they fall linearly")
    weight_decay: float = _option(0.01, "AdamW's decay, on all but biases and norms")
    max_grad_norm: float = _option(1.0, "gradient clipping; 0 turns it off")
    dropout: bool = _option(True, "use the backbones' dropout")
    freeze: list[Annotated[str, _require_part]] | None = _option(None, f"parts that do not train: {', '.join(PARTS)}")
    span_reader_layers: Count | None = _option(None, "how many of its top layers train (default: all)", ("qa",))
    keep_start: Annotated[float, _require_less_than_all] | None = _option(
        None,
        "share of the starting readers and towers to mix back in at the end (default: 0)",
        ("qa",),
        may_change=True,
    )
    fit_weights: int = _option(0, "as a first step, fit the terms' weights to so many training questions", ("qa",))
    weights_only: bool = _option(False, "take no other step; the fit then has 200 questions by default", ("qa",))
    calibrate: bool = _option(True, "end by fitting the confidence to the eval questions", ("qa",), may_change=True)
    seed: int = _option(1234, "seed of the data order, the held-out questions and dropout")

    refresh_steps: int | None = _option(
        None, "steps between index refreshes; 0 for only the final one (default: derived)", READING
    )
    async_refresh: bool = _option(False, "embed a snapshot while training goes on; swap at the next refresh", READING)
    refresh_devices: list[str] | None = _option(
        None, "devices for that, taken in turn by a machine's processes (default: their own)", READING, may_change=True
    )
    eval_steps: int | None = _option(None, "steps between evaluations; 0 for only first and last (default: derived)")
    metric: str = _option(None, f"what makes a model the best: {', '.join(METRICS)}")
    checkpoint_steps: int | None = _option(
        None, "steps between checkpoints (default: every ten minutes)", may_change=True
    )
    keep_checkpoints: Count = _option(2, "how many of the latest to keep, besides the best", may_change=True)
    timeout: Count = _option(1800, "seconds that processes wait to connect or to sum gradients", may_change=True)
    log_with: list[str] | None = _option(None, "Accelerate trackers, such as tensorboard or wandb", may_change=True)
    device: str = _option("auto", "auto, cpu, cuda, cuda:1 or mps", may_change=True)
    precision: Annotated[str, one_of(*PRECISIONS)] | None = _option(
        None, f"{', '.join(PRECISIONS)} (default: Accelerate's, else the model's own, else auto)", may_change=True
    )
    push_to_hub: bool = _option(False, "upload the finished model", may_change=True)
    hub_model_id: str | None = _option(None, "repository to upload to (default: the folder's name)", may_change=True)
    hub_private: bool | None = _option(None, "a private repository (default: if --with-index)", may_change=True)
    with_index: bool = _option(False, "upload the passages and their index too", may_change=True)

    language: str = _option("en", "of the passages, for finding sentences", ("ict", "mss"))
    keep_sentence: Share = _option(0.1, "share of passages that keep the sentence asked about", ("ict",))
    hard_negatives: int = _option(1, "per question", ("dpr",))
    mask_share: Share = _option(0.15, "share of a sentence's entity words to mask; at least one span is", ("mss",))
    tagger: str = _option("ner", "span tagger: ner, patterns or a plug-in", ("mss",))
    tagger_model: str = _option("dslim/bert-base-NER", "its token-classification model", ("mss",))
    tag_passages: Count | None = _option(None, "tag a random sample (default: as many as --max-steps needs)", ("mss",))
    tag_cache: str | None = _option(
        None, "folder for the tags (default: in Hugging Face's cache)", ("mss",), may_change=True
    )
    tagged: str | None = _option(None, "pre-tagged JSON Lines, in place of a tagger", ("mss",), may_change=True)

    def __post_init__(self) -> None:
        require_known("task", self.task, TASKS)
        for option in _TASKS_OF:
            self._settle(option)
        require_known("metric", self.metric, [name for name in METRICS if self.reads or "recall" in name])
        self._require_consistent()

    @property
    def reads(self) -> bool:
        """Whether the task has a reader."""
        return self.task in READING

    def _settle(self, option: Field[Any]) -> None:
        """Check a field's value. None stands for its default."""
        value = getattr(self, option.name)
        if value is None:
            value = TASK_DEFAULTS[self.task].get(option.name, option.default)
        else:
            # HfArgumentParser strips the rules from a field's own `type`.
            value = checked(option.name, EMDR2TrainingArguments.__annotations__[option.name], value)
        if self.task not in _TASKS_OF[option] and value != option.default:
            raise InputError(f"{option.name} does not apply to the task {self.task!r}.")
        setattr(self, option.name, value)

    def _require_consistent(self) -> None:
        for first, second in _RIVALS:
            if getattr(self, first) and getattr(self, second):
                raise InputError(f"Give either --{first.replace('_', '-')} or --{second.replace('_', '-')}, not both.")
        if self.refresh_devices and not self.async_refresh:
            raise InputError("--refresh-devices needs --async-refresh.")
        for role in ("teacher", "generator"):
            if getattr(self, f"{role}_endpoint") and not getattr(self, role):
                raise InputError(f"--{role}-endpoint needs --{role}, the name that the server has for the model.")
        if (self.request or self.max_requests) and not (self.teacher_endpoint or self.generator_endpoint):
            raise InputError("--request and --max-requests need --teacher-endpoint or --generator-endpoint.")
        if self.generator and not self.generate_questions:
            raise InputError("--generator needs --generate-questions, the number to write.")


def options(task: str) -> list[Field[Any]]:
    """The fields that are flags of a task's command."""
    return [option for option, tasks in _TASKS_OF.items() if task in tasks]


def plain_copy(args: EMDR2TrainingArguments, **changes: Any) -> EMDR2TrainingArguments:
    """It is checked again. It is not of the caller's subclass, whose `__post_init__` may not bear running twice."""
    values = {option.name: getattr(args, option.name) for option in fields(EMDR2TrainingArguments)}
    return EMDR2TrainingArguments(**values | changes)


def with_preset(args: EMDR2TrainingArguments, models_own: str | None) -> EMDR2TrainingArguments:
    """With the preset's values where the user gave none."""
    preset = PRESETS.get(args.preset or models_own or "")
    if preset is None or args.task != "qa":
        return args
    values = {name: value for name, value in preset["training"].items() if getattr(args, name) is None}
    if args.learning_rate is not None:
        values = {name: value for name, value in values.items() if "learning_rate" not in name}
    if args.freeze:  # to freeze one more part thaws no other
        args = with_frozen(args, preset["training"].get("freeze", ()))
    return replace(args, **values)


def with_frozen(args: EMDR2TrainingArguments, parts: Iterable[str]) -> EMDR2TrainingArguments:
    return replace(args, freeze=list(dict.fromkeys([*(args.freeze or ()), *parts])))


def peak_rate(args: EMDR2TrainingArguments, part: str) -> float:
    """The learning rate of "retriever", "reranker", "reader", "span_reader" or "lexical"."""
    shared = None if part == "lexical" else args.learning_rate
    choices = (getattr(args, f"{part}_learning_rate"), shared, _DEFAULT_RATES[part])
    return float(next(rate for rate in choices if rate is not None))


def recorded(args: EMDR2TrainingArguments, *, fixed_only: bool = False) -> dict[str, Any]:
    """The task and every flag but those of servers; or only those that a resumed run must share with the first."""
    names = [option.name for option in (_FIXED if fixed_only else _TASKS_OF) if option.name not in _OF_SERVERS]
    return {"task": args.task} | {name: getattr(args, name) for name in names}
