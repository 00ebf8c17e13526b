"""A model's settings, and what each must be. This imports no large library, so that a command's help is instant."""

import math
import string
from collections.abc import Callable
from dataclasses import Field, dataclass, fields
from functools import partial
from typing import Any

from emdr2_hf.errors import InputError, require_count, require_known

PAIR = "pair"
MAX_TOP_K = 10_000
MIN_F1 = 0.5  # from which a calibration counts an answer as right
PRECISIONS = ("auto", "fp32", "bf16", "fp16")
BASELINES = ("bm25", "untrained", "stack")
OWN_TERMS = ("dense", "bm25", "reranker")  # of a passage's score; the others come from plug-ins
SPLITTING = ("auto", "never")
VECTOR_DTYPES = ("float32", "float16")
READER_PROMPT = "{passages}\n\nAnswer from these passages, as briefly as the question allows.\nQuestion: {question}"


@dataclass(kw_only=True, repr=False, eq=False)
class RetrieverSettings:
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
    lexical_tokens: str = "unicode"
    distinct_passages: bool = True
    search_file_names: bool = False
    uniform_questions: bool = False
    scorers: list[str] | None = None
    initial_weights: dict[str, float] | None = None
    rerank_top_k: int = 20
    rerank_margin: float | None = None
    reranker_max_length: int = 512
    retriever_lora_rank: int = 0
    reranker_lora_rank: int = 0
    gradient_mass: float = 1.0
    low_memory: bool = False
    precision: str | None = None


@dataclass(kw_only=True, repr=False, eq=False)
class ReaderSettings:
    reader_template: str = "question: {question} title: {title} context: {text}"
    closed_book_template: str = "question: {question}"
    reader_prompt: str = READER_PROMPT
    uniform_questions: bool = False
    reader_max_length: int = 512
    max_answer_length: int = 32
    answer_end_token: str | None = None
    neighbor_rule: str = "fill"
    prior_weight: float = 1.0
    decoding: str = "fused"
    reader_lora_rank: int = 0
    reader_by_name: bool = False
    fast_path: bool = True
    gradient_mass: float = 1.0
    low_memory: bool = False
    precision: str | None = None


@dataclass(kw_only=True, repr=False, eq=False)
class SpanReaderSettings:
    uniform_questions: bool = False
    reader_lora_rank: int = 0
    low_memory: bool = False
    precision: str | None = None


@dataclass(kw_only=True, repr=False, eq=False)
class OpenQASettings:
    top_k: int = 8
    pool_size: int = 0
    pool_picks: int = 2
    objective: str = "emdr2"
    passage_mass: float = 1.0
    stop_early: bool = False
    min_score: float | None = None
    min_confidence: float | None = None
    min_relevance: float | None = None
    reader_language: str | None = None
    neighbor_padding: bool = False
    neighbors_in_likelihoods: bool = False


def setting_fields(*kinds: type) -> dict[str, Field[Any]]:
    """The settings of these classes, or of all three, by name."""
    kinds = kinds or (OpenQASettings, RetrieverSettings, ReaderSettings)
    return {field.name: field for kind in kinds for field in fields(kind)}


def _check_template(name: str, template: str, required: set[str]) -> None:
    allowed = required | ({"title"} if "text" in required else set())
    try:
        # A field's format, as in {text:>9}, makes it another field: it could reach into objects, or fill the memory.
        parts = string.Formatter().parse(template)
        used = {f"{field}{spec}{conversion or ''}" for _, field, spec, conversion in parts if field is not None}
    except ValueError as error:
        raise InputError(f"{name} is not a valid template: {error}.") from None
    if not required <= used <= allowed:
        needed = " and ".join(f"{{{field}}}" for field in sorted(required))
        raise InputError(f"{name} must hold {needed}, and no field but {', '.join(sorted(allowed))}: {template!r}.")


def require_top_k(value: Any, name: str = "top_k") -> None:
    require_count(name, value, 0)
    if value > MAX_TOP_K:
        raise InputError(f"{name} is {value:,}, above the limit of {MAX_TOP_K:,}.")


