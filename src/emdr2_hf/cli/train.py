"""Train the retriever and the reader on questions and answers."""

import argparse

from emdr2_hf.cli.recipes import add_run_flags, run_settings
from emdr2_hf.training.run import run_training


def configure(parser: argparse.ArgumentParser) -> None:
    add_run_flags(parser, "qa")


def run(flags: argparse.Namespace) -> None:
    run_training(*run_settings(flags, "qa"))
