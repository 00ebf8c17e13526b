"""The public interface as lines of text, and which of those lines the user docs show.

`python tests/interface.py` adds to interface.txt those that today's docs show. A line leaves it only by hand.
"""

import argparse
import ast
import inspect
import re
from collections import defaultdict
from dataclasses import fields, is_dataclass
from pathlib import Path

import emdr2_hf
from emdr2_hf.cli.main import build_parser

PINNED = Path(__file__).with_suffix(".txt")
_USER_DOCS = ("README.md", "docs/*.md", "examples/*.py", "examples/recipes/*.yaml")
_NOT_FOR_USERS = "development.md"
# The reference names these only to say that they are internal.
_INTERNAL = {"method", "stand_in", "write", "span_scores", "training_batch", "likelihoods"}
_INTERNAL |= {"processor", "history", "store", "term_factors", "run_precision"}


def lines():
    """A line for each thing that a caller could rely on: a name, a parameter's place, a setting's default, a flag."""
    found = set(_python_lines())
    for command, parser in parsers().items():
        found.update(_flag_lines(command, parser))
    return found


def pinned():
    return set(PINNED.read_text().splitlines())


def parsers(parser=None):
    """The real parser of each command, by its words, as in "emdr2 pretrain ict"."""
    parser = parser or build_parser()
    found = {parser.prog: parser}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for inner in action.choices.values():
                found |= parsers(inner)
    return found


def _python_lines():
    for prefix, module in (("", emdr2_hf), ("metrics.", emdr2_hf.metrics)):
        for member in module.__all__:
            name = prefix + member
            value = getattr(module, member)
            yield name
            if inspect.isfunction(value):
                yield from _parameter_lines(name, value)
            elif inspect.isclass(value):
                yield from _member_lines(name, value)
            elif not inspect.ismodule(value):
                yield from _member_lines(name, type(value))
                yield from (f"{name}[{plugin}]" for plugin in value.names())


def _parameter_lines(name, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name.startswith("_") or parameter.name in ("self", "cls"):
            continue
        if parameter.kind is parameter.VAR_KEYWORD:
            yield f"{name}(**)"
        elif parameter.kind is parameter.KEYWORD_ONLY:
            yield f"{name}({parameter.name})"
        elif parameter.kind is not parameter.VAR_POSITIONAL:
            yield f"{name}({parameter.name} at {place})"


def _member_lines(name, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("emdr2_hf")]
    members = {member for base in ours for member in vars(base) if not member.startswith("_")}
    settings = getattr(kind, "settings", ())
    for member in members - _INTERNAL - set(settings):
        yield f"{name}.{member}"
        value = getattr(kind, member)
        if inspect.isroutine(value) and callable(value):
            yield from _parameter_lines(f"{name}.{member}", value)
    if settings:
        yield from (f"{name}.{setting}={getattr(kind(), setting)!r}" for setting in settings)
    elif is_dataclass(kind):
        yield from (f"{name}.{field.name}" for field in fields(kind) if not field.name.startswith("_"))


def _flag_lines(command, parser):
    yield command
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            continue
        for flag in action.option_strings or [action.dest]:
            yield f"{command} {flag}" + ("" if action.nargs is None else f" [{action.nargs}]")
            yield from (f"{command} {flag} {choice}" for choice in action.choices or ())


class Docs:
    """The code in the user docs of some checkouts: their examples, snippets, and words between backticks."""

    def __init__(self, *roots):
        self._pages = []  # the words and the flags of each
        self._flags = defaultdict(set)  # by the command that they follow; under None, those that stand alone
        self._places = defaultdict(int)  # by function, the most positional arguments in a call
        self._given_keywords = set()  # the functions that some call gives a keyword
        for path in (path for root in roots for pattern in _USER_DOCS for path in Path(root).glob(pattern)):
            if path.name != _NOT_FOR_USERS:
                self._read(path)
        self._words = set().union(*self._pages)

    def show(self, line):
        """Whether they show what this line of the interface stands for."""
        if line.startswith("emdr2"):
            return self._show_flag(line)
        name, detail = re.fullmatch(r"([\w.]+)(.*)", line).groups()
        if not self._words.issuperset(name.split(".")):
            return False
        if detail.startswith("["):
            return detail.strip("[.]") in self._words
        if detail.startswith("("):
            return self._show_parameter(name, detail.strip("()"))
        return True

    def _show_flag(self, line):
        command, flag, rest = re.fullmatch(r"(.*?)(?: (-\S+) ?(.*))?", line).groups()
        if flag is None:
            return True  # a command, or its positional argument
        is_choice = rest and not rest.startswith("[")
        if is_choice and rest not in self._words:
            return False
        if flag in self._flags[command]:
            return True
        if command == "emdr2 train":  # whose flags are also the keys of a recipe
            return flag in self._flags[None] or flag.removeprefix("--").replace("-", "_") in self._words
        return flag in self._flags[None] and any({command.split()[-1], flag} <= page for page in self._pages)

    def _show_parameter(self, name, parameter):
        function = name.rpartition(".")[2]
        if parameter == "**":
            return function in self._given_keywords
        word, _, place = parameter.partition(" at ")
        if place and int(place) <= self._places[function]:  # a method's first is at 1
            return True
        return any({function, word} <= page for page in self._pages)

    def _read(self, path):
        text = path.read_text(encoding="utf-8").replace("\\\n", "")
        pieces = [text]
        programs = [text] if path.suffix == ".py" else []
        if path.suffix == ".md":
            pieces = re.findall(r"(?s)```.*?```|`[^`]+`", text)
            programs = re.findall(r"(?s)```python\n(.*?)```", text)
        code = "\n".join(pieces)
        flags = re.findall(r"--[\w-]+", code)
        self._pages.append({*re.findall(r"\w+", code), *flags})
        for line in code.splitlines():
            command = re.search(r"emdr2(?:_hf)? ((?:pretrain |convert )?[a-z]\w+)", line)
            self._flags[command and f"emdr2 {command[1]}"].update(re.findall(r"--[\w-]+", line))
        for program in programs:
            self._read_calls(program)

    def _read_calls(self, program):
        for call in ast.walk(ast.parse(program)):
            if isinstance(call, ast.Call):
                function = ast.unparse(call.func).rpartition(".")[2]
                self._places[function] = max(self._places[function], len(call.args))
                if call.keywords:
                    self._given_keywords.add(function)


if __name__ == "__main__":
    shown = filter(Docs(PINNED.parent.parent).show, lines())
    PINNED.write_text("".join(f"{line}\n" for line in sorted({*pinned(), *shown})))
