"""Opening a saved model."""

import json
import os
import threading
from pathlib import Path
from typing import Any, Literal

from safetensors import SafetensorError
from transformers import AutoTokenizer, GenerationConfig, PreTrainedModel

from emdr2_hf._files import StrPath, current, read_json, read_whole, reading
from emdr2_hf._words import counted
from emdr2_hf.backbones.assembly import attach_reranker
from emdr2_hf.backbones.kernels import without_kernels
from emdr2_hf.backbones.lora import add_lora
from emdr2_hf.configuration import AUTO_OVERRIDES, require_consistent
from emdr2_hf.devices import warn_of_fp16
from emdr2_hf.errors import InputError, require_count, require_known
from emdr2_hf.hub.folders import hub_options, local_folder
from emdr2_hf.hub.layout import (
    CARD_FILE,
    CONFIG_FILE,
    GENERATION_FILE,
    MODEL_INDEX_FILES,
    MODEL_MANIFEST,
    TOKENIZER_FOLDERS,
    model_files,
    weight_files,
)
from emdr2_hf.hub.vetting import require_self_contained
from emdr2_hf.index.passage_index import PassageIndex
from emdr2_hf.interfaces import parts_of, reader_of, retriever_of, span_reader_of
from emdr2_hf.persistence.fingerprint import weights_digest
from emdr2_hf.persistence.indexes import load_index
from emdr2_hf.persistence.records import WHOLE, records
from emdr2_hf.persistence.references import fetch_named
from emdr2_hf.persistence.unchanged import weight_stamps
from emdr2_hf.processing.tokens import TextEncoder

Kind = type[PreTrainedModel]
# While it loads, transformers replaces methods of its classes, and two loads that overlap leave them replaced.
_ONE_AT_A_TIME = threading.RLock()


def load_model(
    kind: Kind,
    source: StrPath,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    index: PassageIndex | Literal[False] | None = False,
    accept_mismatch: bool = False,
) -> Any:
    """`from_pretrained`. An `index` of None is the folder's own."""
    kwargs = without_kernels(kwargs)
    patterns = [CARD_FILE, *model_files(kwargs.get("variant")), *(MODEL_INDEX_FILES if index is None else ())]
    root = local_folder(source, patterns, kwargs.pop("subfolder", ""), **hub_options(kwargs))
    wants_report, reranker = kwargs.pop("output_loading_info", False), kwargs.pop("reranker", None)

    def read(folder: Path) -> tuple[PreTrainedModel, dict[str, Any]]:
        with _ONE_AT_A_TIME:
            model, report = _read(kind, source, folder, args, dict(kwargs))
        model.history.weight_stamps = weight_stamps(folder)
        if index is None:
            load_index(model, folder, accept_mismatch)
        elif index is False:
            model.history.index_left_in = root.resolve()
        else:
            model.attach_index(index, accept_mismatch=accept_mismatch)
        model.history.records[root.resolve()] = records(folder)
        return model, report

    model, report = read_whole(root, [CONFIG_FILE, MODEL_MANIFEST], read)
    if reranker:
        if (retriever := retriever_of(model)) is None:
            raise InputError("A reader has no re-ranker.")
        attach_reranker(retriever, reranker, hub_options(kwargs) | {"revision": None})
    model.name_or_path = os.fspath(source)
    warn_of_fp16(model.dtype)
    return (model, report) if wants_report else model


def saved_model_type(source: StrPath) -> str | None:
    return read_json(current(local_folder(source, [CONFIG_FILE]), CONFIG_FILE)).get("model_type")


def adopt_card(model: PreTrainedModel, folder: Path) -> None:
    """Let later saves copy the folder's card, as long as the weights stay what they are."""
    if not (folder / CARD_FILE).is_file() or any(parameter.is_meta for parameter in model.parameters()):
        return
    saved = read_json(folder / CONFIG_FILE).get("weights_digest")
    digest = saved if saved and _has_dtype_of(saved, model) else weights_digest(model)
    model.history.card = (folder / CARD_FILE).read_text("utf-8", "replace"), digest


def _has_dtype_of(digest: str, module: PreTrainedModel) -> bool:
    return f"torch.{digest.partition(':')[0]}" == str(module.dtype)


