"""Score a saved model or its predictions, with intervals, and compare it with others on the same questions."""

import argparse
import json
from pathlib import Path

import emdr2_hf
from emdr2_hf.cli.flags import add_columns_flag, add_model_flags, add_reader_flags, loading_options, other_reader
from emdr2_hf.core.settings import BASELINES
from emdr2_hf.data.tables.cells import column_pairs
from emdr2_hf.metrics.text import RECALL_DEPTHS

_AS_NAMED = "baselines compare recall_at sweep_k predictions save_predictions save_retrieval device precision"


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser, optional=True)
    add_reader_flags(parser)
    add = parser.add_argument
    add("--questions", help="questions and gold answers; their ctxs are read unless --index is given")
    add_columns_flag(parser, "question")
    add("--predictions", metavar="FILE", help="score a file of answers, in place of a model and --questions")
    add("--recall-at", nargs="+", type=int, default=RECALL_DEPTHS, metavar="K", help="default: 1 5 20")
    add("--baselines", nargs="+", default=[], choices=BASELINES, help="compare with these")
    add("--compare", nargs="+", default=[], metavar="RUN", help="and with these models, or files of answers")
    add("--sweep-k", nargs="+", type=int, default=[], metavar="K", help="also answer from so many passages")
    add("--report", type=Path, metavar="FILE", help="write an HTML page with plots, and its figures beside it as .json")
    add("--save-predictions", type=Path, metavar="FILE", help="write the answers, as JSON Lines")
    add("--save-retrieval", type=Path, metavar="FILE", help="write the hits, as DPR's and FiD's JSON")
    add("--json", action="store_true", help="print JSON, with scores from 0 to 1")


def run(flags: argparse.Namespace) -> None:
    options = {name: getattr(flags, name) for name in _AS_NAMED.split()} | loading_options(flags)
    options["reader"] = other_reader(flags.reader, flags)
    columns = column_pairs(flags.question_columns)
    report = emdr2_hf.evaluate_model(flags.model, flags.questions, columns=columns, save_report=flags.report, **options)
    print(json.dumps(report.to_dict(), indent=2) if flags.json else report)
