"""The three configs. Each setting lives in the part that uses it, and `EMDR2Config` forwards to the parts."""

import copy
import difflib
import math
import warnings
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from typing import Any, ClassVar

from transformers import AutoConfig, PreTrainedConfig

from emdr2_hf._files import require_format
from emdr2_hf.components.decoders import decoders
from emdr2_hf.components.objectives import objectives
from emdr2_hf.components.poolers import poolers
from emdr2_hf.errors import InputError, require_count, require_known
from emdr2_hf.index.lexical import require_language
from emdr2_hf.modeling.processing import PAIR, check_template

FORMAT_VERSION = 2
MAX_TOP_K = 10_000


class _Config(PreTrainedConfig):
    settings: ClassVar[tuple[str, ...]] = ()  # the keywords that from_backbones takes
    _default_backbones: ClassVar[dict[str, str]] = {}  # model types; a backbone without one may be None

    _overrides = None  # in a config that AutoConfig has just read, the settings that its caller gave

    format_version: int = FORMAT_VERSION
    content_digest: str | None = None  # of the weights, the index and the generation settings that it was saved with
    weights_variant: str | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        require_format("This model", self.format_version, FORMAT_VERSION)
        self.format_version = FORMAT_VERSION  # what version 1 lacks has its default
        for key in set(kwargs) - set(self.settings):
            if close := difflib.get_close_matches(key, self.settings, n=1, cutoff=0.85):
                warnings.warn(f"{key!r} is no setting, and has no effect. Did you mean {close[0]!r}?", stacklevel=4)
        # A parent resets the attention implementation of its sub-configs, which makes a model that already uses
        # one of them ignore its padding mask. So the parent is shown copies.
        live = {key: sub for key in self.sub_configs if isinstance(sub := getattr(self, key), PreTrainedConfig)}
        for key in self.sub_configs:
            setattr(self, key, copy.deepcopy(live[key]) if key in live else self._sub_config(key))
        forwarded = {key: kwargs.pop(key) for key in self.settings if key in kwargs}
        super().__post_init__(**kwargs)
        for key, value in ({} if "attn_implementation" in kwargs else live).items():
            setattr(self, key, value)
        for key, value in forwarded.items():
            setattr(self, key, value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.settings:
            _RULES[name](name, value)
        super().__setattr__(name, value)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        overrides = {key: kwargs[key] for key in cls.settings if key in kwargs}
        result = super().from_dict(config_dict, **kwargs)
        if "name_or_path" in kwargs:  # which AutoConfig adds
            (result[0] if isinstance(result, tuple) else result)._overrides = overrides
        return result

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in super().to_dict().items() if key != "_overrides"}

    def _sub_config(self, key: str) -> PreTrainedConfig | None:
        """A part's config from its saved values, or its default."""
        kind, values = self.sub_configs[key], copy.deepcopy(getattr(self, key) or {})
        if kind is not AutoConfig:
            return kind(**values)
        model_type = values.pop("model_type", self._default_backbones.get(key))
        return model_type and AutoConfig.for_model(model_type, **values)

    def _check(self) -> None:
        """Raise InputError for settings that do not fit together, or that name a plug-in which is not there."""


class EMDR2RetrieverConfig(_Config):
    """Settings of `EMDR2Retriever`. docs/reference.md describes each."""

    model_type = "emdr2_retriever"
    base_config_key = "retriever"
    sub_configs: ClassVar[dict[str, Any]] = {"question_encoder": AutoConfig, "passage_encoder": AutoConfig}
    _default_backbones: ClassVar[dict[str, str]] = {"question_encoder": "bert"}
    settings = (
        "shared_towers",
        "pooling",
        "normalize",
        "lowercase",
        "question_prefix",
        "passage_prefix",
        "passage_format",
        "retriever_max_length",
        "retriever_temperature",
        "lexical",
        "lexical_language",
        "retriever_lora_rank",
        "low_memory",
        "precision",
    )

    question_encoder: Any = None
    passage_encoder: Any = None  # None while the towers are shared
    shared_towers: bool = True
    pooling: str = "cls"
    normalize: bool = False
    lowercase: bool = False
    question_prefix: str = ""
    passage_prefix: str = ""
    passage_format: str = PAIR
    retriever_max_length: int = 256
    retriever_temperature: float = 1.0
    lexical: str | None = None
    lexical_language: str = "english"
    retriever_lora_rank: int = 0
    low_memory: bool = False
    precision: str | None = None
    projections: list[dict[str, Any]] | None = None  # Dense layers after the pooling: width, bias and activation
    base_models: list[str] | None = None
    base_places: list[dict[str, str]] | None = None  # the revision and the subfolder of each
    passage_tower_digest: str | None = None  # of the weights as saved, for a model that is cast while loading

    def _check(self) -> None:
        if self.shared_towers != (self.passage_encoder is None):
            raise InputError("shared_towers is chosen in from_backbones. Later, call retriever.separate_towers().")
        poolers.get(self.pooling)
        for encoder in filter(None, (self.question_encoder, self.passage_encoder)):
            _require_length("retriever_max_length", self.retriever_max_length, encoder)
        if self.lexical is not None:
            require_language(self.lexical_language)


