"""Train the retriever and the reader on questions and answers."""

import argparse
from dataclasses import fields
from pathlib import Path

from emdr2_hf.cli.options import add_flags, given, read_recipe, setting_fields
from emdr2_hf.training.arguments import TrainingArguments
from emdr2_hf.training.run import run_training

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


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, help="YAML recipe with any of the settings below; flags override it")
    add_flags(parser, fields(TrainingArguments))
    add_flags(parser.add_argument_group("model settings (see docs/reference.md)"), setting_fields())


def run(flags: argparse.Namespace) -> None:
    options = [*fields(TrainingArguments), *setting_fields()]
    overrides = given(vars(flags), options)
    recipe = read_recipe(flags.config, options) if flags.config else {}
    replaced = {other for name in overrides for other in _REPLACES.get(name, ())}
    values = {name: value for name, value in recipe.items() if name not in replaced} | overrides
    run_training(TrainingArguments(**given(values, fields(TrainingArguments))), given(values, setting_fields()))
