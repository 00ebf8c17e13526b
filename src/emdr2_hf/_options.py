"""Flags and recipe keys, made from the fields of the dataclasses that they set.

transformers' HfArgumentParser would take seconds to import for --help, and would not keep an empty `--freeze`.
"""

import argparse
import types
import typing
from collections.abc import Iterable
from dataclasses import Field
from pathlib import Path
from typing import Any

import yaml

from emdr2_hf.errors import InputError, require_known
from emdr2_hf.settings import setting_fields


def model_options(*kinds: type) -> list[Field[Any]]:
    """The settings of these classes, or all, but `precision`: that flag says how one command computes."""
    return [option for name, option in setting_fields(*kinds).items() if name != "precision"]


def named_number(text: str) -> tuple[str, float]:
    name, _, number = text.rpartition("=")
    return name, float(number)


class _AsDict(argparse.Action):
    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        setattr(namespace, self.dest, dict(values))


def add_flags(parser: Any, options: Iterable[Field[Any]], defaults: dict[str, Any] | None = None) -> None:
    """A flag for each field. One that is not given is absent from the parsed namespace."""
    for option in options:
        kind, many = value_kind(option)
        text = option.metadata.get("help")
        if text and (default := (defaults or {}).get(option.name, option.default)) is not None:
            text += f" (default: {default})"
        shape: dict[str, Any] = {
            "type": kind,
            "nargs": "*" if many else None,
            "metavar": {str: "TEXT", int: "N"}.get(kind, "X"),
        }
        shape = {"action": argparse.BooleanOptionalAction} if kind is bool else shape
        shape |= {"action": _AsDict, "metavar": "NAME=X"} if kind is named_number else {}
        parser.add_argument(f"--{option.name.replace('_', '-')}", default=argparse.SUPPRESS, help=text, **shape)


def given(values: dict[str, Any], options: Iterable[Field[Any]]) -> dict[str, Any]:
    return {option.name: values[option.name] for option in options if option.name in values}


def read_recipe(path: Path, options: Iterable[Field[Any]]) -> dict[str, Any]:
    """A YAML mapping, with each value converted to its field's type. An empty value leaves the default."""
    known = {option.name: option for option in options}
    try:
        # Every scalar stays a string until its type is known: YAML would read 5e-5 as text and 007 as a number.
        content = yaml.load(path.read_bytes(), yaml.BaseLoader)
    except FileNotFoundError:
        raise InputError(f"{path}: no such file.") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold lines of the form 'setting: value'.")
    values = {}
    for key, value in content.items():
        name = key.replace("-", "_")
        try:
            require_known("setting", name, known)
            if value not in ("null", "~", "") or (value == "" and known[name].type is str):
                values[name] = _convert(known[name], value)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
    return values


def value_kind(option: Field[Any]) -> tuple[Any, bool]:
    """The type of a field's values, and whether it holds a list of them."""
    kind: Any = typing.get_args(option.type)[0] if isinstance(option.type, types.UnionType) else option.type
    if typing.get_origin(kind) is dict:
        return named_number, True
    return (typing.get_args(kind)[0], True) if typing.get_origin(kind) is list else (kind, False)


def _convert(option: Field[Any], value: Any) -> Any:
    kind, many = value_kind(option)
    value = (
        [f"{name}={item}" for name, item in value.items()]
        if kind is named_number and isinstance(value, dict)
        else value
    )
    items = value if many and isinstance(value, list) else [value]
    try:
        if not all(isinstance(item, str) for item in items):
            raise ValueError
        converted: Any = [yaml.SafeLoader.bool_values[item.lower()] if kind is bool else kind(item) for item in items]
    except (ValueError, KeyError):
        wanted = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}.get(
            kind, "names with numbers"
        )
        raise InputError(f"{option.name} must be {wanted}, not {value!r}.") from None
    return dict(converted) if kind is named_number else converted if many else converted[0]