def _read(
    kind: Kind, source: StrPath, folder: Path, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[PreTrainedModel, dict[str, Any]]:
    saved, settings = _check_folder(kind, folder, kwargs.get("variant")), kind.config_class.settings
    config: Any = kwargs.get("config")
    from_auto = hasattr(config, AUTO_OVERRIDES) and config.name_or_path == str(source)
    if from_auto and config.content_digest != saved.get("content_digest"):
        kwargs |= getattr(kwargs.pop("config"), AUTO_OVERRIDES)  # AutoModel read the config of the save before
    ranks = {name: kwargs.pop(name) for name in settings if "lora" in name and name in kwargs}
    by_name, options = kwargs.pop("reader_by_name", None), hub_options(kwargs)
    try:
        model, report = PreTrainedModel.from_pretrained.__func__(
            kind, folder, *args, output_loading_info=True, **({"use_safetensors": True} | kwargs)
        )
    except SafetensorError as error:
        raise InputError(f"The weights (model.safetensors) of {source} are damaged or cut short: {error}") from error
    except TypeError as error:  # transformers hands the keywords that it does not know to __init__
        for key in kwargs:
            if f"unexpected keyword argument {key!r}" in str(error):
                require_known("setting", key, settings)
        raise
    if missing := sorted(report["missing_keys"]):
        lacks = counted(len(missing), "weight")
        raise InputError(f"{source} lacks {lacks} of an {kind.__name__}, such as {missing[0]}.")
    vars(model.config).pop(AUTO_OVERRIDES, None)
    if (reader := reader_of(model)) is not None:
        fetch_named(reader, options)
        reader.config.reader_by_name = reader.config.reader_by_name if by_name is None else by_name
    _complete_parts(model, folder, ranks)
    if saved["model_type"] == kind.config_class.model_type:
        adopt_card(model, folder)
    return model.eval(), report


def _check_folder(kind: Kind, folder: Path, variant: str | None) -> dict[str, Any]:
    """Refuse a folder that does not hold such a model, and return its config."""
    require_self_contained(folder, [CARD_FILE, *model_files(variant), *TOKENIZER_FOLDERS])
    config = read_json(folder / CONFIG_FILE)
    if (found := config.get("model_type")) not in (kind.config_class.model_type, WHOLE):
        raise InputError(
            f"{folder} holds a {found} model, not an {kind.__name__}. To start from one, use from_backbones."
        )
    if not any(any(folder.glob(pattern)) for pattern in weight_files(variant)):
        raise InputError(f"{folder / weight_files(variant)[0]} is missing.")
    return config


def _complete_parts(model: PreTrainedModel, folder: Path, ranks: dict[str, int]) -> None:
    """Add what is not among the weights."""
    for part in parts_of(model):
        part.processor.encoders = {name: load_text_encoder(folder / name) for name in part.processor.folders}
    if (retriever := retriever_of(model)) is not None:
        _add_adapters(model, "retriever_lora_rank", ranks, [retriever.question_tower, retriever.passage_tower])
        _add_adapters(model, "reranker_lora_rank", ranks, list(filter(None, [retriever.reranker])))
        saved = retriever.config.passage_tower_digest
        if saved and not _has_dtype_of(saved, retriever.passage_tower):
            retriever.history.before_cast = {weights_digest(retriever.passage_tower): saved}
    readers = []
    if (reader := reader_of(model)) is not None:
        readers.append(reader.seq2seq)
        with reading(folder / GENERATION_FILE):
            reader.generation_config = GenerationConfig.from_pretrained(folder)
    if (span_reader := span_reader_of(model)) is not None:
        readers.append(span_reader.extractor)
    if readers:
        _add_adapters(model, "reader_lora_rank", ranks, readers)


def _add_adapters(model: PreTrainedModel, name: str, ranks: dict[str, int], backbones: list[PreTrainedModel]) -> None:
    """Adapters rename the weights that they adapt, so new ones are added after loading."""
    saved = getattr(model.config, name)
    require_count(name, rank := ranks.get(name, saved), 0)
    if saved not in (0, rank):
        raise InputError(f"{name} is {saved} in the saved model. To change it, start from an `emdr2 export`.")
    setattr(model.config, name, rank)
    for part in parts_of(model) if rank else ():
        require_consistent(part.config)
    for backbone in () if saved else dict.fromkeys(backbones):
        add_lora(backbone, rank)


def load_text_encoder(folder: Path) -> TextEncoder:
    # Without its vocabulary, a tokenizer still loads, and maps every word to the unknown token.
    with reading(folder / "tokenizer_config.json"):
        if [entry.name for entry in folder.iterdir()] == ["tokenizer_config.json"]:
            raise InputError(f"{folder / 'tokenizer.json'} is missing.")
    try:
        with reading(folder):
            return TextEncoder(AutoTokenizer.from_pretrained(folder, trust_remote_code=False))
    except InputError:
        for path in folder.glob("*.json"):  # find the file to blame
            with reading(path):
                json.loads(path.read_bytes())
        raise
