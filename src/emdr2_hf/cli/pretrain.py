"""Prepare a model for training: inverse cloze, masked salient spans, or DPR's labelled passages."""

import argparse

import emdr2_hf
from emdr2_hf.cli.flags import add_run_flags, run_arguments

_TASKS = {
    "ict": "Train a retriever to find the passage that a sentence came from.",
    "mss": "Train a retriever and a reader to fill in a sentence's names, dates and numbers.",
    "dpr": "Train a retriever on DPR's training JSON.",
}


def configure(parser: argparse.ArgumentParser) -> None:
    tasks = parser.add_subparsers(dest="task", required=True)
    for task, text in _TASKS.items():
        add_run_flags(tasks.add_parser(task, help=text, description=text, allow_abbrev=False), task)


def run(flags: argparse.Namespace) -> None:
    emdr2_hf.EMDR2Trainer(args=run_arguments(flags, flags.task)).train()
