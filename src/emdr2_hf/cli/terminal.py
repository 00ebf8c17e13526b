"""The library's log and its warnings, as lines of a command's output."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm.auto import tqdm


class _Lines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(record.getMessage(), file=sys.stdout if record.levelno < logging.WARNING else sys.stderr)


@contextmanager
def reporting() -> Iterator[None]:
    import transformers

    transformers.logging.set_tqdm_hook(lambda make, args, kwargs: make(*args, **(kwargs | {"disable": True})))
    logger = logging.getLogger("emdr2_hf")
    before = logger.level, logger.handlers, logger.propagate
    logger.handlers, logger.propagate = [_Lines()], False
    logger.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: tqdm.write(f"emdr2: warning: {message}", file=sys.stderr)
            yield
    finally:
        level, logger.handlers, logger.propagate = before
        logger.setLevel(level)
