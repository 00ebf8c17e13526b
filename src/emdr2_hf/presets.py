"""Presets: backbones and settings that work together, as plain data. docs/results.md has what they score."""

import json
from pathlib import Path
from typing import Any

from emdr2_hf.errors import require_known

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


def span_reader_keyword(flag: str | None) -> dict[str, Any]:
    """What --span-reader means to `from_preset` and `from_backbones`."""
    return {"span_reader": None if flag == "none" else flag} if flag else {}


def preset_keywords(name: str, overrides: dict[str, Any]) -> dict[str, Any]:
    require_known("preset", name, PRESETS)
    own = PRESETS[name]["model"]
    weights, encoder = dict(own["initial_weights"]), overrides.get("retriever", own["retriever"])
    if encoder not in (own["retriever"], [own["retriever"]]) or "retriever_temperature" in overrides:
        del weights["dense"]  # the inner products may have any scale, so their weight follows the temperature
    given = overrides.get("initial_weights", {})
    weights = weights | given if isinstance(given, dict) else given
    span_reader = overrides.get("span_reader", own["span_reader"])
    if span_reader:
        own = own | {"min_confidence": fitted_choice()["threshold"]}
    if span_reader == own["span_reader"]:  # of another one, we do not know the languages
        own = own | {"reader_language": "en"}
    return own | {"scorers": list(own["scorers"])} | overrides | {"initial_weights": weights}
