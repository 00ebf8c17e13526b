"""A model's parts in formats that need only transformers and sentence-transformers."""

import warnings
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from emdr2_hf._files import staged, write_json
from emdr2_hf.errors import InputError
from emdr2_hf.modeling.lora import merged
from emdr2_hf.modeling.processing import PAIR
from emdr2_hf.modeling.projection import PROJECTION, projection
from emdr2_hf.modeling.sentence_models import POOLING_FLAGS


def require_empty(folder: Path) -> None:
    if folder.is_dir() and any(folder.iterdir()):
        raise InputError(f"{folder} is not empty. Choose another --output-dir, so that nothing is overwritten.")


def export(retriever: Any, reader: Any, folder: Path) -> list[str]:
    """Write the parts that are not None, and return a line about each."""
    notes = []
    with staged(folder) as staging:
        if reader is not None:
            merged(reader.seq2seq).save_pretrained(staging / "reader")
            reader.tokenizer.save_pretrained(staging / "reader")
            notes.append(
                f"{folder / 'reader'}: a seq2seq model for one passage, given as {reader.config.reader_template!r}"
            )
        for name, (tower, tokenizer) in _towers(retriever).items() if retriever is not None else ():
            _write_encoder(merged(tower), tokenizer, retriever.config, staging / name)
            shape = (
                "[title, text]" if retriever.config.passage_format == PAIR else repr(retriever.config.passage_format)
            )
            passages = "" if name == "question_encoder" else f"; give it a passage as {shape}"
            notes.append(f"{folder / name}: a sentence-transformers model{passages}")
    return notes


def _towers(retriever: Any) -> dict[str, tuple[Any, Any]]:
    if retriever.config.pooling not in POOLING_FLAGS:
        raise InputError(f"sentence-transformers has no pooling {retriever.config.pooling!r}. Use --part reader.")
    if retriever.config.lexical:
        warnings.warn("Only the dense half of this hybrid retriever is exported, without BM25.", stacklevel=2)
    questions = retriever.question_tower, retriever.question_tokenizer
    if retriever.config.shared_towers:
        return {"retriever": questions}
    return {"question_encoder": questions, "passage_encoder": (retriever.passage_tower, retriever.passage_tokenizer)}


def _write_encoder(tower: Any, tokenizer: Any, config: Any, folder: Path) -> None:
    tower.save_pretrained(
        folder, state_dict={k: v for k, v in tower.state_dict().items() if not k.startswith(PROJECTION)}
    )
    tokenizer.save_pretrained(folder)
    kinds = ["Transformer", "Pooling", *["Dense"] * len(projection(tower)), *["Normalize"] * config.normalize]
    modules = [
        {
            "idx": number,
            "name": str(number),
            "path": f"{number}_{kind}" if number else "",
            "type": f"sentence_transformers.models.{kind}",
        }
        for number, kind in enumerate(kinds)
    ]
    for number, layer in enumerate(projection(tower), 2):
        _write_dense(layer, folder / f"{number}_Dense")
    pooling = {flag: name == config.pooling for name, flag in POOLING_FLAGS.items()}
    prompts = {"query": config.question_prefix, "document": config.passage_prefix}
    (folder / "1_Pooling").mkdir()
    files = {
        "modules.json": modules,
        "1_Pooling/config.json": {"word_embedding_dimension": tower.config.hidden_size} | pooling,
        "sentence_bert_config.json": {"max_seq_length": config.retriever_max_length, "do_lower_case": config.lowercase},
        "config_sentence_transformers.json": {"prompts": prompts, "similarity_fn_name": "dot"},
    }
    for name, content in files.items():
        write_json(folder / name, content)


def _write_dense(layer: Any, folder: Path) -> None:
    linear, activation = layer.linear, type(layer.activation)
    shape = {"in_features": linear.in_features, "out_features": linear.out_features, "bias": linear.bias is not None}
    folder.mkdir()
    write_json(folder / "config.json", shape | {"activation_function": f"torch.nn.{activation.__name__}"})
    save_file(layer.state_dict(), folder / "model.safetensors")
