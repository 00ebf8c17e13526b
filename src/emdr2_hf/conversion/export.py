"""A model's parts in formats that need only transformers and sentence-transformers."""

from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from emdr2_hf.backbones.layers import PROJECTION, merged, projection
from emdr2_hf.backbones.loading import POOLING_FLAGS
from emdr2_hf.core.errors import InputError, warn
from emdr2_hf.core.settings import PAIR, RetrieverSettings
from emdr2_hf.core.validation import require_known
from emdr2_hf.modeling.loading import saved_model_type
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.modeling.parts import parts_of
from emdr2_hf.modeling.reader import EMDR2FiDReader
from emdr2_hf.modeling.retriever import EMDR2Retriever
from emdr2_hf.modeling.span_reader import EMDR2SpanReader
from emdr2_hf.storage.files import StrPath, read_json, write_json
from emdr2_hf.storage.folders import SavedFolder


def export_model(
    model: EMDR2ForOpenQA | EMDR2Retriever | EMDR2FiDReader | EMDR2SpanReader | StrPath,
    output_dir: StrPath,
    *,
    part: str | None = None,
) -> list[str]:
    """Write the readers as plain models of transformers, and the retriever and its re-ranker for sentence-transformers.

    Args:
        model: a whole model or one part, or the folder or Hub repository of one.
        output_dir: a new or empty folder.
        part: "retriever", "reader" or "span_reader", to export that one alone.

    Returns:
        A line on each folder that was written, and on how to give it text.

    Example:
        >>> notes = export_model(model, "plain-models", part="reader")
    """
    folder = Path(output_dir)
    if folder.is_dir() and any(folder.iterdir()):
        raise InputError(f"{folder} is not empty. Choose another --output-dir, so that nothing is overwritten.")
    retriever, reader, span_reader = _parts(model, part)
    notes = []
    with SavedFolder(folder).commit() as draft:
        if reader is not None:
            merged(reader.seq2seq).save_pretrained(draft.path / "reader")
            reader.tokenizer.save_pretrained(draft.path / "reader")
            seq2seq = f"a seq2seq model for one passage, given as {reader.config.reader_template!r}"
            causal = f"a decoder-only model, whose prompt is {reader.config.reader_prompt!r}"
            notes.append(f"{folder / 'reader'}: {causal if reader.config.decoder_only else seq2seq}")
        if span_reader is not None:
            merged(span_reader.extractor).save_pretrained(draft.path / "span_reader")
            span_reader.tokenizer.save_pretrained(draft.path / "span_reader")
            notes.append(f"{folder / 'span_reader'}: an AutoModelForQuestionAnswering; give it '{{title}}. {{text}}'")
        if retriever is None:
            return notes
        if retriever.reranker is not None:
            _write_reranker(retriever, draft.path / "reranker")
            notes.append(f"{folder / 'reranker'}: a CrossEncoder; give it a passage as '{{title}}. {{text}}'")
        for name, (tower, tokenizer) in _towers(retriever).items():
            _write_encoder(merged(tower), tokenizer, retriever.config, draft.path / name)
            shape = (
                "[title, text]" if retriever.config.passage_format == PAIR else repr(retriever.config.passage_format)
            )
            passages = "" if name == "question_encoder" else f"; give it a passage as {shape}"
            notes.append(f"{folder / name}: a sentence-transformers model{passages}")
    return notes


def _parts(model: PreTrainedModel | StrPath, alone: str | None) -> list[Any]:
    """The retriever, the reader and the span reader, or None for each that is absent or not wanted."""
    kinds: dict[str, Any] = {"retriever": EMDR2Retriever, "reader": EMDR2FiDReader, "span_reader": EMDR2SpanReader}
    require_known("part", alone or "reader", kinds)
    if not isinstance(model, PreTrainedModel):
        saved = saved_model_type(model)
        own = next((name for name, kind in kinds.items() if kind.config_class.model_type == saved), None)
        name = alone or own
        model = kinds[name].from_pretrained(model) if name else EMDR2ForOpenQA.from_pretrained(model, index=False)
    parts = {part.processor.name: part for part in parts_of(model)}
    require_known("part of this model", alone or next(iter(parts), None), parts)
    return [parts.get(name) if alone in (name, None) else None for name in kinds]


def _towers(retriever: EMDR2Retriever) -> dict[str, tuple[PreTrainedModel, PreTrainedTokenizerBase]]:
    if retriever.config.pooling not in POOLING_FLAGS:
        raise InputError(f"sentence-transformers has no pooling {retriever.config.pooling!r}. Use --part reader.")
    if retriever.config.lexical or retriever.config.scorers:
        warn("Only the networks of this hybrid retriever are exported, without BM25, any scorers, or their weights.")
    questions = retriever.question_tower, retriever.question_tokenizer
    if retriever.config.shared_towers:
        return {"retriever": questions}
    return {"question_encoder": questions, "passage_encoder": (retriever.passage_tower, retriever.passage_tokenizer)}


def _write_reranker(retriever: EMDR2Retriever, folder: Path) -> None:
    merged(retriever.reranker).save_pretrained(folder)
    retriever.processor.pairs.tokenizer.save_pretrained(folder)
    changes = {
        "config.json": {"sentence_transformers": {"activation_fn": "torch.nn.modules.linear.Identity"}},  # raw logits
        "tokenizer_config.json": {"model_max_length": retriever.config.reranker_max_length},
    }
    for name, values in changes.items():
        write_json(folder / name, read_json(folder / name) | values)


def _write_encoder(
    tower: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, config: RetrieverSettings, folder: Path
) -> None:
    tower.save_pretrained(
        folder, state_dict={k: v for k, v in tower.state_dict().items() if not k.startswith(PROJECTION)}
    )
    tokenizer.save_pretrained(folder)
    kinds = ["Transformer", "Pooling"]
    kinds += ["Dense" for _ in projection(tower)]
    if config.normalize:
        kinds.append("Normalize")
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
    linear = layer.linear
    activation = type(layer.activation)
    shape = {"in_features": linear.in_features, "out_features": linear.out_features, "bias": linear.bias is not None}
    folder.mkdir()
    write_json(folder / "config.json", shape | {"activation_function": f"torch.nn.{activation.__name__}"})
    save_file(layer.state_dict(), folder / "model.safetensors")
