"""The configs. Each setting lives in the part that uses it, and `EMDR2Config` forwards to the parts."""

import copy
import difflib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar

from transformers import AutoConfig, PreTrainedConfig

from emdr2_hf.core.errors import warn
from emdr2_hf.core.settings import (
    OpenQASettings,
    ReaderSettings,
    RetrieverSettings,
    SpanReaderSettings,
    require_setting,
    setting_fields,
)
from emdr2_hf.storage.files import require_format

FORMAT_VERSION = 7
READ_BY_AUTO = "_read_by_auto"  # in a config that AutoConfig has just read: the file's values, and its caller's
_RETIRED = ("content_digest", "gradient_mass")  # keys that saved configs may have, and that mean nothing now


class _Config(PreTrainedConfig):
    settings: ClassVar[tuple[str, ...]] = ()  # the keywords that from_backbones takes
    _default_backbones: ClassVar[dict[str, str]] = {}  # model types; a backbone without one may be None
    _optional_parts: ClassVar[tuple[str, ...]] = ()

    format_version: int = FORMAT_VERSION
    weights_digest: str | None = None  # as they were saved, so that loading need not read them all
    weights_variant: str | None = None

    if TYPE_CHECKING:  # transformers writes it, from the fields

        def __init__(self, **kwargs: Any) -> None: ...

    def __post_init__(self, **kwargs: Any) -> None:
        require_format("This model", self.format_version, FORMAT_VERSION)
        self.format_version = FORMAT_VERSION  # what an earlier version lacks has its default
        of_the_parts = {key: kwargs[key] for key in self.settings if key in kwargs}
        others = {key: value for key, value in kwargs.items() if key not in (*self.settings, *_RETIRED)}
        self._warn_of_misspellings(others)

        # A parent resets the attention implementation of its sub-configs, which makes a model that already uses
        # one of them ignore its padding mask. So the parent is shown copies.
        parts = {key: getattr(self, key) for key in self.sub_configs}
        in_use = {key: part for key, part in parts.items() if isinstance(part, PreTrainedConfig)}
        for key in self.sub_configs:
            setattr(self, key, copy.deepcopy(in_use[key]) if key in in_use else self._sub_config(key))
        super().__post_init__(**others)
        if "attn_implementation" not in others:
            for key, part in in_use.items():
                setattr(self, key, part)

        for key, value in of_the_parts.items():
            setattr(self, key, value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.settings:
            value = require_setting(name, value)
        super().__setattr__(name, value)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        overrides = {key: kwargs[key] for key in cls.settings if key in kwargs}
        as_read = copy.deepcopy(config_dict)
        result = super().from_dict(config_dict, **kwargs)
        if "name_or_path" in kwargs:  # which AutoConfig adds
            setattr(result[0] if isinstance(result, tuple) else result, READ_BY_AUTO, (as_read, overrides))
        return result

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in super().to_dict().items() if key != READ_BY_AUTO}

    def _warn_of_misspellings(self, keys: Iterable[str]) -> None:
        for key in keys:
            close = difflib.get_close_matches(key, self.settings, n=1, cutoff=0.85)
            if close:
                warn(f"{key!r} is no setting, and has no effect. Did you mean {close[0]!r}?")

    def _sub_config(self, key: str) -> PreTrainedConfig | None:
        """A part's config from its saved values, or its default."""
        kind = self.sub_configs[key]
        values = copy.deepcopy(getattr(self, key) or {})
        if kind is not AutoConfig:
            return kind(**values) if values or key not in self._optional_parts else None
        model_type = values.pop("model_type", self._default_backbones.get(key))
        return model_type and AutoConfig.for_model(model_type, **values)


class EMDR2RetrieverConfig(_Config, RetrieverSettings):
    """Settings of `EMDR2Retriever`. docs/reference.md describes each."""

    model_type = "emdr2_retriever"
    base_config_key = "retriever"
    sub_configs: ClassVar[dict[str, Any]] = dict.fromkeys(
        ("question_encoder", "passage_encoder", "cross_encoder"), AutoConfig
    )
    _default_backbones: ClassVar[dict[str, str]] = {"question_encoder": "bert"}
    settings = tuple(setting_fields(RetrieverSettings))

    question_encoder: Any = None
    passage_encoder: Any = None  # None while the towers are shared
    cross_encoder: Any = None  # the re-ranker's, if there is one
    reranker_base: dict[str, str] | None = None  # its repository as "name", and any revision and subfolder
    projections: list[dict[str, Any]] | None = None  # Dense layers after the pooling: width, bias and activation
    base_models: list[str] | None = None
    base_places: list[dict[str, str]] | None = None  # the revision and the subfolder of each
    converted_from: str | None = None  # the project whose checkpoint it began as
    passage_tower_digest: str | None = None  # of the weights as saved, for a model that is cast while loading

    def __post_init__(self, **kwargs: Any) -> None:
        if self.format_version in (1, 2, 3) and (self.lexical or self.scorers):
            self.lexical_tokens = "simple"  # the ones that its weights were learned with
        super().__post_init__(**kwargs)