def require_share(name: str, value: Any) -> None:
    if isinstance(value, bool) or not (isinstance(value, int | float) and 0 <= value <= 1):
        raise InputError(f"{name} must be a number from 0 to 1, not {value!r}.")


def _require_relevance(name: str, value: Any) -> None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, int | float) or math.isnan(value)):
        raise InputError(f"{name} must be a number, not {value!r}.")


def _require_min_score(value: Any) -> None:
    if value is not None and not (isinstance(value, int | float) and value <= 0):
        raise InputError(f"min_score is a log-probability, at most 0, not {value!r}. For 20%, give math.log(0.2).")


def require_mass(value: float, name: str = "passage_mass", whole: str = "probability") -> None:
    _require_number(name, value, positive=True)
    if value > 1:
        raise InputError(f"{name} is a share of the {whole}, at most 1, not {value}.")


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
        _check_template(name, value, required)


def _require_choice(choices: list[str], name: str, value: Any) -> None:
    if value is not None:
        require_known(name, value, choices)


def _require_scorers(name: str, value: Any) -> None:
    listed = [] if value is None else value
    if not isinstance(listed, list | tuple) or not all(isinstance(item, str) for item in listed):
        raise InputError(f'{name} must be a list of names, such as ["sentence_bm25"], not {value!r:.60}.')
    if len({*listed, *OWN_TERMS}) < len(listed) + len(OWN_TERMS):
        raise InputError(f"{name} names one twice, or one of {', '.join(OWN_TERMS)}, which are no plug-ins: {value!r}.")


def _require_weights(name: str, value: Any) -> None:
    if not isinstance(value, dict | None):
        raise InputError(f'{name} must map terms to numbers, as in {{"bm25": 0.5}}, not {value!r:.60}.')
    for term, weight in (value or {}).items():
        _require_number(f"The weight of {term}", weight, positive=True)


# What each setting must be by itself. It is checked whenever it is set.
RULES: dict[str, Callable[[str, Any], None]] = {
    name: partial(_require_type, field.type)
    for name, field in setting_fields().items()
    if field.type is bool or field.type is str
} | {
    "passage_format": partial(_require_template, {"text"}),
    "reader_template": partial(_require_template, {"question", "text"}),
    "reader_prompt": partial(_require_template, {"question", "passages"}),
    "closed_book_template": partial(_require_template, {"question"}),
    "retriever_max_length": partial(require_count, minimum=8),
    "reader_max_length": partial(require_count, minimum=8),
    "max_answer_length": partial(require_count, minimum=2),
    "retriever_lora_rank": partial(require_count, minimum=0),
    "reader_lora_rank": partial(require_count, minimum=0),
    "retriever_temperature": partial(_require_number, positive=True),
    "prior_weight": partial(_require_number, positive=False),
    "lexical": partial(_require_choice, ["bm25"]),
    "lexical_tokens": lambda name, value: require_known(name, value, ["simple", "unicode"]),
    "answer_end_token": lambda name, value: _require_type(str, name, "" if value is None else value),
    "reader_language": lambda name, value: _require_type(str, name, "" if value is None else value),
    "neighbor_rule": lambda name, value: require_known(name, value, ["fill", "original"]),
    "precision": partial(_require_choice, ["auto", "fp32", "bf16"]),
    "reranker_max_length": partial(require_count, minimum=8),
    "rerank_margin": lambda name, value: _require_number(name, 0 if value is None else value, positive=False),
    "reranker_lora_rank": partial(require_count, minimum=0),
    "pool_picks": partial(require_count, minimum=0),
    "scorers": _require_scorers,
    "initial_weights": _require_weights,
    **dict.fromkeys(("top_k", "rerank_top_k", "pool_size"), lambda name, value: require_top_k(value, name)),
    "passage_mass": lambda _, value: require_mass(value),
    "gradient_mass": lambda name, value: require_mass(value, name, "gradient"),
    "min_score": lambda _, value: _require_min_score(value),
    "min_confidence": lambda name, value: require_share(name, 0 if value is None else value),
    "min_relevance": _require_relevance,
}
