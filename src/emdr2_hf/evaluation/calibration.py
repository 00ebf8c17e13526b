"""Fitting a model's confidence to held-out questions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from datasets import Dataset

from emdr2_hf._words import counted
from emdr2_hf.configuration import analysis_of, neighbor_rule
from emdr2_hf.data.questions import read_questions
from emdr2_hf.data.records import Source
from emdr2_hf.errors import InputError, warn
from emdr2_hf.evaluation.coverage import accuracy_by_coverage, confidence_findings
from emdr2_hf.evaluation.display import confidence_text
from emdr2_hf.evaluation.near_misses import near_misses
from emdr2_hf.evaluation.relevance import Row, as_scored, generated_note, plain_rows, with_judges
from emdr2_hf.evaluation.scoring import Prediction, Share, predict, read_ranked
from emdr2_hf.metrics.text import f1
from emdr2_hf.modeling.confidence import UNCHECKED, reader_digest, signals
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA, answering_with
from emdr2_hf.modeling.readers.local import AnyReader
from emdr2_hf.outputs import Answer
from emdr2_hf.persistence.calibrations import Calibration, current_calibration, question_mark, state_of
from emdr2_hf.persistence.indexes import require_index
from emdr2_hf.processing.lengths import require_readable
from emdr2_hf.retrieval.search import Retrieval
from emdr2_hf.settings import MIN_F1, require_share

_FEWEST, _ENOUGH, _FOLDS = 20, 100, 5
# More near misses, or heavier ones, would make the confidence too low for questions that have an answer.
_NEAR_MISS_EVERY, _NEAR_MISS_COUNTS = 4, 0.5
_PULL = 1.0  # toward 0, on the weights of standardised signals, beside the answers' summed log-likelihood


class NotCalibratedError(InputError):
    """The questions, or the model's answers to them, cannot give a calibration."""


