"""Print versions and devices, and try each device on tiny models. Paste the output into a bug report."""

import argparse

from emdr2_hf._words import counted
from emdr2_hf.doctor.machine import describe_machine
from emdr2_hf.doctor.trials import run_trials


def configure(parser: argparse.ArgumentParser) -> None:
    """It has no flags."""


def run(flags: argparse.Namespace) -> None:
    print("\n".join(describe_machine()), end="\n\n", flush=True)
    failures = 0
    for outcome in run_trials():
        print(
            f"{'ok' if outcome.passed else 'FAILED':7}{outcome.place:12}{outcome.trial:15}{outcome.detail}", flush=True
        )
        failures += not outcome.passed
    if failures:
        raise OSError(f"{counted(failures, 'trial')} failed.")
    print("\nEverything works.")
