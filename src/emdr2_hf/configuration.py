"""The configs. Each setting lives in the part that uses it, and `EMDR2Config` forwards to the parts."""

import copy
import difflib
import importlib
from typing import TYPE_CHECKING, Any, ClassVar

from transformers import AutoConfig, PreTrainedConfig

from emdr2_hf._files import require_format
from emdr2_hf.components.decoders import decoders
from emdr2_hf.components.poolers import poolers
from emdr2_hf.components.scorers import scorers
from emdr2_hf.errors import InputError, require_known, warn
from emdr2_hf.index.keywords import Analysis, require_language
from emdr2_hf.index.lexical import Keywords
from emdr2_hf.settings import (
    OWN_TERMS,
    RULES,
    OpenQASettings,
    ReaderSettings,
    RetrieverSettings,
    SpanReaderSettings,
    setting_fields,
)

FORMAT_VERSION = 7
AUTO_OVERRIDES = "_overrides"  # in a config that AutoConfig has just read, the settings that its caller gave
_POSITION_NAMES = ("max_position_embeddings", "max_seq_len", "max_encoder_position_embeddings")  # most, MPT, LED


class _Config(PreTrainedConfig):
    settings: ClassVar[tuple[str, ...]] = ()  # the keywords that from_backbones takes
    _default_backbones: ClassVar[dict[str, str]] = {}  # model types; a backbone without one may be None
    _optional_parts: ClassVar[tuple[str, ...]] = ()

    format_version: int = FORMAT_VERSION
    content_digest: str | None = None  # of the weights, the index and the generation settings that it was saved with
    weights_digest: str | None = None  # as they were saved, so that loading need not read them all
    weights_variant: str | None = None

    if TYPE_CHECKING:  # transformers writes it, from the fields

        def __init__(self, **kwargs: Any) -> None: ...

    def __post_init__(self, **kwargs: Any) -> None:
        importlib.import_module("emdr2_hf.modeling.open_qa")  # AutoModel is about to ask for this config's model
        require_format("This model", self.format_version, FORMAT_VERSION)
        self.format_version = FORMAT_VERSION  # what an earlier version lacks has its default
        for key in set(kwargs) - set(self.settings):
            if close := difflib.get_close_matches(key, self.settings, n=1, cutoff=0.85):
                warn(f"{key!r} is no setting, and has no effect. Did you mean {close[0]!r}?")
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
            RULES[name](name, value)
        super().__setattr__(name, value)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        overrides = {key: kwargs[key] for key in cls.settings if key in kwargs}
        result = super().from_dict(config_dict, **kwargs)
        if "name_or_path" in kwargs:  # which AutoConfig adds
            setattr(result[0] if isinstance(result, tuple) else result, AUTO_OVERRIDES, overrides)
        return result

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in super().to_dict().items() if key != AUTO_OVERRIDES}

    def _sub_config(self, key: str) -> PreTrainedConfig | None:
        """A part's config from its saved values, or its default."""
        kind, values = self.sub_configs[key], copy.deepcopy(getattr(self, key) or {})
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
    if _parts := [key for key, part in EMDR2Config.sub_configs.items() if _name in part.settings]:
        setattr(EMDR2Config, _name, _forward_to_parts(_name, _parts))


for _config in (EMDR2RetrieverConfig, EMDR2FiDReaderConfig, EMDR2SpanReaderConfig, EMDR2Config):
    AutoConfig.register(_config.model_type, _config, exist_ok=True)


def settings_of(config: _Config) -> dict[str, Any]:
    return {name: getattr(config, name) for name in config.settings}


def vector_width(config: EMDR2RetrieverConfig) -> int:
    return int(config.projections[-1]["width"] if config.projections else config.question_encoder.hidden_size)


def reranks(config: EMDR2RetrieverConfig) -> bool:
    return config.cross_encoder is not None and config.rerank_top_k > 0


def neighbor_rule(config: PreTrainedConfig) -> str | None:
    """How a whole model pads its hits, if it does."""
    return config.neighbor_rule if config.neighbor_padding else None


def analysis_of(config: EMDR2RetrieverConfig) -> Analysis:
    return Analysis(config.lexical_language, config.lexical_tokens)


def keywords(config: EMDR2RetrieverConfig, by_sentence: bool = False) -> Keywords:
    return Keywords(analysis_of(config), by_sentence, with_file_names=config.search_file_names and not by_sentence)


def keywords_in_use(config: EMDR2RetrieverConfig) -> list[Keywords]:
    """The BM25 indexes that every search of this retriever reads."""
    used = {False: config.lexical, True: "sentence_bm25" in (config.scorers or ())}
    return [keywords(config, by_sentence) for by_sentence in used if used[by_sentence]]


def require_consistent(config: EMDR2RetrieverConfig | EMDR2FiDReaderConfig | EMDR2SpanReaderConfig) -> None:
    """Raise InputError for a part's settings that do not fit together, or that name a plug-in which is not there."""
    if isinstance(config, EMDR2SpanReaderConfig):
        return
    if isinstance(config, EMDR2FiDReaderConfig):
        _require_consistent_reader(config)
        return
    if config.shared_towers != (config.passage_encoder is None):
        raise InputError("shared_towers is chosen in from_backbones. Later, call retriever.separate_towers().")
    poolers.get(config.pooling)
    for encoder in filter(None, (config.question_encoder, config.passage_encoder)):
        _require_length("retriever_max_length", config.retriever_max_length, encoder)
    require_language(config.lexical_language)
    for name in config.scorers or ():
        scorers.get(name)
    for name in set(config.initial_weights or ()) - {*OWN_TERMS, *(config.scorers or ())}:
        require_known("term in initial_weights", name, [*OWN_TERMS, *scorers.names()])
    if config.cross_encoder is not None:
        _require_length("reranker_max_length", config.reranker_max_length, config.cross_encoder)


def _require_consistent_reader(config: EMDR2FiDReaderConfig) -> None:
    decoders.get(config.decoding)
    if not config.decoder_only:  # a decoder-only model's prompt is fitted to its context in any case
        _require_length("reader_max_length", config.reader_max_length, config.seq2seq)
    elif config.max_answer_length >= position_limit(config.seq2seq):
        raise InputError(f"max_answer_length leaves no room for a prompt in {position_limit(config.seq2seq)} tokens.")
    if config.reader_by_name and config.reader_lora_rank:
        raise InputError("reader_by_name is for a frozen reader, which has no use for reader_lora_rank.")


def position_limit(backbone: PreTrainedConfig) -> int:
    """The most tokens that a backbone can read."""
    for part in ("encoder", "text_config"):  # as T5Gemma and Gemma 3 have
        if isinstance(inner := getattr(backbone, part, None), PreTrainedConfig):
            return position_limit(inner)
    stated = [getattr(backbone, name, None) for name in _POSITION_NAMES]
    positions: int | None = next(filter(None, stated), None)
    if not positions or positions < 0:
        return 2**31
    # RoBERTa and its relatives count positions from 2.
    return (
        positions - 2 if any(name in backbone.model_type for name in ("roberta", "mpnet", "camembert")) else positions
    )


def _require_length(name: str, value: int, backbone: PreTrainedConfig) -> None:
    if value > position_limit(backbone):
        raise InputError(f"{name} is {value}, but this {backbone.model_type} reads {position_limit(backbone)} tokens.")
