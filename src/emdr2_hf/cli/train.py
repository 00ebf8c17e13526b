"""Train the retriever and the reader on questions and answers."""

import argparse

import emdr2_hf
from emdr2_hf.cli.flags import add_run_flags, run_arguments


def configure(parser: argparse.ArgumentParser) -> None:
    add_run_flags(parser, "qa")


def run(flags: argparse.Namespace) -> None:
    emdr2_hf.EMDR2Trainer(args=run_arguments(flags, "qa")).train()
