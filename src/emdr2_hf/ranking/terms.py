"""A passage's score is a weighted sum of terms: the inner product, and perhaps BM25, plug-ins and a re-ranker.

Search adds them up for its candidates. Training adds them up again, with gradients, for the hits, and so learns each
term's weight.
"""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from emdr2_hf.core.devices import without_gradients
from emdr2_hf.core.errors import InputError
from emdr2_hf.core.outputs import RERANKER_TERM, Passage
from emdr2_hf.core.registry import Registry
from emdr2_hf.core.validation import require_known
from emdr2_hf.index.bm25 import Analysis, Keywords
from emdr2_hf.index.corpus import Corpus
from emdr2_hf.index.store import IndexStore

Values = TypeVar("Values", Tensor, np.ndarray)
_SENTENCE_BM25 = "sentence_bm25"


class Retriever(Protocol):
    """What ranking needs of an `EMDR2Retriever`."""

    config: PreTrainedConfig
    device: torch.device
    mixture: Tensor  # the logarithms of the factors by which training has changed the first two terms' weights
    term_factors: nn.ParameterDict  # and those of the others

    def embed_questions(self, questions: Iterable[str]) -> Tensor: ...
    def rerank(self, questions: Iterable[str], passages: Sequence[Any]) -> Tensor: ...


@dataclass(frozen=True)
class Query:
    """A search for `counts[n]` candidates for each question, among the `allowed` rows of the index or else all."""

    retriever: Retriever
    index: IndexStore
    questions: list[str]
    counts: list[int]
    allowed: np.ndarray | None = None


@dataclass(frozen=True)
class Candidates:
    """The rows that a term proposes for one question, and its values for them."""

    rows: np.ndarray
    scores: np.ndarray


class Term(ABC):
    """One term of the sum. An instance serves one call, so it may remember what it has computed."""

    name: str  # its key in `Passage.scores`, `term_weights` and `initial_weights`
    default_weight: float = 1.0
    reranks = False  # whether it is too slow for all the candidates, and looks only at the best by the other terms

    def __init__(self, config: PreTrainedConfig) -> None:
        self.config = config

    def candidates(self, query: Query) -> Iterator[Candidates]:
        """For each question. By default none, and the term only scores those of the others."""
        nothing = np.zeros(0, np.int64)
        return (Candidates(nothing, nothing) for _ in query.questions)

    @abstractmethod
    def score(self, query: Query, rows: list[np.ndarray]) -> list[np.ndarray]:
        """Its value for each question's rows."""

    def keywords(self) -> list[Keywords]:
        """The BM25 indexes that it reads in every search."""
        return []

    def weight(self, retriever: Retriever) -> Tensor:
        start = (self.config.initial_weights or {}).get(self.name) or self.default_weight
        return self.log_factor(retriever).float().exp() * start

    def log_factor(self, retriever: Retriever) -> Tensor:
        """How training has changed its weight. A term that was turned on after loading has no parameter yet."""
        parameter = self.parameter(retriever)
        return torch.zeros((), device=retriever.device) if parameter is None else parameter

    def parameter(self, retriever: Retriever) -> Tensor | None:
        return retriever.term_factors.get(self._key)

    def add_parameter(self, retriever: Retriever, device: torch.device) -> None:
        retriever.term_factors[self._key] = nn.Parameter(torch.zeros((), dtype=torch.float32, device=device))

    @property
    def _key(self) -> str:
        return f"of_{self.name.replace('.', '_')}"  # torch refuses dots, and the names of a module's own attributes


class _InMixture(Term):
    """Saved models keep the factors of the inner product and of BM25 together, in one parameter."""

    place: int

    def log_factor(self, retriever: Retriever) -> Tensor:
        factors = super().log_factor(retriever)
        return factors[self.place] if factors.ndim else factors

    def parameter(self, retriever: Retriever) -> Tensor | None:
        return getattr(retriever, "mixture", None)

    def add_parameter(self, retriever: Retriever, device: torch.device) -> None:
        retriever.mixture = nn.Parameter(torch.zeros(2, dtype=torch.float32, device=device))


