"""A run's settings: a task's defaults, then a recipe, then flags."""

import argparse
from dataclasses import Field
from pathlib import Path
from typing import Any

from emdr2_hf.cli.options import add_flags, given, read_recipe, setting_fields
from emdr2_hf.modeling.configuration import EMDR2RetrieverConfig
from emdr2_hf.training.arguments import READING, TASK_DEFAULTS, TrainingArguments

# Ways to say one thing: a flag for the first of a pair overrides a recipe's value for the others.
_REPLACES = {
    "model": ("retriever", "reader"),
    "retriever": ("model",),
    "reader": ("model",),
    "epochs": ("max_steps",),
    "eval_questions": ("holdout",),
    "holdout": ("eval_questions",),
    "learning_rate": ("retriever_learning_rate", "reader_learning_rate"),
}


def add_run_flags(parser: argparse.ArgumentParser, task: str) -> None:
    parser.add_argument("--config", type=Path, help="YAML recipe with any of the settings below; flags override it")
    add_flags(parser, TrainingArguments.options(task), TASK_DEFAULTS[task])
    add_flags(parser.add_argument_group("model settings (see docs/reference.md)"), _model_fields(task))


def run_settings(
    flags: argparse.Namespace, task: str, fallback: dict[str, Any] | None = None
) -> tuple[TrainingArguments, dict[str, Any]]:
    """The run's arguments, and the settings of the model's config."""
    own, model = TrainingArguments.options(task), _model_fields(task)
    values = TASK_DEFAULTS[task] | (fallback or {})
    for layer in (
        read_recipe(flags.config, [*own, *model]) if flags.config else {},
        given(vars(flags), [*own, *model]),
    ):
        replaced = {other for name in layer for other in _REPLACES.get(name, ())}
        values = {name: value for name, value in values.items() if name not in replaced} | layer
    return TrainingArguments(task=task, **given(values, own)), given(values, model)


def _model_fields(task: str) -> list[Field[Any]]:
    return setting_fields() if task in READING else setting_fields(EMDR2RetrieverConfig.settings)
