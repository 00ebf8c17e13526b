"""How the package speaks to its user: errors, warnings and progress bars."""

import importlib
import inspect
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

# What may stand between a user's line and a warning of ours.
_LIBRARIES = ("emdr2_hf", "torch", "transformers", "huggingface_hub", "contextlib", "dataclasses", "functools")


class InputError(ValueError):
    """A file, setting or argument cannot be used. The message names the place and the cause."""


class IndexMismatchError(InputError):
    """An index was built by another passage encoder, or from other passages."""


class RefusedError(InputError):
    """A reader's server has refused a request, or does not speak the protocol."""


class LeftOutWarning(UserWarning):
    """Some entries of a folder were not read, on purpose."""


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the line of the user's code that led here, however deep the cause lies."""
    frame = inspect.currentframe()
    level = 1
    while frame and frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
        level = level + 1
    warnings.warn(message, category, stacklevel=level)


@contextmanager
def readable(path: Path) -> Iterator[None]:
    """Report a failure to read one of the user's files by its name."""
    try:
        yield
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - 30) : error.end + 10]
        raise InputError(
            f"{path}: not valid {error.encoding} text at {near!r}. It is cut off, or mixes encodings."
        ) from None
    except (EOFError, OSError, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {error}") from None


def import_extra(module: str, extra: str, user: str = "This") -> Any:
    """Import an optional dependency, or say how to get it. `user` is what needs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"{user} needs {module}: install emdr2_hf with its {extra!r} extra. ({error})") from error


def progress_bar(shown: bool, **options: Any) -> Any:
    """Tqdm reads TQDM_DISABLE only where it is not given `disable`."""
    return tqdm(**options) if shown else tqdm(disable=True, **options)
