"""Fit the scores by which a preset chooses an answer, and the threshold below which it declines.

The result is src/emdr2_hf/core/choice.json. README.md beside this script has the data and the command.
Each set's answers are kept in --work-dir, so a stopped run resumes, and the fit alone takes seconds.
"""

import argparse
import json
import pickle
from dataclasses import asdict
from pathlib import Path

import numpy as np

from emdr2_hf import Answer, EMDR2ForOpenQA
from emdr2_hf.core.outputs import candidates_of
from emdr2_hf.data.questions import read_questions
from emdr2_hf.evaluation.calibration import Case, fit_scores
from emdr2_hf.evaluation.grading import Row, is_sound, outcome, plain_rows
from emdr2_hf.evaluation.statistics import calibration_error
from emdr2_hf.readers.choosing import VERDICT, Scores, choose, cite

CLOSE_CALLS = [-5.0, 5.0]  # the span reader's margins between which the second reader is asked
THRESHOLD = 0.45  # at which about one question in ten gets a wrong answer
SHOWN = (0.0, 0.3, THRESHOLD, 0.6, 0.8)


def answered(model: EMDR2ForOpenQA, passages: str, questions: str, folder: Path) -> list[Case]:
    """Each question twice: as it is read, and as if the readers did not know its language."""
    path = folder / "answers.pickle"
    if not path.exists():
        unanswerable: list[Row] = []
        rows = plain_rows(read_questions(questions, None, unanswerable)) + unanswerable
        texts = [row["question"] for row in rows]
        if (folder / "index.json").exists():
            model.attach_index(folder)
        else:
            model.index_passages(passages, path=folder)
        hits = model.retrieve(texts)
        model.config.reader_language = "en"
        read = model.answer(texts, passages=hits, batch_size=8)
        model.config.reader_language = "fi"
        unread = model.answer(texts, passages=hits)
        path.write_bytes(pickle.dumps([(row, [a, b]) for row, a, b in zip(rows, read, unread, strict=True)]))
    pairs = pickle.loads(path.read_bytes())
    return [Case(row, answer, number) for number, (row, answers) in enumerate(pairs) for answer in answers]


def fitted(cases: list[Case]) -> Scores:
    """A bare yes or no is left to each user's own calibration."""
    return {role: score for role, score in fit_scores(cases, is_sound, {}).items() if role != VERDICT}


def rechosen(cases: list[Case], scores: Scores, by_keywords: bool) -> list[tuple[Row, Answer]]:
    own = cases[by_keywords::2]
    return [(case.row, cite(choose(candidates_of(case.answer), scores))) for case in own]


def report(title: str, answers: list[tuple[Row, Answer]]) -> None:
    confidences = np.array([answer.confidence or 0.0 for _, answer in answers])
    right = np.array([outcome(answer.text, row) == "right" for row, answer in answers])
    answerable = np.array([bool(row.get("answers")) for row, _ in answers])
    cells = []
    for threshold in SHOWN:
        given = confidences >= threshold
        shares = [(given & right)[answerable], given & ~right, ~given[~answerable]]
        cells.append(" / ".join(f"{100 * share.mean():.0f}" for share in shares if len(share)))
    print(f"| {title} | {' | '.join(cells)} | {calibration_error(confidences, right):.2f} |")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--set", nargs=3, action="append", required=True, metavar=("NAME", "PASSAGES", "QUESTIONS"), dest="sets")
    add("--model", help="a saved model with a span reader, in place of the small preset")
    add("--work-dir", type=Path, required=True)
    add("--output", type=Path, required=True)
    flags = parser.parse_args(argv)
    model = EMDR2ForOpenQA.from_pretrained(flags.model) if flags.model else EMDR2ForOpenQA.from_preset("small")
    model.run_on().config.update({"min_confidence": 0, "choice": {"scores": {}, "close_calls": CLOSE_CALLS}})
    model.config.update({"stop_early": False, "rerank_margin": None})  # the fit needs every signal
    sets = {name: answered(model, *sources, flags.work_dir / name) for name, *sources in flags.sets}

    print("Each set is judged by a fit to the others. A cell has the percentages of the answerable questions that are")
    print("right, of all that are wrong, and of the unanswerable ones that are declined.\n")
    print(f"| Threshold | {' | '.join(map(str, SHOWN))} | Calibration error |\n|{'---|' * (len(SHOWN) + 2)}")
    unread = []
    for name, cases in sets.items():
        others = fitted([case for other in sets if other != name for case in sets[other]])
        report(name, rechosen(cases, others, by_keywords=False))
        unread += rechosen(cases, others, by_keywords=True)
    report("All, by keywords alone", unread)

    scores = {
        role: asdict(score) for role, score in fitted([case for cases in sets.values() for case in cases]).items()
    }
    text = json.dumps({"threshold": THRESHOLD, "close_calls": CLOSE_CALLS, "scores": scores})
    rounded = json.loads(text, parse_float=lambda number: round(float(number), 4))
    flags.output.write_text(json.dumps(rounded, indent=2) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
