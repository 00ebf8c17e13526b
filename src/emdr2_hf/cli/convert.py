"""Turn a checkpoint of the EMDR2 authors, of RAG or of FiD into a saved model."""

import argparse
from pathlib import Path

import emdr2_hf
from emdr2_hf.core.errors import InputError


def configure(parser: argparse.ArgumentParser) -> None:
    projects = parser.add_subparsers(dest="project", required=True)

    def project(name: str, text: str) -> argparse.ArgumentParser:
        own = projects.add_parser(name, help=text, description=text, allow_abbrev=False)
        own.add_argument("--output-dir", required=True, type=Path, help="new or empty folder")
        return own

    add = project("emdr2", "Convert a checkpoint of github.com/DevSinghSachan/emdr2.").add_argument
    add("source", nargs="+", help="its folder; or a reader's and a retriever's, to join them")
    add("--vocab", required=True, help="bert-base-uncased's vocab.txt")
    add("--heads", type=int, help="attention heads, if the file does not record them (default: the width over 64)")
    add = project("rag", "Convert a RAG checkpoint of transformers.").add_argument
    add("source", help="its folder or Hub repository")
    add("--passage-encoder", required=True, help="the DPR context encoder that built its index")
    add("--kind", choices=("token", "sequence"), help="if its config does not say")
    add = project("fid", "Convert a Fusion-in-Decoder reader.").add_argument
    add("source", help="its folder or Hub repository")
    add("--tokenizer", help="the model that it was trained from (default: its own tokenizer, or else T5's)")


def run(flags: argparse.Namespace) -> None:
    folder = flags.output_dir
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} is not empty. Choose another --output-dir, so that nothing is overwritten.")
    arguments = {name: value for name, value in vars(flags).items() if name not in ("command", "project", "output_dir")}
    model = getattr(emdr2_hf, f"convert_{flags.project}")(**arguments)
    model.save_pretrained(folder)
    print(f"Saved an {type(model).__name__} to {folder}")
