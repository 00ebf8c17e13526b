"""A model's settings, what each must be, and the presets that fill them in.

This imports no large library, so that a command's help is instant.
"""

import json
import string
from dataclasses import Field, dataclass, fields
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from emdr2_hf.core.errors import InputError
from emdr2_hf.core.validation import (
    Positive,
    Rule,
    Share,
    at_least,
    checked,
    is_number,
    one_of,
    require_count,
    require_known,
    require_number,
    require_positive,
    require_text,
)

PAIR = "pair"  # the `passage_format` that gives a tokenizer the title and the text as a pair
MAX_TOP_K = 10_000
MIN_F1 = 0.5  # from which a calibration counts an answer as right
PRECISIONS = ("auto", "fp32", "bf16", "fp16")
BASELINES = ("bm25", "untrained", "stack")
SPLITTING = ("auto", "never")
VECTOR_DTYPES = ("float32", "float16")
READER_PROMPT = "{passages}\n\nAnswer from these passages, as briefly as the question allows.\nQuestion: {question}"

# Settings of how a result is computed, and not of what it is. Caches and resumed runs do not depend on them.
WITHOUT_EFFECT = ("low_memory", "fast_path", "precision", "reader_by_name")
# Those of training, and the thresholds. A calibration does not depend on these either.
WITHOUT_EFFECT_ON_CANDIDATES = (
    *WITHOUT_EFFECT,
    *("shared_towers", "objective", "pool_size", "pool_picks", "neighbors_in_likelihoods"),
    *("min_score", "min_confidence", "min_relevance"),
)


def require_top_k(name: str, value: Any) -> None:
    require_count(name, value, 0)
    if value > MAX_TOP_K:
        raise InputError(f"{name} is {value:,}, above the limit of {MAX_TOP_K:,}.")


def _require_template(name: str, template: Any, required: set[str]) -> None:
    require_text(name, template)
    allowed = required | {"title"} if "text" in required else required
    try:
        parts = list(string.Formatter().parse(template))
    except ValueError as error:
        raise InputError(f"{name} is not a valid template: {error}.") from None
    # A field's format, as in {text:>9}, makes it another field: it could reach into objects, or fill the memory.
    used = {f"{field}{spec}{conversion or ''}" for _, field, spec, conversion in parts if field is not None}
    if not required <= used <= allowed:
        needed = " and ".join(f"{{{field}}}" for field in sorted(required))
        raise InputError(f"{name} must hold {needed}, and no field but {', '.join(sorted(allowed))}: {template!r}.")


def _template_with(*required: str) -> Rule:
    return partial(_require_template, required=set(required))


def _require_passage_format(name: str, value: Any) -> None:
    if value != PAIR:
        _require_template(name, value, {"text"})


def _require_log_probability(name: str, value: Any) -> None:
    if not (is_number(value) and value <= 0):
        raise InputError(f"{name} is a log-probability, at most 0, not {value!r}. For 20%, give math.log(0.2).")


def _require_mass(name: str, value: Any) -> None:
    require_positive(name, value)
    if value > 1:
        raise InputError(f"{name} is a share of the probability, at most 1, not {value}.")


def _require_names(name: str, value: Any) -> None:
    if not isinstance(value, list | tuple) or not all(isinstance(item, str) for item in value):
        raise InputError(f'{name} must be a list of names, such as ["sentence_bm25"], not {value!r:.60}.')
    if len(set(value)) < len(value):
        raise InputError(f"{name} names one twice: {value!r}.")


def _require_weights(name: str, value: Any) -> None:
    if not isinstance(value, dict):
        raise InputError(f'{name} must map terms to numbers, as in {{"bm25": 0.5}}, not {value!r:.60}.')
    for term, weight in value.items():
        require_positive(f"The weight of {term}", weight)


Depth = Annotated[int, require_top_k]
Length = Annotated[int, at_least(8)]
Precision = Annotated[str, one_of("auto", "fp32", "bf16")]
Prompt = Annotated[str, _template_with("question", "passages")]


@dataclass(kw_only=True, repr=False, eq=False)
class RetrieverSettings:
    shared_towers: bool = True
    pooling: str = "cls"
    normalize: bool = False
    lowercase: bool = False
    question_prefix: str = ""
    passage_prefix: str = ""
    passage_format: Annotated[str, _require_passage_format] = PAIR
    retriever_max_length: Length = 256
    retriever_temperature: Positive = 1.0
    lexical: Annotated[str, one_of("bm25")] | None = None
    lexical_language: str = "english"
    lexical_tokens: Annotated[str, one_of("simple", "unicode")] = "unicode"
    distinct_passages: bool = True
    search_file_names: bool = False
    uniform_questions: bool = False
    scorers: Annotated[list[str], _require_names] | None = None
    initial_weights: Annotated[dict[str, float], _require_weights] | None = None
    rerank_top_k: Depth = 20
    rerank_margin: float | None = None
    reranker_max_length: Length = 512
    retriever_lora_rank: int = 0
    reranker_lora_rank: int = 0
    low_memory: bool = False
    precision: Precision | None = None


