"""Fit a saved model's confidence to held-out questions, so that it can decline to answer."""

import argparse
from pathlib import Path

import emdr2_hf
from emdr2_hf.cli.flags import (
    add_columns_flag,
    add_model_flags,
    add_reader_flags,
    answer_length,
    load_model,
    loading_options,
    other_reader,
)
from emdr2_hf.core.errors import InputError
from emdr2_hf.core.settings import MIN_F1
from emdr2_hf.data.tables.cells import column_pairs


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    add_reader_flags(parser)
    add = parser.add_argument
    add("--questions", required=True, help="questions and gold answers that the model has not trained on")
    add_columns_flag(parser, "question")
    add("--min-f1", type=float, default=MIN_F1, metavar="X", help="an answer is right from this F1 (default: 0.5)")
    add("--output-dir", type=Path, help="where to save the model, with any settings given here (default: in place)")


def run(flags: argparse.Namespace) -> None:
    folder = flags.output_dir or Path(flags.model)
    if not (flags.output_dir or folder.is_dir()):
        raise InputError(f"{flags.model} is no folder, so give --output-dir.")
    if (folder / "config.json").exists() and folder.resolve() != Path(flags.model).resolve():
        raise InputError(f"{folder} already holds another model. Choose another --output-dir.")
    model, reader = load_model(flags), other_reader(flags.reader, flags)
    columns = column_pairs(flags.question_columns)
    options = {"min_f1": flags.min_f1, "columns": columns, "max_answer_length": answer_length(flags)}
    print(emdr2_hf.calibrate(model, flags.questions, reader=reader, **options))
    if flags.index:  # it is kept elsewhere, and any index of the model's own stays
        calibration, flags.index = model.config.calibration, None
        model = emdr2_hf.EMDR2ForOpenQA.from_pretrained(flags.model, **loading_options(flags))
        model.config.calibration = calibration
    model.save_pretrained(folder)
    print(f"\nSaved to {folder}")
