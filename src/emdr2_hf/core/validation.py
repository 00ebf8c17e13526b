"""The one check of a setting's value, whether it comes from Python, a flag, a recipe or a saved config.

A setting's annotation says what it must be, as in `max_answer_length: Annotated[int, at_least(2)]`. huggingface_hub's
`strict` works alike, but its errors are not `InputError`s, and a command's help must not wait for that library.
"""

import difflib
import math
import numbers
import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from emdr2_hf.core.errors import InputError

Rule = Callable[[str, Any], None]  # given a setting's name and a value, it raises InputError if that will not do


def checked(name: str, annotation: Any, value: Any) -> Any:
    """The value in its plain type, such as a path as text, or one item as a list."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin in (Union, UnionType):
        return None if value is None else checked(name, arguments[0], value)
    if origin is list:
        return [checked(name, arguments[0], item) for item in _as_list(value)]
    kind, rule = arguments if origin is Annotated else (annotation, _RULES_OF_TYPES[annotation])
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    rule(name, value)
    if get_origin(kind) is dict:
        return {key: checked(name, get_args(kind)[1], item) for key, item in value.items()}
    return kind(value)


def shape_of(annotation: Any) -> tuple[type | None, type]:
    """A setting's container, which is `list`, `dict` or None, and the type of its single values."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin in (Union, UnionType, Annotated):
        return shape_of(arguments[0])
    if origin in (list, dict):
        _, kind = shape_of(arguments[-1])
        return origin, kind
    return None, annotation


def require_count(name: str, value: object, minimum: int = 1) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < minimum:
        raise InputError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")


def require_known(kind: str, name: object, known: Iterable[str]) -> None:
    names = sorted(known)
    if name not in names:
        close = difflib.get_close_matches(str(name), names, n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise InputError(f"Unknown {kind} {name!r}.{hint} Known: {', '.join(names)}.")


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and not math.isnan(value)


def require_number(name: str, value: Any) -> None:
    if not is_number(value):
        raise InputError(f"{name} must be a number, not {value!r}.")


def require_not_negative(name: str, value: Any) -> None:
    if not (is_number(value) and 0 <= value < math.inf):
        raise InputError(f"{name} must be a number of at least 0, not {value!r}.")


def require_positive(name: str, value: Any) -> None:
    if not (is_number(value) and 0 < value < math.inf):
        raise InputError(f"{name} must be a number above 0, not {value!r}.")


def require_share(name: str, value: Any) -> None:
    if not (is_number(value) and 0 <= value <= 1):
        raise InputError(f"{name} must be a number from 0 to 1, not {value!r}.")


def require_text(name: str, value: Any) -> None:
    if not isinstance(value, str):
        raise InputError(f"{name} must be text, not {value!r:.60}.")


def at_least(minimum: int) -> Rule:
    return partial(require_count, minimum=minimum)


def one_of(*choices: str) -> Rule:
    return partial(require_known, known=choices)


def _require_bool(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise InputError(f"{name} must be True or False, not {value!r:.60}.")


def _as_list(value: Any) -> list[Any]:
    """A dict stands for its `key=value` pairs, as a flag gives them."""
    if isinstance(value, Mapping):
        return [f"{key}={item}" for key, item in value.items()]
    return list(value) if isinstance(value, list | tuple) else [value]


_RULES_OF_TYPES: dict[type, Rule] = {
    bool: _require_bool,
    str: require_text,
    int: at_least(0),
    float: require_not_negative,
}
Count = Annotated[int, at_least(1)]
Positive = Annotated[float, require_positive]
Share = Annotated[float, require_share]
