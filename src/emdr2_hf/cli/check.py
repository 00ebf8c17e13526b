"""Find what would waste a run, and estimate its time and memory. It takes the flags of train, and trains nothing."""

import argparse

import emdr2_hf
from emdr2_hf.training.recipes import add_run_flags, run_arguments


def configure(parser: argparse.ArgumentParser) -> None:
    add_run_flags(parser, "qa")


def run(flags: argparse.Namespace) -> None:
    print(emdr2_hf.EMDR2Trainer(args=run_arguments(flags, "qa")).check())
