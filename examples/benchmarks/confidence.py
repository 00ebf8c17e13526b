"""How well a calibrated model knows when it is wrong, on questions that neither training nor the fit has seen."""

import argparse

import numpy as np
from datasets import Dataset

from emdr2_hf import EMDR2ForOpenQA, load_questions
from emdr2_hf.evaluation.coverage import calibration_error
from emdr2_hf.evaluation.near_misses import near_misses
from emdr2_hf.evaluation.relevance import with_judges
from emdr2_hf.evaluation.scoring import Prediction, predict, read_ranked
from emdr2_hf.evaluation.uncertainty import paired
from emdr2_hf.metrics import f1
from emdr2_hf.retrieval.search import Retrieval
from evidence import evidence_table
from measure import table

ACCURACY, RESAMPLES = 0.9, 2000


def answered_at_accuracy(values: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Which questions get an answer under the lowest threshold that keeps the accuracy."""
    order = np.argsort(-values, kind="stable")
    enough = np.flatnonzero(np.cumsum(right[order]) >= ACCURACY * np.arange(1, len(right) + 1))
    return np.isin(np.arange(len(right)), order[: enough[-1] + 1 if len(enough) else 0])


def coverage_text(confidences: np.ndarray, scores: np.ndarray, right: np.ndarray) -> str:
    """McNemar's test takes both thresholds as given. The bootstrap chooses them again for each sample."""
    ours, theirs = (answered_at_accuracy(values, right) for values in (confidences, scores))
    gains = [
        np.subtract(*(answered_at_accuracy(values[rows], right[rows]).mean() for values in (confidences, scores)))
        for rows in np.random.default_rng(0).integers(len(right), size=(RESAMPLES, len(right)))
    ]
    low, high = 100 * np.quantile(gains, [0.025, 0.975])
    return (
        f"Answered at {ACCURACY:.0%} accuracy: {ours.mean():.1%} by confidence, {theirs.mean():.1%} by the reader's "
        f"probability. McNemar's p = {paired(1.0 * ours, 1.0 * theirs, True)['p']:.2g}; "
        f"the paired bootstrap's 95% interval of the gain is {low:+.1f} to {high:+.1f} points."
    )


def report(groups: dict[str, tuple[list[Prediction], Dataset]], min_f1: float) -> None:
    """The first group has the answerable questions."""
    lines = []
    for label, (predictions, questions) in groups.items():
        answers = [prediction.answer for prediction in predictions]
        confidences = np.array([answer.confidence for answer in answers])
        right = np.array(
            [f1(answer.phrase or "", row["answers"]) >= min_f1 for answer, row in zip(answers, questions, strict=True)]
        )
        if not lines:
            bins = np.minimum((5 * confidences).astype(int), 4)
            by_width = np.abs(np.bincount(bins, confidences - right)).sum() / len(right)
            print(
                f"Calibration error: {calibration_error(confidences, right):.3f} in five bins of equal size, ", end=""
            )
            print(f"{by_width:.3f} in five of equal width.")
            print(coverage_text(confidences, np.array([answer.score for answer in answers]), right), end="\n\n")
            print(evidence_table(answers, list(questions["answers"])))
        shares = [right, confidences < 0.5, confidences < 0.7, [answer.relevance < 0 for answer in answers]]
        lines.append([label, len(right), *(f"{100 * np.mean(values):.1f}" for values in shares)])
    print(table(["", "Questions", "Right, %", "Declined at 0.5", "At 0.7", "At relevance 0"], lines))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a calibrated model with its index")
    parser.add_argument("--questions", required=True)
    parser.add_argument("--foreign-questions", required=True, help="those of another field, which it should decline")
    parser.add_argument("--count", type=int, default=200, help="of the foreign questions, and of the near misses")
    flags = parser.parse_args(argv)
    model = EMDR2ForOpenQA.from_pretrained(flags.model).run_on()
    retrieval, top_k = Retrieval(model.retriever, model.index.store), model.config.top_k
    own, foreign = with_judges(load_questions(flags.questions), retrieval.index.corpus), flags.foreign_questions
    foreign = (rows := load_questions(foreign)).select(range(len(rows))[: flags.count])
    missed = near_misses(retrieval, own.select(range(len(own))[: flags.count]), top_k)
    again = own.select(list(missed))
    groups = {
        "Own questions": (predict(model, retrieval, own, top_k), own),
        "Without their documents": (read_ranked(model, again, list(missed.values()), top_k), again),
        "Another field's": (predict(model, retrieval, foreign, top_k), foreign),
    }
    report(groups, model.config.calibration["min_f1"])


if __name__ == "__main__":
    main()
