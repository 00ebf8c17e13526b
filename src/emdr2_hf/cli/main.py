"""The entry point: parses the command line, and reports bad input without a traceback."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import transformers
from tqdm.auto import tqdm

from emdr2_hf.cli import ask, check, demo, doctor, evaluate, export, index, pretrain, serve, train
from emdr2_hf.errors import InputError

_COMMANDS = {
    module.__name__.rpartition(".")[2]: module
    for module in (demo, check, index, train, pretrain, evaluate, ask, export, serve, doctor)
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    parser = argparse.ArgumentParser(prog="emdr2", description="Open-domain question answering with EMDR2.")
    parser.add_argument("--version", action="version", version=version("emdr2_hf"))
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        # An abbreviation that works today would break when a flag is added.
        module.configure(commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False))
    flags = parser.parse_args(argv)
    transformers.logging.set_tqdm_hook(lambda make, args, kwargs: make(*args, **(kwargs | {"disable": True})))
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            _COMMANDS[flags.command].run(flags)
    except (InputError, OSError) as error:
        print(f"emdr2: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 130
    return 0


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    tqdm.write(f"emdr2: warning: {message}", file=sys.stderr)
