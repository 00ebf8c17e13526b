"""Answer questions with a saved model, and show the sources."""

import argparse
import json
from typing import Any

from emdr2_hf.cli.loading import add_model_flags, add_reader_flags, answer_length, load_model, other_reader
from emdr2_hf.readers.wording import answer_text


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    add_reader_flags(parser)
    parser.add_argument("questions", nargs="+", metavar="question", help="in quotation marks")
    parser.add_argument("--num-beams", type=int, help="beam search in place of greedy decoding")
    parser.add_argument("--verbose", action="store_true", help="also print the scores of the answer and its passages")
    parser.add_argument("--json", action="store_true", help="print one JSON object per question, with every passage")


def run(flags: argparse.Namespace) -> None:
    options: dict[str, Any] = {} if flags.num_beams is None else {"num_beams": flags.num_beams}
    reader = other_reader(flags.reader, flags)
    if reader is not None:
        options["max_answer_length"] = answer_length(flags)
    answers = load_model(flags).answer(flags.questions, reader=reader, **options)
    for question, answer in zip(flags.questions, answers, strict=True):
        if flags.json:
            print(json.dumps({"question": question} | answer.to_dict(), ensure_ascii=False))
        else:
            print(answer_text(question.strip(), answer, flags.verbose))
