"""Scoring a model or its predictions, and comparing it with others on the same questions."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from datasets import Dataset

from emdr2_hf._files import StrPath
from emdr2_hf.configuration import neighbor_rule
from emdr2_hf.data.questions import read_questions, report_skipped
from emdr2_hf.data.records import Source
from emdr2_hf.errors import InputError, require_count, require_known
from emdr2_hf.evaluation import files
from emdr2_hf.evaluation.analysis import analyse
from emdr2_hf.evaluation.baselines import bm25_predictions, index_alike, stack_predictions, untrained
from emdr2_hf.evaluation.calibration import judged_confidence
from emdr2_hf.evaluation.listing import counts_by_kind, entry_of, errors_by_kind
from emdr2_hf.evaluation.relevance import Row, plain_rows, with_judges
from emdr2_hf.evaluation.report import EvaluationReport
from emdr2_hf.evaluation.scoring import Prediction, predict, read_ranked
from emdr2_hf.hub.folders import require_folder_or_repository
from emdr2_hf.metrics.text import RECALL_DEPTHS
from emdr2_hf.modeling.confidence import UNCHECKED, Thresholds
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA, answering_with
from emdr2_hf.modeling.other_readers import AnyReader
from emdr2_hf.persistence.indexes import require_index
from emdr2_hf.presets import CROSS_ENCODER, SPAN_READER
from emdr2_hf.processing.lengths import require_readable
from emdr2_hf.retrieval.search import Retrieval
from emdr2_hf.retrieval.weights import temperature
from emdr2_hf.settings import BASELINES, require_top_k

Run = EMDR2ForOpenQA | StrPath
Runs = dict[str, list[Prediction]]
# What each adds to a model that lacks it.
_FURTHER_PARTS = {"untrained": {}, "stack": {"reranker": CROSS_ENCODER, "span_reader": SPAN_READER}}


def evaluate_model(
    model: Run | None = None,
    dataset: Source | None = None,
    *,
    baselines: Sequence[str] = (),
    compare: Sequence[Run] | Mapping[str, Run] = (),
    recall_at: Sequence[int] = RECALL_DEPTHS,
    sweep_k: Sequence[int] = (),
    columns: Mapping[str, str] | None = None,
    predictions: StrPath | None = None,
    save_report: StrPath | None = None,
    save_predictions: StrPath | None = None,
    save_retrieval: StrPath | None = None,
    device: str | None = None,
    precision: str | None = None,
    reader: AnyReader | None = None,
    **loading: Any,
) -> EvaluationReport:
    """Score a model with intervals, and compare it with others on the same questions.

    Args:
        model: a model, or the folder or Hub repository of one.
        dataset: whatever `load_questions` takes. Questions with `ctxs` are answered from them, unless `index` is given.
        baselines: "bm25" for keyword search alone; "untrained" for the model's backbones; "stack" for what users
            assemble from those: both searches fused by rank, a cross-encoder, and an extractive reader.
        compare: other models, their folders, or files of predictions; as a list, or as a dict that names them.
        recall_at: the depths at which recall is measured.
        sweep_k: also answer from so many passages.
        columns: as in `load_questions`.
        predictions: a file of answers to score, in place of `model` and `dataset`.
        save_report: a file for `EvaluationReport.save`. Like the next two, it is checked before the work.
        save_predictions: a file for the answers, as JSON Lines.
        save_retrieval: a file for the hits, as DPR's and FiD's JSON.
        device: as in `run_on`. By default, a model that is given stays where it is, and others join it.
        precision: as in `run_on`.
        reader: one to answer for the model and its baselines in place of their own, as in `answer`.
        **loading: keywords of `from_pretrained`, such as `index` or `top_k`, for a model that is given by name.
            `max_answer_length` also applies to the `reader`.

    Returns:
        The report. Its `scores` run from 0 to 1.

    Example:
        >>> report = evaluate_model(model, "questions.csv", baselines=["bm25"])
        >>> print(report.scores["f1"], report.compared["bm25"]["paired"]["recall@1"]["p"])
    """
    baselines, recall_at, sweep_k = map(_listed, (baselines, recall_at, sweep_k))
    extras = dataset is not None or baselines or sweep_k or save_predictions or save_retrieval or reader
    if (model is not None or extras) if predictions else (model is None or dataset is None):
        raise InputError("Give a model and questions; or predictions, which can only be scored and compared.")
    _check_choices(baselines, recall_at, sweep_k)
    name, source = _name(predictions or model, "model"), predictions or dataset
    others = _other_runs(compare, [name, *baselines])
    outputs = [save_predictions, save_retrieval, save_report, save_report and Path(save_report).with_suffix(".json")]
    files.require_writable([Path(path) for path in outputs if path], list(filter(_is_file, [source, *others.values()])))

    questions = read_questions(source, columns, unanswerable := list[Row]())
    searches = bool(loading.get("index")) or "ctxs" not in questions.column_names
    live = model if isinstance(model, EMDR2ForOpenQA) else None
    study = _Study(questions, searches, max([*recall_at, *sweep_k]), device, precision, live)
    rows = plain_rows(questions)
    from_files = {label: run for label, run in others.items() if isinstance(run, str | os.PathLike) and _is_file(run)}
    runs: Runs = {}
    to_unanswerable = [Prediction(None, None)] * len(unanswerable)
    if predictions:
        saved = files.read_predictions(os.fspath(predictions), rows + unanswerable, columns)
        runs[name], to_unanswerable = saved[: len(rows)], saved[len(rows) :]
    runs |= {label: files.read_predictions(os.fspath(path), rows, columns) for label, path in from_files.items()}
    sweep: dict[int, list[Prediction]] = {}
    confidence: dict[str, Any] = {}
    floors = Thresholds(None, None, None)
    corpus = None
    if model is not None:
        # A model that is given keeps its own settings, but another reader can still take this one.
        length = loading.pop("max_answer_length", None) if live and reader else loading.get("max_answer_length")
        opened = answering_with(study.open(model, **loading), reader, length)
        corpus = opened.index.store.corpus if searches and opened.index and opened.config.top_k else None
        if not opened.config.top_k and (save_retrieval or sweep_k):
            raise InputError("With --top-k 0 nothing is retrieved, which --save-retrieval and --sweep-k need.")
        own, rivals = study.with_baselines(opened, baselines, save_predictions, save_retrieval)
        runs, sweep = {name: own} | rivals | runs, study.sweep(opened, own, sweep_k)
        if corpus:
            answers = opened.answer([row["question"] for row in unanswerable], **UNCHECKED)
            to_unanswerable = [Prediction(answer, None) for answer in answers]
        else:
            report_skipped(source, unanswerable)
        floors = Thresholds.of(opened.config, None, None, None)
        confidence = _confidence(opened, own + to_unanswerable, rows + unanswerable)
    runs |= {label: study.predict(study.open(run)) for label, run in others.items() if label not in runs}
    folder = live.name_or_path if live else name
    judged = with_judges(questions, corpus)
    pairs = zip(plain_rows(judged) + unanswerable, runs[name] + to_unanswerable, strict=True)
    entries = [entry_of(row, prediction, floors) for row, prediction in pairs]
    findings = analyse(runs, sweep, judged, recall_at) | {
        "confidence": confidence,
        "kinds": {} if predictions else counts_by_kind(entries),  # a file has phrases, and not whole answers
        "errors": {} if runs[name][0].ranked is None else errors_by_kind(entries),
        "answers": entries,
    }
    report = EvaluationReport(findings, Path(folder, "log.jsonl") if folder else None)
    if save_report:
        report.save(save_report)
    return report


@dataclass(frozen=True)
class _Study:
    """What all the runs of one evaluation share."""

    questions: Dataset
    searches: bool
    depth: int
    device: str | None
    precision: str | None
    live: EMDR2ForOpenQA | None

    def open(self, run: Run, **loading: Any) -> EMDR2ForOpenQA:
        if not isinstance(run, EMDR2ForOpenQA):
            index = loading.pop("index", None) or (None if self.searches else False)
            return self._placed(EMDR2ForOpenQA.from_pretrained(run, index=index, **loading))
        if loading:
            raise InputError(
                f"{next(iter(loading))!r} is for a model that is given by name. Set it on this one itself."
            )
        return self._placed(run) if self.device or self.precision else run

    def predict(self, model: EMDR2ForOpenQA) -> list[Prediction]:
        require_readable(model.retriever.processor, model.reader.processor, [self.questions], answers=False)
        if not (model.config.top_k and self.searches):
            return predict(model, None, self.questions, self.depth)
        retrieval = Retrieval(model.retriever, require_index(model), neighbor_rule(model.config))
        return predict(model, retrieval, self.questions, self.depth)

    def with_baselines(
        self, model: EMDR2ForOpenQA, names: Sequence[str], answers: StrPath | None, hits: StrPath | None
    ) -> tuple[list[Prediction], Runs]:
        """The model's predictions, which are written to the given files at once, and its baselines'."""
        # What may fail comes before the long work.
        runs = {"bm25": bm25_predictions(model, self.questions, self.depth)} if "bm25" in names else {}
        starts = {name: untrained(model, **parts) for name, parts in _FURTHER_PARTS.items() if name in names}
        if "stack" in names:
            require_index(model)
        own = self.predict(model)
        if answers:
            files.write_predictions(Path(answers), self.questions, own)
        if hits:
            files.write_retrieval(Path(hits), self.questions, own, temperature(model.retriever.config))
        indexed = model
        for name, start in starts.items():
            self._placed(start)
            if name == "stack" or (model.index is not None and self.searches):
                index_alike(start, indexed)
                indexed = start  # the next one has the same encoder
            rival = answering_with(start, model.stand_in)
            runs[name] = (
                stack_predictions(rival, self.questions, self.depth) if name == "stack" else self.predict(rival)
            )
        return own, runs

    def sweep(self, model: EMDR2ForOpenQA, own: list[Prediction], depths: Sequence[int]) -> dict[int, list[Prediction]]:
        return {
            k: own if k == model.config.top_k else read_ranked(model, self.questions, own, k) for k in sorted(depths)
        }

    def _placed(self, model: EMDR2ForOpenQA) -> EMDR2ForOpenQA:
        if self.live is None:
            return model.run_on(self.device or "auto", self.precision)
        precision = self.precision or self.live.run_precision or self.live.config.precision or "fp32"
        return model.run_on(self.device or self.live.device, precision)


def _confidence(model: EMDR2ForOpenQA, predictions: list[Prediction], rows: list[Row]) -> dict[str, Any]:
    """The findings on the confidence, from the questions that were asked."""
    answers = [prediction.answer for prediction in predictions if prediction.answer]
    asked = [row for row, prediction in zip(rows, predictions, strict=True) if prediction.answer]
    return judged_confidence(model, answers, asked)


def _listed(values: Any) -> list[Any]:
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]


def _is_file(source: object) -> bool:
    return isinstance(source, str | os.PathLike) and os.path.isfile(source)  # noqa: PTH113, since it never raises


def _name(run: object, default: str) -> str:
    if not isinstance(run, EMDR2ForOpenQA | str | os.PathLike):
        raise InputError(f"Only an EMDR2ForOpenQA, or the name of one, can be evaluated, not a {type(run).__name__}.")
    return default if isinstance(run, EMDR2ForOpenQA) else os.fspath(run)


def _check_choices(baselines: Sequence[str], recall_at: Sequence[int], sweep_k: Sequence[int]) -> None:
    for baseline in baselines:
        require_known("baseline", baseline, BASELINES)
    for depth in recall_at or [0]:
        require_count("--recall-at", depth)
    for depth in sweep_k:
        require_top_k(depth)


def _other_runs(compare: Sequence[Run] | Mapping[str, Run], taken: list[str]) -> dict[str, Run]:
    runs = list(compare.values()) if isinstance(compare, Mapping) else _listed(compare)
    names = [_name(run, f"model {number}") for number, run in enumerate(runs, 2)]
    names = list(map(str, compare)) if isinstance(compare, Mapping) else names
    if len({*taken, *names}) < len(taken) + len(names):
        raise InputError("A run or a baseline is named twice. Write a folder of a baseline's name as ./NAME.")
    for run in runs:
        if not (isinstance(run, EMDR2ForOpenQA) or _is_file(run)):
            require_folder_or_repository(run)
    return dict(zip(names, runs, strict=True))
