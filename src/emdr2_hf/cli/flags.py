"""Flags and recipes."""

import argparse
from collections.abc import Iterable, Sequence
from dataclasses import Field
from pathlib import Path
from typing import Any

import yaml

import emdr2_hf
from emdr2_hf.core.errors import InputError
from emdr2_hf.core.settings import PRECISIONS, RetrieverSettings, setting_fields
from emdr2_hf.core.validation import require_known, shape_of
from emdr2_hf.training.arguments import READING, TASK_DEFAULTS, TASKS, EMDR2TrainingArguments, options

# Flags and recipe keys, made from the fields of the dataclasses that they set.
#
# transformers' HfArgumentParser would take seconds to import for --help, and would not keep an empty `--freeze`.


def named_number(text: str) -> tuple[str, float]:
    name, _, number = text.rpartition("=")
    return name, float(number)


def value_kind(option: Field[Any]) -> tuple[Any, bool]:
    """What reads one of a field's values from text, and whether the field holds several."""
    container, kind = shape_of(option.type)
    return named_number if container is dict else kind, container is not None


def model_options(*kinds: type) -> list[Field[Any]]:
    """The settings of these classes, or all, but `precision`: that flag says how one command computes."""
    return [option for name, option in setting_fields(*kinds).items() if name != "precision"]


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


# A run's arguments from the command line: a task's defaults, then a recipe, then flags.


# Ways to say one thing: a flag for the first of a pair overrides a recipe's value for the others.
_REPLACES = {
    "model": ("retriever", "reader", "span_reader", "preset"),
    "preset": ("model",),
    "retriever": ("model",),
    "reader": ("model",),
    "epochs": ("max_steps",),
    "eval_questions": ("holdout",),
    "holdout": ("eval_questions",),
    "learning_rate": tuple(f"{part}_learning_rate" for part in ("retriever", "reranker", "reader", "span_reader")),
}


def parse_training_flags(argv: Sequence[str] | None = None, task: str = "qa") -> EMDR2TrainingArguments:
    """Give a script of your own the flags of `emdr2 train`, with --config and --help.

    Args:
        argv: by default the script's command line.
        task: "ict", "mss" or "dpr" for the flags of `emdr2 pretrain`.

    Returns:
        The arguments. Flags such as --top-k are in their `model_settings`.

    Example:
        >>> args = parse_training_flags(["--output-dir", "run", "--top-k", "4"])
    """
    require_known("task", task, TASKS)
    add_run_flags(parser := argparse.ArgumentParser(allow_abbrev=False), task)
    return run_arguments(parser.parse_args(argv), task)


def add_run_flags(parser: argparse.ArgumentParser, task: str) -> None:
    parser.add_argument("--config", type=Path, help="YAML recipe with any of the settings below; flags override it")
    add_flags(parser, options(task), TASK_DEFAULTS[task])
    add_flags(parser.add_argument_group("model settings (see docs/reference.md)"), _model_options(task))


def run_arguments(flags: argparse.Namespace, task: str) -> EMDR2TrainingArguments:
    own, model, values = options(task), _model_options(task), dict[str, Any]()
    for layer in (read_recipe(flags.config, own + model) if flags.config else {}, given(vars(flags), own + model)):
        replaced = {other for name in layer for other in _REPLACES.get(name, ())}
        values = {name: value for name, value in values.items() if name not in replaced} | layer
    return EMDR2TrainingArguments(task=task, model_settings=given(values, model), **given(values, own))


def _model_options(task: str) -> list[Field[Any]]:
    return model_options() if task in READING else model_options(RetrieverSettings)


# The flags, shared by several commands, that say how to open a saved model.


_THRESHOLDS = ("min_score", "min_confidence", "min_relevance")
_RANKING = ("top_k", "rerank_top_k", "rerank_margin", "passage_mass", "stop_early")
_NAMES = (*_RANKING, "prior_weight", "max_answer_length", "decoding", *_THRESHOLDS)
_ANSWER_SETTINGS = [option for option in model_options() if option.name in _NAMES]


def add_device_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda, cuda:1 or mps (default: auto)")
    parser.add_argument(
        "--precision",
        choices=PRECISIONS,
        help="default: the model's own, else auto, which is bf16 where the hardware has it",
    )


def add_columns_flag(parser: argparse.ArgumentParser, kind: str) -> None:
    example = {"passage": "text=body id=key", "question": "answers=gold"}[kind]
    parser.add_argument(f"--{kind}-columns", nargs="+", metavar="NAME", help=f"their names, as in {example}")


def add_model_flags(parser: argparse.ArgumentParser, optional: bool = False) -> None:
    parser.add_argument("model", nargs="?" if optional else None, help="folder or Hub repository of a saved model")
    parser.add_argument("--index", help="use this index in place of the model's own")
    parser.add_argument("--accept-index-mismatch", action="store_true", help="use an index that another encoder made")
    add_device_flags(parser)
    add_flags(parser.add_argument_group("model settings (default: as saved)"), _ANSWER_SETTINGS)


def loading_options(flags: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `from_pretrained`."""
    index = {"index": flags.index or None, "accept_index_mismatch": flags.accept_index_mismatch}
    return index | given(vars(flags), _ANSWER_SETTINGS)


def load_model(flags: argparse.Namespace) -> "emdr2_hf.EMDR2ForOpenQA":
    model: emdr2_hf.EMDR2ForOpenQA = emdr2_hf.EMDR2ForOpenQA.from_pretrained(flags.model, **loading_options(flags))
    return model.run_on(flags.device, flags.precision)


def add_reader_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--reader", help="seq2seq, decoder-only or extractive model that reads in place of the model's own"
    )
    add_endpoint_flags(parser, "--reader")


def add_endpoint_flags(parser: argparse.ArgumentParser, model_flag: str) -> None:
    add = parser.add_argument
    add("--endpoint", metavar="URL", help=f"OpenAI-compatible server that has the {model_flag}")
    add("--request", metavar="JSON", help="further fields of each request to it; null leaves one out")
    add("--max-requests", type=int, metavar="N", help="how many may be under way at once (default: 8)")


def other_reader(name: str | None, flags: argparse.Namespace) -> Any:
    """The reader or generator of that name, on the server that the flags give, if any."""
    from emdr2_hf.modeling.answering import named_reader

    if not flags.endpoint and (flags.request, flags.max_requests) != (None, None):
        raise InputError("--request and --max-requests need --endpoint.")
    return named_reader(name, flags.endpoint, flags.request, flags.max_requests)


def answer_length(flags: argparse.Namespace) -> int | None:
    return getattr(flags, "max_answer_length", None)
