"""Let a model write questions and answers for a saved model's passages."""

import argparse
import json
from pathlib import Path

import emdr2_hf
from emdr2_hf.cli.flags import add_endpoint_flags, add_model_flags, answer_length, load_model, other_reader
from emdr2_hf.core.errors import InputError


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    add = parser.add_argument
    add("--output", required=True, type=Path, help="JSON Lines file to write; an interrupted command resumes")
    add("--count", type=int, default=1000, help="how many to keep (default: %(default)s)")
    add("--generator", help="seq2seq or decoder-only model that writes them (default: the model's reader)")
    add_endpoint_flags(parser, "--generator")
    add("--examples", help="real questions, whose style to follow")
    add("--seed", type=int, default=1234, help="of the choice of passages (default: %(default)s)")
    add("--cache-dir", help="folder for the work so far (default: in Hugging Face's cache)")


def run(flags: argparse.Namespace) -> None:
    from emdr2_hf.evaluation.files import require_writable
    from emdr2_hf.storage.files import write_whole

    if flags.output.exists():
        raise InputError(f"{flags.output} exists. Choose another --output, so that nothing is overwritten.")
    require_writable([flags.output], [])
    generator = other_reader(flags.generator, flags)
    options = {"examples": flags.examples, "seed": flags.seed, "cache_dir": flags.cache_dir}
    options["max_answer_length"] = answer_length(flags)
    rows = emdr2_hf.generate_questions(load_model(flags), generator, flags.count, **options)
    write_whole(flags.output, (json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
    print(f"Saved {len(rows):,} model-written questions to {flags.output}")
