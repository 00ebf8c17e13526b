"""Putting a model's readers to work on questions whose passages are known."""

import json
import os
from dataclasses import replace
from typing import Any, TypeAlias

from transformers import PreTrainedModel

from emdr2_hf.backbones.loading import is_extractive
from emdr2_hf.core.errors import InputError, warn
from emdr2_hf.core.outputs import Passage
from emdr2_hf.core.validation import require_count
from emdr2_hf.modeling.configuration import EMDR2Config
from emdr2_hf.modeling.parts import current_calibration, reader_of
from emdr2_hf.modeling.reader import EMDR2FiDReader
from emdr2_hf.modeling.span_reader import EMDR2SpanReader
from emdr2_hf.processing.inputs import Example, given_scores
from emdr2_hf.ranking.terms import analysis_of, reranks
from emdr2_hf.readers.base import Reader
from emdr2_hf.readers.choosing import FREE_TEXT, WRITTEN, Candidate, Scores, Thresholds, read_scores
from emdr2_hf.readers.endpoint import EndpointReader
from emdr2_hf.readers.teams import Extractor, OneReader, Team, TwoReaders, Witnessed
from emdr2_hf.storage.digests import short_value_digest
from emdr2_hf.storage.files import StrPath

AnyReader: TypeAlias = Reader | PreTrainedModel | StrPath
_PASSAGES_AT_ONCE = 128


