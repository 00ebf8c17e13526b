"""Score a saved model or its predictions, with intervals, and compare it with others on the same questions."""

import argparse
import json
from pathlib import Path

from datasets import Dataset

from emdr2_hf.cli.loading import add_columns_flag, add_model_flags, load_model, placed
from emdr2_hf.data.columns import column_pairs
from emdr2_hf.data.questions import read_questions
from emdr2_hf.errors import InputError, require_count
from emdr2_hf.evaluation import baselines, files
from emdr2_hf.evaluation.analysis import analyse
from emdr2_hf.evaluation.display import findings_text
from emdr2_hf.evaluation.report import report_html
from emdr2_hf.evaluation.scoring import RECALL_DEPTHS, Prediction, predict, read_ranked
from emdr2_hf.hub.folders import require_folder_or_repository
from emdr2_hf.modeling.configuration import require_top_k
from emdr2_hf.modeling.lengths import require_readable
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA

Runs = dict[str, list[Prediction]]


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser, optional=True)
    add = parser.add_argument
    add("--questions", help="questions and gold answers; their ctxs are read unless --index is given")
    add_columns_flag(parser, "question")
    add("--predictions", metavar="FILE", help="score a file of answers, in place of a model and --questions")
    add("--recall-at", nargs="+", type=int, default=RECALL_DEPTHS, metavar="K", help="default: 1 5 20")
    add("--baselines", nargs="+", default=[], choices=baselines.BASELINES, help="compare with these")
    add("--compare", nargs="+", default=[], metavar="RUN", help="and with these models, or files of answers")
    add("--sweep-k", nargs="+", type=int, default=[], metavar="K", help="also answer from so many passages")
    add("--report", type=Path, metavar="FILE", help="write an HTML page with plots, and its figures beside it as .json")
    add("--save-predictions", type=Path, metavar="FILE", help="write the answers, as JSON Lines")
    add("--save-retrieval", type=Path, metavar="FILE", help="write the hits, as DPR's and FiD's JSON")
    add("--json", action="store_true", help="print JSON, with scores from 0 to 1")


def run(flags: argparse.Namespace) -> None:
    _check(flags)
    columns, sweep = column_pairs(flags.question_columns), dict[int, list[Prediction]]()
    questions = read_questions(flags.predictions or flags.questions, columns)
    answer_files = [name for name in filter(None, (flags.predictions, *flags.compare)) if Path(name).is_file()]
    runs = {name: files.read_predictions(name, questions, columns) for name in answer_files}
    if flags.model:
        own, sweep = _study(flags, questions)
        runs = own | runs
    for name in [name for name in flags.compare if name not in runs]:
        model = EMDR2ForOpenQA.from_pretrained(name, index=None if _searches(flags, questions) else False)
        runs[name] = _predict(model, flags, questions)
    findings = analyse(runs, sweep, questions, flags.recall_at)
    as_json = json.dumps(findings, indent=2)
    print(as_json if flags.json else findings_text(findings))
    if flags.report:
        log = Path(flags.model or flags.predictions) / "log.jsonl"
        files.write_whole(flags.report.with_suffix(".json"), [as_json, "\n"])
        files.write_whole(flags.report, [report_html(findings, log if log.is_file() else None)])


def _check(flags: argparse.Namespace) -> None:
    needs_model = flags.questions or flags.baselines or flags.sweep_k or flags.save_predictions or flags.save_retrieval
    if (flags.model or needs_model) if flags.predictions else not (flags.model and flags.questions):
        raise InputError("Give a model and --questions; or --predictions, which can only be scored and compared.")
    for depth in flags.recall_at:
        require_count("--recall-at", depth)
    for depth in flags.sweep_k:
        require_top_k(depth)
    names = [flags.model or flags.predictions, *flags.baselines, *flags.compare]
    if len(set(names)) < len(names):
        raise InputError("A run or a baseline is named twice. Write a folder of a baseline's name as ./NAME.")
    for name in flags.compare:
        if not Path(name).is_file():
            require_folder_or_repository(name)
    outputs = [
        flags.save_predictions,
        flags.save_retrieval,
        flags.report,
        flags.report and flags.report.with_suffix(".json"),
    ]
    files.require_writable(list(filter(None, outputs)), [flags.questions or flags.predictions, *flags.compare])


def _searches(flags: argparse.Namespace, questions: Dataset) -> bool:
    return bool(flags.index) or "ctxs" not in questions.column_names


def _predict(model: EMDR2ForOpenQA, flags: argparse.Namespace, questions: Dataset) -> list[Prediction]:
    require_readable(model.reader, [questions], answers=False)
    retrieval = model._retrieval() if model.config.top_k and _searches(flags, questions) else None
    return predict(placed(model, flags), retrieval, questions, max([*flags.recall_at, *flags.sweep_k]))


def _study(flags: argparse.Namespace, questions: Dataset) -> tuple[Runs, dict[int, list[Prediction]]]:
    """The model's predictions and its baselines', and its answers at other K."""
    model = load_model(flags, own_index=_searches(flags, questions))
    if not model.config.top_k and (flags.save_retrieval or flags.sweep_k):
        raise InputError("With --top-k 0 nothing is retrieved, which --save-retrieval and --sweep-k need.")
    # What may fail comes before the long work.
    keywords = (
        {"bm25": baselines.bm25_predictions(model, questions, max(flags.recall_at))}
        if "bm25" in flags.baselines
        else {}
    )
    untrained = baselines.untrained(model) if "untrained" in flags.baselines else None
    own = _predict(model, flags, questions)
    if flags.save_predictions:
        files.write_predictions(flags.save_predictions, questions, own)
    if flags.save_retrieval:
        files.write_retrieval(flags.save_retrieval, questions, own, model.retriever._temperature)
    ranked, runs = [prediction.ranked for prediction in own], {flags.model: own} | keywords
    sweep = {
        k: own if k == model.config.top_k else read_ranked(model, questions, ranked, k) for k in sorted(flags.sweep_k)
    }
    if untrained is not None:
        if model.index is not None:
            baselines.index_alike(placed(untrained, flags), model)
        runs["untrained"] = _predict(untrained, flags, questions)
    return runs, sweep