class Dense(_InMixture):
    """The inner product of the question's vector and the passage's."""

    name = "dense"
    place = 0

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        # For unit vectors, hybrid retrieval so starts at BM25 + 5 x cosine.
        self.default_weight = 0.25 / config.retriever_temperature
        self._vectors: dict[str, np.ndarray] = {}

    def candidates(self, query: Query) -> Iterator[Candidates]:
        vectors = query.retriever.embed_questions(query.questions)
        hits = query.index.search_rows(vectors, max(query.counts), query.allowed)
        exact = vectors.cpu().double().numpy()
        for question, vector, count, (rows, scores) in zip(query.questions, exact, query.counts, hits, strict=True):
            self._vectors[question] = vector
            yield Candidates(np.array(rows[:count], np.int64), np.array(scores[:count]))

    def score(self, query: Query, rows: list[np.ndarray]) -> list[np.ndarray]:
        pairs = zip(query.questions, rows, strict=True)
        return [(query.index.vectors_of(own) * self._vectors[question]).sum(1) for question, own in pairs]


class Lexical(_InMixture):
    """BM25. A passage that has none of the question's keywords is no candidate."""

    name = "bm25"
    place = 1

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        self._latest: dict[str, np.ndarray] = {}  # only one question's, since they are as many as the passages

    def candidates(self, query: Query) -> Iterator[Candidates]:
        allowed = query.allowed
        for question, count in zip(query.questions, query.counts, strict=True):
            scores = self._all_scores(query, question)
            rows = np.flatnonzero(scores) if allowed is None else allowed[scores[allowed] > 0]
            if len(rows) > count:
                rows = rows[np.argpartition(-scores[rows], count)[:count]]
            yield Candidates(rows, scores[rows])

    def score(self, query: Query, rows: list[np.ndarray]) -> list[np.ndarray]:
        return [self._all_scores(query, question)[own] for question, own in zip(query.questions, rows, strict=True)]

    def keywords(self) -> list[Keywords]:
        return [passage_keywords(self.config)]

    def _all_scores(self, query: Query, question: str) -> np.ndarray:
        if question not in self._latest:
            self._latest = {question: query.index.corpus.bm25(passage_keywords(self.config)).scores(question)}
        return self._latest[question]


class PlugIn(Term):
    """A function that is registered in `scorers`."""

    def __init__(self, config: PreTrainedConfig, name: str) -> None:
        super().__init__(config)
        self.name = name
        self._scorer = scorers.get(name)
        self.default_weight = self._scorer.weight

    def score(self, query: Query, rows: list[np.ndarray]) -> list[np.ndarray]:
        pairs = zip(query.questions, rows, strict=True)
        return [self._score_one(query.index.corpus, question, own) for question, own in pairs]

    def keywords(self) -> list[Keywords]:
        return [_sentence_keywords(self.config)] if self.name == _SENTENCE_BM25 else []

    def _score_one(self, corpus: Corpus, question: str, rows: np.ndarray) -> np.ndarray:
        batch = ScorerInput(
            question=question,
            _passages=lambda: corpus.fetch(rows.tolist(), [None] * len(rows)),
            _sentence_scores=lambda: corpus.bm25(_sentence_keywords(self.config)).scores(question)[rows],
        )
        given = self._scorer.function(batch) if len(rows) else []
        with suppress(TypeError, ValueError):
            scores = np.array(list(given) if isinstance(given, Iterator) else given, np.float32)
            if scores.shape == rows.shape and np.isfinite(scores).all():
                return scores
        raise InputError(
            f"The scorer {self.name!r} must give a finite number for each of {len(rows)} passages: {given!r:.80}."
        )


class Reranker(Term):
    """A cross-encoder's logit."""

    name = RERANKER_TERM
    default_weight = 2.5
    reranks = True

    def score(self, query: Query, rows: list[np.ndarray]) -> list[np.ndarray]:
        groups = [query.index.corpus.fetch(own.tolist(), [None] * len(own)) for own in rows]
        padded = query.retriever.rerank(query.questions, groups).tolist()
        logits = [np.array(row[: len(own)]) for row, own in zip(padded, rows, strict=True)]
        if not all(np.isfinite(own).all() for own in logits):
            raise InputError("A score of the re-ranker is not finite. It has diverged or overflowed.")
        return logits

    def forget_weight(self, retriever: Retriever) -> None:
        del retriever.term_factors[self._key]


_OWN_NAMES = (Dense.name, Lexical.name, Reranker.name)


def terms_of(config: PreTrainedConfig) -> list[Term]:
    """Those that a retriever with these settings uses."""
    terms: list[Term] = [Dense(config)]
    if config.lexical:
        terms.append(Lexical(config))
    for name in config.scorers or ():
        if name in _OWN_NAMES:
            raise InputError(f"scorers names one of {', '.join(_OWN_NAMES)}, which are no plug-ins: {name!r}.")
        terms.append(PlugIn(config, name))
    if reranks(config):
        terms.append(Reranker(config))
    return terms


