"""A run's arguments from the command line: a task's defaults, then a recipe, then flags."""

import argparse
from collections.abc import Sequence
from dataclasses import Field
from pathlib import Path
from typing import Any

from emdr2_hf._options import add_flags, given, model_options, read_recipe
from emdr2_hf.errors import require_known
from emdr2_hf.settings import RetrieverSettings
from emdr2_hf.training.arguments import READING, TASK_DEFAULTS, TASKS, EMDR2TrainingArguments, options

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
