"""Answer questions on a web page and over HTTP."""

import argparse

from emdr2_hf.cli.loading import add_model_flags, load_model, placed
from emdr2_hf.errors import import_extra
from emdr2_hf.serving.page import serve


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    parser.add_argument(
        "--host", default="127.0.0.1", help="anyone who reaches it can read the passages (default: %(default)s)"
    )
    parser.add_argument("--port", type=int, help="default: the first free one from 7860")


def run(flags: argparse.Namespace) -> None:
    import_extra("gradio", "serve")
    model = placed(load_model(flags), flags)
    model.answer("Does it work?")  # a missing index shows now, and not on the page
    serve(model.answer, model.config.top_k, flags.host, flags.port)
