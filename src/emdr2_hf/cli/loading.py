"""The flags, shared by several commands, that say how to open a saved model."""

import argparse
from typing import Any

import emdr2_hf
from emdr2_hf._options import add_flags, given, model_options
from emdr2_hf.errors import InputError
from emdr2_hf.settings import PRECISIONS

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
    from emdr2_hf.modeling.other_readers import named_reader

    if not flags.endpoint and (flags.request, flags.max_requests) != (None, None):
        raise InputError("--request and --max-requests need --endpoint.")
    return named_reader(name, flags.endpoint, flags.request, flags.max_requests)


def answer_length(flags: argparse.Namespace) -> int | None:
    return getattr(flags, "max_answer_length", None)
