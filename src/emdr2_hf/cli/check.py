"""Find what would waste a run, and estimate its time and memory. It takes the flags of train, and trains nothing."""

import argparse

import emdr2_hf
from emdr2_hf.cli.flags import add_run_flags, run_arguments
from emdr2_hf.core.settings import DEFAULT_PRESET, PRESETS


def configure(parser: argparse.ArgumentParser) -> None:
    add_run_flags(parser, "qa")


def run(flags: argparse.Namespace) -> None:
    args = run_arguments(flags, "qa")
    if (args.retriever or args.reader) and not args.preset:  # either may come alone
        own = PRESETS[DEFAULT_PRESET]["model"]
        args.retriever, args.reader = args.retriever or [own["retriever"]], args.reader or own["reader"]
    print(emdr2_hf.EMDR2Trainer(args=args).check())
