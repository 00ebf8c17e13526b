"""Find what would waste a run, and estimate its time and memory. It takes the flags of train, and trains nothing."""

import argparse

from emdr2_hf.cli.recipes import add_run_flags, run_settings
from emdr2_hf.demo.run import READER, RETRIEVER
from emdr2_hf.training.rehearsal import check_run


def configure(parser: argparse.ArgumentParser) -> None:
    add_run_flags(parser, "qa")


def run(flags: argparse.Namespace) -> None:
    check_run(*run_settings(flags, "qa", {"retriever": [RETRIEVER], "reader": READER}))
