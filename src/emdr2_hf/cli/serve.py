"""Answer questions on a web page and over HTTP."""

import argparse

import emdr2_hf
from emdr2_hf.cli.loading import add_model_flags, add_reader_flags, load_model, named_reader
from emdr2_hf.errors import import_extra


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    add_reader_flags(parser)
    parser.add_argument(
        "--host", default="127.0.0.1", help="anyone who reaches it can read the passages (default: %(default)s)"
    )
    parser.add_argument("--port", type=int, help="default: the first free one from 7860")


def run(flags: argparse.Namespace) -> None:
    import_extra("gradio", "serve")  # before the wait for the model
    reader = named_reader(flags.reader, flags.endpoint)
    emdr2_hf.serve_model(load_model(flags), flags.host, flags.port, reader=reader)
