"""Answer questions over HTTP and on a web page. EMDR2_API_KEY in the environment sets a key."""

import argparse

import emdr2_hf
from emdr2_hf.cli.loading import add_model_flags, add_reader_flags, loading_options, other_reader


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    add_reader_flags(parser)
    parser.add_argument(
        "--host",
        default="127.0.0.1",
        help="without a key, all who reach it can read the passages (default: %(default)s)",
    )
    parser.add_argument("--port", type=int, help="default: the first free one from 7860")


def run(flags: argparse.Namespace) -> None:
    options = loading_options(flags) | {"device": flags.device, "precision": flags.precision}
    reader = other_reader(flags.reader, flags)
    emdr2_hf.serve_model(flags.model, flags.host, flags.port, reader=reader, **options)
