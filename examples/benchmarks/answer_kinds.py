"""Files of `emdr2 evaluate --save-predictions`, scored apart on the yes/no questions and on the others."""

import argparse
from pathlib import Path
from statistics import fmean

from emdr2_hf import load_questions, metrics
from emdr2_hf.evaluation.files import read_predictions
from emdr2_hf.evaluation.grading import as_scored, plain_rows, yes_or_no
from measure import table


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("predictions", nargs="+")
    parser.add_argument("--questions", required=True)
    flags = parser.parse_args(argv)
    questions = load_questions(flags.questions)
    rows = plain_rows(questions)
    answers = {'Always "yes"': ["yes"] * len(rows)}
    for path in flags.predictions:
        answers[Path(path).stem] = [found.answer.text or "" for found in read_predictions(path, questions, None)]
    closed, lines = [bool(yes_or_no(row)) for row in rows], []
    for name, texts in answers.items():
        scores = [metrics.f1(*as_scored(text, row)) for text, row in zip(texts, rows, strict=True)]
        right = sum(score for score, is_closed in zip(scores, closed, strict=True) if is_closed)
        others = 100 * (sum(scores) - right) / max(closed.count(False), 1)
        lines.append([name, f"{right:.0f}", f"{others:.0f}", f"{fmean(len(text.split()) for text in texts):.1f}"])
    print(table(["", f"Yes/no right, of {sum(closed)}", f"F1 on the other {closed.count(False)}", "Words"], lines))


if __name__ == "__main__":
    main()
