"""Scoring a model or its predictions, and comparing it with others on the same questions."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from datasets import Dataset

from emdr2_hf.core.errors import InputError
from emdr2_hf.core.settings import BASELINES, CROSS_ENCODER, SPAN_READER, require_top_k
from emdr2_hf.core.validation import require_count, require_known
from emdr2_hf.data.questions import read_questions, report_skipped
from emdr2_hf.data.records import Source
from emdr2_hf.evaluation import files
from emdr2_hf.evaluation.baselines import bm25_predictions, index_alike, stack_predictions, untrained
from emdr2_hf.evaluation.calibration import judged_confidence
from emdr2_hf.evaluation.findings import analyse, counts_by_kind, entry_of, errors_by_kind
from emdr2_hf.evaluation.grading import Row, plain_rows, with_judges
from emdr2_hf.evaluation.predictions import Evaluator, Prediction
from emdr2_hf.evaluation.report import EvaluationReport
from emdr2_hf.index.corpus import Corpus
from emdr2_hf.metrics.text import RECALL_DEPTHS
from emdr2_hf.modeling.answering import AnyReader, as_reader, require_no_loading_options
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.modeling.parts import require_index, retrieval_of
from emdr2_hf.processing.lengths import require_readable
from emdr2_hf.ranking.terms import temperature
from emdr2_hf.readers.base import Reader
from emdr2_hf.readers.choosing import UNCHECKED, Thresholds
from emdr2_hf.storage.files import StrPath
from emdr2_hf.storage.hub import require_folder_or_repository

Contender = EMDR2ForOpenQA | StrPath
Runs = dict[str, list[Prediction]]
# What each adds to a model that lacks it.
_FURTHER_PARTS = {"untrained": {}, "stack": {"reranker": CROSS_ENCODER, "span_reader": SPAN_READER}}


def evaluate_model(
    model: Contender | None = None,
    dataset: Source | None = None,
    *,
    baselines: Sequence[str] = (),
    compare: Sequence[Contender] | Mapping[str, Contender] = (),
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
    needs_a_model = dataset is not None or baselines or sweep_k or save_predictions or save_retrieval or reader
    if (model is not None or needs_a_model) if predictions else (model is None or dataset is None):
        raise InputError("Give a model and questions; or predictions, which can only be scored and compared.")
    _check_choices(baselines, recall_at, sweep_k)
    name = _name(predictions or model, "model")
    source = predictions or dataset
    others = _other_runs(compare, [name, *baselines])
    outputs = [save_predictions, save_retrieval, save_report, save_report and Path(save_report).with_suffix(".json")]
    files.require_writable([Path(path) for path in outputs if path], list(filter(_is_file, [source, *others.values()])))

    unanswerable: list[Row] = []
    questions = read_questions(source, columns, unanswerable)
    study = _Study(
        questions=questions,
        unanswerable=unanswerable,
        searches=bool(loading.get("index")) or "ctxs" not in questions.column_names,
        depth=max([*recall_at, *sweep_k]),
        device=device,
        precision=precision,
        live=model if isinstance(model, EMDR2ForOpenQA) else None,
    )
    # Files come first, since their faults show at once.
    from_files = {label: study.read_file(run, columns) for label, run in others.items() if _is_file(run)}
    if model is None:
        subject = study.of_file(predictions, columns)
    else:
        evaluator = study.evaluator(model, reader, loading)
        subject = study.of_model(evaluator, baselines, sweep_k, save_predictions, save_retrieval)
        if subject.corpus is None:
            report_skipped(source, unanswerable)
    from_models = {
        label: study.predict(study.evaluator(run, None, {})) for label, run in others.items() if label not in from_files
    }

    runs = {name: subject.predictions} | subject.baselines | from_files | from_models
    folder = study.live.name_or_path if study.live else name
    findings = study.findings(subject, runs, recall_at, has_whole_answers=model is not None)
    report = EvaluationReport(findings, Path(folder, "log.jsonl") if folder else None)
    if save_report:
        report.save(save_report)
    return report


@dataclass(frozen=True)
class _Subject:
    """The run under study: its answers to the questions that have one, and to the unanswerable ones."""

    predictions: list[Prediction]
    to_unanswerable: list[Prediction]
    baselines: Runs = field(default_factory=dict)
    sweep: dict[int, list[Prediction]] = field(default_factory=dict)
    confidence: dict[str, Any] = field(default_factory=dict)
    thresholds: Thresholds = field(default_factory=Thresholds)
    corpus: Corpus | None = None  # the one that it has searched


@dataclass(frozen=True, kw_only=True)
class _Study:
    """What all the runs of one evaluation share. `live` is the model under study, if it was given as an object."""

    questions: Dataset
    unanswerable: list[Row]
    searches: bool
    depth: int
    device: str | None
    precision: str | None
    live: EMDR2ForOpenQA | None

    def read_file(self, path: Any, columns: Mapping[str, str] | None) -> list[Prediction]:
        return files.read_predictions(os.fspath(path), plain_rows(self.questions), columns)

    def of_file(self, path: Any, columns: Mapping[str, str] | None) -> _Subject:
        saved = files.read_predictions(os.fspath(path), plain_rows(self.questions) + self.unanswerable, columns)
        return _Subject(saved[: len(self.questions)], saved[len(self.questions) :])

    def evaluator(self, run: Contender, reader: AnyReader | None, loading: dict[str, Any]) -> Evaluator:
        """A model that is given keeps its own settings, but another reader can still take a `max_answer_length`."""
        if isinstance(run, EMDR2ForOpenQA):
            require_no_loading_options(loading, reader)
            model = self._placed(run) if self.device or self.precision else run
        else:
            index = loading.get("index") or (None if self.searches else False)
            options: dict[str, Any] = loading | {"index": index}
            model = self._placed(EMDR2ForOpenQA.from_pretrained(run, **options))
        other = None if reader is None else as_reader(reader, model.reader, loading.get("max_answer_length"))
        return self._evaluator_of(model, other)

    def predict(self, evaluator: Evaluator) -> list[Prediction]:
        model = evaluator.model
        assert model is not None
        require_readable(model.retriever.processor, model.reader.processor, [self.questions], answers=False)
        return evaluator.predict(self.questions, self.depth)

    def of_model(
        self,
        evaluator: Evaluator,
        baselines: Sequence[str],
        sweep_k: Sequence[int],
        save_predictions: StrPath | None,
        save_retrieval: StrPath | None,
    ) -> _Subject:
        """What may fail comes before the long work, and the model's predictions are written at once."""
        model = evaluator.model
        assert model is not None
        if not model.config.top_k and (save_retrieval or sweep_k):
            raise InputError("With --top-k 0 nothing is retrieved, which --save-retrieval and --sweep-k need.")
        rivals = {"bm25": bm25_predictions(model, self.questions, self.depth)} if "bm25" in baselines else {}
        starts = {name: untrained(model, **parts) for name, parts in _FURTHER_PARTS.items() if name in baselines}
        if "stack" in baselines:
            require_index(model)

        own = self.predict(evaluator)
        if save_predictions:
            files.write_predictions(Path(save_predictions), self.questions, own)
        if save_retrieval:
            files.write_retrieval(Path(save_retrieval), self.questions, own, temperature(model.retriever.config))
        rivals |= self._of_backbones(starts, model, evaluator.reader)
        texts = list(self.questions["question"])
        sweep = {k: own if k == model.config.top_k else evaluator.read(texts, own, k) for k in sorted(sweep_k)}

        corpus = evaluator.retrieval.index.corpus if evaluator.retrieval else None
        to_unanswerable = [Prediction(None, None)] * len(self.unanswerable)
        if corpus:
            asked = [row["question"] for row in self.unanswerable]
            answers = model.answer(asked, reader=evaluator.reader, **UNCHECKED)
            to_unanswerable = [Prediction(answer, None) for answer in answers]
        confidence = _confidence(model, own + to_unanswerable, plain_rows(self.questions) + self.unanswerable)
        return _Subject(own, to_unanswerable, rivals, sweep, confidence, Thresholds.of(model.config), corpus)

    def findings(self, subject: _Subject, runs: Runs, depths: Sequence[int], has_whole_answers: bool) -> dict[str, Any]:
        """A file of predictions has phrases, and not whole answers."""
        judged = with_judges(self.questions, subject.corpus)
        rows = plain_rows(judged) + self.unanswerable
        pairs = zip(rows, subject.predictions + subject.to_unanswerable, strict=True)
        entries = [entry_of(row, prediction, subject.thresholds) for row, prediction in pairs]
        return analyse(runs, subject.sweep, judged, depths) | {
            "confidence": subject.confidence,
            "kinds": counts_by_kind(entries) if has_whole_answers else {},
            "errors": {} if subject.predictions[0].ranked is None else errors_by_kind(entries),
            "answers": entries,
        }

    def _of_backbones(self, starts: dict[str, EMDR2ForOpenQA], model: EMDR2ForOpenQA, reader: Reader | None) -> Runs:
        """The baselines that are made of the model's untrained backbones."""
        runs, indexed = {}, model
        for name, start in starts.items():
            self._placed(start)
            if name == "stack" or (model.index is not None and self.searches):
                index_alike(start, indexed)
                indexed = start  # the next one has the same encoder
            if name == "stack":
                runs[name] = stack_predictions(start, reader, self.questions, self.depth)
            else:
                runs[name] = self.predict(self._evaluator_of(start, reader))
        return runs

    def _evaluator_of(self, model: EMDR2ForOpenQA, reader: Reader | None) -> Evaluator:
        return Evaluator(model, retrieval_of(model) if model.config.top_k and self.searches else None, reader)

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
        require_top_k("top_k", depth)


def _other_runs(compare: Sequence[Contender] | Mapping[str, Contender], taken: list[str]) -> dict[str, Contender]:
    runs = list(compare.values()) if isinstance(compare, Mapping) else _listed(compare)
    names = [_name(run, f"model {number}") for number, run in enumerate(runs, 2)]
    names = list(map(str, compare)) if isinstance(compare, Mapping) else names
    if len({*taken, *names}) < len(taken) + len(names):
        raise InputError("A run or a baseline is named twice. Write a folder of a baseline's name as ./NAME.")
    for run in runs:
        if not (isinstance(run, EMDR2ForOpenQA) or _is_file(run)):
            require_folder_or_repository(run)
    return dict(zip(names, runs, strict=True))
