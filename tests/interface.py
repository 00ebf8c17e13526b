"""The public interface as lines of text. `python tests/interface.py` adds today's lines to interface.txt."""

import argparse
import inspect
from dataclasses import fields, is_dataclass
from pathlib import Path
from unittest.mock import patch

import emdr2_hf
from emdr2_hf.cli.main import main

RELEASED = Path(__file__).with_suffix(".txt")


def _parameters(name, function):
    """A line for each thing that a caller can rely on: a name, a position, a default."""
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name.startswith("_") or parameter.name in ("self", "cls"):
            continue
        if parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            yield f"{name}({'**' if parameter.kind is parameter.VAR_KEYWORD else '*'})"
            continue
        position = "" if parameter.kind is parameter.KEYWORD_ONLY else f" at {place}"
        yield f"{name}({parameter.name}{position})"
        if parameter.default is not parameter.empty:
            yield f"{name}({parameter.name}={parameter.default!r})"


def _members(name, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("emdr2_hf")]
    hidden = ("_", "sub_configs")  # the second is transformers' hook, whose name depends on its version
    hidden += ("method", "stand_in", "write", "span_scores", "training_batch", "likelihoods")  # internal
    for member in {member for base in ours for member in vars(base) if not member.startswith(hidden)}:
        yield f"{name}.{member}"
        if inspect.isroutine(value := getattr(kind, member)) and callable(value):
            yield from _parameters(f"{name}.{member}", value)
    if hasattr(kind, "settings"):
        yield from (f"{name}.{setting}={getattr(kind(), setting)!r}" for setting in kind.settings)
    elif is_dataclass(kind):
        yield from (f"{name}.{field.name}" for field in fields(kind) if not field.name.startswith("_"))


def _names():
    for prefix, module in (("", emdr2_hf), ("metrics.", emdr2_hf.metrics)):
        for member in module.__all__:
            name, value = prefix + member, getattr(module, member)
            yield name
            if inspect.isfunction(value):
                yield from _parameters(name, value)
            elif inspect.isclass(value):
                yield from _members(name, value)
            elif not inspect.ismodule(value):
                yield from _members(name, type(value))
                yield from (f"{name}[{plugin}]" for plugin in value.names())


def _flags(name, parser):
    yield name
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, inner in action.choices.items():
                yield from _flags(f"{name} {command}", inner)
            continue
        for flag in action.option_strings or [action.dest]:
            yield f"{name} {flag}" + ("" if action.nargs is None else f" [{action.nargs}]")
            yield from (f"{name} {flag} {choice}" for choice in action.choices or ())


def _parser():
    found = []

    def stop(parser, *_):
        found.append(parser)
        raise SystemExit

    with patch.object(argparse.ArgumentParser, "parse_args", stop):
        try:
            main([])
        except SystemExit:
            return found[0]


def lines():
    return {*_names(), *_flags("emdr2", _parser())}


def released():
    return set(RELEASED.read_text().splitlines()) if RELEASED.exists() else set()


if __name__ == "__main__":
    RELEASED.write_text("".join(f"{line}\n" for line in sorted(released() | lines())))
