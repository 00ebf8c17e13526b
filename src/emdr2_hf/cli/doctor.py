"""Print versions and devices, and try each device on tiny models. Paste the output into a bug report."""

import argparse

import emdr2_hf


def configure(parser: argparse.ArgumentParser) -> None:
    """It has no flags."""


def run(flags: argparse.Namespace) -> None:
    if not emdr2_hf.check_machine():
        raise OSError("Some trials failed.")
    print("\nEverything works.")