class Readers:
    """Those of one call of `answer`: the model's own, with any `other` in place of the one of its kind.

    Args:
        model: the `EMDR2ForOpenQA`.
        other: as `answer` takes it.
        max_answer_length: as `answer` takes it.
        options: they go to the reader that writes.
        changed: the other settings that differ from the model's in this call, so that a calibration may not hold.
        thresholds: one on the confidence is an error if the answers would have none.
        quiet: whether not to warn of that.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        other: AnyReader | None,
        max_answer_length: int | None,
        options: dict[str, Any],
        *,
        changed: list[str],
        thresholds: Thresholds,
        quiet: bool,
    ) -> None:
        self._model = model
        self._other = None if other is None else as_reader(other, model.reader, max_answer_length)
        own_reader_writes = other is None or (isinstance(self._other, EMDR2SpanReader) and model.span_reader)
        if max_answer_length is not None and own_reader_writes:
            require_count("max_answer_length", max_answer_length)
            options = {"max_new_tokens": max_answer_length} | options
        self._options = options
        self._scores = scores_for_call(model, self._other, [*options, *changed], thresholds, quiet)
        self.cut: list[Passage] = []  # those whose ends had no room in the model's own reader

    def confidence_models(self, candidates: list[Candidate]) -> Scores:
        """Those that rate these. A calibration of one reader knows nothing of more passages than it was fitted with."""
        has_more = len(candidates[0].answer.passages) > self._model.config.top_k
        return {} if has_more and not self._model.span_reader else self._scores

    def read(self, examples: list[Example], batch_size: int | None) -> list[list[Candidate]]:
        """Each example's candidates."""
        if batch_size is None:
            batch_size = max(1, _PASSAGES_AT_ONCE // max(len(example.passages) for example in examples))
        require_count("batch_size", batch_size)
        team = self._team()
        found: dict[int, list[Candidate]] = {}
        for numbers in _batches_by_length(examples, batch_size):
            proposed = team.propose([examples[number] for number in numbers], **self._options)
            found |= zip(numbers, proposed, strict=True)
        return [found[number] for number in range(len(examples))]

    def _team(self) -> Team:
        model, other, config = self._model, self._other, self._model.config
        analysis = analysis_of(config.retriever)
        if model.span_reader is None:
            return OneReader(other or model.reader, analysis, self.cut.extend if other is None else lambda cut: None)
        span_reader = model.span_reader
        second = other or model.reader
        if isinstance(other, EMDR2SpanReader):
            span_reader, second = other, model.reader
        first = Extractor(
            span_scores=span_reader.span_scores,
            relevance=self._relevance if reranks(config.retriever) else None,
            analysis=analysis,
            corpus=model.index.store.corpus if model.index else None,
            language=config.reader_language,
            stops_early=config.stop_early,
        )
        if second.free_text:
            return Witnessed(first, second, self._scores)
        if second is not model.reader:
            return TwoReaders(first, second, None, False, starting_scores(config))
        close_calls = config.choice.get("close_calls")
        return TwoReaders(first, second, close_calls, config.reader.paraphrases, starting_scores(config))

    def _relevance(self, question: str, passages: list[Passage]) -> list[float]:
        return list(self._model.retriever.rerank(question, passages)[0].tolist())


def most_probable(example: Example, mass: float) -> Example:
    """With the fewest passages that hold `mass` of the retriever's probability, in their order."""
    if mass >= 1 or example.passages[0].score is None:
        return example
    logits = given_scores([example.passages])[0].double() / example.temperature
    ranked = logits.softmax(0).sort(descending=True, stable=True)
    before_each = ranked.values.cumsum(0) - ranked.values
    needed = max(1, int((before_each < mass).sum()))
    return replace(example, passages=[example.passages[place] for place in sorted(ranked.indices[:needed].tolist())])


def _batches_by_length(examples: list[Example], size: int) -> list[list[int]]:
    """The numbers of each batch's questions, which have about as much to read. One by one, they keep their order."""
    order = list(range(len(examples)))
    if size > 1:
        order.sort(key=lambda number: sum(len(passage.text) for passage in examples[number].passages))
    return [sorted(order[start : start + size]) for start in range(0, len(order), size)]


# Whatever is given as a `reader`, a `teacher` or a `generator` becomes a `Reader`.


def as_reader(given: AnyReader, beside: EMDR2FiDReader, answer_length: int | None = None, **settings: Any) -> Reader:
    """One that is given by name computes where and as `beside` does, and gets the `settings` if it writes."""
    if isinstance(given, str | os.PathLike):
        reader = _loaded(os.fspath(given), beside, settings)
    elif isinstance(given, PreTrainedModel) and not isinstance(given, Reader):
        reader = reader_of(given)
    else:
        reader = given
    if not isinstance(reader, Reader):
        raise InputError(
            f"A reader is an instance of a subclass of Reader, a model that has one, or a model's name, not a "
            f"{type(given).__name__}."
        )
    if answer_length is None:
        return reader
    require_count("max_answer_length", answer_length)
    return reader.with_answer_length(answer_length)


def _loaded(name: str, beside: EMDR2FiDReader, settings: dict[str, Any]) -> Any:
    shared = {"uniform_questions": True} if beside.config.uniform_questions else {}
    if is_extractive(name):
        reader = EMDR2SpanReader.from_backbones(name, **shared)
    else:
        reader = EMDR2FiDReader.from_backbones(name, **shared, **settings)
    return reader.run_on(beside.device, beside.run_precision or beside.config.precision or "fp32")


def require_no_loading_options(loading: dict[str, Any], reader: AnyReader | None) -> None:
    """For a model that is given as an object. Only another `reader` can still take a `max_answer_length`."""
    for name in loading:
        if name != "max_answer_length" or reader is None:
            raise InputError(f"{name!r} is for a model that is given by name. Set it on this one itself.")


def named_reader(
    name: str | None, endpoint: str | None, request: str | None = None, max_requests: int | None = None
) -> AnyReader | None:
    """What a command's flags mean. `request` is JSON. Like `max_requests`, it is for an endpoint only."""
    if not endpoint:
        return name
    try:
        fields = json.loads(request or "{}")
    except ValueError:
        fields = None
    if not isinstance(fields, dict):
        raise InputError("""--request must be a JSON object, as in --request '{"max_tokens": null}'.""")
    options: dict[str, Any] = {} if max_requests is None else {"max_requests": max_requests}
    return EndpointReader(endpoint, name or "", request=fields, **options)


# Which scores give the answers their confidence.


def starting_scores(config: EMDR2Config) -> Scores:
    """Those that a model has before any calibration. Only a model with a span reader has some."""
    return {WRITTEN: FREE_TEXT} | read_scores(config.choice, "choice") if config.choice else {}


def reader_digest(reader: Reader | None) -> str | None:
    """It tells readers apart, and holds no address."""
    return None if reader is None else short_value_digest(reader.identity(brief=True) or reader.name)


def declines_only_at_its_top_k(config: EMDR2Config) -> bool:
    """Whether a call with another `top_k` would have no confidence to hold against the model's threshold."""
    return bool(config.min_confidence) and not config.choice


def scores_for_call(
    model: PreTrainedModel, reader: Reader | None, changed: list[str], thresholds: Thresholds, quiet: bool
) -> Scores:
    """The scores for a call that has this other `reader`, and whose settings are `changed` from the model's."""
    calibration = current_calibration(model, quickly=True)
    start = starting_scores(model.config)
    if calibration is None:
        if not start:
            thresholds.require_confidence("this model is not calibrated: call calibrate, or run `emdr2 calibrate`")
        return start
    has_its_reader = reader_digest(reader) == calibration.reader
    if start and calibration.reader is None and not has_its_reader:
        return start
    if has_its_reader and (start or not changed):  # a span reader's signals mean the same under any settings
        return start | read_scores(model.config.calibration, "calibration")
    cause = f"the model was calibrated with another {' and '.join(changed if has_its_reader else ['reader'])}"
    if not has_its_reader:
        cause += f" ({calibration.reader_name if calibration.reader else 'its own'})"
    thresholds.require_confidence(cause)
    if not quiet:
        warn(f"These answers have no {'calibrated confidence' if start else 'confidence'}, since {cause}.")
    return start
