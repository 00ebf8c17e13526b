"""Score a saved model: exact match, F1 and recall@k."""

import argparse
import json

from emdr2_hf.cli.loading import add_model_flags, load_model, running
from emdr2_hf.data.questions import load_questions
from emdr2_hf.errors import require_count
from emdr2_hf.evaluation.display import score_table
from emdr2_hf.evaluation.scoring import RECALL_DEPTHS, evaluate_model


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    parser.add_argument("--questions", required=True, help="file of questions and gold answers")
    parser.add_argument("--recall-at", nargs="+", type=int, default=RECALL_DEPTHS, metavar="K", help="default: 1 5 20")
    parser.add_argument("--json", action="store_true", help="print JSON, with scores from 0 to 1")


def run(flags: argparse.Namespace) -> None:
    for depth in flags.recall_at:
        require_count("--recall-at", depth)
    questions = load_questions(flags.questions)
    with running(load_model(flags), flags) as model:
        scores = evaluate_model(model, questions, flags.recall_at)
    if flags.json:
        print(json.dumps({"questions": len(questions), "scores": scores}, indent=2))
    else:
        print(score_table(f"{len(questions):,} questions", {flags.model: scores}))
