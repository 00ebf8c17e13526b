"""The entry point: parses the command line, and reports bad input without a traceback.

A command's module imports nothing large until it runs, and then through the package's public names.
"""

import argparse
import gc
import importlib
import sys
from collections.abc import Sequence
from importlib.metadata import version

from emdr2_hf.cli import (
    ask,
    calibrate,
    check,
    convert,
    demo,
    doctor,
    evaluate,
    export,
    index,
    learn,
    pretrain,
    questions,
    review,
    serve,
    train,
)
from emdr2_hf.cli.terminal import reporting
from emdr2_hf.core.errors import InputError

_MODULES = (
    demo,
    check,
    index,
    questions,
    train,
    pretrain,
    evaluate,
    calibrate,
    ask,
    export,
    convert,
    serve,
    review,
    learn,
    doctor,
)
_COMMANDS = {module.__name__.rpartition(".")[2]: module for module in _MODULES}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    parser = argparse.ArgumentParser(prog="emdr2", description="Open-domain question answering with EMDR2.")
    parser.add_argument("--version", action="version", version=version("emdr2_hf"))
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        # An abbreviation that works today would break when a flag is added.
        module.configure(commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False))
    flags = parser.parse_args(argv)
    try:
        if argv is None:  # the process is ours
            _import_quickly()
        with reporting():
            _COMMANDS[flags.command].run(flags)
    except (InputError, OSError) as error:
        print(f"emdr2: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 130
    return 0


def _import_quickly() -> None:
    """Collecting garbage among the libraries' new objects finds none, and takes a fifth of their time to import."""
    gc.disable()
    importlib.import_module("emdr2_hf.modeling.open_qa")
    gc.freeze()
    gc.enable()
