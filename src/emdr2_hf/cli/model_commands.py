"""The commands that measure a model or take it elsewhere: evaluate, calibrate, export, convert and doctor."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

import emdr2_hf
from emdr2_hf.cli.flags import (
    ANSWERING,
    HARDWARE,
    OTHER_READER,
    Command,
    Flag,
    Group,
    answer_length,
    check_endpoint,
    columns_flag,
    load_model,
    loading_options,
    other_reader,
    saved_model_flags,
)
from emdr2_hf.core.errors import InputError
from emdr2_hf.core.settings import BASELINES, MIN_F1
from emdr2_hf.data.tables.cells import column_pairs
from emdr2_hf.metrics.text import RECALL_DEPTHS

_NEW_FOLDER = Flag("--output-dir", "new or empty folder", required=True, type=Path, metavar="FOLDER")


def _evaluate(flags: Namespace) -> None:
    report = emdr2_hf.evaluate_model(
        flags.model,
        flags.questions,
        reader=other_reader(flags.reader, flags),
        columns=column_pairs(flags.question_columns),
        predictions=flags.predictions,
        recall_at=flags.recall_at,
        baselines=flags.baselines,
        compare=flags.compare,
        sweep_k=flags.sweep_k,
        save_report=flags.report,
        save_predictions=flags.save_predictions,
        save_retrieval=flags.save_retrieval,
        device=flags.device,
        precision=flags.precision,
        **loading_options(flags),
    )
    print(json.dumps(report.to_dict(), indent=2) if flags.json else report)


_EVALUATE = Command(
    name="evaluate",
    summary="Score a model, and compare it with others.",
    details="The scores have intervals, and all the runs get the same questions.",
    usage="[model]",
    examples=["handbook-qa --questions questions.csv --baselines bm25 untrained", "--predictions answers.jsonl"],
    flags=[
        saved_model_flags(optional=True),
        Group(
            "what to score",
            Flag(
                "--questions", "questions and gold answers; their ctxs are read unless --index is given", metavar="FILE"
            ),
            columns_flag("question"),
            Flag("--predictions", "score a file of answers, in place of a model and --questions", metavar="FILE"),
            Flag("--recall-at", "depths (default: 1 5 20)", nargs="+", type=int, default=RECALL_DEPTHS, metavar="K"),
        ),
        Group(
            "comparing",
            Flag("--baselines", "compare with these", nargs="+", default=(), choices=BASELINES),
            Flag("--compare", "compare with these models, or files of answers", nargs="+", default=(), metavar="RUN"),
            Flag("--sweep-k", "also answer from so many passages", nargs="+", type=int, default=(), metavar="K"),
        ),
        Group(
            "the results",
            Flag(
                "--report",
                "write an HTML page with plots, and its figures beside it as .json",
                type=Path,
                metavar="FILE",
            ),
            Flag("--save-predictions", "write the answers, as JSON Lines", type=Path, metavar="FILE"),
            Flag("--save-retrieval", "write the hits, as DPR's and FiD's JSON", type=Path, metavar="FILE"),
            Flag("--json", "print JSON, with scores from 0 to 1", action="store_true"),
        ),
        ANSWERING,
        OTHER_READER,
        HARDWARE,
    ],
    main_flags=(
        "--index --questions --question-columns --predictions --baselines --compare --report --save-predictions --json "
        "--top-k --min-confidence --reader --device"
    ),
    check=check_endpoint,
    run=_evaluate,
)


def _check_calibrate(flags: Namespace) -> None:
    source = Path(flags.model)
    if not (flags.output_dir or source.is_dir()):
        raise InputError(f"{flags.model} is no folder, so give --output-dir.")
    folder = flags.output_dir or source
    if (folder / "config.json").exists() and folder.resolve() != source.resolve():
        raise InputError(f"{folder} already holds another model. Choose another --output-dir.")
    check_endpoint(flags)


def _calibrate(flags: Namespace) -> None:
    model = load_model(flags)
    report = emdr2_hf.calibrate(
        model,
        flags.questions,
        reader=other_reader(flags.reader, flags),
        min_f1=flags.min_f1,
        columns=column_pairs(flags.question_columns),
        max_answer_length=answer_length(flags),
    )
    print(report)
    if flags.index:  # it is kept elsewhere, and any index of the model's own stays
        calibration = model.config.calibration
        options = loading_options(flags)
        del options["index"]
        model = emdr2_hf.EMDR2ForOpenQA.from_pretrained(flags.model, **options)
        model.config.calibration = calibration
    folder = flags.output_dir or Path(flags.model)
    model.save_pretrained(folder)
    print(f"\nSaved to {folder}")


_CALIBRATE = Command(
    name="calibrate",
    summary="Fit a model's confidence, so that it can decline to answer.",
    usage="model --questions FILE",
    examples=["handbook-qa --questions dev.csv --min-confidence 0.5"],
    flags=[
        saved_model_flags(),
        Group(
            "the fit",
            Flag(
                "--questions",
                "questions and gold answers that the model has not trained on",
                required=True,
                metavar="FILE",
            ),
            columns_flag("question"),
            Flag("--min-f1", "an answer is right from this F1 (default: 0.5)", type=float, default=MIN_F1, metavar="X"),
            Flag(
                "--output-dir",
                "where to save the model, with any settings given here (default: in place)",
                type=Path,
                metavar="FOLDER",
            ),
        ),
        ANSWERING,
        OTHER_READER,
        HARDWARE,
    ],
    main_flags=(
        "--questions --question-columns --min-f1 --output-dir --top-k --min-confidence --reader --endpoint --device"
    ),
    check=_check_calibrate,
    run=_calibrate,
)


def _export(flags: Namespace) -> None:
    print("\n".join(emdr2_hf.export_model(flags.model, flags.output_dir, part=flags.part)))


_EXPORT = Command(
    name="export",
    summary="Write a model's parts for other libraries.",
    details="The readers become plain models of transformers, and the retriever a sentence-transformers model.",
    usage="model --output-dir FOLDER",
    examples=["handbook-qa --output-dir exported"],
    flags=[
        Group(
            "what to export",
            Flag("model", "folder or Hub repository of a saved model, retriever or reader"),
            Flag("--part", "export this one alone", choices=("retriever", "reader", "span_reader")),
        ),
        Group("the result", _NEW_FOLDER),
    ],
    run=_export,
)


def _check_convert(flags: Namespace) -> None:
    folder = flags.output_dir
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} is not empty. Choose another --output-dir, so that nothing is overwritten.")


def _convert_emdr2(flags: Namespace) -> None:
    model = emdr2_hf.convert_emdr2(flags.source, vocab=flags.vocab, heads=flags.heads)
    _save_converted(model, flags.output_dir)


def _convert_rag(flags: Namespace) -> None:
    model = emdr2_hf.convert_rag(flags.source, passage_encoder=flags.passage_encoder, kind=flags.kind)
    _save_converted(model, flags.output_dir)


def _convert_fid(flags: Namespace) -> None:
    model = emdr2_hf.convert_fid(flags.source, tokenizer=flags.tokenizer)
    _save_converted(model, flags.output_dir)


def _save_converted(model: Any, folder: Path) -> None:
    model.save_pretrained(folder)
    print(f"Saved an {type(model).__name__} to {folder}")


_CONVERT_EMDR2 = Command(
    name="emdr2",
    summary="Convert a checkpoint of github.com/DevSinghSachan/emdr2.",
    usage="source [source] --vocab FILE --output-dir FOLDER",
    examples=["iter_0009896 --vocab vocab.txt --output-dir emdr2-nq"],
    flags=[
        Group(
            "the checkpoint",
            Flag("source", "its folder; or a reader's and a retriever's, to join them", nargs="+"),
            Flag("--vocab", "bert-base-uncased's vocab.txt", required=True, metavar="FILE"),
            Flag("--heads", "attention heads, if the file does not record them (default: the width over 64)", type=int),
        ),
        Group("the result", _NEW_FOLDER),
    ],
    check=_check_convert,
    run=_convert_emdr2,
)
_CONVERT_RAG = Command(
    name="rag",
    summary="Convert a RAG checkpoint of transformers.",
    usage="source --passage-encoder MODEL --output-dir FOLDER",
    examples=["facebook/rag-token-nq --passage-encoder facebook/dpr-ctx_encoder-single-nq-base --output-dir rag-nq"],
    flags=[
        Group(
            "the checkpoint",
            Flag("source", "its folder or Hub repository"),
            Flag("--passage-encoder", "the DPR context encoder that built its index", required=True, metavar="MODEL"),
            Flag("--kind", "if its config does not say", choices=("token", "sequence")),
        ),
        Group("the result", _NEW_FOLDER),
    ],
    check=_check_convert,
    run=_convert_rag,
)
_CONVERT_FID = Command(
    name="fid",
    summary="Convert a Fusion-in-Decoder reader.",
    usage="source --output-dir FOLDER",
    examples=["nq_reader_base --output-dir fid-nq"],
    flags=[
        Group(
            "the checkpoint",
            Flag("source", "its folder or Hub repository"),
            Flag("--tokenizer", "the model that it was trained from (default: its own tokenizer, or else T5's)"),
        ),
        Group("the result", _NEW_FOLDER),
    ],
    check=_check_convert,
    run=_convert_fid,
)
_CONVERT = Command(
    name="convert",
    summary="Turn a checkpoint of the EMDR2 authors, of RAG or of FiD into a saved model.",
    subcommands=[_CONVERT_EMDR2, _CONVERT_RAG, _CONVERT_FID],
)


def _doctor(flags: Namespace) -> None:
    if not emdr2_hf.check_machine():
        raise OSError("Some trials failed.")
    print("\nEverything works.")


_DOCTOR = Command(
    name="doctor",
    summary="Print versions and devices, and try each device on tiny models.",
    details="Paste the output into a bug report.",
    examples=[""],
    run=_doctor,
)

COMMANDS = (_EVALUATE, _CALIBRATE, _EXPORT, _CONVERT, _DOCTOR)
