"""Answer questions with a saved model, and show the sources. Without a question, it takes one after another."""

import argparse
import json
import sys
from collections.abc import Callable, Iterator
from typing import Any

from emdr2_hf.cli.flags import add_model_flags, add_reader_flags, answer_length, load_model, other_reader
from emdr2_hf.core.errors import InputError
from emdr2_hf.core.outputs import Answer
from emdr2_hf.readers.wording import answer_text


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    add_reader_flags(parser)
    questions = parser.add_argument("questions", nargs="+", metavar="question", help="in quotation marks")
    questions.required = False  # with nargs="*", argparse would refuse a question that follows a flag
    parser.add_argument("--num-beams", type=int, help="beam search in place of greedy decoding")
    parser.add_argument("--verbose", action="store_true", help="also print the scores of the answer and its passages")
    parser.add_argument("--json", action="store_true", help="print one JSON object per question, with every passage")


def run(flags: argparse.Namespace) -> None:
    ask = _asker(flags)
    if flags.questions:
        ask(flags.questions)
        return
    unanswered = 0
    for question in _typed_questions():
        try:
            ask([question])
        except (InputError, ConnectionError) as error:
            print(f"emdr2: error: {error}", file=sys.stderr)
            unanswered += 1
    if unanswered and not sys.stdin.isatty():
        raise InputError(f"{unanswered:,} of the lines could not be answered.")


def _asker(flags: argparse.Namespace) -> Callable[[list[str]], None]:
    """Load the models once, and return what prints the answers to some questions."""
    options: dict[str, Any] = {} if flags.num_beams is None else {"num_beams": flags.num_beams}
    reader = other_reader(flags.reader, flags)
    model = load_model(flags)
    from emdr2_hf.modeling.answering import as_reader

    if reader is not None:
        options |= {"reader": as_reader(reader, model.reader), "max_answer_length": answer_length(flags)}

    def ask(questions: list[str]) -> None:
        for question, answer in zip(questions, model.answer(questions, **options), strict=True):
            print(_shown(question, answer, flags), flush=True)

    return ask


def _shown(question: str, answer: Answer, flags: argparse.Namespace) -> str:
    if flags.json:
        return json.dumps({"question": question} | answer.to_dict(), ensure_ascii=False)
    return answer_text(question.strip(), answer, flags.verbose)


def _typed_questions() -> Iterator[str]:
    """The lines of the standard input. The prompt goes to the terminal, and stays out of a redirected output."""
    is_typed = sys.stdin.isatty()
    if is_typed:
        print("Ask a question, or end with Ctrl-D.", file=sys.stderr)
    while True:
        if is_typed:
            print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if not line:
            return
        if line.strip():
            yield line.strip()
