"""Write the readers as plain models of transformers, and the retriever as a sentence-transformers model."""

import argparse
from pathlib import Path

import emdr2_hf


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="folder or Hub repository of a saved model, retriever or reader")
    parser.add_argument("--output-dir", required=True, type=Path, help="new or empty folder")
    parser.add_argument("--part", choices=("retriever", "reader", "span_reader"), help="export this one alone")


def run(flags: argparse.Namespace) -> None:
    print("\n".join(emdr2_hf.export_model(flags.model, flags.output_dir, part=flags.part)))
