"""Index passages, and save a model that answers from them."""

import argparse
import shutil
from pathlib import Path
from typing import Any

import emdr2_hf
from emdr2_hf._options import add_flags, given, model_options
from emdr2_hf.cli.loading import add_columns_flag, add_device_flags
from emdr2_hf.data.columns import column_pairs
from emdr2_hf.errors import InputError
from emdr2_hf.presets import DEFAULT_PRESET, PRESETS, span_reader_keyword
from emdr2_hf.settings import SPLITTING, VECTOR_DTYPES

_KIND = ("dtype", "factory", "search_parameters", "backend")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--preset", choices=PRESETS, help=f"default: {DEFAULT_PRESET}, if no model is named")
    parser.add_argument("--model", help="saved EMDR2 model, in place of --retriever and --reader")
    parser.add_argument("--retriever", nargs="+", help="encoder, or a question and a passage encoder")
    parser.add_argument("--reranker", help="cross-encoder to add to the model")
    parser.add_argument("--reader", help="seq2seq or decoder-only model")
    parser.add_argument("--span-reader", help="extractive model to read beside it, or none to leave out a preset's")
    parser.add_argument("--passages", required=True, help="file, folder or Hub data set of passages or documents")
    add_columns_flag(parser, "passage")
    parser.add_argument(
        "--split", choices=SPLITTING, help="auto, the default, cuts documents into sections that fit the encoders"
    )
    parser.add_argument("--output-dir", type=Path, help="folder to write; an interrupted build resumes")
    parser.add_argument("--update", action="store_true", help="embed only what has changed since the model was saved")
    parser.add_argument("--strict", action="store_true", help="stop if a document cannot be read")
    parser.add_argument("--index-only", action="store_true", help="write the index alone, without the model")
    parser.add_argument("--dtype", choices=VECTOR_DTYPES, help="of the stored vectors (default: float32)")
    parser.add_argument("--factory", help="hnsw, ivfpq or a faiss factory string, for approximate search")
    parser.add_argument("--search-parameters", help="for such an index, as in nprobe=64 or efSearch=256")
    parser.add_argument("--backend", help="a plug-in that searches the stored vectors")
    add_device_flags(parser)
    add_flags(parser.add_argument_group("model settings (see docs/reference.md)"), model_options())


def run(flags: argparse.Namespace) -> None:
    (_update if flags.update else _build)(flags, given(vars(flags), model_options()))


def _build(flags: argparse.Namespace, settings: dict[str, Any]) -> None:
    named = {name: value for name in ("retriever", "reader") if (value := getattr(flags, name))}
    if (named or flags.preset) if flags.model else len(named) == 1 and not flags.preset:
        raise InputError("Give either --model, or --preset, or both --retriever and --reader.")
    if (folder := flags.output_dir) is None:
        raise InputError("Give --output-dir, or --update with the --model to bring up to date.")
    in_place = flags.model and Path(flags.model).resolve() == folder.resolve()
    if (folder / "config.json").exists() and not in_place:
        raise InputError(
            f"{folder} already holds a model. Choose another --output-dir, name it as --model too, or give --update."
        )
    passages = emdr2_hf.load_passages(flags.passages, columns=column_pairs(flags.passage_columns), strict=flags.strict)
    settings |= {"reranker": flags.reranker} if flags.reranker else {}
    if flags.span_reader and flags.model:
        raise InputError("A saved model keeps its span reader. Give --span-reader with --preset or --retriever.")
    settings |= span_reader_keyword(flags.span_reader)
    if flags.model:
        model = emdr2_hf.EMDR2ForOpenQA.from_pretrained(flags.model, index=False, **settings)
    elif flags.preset or not named:
        model = emdr2_hf.EMDR2ForOpenQA.from_preset(flags.preset or DEFAULT_PRESET, **named, **settings)
    else:
        model = emdr2_hf.EMDR2ForOpenQA.from_backbones(**named, **settings)
    kind = {name: value for name in ("split", *_KIND) if (value := getattr(flags, name)) is not None}
    model.run_on(flags.device, flags.precision)
    if flags.index_only:
        index = model.index_passages(passages, path=folder, **kind)
    else:
        # The folder's model stays whole until one save replaces it, which links the new index's files.
        from emdr2_hf.persistence.records import require_room_for_index

        require_room_for_index(folder)  # what would stop the save shows before the long work
        index = model.index_passages(passages, path=folder / ".building", **kind)
        model.save_pretrained(folder)
        shutil.rmtree(folder / ".building")
    print(f"Saved {index} to {folder}")


def _update(flags: argparse.Namespace, settings: dict[str, Any]) -> None:
    """The model is --model or else --output-dir, and is saved to --output-dir or else where it was."""
    if other := next(
        (name for name in ("preset", "retriever", "reader", "span_reader", *_KIND) if getattr(flags, name)), None
    ):
        raise InputError(f"--update keeps the model and its kind of index, so it takes no --{other.replace('_', '-')}.")
    source, folder = flags.model or flags.output_dir, flags.output_dir or Path(flags.model or "")
    if not source or not (Path(source).is_dir() or (flags.model and flags.output_dir)):
        raise InputError("--update needs the folder of a saved model, as --model or --output-dir.")
    if flags.index_only and Path(source).resolve() == folder.resolve():
        raise InputError("With --index-only, --update needs the --model, and the index's own folder as --output-dir.")
    if (folder / "config.json").exists() and Path(source).resolve() != folder.resolve():
        raise InputError(f"{folder} already holds another model. Choose another --output-dir.")
    settings |= {"reranker": flags.reranker, "index": folder if flags.index_only else None}
    model = emdr2_hf.EMDR2ForOpenQA.from_pretrained(source, **settings).run_on(flags.device, flags.precision)
    columns = column_pairs(flags.passage_columns)
    changes = model.sync_passages(flags.passages, split=flags.split, columns=columns, strict=flags.strict)
    (model.index if flags.index_only else model).save_pretrained(folder)
    print(f"{changes}\nSaved {model.index} to {folder}")
