"""Answer questions over HTTP and on a web page. EMDR2_API_KEY in the environment sets a key."""

import argparse

import emdr2_hf
from emdr2_hf.cli.flags import add_model_flags, add_reader_flags, loading_options, other_reader


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    add_reader_flags(parser)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="one beyond loopback needs a key, or --no-key (default: %(default)s)")
    add("--port", type=int, help="default: the first free one from 7860")
    add("--no-key", action="store_true", help="let all who reach the host read the passages")
    add("--allowed-hosts", nargs="+", default=(), metavar="NAME", help="further names of a server that has no key")
    add("--watch", action="store_true", help="update the model's index whenever its documents change")
    add("--feedback", metavar="FILE", help="keep marks and declined questions there, and give its reviewed answers")


def run(flags: argparse.Namespace) -> None:
    options = loading_options(flags) | {"device": flags.device, "precision": flags.precision}
    options |= {"feedback": flags.feedback, "no_key": flags.no_key, "allowed_hosts": flags.allowed_hosts}
    options["watch"] = flags.watch
    reader = other_reader(flags.reader, flags)
    emdr2_hf.serve_model(flags.model, flags.host, flags.port, reader=reader, **options)
