"""Answer questions with a saved model, and show the sources."""

import argparse
import json

from emdr2_hf.cli.loading import add_model_flags, load_model, placed
from emdr2_hf.evaluation.display import answer_text
from emdr2_hf.modeling.processing import text_list


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    parser.add_argument("questions", nargs="+", metavar="question", help="in quotation marks")
    parser.add_argument("--num-beams", type=int, help="beam search in place of greedy decoding")
    parser.add_argument("--json", action="store_true", help="print one JSON object per question, with every passage")


def run(flags: argparse.Namespace) -> None:
    questions = text_list("question", flags.questions)
    options = {} if flags.num_beams is None else {"num_beams": flags.num_beams}
    answers = placed(load_model(flags), flags).answer(questions, **options)
    for question, answer in zip(questions, answers, strict=True):
        print(json.dumps(answer.to_dict(), ensure_ascii=False) if flags.json else answer_text(question, answer))
