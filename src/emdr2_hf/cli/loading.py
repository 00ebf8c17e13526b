"""The flags, shared by several commands, that say how to open a saved model."""

import argparse

from emdr2_hf.cli.options import add_flags, given, setting_fields
from emdr2_hf.modeling.devices import PRECISIONS, pick_device
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA

_ANSWER_SETTINGS = setting_fields(
    ["top_k", "passage_mass", "prior_weight", "max_answer_length", "decoding", "min_score"]
)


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


def placed(model: EMDR2ForOpenQA, flags: argparse.Namespace) -> EMDR2ForOpenQA:
    """The model on the device, and in the precision, that the flags ask for."""
    return model._run_on(pick_device(flags.device), flags.precision)


def load_model(flags: argparse.Namespace, own_index: bool = True) -> EMDR2ForOpenQA:
    options = {
        "index": flags.index or (None if own_index else False),
        "accept_index_mismatch": flags.accept_index_mismatch,
    }
    model: EMDR2ForOpenQA = EMDR2ForOpenQA.from_pretrained(
        flags.model, **options, **given(vars(flags), _ANSWER_SETTINGS)
    )
    return model
