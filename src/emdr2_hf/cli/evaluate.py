"""Score a saved model, or a file of its predictions: exact match, F1 and recall@k."""

import argparse
import json
from pathlib import Path

from datasets import Dataset

from emdr2_hf.cli.loading import add_columns_flag, add_model_flags, load_model, running
from emdr2_hf.data.columns import column_pairs
from emdr2_hf.data.questions import load_questions
from emdr2_hf.errors import InputError, require_count
from emdr2_hf.evaluation.display import score_table
from emdr2_hf.evaluation.files import read_predictions, require_writable, write_predictions, write_retrieval
from emdr2_hf.evaluation.scoring import RECALL_DEPTHS, Prediction, predict, score


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser, optional=True)
    parser.add_argument("--questions", help="questions and gold answers; their ctxs are read unless --index is given")
    add_columns_flag(parser, "question")
    parser.add_argument("--recall-at", nargs="+", type=int, default=RECALL_DEPTHS, metavar="K", help="default: 1 5 20")
    parser.add_argument("--save-predictions", type=Path, metavar="FILE", help="write the answers, as JSON Lines")
    parser.add_argument("--save-retrieval", type=Path, metavar="FILE", help="write the hits, as DPR's and FiD's JSON")
    parser.add_argument("--predictions", metavar="FILE", help="score such a file of answers, in place of a model")
    parser.add_argument("--json", action="store_true", help="print JSON, with scores from 0 to 1")


def run(flags: argparse.Namespace) -> None:
    for depth in flags.recall_at:
        require_count("--recall-at", depth)
    columns, outputs = column_pairs(flags.question_columns), (flags.save_predictions, flags.save_retrieval)
    if (flags.model or flags.questions or any(outputs)) if flags.predictions else not (flags.model and flags.questions):
        raise InputError("Give a model and --questions, or --predictions alone.")
    if flags.predictions:
        questions, predictions = read_predictions(flags.predictions, columns)
    else:
        require_writable([path for path in outputs if path], Path(flags.questions))
        questions = load_questions(flags.questions, columns=columns)
        predictions = _predict(flags, questions)
    scores = score(predictions, questions, flags.recall_at)
    if flags.json:
        print(json.dumps({"questions": len(questions), "scores": scores}, indent=2))
    else:
        print(score_table(f"{len(questions):,} questions", {flags.model or flags.predictions: scores}))


def _predict(flags: argparse.Namespace, questions: Dataset) -> list[Prediction]:
    retrieved = "ctxs" in questions.column_names and not flags.index
    with running(load_model(flags, own_index=not retrieved), flags) as model:
        if flags.save_retrieval and not model.config.top_k:
            raise InputError("With --top-k 0 nothing is retrieved, so there is nothing for --save-retrieval.")
        retrieval = model._retrieval() if model.config.top_k and not retrieved else None
        predictions = predict(model, retrieval, questions, max(flags.recall_at))
    if flags.save_predictions:
        write_predictions(flags.save_predictions, questions, predictions)
    if flags.save_retrieval:
        write_retrieval(flags.save_retrieval, questions, predictions, model.retriever._temperature)
    return predictions
