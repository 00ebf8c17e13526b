"""Review what was marked or declined, on a web page that only this machine can reach."""

import argparse

import emdr2_hf
from emdr2_hf.cli.flags import add_model_flags, add_reader_flags, loading_options, other_reader


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    add_reader_flags(parser)
    add = parser.add_argument
    add("--feedback", required=True, metavar="FILE", help="that of `emdr2 serve`; it is created if need be")
    add("--questions", metavar="FILE", help="add these to the queue: a .txt file with one a line, or a table")
    add("--port", type=int, help="default: the first free one from 7960")


def run(flags: argparse.Namespace) -> None:
    options = loading_options(flags) | {"device": flags.device, "precision": flags.precision}
    reader = other_reader(flags.reader, flags)
    emdr2_hf.review_feedback(
        flags.model, flags.feedback, port=flags.port, questions=flags.questions, reader=reader, **options
    )
