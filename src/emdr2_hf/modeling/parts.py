"""A model's parts, and what ties an index and a calibration to them."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from emdr2_hf.backbones.layers import poolers
from emdr2_hf.backbones.loading import position_limit
from emdr2_hf.core.errors import InputError, warn
from emdr2_hf.core.internals import changes_in_place
from emdr2_hf.core.outputs import Passage
from emdr2_hf.core.settings import WITHOUT_EFFECT_ON_CANDIDATES
from emdr2_hf.index.bm25 import require_language
from emdr2_hf.index.build import PassageEncoder
from emdr2_hf.index.store import IndexStore
from emdr2_hf.modeling.configuration import EMDR2FiDReaderConfig, EMDR2RetrieverConfig, settings_of, vector_width
from emdr2_hf.processing.tokens import Processor, TextEncoder
from emdr2_hf.ranking.search import Retrieval
from emdr2_hf.ranking.terms import require_known_terms
from emdr2_hf.readers.generation import decoders
from emdr2_hf.storage.digests import (
    brief_text_digest,
    first_weights,
    long_text_digest,
    sampled_weights_digest,
    weights_digest,
)
from emdr2_hf.storage.folders import INDEX_FOLDER, MODEL_INDEX_FILES, PENDING, Version
from emdr2_hf.storage.vetting import require_self_contained

WHOLE = "emdr2"  # the model type that has both parts, and may have an index
STALE_INDEX = (
    "The passage encoder has changed since the index was built, so retrieval is off. Call model.refresh_index()."
)
_TEXT_SETTINGS = ("pooling", "normalize", "lowercase", "passage_prefix", "passage_format", "retriever_max_length")
_PROBE = "Zoë's CAFÉ sold 12.5 naïve cakes."


@dataclass
class History:
    """What a model knows of where it came from. None of it is saved."""

    versions: dict[Path, Version] = field(default_factory=dict)  # of each folder, when it was last read or written
    index_left_in: Path | None = None  # the folder that it was loaded from without its index
    card: tuple[str, str] | None = None  # a card's text, and the digest of the weights that it describes
    before_cast: dict[str, str] = field(default_factory=dict)  # digests of the passage tower, by those after a cast
    runs: dict[tuple[Path, str], dict[str, Any]] = field(default_factory=dict)  # how it began, by where a run left it
    sampled: tuple[object, str] | None = None  # the signs of change in the weights, and their digest at that time


def retriever_of(model: PreTrainedModel) -> PreTrainedModel | None:
    """The model if it is a retriever, else its retriever if it has one."""
    return _part(model, "retriever")


def reader_of(model: PreTrainedModel) -> PreTrainedModel | None:
    return _part(model, "reader")


def span_reader_of(model: PreTrainedModel) -> PreTrainedModel | None:
    return _part(model, "span_reader")


def parts_of(model: PreTrainedModel) -> list[PreTrainedModel]:
    return [part for part in (retriever_of(model), reader_of(model), span_reader_of(model)) if part is not None]


def length_limits(model: PreTrainedModel) -> list[Processor]:
    """The processors that cut a long passage. A span reader reads it in windows."""
    return [part.processor for part in (retriever_of(model), reader_of(model)) if part is not None]


def _part(model: PreTrainedModel, name: str) -> PreTrainedModel | None:
    return model if model.base_model_prefix == name else getattr(model, name, None)


def require_consistent(config: PreTrainedConfig) -> None:
    """Raise InputError for a part's settings that do not fit together, or that name a plug-in which is not there."""
    if isinstance(config, EMDR2RetrieverConfig):
        _require_consistent_retriever(config)
    elif isinstance(config, EMDR2FiDReaderConfig):
        _require_consistent_reader(config)


def _require_consistent_retriever(config: EMDR2RetrieverConfig) -> None:
    if config.shared_towers != (config.passage_encoder is None):
        raise InputError("shared_towers is chosen in from_backbones. Later, call retriever.separate_towers().")
    poolers.get(config.pooling)
    for encoder in filter(None, (config.question_encoder, config.passage_encoder)):
        _require_length("retriever_max_length", config.retriever_max_length, encoder)
    require_language(config.lexical_language)
    require_known_terms(config)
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


def _require_length(name: str, value: int, backbone: PreTrainedConfig) -> None:
    if value > position_limit(backbone):
        raise InputError(f"{name} is {value}, but this {backbone.model_type} reads {position_limit(backbone)} tokens.")


# An index belongs to the passage tower that made it.


class Fingerprint:
    """All that a retriever's passage vectors depend on, as it is now. A cast of the weights changes nothing."""

    def __init__(self, retriever: PreTrainedModel) -> None:
        weights = weights_digest(retriever.passage_tower)
        self.values = {"weights": weights, "tokenizer": _tokenizer_digest(retriever.processor.passages)}
        self.values |= {name: getattr(retriever.config, name) for name in _TEXT_SETTINGS}
        self.before_cast = self.values | {"weights": retriever.history.before_cast.get(weights, weights)}

    def differences(self, other: dict[str, Any]) -> list[str]:
        return [key for key, value in self.values.items() if other.get(key) not in (value, self.before_cast[key])]


