"""Write the reader as a plain seq2seq model, and the retriever as a sentence-transformers model."""

import argparse
from pathlib import Path
from typing import Any

from emdr2_hf._files import current, read_json
from emdr2_hf.hub.folders import local_folder
from emdr2_hf.modeling.reader import EMDR2FiDReader
from emdr2_hf.modeling.retriever import EMDR2Retriever
from emdr2_hf.serving.export import export, require_empty

_PARTS: dict[str, Any] = {"retriever": EMDR2Retriever, "reader": EMDR2FiDReader}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="folder or Hub repository of a saved model, retriever or reader")
    parser.add_argument("--output-dir", required=True, type=Path, help="new or empty folder")
    parser.add_argument("--part", choices=_PARTS, help="export this one alone")


def run(flags: argparse.Namespace) -> None:
    require_empty(flags.output_dir)
    kind = read_json(current(local_folder(flags.model, ["config.json"]), "config.json")).get("model_type")
    alone = flags.part or next((name for name, part in _PARTS.items() if part.config_class.model_type == kind), None)
    retriever, reader = (
        part.from_pretrained(flags.model) if alone in (name, None) else None for name, part in _PARTS.items()
    )
    print("\n".join(export(retriever, reader, flags.output_dir)))
