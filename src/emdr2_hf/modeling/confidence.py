"""Which scores give a call's answers their confidence, and whether to give an answer."""

import json
import math
from dataclasses import dataclass, fields
from typing import Any, Self

import xxhash
from transformers import PreTrainedModel

from emdr2_hf.configuration import EMDR2Config
from emdr2_hf.errors import InputError, warn
from emdr2_hf.outputs import Answer, declined
from emdr2_hf.persistence.calibrations import current_calibration
from emdr2_hf.readers.base import Reader
from emdr2_hf.readers.scores import FREE_TEXT, WRITTEN, Scores, read_scores
from emdr2_hf.settings import RULES

UNCHECKED: dict[str, Any] = {"min_confidence": 0, "min_relevance": -math.inf}  # keywords of `answer`


def reader_digest(reader: Reader | None) -> str | None:
    """It tells readers apart, and holds no address."""
    if reader is None:
        return None
    known = json.dumps(reader.identity(brief=True) or reader.name, sort_keys=True, default=str)
    return xxhash.xxh3_64_hexdigest(known.encode())


@dataclass(frozen=True)
class Thresholds:
    """One that cannot be applied is an error, so that no answer passes unchecked."""

    min_score: float | None
    min_confidence: float | None
    min_relevance: float | None

    @classmethod
    def of(cls, config: EMDR2Config, *given: float | None) -> Self:
        """Those that are None are the model's own."""
        values = {f.name: getattr(config, f.name) if v is None else v for f, v in zip(fields(cls), given, strict=True)}
        for name, value in values.items():
            RULES[name](name, value)
        return cls(**values)

    def require_confidence(self, cause: str) -> None:
        if self.min_confidence:
            raise InputError(f"min_confidence needs a confidence, but {cause}. To do without, give min_confidence=0.")

    def declines(self, answer: Answer) -> bool:
        values = answer.score, answer.confidence, answer.relevance
        floors = self.min_score, self.min_confidence, self.min_relevance
        return any(v is not None and floor is not None and v < floor for v, floor in zip(values, floors, strict=True))

    def applied(self, answer: Answer) -> Answer:
        """The answer, or else its passages without it."""
        if answer.confidence is None:
            self.require_confidence("the model has not retrieved these passages itself")
        if self.min_score not in (None, -math.inf) and math.isnan(answer.score):
            raise InputError("min_score needs the answer's log-probability, which this reader does not give.")
        if self.min_relevance not in (None, -math.inf) and answer.relevance is None:
            raise InputError("min_relevance needs retrieved passages. To do without, give min_relevance=-math.inf.")
        return declined(answer) if self.declines(answer) else answer


def starting_scores(config: EMDR2Config) -> Scores:
    """Those that a model has before any calibration. Only a model with a span reader has some."""
    return {WRITTEN: FREE_TEXT} | read_scores(config.choice, "choice") if config.choice else {}


def scores_for(
    model: PreTrainedModel, reader: Reader | None, changed: list[str], floors: Thresholds, quiet: bool
) -> Scores:
    """The scores for a call that has this other `reader`, and whose settings are `changed` from the model's."""
    calibration, start = current_calibration(model), starting_scores(model.config)
    if calibration is None:
        if not start:
            floors.require_confidence("this model is not calibrated: call calibrate, or run `emdr2 calibrate`")
        return start
    has_its_reader = reader_digest(reader) == calibration.reader
    if start and calibration.reader is None and not has_its_reader:
        return start
    if has_its_reader and (start or not changed):  # a span reader's signals mean the same under any settings
        return start | read_scores(model.config.calibration, "calibration")
    cause = f"the model was calibrated with another {' and '.join(changed if has_its_reader else ['reader'])}"
    if not has_its_reader:
        cause += f" ({calibration.reader_name if calibration.reader else 'its own'})"
    floors.require_confidence(cause)
    if not quiet:
        warn(f"These answers have no {'calibrated ' * bool(start)}confidence, since {cause}.")
    return start


def declines_only_at_its_top_k(config: EMDR2Config) -> bool:
    """Whether a call with another `top_k` would have no confidence to hold against the model's threshold."""
    return bool(config.min_confidence) and not config.choice