def _tokenizer_digest(encoder: TextEncoder) -> str:
    vocabulary = "".join(f"{number} {token}\n" for token, number in sorted(encoder.tokenizer.get_vocab().items()))
    probe = encoder([_PROBE])[0]["input_ids"].astype("<i4").tobytes()
    return long_text_digest(vocabulary.encode() + probe).hex()


def passage_encoder(retriever: PreTrainedModel) -> PassageEncoder:
    def embed(titles: list[str], texts: list[str]) -> np.ndarray:
        passages = [Passage(id="", title=title, text=text) for title, text in zip(titles, texts, strict=True)]
        return retriever.embed_passages(passages).cpu().numpy()

    config = retriever.config
    is_hybrid = bool(config.lexical or config.scorers)
    return PassageEncoder(embed, vector_width(config), Fingerprint(retriever).before_cast, reads_vectors=is_hybrid)


@contextmanager
def noting_a_cast(retriever: PreTrainedModel, convert: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Around the conversion of a retriever's weights, so that the indexes of those before a cast still fit."""
    weight = next(retriever.passage_tower.parameters())
    probe = convert(weight.new_empty(0))
    casts = probe.dtype != weight.dtype and not (weight.is_meta or probe.is_meta)
    before = weights_digest(retriever.passage_tower) if casts else None
    yield
    if before:
        digests = retriever.history.before_cast
        digests[weights_digest(retriever.passage_tower)] = digests.get(before, before)


def require_index(model: PreTrainedModel) -> IndexStore:
    if model.index is None:
        raise InputError(
            "This model has no index. Build one with model.index_passages(source) or `emdr2 index`, "
            "attach one with from_pretrained(..., index=...) or --index, or give answer() the passages."
        )
    store: IndexStore = model.index.store
    return store


def retrieval_of(model: PreTrainedModel, index: IndexStore | None = None) -> Retrieval:
    """A whole model's search of its own index, or of that one."""
    neighbors = model.config.neighbor_rule if model.config.neighbor_padding else None
    return Retrieval(model.retriever, require_index(model) if index is None else index, neighbors)


def saved_index(folder: Path) -> IndexStore | None:
    """The one in a saved model's folder, if it has one."""
    require_self_contained(folder, [INDEX_FOLDER])
    if not any((folder / name).exists() for name in (*MODEL_INDEX_FILES, f"{INDEX_FOLDER}/{PENDING}")):
        return None
    return IndexStore.open(folder / INDEX_FOLDER)


# A calibration belongs to the weights and the settings that it was fitted with.


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """Logistic regressions from an answer's signals to whether it is right, as a config holds them."""

    scores: dict[str, dict[str, Any]]  # each `Score`, by its role
    min_f1: float
    questions: str  # the `question_mark` of each one that it was fitted to
    state: dict[str, Any]  # `state_of` the model
    reader: str | None  # a digest of the reader, if it was not the model's own
    reader_name: str = "its name was not recorded"


def question_mark(question: str) -> str:
    return brief_text_digest(question.strip())


def state_of(model: PreTrainedModel, quickly: bool = False) -> dict[str, Any]:
    """All that the answers of a model or a reader depend on, but the passages.

    `quickly` is for every answer: the weights are hashed again only if they show a sign of change.
    """
    settings = settings_of(model.config)
    state = {name: value for name, value in settings.items() if name not in WITHOUT_EFFECT_ON_CANDIDATES}
    writing = model.generation_config.to_diff_dict() if reader_of(model) else {}
    state["generation_config"] = {key: writing[key] for key in writing if not key.startswith(("_", "transformers_"))}
    if not has_offloaded_weights(model):
        state["weights"] = _remembered_digest(model) if quickly else sampled_weights_digest(model)
    return dict(json.loads(json.dumps(state, default=str)))


def has_offloaded_weights(model: PreTrainedModel) -> bool:
    """Those cannot be looked at."""
    return any(parameter.is_meta for parameter in model.parameters())


def current_calibration(model: PreTrainedModel, quickly: bool = False) -> Calibration | None:
    """The model's calibration. If the model has changed since it was fitted, it is dropped."""
    saved = getattr(model.config, "calibration", None)
    if saved is None:
        return None
    try:
        calibration = Calibration(**saved)
        now = state_of(model, quickly)
        changed = [name for name, value in calibration.state.items() if now.get(name, value) != value]
    except (TypeError, AttributeError) as error:
        raise InputError(f"The calibration in this model's config is damaged: {error}") from None
    if not changed:
        return calibration
    model.config.calibration = None
    warn(f"The calibration is dropped, since it was fitted with other {', '.join(changed)}. Calibrate again.")
    return None


def _remembered_digest(model: PreTrainedModel) -> str:
    signs = changes_in_place(model), first_weights(model)
    if model.history.sampled is None or model.history.sampled[0] != signs:
        model.history.sampled = signs, sampled_weights_digest(model)
    return str(model.history.sampled[1])
