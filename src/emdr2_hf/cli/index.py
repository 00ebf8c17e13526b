"""Index passages, and save a model that answers from them."""

import argparse
import shutil
import warnings
from pathlib import Path
from typing import Any

import emdr2_hf
from emdr2_hf.cli.flags import add_columns_flag, add_device_flags, add_flags, given, model_options
from emdr2_hf.core.errors import InputError, LeftOutWarning
from emdr2_hf.core.settings import DEFAULT_PRESET, PRESETS, SPLITTING, VECTOR_DTYPES
from emdr2_hf.data.tables.cells import column_pairs
from emdr2_hf.storage.files import claimed
from emdr2_hf.storage.folders import current

_KIND = ("dtype", "factory", "search_parameters", "backend")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--preset", choices=PRESETS, help=f"default: {DEFAULT_PRESET}, if no model is named")
    parser.add_argument("--model", help="saved EMDR2 model, in place of --retriever and --reader")
    parser.add_argument("--retriever", nargs="+", help="encoder, or a question and a passage encoder")
    parser.add_argument("--reranker", help="cross-encoder to add to the model")
    parser.add_argument("--reader", help="seq2seq or decoder-only model")
    parser.add_argument("--span-reader", help="extractive model to read beside it, or none to leave out a preset's")
    parser.add_argument("--passages", help="file, folder or Hub data set of passages or documents")
    parser.add_argument("--exclude", nargs="*", action="extend", metavar="PATTERN", help="as in .gitignore")
    add_columns_flag(parser, "passage")
    parser.add_argument(
        "--split", choices=SPLITTING, help="auto, the default, cuts documents into sections that fit the encoders"
    )
    parser.add_argument("--output-dir", type=Path, help="folder to write; an interrupted build resumes")
    parser.add_argument("--update", action="store_true", help="take up the changes in --passages, or in all sources")
    parser.add_argument("--allow-removal", action="store_true", help="let --update remove a large share of a source")
    parser.add_argument("--strict", action="store_true", help="stop if a file cannot be read")
    parser.add_argument("--index-only", action="store_true", help="write the index alone, without the model")
    parser.add_argument("--dtype", choices=VECTOR_DTYPES, help="of the stored vectors (default: float32)")
    parser.add_argument("--factory", help="hnsw, ivfpq or a faiss factory string, for approximate search")
    parser.add_argument("--search-parameters", help="for such an index, as in nprobe=64 or efSearch=256")
    parser.add_argument("--backend", help="a plug-in that searches the stored vectors")
    add_device_flags(parser)
    add_flags(parser.add_argument_group("model settings (see docs/reference.md)"), model_options())


def run(flags: argparse.Namespace) -> None:
    settings = given(vars(flags), model_options())
    folder = _folder_to_update(flags) if flags.update else _folder_to_build(flags)
    with claimed(folder), warnings.catch_warnings(action="ignore", category=LeftOutWarning):  # the account says it
        _require_no_other_model(flags, folder)
        report = _update(flags, folder, settings) if flags.update else _build(flags, folder, settings)
    print("\n".join(filter(None, report)))


def _folder_to_build(flags: argparse.Namespace) -> Path:
    named = _backbones(flags)
    if (named or flags.preset) if flags.model else len(named) == 1 and not flags.preset:
        raise InputError("Give either --model, or --preset, or both --retriever and --reader.")
    if flags.span_reader and flags.model:
        raise InputError("A saved model keeps its span reader. Give --span-reader with --preset or --retriever.")
    if flags.output_dir is None or flags.passages is None:
        raise InputError("Give --passages and --output-dir, or --update with the --model to bring up to date.")
    return Path(flags.output_dir)


def _folder_to_update(flags: argparse.Namespace) -> Path:
    """The model is --model or else --output-dir, and is saved to --output-dir or else where it was."""
    for name in ("preset", "retriever", "reader", "span_reader", *_KIND):
        if getattr(flags, name):
            flag = name.replace("_", "-")
            raise InputError(f"--update keeps the model and its kind of index, so it takes no --{flag}.")
    source, folder = flags.model or flags.output_dir, flags.output_dir or Path(flags.model or "")
    if not source or not (Path(source).is_dir() or (flags.model and flags.output_dir)):
        raise InputError("--update needs the folder of a saved model, as --model or --output-dir.")
    if flags.index_only and Path(source).resolve() == folder.resolve():
        raise InputError("With --index-only, --update needs the --model, and the index's own folder as --output-dir.")
    return Path(folder)


def _require_no_other_model(flags: argparse.Namespace, folder: Path) -> None:
    in_place = Path(flags.model).resolve() == folder.resolve() if flags.model else flags.update
    if in_place or not current(folder, "config.json").exists():
        return
    if flags.update:
        raise InputError(f"{folder} already holds another model. Choose another --output-dir.")
    raise InputError(
        f"{folder} already holds a model. Choose another --output-dir, name it as --model too, or give --update."
    )


def _build(flags: argparse.Namespace, folder: Path, settings: dict[str, Any]) -> list[str]:
    from emdr2_hf.data.passages import Origin, read_passages
    from emdr2_hf.modeling.saving import require_room_for_index

    origin = Origin.of(flags.passages, column_pairs(flags.passage_columns), flags.exclude or ())
    loaded = read_passages(flags.passages, origin).reported(flags.strict)  # bad input shows before a download
    model = _new_model(flags, settings).run_on(flags.device, flags.precision)
    kind = {name: value for name in ("split", *_KIND) if (value := getattr(flags, name)) is not None}
    if flags.index_only:
        index = model.index_passages(loaded, path=folder, **kind)
    else:
        # The folder's model stays whole until one save replaces it, which links the new index's files.
        require_room_for_index(folder)  # what would stop the save shows before the long work
        index = model.index_passages(loaded, path=folder / ".building", **kind)
        model.save_pretrained(folder)
        shutil.rmtree(folder / ".building")
    return [str(loaded.account or ""), f"Saved {index} to {folder}"]


def _new_model(flags: argparse.Namespace, settings: dict[str, Any]) -> Any:
    from emdr2_hf.backbones.loading import BACKBONES
    from emdr2_hf.modeling.open_qa import model_from_flags

    if flags.model:
        return emdr2_hf.EMDR2ForOpenQA.from_pretrained(flags.model, index=False, reranker=flags.reranker, **settings)
    return model_from_flags(flags.preset, {part: getattr(flags, part) for part in BACKBONES}, settings)


def _backbones(flags: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(flags, name) for name in ("retriever", "reader") if getattr(flags, name)}


def _update(flags: argparse.Namespace, folder: Path, settings: dict[str, Any]) -> list[str]:
    settings = settings | {"reranker": flags.reranker, "index": folder if flags.index_only else None}
    model = emdr2_hf.EMDR2ForOpenQA.from_pretrained(flags.model or folder, **settings)
    changes = model.run_on(flags.device, flags.precision).sync_passages(
        flags.passages,
        split=flags.split,
        columns=column_pairs(flags.passage_columns),
        exclude=flags.exclude,
        strict=flags.strict,
        allow_removal=flags.allow_removal,
    )
    (model.index if flags.index_only else model).save_pretrained(folder)
    return [changes.account, str(changes), f"Saved {model.index} to {folder}"]
