"""Index, train, save, reload and answer, on a small fictional corpus."""

import argparse
from pathlib import Path

from emdr2_hf.demo.run import READER, RETRIEVER, run_demo


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output-dir", type=Path, help="keep the model here (default: a temporary folder)")
    parser.add_argument("--retriever", default=RETRIEVER, help="default: %(default)s")
    parser.add_argument("--reader", default=READER, help="default: %(default)s")


def run(flags: argparse.Namespace) -> None:
    run_demo(flags.retriever, flags.reader, flags.output_dir)
