"""How large input may be. Real data stays far below these limits; past them, refusing is quicker than trying."""

from pathlib import Path
from typing import Any

from emdr2_hf.errors import InputError

QUESTION_CHARACTERS = 10_000
ROW_CHARACTERS = 100_000_000  # a SQuAD file counts as one row
NESTING = 32
_EXPANSION, _ALWAYS_UNPACKED = 100, 256_000_000


def require_question_length(place: str, question: str) -> None:
    if len(question) > QUESTION_CHARACTERS:
        raise InputError(f"{place} has {len(question):,} characters, above the limit of {QUESTION_CHARACTERS:,}.")


def require_row_size(place: str, characters: int) -> None:
    if characters > ROW_CHARACTERS:
        raise InputError(f"{place}: the row is longer than the limit of {ROW_CHARACTERS:,} characters.")


def require_unpacked_size(path: Path, size: int, packed: int | None = None) -> None:
    """`packed` is how many of the file's bytes gave that size, if not all."""
    if size > _ALWAYS_UNPACKED and size > _EXPANSION * (packed or path.stat().st_size):
        raise InputError(
            f"{path} unpacks to over {_ALWAYS_UNPACKED // 10**6} MB and over {_EXPANSION} times its size, "
            "which is the limit. If it is sound, save it uncompressed."
        )


def too_deep(place: str) -> InputError:
    return InputError(f"{place}: values are nested deeper than the limit of {NESTING} levels.")


def size_of(place: str, value: Any, depth: int = 0) -> int:
    """About how many characters a row holds. Refuses one that is nested too deeply."""
    if isinstance(value, str | bytes):
        return len(value)
    if not isinstance(value, dict | list | tuple):
        return 1
    if depth >= NESTING:
        raise too_deep(place)
    return sum(size_of(place, item, depth + 1) for item in (value.values() if isinstance(value, dict) else value))
