"""Answer questions on a web page and over HTTP."""

import argparse

from emdr2_hf.cli.loading import add_model_flags, load_model, running
from emdr2_hf.errors import import_extra
from emdr2_hf.outputs import Answer
from emdr2_hf.serving.page import serve


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    parser.add_argument(
        "--host", default="127.0.0.1", help="anyone who reaches it can read the passages (default: %(default)s)"
    )
    parser.add_argument("--port", type=int, help="default: the first free one from 7860")


def run(flags: argparse.Namespace) -> None:
    import_extra("gradio", "serve")
    model = load_model(flags)

    def answer(question: str, top_k: int) -> Answer:
        with running(model, flags):  # the precision holds for one thread, and requests come in others
            return model.answer(question, top_k)

    answer("Does it work?", model.config.top_k)  # a missing index or device shows now, and not on the page
    serve(answer, model.config.top_k, flags.host, flags.port)