@dataclass(frozen=True, repr=False)
class CalibrationReport:
    """What `calibrate` found by cross-validation, so for answers that the fit had not seen. It prints as a table.

    Attributes:
        calibration_error: the mean gap between confidence and accuracy on the answerable questions, from 0 to 1.
        thresholds: for each of several, the shares `answered`, `right` of those, and `unanswerable_declined`.
    """

    calibration_error: float
    thresholds: list[dict[str, Any]]
    _findings: dict[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        blind = " No question could be made unanswerable, so mark some: the fit has seen none."
        return confidence_text(self._findings) + blind * (not self._findings["unanswerable"])


def calibrate(
    model: EMDR2ForOpenQA,
    dataset: Source,
    *,
    min_f1: float = MIN_F1,
    min_confidence: float | None = None,
    columns: Mapping[str, str] | None = None,
    reader: AnyReader | None = None,
) -> CalibrationReport:
    """Fit the probability that an answer is right. Answers then have a `confidence`, and a save keeps the fit.

    Args:
        model: one that has an index.
        dataset: whatever `load_questions` takes: 20 or more questions that the model has not trained on. Some may be
            marked as unanswerable, and more of those are made by hiding the documents that hold an answer.
        min_f1: an answer counts as right if its F1 is at least this.
        min_confidence: also make this the model's threshold, below which it declines.
        columns: as in `load_questions`.
        reader: calibrate for this one, and not for the model's own. It must then be given to `answer` too.

    Returns:
        The calibration error, and what each threshold would do.

    Raises:
        InputError: there are too few questions, or next to all are answered rightly, or wrongly. The model stays as
            it was.

    Example:
        >>> print(calibrate(model, "dev.csv"))  # doctest: +SKIP
    """
    if not isinstance(model, EMDR2ForOpenQA):
        raise InputError(f"calibrate needs an EMDR2ForOpenQA, not a {type(model).__name__}.")
    require_share("min_f1", min_f1)
    require_share("min_confidence", 0 if min_confidence is None else min_confidence)
    if not model.config.top_k:
        raise InputError("With top_k 0 nothing is retrieved, which a calibration needs.")
    if "weights" not in state_of(model):
        raise InputError("A calibration cannot be tied to weights that are offloaded. Load the model without that.")
    index, unanswerable = require_index(model), list[str]()
    questions = read_questions(dataset, columns, unanswerable)
    require_readable(model.retriever.processor, model.reader.processor, [questions], answers=False)
    retrieval = Retrieval(model.retriever, index, neighbor_rule(model.config))
    judged = with_judges(questions, index.corpus)
    report = fit_calibration(answering_with(model, reader), retrieval, judged, unanswerable, min_f1)
    if min_confidence is not None:
        model.config.min_confidence = min_confidence
    for caution in cautions(questions):
        warn(caution)
    return report


def cautions(questions: Dataset) -> list[str]:
    few = f"A calibration on {len(questions)} questions is rough. {_ENOUGH} or more give a better one."
    generated = [f"{note} The confidence will be too high for real ones." for note in generated_note(questions)]
    return [few] * (len(questions) < _ENOUGH) + generated


def fit_calibration(
    model: EMDR2ForOpenQA,
    retrieval: Retrieval,
    questions: Dataset,
    unanswerable: Sequence[str] = (),
    min_f1: float = MIN_F1,
    progress: bool = True,
    share: Share = map,
) -> CalibrationReport:
    """`questions` have their judges. `share` is as in `predict`."""
    if (count := len(questions)) + len(unanswerable) < _FEWEST:
        raise NotCalibratedError(f"A calibration needs {_FEWEST} questions or more, not {count + len(unanswerable)}.")
    top_k, rows = model.config.top_k, plain_rows(questions)
    options: dict[str, Any] = {"progress": progress, "share": share, "min_score": -math.inf}
    texts = [*questions["question"], *unanswerable]
    answers = _answers(predict(model, retrieval, _asking(texts), top_k, **options))
    right = [is_right(answer, row, min_f1) for answer, row in zip(answers, rows, strict=False)]
    right += [False] * len(unanswerable)
    if min(sum(right), len(right) - sum(right)) < 2:
        raise NotCalibratedError(
            f"A calibration needs at least two right answers and two wrong ones, but of {counted(len(right), 'answer')}"
            f", {sum(right):,} have an F1 of {min_f1:g} or more. Give more questions, or another min_f1."
        )
    again = questions.select(range(0, count, _NEAR_MISS_EVERY))
    missed = {n * _NEAR_MISS_EVERY: p for n, p in near_misses(retrieval, again, top_k, progress, share).items()}
    second = _answers(read_ranked(model, _asking([texts[n] for n in missed]), list(missed.values()), top_k, **options))
    right += [is_right(answer, rows[n], min_f1) for n, answer in zip(missed, second, strict=True)]
    answers, owners = answers + second, np.array([*range(len(texts)), *missed])

    analysis = analysis_of(model.config.retriever)
    found = [signals(texts[n], answer, analysis) for n, answer in zip(owners, answers, strict=True)]
    names = [name for name in found[0] if all(name in row for row in found)]
    table, labels = np.array([[row[name] for name in names] for row in found]), np.array(right, float)
    spoken, unseen = np.array([answer.text is not None for answer in answers]), np.zeros(len(answers))
    counts = np.array([1.0] * len(texts) + [_NEAR_MISS_COUNTS] * len(missed))
    for aside in (owners % _FOLDS == fold for fold in range(_FOLDS)):  # a question and its near miss stay together
        weights, bias = fit(*(values[spoken & ~aside] for values in (table, labels, counts)))
        unseen[spoken & aside] = _sigmoid(table[spoken & aside] @ weights + bias)
    weights, bias = fit(table[spoken], labels[spoken], counts[spoken])
    model.config.calibration = asdict(
        Calibration(
            weights=dict(zip(names, weights.tolist(), strict=True)),
            bias=bias,
            min_f1=min_f1,
            questions=" ".join(sorted(set(map(question_mark, texts)))),
            state=state_of(model),
            reader=reader_digest(model.stand_in),
        )
    )
    findings = confidence_findings(unseen[:count].tolist(), right[:count], min_f1, unseen[count:].tolist())
    return CalibrationReport(findings["calibration_error"], findings["thresholds"], findings)


def fit(table: np.ndarray, labels: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, float]:
    """A logistic regression's weights and bias. `counts` says how much each row counts."""
    from scipy.optimize import minimize  # it takes a second to import

    if not len(table):
        return np.zeros(table.shape[1]), 0.0
    mean, spread = table.mean(0), np.where(np.ptp(table, axis=0) > 1e-9, table.std(0), math.inf)
    inputs = np.c_[(table - mean) / spread, np.ones(len(table))]
    pull = np.r_[np.full(table.shape[1], _PULL), 1e-3]

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = inputs @ weights
        value = counts @ (np.logaddexp(0, logits) - labels * logits) + (pull * weights**2).sum() / 2
        return value, inputs.T @ (counts * (_sigmoid(logits) - labels)) + pull * weights

    solved = minimize(loss, np.zeros(len(pull)), jac=True, method="L-BFGS-B").x
    return solved[:-1] / spread, float(solved[-1] - (solved[:-1] / spread) @ mean)


def is_right(answer: Answer, row: Row, min_f1: float) -> bool:
    return answer.text is not None and f1(*as_scored(answer.text, row)) >= min_f1


def judged_confidence(
    model: EMDR2ForOpenQA, predictions: list[Prediction], questions: Dataset, unanswerable: Sequence[str]
) -> dict[str, Any]:
    """The findings on a calibrated model's answers, without the questions that it was fitted to. Else nothing."""
    answers = _answers(predictions)
    if (calibration := current_calibration(model)) is None or any(a.confidence is None for a in answers):
        return {}
    seen = set(calibration.questions.split())
    # One that min_score has declined may have been right.
    pairs = [
        (a, row)
        for a, row in zip(answers, plain_rows(questions), strict=True)
        if a.text is not None or not a.confidence
    ]
    if not (new := [(answer, row) for answer, row in pairs if question_mark(row["question"]) not in seen]):
        warn("The model was calibrated on these very questions, so they cannot judge its confidence.")
        return {}
    others = [text for text in unanswerable if question_mark(text) not in seen and model.index]
    lost = model.answer(others, **UNCHECKED)
    right = [is_right(answer, row, calibration.min_f1) for answer, row in new]
    findings = confidence_findings(
        [answer.confidence or 0.0 for answer, _ in new], right, calibration.min_f1, [a.confidence or 0.0 for a in lost]
    )
    if all(map(math.isfinite, scores := [answer.score for answer, _ in new])):
        findings["curves"]["the reader's own probability"] = accuracy_by_coverage(scores, right)
    return findings


def _asking(texts: list[str]) -> Dataset:
    return Dataset.from_dict({"question": texts})


def _answers(predictions: list[Prediction]) -> list[Answer]:
    return [prediction.answer for prediction in predictions if prediction.answer]


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.asarray(0.5 + 0.5 * np.tanh(logits / 2))
