"""Putting a model's readers to work on questions whose passages are known."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from transformers import PreTrainedModel

from emdr2_hf.configuration import analysis_of, reranks
from emdr2_hf.errors import require_count
from emdr2_hf.modeling.confidence import starting_scores
from emdr2_hf.modeling.retriever import EMDR2Retriever
from emdr2_hf.modeling.span_reader import EMDR2SpanReader
from emdr2_hf.outputs import Passage
from emdr2_hf.processing.batches import Example, batches_by_length
from emdr2_hf.readers.base import Reader
from emdr2_hf.readers.scores import Candidate, Scores
from emdr2_hf.readers.teams import Extractor, OneReader, Team, TwoReaders, Witnessed

_PASSAGES_AT_ONCE = 128


def team_of(
    model: PreTrainedModel, other: Reader | None, scores: Scores, on_cut: Callable[[Sequence[Passage]], None]
) -> Team:
    """The model's readers, with the `other` in place of the one of its kind."""
    config, analysis = model.config, analysis_of(model.config.retriever)
    if model.span_reader is None:
        return OneReader(other or model.reader, analysis, on_cut)
    span_reader, second = model.span_reader, other or model.reader
    if isinstance(other, EMDR2SpanReader):
        span_reader, second = other, model.reader
    relevance = partial(_relevance, model.retriever) if reranks(config.retriever) else None
    corpus = model.index.store.corpus if model.index else None
    first = Extractor(span_reader.span_scores, relevance, analysis, corpus, config.reader_language, config.stop_early)
    if second.free_text:
        return Witnessed(first, second, scores)
    if second is model.reader:
        close_calls, paraphrases = config.choice.get("close_calls"), config.reader.paraphrases
    else:
        close_calls, paraphrases = None, False
    return TwoReaders(first, second, close_calls, paraphrases, starting_scores(config))


def read_in_batches(team: Team, examples: list[Example], size: int | None, **options: Any) -> list[list[Candidate]]:
    """Each example's candidates. Examples that have about as much to read go together."""
    groups = [example.passages for example in examples]
    size = max(1, _PASSAGES_AT_ONCE // max(map(len, groups))) if size is None else size
    require_count("batch_size", size)
    found: dict[int, list[Candidate]] = {}
    for numbers in batches_by_length(groups, size):
        found |= zip(numbers, team.propose([examples[n] for n in numbers], **options), strict=True)
    return [found[number] for number in range(len(examples))]


def _relevance(retriever: EMDR2Retriever, question: str, passages: list[Passage]) -> list[float]:
    return list(retriever.rerank(question, passages)[0].tolist())
