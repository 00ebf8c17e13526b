"""The entry point: runs a command, with the library's log and errors as plain lines of its output.

Nothing large is imported until a command's flags have been parsed and checked.
"""

import argparse
import gc
import importlib
import logging
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any

from tqdm.auto import tqdm

from emdr2_hf.cli import answer_commands, model_commands, teach_commands
from emdr2_hf.cli.flags import add_commands
from emdr2_hf.core.errors import InputError

COMMANDS = (*answer_commands.COMMANDS, *teach_commands.COMMANDS, *model_commands.COMMANDS)
_FIRST_STEPS = """\
to start:
  emdr2 index --passages handbook/ --output-dir handbook-qa
  emdr2 ask handbook-qa "Who approves refunds?"

`emdr2 COMMAND --help` has a command's main flags, with an example."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    flags = build_parser().parse_args(argv)
    try:
        flags.command.check(flags)
        if argv is None:  # the process is ours
            _import_quickly()
        with _printing_the_log():
            flags.command.run(flags)
    except (InputError, OSError) as error:
        print(f"emdr2: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 130
    return 0


def build_parser() -> argparse.ArgumentParser:
    """What it parses has the chosen `Command` as its `command`."""
    parser = argparse.ArgumentParser(
        prog="emdr2",
        description="Open-domain question answering with EMDR2.",
        epilog=_FIRST_STEPS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=version("emdr2_hf"))
    add_commands(parser, COMMANDS)
    return parser


def _import_quickly() -> None:
    """Collecting garbage among the libraries' new objects finds none, and takes a fifth of their time to import."""
    gc.disable()
    importlib.import_module("emdr2_hf.modeling.open_qa")
    gc.freeze()
    gc.enable()


@contextmanager
def _printing_the_log() -> Iterator[None]:
    """Our log and all warnings become lines above any progress bar. transformers' own bars are hidden."""
    import transformers

    transformers.logging.set_tqdm_hook(lambda make, args, kwargs: make(*args, **(kwargs | {"disable": True})))
    logger = logging.getLogger("emdr2_hf")
    level = logger.level
    handlers = logger.handlers
    propagate = logger.propagate
    logger.setLevel(logging.INFO)
    logger.handlers = [_LogPrinter()]
    logger.propagate = False
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _print_warning
            yield
    finally:
        logger.setLevel(level)
        logger.handlers = handlers
        logger.propagate = propagate


class _LogPrinter(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        stream = sys.stdout if record.levelno < logging.WARNING else sys.stderr
        tqdm.write(record.getMessage(), file=stream)


def _print_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    tqdm.write(f"emdr2: warning: {message}", file=sys.stderr)
