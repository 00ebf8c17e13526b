"""How likely an answer is right, and whether to give it."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import xxhash
from transformers import PreTrainedModel

from emdr2_hf.configuration import EMDR2Config, analysis_of
from emdr2_hf.errors import InputError, warn
from emdr2_hf.index.keywords import Analysis
from emdr2_hf.modeling.readers.base import TextReader
from emdr2_hf.outputs import Answer
from emdr2_hf.persistence.calibrations import current_calibration
from emdr2_hf.settings import RULES

UNCHECKED: dict[str, Any] = {"min_confidence": 0, "min_relevance": -math.inf}  # keywords of `answer`


def signals(question: str, answer: Answer, analysis: Analysis) -> dict[str, float]:
    """What an answer shows of its own worth. Saved calibrations name these, so a name never changes its meaning."""
    asked, said, quoted = analysis.terms([question, answer.text or "", " ".join(q.text for q in answer.evidence)])
    found = {
        "length": math.log1p(len(said)),
        "literal": float(any(passage.answer_offsets for passage in answer.passages)),
        "question_in_evidence": len(set(asked) & set(quoted)) / max(1, len(set(asked))),
    }
    if math.isfinite(answer.score):
        found["doubt"] = math.log(0.05 + max(0.0, -answer.score))
    if answer.relevance is not None:
        best, *others = sorted((passage.score or 0.0 for passage in answer.passages), reverse=True)
        found |= {"relevance": answer.relevance, "lead": math.log1p(best - others[0]) if others else 0.0}
    return found


def reader_digest(reader: TextReader | None) -> str | None:
    """It tells readers apart, and holds no address."""
    known = reader and json.dumps(reader.identity(brief=True), sort_keys=True, default=str)
    return xxhash.xxh3_64_hexdigest(known.encode()) if known else None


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

    def applied(self, answer: Answer) -> Answer:
        """The answer, or else its passages without it."""
        if answer.confidence is None:
            self.require_confidence("the model has not retrieved these passages itself")
        if self.min_score not in (None, -math.inf) and math.isnan(answer.score):
            raise InputError("min_score needs the answer's log-probability, which this reader does not give.")
        if self.min_relevance not in (None, -math.inf) and answer.relevance is None:
            raise InputError("min_relevance needs retrieved passages. To do without, give min_relevance=-math.inf.")
        values = answer.score, answer.confidence, answer.relevance
        floors = self.min_score, self.min_confidence, self.min_relevance
        if not any(v is not None and floor is not None and v < floor for v, floor in zip(values, floors, strict=True)):
            return answer
        passages = [replace(passage, answer_offsets=()) for passage in answer.passages]
        return replace(answer, text=None, evidence=[], passages=passages)


def rating(
    model: PreTrainedModel, reader: TextReader | None, changed: list[str], floors: Thresholds, quiet: bool
) -> Callable[[str, Answer], Answer]:
    """What gives answers their confidence, in a call that has this other `reader` and these `changed` settings."""
    calibration, analysis = current_calibration(model), analysis_of(model.config.retriever)
    if calibration is None:
        floors.require_confidence("this model is not calibrated: call calibrate, or run `emdr2 calibrate`")
    elif changed := changed + ["reader"] * (reader_digest(reader) != calibration.reader):
        floors.require_confidence(cause := f"the model was calibrated with another {' and '.join(changed)}")
        if not quiet:
            warn(f"These answers have no confidence, since {cause}.")

    def rate(question: str, answer: Answer) -> Answer:
        if calibration is None or changed or len(answer.passages) > model.config.top_k:
            return answer
        if not calibration.weights.keys() <= (found := signals(question, answer, analysis)).keys():
            return answer
        return replace(answer, confidence=0.0 if answer.text is None else calibration.probability(found))

    return rate