class EMDR2FiDReaderConfig(_Config, ReaderSettings):
    """Settings of `EMDR2FiDReader`. docs/reference.md describes each."""

    model_type = "emdr2_fid_reader"
    base_config_key = "reader"
    sub_configs: ClassVar[dict[str, Any]] = {"seq2seq": AutoConfig}
    _default_backbones: ClassVar[dict[str, str]] = {"seq2seq": "t5"}
    settings = tuple(setting_fields(ReaderSettings))

    seq2seq: Any = None  # the backbone's, of either kind
    decoder_only: bool = False
    base_digest: str | None = None  # of the weights in its repository, if it may be saved by name
    base_models: list[str] | None = None
    base_places: list[dict[str, str]] | None = None
    converted_from: str | None = None
    untied_head: bool = False  # T5's own config always claims a tied head, even for Flan-T5 and mT5
    paraphrases: bool = False  # whether training has taught it answers that are no words of a passage


class EMDR2SpanReaderConfig(_Config, SpanReaderSettings):
    """Settings of `EMDR2SpanReader`. docs/reference.md describes each."""

    model_type = "emdr2_span_reader"
    base_config_key = "span_reader"
    sub_configs: ClassVar[dict[str, Any]] = {"extractor": AutoConfig}
    _default_backbones: ClassVar[dict[str, str]] = {"extractor": "bert"}
    settings = tuple(setting_fields(SpanReaderSettings))

    extractor: Any = None  # the backbone's
    base_models: list[str] | None = None
    base_places: list[dict[str, str]] | None = None


class EMDR2Config(_Config, OpenQASettings):
    """Settings of `EMDR2ForOpenQA`. The retriever's and the reader's can be read and set here too."""

    model_type = "emdr2"
    sub_configs: ClassVar[dict[str, Any]] = {
        "retriever": EMDR2RetrieverConfig,
        "reader": EMDR2FiDReaderConfig,
        "span_reader": EMDR2SpanReaderConfig,
    }
    _optional_parts = ("span_reader",)
    settings = tuple(setting_fields())

    retriever: Any = None
    reader: Any = None
    span_reader: Any = None
    preset: str | None = None  # the one that it came from, whose training settings suit it
    choice: dict[str, Any] | None = None  # with a span reader, the scores that choose an answer and give its confidence
    calibration: dict[str, Any] | None = None  # as `calibrate` fitted it

    def __post_init__(self, **kwargs: Any) -> None:
        if self.format_version in (5, 6) and isinstance(self.calibration, dict):  # it was one regression
            rest = dict(self.calibration)
            written = {name: rest.pop(name, None) for name in ("weights", "bias")}
            self.calibration = rest | {"scores": {"written": written}}
        super().__post_init__(**kwargs)


def _forward_to_parts(name: str, parts: list[str]) -> property:
    def write(config: EMDR2Config, value: Any) -> None:
        for part in filter(None, (getattr(config, part) for part in parts)):
            setattr(part, name, value)

    return property(lambda config: getattr(getattr(config, parts[0]), name), write)


for _name in EMDR2Config.settings:
    _parts = [key for key, part in EMDR2Config.sub_configs.items() if _name in part.settings]
    if _parts:
        setattr(EMDR2Config, _name, _forward_to_parts(_name, _parts))


for _config in (EMDR2RetrieverConfig, EMDR2FiDReaderConfig, EMDR2SpanReaderConfig, EMDR2Config):
    AutoConfig.register(_config.model_type, _config, exist_ok=True)


def settings_of(config: _Config) -> dict[str, Any]:
    return {name: getattr(config, name) for name in config.settings}


def vector_width(config: EMDR2RetrieverConfig) -> int:
    return int(config.projections[-1]["width"] if config.projections else config.question_encoder.hidden_size)