class EMDR2FiDReaderConfig(_Config):
    """Settings of `EMDR2FiDReader`. docs/reference.md describes each."""

    model_type = "emdr2_fid_reader"
    base_config_key = "reader"
    sub_configs: ClassVar[dict[str, Any]] = {"seq2seq": AutoConfig}
    _default_backbones: ClassVar[dict[str, str]] = {"seq2seq": "t5"}
    settings = (
        "reader_template",
        "closed_book_template",
        "reader_max_length",
        "max_answer_length",
        "prior_weight",
        "decoding",
        "reader_lora_rank",
        "fast_path",
        "low_memory",
        "precision",
    )

    seq2seq: Any = None
    reader_template: str = "question: {question} title: {title} context: {text}"
    closed_book_template: str = "question: {question}"
    reader_max_length: int = 512
    max_answer_length: int = 32
    prior_weight: float = 1.0
    decoding: str = "fused"
    reader_lora_rank: int = 0
    fast_path: bool = True
    low_memory: bool = False
    precision: str | None = None
    base_models: list[str] | None = None
    base_places: list[dict[str, str]] | None = None
    untied_head: bool = False  # T5's own config always claims a tied head, even for Flan-T5 and mT5

    def _check(self) -> None:
        decoders.get(self.decoding)
        _require_length("reader_max_length", self.reader_max_length, self.seq2seq)


class EMDR2Config(_Config):
    """Settings of `EMDR2ForOpenQA`. The retriever's and the reader's can be read and set here too."""

    model_type = "emdr2"
    sub_configs: ClassVar[dict[str, Any]] = {"retriever": EMDR2RetrieverConfig, "reader": EMDR2FiDReaderConfig}
    _own = ("top_k", "objective", "passage_mass", "min_score", "neighbor_padding", "neighbors_in_likelihoods")
    settings = tuple(dict.fromkeys((*_own, *EMDR2RetrieverConfig.settings, *EMDR2FiDReaderConfig.settings)))

    retriever: Any = None
    reader: Any = None
    top_k: int = 8
    objective: str = "emdr2"
    passage_mass: float = 1.0
    min_score: float | None = None
    neighbor_padding: bool = False
    neighbors_in_likelihoods: bool = False

    def _check(self, *, objective: bool = True) -> None:
        self.retriever._check()
        self.reader._check()
        if objective:
            objectives.get(self.objective)


def _forward_to_parts(name: str, parts: list[str]) -> property:
    def write(config: EMDR2Config, value: Any) -> None:
        for part in parts:
            setattr(getattr(config, part), name, value)

    return property(lambda config: getattr(getattr(config, parts[0]), name), write)


for _name in EMDR2Config.settings:
    if _parts := [key for key, part in EMDR2Config.sub_configs.items() if _name in part.settings]:
        setattr(EMDR2Config, _name, _forward_to_parts(_name, _parts))


def require_top_k(value: Any) -> None:
    require_count("top_k", value, 0)
    if value > MAX_TOP_K:
        raise InputError(f"top_k is {value:,}, above the limit of {MAX_TOP_K:,}.")


def require_min_score(value: Any) -> None:
    if value is not None and not (isinstance(value, int | float) and value <= 0):
        raise InputError(f"min_score is a log-probability, at most 0, not {value!r}. For 20%, give math.log(0.2).")


def require_mass(value: float) -> None:
    _require_number("passage_mass", value, positive=True)
    if value > 1:
        raise InputError(f"passage_mass is a share of the probability, at most 1, not {value}.")


def position_limit(backbone: PreTrainedConfig) -> int:
    """The most tokens that a backbone can read."""
    positions = getattr(backbone, "max_position_embeddings", None)
    if not positions or positions < 0:
        return 2**31
    # RoBERTa and its relatives count positions from 2.
    return (
        positions - 2 if any(name in backbone.model_type for name in ("roberta", "mpnet", "camembert")) else positions
    )


def _require_length(name: str, value: int, backbone: PreTrainedConfig) -> None:
    if value > position_limit(backbone):
        raise InputError(f"{name} is {value}, but this {backbone.model_type} reads {position_limit(backbone)} tokens.")


def _require_number(name: str, value: Any, *, positive: bool) -> None:
    number = isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
    if not number or value < 0 or (positive and value == 0):
        raise InputError(f"{name} must be a number {'above' if positive else 'of at least'} 0, not {value!r}.")


def _require_type(kind: type, name: str, value: Any) -> None:
    if not isinstance(value, kind):
        raise InputError(f"{name} must be {'text' if kind is str else 'a bool'}, not {value!r}.")


def _require_template(required: set[str], name: str, value: Any) -> None:
    _require_type(str, name, value)
    if (name, value) != ("passage_format", PAIR):
        check_template(name, value, required)


def _require_choice(choices: list[str], name: str, value: Any) -> None:
    if value is not None:
        require_known(name, value, choices)


# What each setting must be by itself. It is checked whenever it is set.
_RULES: dict[str, Callable[[str, Any], None]] = {
    field.name: partial(_require_type, field.type)
    for config in (EMDR2RetrieverConfig, EMDR2FiDReaderConfig, EMDR2Config)
    for field in fields(config)
    if field.type is bool or field.type is str
} | {
    "passage_format": partial(_require_template, {"text"}),
    "reader_template": partial(_require_template, {"question", "text"}),
    "closed_book_template": partial(_require_template, {"question"}),
    "retriever_max_length": partial(require_count, minimum=8),
    "reader_max_length": partial(require_count, minimum=8),
    "max_answer_length": partial(require_count, minimum=2),
    "retriever_lora_rank": partial(require_count, minimum=0),
    "reader_lora_rank": partial(require_count, minimum=0),
    "retriever_temperature": partial(_require_number, positive=True),
    "prior_weight": partial(_require_number, positive=False),
    "lexical": partial(_require_choice, ["bm25"]),
    "precision": partial(_require_choice, ["auto", "fp32", "bf16"]),
    "top_k": lambda _, value: require_top_k(value),
    "passage_mass": lambda _, value: require_mass(value),
    "min_score": lambda _, value: require_min_score(value),
}