def require_known_terms(config: PreTrainedConfig) -> None:
    in_use = {term.name for term in terms_of(config)}
    for name in set(config.initial_weights or ()) - in_use - set(_OWN_NAMES):
        require_known("term in initial_weights", name, [*_OWN_NAMES, *scorers.names()])


def reranks(config: PreTrainedConfig) -> bool:
    return config.cross_encoder is not None and config.rerank_top_k > 0


def is_weighted(config: PreTrainedConfig) -> bool:
    """Whether the score is more than an inner product."""
    return bool(config.lexical or config.scorers or reranks(config))


def temperature(config: PreTrainedConfig) -> float:
    """What a total score is divided by to give the softmax's logit. Learned weights set that scale themselves."""
    return 1.0 if is_weighted(config) else float(config.retriever_temperature)


def weights_of(retriever: Retriever) -> dict[str, Tensor]:
    """Each term's weight, by its name. The inner product alone has none to learn."""
    if not is_weighted(retriever.config):
        return {Dense.name: torch.ones((), device=retriever.device)}
    return {term.name: term.weight(retriever) for term in terms_of(retriever.config)}


def plain_weights(retriever: Retriever) -> dict[str, float]:
    with without_gradients():
        return {name: float(weight) for name, weight in weights_of(retriever).items()}


def total_score(values: Mapping[str, Values], weights: Mapping[str, Any]) -> Values:
    """The sum of each term's values times its weight. A term that has no values counts as 0."""
    first, *others = (weight * values[name] for name, weight in weights.items() if name in values)
    return sum(others, first)


def add_weight_parameters(retriever: Retriever, device: torch.device) -> None:
    """Give each term what its weight is learned in, unless it has that. A re-ranker that is idle gets it too."""
    config = retriever.config
    terms = terms_of(config)
    if config.cross_encoder is not None:
        terms.append(Reranker(config))
    if len(terms) == 1:
        return
    for term in terms:
        if term.parameter(retriever) is None:
            term.add_parameter(retriever, device)


def weight_parameters(retriever: Retriever) -> list[nn.Parameter]:
    if not is_weighted(retriever.config):
        return []
    parameters = dict.fromkeys(term.parameter(retriever) for term in terms_of(retriever.config))
    return [parameter for parameter in parameters if isinstance(parameter, nn.Parameter)]


def analysis_of(config: PreTrainedConfig) -> Analysis:
    return Analysis(config.lexical_language, config.lexical_tokens)


def passage_keywords(config: PreTrainedConfig) -> Keywords:
    return Keywords(analysis_of(config), by_sentence=False, with_file_names=config.search_file_names)


def _sentence_keywords(config: PreTrainedConfig) -> Keywords:
    return Keywords(analysis_of(config), by_sentence=True, with_file_names=False)


def keywords_in_use(config: PreTrainedConfig) -> list[Keywords]:
    """The BM25 indexes that every search of this retriever reads."""
    return [kind for term in terms_of(config) for kind in term.keywords()]


@dataclass(frozen=True, kw_only=True)
class ScorerInput:
    """One question, and the candidates that dense search and BM25 have found for it."""

    question: str
    _passages: Callable[[], list[Passage]]
    _sentence_scores: Callable[[], Any]

    @functools.cached_property
    def passages(self) -> list[Passage]:
        """The candidates, each with its `id`, `title`, `text` and `metadata`."""
        return self._passages()

    def best_sentence_scores(self) -> Any:
        """For each candidate, the BM25 score of its best sentence, among all the sentences of the corpus."""
        return self._sentence_scores()


@dataclass(frozen=True)
class Scorer:
    """A function that gives each candidate a number, higher for a better one; and the weight that it starts with."""

    function: Callable[[ScorerInput], Any]
    weight: float = 1.0

    def __post_init__(self) -> None:
        if not (isinstance(self.weight, int | float) and 0 < self.weight < math.inf):
            raise InputError(
                f"A scorer's weight must be above 0, not {self.weight!r}. For a penalty, negate the score."
            )


scorers: Registry[Scorer] = Registry("scorer", "scorers", Scorer)


@scorers.register(_SENTENCE_BM25)
def best_sentence(batch: ScorerInput) -> Any:
    """Favours a passage that has the question's words together, in one sentence."""
    return batch.best_sentence_scores()