@dataclass(kw_only=True, repr=False, eq=False)
class ReaderSettings:
    reader_template: Annotated[str, _template_with("question", "text")] = (
        "question: {question} title: {title} context: {text}"
    )
    closed_book_template: Annotated[str, _template_with("question")] = "question: {question}"
    reader_prompt: Prompt = READER_PROMPT
    uniform_questions: bool = False
    reader_max_length: Length = 512
    max_answer_length: Annotated[int, at_least(2)] = 32
    answer_end_token: str | None = None
    neighbor_rule: Annotated[str, one_of("fill", "original")] = "fill"
    prior_weight: float = 1.0
    decoding: str = "fused"
    reader_lora_rank: int = 0
    reader_by_name: bool = False
    fast_path: bool = True
    low_memory: bool = False
    precision: Precision | None = None


@dataclass(kw_only=True, repr=False, eq=False)
class SpanReaderSettings:
    uniform_questions: bool = False
    reader_lora_rank: int = 0
    low_memory: bool = False
    precision: Precision | None = None


@dataclass(kw_only=True, repr=False, eq=False)
class OpenQASettings:
    top_k: Depth = 8
    pool_size: Depth = 0
    pool_picks: int = 2
    objective: str = "emdr2"
    passage_mass: Annotated[float, _require_mass] = 1.0
    stop_early: bool = False
    min_score: Annotated[float, _require_log_probability] | None = None
    min_confidence: Share | None = None
    min_relevance: Annotated[float, require_number] | None = None
    reader_language: str | None = None
    neighbor_padding: bool = False
    neighbors_in_likelihoods: bool = False


def setting_fields(*kinds: type) -> dict[str, Field[Any]]:
    """The settings of these classes, or those of the whole model, by name."""
    kinds = kinds or (OpenQASettings, RetrieverSettings, ReaderSettings)
    return {field.name: field for kind in kinds for field in fields(kind)}


_SETTINGS = setting_fields()


def require_setting(name: str, value: Any) -> Any:
    """Check one of a model's settings by itself, and return it in a form that JSON can hold."""
    plain = checked(name, _SETTINGS[name].type, value)
    return value if isinstance(value, int) else plain  # saved digests tell 0 from 0.0


DEFAULT_PRESET = "small"
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SPAN_READER = "deepset/roberta-base-squad2"
_SHARED = {
    "reranker": CROSS_ENCODER,
    "lexical": "bm25",
    "scorers": ["sentence_bm25"],
    "initial_weights": {"dense": 6.0, "bm25": 0.3, "sentence_bm25": 0.5, "reranker": 1.0},
    "search_file_names": True,
    "uniform_questions": True,
    "max_answer_length": 48,
    "rerank_margin": 2.5,
    "stop_early": True,
    "span_reader": SPAN_READER,
}
# "model" holds keywords of from_backbones. "training" holds values for arguments that the user leaves at None.
PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "small": {
        "model": {"retriever": "sentence-transformers/all-MiniLM-L6-v2", "reader": "google/flan-t5-small"}
        | _SHARED
        | {"rerank_top_k": 12, "top_k": 3, "pool_size": 8},
        "training": {"freeze": ["passage_tower"], "span_reader_layers": 6}
        | {"retriever_learning_rate": 2e-5, "reader_learning_rate": 3e-4, "span_reader_learning_rate": 4e-5},
    },
    "base": {
        "model": {"retriever": "sentence-transformers/all-mpnet-base-v2", "reader": "google/flan-t5-base"}
        | _SHARED
        | {"rerank_top_k": 24, "top_k": 5, "pool_size": 16},
        "training": {"retriever_learning_rate": 2e-5, "reader_learning_rate": 1e-4},
    },
}


def fitted_choice() -> dict[str, Any]:
    """The presets' scores and threshold, as examples/confidence/fit.py has made them."""
    return dict(json.loads(Path(__file__).with_name("choice.json").read_bytes()))


def preset_keywords(name: str, overrides: dict[str, Any]) -> dict[str, Any]:
    """The keywords of `from_backbones` for a preset with these changes."""
    require_known("preset", name, PRESETS)
    own = PRESETS[name]["model"]
    keywords = own | {"scorers": list(own["scorers"])}
    span_reader = overrides.get("span_reader", own["span_reader"])
    if span_reader:
        keywords["min_confidence"] = fitted_choice()["threshold"]
    if span_reader == own["span_reader"]:  # of another one, we do not know the languages
        keywords["reader_language"] = "en"
    return keywords | overrides | {"initial_weights": _preset_weights(own, overrides)}


def _preset_weights(own: dict[str, Any], overrides: dict[str, Any]) -> dict[str, float] | None:
    given = checked("initial_weights", _SETTINGS["initial_weights"].type, overrides.get("initial_weights", {}))
    if given is None:
        return None
    weights = dict(own["initial_weights"])
    has_its_encoder = overrides.get("retriever", own["retriever"]) in (own["retriever"], [own["retriever"]])
    if not has_its_encoder or "retriever_temperature" in overrides:
        del weights["dense"]  # the inner products may have any scale, so their weight follows the temperature
    return weights | dict(given)
